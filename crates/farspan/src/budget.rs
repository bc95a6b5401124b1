//! Keeping this locale's arrays within the memory that it can safely use, so that asking for too much is
//! an error value and not a kill.

use std::sync::{Mutex, OnceLock, PoisonError};

use crate::{job, os};

/// Allocations below this are not worth reading `/proc` for.
const SMALL: u64 = 1 << 20;

/// The bytes reserved in shared and in private memory.
static RESERVED: Mutex<[u64; 2]> = Mutex::new([0; 2]);

/// The bytes that this locale can safely use: `FARSPAN_MEMORY`, which `farspan run` sets, or else an equal
/// share of the same budget, worked out from cgroups and Slurm's variables. Locales that map each other's
/// arrays also divide what `ulimit -v` allows one process.
///
/// ```
/// farspan::run(|| Ok(assert!(farspan::memory_limit() > 0)))?;
/// # Ok::<(), farspan::Error>(())
/// ```
pub fn memory_limit() -> u64 {
    static LIMIT: OnceLock<u64> = OnceLock::new();
    let job = job::get();
    *LIMIT.get_or_init(|| {
        let on_this_host =
            job.members.iter().filter(|member| member.host == job.members[job.here].host).count();
        let share = || farspan_host::memory_budget() / on_this_host as u64;
        let mapped = (0..job.members.len()).filter(|&other| job.shares_memory_with(other)).count();
        let mappable = farspan_host::process_budget().unwrap_or(u64::MAX) / mapped as u64;
        job.settings.memory.unwrap_or_else(share).min(mappable)
    })
}

/// A claim on the budget, given up on drop.
pub(crate) struct Reservation {
    bytes: u64,
    private: bool,
}

impl Reservation {
    /// Fails with the bytes that are free. What the program holds on its own heap counts too.
    pub fn new(bytes: u64, private: bool) -> Result<Reservation, u64> {
        let mut reserved = RESERVED.lock().unwrap_or_else(PoisonError::into_inner);
        // Private arrays are part of what is resident, once they have been touched.
        let resident = || if bytes < SMALL { 0 } else { os::private_resident_bytes() };
        let available = || memory_limit().saturating_sub(reserved[0] + reserved[1].max(resident()));
        if bytes > available() {
            os::release_freed_buffers();
            let available = available();
            if bytes > available {
                return Err(available);
            }
        }
        reserved[usize::from(private)] += bytes;
        Ok(Reservation { bytes, private })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.lock().unwrap_or_else(PoisonError::into_inner)[usize::from(self.private)] -=
            self.bytes;
    }
}
