//! Pools on one machine: the ledger, the queue, and the commands that follow steps.

use std::collections::HashSet;

use farspan_testkit::Run;

use crate::*;

#[test]
fn a_step_behaves_like_a_run_and_the_pool_ends_as_its_command() {
    let desk = Desk::new();
    let script = "echo in | X=1 farspan run -n 2 --label sh -c 'echo $(cat) $X $FARSPAN_CPUS' | sort
                  farspan run -n 1 sh -c 'exit 9'; echo $?
                  farspan run -n 1 --time 0.3s sleep 600; echo $?
                  farspan run -n 1 --detach sh -c 'setsid sleep 600 & sleep 600' >/dev/null; exit 5";
    let finished = desk
        .in_pool(script)
        .finish()
        .expect(5)
        .says(&["exited with status 9", "time limit of 0.3s"]);
    assert_eq!(finished.stdout, "[0] in 1 1\n[1] 1 1\n9\n143\n");
    desk.assert_clean();
}

#[test]
fn steps_can_be_followed_while_they_run_and_after_the_pool_has_gone() {
    let desk = Desk::new();
    let script = "id=$(farspan run -n 2 --detach sh -c 'echo $$; echo oops >&2; until [ -e go ]; do sleep 0.05; done; echo last; exit $FARSPAN_RANK')
                  echo $id; farspan logs -f $id >followed 2>&1 &
                  until [ $(farspan logs $id 2>&1 | wc -l) = 4 ]; do sleep 0.05; done
                  farspan status --ranks $id | awk 'NR > 1 && $2 == \"running\" {print $5}' | sort >listed
                  farspan logs $id 2>/dev/null | sort | cmp - listed && touch go; farspan wait; echo $?; wait";
    let output = desk.in_pool(script).succeed();
    let (id, status) = output.split_once('\n').unwrap();
    assert_eq!(status, "1\n");
    assert!(std::fs::read_to_string(desk.path("followed")).unwrap().contains("last"));
    desk.sh(&format!("farspan wait {id}")).finish().expect(1).says(&["rank 1"]);
    assert_eq!(desk.sh(&format!("farspan logs {id}")).finish().expect(0).stderr, "oops\noops\n");
    assert_eq!(
        json(&desk.sh(&format!("farspan kill {id}; farspan status --json {id}")).succeed())[0]["exit_status"],
        1
    );
}

#[test]
fn steps_wait_in_order_and_say_who_holds_what_they_need() {
    let desk = Desk::new();
    let script = "farspan run -n 3 -J holder --detach sh -c 'until [ -e go ]; do sleep 0.05; done' >/dev/null
                  farspan run -n 4 sh -c 'sleep 0.2; echo large' 2>why &
                  until [ -s why ]; do sleep 0.05; done
                  farspan run -n 1 echo small 2>>why &
                  farspan run -n 8 --overlap echo overlap | uniq
                  until grep -q behind why; do sleep 0.05; done; touch go; wait; cat why >&2";
    let finished = desk
        .in_pool(script)
        .finish()
        .expect(0)
        .says(&[".0 (holder) holds 3 CPUs", "behind 1 step"]);
    assert_eq!(finished.stdout, "overlap\nlarge\nlarge\nlarge\nlarge\nsmall\n");
}

#[test]
fn an_impossible_step_fails_at_once() {
    let desk = Desk::new();
    desk.in_pool("farspan run -n 5 true").finish().expect(2).says(&[
        "needs 5 CPUs",
        "has 4",
        "--overlap",
    ]);
    desk.in_pool("farspan run -n 1 -c 2 farspan run -n 3 true")
        .finish()
        .expect(2)
        .says(&["needs 3 CPUs", "whose share this divides, has 2"]);
}

#[test]
fn concurrent_steps_get_disjoint_gpus_and_memory() {
    let step = "farspan run -n 1 --gpus-per-rank 1 sh -c 'mkdir gpu$CUDA_VISIBLE_DEVICES && sleep 0.1 && rmdir gpu$CUDA_VISIBLE_DEVICES'";
    let hog = "farspan run -n 1 --mem 0 sh -c 'mkdir memory && sleep 0.1 && rmdir memory'";
    let script = format!(
        "for i in 1 2 3 4 5 6; do {step} & {hog} & done; wait; farspan run -n 1 printenv CUDA_VISIBLE_DEVICES; farspan wait"
    );
    assert_eq!(Desk::new().in_pool(&script).env("CUDA_VISIBLE_DEVICES", "0,1").succeed(), "\n");
}

#[test]
fn nested_steps_divide_their_parents_share_even_in_a_full_pool() {
    let desk = Desk::new();
    let parent = "for i in 1 2 3; do farspan run -n 2 printenv OMP_NUM_THREADS & done; wait; farspan run --detach sleep 600 >/dev/null";
    let script = format!(
        "for i in 1 2 3; do farspan run -n 1 -c 2 bash -c '{parent}' & done; wait; farspan status | grep -c 'which started it, ended'"
    );
    assert_eq!(desk.in_pool(&script).succeed(), "1\n".repeat(18) + "3\n");
}

