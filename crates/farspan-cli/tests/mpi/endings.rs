//! Aborts, ranks that leave early, and what a killed job leaves behind.

use crate::*;

#[test]
fn an_abort_keeps_its_code() {
    let Some(desk) = Desk::new() else { return };
    for mpi in MPIS {
        // The script would hide the rank's own status, and 256 would read as success.
        for (code, status) in [(7, 7), (256, 1)] {
            let script = format!("farspan run -n 2 sh -c 'world-{mpi} abort {code}; true'");
            desk.sh(&script)
                .finish()
                .expect(status)
                .says(&[&format!("aborted the job with code {code}")]);
        }
    }
}

#[test]
fn a_rank_that_leaves_early_ends_the_job() {
    let Some(desk) = Desk::new() else { return };
    for mpi in MPIS {
        let before = desk.sh(&format!("farspan run world-{mpi} : true")).finish();
        before.expect(1).says(&["rank 1", "without joining"]);
        let without = desk.sh(&format!("farspan run -n 2 world-{mpi} leave")).finish();
        without.expect(1).says(&["rank 1", "without finalising"]);
    }
}

#[test]
fn endings_reach_other_nodes() {
    on_cluster(|cluster| {
        for mpi in MPIS {
            let abort = cluster.user(&format!("farspan run -N 2 world-{mpi} abort 42")).finish();
            abort.expect(42).says(&["rank 1 on node2", "code 42"]);
            let absent = cluster.user(&format!("farspan run -N 2 world-{mpi} : true")).finish();
            absent.expect(1).says(&["rank 1 on node2", "without joining"]);
        }
    });
}

#[test]
fn a_killed_open_mpi_job_leaves_no_files() {
    let Some(desk) = Desk::new() else { return };
    for victims in ["$ranks", "$run", "$agent", "$run $agent $ranks", "$keeper"] {
        let script = format!(
            r#": > said; farspan run -n 2 world-openmpi wait >> said & run=$!
            until [ $(wc -l < said) = 2 ]; do sleep 0.05; done
            agent=$(pgrep -P $run); keeper=$(pgrep -P $agent step-keeper); ranks=$(pgrep -P $keeper)
            server=$(pgrep -P $agent step-pmix)
            echo $(ls /dev/shm | grep -c vader) $(ls tmp | wc -l)
            kill -9 {victims}; wait
            while ps -o stat= $server | grep -qv Z; do sleep 0.05; done
            find /dev/shm tmp -mindepth 1"#
        );
        assert_eq!(desk.sh(&script).succeed(), "2 1\n", "after killing {victims}");
    }
}

#[test]
fn losing_the_pmix_server_ends_the_job() {
    let Some(desk) = Desk::new() else { return };
    let script = r#": > said; farspan run -n 2 world-openmpi wait >> said & run=$!
        until [ $(wc -l < said) = 2 ]; do sleep 0.05; done
        kill -9 $(pgrep -P $(pgrep -P $run) step-pmix); wait $run; status=$?; find /dev/shm tmp -mindepth 1; exit $status"#;
    assert_eq!(
        desk.sh(script).finish().expect(125).says(&["the PMIx server was killed"]).stdout,
        ""
    );
}
