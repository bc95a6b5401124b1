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
    assert_eq!(output::time_left("2.0/host|20 second(s)\n"), Some(Duration::from_secs(100)));
    assert_eq!(output::time_left("-|20 second(s)\n"), None);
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
