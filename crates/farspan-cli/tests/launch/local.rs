//! `farspan run` on one machine: what ranks get, and what comes back.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use farspan_testkit::{Run, eventually};

use crate::*;

#[test]
fn hello_needs_no_scheduler_and_no_flag() {
    let lines = Desk::new().sh("farspan hello -n 4").succeed();
    assert_eq!(
        lines
            .lines()
            .filter(|line| line.contains("of 4") && line.ends_with("shared memory"))
            .count(),
        4,
        "{lines}"
    );
}

#[test]
fn arguments_and_environment_arrive_byte_for_byte() {
    let odd = OsStr::from_bytes(b"a b\n'\"$x`y`\\ ,;*\xff\xfe {rank}");
    let script = r#"farspan run --env "SET=$1" -- sh -c 'printf "%s|" "$@" "$KEPT" "$SET"' sh "$1" "" : -n --"#;
    let finished = Desk::new().sh(script).arg(odd).env("KEPT", odd).finish().expect(0);
    let odd = odd.as_bytes();
    assert_eq!(finished.bytes, [odd, b"||:|-n|--|", odd, b"|", odd, b"|"].concat());
}

#[test]
fn each_rank_is_told_where_it_stands() {
    let script = "umask 027; mkdir sub; PMI_JOBID=stale farspan run -n 3 --chdir sub sh -c \
        'echo $FARSPAN_RANK/$FARSPAN_SIZE $FARSPAN_LOCAL_RANK/$FARSPAN_LOCAL_SIZE $FARSPAN_NODE_RANK/$FARSPAN_NODES \
         $FARSPAN_HEAD_ADDR $((FARSPAN_HEAD_PORT > 1023)) $((FARSPAN_CPUS == OMP_NUM_THREADS)) ${PMI_JOBID-gone} $(umask) ${PWD##*/}'";
    let expected: Vec<String> =
        (0..3).map(|rank| format!("{rank}/3 {rank}/3 0/1 127.0.0.1 1 1 gone 0027 sub")).collect();
    assert_eq!(Desk::new().sh(script).finish().expect(0).sorted_lines(), expected);
}

#[test]
fn a_users_own_sizes_are_kept() {
    let script = "OMP_NUM_THREADS=7 GASNET_PHYSMEM_MAX=1G farspan run --mem 1G printenv \
                  OMP_NUM_THREADS GASNET_PHYSMEM_MAX GASNET_MAX_SEGSIZE CHPL_RT_MAX_HEAP_SIZE FARSPAN_MEMORY";
    let output = Desk::new().sh(script).succeed();
    let [threads, physical, segment, heap, memory] = output.lines().collect::<Vec<_>>()[..] else {
        panic!("{output}")
    };
    let heap: u64 = heap.strip_suffix('M').unwrap().parse().unwrap();
    assert_eq!((threads, physical, segment), ("7", "1G", format!("{heap}MB/H").as_str()));
    assert!((heap << 20..1 << 30).contains(&memory.parse().unwrap()) && heap > 600, "{output}");
}

#[test]
fn programs_joined_by_colons_form_one_job() {
    let script = r#"farspan run -n 2 sh -c 'echo a$FARSPAN_RANK' : sh -c 'echo b$FARSPAN_RANK/$FARSPAN_SIZE' : -n 2 sh -c 'echo c$FARSPAN_RANK'"#;
    assert_eq!(
        Desk::new().sh(script).finish().expect(0).sorted_lines(),
        ["a0", "a1", "b2/5", "c3", "c4"]
    );
}

#[test]
fn input_goes_to_rank_zero_whole() {
    let desk = Desk::new();
    assert_eq!(
        desk.sh("head -c 5000000 /dev/zero | farspan run -n 2 --label wc -c")
            .finish()
            .sorted_lines(),
        ["[0] 5000000", "[1] 0"]
    );
    desk.sh("head -c 3000000 /dev/urandom >in; farspan run cat <in | cmp - in").succeed();
    assert_eq!(desk.sh("yes | farspan run head -n 1").succeed(), "y\n");
}

