//! Putting a batch job back in the queue.
//!
//! Where its owner may not do that, as under PBS, the job queues a successor that runs from the
//! same directory. Users go on knowing it by its first id, and only the scheduler sees the others.

use farspan_plan::Request;
use farspan_site::scheduler::Submission;
use farspan_site::variables::FIRST_JOB;
use farspan_site::{Scheduler, quote};

use crate::batch::{Batch, SCRIPT, job_script};
use crate::record::Slot;
use crate::{Context, Error, Here, Result};

/// What the job was queued with, kept if it may have to be queued again.
pub(crate) const REQUEST: &str = "request.json";

/// The file that has the scheduler's id for an attempt, where that is not the first id.
fn id_file(attempt: u32) -> String {
    format!("{attempt}.id")
}

/// The scheduler's id for the latest successor of the job in `slot`, if it has had any.
pub(crate) fn latest(slot: &Slot) -> Option<String> {
    let id = (1..=slot.attempts()).rev().find_map(|attempt| slot.get(&id_file(attempt)).ok()?)?;
    String::from_utf8(id).ok()
}

/// Queues the attempt after this one, and gives the successor's id if it needed one.
pub(crate) fn requeue(
    batch: &Batch,
    queued: &Slot,
    scheduler: &dyn Scheduler,
) -> Result<Option<String>> {
    let here = Here::current();
    let current = scheduler.current_job(&here).map_or(batch.id.clone(), |job| job.id);
    let request: Request = serde_json::from_slice(&queued.get(REQUEST)?.unwrap_or_default())
        .cannot(|| format!("read {REQUEST} of job {}", batch.id))?;
    let executable = std::env::current_exe().cannot(|| "find the farspan program")?;
    let first = format!("export {FIRST_JOB}={}\n", quote([&batch.id]).display());
    let own = queued.get(SCRIPT)?.unwrap_or_default();
    let again = Submission {
        request: &request,
        script: &job_script(scheduler, &own, &first, &executable, queued)?,
        directory: &batch.slot.directory,
        after_ok: &[],
        after_any: &[],
        array: None,
        requeues: true,
    };
    let next = scheduler.requeue(&here, &current, &again)?;
    if next == current {
        return Ok(None);
    }
    batch.slot.put(&id_file(batch.attempt + 1), next.as_bytes())?;
    scheduler.move_dependents(&here, &current, &next).map_err(|error| {
        Error::failure(format!("jobs that wait for {current} will not wait for {next}: {error}"))
    })?;
    Ok(Some(next))
}
