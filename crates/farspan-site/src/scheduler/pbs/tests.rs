use std::time::{Duration, UNIX_EPOCH};

use farspan_plan::{Shape, Size};

use super::*;
use crate::scheduler::Ending;
use crate::testing::{Scripted, mangled, submission};

const JOB: &str = "PBS_JOBID=4.head PBS_NODEFILE=/nodes";
const RUNNING: &str = "Job Id: 4.head.example\n    job_state = R\n    exec_host = a/0*3+b/0*2+a/1\n    \
    exec_vnode = (a[0]:ncpus=2:mem=1048576kb+a[1]:ncpus=1:me\n\tm=1gb)+(b:ncpus=2)+(a[1]:ncpus=1:mem=512mb)\n    \
    Resource_List.walltime = 100:00:00\n    stime = Thu Feb 29 23:59:00 2024\n    \
    Variable_List = f=() {\n    job_state = F\n    Exit_status = -29\n}\n";

fn hosts(site: &Scripted) -> Vec<(String, Option<u32>)> {
    Pbs.allocation(site).unwrap().nodes.into_iter().map(|node| (node.name, node.cpus)).collect()
}

fn state(status: i32, stdout: &str, stderr: &str) -> Result<JobState> {
    Pbs.state(&Scripted::default().answering("qstat", status, stdout, stderr), "4.head")
}

#[test]
fn a_node_file_reads_the_same_however_it_is_saved() {
    let torque = |text| Scripted::with(&format!("{JOB} PBS_NUM_NODES=2")).holding("/nodes", text);
    for text in ["n.b\nn.b\nn.a\n", "n.b\nn.a\nN.B", "\u{feff}n.b \r\n\r\n\tn.b # one\r\nn.a\r\n"] {
        assert_eq!(hosts(&torque(text)), [("n.b".into(), Some(2)), ("n.a".into(), Some(1))]);
    }
    let error = Pbs.allocation(&torque("a\nb slots=2\n")).unwrap_err().0;
    assert!(error.contains("line 2"), "{error}");
}

#[test]
fn chunks_are_summed_by_host() {
    let site = Scripted::with(JOB).holding("/nodes", "a.example\nb.example\na.example\n");
    let mut allocation = Pbs.allocation(&site).unwrap();
    assert_eq!((allocation.tasks, allocation.nodes[0].cpus), (Some(3), None));
    let reply = Reply { stdout: RUNNING.into(), ..Reply::default() };
    let first_of_march = UNIX_EPOCH + Duration::from_secs(1_709_251_200);
    qstat::job(reply, "4").unwrap().unwrap().refine(&mut allocation, first_of_march);
    let grants: Vec<_> = allocation.nodes.iter().map(|node| (node.cpus, node.memory)).collect();
    assert_eq!(grants, [(Some(4), Some(Size::mib(2560))), (Some(2), None)]);
    assert_eq!(allocation.time_left, Some(Duration::from_secs(360_000 - 60)));
}

#[test]
fn an_ending_is_read_by_each_flavours_own_codes() {
    for (attributes, expected) in [
        ("job_state = F|Exit_status = 3", Ending::Finished),
        ("job_state = F|Exit_status = -29", Ending::TimeLimit),
        ("job_state = F|Exit_status = -27", Ending::OutOfMemory),
        ("job_state = F|Exit_status = -11", Ending::Broken),
        ("job_state = F|substate = 91", Ending::Cancelled),
        ("job_state = C|queue = batch", Ending::Cancelled),
        ("job_state = R|comment = Job run at noon and terminated by me", Ending::Cancelled),
        ("job_state = C|exit_status = -11", Ending::TimeLimit),
        ("job_state = C|exit_status = -10", Ending::OutOfMemory),
    ] {
        let text = format!("Job Id: 4.head\n    {}\n", attributes.replace('|', "\n    "));
        let Ok(JobState::Ended { ending, .. }) = state(0, &text, "") else { panic!("{text}") };
        assert_eq!(ending, expected, "{text}");
    }
}

