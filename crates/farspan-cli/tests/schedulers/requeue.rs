//! `--requeue-on` for an ordinary user, whom PBS does not allow to rerun a job.

use farspan_testkit::Run;

use crate::site::Site;
use crate::{LSF, PBS, TORQUE};

/// Waits for a file `go`, and asks to run again twice.
const JOB: &str = "--requeue-on 9 sh -c 'until [ -e go ]; do sleep 0.05; done
    echo try $FARSPAN_RESTARTS$FARSPAN_ARRAY_INDEX | tee -a order; [ $FARSPAN_RESTARTS = 2 ] || exit 9'";

fn tries(site: &Site, id: &str) -> String {
    site.sh(r#"farspan wait "$1" && farspan logs "$1" | grep ^try"#).arg(id).succeed()
}

#[test]
fn a_job_keeps_its_id_its_output_and_those_that_wait_for_it() {
    for site in [PBS, TORQUE, LSF].into_iter().filter_map(Site::of) {
        let (other, job) =
            (site.submit("sh -c 'until [ -e go ]; do sleep 0.05; done'"), site.submit(JOB));
        let waiting = ["ok", "any"].map(|how| {
            site.submit(&format!("--after-{how} {other},{job} sh -c 'echo after >>order'"))
        });
        site.sh("touch go").succeed();
        assert_eq!(tries(&site, &job), "try 0\ntry 1\ntry 2\n");
        site.sh(r#"farspan wait "$@""#).args(waiting).succeed();
        assert_eq!(site.await_file("order"), "try 0\ntry 1\ntry 2\nafter\nafter\n");
        assert_eq!(site.sh("grep -c ^try farspan-$1.out").arg(job).succeed(), "3\n");
        site.assert_clean();
    }
}

#[test]
fn each_element_of_an_array_goes_back_by_itself() {
    let Some(site) = Site::of(PBS) else { return };
    site.sh("touch go").succeed();
    let array = site.submit(&format!("--array 4,7 {JOB}"));
    assert_eq!(tries(&site, &array), "try 04\ntry 14\ntry 24\ntry 07\ntry 17\ntry 27\n");
    site.assert_clean();
}

#[test]
fn kill_reaches_the_job_that_was_queued_in_place_of_the_first() {
    let Some(site) = Site::of(PBS) else { return };
    let job = site.submit(
        "--requeue-on 9 sh -c '[ $FARSPAN_RESTARTS = 1 ] || exit 9; echo $PBS_JOBID >next; sleep 600'",
    );
    let next = site.await_file("next");
    site.await_gone(&job);
    assert!(site.sh("farspan status $1").arg(&job).succeed().contains("running"));
    let status = site.sh("farspan kill $1 && farspan status $1").arg(&job).succeed();
    assert!(status.contains("cancelled"), "{status}");
    site.await_gone(next.trim());
    site.assert_clean();
}
