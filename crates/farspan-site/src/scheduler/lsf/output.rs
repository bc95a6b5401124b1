//! Reads what LSF's commands print, and what it puts in variables.

use std::time::Duration;

use farspan_plan::{Grant, Size};

use crate::scheduler::{Ending, JobState, slots};
use crate::{Error, Reply, Result};

/// The fields that [`job_state`] reads. The job's name is not among them: it can be a whole script.
pub const STATE: &str = "jobid stat exit_reason estimated_start_time pend_reason";
/// The fields that [`time_left`] reads.
pub const CLOCK: &str = "runtimelimit run_time";

/// Reads `LSB_MCPU_HOSTS`.
pub fn host_counts(pairs: &str) -> Result<Vec<Grant>> {
    let words: Vec<&str> = pairs.split_whitespace().collect();
    let counts = words.chunks(2).map(|pair| Some((pair[0], pair.get(1)?.parse().ok()?)));
    let counts: Option<Vec<(&str, u32)>> = counts.collect();
    counts.filter(|counts| !counts.is_empty()).map(slots::tally).ok_or(Error(format!(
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

/// Reads [`CLOCK`], such as `60.0/host|12 second(s)`.
pub fn time_left(stdout: &str) -> Option<Duration> {
    let (minutes, seconds) = stdout.lines().find_map(|line| line.split_once('|'))?;
    let number = |text: &str| text.trim().split(['/', ' ']).next()?.parse::<f64>().ok();
    Duration::try_from_secs_f64((number(minutes)? * 60.0 - number(seconds)?).max(0.0)).ok()
}

/// Reads [`STATE`]. An array has a line per element, and is as alive as any of them.
pub fn job_state(reply: Reply, id: &str) -> Result<JobState> {
    if reply.stderr.contains(&format!("Job <{id}> is not found")) {
        return Ok(JobState::Forgotten);
    }
    let number = |id: &str| id.split('[').next().unwrap_or_default().to_string();
    let unread = Error(format!("bjobs did not give the state of job {id}:{}", reply.words()));
    let stdout = reply.output_of("bjobs")?;
    let rows = stdout.lines().map(|line| line.splitn(5, '|').map(str::trim).collect::<Vec<_>>());
    let rows = rows.filter(|row| row.len() == 5 && number(row[0]) == number(id));
    let states: Vec<JobState> = rows.map(|row| row_state(&row)).collect::<Result<_>>()?;
    let liveliest = states.into_iter().min_by_key(|state| match state {
        JobState::Running => 0,
        JobState::Queued { .. } => 1,
        _ => 2,
    });
    liveliest.ok_or(unread)
}

fn row_state(row: &[&str]) -> Result<JobState> {
    let field = |index: usize| Some(row[index]).filter(|field| !["", "-"].contains(field));
    let ending = match (row[1], field(2).and_then(|why| why.split(':').next())) {
        (state @ ("PEND" | "PROV" | "WAIT" | "PSUSP"), _) => {
            let reason = field(4).unwrap_or(state).trim_end_matches(';');
            return Ok(JobState::Queued {
                reason: reason.into(),
                start: field(3).map(String::from),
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
            return Err(Error(format!("LSF has lost contact with job {} ({})", row[0], row[1])));
        }
        (state, _) => {
            return Err(Error(format!("bjobs gave the state {state:?}, which is not known")));
        }
    };
    let words = field(2).map_or(row[1].into(), |why| format!("{} ({why})", row[1]));
    Ok(JobState::Ended { ending, words })
}

fn is_deliberate(reason: &str) -> bool {
    ["OWNER", "ADMIN", "PREEMPT", "ORPHAN", "BUCKET_KILL"].iter().any(|who| reason.contains(who))
}