#[test]
fn only_the_servers_word_makes_a_job_forgotten() {
    assert_eq!(state(0, RUNNING, ""), Ok(JobState::Running));
    assert_eq!(state(153, "", "qstat: Unknown Job Id 4.head"), Ok(JobState::Forgotten));
    assert!(state(255, "", "qstat: cannot connect to server").is_err());
    for unreadable in ["", "{\n\"pbs_server\":\"head\"\n}\n", &RUNNING.replace("4.", "44.")] {
        assert!(state(0, unreadable, "").is_err(), "{unreadable}");
    }
}

#[test]
fn an_id_is_never_guessed() {
    for (stdout, id) in [
        ("12.head\n", Some("12.head")),
        ("Charged 40 units\r\n12[].head.example\r\n", Some("12[].head.example")),
        ("12\n", Some("12")),
        ("12.head\n13.head\n", None),
        ("0.25\n", None),
        ("Job 12 waits\n", None),
    ] {
        assert_eq!(output::submitted_id(stdout).as_deref(), id, "{stdout}");
    }
}

#[test]
fn a_request_is_put_in_each_flavours_language() {
    let shape = Shape {
        nodes: Some(2),
        cpus_per_rank: Some(4),
        gpus_per_rank: Some(1),
        mem: Some(Size::mib(100)),
        ..Shape::default()
    };
    let request = Request {
        shape,
        constraint: Some("ib".into()),
        exclusive: true,
        name: Some("1 b".into()),
        ..Request::default()
    };
    let (array, after) = ("2-6:2%1".parse().unwrap(), ["3[].h".to_string()]);
    let job = Submission { array: Some(&array), after_ok: &after, ..submission(&request) };
    let words = |site| Pbs.submit(&site, &job).unwrap().argv.join(" ".as_ref());
    assert_eq!(
        words(Scripted::default()),
        "qsub -f -l select=2:ncpus=4:mpiprocs=1:mem=100mb:ngpus=1:ib=true -l place=scatter:exclhost -N j1_b \
         -J 2-6:2%1 -W depend=afterok:3[].h -j oe -o /d/scheduler.out"
    );
    assert_eq!(
        words(Scripted::default().answering("qstat", 0, "", "Version: 6.1.3\n")),
        "qsub -v FARSPAN_SLOTS_PER_RANK=4 -l nodes=2:ppn=4:gpus=1:ib -l mem=200mb -W x=nmatchpolicy:exactnode \
         -n -N j1_b -t 2,4,6%1 -W depend=afterokarray:3[].h -j oe -o /d/scheduler.out"
    );
}

#[test]
fn grid_engine_is_not_taken_for_pbs() {
    assert_eq!(Pbs.installed(&Scripted::default().answering("qsub", 0, "", "")), None);
}

#[test]
fn a_damaged_reply_never_adds_a_node() {
    for text in mangled(RUNNING) {
        let site = Scripted::with(JOB).holding("/nodes", "a\nb\n").answering("qstat", 0, &text, "");
        let mut allocation = Pbs.allocation(&site).unwrap();
        Pbs.refine(&site, &mut allocation);
        assert_eq!(allocation.nodes.len(), 2);
        assert_ne!(Pbs.state(&site, "4.head"), Ok(JobState::Forgotten), "{text}");
    }
}

const JSON: &str = r#"{
    "pbs_server":"head",
    "Jobs":{
        "44.head":{
            "job_state":"F"
        },
        "4.head.example":{
            "job_state":"R",
            "exec_host":"a/4+a/5*2",
            "exec_vnode":"(a_1:ncpus=1:mem=1gb)+(a_2:ncpus=2:mem=1gb)",
            "resources_used":{
                "walltime":"00:01:00"
            },
            "Resource_List":{
                "mpiprocs":2,
                "walltime":"00:10:00"
            },
            "Variable_List":{
                "SEED":007
            }
        }
    }
}"#;

