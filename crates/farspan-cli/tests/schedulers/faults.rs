//! What only a stand-in can be made to do on demand.

use farspan_testkit::{Run, eventually};

use crate::site::{Kind, Site, job_in};
use crate::{CSM, LSF, PBS, TORQUE};

fn on(kinds: &[Kind], test: impl Fn(&Site)) {
    for site in kinds.iter().filter_map(|&kind| Site::standing_in(kind)) {
        test(&site);
        site.assert_clean();
    }
}

#[test]
fn a_reply_without_an_id_is_an_error() {
    on(&[PBS, LSF], |site| {
        site.fault("garbled", true);
        site.fault("paused", true);
        for command in ["submit", "run"] {
            let said = site.sh("farspan $1 true").arg(command).finish().expect(125);
            assert_eq!(said.says(&["did not print one job id"]).stdout, "");
        }
        assert!(site.calls(site.kind.cancel).is_empty());
    });
}

#[test]
fn failed_queries_are_retried_and_cancel_nothing() {
    on(&[PBS, LSF], |site| {
        site.fault("paused", true);
        let run = site.sh("farspan run echo ran").start();
        run.await_text("Not enough free nodes available", 1);
        let batch = site.submit("true");
        site.fault("unwell", true);
        let wait = site.sh("farspan wait $1").arg(&batch).start();
        wait.await_text("is unknown", 1);
        let job = job_in(&run.stderr());
        let queries = || {
            let all = [site.calls("qstat"), site.calls("bjobs")].concat();
            all.iter().filter(|call| call.contains(&job)).count()
        };
        let before = queries();
        eventually("two queries to fail", || (queries() >= before + 2).then_some(()));
        site.fault("paused", false);
        assert_eq!(run.finish().expect(0).stdout, "ran\n");
        wait.finish().expect(0);
        assert!(site.calls(site.kind.cancel).is_empty());
    });
}

#[test]
fn the_schedulers_time_limit_is_named() {
    on(&[PBS, LSF], |site| {
        site.fault("hurried", true);
        let said = site.sh("farspan run -N2 -t 1 sleep 600").finish().expect(143);
        said.says(&["time limit was reached"]);
    });
}

#[test]
fn the_schedulers_memory_limit_is_named() {
    on(&[PBS, LSF], |site| {
        let run = site.sh("farspan run -N2 sh -c 'echo up; sleep 600'").start();
        let batch = site.submit("sh -c 'echo up >up; sleep 600'");
        run.await_text("up\n", 2);
        site.await_file("up");
        site.fault("bloated", true);
        for said in [run.finish(), site.sh("farspan wait $1").arg(batch).finish()] {
            said.expect(137).says(&["out of memory", "--mem"]);
        }
    });
}

#[test]
fn a_pool_that_nobody_claims_ends() {
    on(&[PBS], |site| {
        site.fault("paused", true);
        let run =
            site.sh("echo $$ >pid; FARSPAN_START_TIMEOUT=5 exec farspan run touch ran").start();
        run.await_text("is waiting", 1);
        // As if the login node had gone down, with no time to cancel anything.
        site.sh("kill -KILL $(pgrep -P $(cat pid) -f guard) $(cat pid)").succeed();
        let job = job_in(&run.finish().stderr);
        assert!(site.is_alive(&job));
        site.fault("paused", false);
        site.await_gone(&job);
        assert!(site.calls("qdel").is_empty() && !site.has_file("ran"));
    });
}

#[test]
fn a_job_whose_coordinator_is_killed_is_explained() {
    on(&[CSM], |site| {
        let run = site.sh("farspan run -N2 sh -c 'echo up; sleep 600'").start();
        run.await_text("up\n", 2);
        site.sh(r#"kill -KILL $(pgrep -f "[b]atch --entered $HOME/")"#).succeed();
        run.finish().expect(125).says(&["job 101 ended without closing its pool"]);
    });
}

#[test]
fn a_job_goes_back_in_the_queue_where_its_owner_may_ask() {
    let job =
        "--requeue-on 9 sh -c 'echo try $FARSPAN_RESTARTS; exit $((9 - 9 * FARSPAN_RESTARTS))'";
    on(&[TORQUE, LSF], |site| {
        let logs = site.sh("farspan wait $1 && farspan logs $1").arg(site.submit(job)).succeed();
        assert!(logs.contains("try 0\n") && logs.contains("try 1\n"), "{logs}");
    });
    on(&[PBS], |site| {
        let logs = site.sh("farspan wait $1; farspan logs $1").arg(site.submit(job)).succeed();
        assert!(logs.contains("qrerun: Unauthorized Request") && !logs.contains("try 1"), "{logs}");
    });
}

#[test]
fn cpus_for_each_rank_do_not_multiply_the_ranks() {
    on(&[PBS, TORQUE, LSF], |site| {
        assert_eq!(site.sh("farspan run -c3 printenv FARSPAN_CPUS").succeed(), "3\n");
    });
}
