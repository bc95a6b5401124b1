//! Reads what Slurm's commands print.

use std::collections::HashMap;

use farspan_plan::{Allocation, Request, Size, counted, hostlist, time};

use crate::scheduler::{Ending, JobState};
use crate::{Error, Reply, Result};

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The value of `key` in a line of `scontrol` that starts with `first`. Requiring both keeps a
/// job's name or comment from passing as a field.
fn value<'a>(line: &'a str, first: &str, key: &str) -> Option<&'a str> {
    let line = Some(line.trim_start()).filter(|line| line.starts_with(first))?;
    line.split(' ').find_map(|word| word.strip_prefix(key))
}

/// Takes tasks, time and memory from `scontrol --details show job`.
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

    let mut memory = HashMap::new();
    for line in text.lines() {
        let hosts = value(line, "Nodes=", "Nodes=").and_then(|hosts| hostlist::expand(hosts).ok());
        let mib = value(line, "Nodes=", "Mem=").and_then(|mib| mib.parse::<u64>().ok());
        if let Some((hosts, mib)) = hosts.zip(mib) {
            // Zero is what a cluster that does not schedule memory says.
            memory.extend(hosts.into_iter().map(|host| (host, (mib > 0).then(|| Size::mib(mib)))));
        }
    }
    for node in &mut allocation.nodes {
        node.memory = memory.get(&node.name).copied().unwrap_or(node.memory);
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

/// Reads `squeue --format=%T|%S|%r`. An array has a line per element, and is as alive as any of them.
pub fn job_state(reply: Reply) -> Result<JobState> {
    if reply.status != 0 && reply.stderr.contains("Invalid job id") {
        return Ok(JobState::Forgotten);
    }
    let stdout = reply.output_of("squeue")?;
    let lines =
        stdout.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("CLUSTER:"));
    let states: Vec<JobState> = lines.map(line_state).collect::<Result<_>>()?;
    let liveliest = states.into_iter().min_by_key(|state| match state {
        JobState::Running => 0,
        JobState::Queued { .. } => 1,
        _ => 2,
    });
    Ok(liveliest.unwrap_or(JobState::Forgotten))
}

fn line_state(line: &str) -> Result<JobState> {
    let [state, start, reason] = line.trim().splitn(3, '|').collect::<Vec<_>>()[..] else {
        return Err(Error(format!("squeue printed {line:?}, which is not a job's state")));
    };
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
            return Ok(JobState::Queued {
                hopeless: never.contains(&reason) || reason.contains("PerJob"),
                reason: if state == "CONFIGURING" { "nodes are booting" } else { reason }.into(),
                start: Some(start.to_string()).filter(|start| start.starts_with(char::is_numeric)),
            });
        }
        "TIMEOUT" | "DEADLINE" => Ending::TimeLimit,
        "COMPLETING" if reason == "TimeLimit" => Ending::TimeLimit,
        "CANCELLED" | "PREEMPTED" | "REVOKED" => Ending::Cancelled,
        "OUT_OF_MEMORY" => Ending::OutOfMemory,
        "NODE_FAIL" | "BOOT_FAIL" => Ending::Broken,
        "COMPLETED" | "FAILED" => Ending::Finished,
        // A completing job may be on its way back to the queue.
        _ => return Ok(JobState::Running),
    };
    let words = if reason == "None" { state.into() } else { format!("{state} ({reason})") };
    Ok(JobState::Ended { ending, words })
}

/// Compares a request with `sinfo --Node --format='%P %c %m'`.
pub fn shortfall(sinfo: &str, request: &Request) -> Option<String> {
    let node = |line: &str| {
        let [partition, cpus, mib] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let name = partition.trim_end_matches('*');
        let wanted = request.partition.as_ref().map_or(name != partition, |wanted| wanted == name);
        wanted.then_some((
            name.to_string(),
            cpus.parse::<u64>().ok()?,
            Size::mib(mib.parse().ok()?),
        ))
    };
    let nodes: Vec<_> = sinfo.lines().filter_map(node).collect();
    let partition = &nodes.first()?.0;
    let (most_cpus, most_memory) =
        (nodes.iter().map(|node| node.1).max()?, nodes.iter().map(|node| node.2).max()?);
    let all_cpus: u64 = nodes.iter().map(|node| node.1).sum();

    let shape = &request.shape;
    let each = u64::from(shape.cpus_per_rank.unwrap_or(1));
    let cpus = each * u64::from(shape.busiest_node().unwrap_or(1));
    let total = each * u64::from(shape.ranks.unwrap_or(1));
    let memory =
        shape.mem.or(shape.mem_per_cpu.map(|each| each.share(cpus, 1))).unwrap_or_default();
    let (needs, has) = match shape.node_count().unwrap_or(1) as usize {
        count if count > nodes.len() => (counted(count, "node"), nodes.len().to_string()),
        _ if cpus > most_cpus => (format!("{cpus} CPUs on a node"), format!("at most {most_cpus}")),
        _ if total > all_cpus => (format!("{total} CPUs"), all_cpus.to_string()),
        _ if memory > most_memory => {
            (format!("{memory} on a node"), format!("at most {most_memory}"))
        }
        _ => return None,
    };
    Some(format!("this needs {needs}, but partition {partition} has {has}"))
}
