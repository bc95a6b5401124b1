//! Reads what Slurm's commands print.

use std::collections::HashMap;

use farspan_plan::{Allocation, Request, Size, hostlist, time};

use crate::scheduler::{Ending, JobState, capacity};
use crate::{Array, Error, Reply, Result};

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The value of `key` in a line of `scontrol` that starts with `first`. Requiring both keeps a
/// job's name or comment from passing as a field.
fn value<'a>(line: &'a str, first: &str, key: &str) -> Option<&'a str> {
    let line = Some(line.trim_start()).filter(|line| line.starts_with(first))?;
    line.split(' ').find_map(|word| word.strip_prefix(key))
}

/// The GPUs in a node's resources, such as `gpu:a100:3(IDX:0,2-3),nic:1(IDX:0)`.
fn gpus_in(resources: &str) -> u32 {
    let count = |entry: &str| {
        let (name, _) = entry.trim_prefix(',').split_once('(')?;
        name.strip_prefix("gpu:")?.rsplit(':').next()?.parse().ok()
    };
    resources.split(')').filter_map(count).fold(0, u32::saturating_add)
}

/// A step inherits the job's request for GPUs. Where that is per task or for the whole job, an agent,
/// which is one task, would get only some of its node's.
fn gpu_request(job: &str) -> Option<Vec<(String, String)>> {
    let asked = |key| {
        let list = job.lines().find_map(|line| value(line, key, key)).unwrap_or_default();
        list.split_terminator(',').map(|entry| entry.trim_prefix("gres:").trim_prefix("gres/"))
    };
    let is_gpu = |entry: &str| entry.split([':', '=']).next() == Some("gpu");
    if asked("TresPerNode=").any(is_gpu)
        || !asked("TresPerJob=").chain(asked("TresPerTask=")).any(is_gpu)
    {
        return None;
    }
    let counts = || job.lines().filter_map(|line| value(line, "Nodes=", "GRES=")).map(gpus_in);
    let gpus = match (counts().min().filter(|&least| least > 0)?, counts().max()?) {
        (least, most) if least == most => ("SLURM_GPUS_PER_NODE".into(), most.to_string()),
        // Steps have no count per socket, so this gets whatever the job has on each node.
        _ => ("SLURM_GPUS_PER_SOCKET".into(), "1".into()),
    };
    // A step that asks for anything inherits nothing.
    let others = asked("TresPerNode=").collect::<Vec<_>>().join(",");
    Some(
        [gpus]
            .into_iter()
            .chain((!others.is_empty()).then(|| ("SLURM_GRES".into(), others)))
            .collect(),
    )
}

/// Takes tasks, time, GPUs and memory from `scontrol --details show job`.
pub fn read_job(text: &str, allocation: &mut Allocation) {
    // Asked for the id that an array shares with its last element, scontrol lists them all.
    let text = text.split("\n\n").next().unwrap_or_default();
    let find = |first, key| text.lines().find_map(|line| value(line, first, key));
    if let Some(tasks) = find("NumNodes=", "NumTasks=") {
        allocation.tasks =
            tasks.parse().ok().filter(|&tasks: &u32| tasks as usize >= allocation.nodes.len());
    }
    let clock = |key| time::parse_limit(find("RunTime=", key)?).ok();
    allocation.time_left =
        clock("TimeLimit=").zip(clock("RunTime=")).map(|(all, used)| all.saturating_sub(used));

    allocation.gpu_request = gpu_request(text).unwrap_or_default();

    let mut memory = HashMap::new();
    for line in text.lines() {
        let hosts = value(line, "Nodes=", "Nodes=").and_then(|hosts| hostlist::expand(hosts).ok());
        let mib = value(line, "Nodes=", "Mem=").and_then(|mib| mib.parse::<u64>().ok());
        if let Some((hosts, mib)) = hosts.zip(mib) {
            // Zero is what a cluster that does not schedule memory says.
            memory.extend(hosts.into_iter().map(|host| (host, (mib > 0).then(|| Size::mib(mib)))));
        }
    }
    // Without the lines for each node, there is still what the job asked for.
    let asked =
        |key| find("MinCPUsNode=", key)?.parse::<Size>().ok().filter(|&size| size > Size(0));
    let (per_node, per_cpu) = (asked("MinMemoryNode="), asked("MinMemoryCPU="));
    for node in &mut allocation.nodes {
        let asked =
            per_node.or(per_cpu.zip(node.cpus).map(|(each, cpus)| each.share(cpus.into(), 1)));
        node.memory = memory.get(&node.name).copied().unwrap_or(asked.or(node.memory));
    }
}