#[test]
fn kill_ends_a_steps_daemons_and_no_other_steps() {
    let desk = Desk::new();
    let script = r#"start() { farspan run -n 1 --detach sh -c "(env -i setsid sh -c 'trap \"\" TERM; echo \$\$ >$1; exec sleep 600' &); sleep 600"; }
                    doomed=$(start a); start b >/dev/null; until [ -s a -a -s b ]; do sleep 0.05; done
                    farspan kill $doomed; ! kill -0 $(cat a) && kill -0 $(cat b) && farspan wait $doomed"#;
    desk.in_pool(script)
        .env("FARSPAN_GRACE", "0.3s")
        .finish()
        .expect(143)
        .says(&["stopped by `farspan kill`"]);
    assert_ne!(desk.sh("kill -0 $(cat b)").finish().status, 0);
}

#[test]
fn a_killed_client_takes_its_step_with_it() {
    let script = "farspan run -n 1 sh -c 'echo $FARSPAN_STEP $$ >step; sleep 600' & until [ -s step ]; do sleep 0.05; done
                  read id pid <step; kill -KILL $!; farspan wait $id; ! kill -0 $pid";
    Desk::new().in_pool(script).finish().expect(0).says(&["the command that started it has gone"]);
}

#[test]
fn killing_a_pool_ends_its_command_and_its_steps() {
    let desk = Desk::new();
    let pool = desk.in_pool("farspan run --detach sleep 600; exec sleep 600").start();
    pool.await_text(".0\n", 1);
    desk.sh(&format!("farspan kill {}", pool.stdout().replace(".0", ""))).succeed();
    pool.finish().expect(143).says(&["stopped by `farspan kill`"]);
    desk.assert_clean();
}

#[test]
fn each_runs_every_line_once_and_lists_the_failures() {
    let desk = Desk::new();
    let lines: String = (1..=300).map(|number| format!("echo {number}\r\n")).collect();
    std::fs::write(desk.path("list"), format!("\u{feff}# work\r\n\r\nexit 6\r\n{lines}./absent"))
        .unwrap();
    for mut run in [desk.in_pool("farspan run --each list"), desk.sh("farspan run --each - <list")]
    {
        let finished = run.finish().expect(6).says(&[
            "2 of 302 commands failed",
            "line 3: exit 6",
            "line 304: ./absent",
        ]);
        assert_eq!(
            (
                finished.stdout.lines().count(),
                finished.stdout.lines().collect::<HashSet<_>>().len()
            ),
            (300, 300)
        );
    }
}

#[test]
fn each_shows_progress_on_a_terminal_and_stops_on_ctrl_c() {
    let desk = Desk::new();
    let shown = desk.sh("yes 'sleep 0.2' | head -n 6 >list; TERM=xterm script -qec 'farspan run --each list' /dev/null").succeed();
    assert!(shown.contains("/6"), "{shown:?}");
    let run = desk
        .sh("yes 'echo up; sleep 600' | head -n 500 >list; exec farspan run --each list")
        .start();
    run.await_text("up", 1);
    run.signal(SIGINT);
    run.finish().expect(130).says(&["remaining commands were not run"]);
    desk.assert_clean();
}

#[test]
fn two_hundred_clients_each_get_their_own_id() {
    let desk = Desk::new();
    let client = "id=$(farspan run -n 1 --overlap --detach -J $1 sh -c 'setsid sleep 600 & echo $FARSPAN_STEP; sleep 600')
                  until [ \"$(farspan logs $id)\" ]; do sleep 0.5; done
                  [ $(farspan logs $id) = $id ] && farspan kill $id && echo $id $1";
    std::fs::write(desk.path("client"), client).unwrap();
    let script = "seq 200 | xargs -P 200 -n 1 sh client; pgrep -c -P $(pgrep -d, -P $(pgrep -P $PPID farspan)); farspan status --json";
    let output = desk.in_pool(script).succeed();
    let lines: Vec<&str> = output.lines().collect();
    let [claims @ .., left, statuses] = &lines[..] else { panic!() };
    let describe = |step: &serde_json::Value| {
        format!("{} {} {}", step["id"], step["name"], step["state"]).replace('"', "")
    };
    let recorded: HashSet<String> =
        json(statuses).as_array().unwrap().iter().map(describe).collect();
    assert_eq!(
        claims.iter().map(|claim| format!("{claim} cancelled")).collect::<HashSet<_>>(),
        recorded
    );
    assert_eq!((recorded.len(), *left), (200, "0"));
    desk.assert_clean();
}
