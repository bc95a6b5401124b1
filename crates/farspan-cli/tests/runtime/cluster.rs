//! On a real Slurm cluster, as an ordinary user. Booting one takes a while, so the checks share it.

use std::process::Command;

use farspan_testkit::{Cluster, Run, eventually};

use crate::{FARSPAN, greetings};

/// A job gets the first nodes only if the one before has finished giving them back.
fn when_idle(cluster: &Cluster, script: &str) -> Command {
    let is_idle = || cluster.root("sinfo -h -o %T").succeed() == "idle\n";
    eventually("every node to be idle", || is_idle().then_some(()));
    cluster.user(script)
}

#[track_caller]
fn greets(cluster: &Cluster, script: &str, hosts: &[&str], transports: &str) {
    let output = when_idle(cluster, script).succeed();
    let greetings = greetings(&output);
    assert!(greetings.iter().map(|line| line.0).eq(hosts.iter().copied()), "{script}\n{output}");
    assert!(greetings.iter().all(|line| line.1.starts_with(transports)), "{script}\n{output}");
}

fn every_starter_makes_one_job(cluster: &Cluster) {
    let (four, pairs) =
        (["node1", "node2", "node3", "node4"], ["node1", "node1", "node2", "node2"]);
    greets(cluster, "farspan hello -N 4", &four, "tcp");
    greets(cluster, "salloc -Q -N 4 farspan hello -N 4", &four, "tcp");
    for script in [
        "farspan hello -N 2 -n 4",
        "salloc -Q -N 2 --ntasks-per-node 2 farspan hello -N 2 -n 4",
        "srun --mpi=pmi2 -N 2 --ntasks-per-node 2 farspan rank-hello",
        "srun --mpi=pmix -N 2 --ntasks-per-node 2 farspan rank-hello",
        "salloc -Q -N 2 --ntasks-per-node 2 mpirun.openmpi --bind-to none farspan rank-hello",
        "salloc -Q -N 2 --ntasks-per-node 2 mpiexec.mpich -n 4 -ppn 2 farspan rank-hello",
    ] {
        greets(cluster, script, &pairs, "shared memory and tcp");
    }
    let cyclic = "srun --mpi=pmi2 -N 2 --ntasks-per-node 2 -m cyclic farspan rank-hello";
    greets(cluster, cyclic, &["node1", "node2", "node1", "node2"], "shared memory and tcp");
    let here = "salloc -Q -N 2 srun -N 1 -n 1 farspan hello --scheduler local -n 5";
    greets(cluster, here, &["node1"; 5], "shared memory");
}

fn tasks_that_cannot_meet_are_an_error(cluster: &Cluster) {
    let finished = when_idle(cluster, "srun --mpi=none -n 2 farspan rank-hello").finish();
    assert_eq!(finished.expect(1).says(&["one of 2 tasks", "--mpi=pmi2"]).stdout, "");
}

fn plain_srun_sets_the_memory_limit(cluster: &Cluster) {
    let bench = "srun --mpi=pmi2 -N 1 -n 2 --mem 1G farspan rank-bench --only get8 --table-mib";
    when_idle(cluster, &format!("{bench} 600"))
        .finish()
        .expect(1)
        .says(&["out of memory: locale 0 on node1", "--mem"]);
    let output =
        when_idle(cluster, "srun --mpi=pmi2 -N 1 -n 2 --mem 1G farspan rank-hello").succeed();
    let mib: f64 =
        output.split(" MiB of memory").next().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    assert!((410.0..512.0).contains(&mib), "{output}");
}

fn a_killed_locale_ends_the_job_with_its_name(cluster: &Cluster) {
    // Locale 1 is killed once it has moved some data. Plain srun lets the other tasks run on, and
    // leaves it to a neighbour to notice.
    let victim = cluster.write(
        "victim",
        r#"#!/bin/bash
        if [ "$PMI_RANK" = 1 ]; then
            (until [ -s started ]; do sleep 0.01; done; sleep 0.05; rm started; kill -KILL $$) {PMI_FD}>&- &
        else
            exec > >(cat > started)
        fi
        exec farspan rank-bench --only "$1""#,
    );
    let work = "put1m,get1m,busy_put,busy_get,busy_fadd,busy_call";
    for (starter, phrases) in [
        ("farspan run -N 2", ["rank 1", "node2"]),
        ("srun --mpi=pmi2 --kill-on-bad-exit -N 2", ["task 1", "node2"]),
        ("srun --mpi=pmi2 -N 1 -n 2", ["lost locale 1", "node1"]),
    ] {
        let finished = when_idle(cluster, &format!("{starter} {} {work}", victim.display()))
            .finish()
            .says(&phrases);
        assert_ne!(finished.status, 0);
    }
}

#[test]
fn the_runtime_on_slurm() {
    let Some(cluster) = Cluster::of(4).up() else { return };
    cluster.install(FARSPAN);
    every_starter_makes_one_job(&cluster);
    tasks_that_cannot_meet_are_an_error(&cluster);
    plain_srun_sets_the_memory_limit(&cluster);
    a_killed_locale_ends_the_job_with_its_name(&cluster);
    cluster.assert_clean();
}