/// Takes RealMemory from lines of node name and MiB.
pub fn read_real_memory(text: &str, allocation: &mut Allocation) {
    let memory: HashMap<&str, &str> =
        text.lines().filter_map(|line| line.trim().split_once(' ')).collect();
    for node in &mut allocation.nodes {
        node.configured_memory =
            memory.get(node.name.as_str()).and_then(|mib| mib.parse().ok()).map(Size::mib);
    }
}

/// Reads `sinfo --version`. A vendor may add to the release, as in `22.05.7-Atos.1.1`.
pub fn version(stdout: &str) -> Option<String> {
    let release = stdout.lines().find_map(|line| line.strip_prefix("slurm"))?.split(' ').nth(1)?;
    let mut numbers = release.split(['.', '-']).map(|number| number.parse::<u32>().ok());
    let too_old = (numbers.next()??, numbers.next()??) < (20, 11);
    Some(format!("Slurm {release}{}", if too_old { "; Farspan needs 20.11 or later" } else { "" }))
}

pub fn pending_id(said: &str) -> Option<String> {
    let id = |line: &str| {
        let (_, id) = line
            .split_once("Pending job allocation ")
            .or(line.split_once("Granted job allocation "))?;
        Some(id.trim().to_string()).filter(|id| is_number(id))
    };
    // An unfinished line may hold half an id.
    said[..said.rfind('\n')?].lines().find_map(id)
}

/// Sites wrap sbatch, and their wrappers add text or drop `--parsable`.
pub fn submitted_id(stdout: &str) -> Option<String> {
    let sentence = |line: &str| {
        let words: Vec<&str> =
            line.strip_prefix("Submitted batch job ")?.split_whitespace().collect();
        match words[..] {
            [id, "on", "cluster", cluster, ..] if is_number(id) => Some(format!("{id};{cluster}")),
            [id, ..] if is_number(id) => Some(id.to_string()),
            _ => None,
        }
    };
    let parsable =
        |line: &&str| is_number(line.split(';').next().unwrap_or_default()) && !line.contains(' ');
    let lines = || stdout.lines().map(str::trim);
    lines().find_map(sentence).or_else(|| match lines().filter(parsable).collect::<Vec<_>>()[..] {
        [only] => Some(only.to_string()),
        _ => None,
    })
}

/// Reads `squeue --format=%T|%S|%r`, in which an array has a line per element.
pub fn job_state(reply: Reply) -> Result<JobState> {
    if reply.status != 0 && reply.stderr.contains("Invalid job id") {
        return Ok(JobState::Forgotten);
    }
    let stdout = reply.output_of("squeue")?;
    let lines =
        stdout.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("CLUSTER:"));
    let state = |line: &str| match line.trim().splitn(3, '|').collect::<Vec<_>>()[..] {
        [state, start, reason] => Ok(meaning(state, start, reason)),
        _ => Err(Error(format!("squeue printed {line:?}, which is not a job's state"))),
    };
    lines.map(state).collect::<Result<_>>().map(JobState::liveliest)
}

