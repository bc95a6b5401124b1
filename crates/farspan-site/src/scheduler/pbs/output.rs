//! Reads what PBS's commands print.

use std::collections::HashMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use farspan_plan::{Allocation, Size, time};

use crate::scheduler::{Ending, JobState, slots};
use crate::{Error, Reply, Result};

/// Reads `qstat --version`.
pub fn is_torque(reply: &Reply) -> bool {
    reply
        .stderr
        .lines()
        .chain(reply.stdout.lines())
        .any(|line| line.trim_start().to_ascii_lowercase().starts_with("version:"))
}

/// The number and array index of an id such as `12`, `12.server` or `12[3].server`.
fn sequence(id: &str) -> &str {
    id.split(['.', '@']).next().unwrap_or_default()
}

/// Sites wrap qsub, and their wrappers add text.
pub fn submitted_id(stdout: &str) -> Option<String> {
    let is_id = |line: &&str| {
        let number = sequence(line).trim_end_matches("[]");
        let server = &line[sequence(line).len()..];
        !number.is_empty()
            && number.bytes().all(|byte| byte.is_ascii_digit())
            && server.chars().all(|c| c.is_ascii_alphanumeric() || ".-_@".contains(c))
            && (server.is_empty() || server.contains(char::is_alphabetic))
    };
    slots::only_id(stdout.lines().map(str::trim).filter(is_id))
}

/// A job's attributes.
#[derive(Debug)]
pub struct Job(HashMap<String, String>);

/// Reads `qstat -f ID`. `None` is a job that the server does not know.
pub fn job(reply: Reply, id: &str) -> Result<Option<Job>> {
    let unknown = ["Unknown Job Id", "not configured to maintain job history"];
    if reply.status != 0 && unknown.iter().any(|sign| reply.stderr.contains(sign)) {
        return Ok(None);
    }
    let words = reply.words();
    // A line that starts with a tab continues the one before, even in the middle of a word.
    let text = reply.output_of("qstat")?.replace("\r\n", "\n").replace("\n\t", "");
    let heads = |line: &str| {
        line.strip_prefix("Job Id:").is_some_and(|found| sequence(found.trim()) == sequence(id))
    };
    let mut attributes = HashMap::new();
    let mut past_variables = false;
    for line in text.lines().skip_while(|line| !heads(line)) {
        let Some((key, value)) = line.strip_prefix("    ").and_then(|line| line.split_once(" = "))
        else {
            continue;
        };
        // A variable's value can hold lines that look like attributes. The real ones come either
        // before the variables or after such lines.
        let late = past_variables && ["comment", "Exit_status", "exit_status"].contains(&key);
        if late || !attributes.contains_key(key) {
            attributes.insert(key.to_string(), value.trim().to_string());
        }
        past_variables |= key == "Variable_List";
    }
    match attributes.contains_key("job_state") {
        true => Ok(Some(Job(attributes))),
        false => Err(Error(format!("qstat did not give the state of job {id}:{words}"))),
    }
}

/// PBS's sizes are bytes unless they say otherwise, and may be in words of eight.
fn size(text: &str) -> Option<Size> {
    let text = text.to_ascii_lowercase();
    match text.strip_suffix('w') {
        Some(words) => Some(size(&format!("{words}b"))?.share(8, 1)),
        None => format!("{}b", text.trim_end_matches('b')).parse().ok(),
    }
}

/// Reads a time such as `Sat Jan  2 07:48:23 2027`, in UTC.
fn instant(text: &str) -> Option<SystemTime> {
    let [_, month, day, clock, year] = text.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    // With years that start in March, the leap day comes last.
    let month = "MarAprMayJunJulAugSepOctNovDecJanFeb".find(month)? as u64 / 3;
    let year = u64::from(year.parse::<u16>().ok()?).checked_sub(month / 10)?;
    let days = year * 365 + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5;
    let days = (days + u64::from(day.parse::<u8>().ok()?)).checked_sub(719_469)?;
    Some(UNIX_EPOCH + Duration::from_secs(days * 86_400) + time::parse_timeout(clock).ok()?)
}

impl Job {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn state(&self) -> Result<JobState> {
        let queued = |reason: &str| {
            let reason = self.get("comment").unwrap_or(reason);
            Ok(JobState::Queued {
                reason: reason.into(),
                start: self.get("estimated.start_time").map(|time| format!("{time} UTC")),
                hopeless: reason.starts_with("Can Never Run"),
            })
        };
        match self.get("job_state").unwrap_or_default() {
            "Q" | "T" | "M" => queued("queued"),
            "H" => queued("held"),
            "W" => queued("waiting for its start time"),
            "F" | "X" | "C" => Ok(self.ending()),
            // The only sign that a job is being deleted.
            "R" | "E"
                if self.get("comment").is_some_and(|said| said.contains(" and terminated")) =>
            {
                Ok(JobState::Ended { ending: Ending::Cancelled, words: "being deleted".into() })
            }
            // An exiting job may be on its way back to the queue.
            "R" | "E" | "B" | "S" | "U" => Ok(JobState::Running),
            state => Err(Error(format!("qstat gave the state {state:?}, which is not known"))),
        }
    }

