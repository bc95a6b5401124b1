//! Asks the scheduler what a job has, unless a launch in the same job has only just done so.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::Duration;

use farspan_plan::Allocation;
use farspan_site::Scheduler;

use crate::Here;

/// How long an answer is relied on. An administrator may change a running job's limits.
const FRESH: Duration = Duration::from_secs(30);

/// [`Scheduler::refine`], by way of the scheduler's [notebook](Scheduler::notebook) if it has one.
pub(crate) fn refine(
    scheduler: &dyn Scheduler,
    here: &Here,
    state_dir: &Path,
    allocation: &mut Allocation,
) {
    let shared = state_dir.join("allocations").join(farspan_host::hostname());
    let Some(path) = scheduler.notebook(here, &shared) else {
        return scheduler.refine(here, allocation);
    };
    if let Some(refined) = recall(&path, allocation) {
        return *allocation = refined;
    }
    let stated = allocation.clone();
    scheduler.refine(here, allocation);
    if *allocation != stated {
        // A note that is lost, or read while half written, only costs a query.
        let note = serde_json::to_vec(&(stated, &allocation)).unwrap_or_default();
        let make = |directory| DirBuilder::new().recursive(true).mode(0o700).create(directory);
        let _ = path.parent().map_or(Ok(()), make).and_then(|()| std::fs::write(&path, note));
    }
}

fn recall(path: &Path, stated: &Allocation) -> Option<Allocation> {
    let age = path.metadata().ok()?.modified().ok()?.elapsed().ok().filter(|&age| age < FRESH)?;
    let (then, refined): (Allocation, Allocation) =
        serde_json::from_slice(&std::fs::read(path).ok()?).ok()?;
    let time_left = refined.time_left.map(|left| left.saturating_sub(age));
    (then == *stated).then_some(Allocation { time_left, ..refined })
}
