//! What only another kernel and other hardware can show. `tools/test-kernel` runs these on cgroup v2,
//! with two NUMA nodes that each have two cores of two threads.

use farspan_testkit::{Cluster, Run};

use crate::*;

const CPUS: &str = r#"awk '/^Cpus_allowed_list/ {print $2}' /proc/self/status"#;

fn sorted(output: String) -> Vec<String> {
    let mut lines: Vec<_> = output.lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
#[ignore = "needs tools/test-kernel"]
fn ranks_split_no_core_and_straddle_no_numa_node() {
    let desk = Desk::new();
    let masks = |ranks| sorted(desk.sh(&format!("farspan run -n {ranks} {CPUS}")).succeed());
    assert_eq!(masks(2), ["0-3", "4-7"]);
    assert_eq!(masks(3), ["0-1", "2-3", "4-5"]);
    assert_eq!(masks(4), ["0-1", "2-3", "4-5", "6-7"]);
}

#[test]
#[ignore = "needs tools/test-kernel"]
fn jobs_that_share_a_node_keep_to_their_own_cores() {
    let nodes = "NodeName=node1 Sockets=2 CoresPerSocket=2 ThreadsPerCore=2 RealMemory=1024
                 PartitionName=main Nodes=ALL Default=YES\nDefMemPerCPU=128";
    let builder = Cluster::of(1).set("CLUSTER_NODES_CONF", nodes);
    let Some(cluster) = with_farspan(builder.set("CLUSTER_CGROUP_CONF", "ConstrainCores=yes"))
    else {
        return;
    };
    cluster.write(
        "rank",
        &format!(
            "#!/bin/sh\n{CPUS}; touch up.$$; until [ $(ls up.* | wc -l) = 4 ]; do sleep 1; done"
        ),
    );
    let both = cluster
        .user("farspan run -n 2 -c 2 ./rank & farspan run -n 2 -c 2 ./rank && wait $!")
        .succeed();
    assert_eq!(sorted(both), ["0-1", "2-3", "4-5", "6-7"]);
}

#[test]
#[ignore = "needs tools/test-kernel"]
fn a_cgroup_that_only_throttles_limits_what_is_offered() {
    let confined = r#"group=$(mktemp -d /sys/fs/cgroup/test.XXXXXX)
                      echo 200M >$group/memory.high; echo $$ >$group/cgroup.procs
                      farspan run sh -c 'echo $((FARSPAN_MEMORY >> 20))'"#;
    assert_eq!(Desk::new().sh(confined).succeed(), "130\n");
}

#[test]
#[ignore = "needs tools/test-kernel"]
fn a_job_that_slurm_throttles_is_told_why_and_can_be_stopped() {
    let Some(cluster) =
        with_farspan(Cluster::of(1).set("CLUSTER_CGROUP_CONF", "AllowedRAMSpace=150"))
    else {
        return;
    };
    let hog = r#"exec farspan run --mem 200M perl -e 'push @held, "x" x 1e5 while 1'"#;
    let job = cluster.user(&format!("echo $$ >pid; {hog} 2>&1")).start();
    job.await_text("Past 200 MiB the kernel there slows them to a crawl", 1);
    cluster.user("kill -INT $(cat pid)").succeed();
    assert!(job.finish().expect(130).stdout.contains("--mem=400M"));
    cluster.assert_clean();
}
