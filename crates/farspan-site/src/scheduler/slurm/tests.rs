use std::time::Duration;

use farspan_plan::Shape;

use super::*;
use crate::scheduler::Ending;
use crate::testing::Scripted;

const JOB: &str = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=a[1-2],b SLURM_JOB_CPUS_PER_NODE=8(x2),2";

#[test]
fn an_uneven_allocation_is_read_from_variables() {
    let site = Scripted::with(&format!("{JOB} SLURM_MEM_PER_CPU=100 SLURM_NTASKS=18"));
    let allocation = Slurm.allocation(&site).unwrap();
    let last = Grant {
        name: "b".into(),
        cpus: Some(2),
        memory: Some(Size::mib(200)),
        configured_memory: None,
    };
    assert_eq!(
        (allocation.nodes.len(), &allocation.nodes[2], allocation.tasks),
        (3, &last, Some(18))
    );
}

#[test]
fn the_controller_overrules_what_an_outer_step_leaked() {
    let job = "JobId=7 JobName=Nodes=b Mem=1 NumTasks=99\n   RunTime=00:01:00 TimeLimit=1-00:00:00 TimeMin=N/A\n   \
               NumNodes=3 NumCPUs=18 NumTasks=6 CPUs/Task=1\n     Nodes=a[1-2] CPU_IDs=0-7 Mem=800 GRES=\n     \
               Nodes=b CPU_IDs=0-1 Mem=200 GRES=\n";
    let site = Scripted::with(&format!("{JOB} SLURM_MEM_PER_NODE=50 SLURM_NTASKS=3"))
        .answering("scontrol", 0, job, "")
        .answering("sinfo", 0, "a1 4096\na2 4096\nb 1024\n", "");
    let mut allocation = Slurm.allocation(&site).unwrap();
    Slurm.refine(&site, &mut allocation);
    assert_eq!(
        (allocation.tasks, allocation.time_left),
        (Some(6), Some(Duration::from_secs(86_340)))
    );
    let memory = |node: &Grant| {
        (node.memory.unwrap().floor_mib(), node.configured_memory.unwrap().floor_mib())
    };
    assert_eq!(
        allocation.nodes.iter().map(memory).collect::<Vec<_>>(),
        [(800, 4096), (800, 4096), (200, 1024)]
    );
}

#[test]
fn srun_is_told_to_give_an_agent_all_of_the_gpus_and_to_spare_it_a_ranks_kill() {
    let (four, two) = ("gpu:a:3(IDX:0,2-3),gpu:b:1(IDX:4),nic:1(IDX:0)", "gpu:2(IDX:0-1)");
    for (asked, gpus, told) in [
        ("TresPerJob=gpu:8", [four, "gpu:4(IDX:0-3)"], "SLURM_GPUS_PER_NODE=4 "),
        ("TresPerTask=cpu=2,gres/gpu=1", [four, two], "SLURM_GPUS_PER_SOCKET=1 "),
        (
            "TresPerNode=gres:nic:1,gres:disk:9\n TresPerTask=gres:gpu:a:1",
            [two, two],
            "SLURM_GPUS_PER_NODE=2 SLURM_GRES=nic:1,disk:9 ",
        ),
        ("TresPerNode=gres/gpu:2\n TresPerTask=gres/gpu=1", [two, two], ""),
        ("TresPerTask=cpu=2", [two, two], ""),
        ("TresPerJob=gres/gpu:2", [two, ""], ""),
    ] {
        let [first, second] = gpus;
        let job =
            format!("JobId=7\n Nodes=a[1-2] GRES={first}\n Nodes=b GRES={second}\n {asked}\n");
        let site =
            Scripted::with(JOB).answering("scontrol", 0, &job, "").answering("sinfo", 0, "", "");
        let mut allocation = Slurm.allocation(&site).unwrap();
        Slurm.refine(&site, &mut allocation);
        let srun = Slurm.mend(&site, &allocation, Command::new("srun")).to_string();
        assert_eq!(srun.replace('\'', ""), format!("SLURM_OOM_KILL_STEP=0 {told}srun"), "{asked}");
    }
}

