//! `farspan submit` on real Slurm, without slurmdbd, and the commands that follow a job.

use farspan_testkit::{Cluster, Run, eventually};

use crate::*;

fn state(cluster: &Cluster, id: &str) -> String {
    json(&cluster.user(&format!("farspan status --json {id}")).succeed())[0]["state"]
        .as_str()
        .unwrap()
        .into()
}

fn submit(cluster: &Cluster, arguments: &str) -> String {
    cluster.user(&format!("farspan submit {arguments}")).succeed().trim_end().into()
}

#[test]
fn a_job_is_known_by_slurms_id_even_after_slurm_has_forgotten_it() {
    let Some(cluster) = with_farspan(Cluster::of(2).set("CLUSTER_SLURM_CONF", "MinJobAge=2"))
    else {
        return;
    };
    cluster.write("job", "#!/bin/sh\necho \"$SLURM_JOB_ID $(hostname) $1\"; until [ -e go ]; do sleep 0.1; done; exit 3\n");
    let id = submit(&cluster, "-N 2 ./job $'it\\'s\\n#SBATCH --bad $x'");
    let follow = cluster.user(&format!("farspan logs --follow {id}")).start();
    follow.await_text(&format!("{id} node2 it's\n#SBATCH --bad $x\n"), 1);
    assert_eq!(state(&cluster, &id), "running");
    let held = submit(&cluster, &format!("--after-ok {id} true"));
    cluster.user(&format!("farspan wait --timeout 0.2s {id}")).finish().expect(124);
    cluster.write("go", "");
    assert!(follow.finish().expect(0).stdout.contains("exited with status 3"));
    assert_ne!(cluster.user(&format!("farspan wait {held}")).finish().status, 0);

    eventually("Slurm to forget", || {
        cluster.user("squeue -h -t all").succeed().is_empty().then_some(())
    });
    cluster.user(&format!("farspan wait {id}")).finish().expect(3).says(&["exited with status 3"]);
    assert_eq!(
        (state(&cluster, &id), state(&cluster, &held)),
        ("failed".into(), "cancelled".into())
    );
    assert!(cluster.user(&format!("farspan logs {id}")).succeed().contains("node1"));
    cluster
        .user(&format!("farspan submit --after-ok {id} true"))
        .finish()
        .expect(2)
        .says(&["has already failed"]);
    cluster.user(&format!("farspan wait $(farspan submit --after-any {id} true)")).succeed();
}

#[test]
fn jobs_wait_for_each_other_and_arrays_have_elements() {
    let Some(cluster) = cluster(2) else { return };
    let first = submit(&cluster, "sh -c 'until [ -e go ]; do sleep 0.1; done; echo first >order'");
    let array = submit(
        &cluster,
        &format!(
            "--after-ok {first} --array 1-3 sh -c 'cat order; exit $((FARSPAN_ARRAY_INDEX / 3 * 5))'"
        ),
    );
    let last = submit(&cluster, &format!("--after-any {array} true"));
    assert_eq!(state(&cluster, &format!("{array}_2")), "queued");
    assert!(cluster.user(&format!("farspan status {last}")).succeed().contains("Dependency"));
    cluster.write("go", "");
    cluster.user(&format!("farspan wait {last} {array}_1")).succeed();
    cluster
        .user(&format!("farspan wait {array}"))
        .finish()
        .expect(5)
        .says(&["2 of 3 succeeded", &format!("{array}_3")]);
    assert_eq!(cluster.user(&format!("farspan logs {array}_2")).succeed(), "first\n");
}

