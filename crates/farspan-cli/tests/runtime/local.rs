//! On this machine.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use farspan_testkit::{Run, eventually, privileged};
use tempfile::TempDir;

use crate::{FARSPAN, greetings};

/// A bash script in an empty home, with the binary in `$F`.
fn sh(home: &TempDir, script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-c", script]).current_dir(home).env_clear().env("HOME", home.path());
    command.envs([
        ("PATH", "/usr/sbin:/usr/bin:/bin"),
        ("F", FARSPAN),
        ("FARSPAN_SCHEDULER", "local"),
    ]);
    command
}

#[test]
fn hello_runs_alone_and_in_crowds() {
    let home = TempDir::new().unwrap();
    for (script, count, transport) in [
        ("$F rank-hello", 1, "alone"),
        ("$F hello -n 16", 16, "shared memory"),
        ("FARSPAN_TRANSPORT=fabric FARSPAN_PROVIDER=tcp $F hello -n 3", 3, "tcp"),
    ] {
        let output = sh(&home, script).succeed();
        let greetings = greetings(&output);
        assert!(
            greetings.len() == count && greetings.iter().all(|line| line.1.starts_with(transport)),
            "{output}"
        );
    }
}

#[test]
fn bench_prints_every_metric_as_json() {
    let home = TempDir::new().unwrap();
    let figures: BTreeMap<String, f64> =
        serde_json::from_str(&sh(&home, "$F bench -n 2 --json --table-mib 1").succeed()).unwrap();
    let kit = "rtt barrier allreduce put8 get8 fadd8 put1m get1m busy_put busy_get busy_fadd put_rate histo gather histo_agg gather_agg";
    assert!(kit.split(' ').all(|metric| figures[metric] > 0.0), "{figures:?}");
    sh(&home, "$F bench --only rrt").finish().expect(2).says(&["rrt", "rtt"]);
    sh(&home, "$F bench -n 2 --mem 200M --only histo --table-mib 80")
        .finish()
        .expect(1)
        .says(&["--table-mib"]);
}

#[test]
fn stripped_binaries_call_each_other_and_different_ones_do_not() {
    let home = TempDir::new().unwrap();
    let copies =
        "strip -o stripped $F && objcopy --remove-section .note.gnu.build-id stripped anonymous";
    sh(&home, copies).succeed();
    for job in ["./stripped rank-hello : $F rank-hello", "-n 2 ./anonymous rank-hello"] {
        assert_eq!(greetings(&sh(&home, &format!("$F run {job}")).succeed()).len(), 2);
    }
    sh(&home, "$F run $F rank-hello : ./anonymous rank-hello")
        .finish()
        .expect(1)
        .says(&["different binary"]);
}

#[test]
fn a_missing_libfabric_names_its_package() {
    let home = TempDir::new().unwrap();
    let script = "touch libfabric.so.1; export LD_LIBRARY_PATH=$HOME; $F hello -n 2 && FARSPAN_TRANSPORT=fabric $F hello -n 2";
    let finished = sh(&home, script).finish().expect(1).says(&["libfabric1", "LD_LIBRARY_PATH"]);
    assert_eq!(greetings(&finished.stdout).len(), 2, "one node needs no libfabric");
}

#[test]
fn an_idle_locale_sleeps() {
    let home = TempDir::new().unwrap();
    let nanoseconds_run = |process: &str| -> u64 {
        let tasks = std::fs::read_dir(format!("/proc/{process}/task")).unwrap();
        let statuses = tasks
            .map(|task| std::fs::read_to_string(task.unwrap().path().join("schedstat")).unwrap());
        statuses.map(|status| status.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    for transport in ["auto", "fabric"] {
        // Locale 0 blocks on printing to a pipe that is full, so locale 1 has nothing to do.
        let rank = "if [ $FARSPAN_RANK = 1 ]; then echo $$; else mkfifo full; exec 1<>full; head -c 65536 /dev/zero; rm full; fi; exec $F rank-bench";
        let mut command = sh(&home, r#"exec $F run -n 2 bash -c "$RANK""#);
        let job = command.env("RANK", rank).env("FARSPAN_TRANSPORT", transport).start();
        let process =
            eventually("a process id", || job.stdout().strip_suffix('\n').map(str::to_owned));
        eventually("a second with under 1% of a core", || {
            let started = std::fs::read_dir(format!("/proc/{process}/task")).unwrap().count() > 1;
            let before = nanoseconds_run(&process);
            std::thread::sleep(Duration::from_secs(1));
            (started && nanoseconds_run(&process) - before < 10_000_000).then_some(())
        });
    }
}

#[test]
fn locales_fall_back_together_and_doctor_agrees() {
    if !privileged() {
        return;
    }
    let home = TempDir::new().unwrap();
    // Two hosts in name, on a network of their own. The second is not allowed the best provider.
    let script = r#"
        ip link set lo up
        $F doctor
        ip link add docker0 type veth peer name lan0
        ip addr add 172.17.0.1/16 dev docker0; ip addr add 10.9.0.1/24 dev lan0
        ip link set docker0 up; ip link set lan0 up
        $F doctor -vv
        $F run -vv -n 2 unshare --uts bash -c 'hostname host$FARSPAN_RANK
            [ $FARSPAN_RANK = 0 ] || export FI_PROVIDER=udp,ofi_rxd; exec $F rank-hello'"#;
    let mut command = sh(&home, r#"unshare --net bash -ec "$SCRIPT""#);
    let finished = command.env("SCRIPT", script).finish().expect(0);
    let finished = finished.says(&[
        "provider udp;ofi_rxd on lan0",
        "some locales lack it",
        "loopback does not reach",
    ]);
    for phrase in [
        "only loopback works here",
        "on lan0 (10.9.0.0/24)",
        "on docker0 (172.17.0.0/16): it ranks lower",
        "visibility:",
        "locale 1 of 2 on host1",
    ] {
        assert!(finished.stdout.contains(phrase), "no {phrase:?} in {}", finished.stdout);
    }
}
