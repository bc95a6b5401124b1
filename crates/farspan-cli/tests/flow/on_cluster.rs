//! The Redis example, and placement, on a real Slurm cluster.

use std::fs;

use farspan_testkit::{Cluster, Run, Running, repository};

use crate::{FARSPAN, counts};

const FLOW: &str =
    "echo $$ > pid && cd redis && exec farspan flow -N 3 --ranks-per-node 8 flow.toml";

/// Until there is a file `go`, half of the example's members wait before they write.
const GATED_SIM: &str = r#"#!/bin/bash
until [[ $1 == 1.* || -e ~/go ]]; do sleep 0.2; done
echo "$1 $2" >> ~/ran
exec ~/redis/real-sim "$@"
"#;

fn with_example() -> Option<Cluster> {
    let cluster = Cluster::of(3).up()?;
    cluster.install(FARSPAN);
    let mut copy =
        cluster.root(r#"cp -r "$0" redis && mv redis/sim redis/real-sim && chown -R hpc redis"#);
    copy.arg(repository().join("examples/redis")).succeed();
    cluster.write("redis/sim", GATED_SIM);
    Some(cluster)
}

fn half_done(cluster: &Cluster) -> Running {
    let flow = cluster.user(FLOW).start();
    flow.await_text("succeeded after", 4);
    flow
}

fn read(cluster: &Cluster, name: &str) -> String {
    fs::read_to_string(cluster.home().join(name)).unwrap()
}

#[test]
fn the_example_keeps_others_out_and_checks_every_value() {
    let Some(cluster) = with_example() else { return };
    let flow = half_done(&cluster);
    let said = flow.stderr();
    let shards = said.split("db is ready at ").nth(1).unwrap().lines().next().unwrap();
    let hosts: Vec<&str> =
        shards.split(',').map(|shard| shard.split_once(':').unwrap().0).collect();
    assert_eq!(hosts, ["10.77.0.1", "10.77.0.2", "10.77.0.3"]);
    for shard in shards.split(',') {
        let reply = cluster.user(&format!("redis-cli -u redis://{shard} keys '*'")).finish();
        assert!(reply.stdout.contains("NOAUTH"), "{reply:?}");
    }
    let processes = cluster.root("ps -eww -o args=").succeed();
    assert!(
        processes.contains("redis-server")
            && !processes.contains(&read(&cluster, "redis/flow.run/.farspan/secret"))
    );

    cluster.write("go", "");
    assert_eq!(counts(&flow.finish().expect(0), "sim"), [8, 0, 0, 0]);
    assert_eq!(read(&cluster, "redis/flow.run/analyse/output.log"), "all 80 values are right\n");
    cluster.assert_clean();
}

#[test]
fn a_killed_shard_fails_the_members_with_its_log() {
    let Some(cluster) = with_example() else { return };
    let flow = half_done(&cluster);
    let kill = "for pid in $(pgrep -x redis-server); do [[ $(readlink /proc/$pid/cwd) != */db/1 ]] || kill -KILL $pid; done";
    cluster.root(kill).succeed();
    let finished = flow.finish().expect(137);
    let finished = finished.says(&[
        "service db failed: rank 1 on node2",
        "db/1/output.log ends:",
        "Cluster state changed: ok",
    ]);
    assert_eq!(counts(&finished, "sim"), [4, 0, 4, 0]);
    assert_eq!(counts(&finished, "analyse"), [0, 0, 1, 0]);
    cluster.assert_clean();
}

#[test]
fn a_killed_flow_is_resumed_as_a_batch_job() {
    let Some(cluster) = with_example() else { return };
    let flow = half_done(&cluster);
    cluster.user("kill -KILL $(cat pid)").succeed();
    flow.finish().expect(137);
    cluster.assert_clean();

    cluster.write("go", "");
    let submit = "cd redis && id=$(farspan flow --submit --resume flow.toml) && { farspan wait $id; s=$?; farspan logs $id; exit $s; }";
    let resumed =
        cluster.user(submit).finish().expect(0).says(&["asking for 3 nodes with 2 CPUs each"]);
    assert_eq!(counts(&resumed, "sim"), [4, 4, 0, 0]);
    assert_eq!(read(&cluster, "ran").lines().count(), 16);
    assert_eq!(read(&cluster, "redis/flow.run/analyse/output.log"), "all 80 values are right\n");
    cluster.assert_clean();
}

#[test]
fn ranks_find_the_shard_beside_them() {
    let Some(cluster) = Cluster::of(3).up() else { return };
    cluster.install(FARSPAN);
    cluster.write(
        "flow.toml",
        r#"[service.db]
        nodes = 2
        overlap = true
        ports = ["main"]
        command = ["redis-server", "--bind", "{addr}", "--port", "{port.main}", "--requirepass", "test"]
        export = { SSDB = "{db.local}", REDISCLI_AUTH = "test" }
        [step.sim]
        needs = ["db"]
        ranks = 4
        command = ["sh", "-c", "[ ${SSDB%:*} = {addr} ] && redis-cli -u redis://{db.local} incr ranks"]
        [step.direct]
        after = ["sim"]
        nodes = 2
        mpi = "direct"
        command = ["sh", "-c", "echo $SLURM_STEP_ID"]"#,
    );
    cluster
        .user("farspan flow -N 1 flow.toml")
        .finish()
        .expect(2)
        .says(&["line 1", "needs 2 nodes"]);
    assert_eq!(cluster.user("scontrol show job").succeed().trim(), "No jobs in the system");

    let counted = cluster
        .user("farspan flow -N 3 --ranks-per-node 2 --starter-arg=--mpi=pmi2 flow.toml >&2 && sort flow.run/sim/*.log")
        .succeed();
    assert_eq!(counted, "1\n1\n2\n2\n");
    let steps = cluster.user("cat flow.run/direct/*.log").succeed();
    assert_eq!(steps, "1\n1\n", "srun starts these ranks, in a step of its own");
    cluster.assert_clean();
}
