//! The untyped, unsafe layer beneath the arrays, for binding other languages and models.
//!
//! Memory is a [`Region`], addressed by a member's rank and a byte offset. Collectives are those of
//! [`Team`], whose slice forms take bytes. [`fence`](crate::fence) completes everything.
//!
//! ```
//! use farspan::raw::{self, Atomic, AtomicOp, AtomicType, Commit, Completion, Region};
//! use std::sync::atomic::{AtomicU64, Ordering};
//!
//! let world = raw::init()?;
//! let counter = Region::allocate(&world, 8, Commit::Lazily)?;
//! let add_one = Atomic { kind: AtomicType::U64, op: AtomicOp::Add, operand: 1, comparand: 0 };
//! // SAFETY: the word is inside the region and aligned, and nothing is fetched.
//! unsafe { counter.at(0, 0).atomic(add_one, std::ptr::null_mut(), Completion::Deferred) };
//! if world.rank() == 0 {
//!     // SAFETY: the word is aligned, and only ever accessed atomically.
//!     let arrived = unsafe { AtomicU64::from_ptr(counter.local().cast()) };
//!     raw::wait_until(|| arrived.load(Ordering::Acquire) == world.size() as u64);
//! }
//! raw::finalize()?;
//! # Ok::<(), farspan::Error>(())
//! ```

use std::sync::atomic::{self, Ordering};

pub use farspan_fabric::{Atomic, AtomicOp, AtomicType, Direction};

use crate::engine::Rest;
pub use crate::region::{Commit, Completion, Region, Remote, Shape};
use crate::{Result, Team, job};

/// Starts the runtime and returns the team of all locales. A process can do so once.
pub fn init() -> Result<Team> {
    job::init().map(|()| Team::world())
}

/// Completes what this locale has started, waits for all the others to do so, and stops the runtime.
pub fn finalize() -> Result<()> {
    job::finalize()
}

/// Ends every locale now, with this exit status. No exit handler runs, and nothing is flushed.
pub fn abort(status: i32) -> ! {
    job::abort(status)
}

/// Has messages about the team's next collectives give this name, in place of a line of Rust.
#[inline]
pub fn name_collectives(team: &Team, name: &'static str) {
    team.alias.set(Some(name));
}

/// Makes the puts and atomics that this locale starts next take effect after those that it has started,
/// target by target. It waits only when it has to.
#[inline]
pub fn order() {
    atomic::fence(Ordering::Release);
    let job = job::get();
    if job.provider.is_some() {
        job.engine.lock().order();
    }
}

/// Sends packed operations now, without waiting for them. Otherwise they leave at the next wait, or within
/// a few milliseconds.
#[inline]
pub fn flush() {
    let job = job::get();
    if job.provider.is_some() {
        job.engine.lock().flush();
    }
}

/// Drives communication once, for a caller that polls memory in a loop of its own.
pub fn progress() {
    job::engine().poll_now();
}

/// Drives communication until `ready` returns true. It is for watching this locale's memory: `ready` is
/// called often and under the runtime's lock, so it must be quick and must not communicate.
#[inline]
pub fn wait_until(mut ready: impl FnMut() -> bool) {
    // Within a node there is nothing to drive, and the answer is often a cache miss away.
    if job::get().provider.is_none() && (0..256).any(|_| ready()) {
        return;
    }
    job::engine().wait(Rest::WatchingMemory, |_| ready().then_some(()));
}