/// Whether sacct's `found` is the job or array element `id`. It lists waiting elements together,
/// as `7_[2-4%25]`.
fn covers(found: &str, id: &str) -> bool {
    let (array, elements) = found.split_once('_').unwrap_or((found, ""));
    let among = |index: &str| {
        let waiting: Array = elements.strip_circumfix('[', ']')?.parse().ok()?;
        let index: u32 = index.parse().ok()?;
        Some(waiting.indices().any(|waits| waits == index))
    };
    match id.split_once('_') {
        _ if found == id => true,
        Some((whole, index)) => whole == array && among(index) == Some(true),
        None => id == array && !elements.contains('.'),
    }
}

/// Reads `sacct --parsable2 --format=JobID,State,ExitCode`, in which steps follow their job.
pub fn accounted_state(stdout: &str, id: &str) -> JobState {
    let rows = stdout.lines().filter_map(|line| {
        let mut cells = line.trim().split('|');
        // A state may go on, as in "CANCELLED by 1000".
        Some((cells.next()?, cells.next()?.split(' ').next()?, cells.next().unwrap_or("0:0")))
    });
    let is_step = |found: &str| found.strip_prefix(id).is_some_and(|rest| rest.starts_with('.'));
    let starved =
        rows.clone().find(|&(found, state, _)| is_step(found) && state == "OUT_OF_MEMORY");
    let state = |(_, state, code): (&str, &str, &str)| match (state, starved, code.split_once(':'))
    {
        ("FAILED", Some((step, ..)), _) => meaning("OUT_OF_MEMORY", "", &format!("step {step}")),
        ("FAILED", _, Some((status, "0"))) => meaning(state, "", &format!("exit status {status}")),
        ("FAILED", _, Some((_, signal))) => meaning(state, "", &format!("signal {signal}")),
        ("PENDING", ..) => meaning(state, "", "queued"),
        _ => meaning(state, "", "None"),
    };
    JobState::liveliest(rows.filter(|(found, ..)| covers(found, id)).map(state).collect())
}

fn meaning(state: &str, start: &str, reason: &str) -> JobState {
    let ending = match state {
        "PENDING" | "REQUEUED" | "REQUEUE_FED" | "REQUEUE_HOLD" | "RESV_DEL_HOLD"
        | "SPECIAL_EXIT" | "CONFIGURING" => {
            let never = [
                "PartitionNodeLimit",
                "PartitionTimeLimit",
                "PartitionConfig",
                "BadConstraints",
                "MaxMemPerLimit",
            ];
            return JobState::Queued {
                hopeless: never.contains(&reason) || reason.contains("PerJob"),
                reason: if state == "CONFIGURING" { "nodes are booting" } else { reason }.into(),
                start: Some(start.to_string()).filter(|start| start.starts_with(char::is_numeric)),
            };
        }
        "TIMEOUT" | "DEADLINE" => Ending::TimeLimit,
        "COMPLETING" if reason == "TimeLimit" => Ending::TimeLimit,
        "CANCELLED" | "PREEMPTED" | "REVOKED" => Ending::Cancelled,
        "OUT_OF_MEMORY" => Ending::OutOfMemory,
        "NODE_FAIL" | "BOOT_FAIL" => Ending::Broken,
        "COMPLETED" | "FAILED" => Ending::Finished,
        // A completing job may be on its way back to the queue.
        _ => return JobState::Running,
    };
    let words = if reason == "None" { state.into() } else { format!("{state} ({reason})") };
    JobState::Ended { ending, words }
}

/// Compares a request with `sinfo --Node --format='%P %c %m'`.
pub fn shortfall(sinfo: &str, request: &Request) -> Option<String> {
    let node = |line: &str| {
        let [partition, cpus, mib] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let name = partition.trim_end_matches('*');
        let wanted = request.partition.as_ref().map_or(name != partition, |wanted| wanted == name);
        wanted.then_some((name.to_string(), (cpus.parse().ok()?, Size::mib(mib.parse().ok()?))))
    };
    let (partitions, nodes): (Vec<_>, Vec<_>) = sinfo.lines().filter_map(node).unzip();
    capacity::shortfall(&format!("partition {}", partitions.first()?), &nodes, request)
}
