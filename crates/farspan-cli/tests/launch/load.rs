//! Large jobs and long series of faults. `docs/scale.md` has the figures.

use farspan_testkit::{Run, privileged, repository};

use crate::*;

/// A script for which `crowd N ARGUMENTS` runs 50 ranks on each of N simulated agents.
fn with_crowd(desk: &Desk, script: &str) -> Command {
    let crowd = r#"ip link set lo up; starter=$0
        crowd() { farspan "$2" --hosts "n[1-$1]:50" --starter "$starter" "${@:3}"; }"#;
    let mut command = desk.sh(r#"exec unshare --net bash -c "$@""#);
    command.arg(format!("{crowd}\n{script}")).arg(repository().join("tools/mpiexec.crowd"));
    command
}

#[test]
fn a_hundred_thousand_ranks_run_on_two_thousand_agents_from_the_usual_limit_on_files() {
    if !privileged() {
        return;
    }
    let desk = Desk::new();
    let out = with_crowd(&desk, "ulimit -Sn 1024; crowd 2000 run echo").succeed();
    let mut ranks: Vec<u32> = out.lines().map(|line| line.parse().unwrap()).collect();
    ranks.sort_unstable();
    assert!(ranks.into_iter().eq(0..100_000));
    let job = json(&desk.sh("farspan status --json").succeed())[0].clone();
    assert_eq!((&job["state"], &job["hosts"]), (&"succeeded".into(), &"n[1-2000]".into()));
    with_crowd(&desk, "crowd 2000 run abort").finish().expect(3).says(&["aborted the job"]);
    let refused = with_crowd(&desk, "ulimit -n 1024; crowd 2000 run true").finish().expect(125);
    refused.says(&["2000 nodes needs 2065 open files", "the limit is 1024", "ulimit -Hn"]);
}

#[test]
fn a_barrier_is_held_once_however_many_agents_it_goes_to() {
    if !privileged() {
        return;
    }
    // A copy of the 2 MB for each agent would be 400 MB.
    let steps = "farspan run fence 200 && awk '/VmHWM/ {print $2}' /proc/$PPID/status";
    let desk = Desk::new();
    let mut pool = with_crowd(&desk, r#"crowd 200 pool -- sh -c "$STEPS""#);
    let peak: u32 = pool.env("STEPS", steps).succeed().trim().parse().unwrap();
    assert!(peak < 100 << 10, "{peak} KiB");
}

#[test]
fn sixty_four_hosts_run_a_job_under_srun_and_under_ssh() {
    let Some(cluster) = cluster(64) else { return };
    let mut expected: Vec<String> =
        (0..256).map(|rank| format!("{rank} node{}", rank / 4 + 1)).collect();
    expected.sort();
    for request in ["-N 64", "--hosts 'node[1-64]'"] {
        let run = format!("farspan run {request} -n 256 sh -c 'echo $FARSPAN_RANK $(uname -n)'");
        assert_eq!(cluster.user(&run).finish().expect(0).sorted_lines(), expected, "{request}");
    }
    let failing = "farspan run -N 64 sh -c '[ $FARSPAN_RANK != 40 ] || exit 5; sleep 600'";
    cluster.user(failing).finish().expect(5).says(&["rank 40 on node41"]);
    cluster.assert_clean();
}

/// Twice, puts 60 kB into a PMI barrier and reads some of every rank's.
const EXCHANGE: &str = r#"#!/bin/bash
ask() { echo "$1" >&"$PMI_FD"; read -r reply <&"$PMI_FD"; }
ask 'cmd=init pmi_version=1 pmi_subversion=1'
printf -v filler %01000d 0
for round in 1 2; do
    for key in {1..60}; do ask "cmd=put key=$round-$PMI_RANK-$key value=$filler$PMI_RANK"; done
    ask cmd=barrier_in
    for ((rank = 0; rank < PMI_SIZE; rank++)); do
        ask "cmd=get key=$round-$rank-60"
        [[ $reply == *"value=$filler$rank" ]] || exit 9
    done
done
ask cmd=finalize
"#;

#[test]
fn agents_pass_a_large_barrier_on_unless_they_cannot_reach_each_other() {
    let Some(cluster) = cluster(16) else { return };
    cluster.write("exchange", EXCHANGE);
    let steps = "farspan run -N 16 ./exchange && awk '/wchar/ {print $2}' /proc/$PPID/task/*/io";
    let run = |request: &str| {
        let pool = format!(r#"FARSPAN_PORTS=61000-61009 farspan pool {request} -- sh -c "$STEPS""#);
        let done = cluster.user(&pool).env("STEPS", steps).finish().expect(0);
        let bytes: u64 = done.stdout.lines().map(|line| line.parse::<u64>().unwrap()).sum();
        (bytes / (2 * 16 * 60_000), done.stderr)
    };
    assert_eq!(run("-N 16"), (4, String::new()));
    assert_eq!(run("--hosts 'node[1-16]'"), (16, String::new()));
    // One node may call these ports only on the login node, as behind a firewall.
    let rule = "ip rule add to 10.77.0.0/25 ipproto tcp dport 61000-61009 prohibit".split(' ');
    cluster.tool(&["node", "node16"]).args(rule).succeed();
    let (_, said) = run("-N 16");
    assert_eq!(said.matches("node16 cannot reach another of the step's nodes").count(), 1);
    cluster.assert_clean();
}

#[test]
fn a_short_soak_finds_nothing() {
    if !privileged() {
        return;
    }
    let faults = ["power cut", "cut link", "coordinator killed"];
    let mut soak = Command::new(repository().join("tools/soak"));
    soak.args([FARSPAN, "--minutes=0"]).args(faults.map(|fault| format!("--fault={fault}")));
    let soak = soak.start();
    (1..=faults.len()).for_each(|rounds| soak.await_text("the lasting pool holds", rounds));
    assert!(soak.finish().expect(0).stdout.contains("passed: 3 rounds"));
}
