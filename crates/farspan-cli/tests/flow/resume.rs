//! What `--resume` skips, and what it must not.

use farspan_testkit::Run;

use crate::{Project, SIGKILL, counts};

const SWEEP: &str = r#"
[ensemble.sim]
command = ["sh", "{root}/sim", "{x}"]
grid = { x = [1, 2] }
templates = ["input"]

[step.analyse]
after = ["sim"]
command = ["sh", "-c", "echo analyse $(ls {sim.dir} | grep -c x=) >> {root}/ran"]
"#;

#[test]
fn only_what_has_changed_runs_again() {
    let project = Project::new(SWEEP);
    project.write("sim", "echo $1 >> ~/ran");
    project.write("input", "{x}");
    let resume = || {
        project.flow("--resume").succeed();
        project.ran()
    };
    let edit = |from: &str, to: &str| {
        project.write("flow.toml", project.read("flow.toml").replace(from, to))
    };
    assert_eq!(resume(), ["1", "2", "analyse 2"]);
    assert_eq!(resume(), [""; 0]);
    edit("grid =", "retries = 3\ntime = '1h'\ngrid =");
    assert_eq!(resume(), [""; 0]);
    edit("[1, 2]", "[0, 1, 2]");
    assert!(project.flow("--resume --dry-run --json").succeed().contains(r#""skipped":2"#));
    assert_eq!(resume(), ["0", "analyse 3"]);
    edit("[0, 1, 2]", "[0, 1]");
    assert_eq!(resume(), ["analyse 2"]);
    std::fs::remove_dir_all(project.path("flow.run/sim/x=1")).unwrap();
    assert_eq!(resume(), ["1", "analyse 2"]);
    project.write("input", "{x} ");
    assert_eq!(resume(), ["0", "1", "analyse 2"]);
    project.write("sim", "echo $1 >>  ~/ran");
    assert_eq!(resume(), ["0", "1", "analyse 2"]);
    project.flow("").succeed();
    assert_eq!(project.ran(), ["0", "1", "analyse 2"]);
}

#[test]
fn a_killed_flow_goes_on_from_a_torn_journal() {
    let project = Project::new(SWEEP);
    project.write("sim", "[ $1 = 1 -o -e ~/go ] || sleep 600; echo $1 >> ~/ran");
    project.write("input", "");
    let flow = project.flow_on(2, "").start();
    flow.await_text("sim/x=1 succeeded", 1);
    flow.signal(SIGKILL);
    flow.finish();
    project.assert_clean();
    let journal = "flow.run/.farspan/journal";
    project.write(journal, project.read(journal) + "void 12 sim/x=1");
    project.write("go", "");
    assert_eq!(counts(&project.flow("--resume").finish().expect(0), "sim"), [1, 1, 0, 0]);
    assert_eq!(project.ran(), ["1", "2", "analyse 2"]);
}

#[test]
fn what_was_written_to_a_service_is_written_again_unless_that_is_persistent() {
    for (persistent, again) in [(false, &["write"][..]), (true, &[])] {
        let project = Project::new(&format!(
            r#"[service.db]
            command = ["sleep", "600"]
            persistent = {persistent}
            [step.write]
            needs = ["db"]
            command = ["sh", "-c", "touch {{db.dirs}}/data; echo write >> ~/ran"]
            [step.read]
            needs = ["db"]
            after = ["write"]
            command = ["ls", "{{db.dirs}}/data", "{{root}}/go"]"#
        ));
        project.flow_on(2, "").finish().expect(2);
        assert_eq!(project.ran(), ["write"]);
        project.write("go", "");
        let resumed = project.flow_on(2, "--resume").finish().expect(0);
        assert_eq!(project.ran(), again);
        assert_eq!(resumed.stderr.contains("all of write runs again, because db"), !persistent);
        assert_eq!(counts(&project.flow_on(2, "--resume").finish().expect(0), "db"), [0, 1, 0, 0]);
    }
}
