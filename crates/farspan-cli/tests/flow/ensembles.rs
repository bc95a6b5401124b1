//! Members, their files, and what a failure does to the rest.

use farspan_testkit::Run;

use crate::{Project, SIGINT, counts, reports};

#[test]
fn zip_grid_and_replicas_multiply() {
    let project = Project::new(
        r#"[ensemble.sim]
        command = ["sh", "-c", "echo {member} {a} {b} {T} {replica} {rank}/{size} >> {root}/ran"]
        ranks = 2
        zip = { a = [1, 2], b = ["x", "y"] }
        grid = { T = [0.10, 1e3] }
        replicas = 2

        [step.count]
        after = ["sim"]
        command = ["ls", "-d", "{sim.dirs...}"]"#,
    );
    let finished =
        project.flow_on(4, "").finish().expect(0).says(&["sim/a=2,b=y,T=1e3,replica=1 succeeded"]);
    assert_eq!(counts(&finished, "sim"), [8, 0, 0, 0]);
    let mut expected = Vec::new();
    for pair in ["1 x", "2 y"] {
        for rest in ["0.10 0", "0.10 1", "1e3 0", "1e3 1"] {
            let member = expected.len() / 2;
            expected.extend((0..2).map(|rank| format!("{member} {pair} {rest} {rank}/2")));
        }
    }
    assert_eq!(project.ran(), expected);
    assert_eq!(project.read("flow.run/count/output.log").lines().count(), 8);
    assert_eq!(project.read("flow.run/sim/members.jsonl").lines().count(), 8);
}

#[test]
fn members_get_their_files() {
    let project = Project::new(
        r#"[ensemble.sim]
        command = ["./bin/sim"]
        grid = { mesh = ["coarse", "fine"] }
        copy = ["tables"]
        link = ["meshes/{mesh}.dat"]
        templates = ["in/input.txt"]
        tag = ";""#,
    );
    project.write("tables/deep/t", "table\n");
    project.write("meshes/coarse.dat", "few\n");
    project.write("meshes/fine.dat", "many\n");
    project.write("in/input.txt", "mesh=;mesh; ${mesh} {mesh};\n");
    project.write(
        "script",
        "#!/bin/sh\ncat input.txt tables/deep/t *.dat; rm -r tables; test -L *.dat\n",
    );
    project.sh("install -D script bin/sim && cd / && farspan flow ~/flow.toml").succeed();
    assert_eq!(
        project.read("flow.run/sim/mesh=fine/output.log"),
        "mesh=fine ${mesh} {mesh};\ntable\nmany\n"
    );
    assert_eq!(project.read("tables/deep/t"), "table\n");
}

#[test]
fn values_stay_text() {
    let long = "x".repeat(400);
    let values = [
        "$(touch pwned); `id`",
        "a b",
        "a_b",
        "../../up",
        "{rank}",
        "{{rank}}",
        "{secret}",
        "é\n'\"",
        "",
        &long,
    ];
    let project = Project::new(&format!(
        "[ensemble.e]\ncommand = ['sh', '-c', 'printf %s \"$0|$V|$(cat in)\"', '{{v}}']\n\
         env.V = '{{v}}'\ntemplates = ['in']\ngrid.v = {}",
        serde_json::json!(values)
    ));
    project.write("in", "{v}.");
    let members = reports(&mut project.flow("--json"), 0);
    assert_eq!(members.len(), values.len());
    for (member, value) in members.iter().zip(values) {
        let log = std::path::Path::new(member["log"].as_str().unwrap());
        assert_eq!(std::fs::read_to_string(log).unwrap(), format!("{value}|{value}|{value}."));
        assert!(log.parent().unwrap().parent().unwrap().ends_with("flow.run/e"));
    }
}

#[test]
fn a_failure_stops_what_has_not_started_unless_told_to_keep_going() {
    let project = Project::new(
        r#"[ensemble.sim]
        command = ["sh", "-c", "echo oh no; [ {replica} != 1 ] || exit 7"]
        replicas = 100
        [step.analyse]
        after = ["sim"]
        command = "true"
        [step.other]
        command = "true""#,
    );
    let stopped =
        project.flow_on(2, "").finish().expect(7).says(&["sim/replica=1 failed", "| oh no"]);
    assert!(counts(&stopped, "sim")[3] > 0 && counts(&stopped, "sim")[2] == 1, "{stopped:?}");

    let went_on = project.flow_on(2, "--keep-going").finish().expect(7).says(&["moved to"]);
    assert_eq!(counts(&went_on, "sim"), [99, 0, 1, 0]);
    assert_eq!(counts(&went_on, "analyse"), [0, 0, 0, 1]);
    assert_eq!(counts(&went_on, "other"), [1, 0, 0, 0]);
    assert_eq!(project.read("flow.run/.earlier/1/sim/replica=1/output.log"), "oh no\n");
}

#[test]
fn a_retry_starts_afresh_unless_persistent() {
    let step = |name: &str, more: &str| {
        format!(
            "[step.{name}]\ncommand = ['sh', '-c', 'echo >> n; [ $(wc -l < n) = 2 ]']\nretries = 2\n{more}\n"
        )
    };
    let project = Project::new(&(step("fresh", "") + &step("kept", "persistent = true")));
    let steps = reports(&mut project.flow("--json --keep-going"), 1);
    let summary =
        |at: usize| (steps[at]["state"].as_str().unwrap(), steps[at]["attempts"].as_u64().unwrap());
    assert_eq!([summary(0), summary(1)], [("failed", 3), ("succeeded", 2)]);
}

#[test]
fn ctrl_c_stops_everything() {
    let project = Project::new(
        "[service.db]\ncommand = ['sleep', '600']\n\
         [ensemble.sim]\nneeds = 'db'\ncommand = ['sleep', '600']\nreplicas = 500",
    );
    let flow = project.flow_on(3, "").start();
    flow.await_text("sim started", 1);
    flow.signal(SIGINT);
    let finished = flow.finish().expect(130).says(&["interrupted by SIGINT"]);
    assert_eq!(counts(&finished, "sim"), [0, 0, 0, 500]);
    project.assert_clean();
}

#[test]
fn a_dry_run_starts_nothing_and_a_pool_is_joined() {
    let project =
        Project::new("[ensemble.sim]\ncommand = ['sh', '-c', 'echo $FARSPAN_POOL']\nreplicas = 20");
    let shown = project.flow("--dry-run").succeed();
    assert!(shown.contains("sim/replica=7") && shown.contains("and 12 more"), "{shown}");
    assert!(!project.path("flow.run").exists());

    let pool = project
        .sh("farspan pool -- sh -c 'farspan flow flow.toml >&2 && echo $FARSPAN_POOL'")
        .succeed();
    assert_eq!(project.read("flow.run/sim/replica=19/output.log"), pool);
}

#[test]
fn a_terminal_gets_live_progress() {
    let project = Project::new(
        "[ensemble.sim]\nreplicas = 3\n\
         command = ['sh', '-c', 'until [ {replica} = 0 -o -e {root}/go ]; do sleep .05; done']",
    );
    let flow = project
        .sh("TERM=xterm script -qec 'stty cols 80 rows 24; farspan flow -n 3 flow.toml' /dev/null")
        .start();
    flow.await_text("1/3, 2 running", 1);
    project.write("go", "");
    assert!(!flow.finish().expect(0).stdout.contains("succeeded after"));
}
