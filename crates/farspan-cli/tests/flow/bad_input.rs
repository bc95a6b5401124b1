//! Flows that are refused before anything starts, and files as people save them.

use farspan_testkit::Run;

use crate::{Project, counts};

#[test]
fn mistakes_are_pointed_at_and_start_nothing() {
    let thousand = format!("{:?}", (0..1000).collect::<Vec<_>>());
    let huge = format!("[ensemble.a]\ncommand = 'true'\ngrid.x = {thousand}\ngrid.y = {thousand}");
    let db = "[service.db]\ncommand = 'true'\nports = ['main']\n";
    #[rustfmt::skip]
    let cases: &[(&str, &[&str])] = &[
        ("", &["there is no [service.NAME]"]),
        ("[step.a]\ncommand = [", &["line 2", "not valid TOML"]),
        ("[steps.a]\ncommand = 'true'", &["line 1", "did you mean \"step\""]),
        ("[step]\ncommand = 'true'", &["line 1", "[step.NAME]"]),
        ("[step.a]\ncommand = 'true'\nrnaks = 2", &["line 3", "did you mean \"ranks\""]),
        ("[step.a]\ncommand = 'true'\nranks = 2.5", &["line 3", "whole number"]),
        ("[step.a]\nranks = 2", &["line 1", "no command"]),
        ("[step.a]\ncommand = 'echo hi'", &["line 2", "list of words"]),
        ("[step.a]\ncommand = './absent'", &["line 1", "absent is not there"]),
        ("[step.'../a']\ncommand = 'true'", &["line 1", "cannot be a name"]),
        ("[step.a]\ncommand = 'true'\n[service.a]\ncommand = 'true'", &["line 3", "is taken"]),
        ("[step.a]\ncommand = 'true'\nafter = ['b']\n[step.b]\ncommand = 'true'\nafter = ['a']",
         &["line 6", "a waits for b waits for a"]),
        ("[step.a]\ncommand = 'true'\nafter = ['c']", &["line 3", "nothing is named \"c\""]),
        (&format!("{db}[step.a]\ncommand = 'true'\nafter = 'db'"), &["line 6", "belongs in needs"]),
        (&format!("{db}[step.a]\ncommand = ['echo', '{{db.addrs}}']"), &["line 5", "add \"db\" to needs"]),
        (&format!("{db}ready.port = 'mian'"), &["line 4", "did you mean \"main\""]),
        ("[ensemble.a]\ncommand = ['echo',\n'{tmep}']\ngrid.temp = [1]", &["line 3", "did you mean \"temp\""]),
        ("[ensemble.a]\ncommand = 'true'\nreplicas = 2\ntemplates = ['in.txt']", &["line 4", "in.txt, line 2", "{absent}"]),
        ("[ensemble.a]\ncommand = 'true'\nzip.x = [1, 2]\nzip.y = [1]", &["line 4", "has 1 values, but x has 2"]),
        ("[ensemble.a]\ncommand = 'true'\ngrid.x = [1, 1]", &["both x=1", "replicas"]),
        ("[ensemble.a]\ncommand = 'true'\ngrid.x = []", &["line 3", "no values"]),
        ("[ensemble.a]\ncommand = 'true'\ngrid.x = ['in', 'out']\ncopy = ['{x}.txt']", &["line 4", "out.txt is not there"]),
        ("[ensemble.a]\ncommand = 'true'\nreplicas = 4000000000", &["line 3", "the limit is 100000"]),
        (&huge, &["line 4", "1000000 members", "the limit is 100000"]),
        ("[step.a]\ncommand = ['echo', '{secret}']", &["line 2", "would show the secret"]),
        ("[step.a]\ncommand = 'true'\ncopy = ['.']", &["line 3", "holds the flow's directory"]),
        ("[step.a]\ncommand = 'true'\nranks = 5", &["line 1", "needs 5 CPUs", "has 4"]),
        (&format!("{db}ranks = 3\n[step.a]\ncommand = 'true'\nneeds = 'db'\nranks = 2"), &["line 5", "no room for it beside db"]),
    ];
    for (flow, phrases) in cases {
        let project = Project::new(flow);
        project.write("in.txt", "${fine} {replica}\n{absent}\n");
        project.flow_on(4, "").finish().expect(2).says(&["flow.toml"]).says(phrases);
        assert!(!project.path("flow.run").exists() && !project.path(".local").exists(), "{flow}");
    }
}

#[test]
fn a_file_saved_on_windows_runs_the_same() {
    let project = Project::new(
        "\u{feff}[Ensemble.a]\r\nCommand = ['cat', 'in.txt']\r\n\r\ncpus-per-rank = 1\r\n\
         templates = ['in.txt']\r\ngrid.T = [1.50]\r\n",
    );
    project.write("in.txt", b"caf\xe9 {T}\r\n");
    assert_eq!(counts(&project.flow("").finish().expect(0), "a"), [1, 0, 0, 0]);
    let output = std::fs::read(project.path("flow.run/a/T=1.50/output.log")).unwrap();
    assert_eq!(output, b"caf\xe9 1.50\r\n");

    project.write("flow.toml", b"\xff\xfe[\0s\0");
    project.flow("").finish().expect(2).says(&["UTF-16"]);
}

#[test]
fn a_directory_that_is_not_the_flows_own_is_left_alone() {
    let project = Project::new(
        "[step.src]\ncommand = ['sh', '-c', 'until [ -e {root}/go ]; do sleep .05; done']",
    );
    project.write("src/main.c", "precious");
    project.flow("--directory .").finish().expect(2).says(&["not empty and not a flow's"]);
    assert_eq!(project.read("src/main.c"), "precious");

    let first = project.flow("").start();
    first.await_text("src started", 1);
    project.flow("").finish().expect(2).says(&["another flow is running"]);
    project.write("go", "");
    first.finish().expect(0);
}
