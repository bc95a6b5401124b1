//! Tells a kill for memory from any other SIGKILL, by the kernel's own count, and notices when the
//! kernel throttles instead of killing.

use std::time::{Duration, Instant};

use farspan_host::{MemoryCgroup, System};
use farspan_plan::Size;
use farspan_plan::budget::Limits;

use crate::protocol::{OutOfMemory, Throttled};

/// A kill that no death has followed by then hit some other process of the cgroup.
const RECENT: Duration = Duration::from_secs(5);

pub struct MemoryWatch {
    cgroup: Option<MemoryCgroup>,
    limit: Size,
    counted: u64,
    /// Kills that no rank has been blamed on, and when the last was noticed.
    unclaimed: u64,
    noticed: Instant,
    /// Checks in a row that have found throttling.
    throttled_checks: u32,
}

impl MemoryWatch {
    pub fn new(limits: &Limits) -> Self {
        let cgroup = System::here().memory_cgroup();
        let mut watch = Self {
            cgroup,
            limit: limits.tightest().0,
            counted: 0,
            unclaimed: 0,
            noticed: Instant::now(),
            throttled_checks: 0,
        };
        watch.sample();
        watch.unclaimed = 0;
        watch
    }

    pub fn sample(&mut self) {
        if self.noticed.elapsed() > RECENT {
            self.unclaimed = 0;
        }
        let kills = self
            .cgroup
            .as_ref()
            .and_then(MemoryCgroup::oom_kills)
            .or_else(|| System::here().oom_kills());
        if let Some(kills) = kills.filter(|&kills| kills > self.counted) {
            self.unclaimed += kills - self.counted;
            (self.counted, self.noticed) = (kills, Instant::now());
        }
    }

    /// Throttling that has lasted since the previous check. Each spell is given once.
    pub fn check_throttling(&mut self) -> Option<Throttled> {
        let found = self.cgroup.as_ref().and_then(MemoryCgroup::throttled);
        self.throttled_checks = found.map_or(0, |_| self.throttled_checks.saturating_add(1));
        found.filter(|_| self.throttled_checks == 2).map(|(used, limit)| Throttled { used, limit })
    }

    /// Accounts for a death by a recent kill for memory, if there was one.
    pub fn claim(&mut self) -> Option<OutOfMemory> {
        self.sample();
        self.unclaimed = self.unclaimed.checked_sub(1)?;
        Some(OutOfMemory {
            limit: self.limit,
            peak: self.cgroup.as_ref().and_then(MemoryCgroup::peak),
        })
    }
}
