//! When services start, are ready and stop, and what their deaths do.

use std::os::unix::fs::PermissionsExt;

use farspan_testkit::{Run, eventually};

use crate::{Project, counts};

#[test]
fn a_service_is_ready_before_its_dependants_and_stops_after_them() {
    let project = Project::new(
        r#"[step.before]
        ranks = 4
        command = ["sh", "-c", "[ {rank} != 0 ] || echo before >> {root}/order"]

        [service.db]
        ranks = 2
        ports = ["main", "bus"]
        command = ["sh", "{root}/serve", "{rank} {port.main} {port.bus}", "{root}/order"]
        ready = { log = "serving", command = ["test", "-e", "late"] }
        setup = ["sh", "-c", "echo setup $# >> {root}/order", "-", "{db.addrs...}"]
        export = { BUS = "{db.ports.bus}" }

        [step.use]
        needs = ["db"]
        after = ["before"]
        command = ["sh", "-c", "echo {db.addrs} $BUS; echo use >> {root}/order"]

        [step.last]
        after = ["use"]
        ranks = 4
        command = ["sh", "-c", "[ {rank} != 0 ] || echo last >> {root}/order"]"#,
    );
    project.write(
        "serve",
        r#"trap 'echo stop >> "$2"; exit' TERM
        echo "$1" > me; sleep .2; echo up >> "$2"; echo serving; sleep .2; touch late
        sleep 600 & wait"#,
    );
    assert_eq!(counts(&project.flow_on(4, "").finish().expect(0), "db"), [1, 0, 0, 0]);
    assert_eq!(project.read("order"), "before\nup\nup\nsetup 2\nuse\nstop\nstop\nlast\n");
    let shards = [0, 1].map(|shard| project.read(&format!("flow.run/db/{shard}/me")));
    let [a, b] = [0, 1].map(|shard| shards[shard].split_whitespace().collect::<Vec<_>>());
    assert_eq!([a[0], b[0]], ["0", "1"]);
    assert_eq!(std::collections::HashSet::from([a[1], a[2], b[1], b[2]]).len(), 4);
    let expected = format!("127.0.0.1:{},127.0.0.1:{} {},{}\n", a[1], b[1], a[2], b[2]);
    assert_eq!(project.read("flow.run/use/output.log"), expected);
    project.assert_clean();
}

#[test]
fn a_shard_that_exits_even_cleanly_fails_its_dependants() {
    let project = Project::new(
        r#"[service.db]
        ranks = 2
        command = ["sh", "-c", "until [ -e quit ]; do sleep .05; done; echo goodbye from {rank}"]
        [ensemble.sim]
        needs = ["db"]
        command = ["sleep", "600"]
        replicas = 60
        retries = 5"#,
    );
    let flow = project.flow_on(4, "--keep-going").start();
    flow.await_text("sim started", 1);
    project.write("flow.run/db/1/quit", "");
    let finished = flow.finish().expect(1).says(&["service db failed: rank 1", "| goodbye from 1"]);
    assert_eq!(counts(&finished, "sim"), [0, 0, 60, 0]);
    project.assert_clean();
}

#[test]
fn a_service_that_is_never_ready_says_why() {
    let cases = [
        ("ports = ['main']\nready.timeout = '1s'", 1, "did not answer at 127.0.0.1:"),
        ("ready = { log = 'up', timeout = 1 }", 1, "did not write \"up\""),
        ("ready = { command = 'false', timeout = 1 }", 1, "ready command did not succeed"),
        ("setup = ['sh', '-c', 'echo no quorum; exit 9']", 9, "| no quorum"),
    ];
    for (keys, status, phrase) in cases {
        let project = Project::new(&format!(
            "[step.use]\nneeds = 'db'\ncommand = 'true'\n[service.db]\ncommand = ['sleep', '600']\n{keys}"
        ));
        let finished =
            project.flow_on(2, "").finish().expect(status).says(&["service db failed", phrase]);
        assert_eq!(counts(&finished, "use"), [0, 0, 1, 0]);
    }
}

#[test]
fn a_step_that_a_service_leaves_no_room_for_fails_and_does_not_hang() {
    let project = Project::new(
        "[service.db]\ncommand = ['sleep', '600']\n\
         [step.a]\nneeds = 'db'\ncommand = 'true'\n\
         [step.b]\nafter = 'a'\nranks = 2\ncommand = 'true'\n\
         [step.c]\nafter = 'b'\nneeds = 'db'\ncommand = 'true'",
    );
    project.flow_on(2, "").finish().expect(2).says(&["b failed", "no room for it beside db"]);
    project.write("flow.toml", project.read("flow.toml").replacen('\n', "\noverlap = true\n", 1));
    project.flow_on(2, "").succeed();
}

#[test]
fn a_flow_in_a_step_has_only_that_steps_share() {
    let project = Project::new(
        "[service.db]\ncommand = ['sleep', '600']\n[step.a]\nneeds = 'db'\nranks = 2\ncommand = 'true'",
    );
    let within = |cpus: u32| {
        project
            .sh(&format!("farspan pool -n 4 -- farspan run -n 1 -c {cpus} farspan flow flow.toml"))
    };
    within(2).finish().expect(2).says(&["line 3", "no room for it beside db"]);
    within(3).succeed();
}

#[test]
fn the_secret_is_private() {
    let project = Project::new(
        r#"[service.db]
        command = ["sh", "-c", "cat conf; until [ -e quit ]; do sleep .05; done"]
        templates = ["conf"]
        export = { KEY = "{secret}" }
        [step.use]
        needs = ["db"]
        command = ["sh", "-c", "[ $KEY = $(cat {secret_file}) ] && touch same && sleep 600"]"#,
    );
    project.write("conf", "password {secret}\n");
    let flow = project.flow_on(2, "").start();
    eventually("the step to see the secret", || {
        project.path("flow.run/use/same").exists().then_some(())
    });
    let secret = project.read("flow.run/.farspan/secret");
    assert_eq!(project.read("flow.run/db/0/conf"), format!("password {secret}\n"));
    for private in ["db", "db/0/conf", ".farspan/secret"] {
        let mode = project.path("flow.run").join(private).metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0, "{private}");
    }
    project.write("flow.run/db/0/quit", "");
    let finished = flow.finish().expect(1).says(&["| password {secret}"]);
    let records = project.sh("find .local -type f -exec cat {} +").succeed();
    assert!(
        secret.len() == 64
            && records.contains("sleep")
            && !(records + &finished.stderr).contains(&secret)
    );
}
