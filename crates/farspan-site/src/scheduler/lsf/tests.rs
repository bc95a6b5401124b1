use std::time::Duration;

use farspan_plan::{Shape, Size};

use super::*;
use crate::scheduler::Ending;
use crate::testing::{Scripted, mangled, submission};

fn names(site: &Scripted) -> Vec<String> {
    Lsf.allocation(site).unwrap().nodes.into_iter().map(|node| node.name).collect()
}

fn state(status: i32, stdout: &str, stderr: &str) -> Result<JobState> {
    Lsf.state(&Scripted::default().answering("bjobs", status, stdout, stderr), "8")
}

#[test]
fn hosts_come_from_whichever_variable_there_is() {
    for (csm, expected) in [("", vec!["h", "a", "b"]), ("CSM_ALLOCATION_ID=2", vec!["a", "b"])] {
        let job = || Scripted::with(&format!("LSB_JOBID=8 {csm}"));
        for site in [
            job().setting("LSB_MCPU_HOSTS", "h 1 a 1 b 2 a 1 "),
            job().setting("LSB_DJOB_HOSTFILE", "/f").holding("/f", "h\r\na\r\na\r\nb\r\nb\r\n"),
            job().setting("LSB_DJOB_HOSTFILE", "/gone").setting("LSB_HOSTS", "h a a b b"),
        ] {
            assert_eq!(names(&site), expected);
        }
        assert!(Lsf.allocation(&job()).unwrap_err().0.contains("LSB_MCPU_HOSTS"));
        assert!(Lsf.allocation(&job().setting("LSB_MCPU_HOSTS", "a 2 b")).is_err());
    }
}

#[test]
fn memory_is_taken_only_where_its_unit_and_scope_are_known() {
    for (usage, conf, mib) in [
        ("mem=2GB/host", None, Some(2048)),
        ("mem=100.00/task", Some(""), Some(400)),
        ("ngpus=1:mem=2.00/host", Some("LSF_UNIT_FOR_LIMITS=GB\n"), Some(2048)),
        ("mem=2.00/host", None, None),
        ("mem=2GB", Some(""), None),
    ] {
        let site = Scripted::with("LSB_JOBID=8 LSF_ENVDIR=/c")
            .setting("LSB_MCPU_HOSTS", "a 4")
            .setting(
                "LSB_EFFECTIVE_RSRCREQ",
                &format!("select[mem>9] rusage[{usage}] span[hosts=1]"),
            )
            .holding(conf.map_or("/other", |_| "/c/lsf.conf"), conf.unwrap_or_default());
        assert_eq!(Lsf.allocation(&site).unwrap().nodes[0].memory, mib.map(Size::mib), "{usage}");
    }
}

#[test]
fn a_state_comes_from_stat_and_never_from_silence() {
    let ending = |row| match state(0, row, "") {
        Ok(JobState::Ended { ending, .. }) => Some(ending),
        _ => None,
    };
    assert_eq!(ending(" 8|DONE|-|-|-"), Some(Ending::Finished));
    assert_eq!(ending("8|EXIT|TERM_RUNLIMIT: job killed|-|-"), Some(Ending::TimeLimit));
    assert_eq!(ending("8|EXIT|TERM_MEMLIMIT: job killed|-|-"), Some(Ending::OutOfMemory));
    assert_eq!(ending("8|EXIT|TERM_OWNER: job killed|-|-"), Some(Ending::Cancelled));
    assert_eq!(state(0, "8|DONE|-|-|-\n8|RUN|-|-|-\n8|PEND|-|-|-", ""), Ok(JobState::Running));
    assert_eq!(state(255, "", "Job <8> is not found\n"), Ok(JobState::Forgotten));
    for unknown in ["", "8|UNKWN|-|-|-", "88|DONE|-|-|-", "LSF is down"] {
        assert!(state(0, unknown, "").is_err(), "{unknown}");
    }
}

#[test]
fn the_time_left_is_read_in_either_notation() {
    for (clock, seconds) in [
        ("2.0/host|20 second(s)", Some(100)),
        ("00:02:00|00:00:20", Some(100)),
        ("-|20 second(s)", None),
    ] {
        let site = Scripted::default().answering("bjobs", 0, &format!("8|RUN|-|{clock}\n"), "");
        let mut allocation = Allocation { job: Some("8".into()), ..Allocation::default() };
        Lsf.refine(&site, &mut allocation);
        assert_eq!(allocation.time_left, seconds.map(Duration::from_secs), "{clock}");
    }
}

