//! Every way that a job can end, under srun and under ssh: the right status, the right host, and
//! nothing left behind.

use std::time::{Duration, Instant};

use farspan_testkit::{Cluster, Run, Running, eventually};

use crate::*;

/// Every rank leaves a daemon and says "up"; when all have, the one on node2 does `$1`.
const RANK: &str = r#"#!/bin/bash
setsid sleep 600 </dev/null >/dev/null 2>&1 &
echo up
touch "up.$FARSPAN_POOL.$FARSPAN_RANK"
until (($(ls "up.$FARSPAN_POOL".* | wc -l) == FARSPAN_SIZE)); do sleep 0.05; done
[[ $(hostname) != node2 ]] || eval "$1"
sleep 600
"#;

struct Stage {
    cluster: Cluster,
    run: &'static str,
}

impl Stage {
    fn new(run: &'static str) -> Option<Self> {
        let cluster =
            with_farspan(Cluster::of(3).set("CLUSTER_MEM_MB", 512).set("CLUSTER_CPUS", 2))?;
        cluster.write("rank", RANK);
        Some(Self { cluster, run })
    }

    fn script(&self, script: &str) -> std::process::Command {
        self.cluster.user(&script.replace("RUN", self.run))
    }

    /// Starts a job that does nothing, with its coordinator's process id in the file `pid`.
    fn idle(&self) -> Running {
        let job = self.script("echo $$ >pid; exec RUN ./rank 'echo ready'").start();
        job.await_text("ready", 1);
        job
    }

    #[track_caller]
    fn ends(&self, script: &str, status: i32, words: &[&str]) -> farspan_testkit::Finished {
        let finished = self.script(script).finish().expect(status).says(words);
        self.cluster.assert_clean();
        finished
    }

    fn processes_on(&self, node: &str) -> String {
        self.cluster.tool(&["node", node, "ps", "-u", "hpc", "-o", "args="]).finish().stdout
    }
}

fn by_a_rank(stage: Stage) {
    stage.ends("RUN ./rank 'exit 7'", 7, &["rank 1 on node2 (./rank) exited with status 7"]);
    stage.ends("RUN ./rank 'kill -SEGV $$'", 139, &["rank 1 on node2", "SIGSEGV"]);
    let shm = "RUN ./rank 'touch /dev/shm/$$:$UID:0; kill -KILL $$'";
    assert!(
        !stage.ends(shm, 137, &["rank 1 on node2", "SIGKILL"]).stderr.contains("out of memory")
    );
    for hog in ["exec dd", "dd"] {
        let script =
            format!("RUN ./rank '{hog} if=/dev/zero of=/dev/null bs=900M count=1 || exit'");
        stage.ends(
            &script,
            137,
            &[
                "rank 1 on node2",
                "out of memory",
                "limit on node2 is",
                "peaked at",
                "FARSPAN_MEMORY",
            ],
        );
    }
    stage.ends("RUN -t 2s ./rank", 143, &["time limit of 2s"]);
    let finished = stage.ends("RUN sh -c 'setsid sleep 600 & echo done'", 0, &[]);
    assert_eq!(finished.stdout, "done\n".repeat(3));
}

fn by_a_file(stage: Stage) {
    for node in ["node1", "node3"] {
        stage
            .cluster
            .tool(&[
                "node",
                node,
                "sh",
                "-c",
                "mkdir /run/scratch/here; cp /bin/sleep /run/scratch/here",
            ])
            .succeed();
    }
    stage.ends(
        "RUN /run/scratch/here/sleep 600",
        127,
        &["rank 1 on node2", "/run/scratch/here/sleep was not found"],
    );
    stage.ends(
        "RUN --chdir /run/scratch/here sleep 600",
        125,
        &["rank 1 on node2", "cannot enter the directory /run/scratch/here"],
    );
    assert_eq!(stage.ends("set -o pipefail; RUN yes | head -n 1", 141, &[]).stderr, "");
    stage.ends("RUN ./rank >/dev/full", 125, &["on login", "No space left on device"]);
    stage
        .cluster
        .tool(&[
            "node",
            "node2",
            "mount",
            "-t",
            "tmpfs",
            "-o",
            "size=64k,mode=1777",
            "small",
            "/run/scratch",
        ])
        .succeed();
    stage.ends(
        "RUN --output '/run/scratch/{rank}.log' ./rank yes",
        125,
        &["on node2", "/run/scratch/1.log", "No space left on device"],
    );
}