#[test]
fn a_script_runs_inside_a_pool_with_its_own_directives() {
    let Some(cluster) = cluster(2) else { return };
    let script = "#!/bin/bash\n#SBATCH -N 2\nfarspan run hostname | sort\nfarspan run --detach -n 1 sleep 600\necho \"$1 $X\"\nuntil [ -e go ]; do sleep 0.1; done; exit 4\n";
    cluster.write("script", script);
    let id = submit(&cluster, "--env X=y --script script 'an argument'");
    cluster.write("script", "changed after it was submitted");
    eventually("the script", || {
        cluster.user(&format!("farspan logs {id}")).succeed().contains("argument").then_some(())
    });
    cluster.user(&format!("farspan kill {id}.1")).succeed();
    assert_eq!(
        (state(&cluster, &format!("{id}.1")), state(&cluster, &id)),
        ("cancelled".into(), "running".into())
    );
    cluster.write("go", "");
    cluster.user(&format!("farspan wait {id}")).finish().expect(4);
    assert_eq!(
        cluster.user(&format!("cat farspan-{id}.out")).succeed(),
        format!("node1\nnode2\n{id}.1\nan argument y\n")
    );
    cluster.assert_clean();
}

#[test]
fn kill_ends_queued_and_running_jobs() {
    let Some(cluster) = cluster(1) else { return };
    let running = submit(&cluster, "--exclusive sh -c 'touch up; sleep 600'");
    let (queued, array) = (submit(&cluster, "true"), submit(&cluster, "--array 0-9 true"));
    eventually("the job to start", || cluster.home().join("up").exists().then_some(()));
    cluster
        .user(&format!("farspan kill {queued} {array} && farspan kill {running} {running}"))
        .succeed();
    for id in [running, queued, array] {
        cluster
            .user(&format!("farspan wait {id}"))
            .finish()
            .expect(143)
            .says(&["stopped by `farspan kill`"]);
    }
    cluster.assert_clean();
}

/// Counts signals. Perl handles each as it comes, where a shell would merge two into one.
const COUNT: &str = r#"#!/usr/bin/perl
$| = 1;
$SIG{$_} = sub { print "got $_[0]\n"; $end = time + 3 if $_[0] eq "TERM" } for qw(USR1 USR2 TERM);
print "ready\n";
select undef, undef, undef, 0.1 until $end && time > $end;
"#;

#[test]
fn a_signal_reaches_each_rank_once_whoever_sends_it() {
    let Some(cluster) = cluster(2) else { return };
    cluster.write("count", COUNT);
    cluster.write("script", "#!/bin/sh\ntrap '' TERM; farspan run -n 4 ./count\n");
    for job in ["./count", "--script script"] {
        let id = submit(&cluster, &format!("-N 2 -n 4 {job}"));
        let log = cluster.user(&format!("farspan logs -f {id}")).start();
        log.await_text("ready", 4);
        for (send, name) in [
            ("farspan kill -s USR1", "USR1"),
            ("scancel --full -s USR2", "USR2"),
            ("scancel", "TERM"),
        ] {
            cluster.user(&format!("{send} {id}")).succeed();
            log.await_text(name, 4);
        }
        let log = log.finish().stdout;
        assert_eq!(
            ["got USR1", "got USR2", "got TERM"].map(|line| log.matches(line).count()),
            [4; 3],
            "{log}"
        );
    }
    let run = cluster.user("echo $$ >pid; exec farspan run -N 2 -n 4 ./count").start();
    run.await_text("ready", 4);
    for (signal, line) in [(SIGUSR1, "got USR1"), (SIGUSR2, "got USR2"), (SIGTERM, "got TERM")] {
        cluster.user(&format!("kill -{signal} $(cat pid)")).succeed();
        run.await_text(line, 4);
    }
    assert_eq!(run.finish().expect(0).stdout.matches("got").count(), 12);
}

#[test]
fn a_warning_goes_by_the_jobs_own_time_limit() {
    let Some(cluster) = cluster(2) else { return };
    let rank = r#"sh -c 'trap "echo warned; exit" USR1; while :; do sleep 0.1; done'"#;
    assert_eq!(
        cluster.user(&format!("salloc -Q -N 2 -t 1 farspan run --signal USR1@55 {rank}")).succeed(),
        "warned\nwarned\n"
    );
    let id = submit(&cluster, &format!("-N 2 -t 5 --signal USR1@4m55s {rank}"));
    assert_eq!(
        cluster.user(&format!("farspan wait {id} && farspan logs {id}")).succeed(),
        "warned\nwarned\n"
    );
}
