//! The operating-system calls of this crate.

use farspan_plan::Size;
use farspan_plan::budget::Limits;
use rustix::process::{Resource, getrlimit};
use rustix::thread::CpuSet;

/// This machine's name.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The bytes that one process can safely use under `ulimit -v` and `ulimit -d`, if either is set.
pub fn process_budget() -> Option<u64> {
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    let physical = Size(limits.into_iter().flatten().min()?);
    Some(Limits { physical, ..Limits::default() }.budget().0)
}

/// The CPUs that this thread may run on.
pub fn affinity() -> Vec<u32> {
    match rustix::thread::sched_getaffinity(None) {
        Ok(mask) => {
            (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).map(|cpu| cpu as u32).collect()
        }
        // The kernel has more CPUs than a mask holds.
        Err(_) => (0..CpuSet::MAX_CPU as u32).collect(),
    }
}
