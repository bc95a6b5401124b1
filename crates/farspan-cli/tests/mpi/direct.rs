//! Direct mode. Cray MPICH and Spectrum MPI are stood in for by Open MPI and an empty library of
//! their name, and the site's PMI by Slurm's PMIx.

use crate::*;

fn link_to(cluster: &Cluster, library: &str, program: &str) {
    let file = cluster.home().join(library);
    let mut compiler = Command::new("cc");
    compiler
        .args(["-shared", "-xc", "/dev/null", &format!("-Wl,-soname,{library}"), "-o"])
        .arg(&file)
        .succeed();
    let mut compiler = Command::new("mpicc.openmpi");
    compiler.arg(source("world.c")).args(["-Wl,--no-as-needed,-rpath,$ORIGIN"]).arg(file);
    compiler.arg("-o").arg(cluster.home().join(program)).succeed();
}

#[test]
fn vendors_libraries_get_the_sites_pmi_by_themselves() {
    on_cluster(|cluster| {
        link_to(cluster, "libmpi_gnu_123.so.12", "cray");
        link_to(cluster, "libmpi_ibm.so.3", "spectrum");
        cluster.write("whose", "#!/bin/sh\necho ${PMIX_NAMESPACE%%[.-]*}; exec \"$@\"\n");
        for (command, server) in [
            ("farspan run $site ./whose ./cray", "slurm"),
            ("farspan pool $site -- farspan run -N 2 ./whose ./spectrum", "slurm"),
            ("farspan run $site --mpi builtin ./whose ./cray", "farspan"),
            ("farspan run $site --mpi direct ./whose world-openmpi", "slurm"),
        ] {
            let script = format!("site='-N 2 --starter-arg=--mpi=pmix'; {command}");
            let expected = [world(&[(0, 1); 2]), vec![server.into(); 2]].concat();
            assert_eq!(
                cluster.user(&script).finish().expect(0).sorted_lines(),
                expected,
                "{command}"
            );
        }
        let plan = cluster.user("PATH=$PWD:$PATH farspan run --dry-run -N 2 cray").finish();
        plan.expect(0).says(&["cray is linked to Cray MPICH", "--mpi builtin"]);
    });
}

#[test]
fn each_mpi_runs_under_its_own_mpirun() {
    on_cluster(|cluster| {
        for (starter, mpi) in [("mpirun.openmpi", "openmpi"), ("mpiexec.mpich", "mpich")] {
            let script = format!("farspan run -N 2 -n 3 --direct --starter {starter} world-{mpi}");
            assert_eq!(
                cluster.user(&script).finish().expect(0).sorted_lines(),
                world(&[(0, 2), (0, 2), (0, 1)])
            );
        }
    });
}

#[test]
fn a_starter_without_pmi_is_an_error_and_not_worlds_of_one() {
    on_cluster(|cluster| {
        link_to(cluster, "libmpi_cray.so.12", "cray");
        for program in ["world-mpich", "sh -c 'exec world-openmpi'", "./cray"] {
            let done = cluster.user(&format!("farspan run -N 2 --direct {program}")).finish();
            let done = done.expect(125).says(&["gave the ranks no PMI", "--starter-arg"]);
            assert_eq!(done.stdout, "");
        }
        let plain = cluster.user("farspan run -N 2 --direct hostname").finish();
        assert_eq!(plain.expect(0).sorted_lines(), ["node1", "node2"]);
        let over_ssh =
            cluster.user("farspan run --hosts node1,node2 --direct world-mpich").finish();
        assert_ne!(over_ssh.says(&["direct mode needs a starter"]).status, 0);
    });
}
