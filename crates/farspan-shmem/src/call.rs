//! The routine that the program called: its way to this PE's state, and to ending the job.

use std::fmt::Display;
use std::io::Write;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::heap::Heap;
use crate::memory::Memory;
use crate::teams::{Group, Teams};
use crate::{environment, os};

/// What `shmem_init` sets up.
pub struct Pe {
    pub me: usize,
    pub count: usize,
    pub memory: Memory,
    pub heap: Mutex<Heap>,
    pub world: Group,
    pub teams: Teams,
    /// The process that is the PE. A child that it forks is not.
    pub process: u32,
}

static STARTED: OnceLock<Pe> = OnceLock::new();
/// Points to the same, from `shmem_init` until `shmem_finalize`.
static RUNNING: AtomicPtr<Pe> = AtomicPtr::new(null_mut());

impl Pe {
    pub fn start(self) {
        let started = STARTED.get_or_init(|| self);
        RUNNING.store(std::ptr::from_ref(started).cast_mut(), Ordering::Release);
    }

    pub fn stop(&self) {
        RUNNING.store(null_mut(), Ordering::Release);
    }

    pub fn has_started() -> bool {
        STARTED.get().is_some()
    }

    #[inline(always)]
    pub fn running() -> Option<&'static Pe> {
        // SAFETY: it is null, or points into a static that never changes.
        unsafe { RUNNING.load(Ordering::Acquire).as_ref() }
    }
}

/// A panic ends the job, so nothing is left to see a poisoned lock.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Writes a line to standard error, whole, with this PE's number.
pub fn say(message: impl Display) {
    let me = STARTED.get().map_or_else(environment::rank_from_starter, |pe| pe.me);
    // With no standard error there is nobody to tell.
    let _ = std::io::stderr().write_all(format!("farspan: PE {me}: {message}\n").as_bytes());
}

/// A routine's name, in one register.
#[derive(Clone, Copy)]
pub struct Call(pub &'static &'static str);

impl Call {
    #[inline(always)]
    pub fn pe(self) -> &'static Pe {
        Pe::running().unwrap_or_else(|| self.fail_outside_job())
    }

    #[cold]
    pub fn fail_outside_job(self) -> ! {
        self.fail(if Pe::has_started() {
            "called after shmem_finalize"
        } else {
            "called before shmem_init"
        })
    }

    pub fn say(self, message: impl Display) {
        say(format_args!("{}: {message}", self.0));
    }

    /// Ends the job, keeping what this PE has printed.
    #[cold]
    #[inline(never)]
    pub fn fail(self, why: impl Display) -> ! {
        os::flush_streams();
        self.say(why);
        farspan::raw::abort(1)
    }

    /// The value, unless the runtime failed.
    #[inline]
    pub fn check<T>(self, outcome: farspan::Result<T>) -> T {
        outcome.unwrap_or_else(|error| self.fail(error))
    }

    /// Ends the job if a pointer to private memory is null.
    #[inline(always)]
    pub fn require<T>(self, argument: &'static str, pointer: *const T) {
        if pointer.is_null() {
            self.fail_on_null(argument);
        }
    }

    #[cold]
    fn fail_on_null(self, argument: &str) -> ! {
        self.fail(format_args!("{argument} is a null pointer"))
    }

    /// Gives the program a result through its pointer.
    pub unsafe fn give<T>(self, argument: &'static str, to: *mut T, value: T) {
        self.require(argument, to);
        // SAFETY: the program vouches for its pointer.
        unsafe { to.write(value) }
    }
}