#[test]
fn odd_jobs_are_refused_with_the_cause() {
    for (variables, cause) in [
        ("SLURM_JOB_ID=7 SLURM_HET_SIZE=2", "heterogeneous"),
        ("SLURM_JOB_ID=7", "SLURM_JOB_NODELIST is not set"),
        ("SLURM_JOB_ID=7 SLURM_JOB_NODELIST=a,b SLURM_JOB_CPUS_PER_NODE=4", "2 nodes"),
        ("SLURM_JOB_ID=7 SLURM_JOB_NODELIST=a[1-", "\"a[1-\""),
    ] {
        let message = Slurm.allocation(&Scripted::with(variables)).unwrap_err().0;
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_new_allocation_has_room_for_spread_ranks() {
    let shape =
        Shape { nodes: Some(2), ranks: Some(5), gpus_per_rank: Some(1), ..Shape::default() };
    let request = Request { shape, time: Some(Duration::from_secs(61)), ..Request::default() };
    let command = Slurm.allocate(&request, &["hold".into()]).unwrap().to_string();
    assert_eq!(
        command,
        "salloc --nodes=2 --ntasks-per-node=3 --gpus-per-node=3 --time=2 --no-kill hold"
    );
}

#[test]
fn a_job_id_is_read_or_refused_but_never_guessed() {
    let id = |stdout: &str| {
        Slurm.submitted_id(&Reply { stdout: stdout.into(), ..Reply::default() }).ok()
    };
    assert_eq!(id("41\n").unwrap(), "41");
    assert_eq!(id("Balance: 900\n41;east\n").unwrap(), "41;east");
    assert_eq!(id("Submitted batch job 41 on cluster east\n").unwrap(), "41;east");
    assert_eq!(id("Submitted batch job 41 costs 3 units. Left: 900\n41  x  PD\n").unwrap(), "41");
    for unreadable in ["", "queued, 900 units left\n", "900\n41\n"] {
        assert_eq!(id(unreadable), None);
    }
    assert_eq!(
        Slurm.pending_id("salloc: checks 3\nsalloc: Pending job allocation 52\n").unwrap(),
        "52"
    );
    assert_eq!(Slurm.pending_id("salloc: Pending job allocation 5"), None);
}

#[test]
fn a_failed_query_is_not_a_failed_job() {
    let state = |status, stdout, stderr| {
        Slurm.state(&Scripted::default().answering("squeue", status, stdout, stderr), "7")
    };
    assert!(state(1, "", "slurm_load_jobs error: Socket timed out").is_err());
    assert_eq!(
        state(1, "", "slurm_load_jobs error: Invalid job id specified"),
        Ok(JobState::Forgotten)
    );
    assert_eq!(state(0, "COMPLETED|x|None\nRUNNING|x|None\n", ""), Ok(JobState::Running));
    assert!(matches!(
        state(0, "COMPLETING|x|TimeLimit", ""),
        Ok(JobState::Ended { ending: Ending::TimeLimit, .. })
    ));
    assert!(matches!(
        state(0, "PENDING|N/A|PartitionNodeLimit", ""),
        Ok(JobState::Queued { hopeless: true, start: None, .. })
    ));
}

#[test]
fn damaged_output_never_panics() {
    let mut rng = fastrand::Rng::with_seed(6);
    let words = [
        "Nodes=",
        "a1",
        "[",
        " Mem=",
        "99999999999999999999",
        "7",
        "\n",
        "|",
        " ",
        "RunTime=",
        "é",
        "*",
        ";",
    ];
    for _ in 0..5000 {
        let text: String = (0..rng.usize(..12)).map(|_| words[rng.usize(..words.len())]).collect();
        let mut allocation = Slurm.allocation(&Scripted::with(JOB)).unwrap();
        output::read_job(&text, &mut allocation);
        output::read_real_memory(&text, &mut allocation);
        output::shortfall(&text, &Request::default());
        assert_eq!(allocation.nodes.len(), 3);
        assert!(output::submitted_id(&text).is_none_or(|id| text.contains(&id)));
    }
}

#[test]
fn the_accounts_say_only_what_the_controller_cannot() {
    let accounts = "70|RUNNING|0:0\n7|FAILED|1:0\n7.ext+|COMPLETED|0:0\n70.0|OUT_OF_MEMORY|0:125\n\
        8|CANCELLED by 1000|0:0\n9|FAILED|0:9\n9.1|OUT_OF_MEMORY|0:125\n\
        5_0|TIMEOUT|0:0\n5_0.batch|CANCELLED|0:15\n5_[2-4%25]|PENDING|0:0\n";
    let state = |squeue, id| {
        let site = Scripted::default().answering("squeue", 1, "", squeue);
        Slurm.state(&site.answering("sacct", 0, accounts, ""), id).ok()
    };
    let ended = |ending, words: &str| Some(JobState::Ended { ending, words: words.into() });
    let queued = Some(JobState::Queued { reason: "queued".into(), start: None, hopeless: false });
    let (forgotten, silent) = ("Invalid job id specified", "Unable to contact slurm controller");
    for (squeue, id, expected) in [
        (forgotten, "7", ended(Ending::Finished, "FAILED (exit status 1)")),
        (forgotten, "8", ended(Ending::Cancelled, "CANCELLED")),
        (forgotten, "9", ended(Ending::OutOfMemory, "OUT_OF_MEMORY (step 9.1)")),
        (forgotten, "5_0", ended(Ending::TimeLimit, "TIMEOUT")),
        (forgotten, "70", Some(JobState::Forgotten)),
        (silent, "70", Some(JobState::Running)),
        (silent, "5", queued.clone()),
        (silent, "5_3", queued),
        (silent, "5_1", None),
        (silent, "8", None),
    ] {
        assert_eq!(state(squeue, id), expected, "{id} after {squeue}");
    }
}

#[test]
fn an_element_that_never_started_is_looked_for_with_its_array() {
    let site = Scripted::default().answering("squeue", 0, "", "").answering("sacct", 0, "", "");
    assert_eq!(Slurm.state(&site, "5_3;east"), Ok(JobState::Forgotten));
    let last = site.asked().pop().unwrap();
    assert!(last.starts_with("sacct --clusters=east") && last.ends_with("--jobs=5"), "{last}");
}

#[test]
fn a_release_is_read_past_its_vendors_additions() {
    assert_eq!(output::version("slurm 23.02.1-Vendor.2\n").unwrap(), "Slurm 23.02.1-Vendor.2");
    assert!(output::version("slurm-wlm 19.05.5\n").unwrap().ends_with("needs 20.11 or later"));
    assert_eq!(output::version("slurm is down\n"), None);
}
