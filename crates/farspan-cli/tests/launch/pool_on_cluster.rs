//! Pools over several nodes.

use farspan_testkit::Run;

use crate::*;

#[test]
fn steps_start_from_any_node_however_the_pool_was_made() {
    let Some(cluster) = cluster(3) else { return };
    let script = "#!/bin/bash
        set -e; farspan run -N 3 hostname | sort | xargs
        ssh node3 FARSPAN_POOL=$FARSPAN_POOL $(which farspan) run --hosts node2 hostname
        farspan run -N 3 sh -c '[ $FARSPAN_RANK != 2 ] || farspan run --hosts node1 hostname'
        farspan hello -N 3 | wc -l";
    cluster.write("steps", script);
    for pool in
        ["farspan pool -N 3", "salloc -Q -N 3 farspan pool", "farspan pool --hosts 'node[1-3]'"]
    {
        assert_eq!(
            cluster.user(&format!("{pool} -- ./steps")).succeed(),
            "node1 node2 node3\nnode2\nnode1\n3\n",
            "{pool}"
        );
    }
    // Rival steps of Slurm's own change nothing.
    let rivals =
        "for i in 1 2 3; do srun -Q --overlap true & farspan run -n 1 --detach true; done; wait";
    let ids = cluster
        .user(&format!("farspan pool -N 2 -- bash -c '{rivals}' | cut -d. -f2 | xargs"))
        .succeed();
    assert_eq!(ids, "0 1 2\n");
    cluster.assert_clean();
}

fn a_lost_node_fails_only_the_steps_on_it(request: &str) {
    let Some(cluster) = cluster(3) else { return };
    let script = "#!/bin/bash
        there=$(farspan run --detach --hosts node2,node3 sleep 600)
        here=$(farspan run --detach --hosts node1 sh -c 'until [ -e go ]; do sleep 0.1; done')
        until [ $(farspan status --ranks $there | wc -l) = 3 ]; do sleep 0.1; done; echo ready
        farspan wait $there; echo $?; read _; touch go; farspan wait $here; echo $?
        farspan run hostname | sort | xargs; farspan run -N 3 true; echo $?";
    cluster.write("steps", script);
    let mut pool = cluster.user(&format!("farspan pool {request} -- ./steps")).start();
    pool.await_text("ready", 1);
    cluster.tool(&["power-off", "node2"]).succeed();
    pool.await_text("lost node2", 1);
    // Slurm, too, gives the node up, which must not end the job or the agents' step.
    cluster.root("scontrol update NodeName=node2 State=DOWN Reason=test; sleep 3").succeed();
    pool.send(b"\n");
    let finished = pool.finish().expect(0).says(&["which has lost node2, has 2"]);
    assert_eq!(finished.stdout, "ready\n125\n0\nnode1 node3\n2\n");
    cluster.assert_clean();
}

#[test]
fn a_pool_under_srun_outlives_a_node() {
    a_lost_node_fails_only_the_steps_on_it("-N 3");
}

#[test]
fn a_pool_over_ssh_outlives_a_node() {
    a_lost_node_fails_only_the_steps_on_it("--hosts 'node[1-3]'");
}

#[test]
fn a_pool_outlives_a_node_that_reboots_before_slurm_has_missed_it() {
    let Some(cluster) = cluster(2) else { return };
    let steps =
        "farspan run -N 2 sh -c 'echo up; sleep 600'; read _; farspan run hostname; exec cat";
    let mut pool = cluster.user(r#"exec farspan pool -N 2 -- sh -c "$1""#).arg(steps).start();
    pool.await_text("up", 2);
    cluster.tool(&["power-off", "node2"]).succeed();
    pool.await_text("lost node2", 1);
    cluster.tool(&["power-on", "node2"]).succeed();
    cluster.root("until ssh node2 pgrep slurmd; do sleep 0.2; done; sleep 5").succeed();
    pool.send(b"\n");
    pool.await_text("node1\n", 1);
    // The paused starter must not be left behind, however the pool ends.
    cluster.root("kill -9 $(pgrep -f '^farspan pool')").succeed();
    pool.finish().expect(137);
    cluster.assert_clean();
}
