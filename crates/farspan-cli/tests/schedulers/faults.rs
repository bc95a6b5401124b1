//! What only a stand-in can be made to do on demand.

use farspan_testkit::{Run, eventually};

use crate::site::{Kind, Site, job_in};
use crate::{CSM, LSF, PBS, SLURM, TORQUE};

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
fn a_query_that_times_out_is_tried_again_and_cancels_nothing() {
    let test = |site: &Site| {
        let wrapper = format!(
            r#"mkdir wrappers; to=wrappers/{0}
            printf '#!/bin/sh\n[ -e ~/mute -a "$1" != --version ] && sleep 600\nexec %s "$@"\n' $(command -v {0}) >$to; chmod +x $to"#,
            site.kind.query
        );
        site.sh(&wrapper).succeed();
        let batch = site.submit("sh -c 'until [ -e go ]; do sleep 0.1; done'");
        let wrapped =
            |line: &str| site.sh(&format!("touch mute; PATH=~/wrappers:$PATH; {line}")).start();
        let wait = wrapped(&format!("farspan wait {batch}"));
        let run = wrapped(&format!(
            "echo $$ >pid; exec farspan run --scheduler-arg={} true",
            site.kind.hold
        ));
        wait.await_text(&format!("{} did not answer in 10s", site.kind.query), 1);
        site.sh("rm mute; touch go").succeed();
        wait.finish().expect(0);
        // Only a query that is answered can tell it this.
        run.await_text("is waiting", 1);
        assert!(site.is_alive(&job_in(&run.stderr())));
        site.sh("kill -INT $(cat pid)").succeed();
        run.finish().expect(130);
    };
    std::thread::scope(|scope| {
        for kind in [SLURM, PBS, LSF] {
            scope.spawn(move || on(&[kind], test));
        }
    });
}

#[test]
fn a_site_whose_queries_answer_in_json_works_as_any_other() {
    on(&[PBS, LSF], |site| {
        site.fault("wrapped", true);
        assert_eq!(site.sh("farspan run -N2 -c3 printenv FARSPAN_CPUS").succeed(), "3\n3\n");
        site.fault("paused", true);
        let status = site.sh("farspan status $1").arg(site.submit("true")).succeed();
        assert!(status.contains("Not enough free nodes available"), "{status}");
    });
}

#[test]
fn a_job_that_has_lost_its_list_of_hosts_asks_for_them() {
    on(&[PBS, TORQUE, LSF], |site| {
        let said =
            site.in_own_job("unset PBS_NODEFILE LSB_MCPU_HOSTS; farspan run -N2 hostname | sort");
        assert_eq!(said, "node1\nnode2\n");
    });
}

#[test]
fn a_request_that_pbs_can_never_meet_is_refused_with_both_numbers() {
    on(&[PBS], |site| {
        for command in ["run", "submit"] {
            let said = site.sh("farspan $1 -N4 true").arg(command).finish().expect(2);
            said.says(&["needs 4 nodes, but the cluster has 3", "could never start"]);
        }
    });
}

#[test]
fn cpus_for_each_rank_do_not_multiply_the_ranks() {
    on(&[PBS, TORQUE, LSF], |site| {
        assert_eq!(site.sh("farspan run -c3 printenv FARSPAN_CPUS").succeed(), "3\n");
    });
}

#[test]
fn launches_in_quick_succession_ask_pbs_once() {
    on(&[PBS], |site| {
        let run = "farspan run -N1 printenv FARSPAN_CPUS";
        let (fresh, stale) = ("touch $TMPDIR/.farspan*", "touch -d '-1 min' $TMPDIR/.farspan*");
        assert_eq!(site.in_own_job(&[run, fresh, run, stale, run].join(";")), "4\n4\n4\n");
        assert_eq!(site.calls("qstat").len(), 2);
    });
}