#[test]
fn lines_are_never_torn() {
    let write = "for i in $(seq 150); do head -c $((i * 997)) /dev/zero | tr '\\0' $FARSPAN_RANK; echo; done; printf $FARSPAN_RANK; sleep 0.3; echo $FARSPAN_RANK";
    let output = Desk::new().sh(r#"farspan run -n 4 bash -c "$1""#).arg(write).succeed();
    let mut lengths: HashMap<u8, Vec<usize>> = HashMap::new();
    for line in output.lines().map(str::as_bytes) {
        assert!(line.iter().all(|&byte| byte == line[0]));
        lengths.entry(line[0]).or_default().push(line.len());
    }
    let expected: Vec<usize> = (1..=150).map(|line| line * 997).chain([2]).collect();
    assert!(lengths.len() == 4 && lengths.values().all(|lengths| *lengths == expected));
}

#[test]
fn bulk_output_keeps_its_lines_and_their_order() {
    let desk = Desk::new();
    desk.sh("for rank in 0 1 2; do seq -f \"$rank %.0f of many\" 300000 >lines$rank; done")
        .succeed();
    let run = "farspan run -n 3 FLAGS sh -c 'cat lines$FARSPAN_RANK'";
    for (flags, sink) in [("", "| cat >all"), ("", ">all"), ("--label", "| cut -c 5- >all")] {
        let check =
            "for rank in 0 1 2; do grep ^$rank all | cmp - lines$rank || exit; done; wc -l <all";
        assert_eq!(
            desk.sh(&format!("{} {sink}; {check}", run.replace("FLAGS", flags))).succeed(),
            "900000\n"
        );
    }
    desk.sh("head -c 30000000 /dev/urandom >noise; farspan run cat noise | cmp - noise").succeed();
}

#[test]
fn a_prompt_shows_before_it_is_answered() {
    let desk = Desk::new();
    let mut run = desk
        .sh(r#"farspan run sh -c 'printf "name? "; read name; echo "hello $name" >&2'"#)
        .start();
    run.await_text("name? ", 1);
    run.send(b"there\n");
    let finished = run.finish().expect(0);
    assert_eq!((finished.stdout.as_str(), finished.stderr.as_str()), ("name? ", "hello there\n"));
}

#[test]
fn a_stalled_reader_holds_ranks_up_and_ctrl_c_still_works() {
    let desk = Desk::new();
    let run = desk.sh("mkfifo stalled; exec 3<>stalled; exec farspan run -n 2 sh -c 'echo $$ >pid$FARSPAN_RANK; exec yes' >stalled").start();
    let field = |file: String, key: &str| -> Option<u64> {
        std::fs::read_to_string(file)
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
    };
    let written = || {
        field(
            format!("/proc/{}/io", std::fs::read_to_string(desk.path("pid0")).ok()?.trim()),
            "wchar:",
        )
    };
    let total = eventually("the ranks to be held up", || {
        let before = written()?;
        std::thread::sleep(std::time::Duration::from_millis(500));
        Some(before).filter(|&before| before > 50_000 && written() == Some(before))
    });
    assert!(
        total < 32 << 20
            && field(format!("/proc/{}/status", run.id()), "VmHWM:").unwrap() < 64 << 10
    );
    run.signal(SIGINT);
    run.finish().expect(130);
    desk.assert_clean();
}

#[test]
fn ctrl_c_stops_even_ranks_that_ignore_it() {
    let desk = Desk::new();
    let run = desk.sh(r#"FARSPAN_GRACE=0.5s exec farspan run -n 2 sh -c 'trap "" INT TERM; setsid sleep 600 & echo up; sleep 600'"#).start();
    run.await_text("up", 2);
    run.signal(SIGINT);
    run.finish().expect(130).says(&["interrupted by SIGINT"]);
    desk.assert_clean();
}

#[test]
fn killing_the_run_by_its_command_line_leaves_the_agent_to_clean_up() {
    let desk = Desk::new();
    let script = r#"exec farspan run -n 2 sh -c 'setsid sleep 600 & ps -o args= $PPID $(ps -o ppid= $PPID); sleep 600'"#;
    let run = desk.sh(script).start();
    run.await_text("farspan agent local", 4);
    run.signal(SIGKILL);
    assert!(!run.finish().expect(137).stdout.contains("farspan run"));
    desk.assert_clean();
}

#[test]
fn one_rank_can_run_under_gdb_with_the_input() {
    if !farspan_testkit::privileged() {
        return;
    }
    let desk = Desk::new();
    let script =
        "printf 'run\\nquit\\n' | farspan run -n 2 --debug 1 --label printenv FARSPAN_RANK";
    let output = desk.sh(script).succeed();
    assert!(output.contains("[0] 0\n") && output.contains("[1] [Inferior 1"), "{output}");
    desk.sh("farspan run -n 2 --debug 2 true").finish().expect(2).says(&["no rank 2"]);
}

#[test]
fn a_warning_comes_before_the_time_limit() {
    let script = r#"farspan run -n 2 -t 4s --signal USR1@2s sh -c 'trap "echo warned" USR1; while :; do sleep 0.1; done'"#;
    assert_eq!(
        Desk::new().sh(script).finish().expect(143).says(&["time limit of 4s"]).stdout,
        "warned\nwarned\n"
    );
}

#[test]
fn a_program_that_cannot_run_is_explained_as_a_shell_would_number_it() {
    let desk = Desk::new();
    desk.sh("echo 'echo ran' >plain; cp plain bare; printf '#!/bin/sh\\r\\n' >dos; echo '#!/no/perl' >odd; chmod +x bare dos odd").succeed();
    assert_eq!(desk.sh("farspan run ./bare").succeed(), "ran\n");
    for (program, status, words) in [
        ("./absent", 127, "./absent was not found"),
        ("bare", 127, "write ./bare"),
        ("./plain", 126, "chmod +x"),
        ("./dos", 127, "Windows line endings"),
        ("./odd", 127, "/no/perl, was not found"),
    ] {
        desk.sh(&format!("farspan run {program}")).finish().expect(status).says(&["rank 0", words]);
    }
}

#[test]
fn ranks_are_bound_to_disjoint_cpus_unless_told_not_to() {
    let (desk, cpus) = (Desk::new(), farspan_host::affinity().len());
    let masks = |flags: String| {
        let finished = desk
            .sh(&format!("farspan run {flags} grep Cpus_allowed_list /proc/self/status"))
            .finish()
            .expect(0);
        finished.sorted_lines().chunk_by(|a, b| a == b).count()
    };
    // Under a CPU quota it is not known which CPUs are the job's.
    let own = std::thread::available_parallelism().unwrap().get() == cpus;
    assert_eq!(masks(format!("-n {cpus}")), if own { cpus } else { 1 });
    assert_eq!(masks(format!("-n {cpus} --bind none")), 1);
    assert_eq!(masks(format!("-n {}", cpus + 1)), 1);
}

#[test]
fn ranks_divide_the_gpus() {
    let script = "CUDA_VISIBLE_DEVICES=4,5,6,7 farspan run -n 2 printenv CUDA_VISIBLE_DEVICES";
    assert_eq!(Desk::new().sh(script).finish().expect(0).sorted_lines(), ["4,5", "6,7"]);
}

#[test]
fn output_can_go_to_files() {
    let script =
        "farspan run -n 2 --output 'out/{rank}.log' sh -c 'echo o$FARSPAN_RANK; echo e >&2'
                  farspan run -n 2 --label --output all.log echo x; sort out/1.log all.log";
    assert_eq!(Desk::new().sh(script).env("LC_ALL", "C").succeed(), "[0] x\n[1] x\ne\no1\n");
}

#[test]
fn a_dry_run_explains_and_starts_nothing() {
    let desk = Desk::new();
    let plan = desk.sh("farspan run --dry-run -n 2 touch ran : touch also").succeed();
    assert!(
        plan.contains("3 ranks on 1 node: as asked")
            && plan.contains("agent local")
            && plan.contains("touch also"),
        "{plan}"
    );
    assert_eq!(
        json(&desk.sh("farspan run --dry-run --json --hosts 'n[1-2]' -n 3 x").succeed())["ranks"]
            [2]["host"],
        "n2"
    );
    assert_eq!(std::fs::read_dir(desk.path("")).unwrap().count(), 0);
}

#[test]
fn the_outcome_can_be_had_as_json() {
    let finished = Desk::new()
        .sh("farspan run --json -n 2 sh -c 'exit $((FARSPAN_RANK * 7))'")
        .finish()
        .expect(7);
    let outcome = json(&finished.stderr);
    assert_eq!((&outcome["rank"], &outcome["cause"]), (&1.into(), &"exited".into()));
}

#[test]
fn a_kill_at_the_limit_on_cpu_time_is_told_from_any_other() {
    let run =
        |rank: &str| Desk::new().sh("ulimit -t 1; farspan run sh -c \"$1\"").arg(rank).finish();
    run("while :; do :; done").expect(137).says(&["limit of 1 s of CPU time", "ulimit -t"]);
    run("kill -KILL $$").expect(137).says(&["sent by another process"]);
}
