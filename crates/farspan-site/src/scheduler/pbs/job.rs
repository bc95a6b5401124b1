//! What a PBS job's attributes mean.

use std::collections::HashMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use farspan_plan::{Allocation, Grant, Size, hostlist, time};

use super::output::{sequence, size};
use crate::scheduler::{Ending, JobState, slots};
use crate::{Error, Result};

/// A job's attributes.
#[derive(Debug)]
pub struct Job(pub HashMap<String, String>);

/// Reads a time such as `Sat Jan  2 07:48:23 2027`, in UTC.
fn instant(text: &str) -> Option<SystemTime> {
    let time = jiff::civil::DateTime::strptime("%a %b %e %T %Y", text).ok()?;
    let seconds = jiff::tz::Offset::UTC.to_timestamp(time).ok()?.as_second();
    Some(UNIX_EPOCH + Duration::from_secs(seconds.try_into().ok()?))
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
            // A table says no more than that it is over.
            (None, _) if self.0.keys().all(|key| key == "job_state" || key == "comment") => {
                (Ending::Finished, "over")
            }
            (None, _) | (Some(271), _) => (Ending::Cancelled, "deleted"),
            (Some(..0), _) => (Ending::Broken, "ended by PBS"),
            (Some(_), _) => (Ending::Finished, "finished"),
        };
        let status = status.map(|status| format!(" (exit status {status})")).unwrap_or_default();
        let comment = self.get("comment").filter(|_| ending == Ending::Broken);
        let comment = comment.map(|comment| format!(": {comment}")).unwrap_or_default();
        JobState::Ended { ending, words: format!("{words}{status}{comment}") }
    }

    /// The job's nodes and their CPUs, from `a/0*16+b/1` or Torque's `a/0-3,8+b/0`.
    pub fn allocation(&self, id: &str) -> Option<Allocation> {
        let piece = |piece| {
            let (host, cpus) = str::split_once(piece, '/')?;
            let listed = || Some(hostlist::expand_numbers(cpus).ok()?.len() as u32);
            Some((host, cpus.split_once('*').map_or_else(listed, |(_, all)| all.parse().ok())?))
        };
        let pieces: Vec<_> = self.get("exec_host")?.split('+').map(piece).collect::<Option<_>>()?;
        let nodes: Vec<Grant> = slots::checked(slots::tally(pieces))?;
        let tasks = self.get("Resource_List.mpiprocs").and_then(|ranks| ranks.parse().ok());
        Some(Allocation { job: Some(id.into()), nodes, tasks, ..Allocation::default() })
    }

    /// Each kind of dependency, such as `afterok` or `beforeany`, with the other job.
    pub fn dependencies(&self) -> impl Iterator<Item = (&str, &str)> {
        let lists = self.get("depend").unwrap_or_default().split(',');
        lists.filter_map(|list| list.trim().split_once(':')).flat_map(|(kind, jobs)| {
            // An id may end in "@server:port".
            let jobs = jobs.split(':').filter_map(|job| job.split('@').next());
            jobs.filter(|job| sequence(job) != *job).map(move |job| (kind, job))
        })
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
            let memory =
                values("mem=").filter_map(size).reduce(|a, b| Size(a.0.saturating_add(b.0)));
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