const HEADING: &str = "JOBID USER STAT QUEUE\t FROM_HOST EXEC_HOST JOB_NAME SUBMIT_TIME\n";

#[test]
fn a_sites_own_format_gives_the_same_state() {
    let json = |records: &str| format!(r#"{{"COMMAND":"bjobs","RECORDS":[{records}]}}"#);
    let waiting = |reason: &str| {
        Some(JobState::Queued { reason: reason.into(), start: None, hopeless: false })
    };
    let done = Some(JobState::Ended { ending: Ending::Finished, words: "DONE".into() });
    for (stdout, expected) in [
        (json(r#"{"STAT":"PSUSP","EXIT_CODE":""}"#), waiting("held")),
        (json(r#"{"JOBID":"88","STAT":"RUN"},{"JOBID":"8","STAT":"DONE"}"#), done.clone()),
        (json(r#"{"JOBID":"8","ERROR":"Job <8> is not found"}"#), Some(JobState::Forgotten)),
        (json(r#"{"JOBID":"88","STAT":"RUN"}"#), None),
        (json(""), None),
        (format!("{HEADING}8 me DONE q login a #!/bin/sh;echo a|RUN|b Jul 24 12:53\n"), done),
        (format!("{HEADING}8 me PEND q login   name Jul 24 12:53\n"), waiting("queued")),
        ("8|PEND|-|-|me|-|queue|Feb  2 01:46|name\n".into(), waiting("queued")),
    ] {
        assert_eq!(state(0, &stdout, "").ok(), expected, "{stdout}");
    }
}

#[test]
fn without_its_variables_a_jobs_hosts_come_from_bjobs_however_old() {
    let too_old = Scripted::with("LSB_JOBID=8")
        .answering("bjobs -noheader", 255, "", "bjobs: illegal option -- o\n")
        .answering("bjobs -w", 0, &format!("{HEADING}8 me RUN q h 2*a x Jul 4\n  4*b\n  a\n"), "");
    let recent = |row| Scripted::with("LSB_JOBID=8").answering("bjobs", 0, row, "");
    for site in [too_old, recent("8|RUN|-|a:4*b:2*a"), recent("8|RUN|-|a:a:a:b:b:b:b")] {
        let nodes = Lsf.allocation(&site).unwrap().nodes;
        let slots: Vec<_> = nodes.iter().map(|node| (node.name.as_str(), node.cpus)).collect();
        assert_eq!(slots, [("a", Some(3)), ("b", Some(4))]);
    }
    assert!(Lsf.allocation(&recent("8|DONE|-|a")).is_err());
}

#[test]
fn a_damaged_reply_gives_no_id_that_was_not_in_its_place() {
    let reply = "Job is submitted to <77> project.\nJob <5> is submitted to queue <q>.\n";
    assert_eq!(output::submitted_id(reply).as_deref(), Some("5"));
    for text in mangled(reply) {
        let id = output::submitted_id(&text);
        assert!(id.is_none_or(|id| text.contains(&format!("Job <{id}> is submitted"))), "{text}");
    }
}

#[test]
fn a_request_has_units_and_on_csm_only_nodes() {
    let shape = Shape {
        ranks: Some(3),
        cpus_per_rank: Some(2),
        mem_per_cpu: Some(Size::mib(50)),
        ..Shape::default()
    };
    let request = Request { shape, name: Some("a[1]".into()), ..Request::default() };
    let (array, after) = ("0-4:2%2".parse().unwrap(), ["3".to_string()]);
    let job = Submission { array: Some(&array), after_any: &after, ..submission(&request) };
    let words = |site| Lsf.submit(&site, &job).unwrap().argv.join(" ".as_ref());
    let rest = "-J a_1_[1-3]%2 -w ended(3) -ti -o /d/scheduler.out";
    let plain = format!("bsub -n 6 -R span[block=2] rusage[mem=50MB/task] {rest}");
    assert_eq!(words(Scripted::default()), plain.as_str());
    let csm = Scripted::with("FARSPAN_BSUB_SCRIPT=file").answering("jsrun", 0, "", "");
    assert_eq!(words(csm), format!("bsub -nnodes 1 {rest} /d/job.lsf").as_str());
    assert_eq!(
        array.indices().map(|index| Lsf.element_number(&array, index)).collect::<Vec<_>>(),
        [1, 2, 3]
    );
}
