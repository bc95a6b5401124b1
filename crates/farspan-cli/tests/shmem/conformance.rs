//! Every family of routines, on each transport.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use farspan_testkit::{Cluster, Run};

use crate::{FARSPAN, build, run};

const SOURCES: [&str; 6] =
    ["conformance.c", "collectives.c", "heap.c", "rma.c", "synchronization.c", "teams.c"];

static PROGRAM: LazyLock<PathBuf> =
    LazyLock::new(|| build("conformance", &SOURCES, &["-std=c11", "-pthread"]));

/// In this one the runtime's own variables are among those that become shared.
static STATIC_PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    build("conformance-static", &SOURCES, &["--static-farspan", "-no-pie", "-pthread"])
});

/// `neighbours` is how many PEs each shares memory with, which shows that the transport was used.
#[track_caller]
fn passes(command: &mut Command, neighbours: &[usize]) {
    let wanted: Vec<_> =
        neighbours.iter().map(|count| format!("passed, sharing memory with {count}")).collect();
    assert_eq!(command.finish().expect(0).sorted_lines(), wanted);
}

#[test]
fn alone_with_no_launcher() {
    passes(&mut Command::new(&*PROGRAM), &[1]);
}

#[test]
fn on_mapped_memory() {
    passes(&mut run("auto", 2, &PROGRAM), &[2; 2]);
    passes(&mut run("auto", 4, &PROGRAM), &[4; 4]);
}

#[test]
fn over_tcp() {
    passes(&mut run("fabric", 3, &PROGRAM), &[1; 3]);
}

#[test]
fn on_mixed_nodes() {
    passes(&mut run("mixed", 5, &PROGRAM), &[1, 2, 2, 2, 2]);
}

#[test]
fn linked_statically_at_a_fixed_address() {
    passes(&mut run("mixed", 3, &STATIC_PROGRAM), &[1, 2, 2]);
}

#[test]
fn across_the_nodes_of_a_slurm_cluster() {
    let Some(cluster) = Cluster::of(2).up() else { return };
    cluster.install(FARSPAN);
    let program = cluster.install(&*STATIC_PROGRAM);
    passes(cluster.user("farspan run -N 2 -n 4 \"$1\"").arg(&program), &[2; 4]);
    passes(cluster.user("srun --mpi=pmi2 -N 2 -n 2 \"$1\"").arg(&program), &[1; 2]);
    cluster.assert_clean();
}
