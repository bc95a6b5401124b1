//! Reads what LSF's commands print, and what it puts in variables.

use std::time::Duration;

use farspan_plan::{Grant, Size, time};

use super::bjobs::Row;
use crate::scheduler::{Ending, JobState, slots};
use crate::{Error, Result};

/// The fields that say why a job waits.
pub const WAITING: &str = "estimated_start_time pend_reason";
/// The fields that [`time_left`] reads.
pub const CLOCK: &str = "runtimelimit run_time";

/// Reads `LSB_MCPU_HOSTS`.
pub fn host_counts(pairs: &str) -> Result<Vec<Grant>> {
    let words: Vec<&str> = pairs.split_whitespace().collect();
    let counts = words.chunks(2).map(|pair| Some((pair[0], pair.get(1)?.parse().ok()?)));
    let counts: Option<Vec<(&str, u32)>> = counts.collect();
    counts.map(slots::tally).and_then(slots::checked).ok_or(Error(format!(
        "LSB_MCPU_HOSTS is {pairs:?}, and should be pairs of a host and a count; leave it as LSF set it"
    )))
}

/// The memory that a resource string reserves, and whether that is for each slot or each host.
/// A bare number is in the unit that `lsf.conf` sets. With no scope it could be either, so it
/// is left to the cgroup.
pub fn reservation(request: &str, conf: impl Fn() -> Option<String>) -> Option<(Size, bool)> {
    let usage = request.split_once("rusage[")?.1.split(']').next()?;
    let memory = usage.split([':', ',']).find_map(|item| item.trim().strip_prefix("mem="))?;
    let (amount, per_slot) = match memory.split_once('/')? {
        (amount, "host") => (amount, false),
        (amount, "task") => (amount, true),
        _ => return None,
    };
    let mut amount = amount.to_string();
    if !amount.ends_with(char::is_alphabetic) {
        let conf = conf()?;
        let unit = conf.lines().find_map(|line| line.trim().strip_prefix("LSF_UNIT_FOR_LIMITS="));
        amount += unit.unwrap_or("MB").trim_matches('"');
    }
    Some((amount.parse().ok().filter(|&size| size > Size(0))?, per_slot))
}

/// Sites add lines, some with angle brackets of their own.
pub fn submitted_id(said: &str) -> Option<String> {
    let ids =
        said.lines().filter_map(|line| line.strip_prefix("Job <")?.split_once("> is submitted"));
    slots::only_id(ids.map(|(id, _)| id).filter(|id| id.parse::<u64>().is_ok()))
}

/// Reads `a:a:b` or `16*a:12*b`, unless the job has yet to start or is over.
pub fn exec_hosts(row: &Row) -> Option<Vec<Grant>> {
    let list = row.get("exec_host").filter(|_| state(row, "") == Ok(JobState::Running))?;
    let piece = |piece| match str::split_once(piece, '*') {
        Some((count, host)) => Some((host, count.parse().ok()?)),
        None => Some((piece, 1)),
    };
    slots::checked(slots::tally(list.split([':', ' ']).map(piece).collect::<Option<Vec<_>>>()?))
}

/// Reads [`CLOCK`]: `60.0/host` and `12 second(s)`, or at some sites `01:00:00` and `00:00:12`.
pub fn time_left(row: &Row) -> Option<Duration> {
    let read = |field, unit: f64| match row.get(field)?.split(['/', ' ']).next()? {
        clock if clock.contains(':') => time::parse_timeout(clock).ok(),
        number => Duration::try_from_secs_f64(number.parse::<f64>().ok()? * unit).ok(),
    };
    Some(read("runtimelimit", 60.0)?.saturating_sub(read("run_time", 1.0)?))
}

/// The state of a job, or of one element.
pub fn state(row: &Row, id: &str) -> Result<JobState> {
    let (stat, why) = (row.get("stat").unwrap_or_default(), row.get("exit_reason"));
    let ending = match (stat, why.and_then(|why| why.split(':').next())) {
        ("PEND" | "PROV" | "WAIT" | "PSUSP", _) => {
            let plain = if stat == "PSUSP" { "held" } else { "queued" };
            let reason = row.get("pend_reason").unwrap_or(plain).trim_end_matches(';');
            return Ok(JobState::Queued {
                reason: reason.into(),
                start: row.get("estimated_start_time").map(String::from),
                hopeless: reason.contains("never satisfied"),
            });
        }
        ("RUN" | "USUSP" | "SSUSP", _) => return Ok(JobState::Running),
        ("DONE", _) | ("EXIT", None) => Ending::Finished,
        ("EXIT", Some("TERM_RUNLIMIT" | "TERM_DEADLINE")) => Ending::TimeLimit,
        ("EXIT", Some("TERM_MEMLIMIT" | "TERM_SWAP")) => Ending::OutOfMemory,
        ("EXIT", Some(why)) if is_deliberate(why) => Ending::Cancelled,
        ("EXIT", Some(_)) => Ending::Broken,
        ("UNKWN" | "ZOMBI", _) => {
            return Err(Error(format!("LSF has lost contact with job {id} ({stat})")));
        }
        (state, _) => {
            return Err(Error(format!("bjobs gave the state {state:?}, which is not known")));
        }
    };
    let words = why.map_or(stat.into(), |why| format!("{stat} ({why})"));
    Ok(JobState::Ended { ending, words })
}

fn is_deliberate(reason: &str) -> bool {
    ["OWNER", "ADMIN", "PREEMPT", "ORPHAN", "BUCKET_KILL"].iter().any(|who| reason.contains(who))
}
