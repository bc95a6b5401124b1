//! Planned files on a real Slurm cluster that boots its nodes on demand.

use farspan_testkit::{Cluster, Run, eventually};

use crate::support::{FARSPAN, Site};

/// Two nodes of `machine` that really have `real_mib`, defined by nothing but `plan`'s files.
fn planned(site: &Site, machine: &str, real_mib: u64, flags: &str) -> Option<Cluster> {
    site.write(
        "slurmd.txt",
        format!("NodeName=ip-10-0-0-7 CPUs=2 Boards=1 RealMemory={real_mib}\nUpTime=0-00:01:00\n"),
    );
    let facts = format!("--catalog ec2.json --real-memory {machine}=slurmd.txt");
    site.nodes(&format!(
        "plan {facts} --types {machine} --count 2 --node-name node --out out {flags}"
    ))
    .expect(0);
    let include = |name: &str| format!("Include {}", site.path("out").join(name).display());
    let cluster = Cluster::of(2).cloud().set("CLUSTER_PHYS_MB", real_mib);
    cluster
        .set("CLUSTER_NODES_CONF", include("nodes.conf"))
        .set("CLUSTER_CGROUP_CONF", include("cgroup.conf"))
        .up()
}

/// Submits two jobs of one CPU and `memory`, and gives the node of each.
fn submit_two(cluster: &Cluster, memory: &str, command: &str) -> Vec<String> {
    let submit = format!("sbatch -c1 --mem={memory} -o out.%j --wrap \"$1\"");
    cluster.user(&format!("{submit} && {submit}")).arg(command).succeed();
    eventually("both jobs to get a node", || {
        let nodes: Vec<_> = cluster
            .user("squeue -h -o %N")
            .succeed()
            .split_whitespace()
            .map(String::from)
            .collect();
        (nodes.len() == 2).then_some(nodes)
    })
}

#[test]
fn at_95_percent_two_halves_take_two_nodes_and_the_whole_is_refused() {
    let site = Site::new();
    let Some(cluster) = planned(&site, "m5.large", 7800, "--policy percent") else { return };
    assert_eq!(submit_two(&cluster, "4G", "sleep 600").len(), 2);
    assert_eq!(cluster.user("squeue -h -o %N").finish().sorted_lines(), ["node1", "node2"]);
    cluster.user("sbatch --mem=8G --wrap true").finish().expect(1).says(&["Memory specification"]);
}

#[test]
fn at_nominal_two_halves_share_a_node_that_has_less_and_the_whole_is_accepted() {
    let site = Site::new();
    // 88%, which Slurm's own threshold of 90 would drain.
    let Some(cluster) = planned(&site, "m5.large", 7200, "") else { return };
    assert_eq!(submit_two(&cluster, "4G", "sleep 600"), ["node1", "node1"]);
    cluster.user("sbatch -p od-8-gb --mem=8G --wrap 'sleep 600'").succeed();
    let states = eventually("both nodes to register", || {
        let states = cluster.user("sinfo -h -N -p on-demand -o %t").succeed();
        (!states.contains(['#', '~'])).then_some(states)
    });
    assert_eq!(states, "alloc\nmix\n");
}

/// Fills `FARSPAN_MEMORY` and holds it until the other job has filled its own.
const FILL: &str = r#"#!/usr/bin/env python3
import glob, os, time
held = b"\1" * int(os.environ["FARSPAN_MEMORY"])
open("full." + os.environ["SLURM_JOB_ID"], "w").close()
while len(glob.glob("full.*")) < 2:
    time.sleep(0.1)
time.sleep(1)
print("held", len(held))
"#;

#[test]
fn two_jobs_on_one_node_can_each_fill_the_memory_that_fit_predicts() {
    let site = Site::new();
    let Some(cluster) = planned(&site, "t3.small", 1800, "") else { return };
    cluster.install(FARSPAN);
    cluster.write("fill", FILL);
    assert_eq!(
        submit_two(&cluster, "1G", "farspan run ./fill; echo status $?"),
        ["node1", "node1"]
    );

    let fit = site
        .json("fit out/nodes.conf --catalog ec2.json --real-memory t3.small=slurmd.txt --mem 1G");
    let predicted = &fit["groups"][0]["fits"]["farspan_memory"];
    for job in ["out.1", "out.2"] {
        let output = eventually("the job to end", || {
            std::fs::read_to_string(cluster.home().join(job))
                .ok()
                .filter(|output| output.contains("status"))
        });
        assert_eq!(output, format!("held {predicted}\nstatus 0\n"));
    }
}