#[test]
fn json_that_is_not_valid_gives_what_the_text_would() {
    let site = Scripted::with("PBS_JOBID=4.head").answering("qstat", 0, JSON, "");
    let mut allocation = Pbs.allocation(&site).unwrap();
    Pbs.refine(&site, &mut allocation);
    let [node] = &allocation.nodes[..] else { panic!("{allocation:?}") };
    assert_eq!((node.name.as_str(), node.cpus, node.memory), ("a", Some(3), Some(Size::mib(2048))));
    assert_eq!((allocation.tasks, allocation.time_left), (Some(2), Some(Duration::from_secs(540))));
    for text in mangled(JSON) {
        assert_ne!(state(0, &text, ""), Ok(JobState::Forgotten), "{text}");
    }
}

#[test]
fn a_table_gives_the_state_of_a_job_whose_number_is_whole() {
    let plain = "Job id    Name  User  Time Use S Queue\n--------- ----- ----- -------- - -----\n";
    let wide = "head:\n                       Req'd   Elap\nJob ID    Username NDS Time  S Time\n\
                --------- -------- --- ----- - -----\n";
    let waiting = |reason: &str| {
        Some(JobState::Queued { reason: reason.into(), start: None, hopeless: false })
    };
    let over = JobState::Ended { ending: Ending::Finished, words: "over".into() };
    for (heading, rows, expected) in [
        (plain, "44.head R R 0 Q q\n4.he* Q me 2044:1* R q\n", Some(JobState::Running)),
        (plain, "4.head a me 0 H q\n", waiting("held")),
        (plain, "4.head a me 0 F q\n", Some(over)),
        (plain, "4* a me 0 R q\n", None),
        (wide, "4.he* me 3* 01:00 Q   --   Not Running: busy\n", waiting("Not Running: busy")),
        (wide, "4.head me 3 -- Q --\n   Not Running: full\n", waiting("Not Running: full")),
        (
            wide,
            "4.head me 1 -- R 00:26\n{\n\t\"pbs_server\":\t\"head\"\n}\n",
            Some(JobState::Running),
        ),
    ] {
        assert_eq!(state(0, &[heading, rows].concat(), "").ok(), expected, "{rows}");
    }
}

#[test]
fn without_a_node_file_the_server_gives_the_hosts_of_a_running_job() {
    let site = |state: &str| {
        let job = format!("Job Id: 4\n    job_state = {state}\n    exec_host = b/0-3,8+a/2+a/3\n");
        Scripted::with(JOB).answering("qstat", 0, &job, "")
    };
    assert_eq!(hosts(&site("R")), [("b".into(), Some(5)), ("a".into(), Some(2))]);
    assert_eq!(Pbs.default_starter(&site("R")), "ssh");
    assert!(Pbs.allocation(&site("C")).unwrap_err().0.contains("first node of job 4.head"));
}

#[test]
fn a_request_is_compared_with_whole_hosts() {
    let vnode = |name: &str| {
        let has = format!(r#"{{"host":"{}","ncpus":4,"mem":"1048576kb"}}"#, &name[..1]);
        format!("\"{name}\":{{\n\"comment\":\"a \"b\" c\",\n\"resources_available\":{has}\n}}")
    };
    let nodes = format!("{{\n\"nodes\":{{\n{}\n}}\n}}", ["a0", "a1", "b"].map(vnode).join(",\n"));
    let site = Scripted::default().answering("pbsnodes", 0, &nodes, "");
    let explain = |nodes, mib| {
        let shape = Shape { nodes: Some(nodes), mem: Some(Size::mib(mib)), ..Shape::default() };
        Pbs.explain_refusal(&site, &Request { shape, ..Request::default() })
    };
    assert_eq!(explain(2, 2048), None);
    assert_eq!(explain(3, 1).unwrap(), "this needs 3 nodes, but the cluster has 2");
    assert!(explain(1, 3072).unwrap().ends_with("has at most 2 GiB"));
}