fn by_a_kill(stage: Stage) {
    stage.ends(
        "RUN ./rank 'kill -KILL $(ps -o ppid= $PPID)'",
        125,
        &["lost node2", "agent was killed"],
    );
    stage.ends(
        "RUN ./rank 'kill -KILL $PPID'",
        125,
        &["on node2", "parent of the ranks was killed"],
    );
    for (signal, words) in
        [(SIGKILL, ""), (SIGINT, "interrupted by SIGINT"), (SIGTERM, "SIGTERM from outside")]
    {
        let job = stage.idle();
        stage.script(&format!("kill -{signal} $(cat pid)")).succeed();
        job.finish().expect(128 + signal).says(&[words]);
        stage.cluster.assert_clean();
    }
}

fn by_a_power_cut(stage: Stage) {
    let job = stage.idle();
    stage.cluster.tool(&["power-off", "node2"]).succeed();
    job.finish().expect(125).says(&["lost node2", "stopped answering"]);
    stage.cluster.tool(&["power-on", "node2"]).succeed();
    stage.cluster.assert_clean();
}

fn by_a_cut_link(stage: Stage) {
    let job = stage.idle();
    stage.cluster.root("ip link set node2 down").succeed();
    let cut = Instant::now();
    job.await_text("lost node2", 1);
    eventually("the ranks on the cut node to end", || {
        let left = stage.processes_on("node2");
        (!left.contains("sleep") && !left.contains("farspan")).then_some(())
    });
    assert!(
        cut.elapsed() < Duration::from_secs(20),
        "both sides took {:?} to notice",
        cut.elapsed()
    );
    stage.cluster.root("ip link set node2 up").succeed();
    job.finish().expect(125);
    stage.cluster.assert_clean();
}

/// In one job the coordinator is suspended, and in the other the agents and the ranks.
fn not_by_a_pause(stage: Stage) {
    let rank = "#!/bin/bash\necho $PPID $$ $(ps -o ppid= $PPID) >$1.$HOSTNAME; echo ready\n\
                until [[ -e go ]]; do echo more; sleep 0.2; done; echo finished\n";
    stage.cluster.write("paused", rank);
    let jobs = ["near", "far"].map(|name| {
        stage.script(&format!("RUN --mem 200M ./paused {name} & echo $! >{name}; wait $!")).start()
    });
    jobs.iter().for_each(|job| job.await_text("ready", 3));
    let signal = |name: &str| {
        stage.script(&format!("kill -{name} $(cat near)")).succeed();
        for node in ["node1", "node2", "node3"] {
            let kill = format!("kill -{name} $(cat far.{node})");
            stage.cluster.tool(&["node", node, "sh", "-c", &kill]).succeed();
        }
    };
    signal("STOP");
    std::thread::sleep(Duration::from_secs(22));
    signal("CONT");
    stage.cluster.write("go", "");
    for job in jobs {
        assert_eq!(job.finish().expect(0).stdout.matches("finished").count(), 3);
    }
    stage.cluster.assert_clean();
}

macro_rules! under {
    ($starter:ident, $run:literal, $($ending:ident),*) => {
        mod $starter {
            $(#[test]
            fn $ending() {
                super::Stage::new($run).into_iter().for_each(super::$ending);
            })*
        }
    };
}

under!(
    srun,
    "farspan run -N 3",
    by_a_rank,
    by_a_file,
    by_a_kill,
    by_a_power_cut,
    by_a_cut_link,
    not_by_a_pause
);
under!(
    ssh,
    "farspan run --hosts node1,node2,node3",
    by_a_rank,
    by_a_file,
    by_a_kill,
    by_a_power_cut,
    by_a_cut_link,
    not_by_a_pause
);

#[test]
fn slurms_own_time_limit_and_cancellation_are_explained() {
    let Some(stage) = Stage::new("farspan run -N 3 --mem 200M") else { return };
    let batch = stage.script("farspan submit -N 3 --mem 200M -t 5 ./rank 'touch batch'").succeed();
    let job = stage.idle();
    eventually("the batch job to start", || {
        stage.cluster.home().join("batch").exists().then_some(())
    });
    stage
        .cluster
        .root("for job in $(squeue -h -o %i); do scontrol update JobId=$job EndTime=now+1; done")
        .succeed();
    job.finish().expect(143).says(&["time limit"]);
    stage.ends(&format!("farspan wait {batch}"), 143, &["time limit"]);

    let job = stage.idle();
    stage.script("scancel --me").succeed();
    job.finish().expect(143).says(&["cancel"]);
    stage.cluster.assert_clean();
}

#[test]
fn a_job_that_slurm_suspends_goes_on_afterwards() {
    let Some(cluster) = cluster(2) else { return };
    let job = cluster
        .user("farspan run -N 2 sh -c 'echo ready; until [ -e go ]; do sleep 0.1; done'")
        .start();
    job.await_text("ready", 2);
    cluster.root("job=$(squeue -h -o %i); scontrol suspend $job && sleep 22 && scontrol resume $job && touch go").succeed();
    assert_eq!(job.finish().expect(0).stderr, "");
}
