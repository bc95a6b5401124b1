//! With no flag, the ranks of an MPI program form one world.

use crate::*;

const WRAPPER: &str = "printf '#!/bin/sh\\n\"$@\"\\n' > wrapper; chmod +x wrapper";

/// Each step waits until all four ranks have spoken, so the two are running at once.
fn side_by_side(pool: &str, program: &str) -> String {
    format!(
        "rm -f go; : > said; farspan pool {pool} -- sh -c '
             for step in a b; do farspan run -n 2 {program} until go >> said & steps=\"$steps $!\"; done
             until [ $(wc -l < said) = 4 ]; do sleep 0.05; done
             touch go; for step in $steps; do wait $step || exit; done' && cat said"
    )
}

fn twice(lines: Vec<String>) -> Vec<String> {
    lines.into_iter().flat_map(|line| [line.clone(), line]).collect()
}

#[test]
fn on_this_machine() {
    let Some(desk) = Desk::new() else { return };
    for mpi in MPIS {
        let run = |script: &str| desk.sh(script).finish().expect(0);
        let joined =
            run(&format!("{WRAPPER}; farspan run -n 2 world-{mpi} : ./wrapper world-{mpi}"));
        assert_eq!(joined.sorted_lines(), world(&[(0, 3), (0, 3), (1, 3)]));
        assert_eq!(joined.stderr, "");
        let steps = run(&side_by_side("-n 4", &format!("--overlap world-{mpi}")));
        assert_eq!(steps.sorted_lines(), twice(world(&[(0, 2); 2])));
    }
}

#[test]
fn over_ssh_and_on_slurm() {
    on_cluster(|cluster| {
        for mpi in MPIS {
            for nodes in ["--hosts node1,node2", "-N 2"] {
                let script = format!(
                    "{WRAPPER}; farspan run {nodes} world-{mpi} : -n 2 ./wrapper world-{mpi}"
                );
                let done = cluster.user(&script).finish().expect(0);
                assert_eq!(done.sorted_lines(), world(&[(0, 2), (1, 2), (1, 1)]));
            }
            let script = side_by_side("-N 2 -n 4", &format!("-N 2 world-{mpi}"));
            assert_eq!(
                cluster.user(&script).finish().expect(0).sorted_lines(),
                twice(world(&[(0, 1); 2]))
            );
        }
    });
}

#[test]
fn inside_a_step_that_has_a_pmi_of_its_own() {
    on_cluster(|cluster| {
        for (outer, mpi) in [("pmix", "mpich"), ("pmi2", "openmpi")] {
            let script =
                format!("salloc -Q -N 2 srun -N 1 -n 1 --mpi={outer} farspan run -N 2 world-{mpi}");
            assert_eq!(
                cluster.user(&script).finish().expect(0).sorted_lines(),
                world(&[(0, 1); 2])
            );
        }
    });
}

#[test]
fn slurms_pmi2_library_is_served() {
    on_cluster(|cluster| {
        let done = cluster.user("farspan run -N 2 -n 3 pmi2").finish().expect(0);
        let lines = ["0/3 from;1 key-0", "1/3 from;2 key-0", "2/3 from;0 key-2"];
        assert_eq!(
            done.sorted_lines(),
            lines.map(|line| format!("{line} (vector,(0,1,2),(1,1,1))"))
        );
        let abort = "farspan run -N 2 pmi2 'called MPI_Abort(MPI_COMM_WORLD, 9)'";
        cluster.user(abort).finish().expect(9).says(&["rank 1 on node2", "code 9"]);
    });
}

#[test]
fn a_rank_can_run_an_mpirun_of_its_own() {
    let Some(desk) = Desk::new() else { return };
    for mpirun in [
        "mpirun.openmpi --allow-run-as-root --oversubscribe -n 2 world-openmpi",
        "mpiexec.mpich -n 2 world-mpich",
    ] {
        let done = desk.sh(&format!("farspan run {mpirun}")).finish().expect(0);
        assert_eq!(done.sorted_lines(), world(&[(0, 2); 2]));
    }
}

#[test]
fn two_mpis_in_one_step_are_refused_and_do_not_hang() {
    on_cluster(|cluster| {
        for nodes in 1..=2 {
            let script = format!("farspan run -N {nodes} world-openmpi : world-mpich");
            cluster.user(&script).finish().expect(125).says(&["built with the same MPI"]);
        }
    });
}

#[test]
fn without_libpmix_the_job_fails_and_says_what_to_install() {
    let Some(desk) = Desk::new() else { return };
    // Like a static program, this client brings no library for the server to use.
    let script = r#"mkdir lib; : > lib/libpmix.so.2
        farspan run --env LD_LIBRARY_PATH=$PWD/lib bash -c 'cat < /dev/tcp/127.0.0.1/${PMIX_SERVER_URI4##*:}'"#;
    desk.sh(script).finish().expect(125).says(&["cannot serve the ranks PMIx", "install libpmix2"]);
}

#[test]
fn a_program_that_never_calls_pmix_starts_no_server() {
    let Some(desk) = Desk::new() else { return };
    let names = "cat $(sed 's|\\([0-9]*\\) |/proc/\\1/comm |g' /proc/$(ps -o ppid= $PPID | xargs)/task/*/children)";
    let children = |first: &str| {
        desk.sh(r#"farspan run sh -c "$SCRIPT""#)
            .env("SCRIPT", format!("{first} > /dev/null; {names}"))
            .succeed()
    };
    assert_eq!(children("world-mpich"), "step-keeper\n");
    assert_eq!(children("world-openmpi"), "step-keeper\nstep-pmix\n");
}
