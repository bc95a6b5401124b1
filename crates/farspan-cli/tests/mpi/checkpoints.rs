//! Jobs that go back in the queue.

use farspan_testkit::eventually;

use crate::*;

/// Submits a job whose status is 75 until it has been restarted `restarts` times, and waits for it.
fn run_until(cluster: &Cluster, restarts: u32, flags: &str) -> (i32, String) {
    let program = format!(
        "sh -c 'echo attempt $FARSPAN_RESTARTS; [ $FARSPAN_RESTARTS = {restarts} ] || exit 75'"
    );
    let id = cluster.user(&format!("farspan submit {flags} {program}")).succeed();
    let id = id.trim();
    let mut waiter = cluster.user(&format!("farspan wait {id}")).start();
    eventually("the last attempt", || {
        // Slurm holds a requeued job back for two minutes. It needs only the second to have changed.
        cluster.root(&format!("squeue -h -t pending -j {id} -o %r | grep BeginTime && sleep 2 && scontrol update job={id} StartTime=now")).finish();
        (!waiter.is_running()).then_some(())
    });
    let logs = cluster.user(&format!("farspan logs {id}")).succeed();
    let file = std::fs::read_to_string(cluster.home().join(format!("farspan-{id}.out"))).unwrap();
    let attempts = |text: &str| {
        text.lines().filter(|line| line.starts_with("attempt")).collect::<Vec<_>>().join(", ")
    };
    assert_eq!(attempts(&logs), attempts(&file));
    (waiter.finish().status, attempts(&logs))
}

#[test]
fn a_job_is_requeued_on_its_code_up_to_the_cap_and_keeps_every_log() {
    on_cluster(|cluster| {
        let both = "attempt 0, attempt 1".to_string();
        assert_eq!(run_until(cluster, 1, "--requeue-on 75"), (0, both.clone()));
        assert_eq!(run_until(cluster, 9, "--requeue-on 3,75 --max-requeues 1"), (75, both));
        assert_eq!(run_until(cluster, 1, "--requeue-on 3"), (75, "attempt 0".into()));
    });
}