    fn ending(&self) -> JobState {
        let torque = self.get("job_state") == Some("C");
        let status = self.get("Exit_status").or(self.get("exit_status"));
        let status = status.and_then(|status| status.parse::<i32>().ok());
        let (ending, words) = match (status, torque) {
            (Some(-29), false) | (Some(-11), true) => (Ending::TimeLimit, "out of time"),
            (Some(-27 | -26), false) | (Some(-10), true) => {
                (Ending::OutOfMemory, "over its memory")
            }
            _ if self.get("substate") == Some("91") => (Ending::Cancelled, "deleted"),
            (None, _) if self.get("array") == Some("True") => (Ending::Finished, "finished"),
            (None, _) | (Some(271), _) => (Ending::Cancelled, "deleted"),
            (Some(..0), _) => (Ending::Broken, "ended by PBS"),
            (Some(_), _) => (Ending::Finished, "finished"),
        };
        let status = status.map(|status| format!(" (exit status {status})")).unwrap_or_default();
        let comment = self.get("comment").filter(|_| ending == Ending::Broken);
        let comment = comment.map(|comment| format!(": {comment}")).unwrap_or_default();
        JobState::Ended { ending, words: format!("{words}{status}{comment}") }
    }

    /// Each chunk's host, CPUs and memory. `exec_host` has the hosts and `exec_vnode` the
    /// resources, under the names of vnodes, of which a chunk may span several.
    fn chunks(&self) -> Option<Vec<(&str, u32, Option<Size>)>> {
        let hosts = self.get("exec_host")?.split('+').filter_map(|slot| slot.split('/').next());
        let chunks = self.get("exec_vnode")?.split(")+(").zip(hosts).map(|(vnodes, host)| {
            let values = |key: &'static str| {
                vnodes.split(['(', ')', '+', ':']).filter_map(move |word| word.strip_prefix(key))
            };
            let cpus = values("ncpus=").filter_map(|cpus| cpus.parse().ok());
            let memory = values("mem=").filter_map(size).reduce(|a, b| Size(a.0 + b.0));
            (host, cpus.fold(0, u32::saturating_add), memory)
        });
        Some(chunks.collect())
    }

    pub fn refine(&self, allocation: &mut Allocation, now: SystemTime) {
        let clock = |key| time::parse_timeout(self.get(key)?).ok();
        // The time used is brought up to date only every few minutes.
        let since_start = || now.duration_since(instant(self.get("stime")?)?).ok();
        let used = clock("resources_used.walltime").max(since_start()).unwrap_or_default();
        allocation.time_left = clock("Walltime.Remaining")
            .or(clock("Resource_List.walltime").map(|all| all.saturating_sub(used)));

        let Some(chunks) = self.chunks() else { return self.share_memory(allocation) };
        let mut hosts: HashMap<String, (u32, Option<Size>)> = HashMap::new();
        for (host, cpus, memory) in chunks {
            let (all_cpus, all_memory) = hosts.entry(host.to_ascii_lowercase()).or_default();
            *all_cpus = all_cpus.saturating_add(cpus);
            *all_memory = memory
                .map(|more| Size(all_memory.unwrap_or_default().0.saturating_add(more.0)))
                .or(*all_memory);
        }
        for node in &mut allocation.nodes {
            // The node file may have full names where these are short.
            let name = node.name.to_ascii_lowercase();
            let short = name.split('.').next().unwrap_or_default();
            if let Some(&(cpus, memory)) = hosts.get(&name).or(hosts.get(short)) {
                node.cpus = Some(cpus).filter(|&cpus| cpus > 0);
                node.memory = memory.filter(|&memory| memory > Size(0));
            }
        }
    }

    /// Torque states memory for each CPU or for the whole job.
    fn share_memory(&self, allocation: &mut Allocation) {
        let all: u64 = allocation.nodes.iter().filter_map(|node| node.cpus).map(u64::from).sum();
        let stated = |key, cpus| Some((size(self.get(key)?)?, cpus));
        let memory = stated("Resource_List.mem", all).or(stated("Resource_List.pmem", 1));
        for node in &mut allocation.nodes {
            node.memory =
                memory.zip(node.cpus).map(|((size, per), cpus)| size.share(cpus.into(), per));
        }
    }
}
