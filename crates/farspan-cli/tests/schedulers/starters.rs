//! Each scheduler's other starters, and jsrun at its worst.

use farspan_testkit::Run;

use crate::site::{Site, tally};
use crate::{CSM, PBS, SLURM};

#[test]
fn every_starter_spreads_a_pbs_job() {
    let Some(site) = Site::of(PBS) else { return };
    let said = site.in_own_job(
        "for starter in pbsdsh pbs_tmrsh ssh mpiexec.mpich mpirun.openmpi; do
           X=$starter farspan run --starter $starter -N2 sh -c 'echo $X $(hostname)'
         done",
    );
    assert_eq!(tally(&said), [1; 10], "{said}");
    assert!(said.lines().all(|line| line.split(' ').nth(1).unwrap().starts_with("node")), "{said}");
    site.assert_clean();
}

#[test]
fn an_agent_that_pbsdsh_cannot_start_is_an_error() {
    let Some(site) = Site::of(PBS) else { return };
    let said = site.in_own_job(
        "own=$(mktemp -dp /run/scratch); cp $(command -v farspan) $own; $own/farspan run -N2 true; echo $?; rm -r $own",
    );
    assert!(
        said.contains("did not start on node") && said.contains("same path on every node"),
        "{said}"
    );
    assert!(said.ends_with("\n125\n"), "{said}");
    site.assert_clean();
}

#[test]
fn jsrun_gets_flags_where_they_suffice_and_each_variable_apart() {
    let Some(site) = Site::of(CSM) else { return };
    let said = site.in_own_job("for n in 4 3; do farspan run --direct -n $n hostname | sort; done");
    assert_eq!(said, "node1\nnode1\nnode2\nnode2\nnode1\nnode1\nnode2\n");
    let calls = site.calls("jsrun");
    let files: Vec<bool> = calls.iter().map(|call| call.contains("--erf_input")).collect();
    assert_eq!(files, [false, false, false, true]);
    assert!(calls.iter().all(|call| call.contains(" '-E' 'FARSPAN_TICKET' ")), "{calls:?}");
}

#[test]
fn tasks_that_outlive_jsrun_are_stopped() {
    let Some(site) = Site::of(CSM) else { return };
    let said = site.in_own_job(
        r#"farspan run --direct -N2 sh -c 'echo $FARSPAN_RANK >>up; sleep 600' 2>/dev/null &
           until [ "$(cat up 2>/dev/null | wc -l)" = 2 ]; do sleep 0.05; done
           kill -KILL $(pgrep -P $! -f use_reservation); wait $!; echo $?; jslist"#,
    );
    assert!(said.starts_with("137\n"), "{said}");
    assert_eq!(steps(&said, "Running"), [1, 3, 4, 6], "only the rival's are left: {said}");
}

#[test]
fn jskill_ends_farspans_own_step_and_no_rivals() {
    let Some(site) = Site::of(CSM) else { return };
    // Once its agent is frozen, nothing else can end the step.
    let said = site.in_own_job(
        r#"farspan pool -N1 -- sh -c 'agent=$(farspan run sh -c "ps -o ppid= \$PPID")
                                       ssh node1 kill -STOP $agent'; jslist"#,
    );
    assert_eq!((steps(&said, "Killed"), steps(&said, "Running")), (vec![2], vec![1, 3]), "{said}");
    assert_eq!(site.calls("jskill"), ["jskill '2'"]);
}

#[test]
fn the_stand_in_refuses_what_summit_refused() {
    let Some(site) = Site::of(CSM) else { return };
    let said = site.in_own_job(
        r#"printf '1 : { host: 1; cpu: * }\n' >erf; jsrun --erf_input erf true
           printf 'rank: %s: { host: 1; cpu: * } : app %s\n' 0 0 1 1 >erf; jsrun --erf_input erf true
           jsrun -n 1 -E 'A=1 -E B=2' printenv A"#,
    );
    for words in ["a rank id is required", "more than one app on host 1", "\n1 -E B=2\n"] {
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn mpi_programs_get_the_starters_own_wire_up() {
    let program = r#"#include <mpi.h>
        #include <stdio.h>
        #ifdef MPICH
        /* MPI_Finalize can hang in this function of UCX, under any launcher. */
        void *ucp_disconnect_nb(void *endpoint) { return NULL; }
        #endif
        int main(void) {
            int rank, sum;
            MPI_Init(0, 0);
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            printf("%d\n", sum);
            return MPI_Finalize();
        }"#;
    for (kind, library, flags) in [
        (SLURM, "openmpi", "--starter-arg=--mpi=pmix"),
        (PBS, "openmpi", "--starter mpirun.openmpi"),
        (PBS, "mpich", "--starter mpiexec.mpich"),
    ] {
        let Some(site) = Site::of(kind) else { return };
        let run = format!(
            r#"echo "$1" >sum.c; PATH=/usr/bin mpicc.{library} sum.c && farspan run --direct {flags} -N2 -n3 ./a.out"#
        );
        assert_eq!(site.sh(&run).arg(program).succeed(), "3\n3\n3\n");
        site.assert_clean();
    }
}

/// The steps that a listing shows in one state.
fn steps(listing: &str, state: &str) -> Vec<u32> {
    let rows = listing.lines().filter(|row| row.ends_with(state));
    let mut ids: Vec<u32> =
        rows.map(|row| row.split_whitespace().next().unwrap().parse().unwrap()).collect();
    ids.sort_unstable();
    ids
}
