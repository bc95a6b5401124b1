//! Records open whole: after a crash, and in every later release.

use std::time::Duration;

use farspan_testkit::{Run, repository};

use crate::*;

#[test]
fn a_killed_coordinator_leaves_a_record_that_agrees_with_what_clients_were_told() {
    let mut rng = fastrand::Rng::with_seed(11);
    let worker = "while id=$(farspan run -n 1 --detach sh -c 'exit $((${FARSPAN_STEP#*.} % 3))'); do
                      told=$(farspan wait --json $id); echo \"$told\" >>told; echo ended; done 2>/dev/null";
    for _ in 0..8 {
        let desk = Desk::new();
        let pool = desk
            .in_pool(&format!("echo $FARSPAN_POOL >pool; for i in 1 2 3; do {worker} & done; wait"))
            .start();
        pool.await_text("ended", 3);
        std::thread::sleep(Duration::from_micros(rng.u64(..200_000)));
        pool.signal(SIGKILL);
        pool.finish().expect(137);
        desk.assert_clean();

        let job = json(&desk.sh("farspan status --json $(cat pool)").succeed())[0].clone();
        assert!(
            job["state"] == "failed" && job["detail"].as_str().unwrap().contains("was killed"),
            "{job}"
        );
        let steps = job["steps"].as_array().unwrap();
        for told in std::fs::read_to_string(desk.path("told"))
            .unwrap()
            .lines()
            .map(|line| json(line)[0].clone())
        {
            let number: usize =
                told["id"].as_str().unwrap().split_once('.').unwrap().1.parse().unwrap();
            assert_eq!(told["outcome"], steps[number]["outcome"]);
            assert!(
                told["exit_status"] == number % 3
                    || told["detail"].as_str().unwrap().contains("its pool ended first"),
                "{told}"
            );
        }
    }
}

/// A desk with the records that format 1 wrote. They must never be rewritten to suit the reader.
pub fn with_format_1() -> Desk {
    let desk = Desk::new();
    let records = repository().join("crates/farspan-cli/tests/launch/format-1");
    desk.sh(r#"mkdir -p .local/state/farspan; cp -R "$1" .local/state/farspan/jobs; ln -s b4tch2 .local/state/farspan/jobs/42"#).arg(records).succeed();
    desk
}

#[test]
fn format_1_opens_whole() {
    let desk = with_format_1();
    let job = json(&desk.sh("farspan status --json 42").succeed())[0].clone();
    assert_eq!(
        (&job["state"], &job["restarts"], &job["hosts"], &job["name"]),
        (&"succeeded".into(), &1.into(), &"n[1-2]".into(), &"sweep".into())
    );
    assert_eq!(
        job["steps"][0]["nodes"][1]["ranks"][0],
        serde_json::json!({"rank": 1, "pid": 902, "ports": [40001]})
    );
    assert_eq!(
        (&job["steps"][1]["parent"], &job["steps"][1]["outcome"]["cause"]),
        (&"42.0".into(), &"node_lost".into())
    );
    let logs = desk
        .sh("farspan logs --label 42.0")
        .finish()
        .expect(0)
        .says(&["[1] careful", "only the start"]);
    assert_eq!(logs.stdout, "[0] one\n[1] two");
    desk.sh("farspan wait q7ued3").finish().expect(143).says(&["farspan kill"]);
}

#[test]
fn a_record_cut_at_any_point_still_opens_and_damage_is_named() {
    let desk = with_format_1();
    let directory = desk.path(".local/state/farspan/jobs/b4tch2");
    let (slot, path) = (
        farspan_launch::record::Slot { name: "b4tch2".into(), directory: directory.clone() },
        directory.join("1.jsonl"),
    );
    let whole = std::fs::read_to_string(&path).unwrap();
    for length in 0..whole.len() {
        std::fs::write(&path, &whole[..length]).unwrap();
        let attempt =
            farspan_launch::record::Attempt::read(&slot, 1, farspan_launch::record::Steps::All)
                .unwrap();
        assert_eq!(
            attempt.map(|attempt| attempt.closed),
            whole[..length].contains('\n').then_some(None)
        );
    }
    for (from, to, words) in [
        ("\"ready\"", "ready", "1.jsonl: line 2 is damaged"),
        ("\"format\":1", "\"format\":2", "upgrade Farspan"),
    ] {
        std::fs::write(&path, whole.replace(from, to)).unwrap();
        desk.sh("farspan status 42").finish().expect(125).says(&[words]);
    }
}

#[test]
fn a_record_holds_no_value_of_the_environment_and_a_job_runs_without_one() {
    let desk = Desk::new();
    desk.sh("TOKEN=hush1 farspan run --env OTHER=hush2 true && grep -rq opened .local && ! grep -r hush .local").succeed();
    let finished =
        desk.sh("FARSPAN_STATE_DIR=/dev/null/records farspan run echo ran").finish().expect(0);
    assert_eq!(finished.says(&["the job goes on", "/dev/null/records"]).stdout, "ran\n");
}
