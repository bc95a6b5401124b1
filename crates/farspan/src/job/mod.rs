//! The job as this locale sees it: who is in it, and how it starts and ends.

mod bootstrap;
mod fabric;
mod lifecycle;
mod lifeline;
mod settings;
mod stats;

use std::fmt::Display;
use std::io::Write;
use std::sync::{Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use farspan_pmi::client::Client;

pub use fabric::describe_fabric;
pub(crate) use lifecycle::{Doom, finalize, init};
pub use lifecycle::{run, run_spmd};
pub(crate) use settings::Settings;
pub(crate) use stats::Counters;
pub use stats::{Activity, Count, stats};

use crate::engine::{Guard, Shared};
use crate::os;

/// What every locale knows of every other.
pub(crate) struct Member {
    pub host: String,
    pub process: u32,
    /// Equal for locales that share memory.
    pub node: usize,
    /// The first locale on its host, if it takes turns with others on its CPUs.
    pub crowded_host: Option<usize>,
    /// Equal for locales that run the same binary.
    pub build: u64,
}

pub(crate) struct Job {
    pub here: usize,
    pub members: Vec<Member>,
    pub settings: Settings,
    /// The provider that joins the nodes, if there is more than one.
    pub provider: Option<String>,
    /// The atomic types that the network handles, one bit each.
    pub network_atomics: u8,
    pub counters: Option<Counters>,
    /// On the heap, because `Region::expose` may copy this crate's statics while a thread contends for it.
    pub engine: Box<Shared>,
    starter: Mutex<Client>,
    progress_thread: Mutex<Option<JoinHandle<()>>>,
}

static JOB: OnceLock<Job> = OnceLock::new();

#[inline]
#[track_caller]
pub(crate) fn get() -> &'static Job {
    JOB.get().expect("Farspan is not running: call this inside farspan::run or farspan::run_spmd")
}

/// This locale's engine.
#[inline]
#[track_caller]
pub(crate) fn engine() -> Guard<'static> {
    get().engine.lock()
}

impl Job {
    pub fn shares_memory_with(&self, locale: usize) -> bool {
        self.members[locale].node == self.members[self.here].node
    }

    /// A locale, for people.
    pub fn name(&self, locale: usize) -> String {
        format!("locale {locale} on {}", self.members[locale].host)
    }

    #[inline(always)]
    pub fn count(&self, activity: Activity, peer: usize, bytes: usize) {
        if let Some(counters) = &self.counters {
            counters.add(activity, peer, bytes);
        }
    }
}

/// Writes a line to standard error, whole, and past a test harness's capture.
pub(crate) fn say(message: impl Display) {
    let who = JOB.get().map(|job| format!("{}: ", job.name(job.here))).unwrap_or_default();
    // With no standard error there is nobody to tell.
    let _ = std::io::stderr().write_all(format!("farspan: {who}{message}\n").as_bytes());
}

/// Ends every locale of the job with `status`.
pub(crate) fn abort(status: i32) -> ! {
    if let Some(Ok(mut starter)) = JOB.get().map(|job| job.starter.try_lock()) {
        starter.abort(status, "a locale ended the job");
    }
    os::exit_now(status)
}

/// Ends the job for a reason that no caller could handle.
#[cold]
pub(crate) fn fatal(message: impl Display) -> ! {
    say(message);
    abort(1)
}

/// Ends the job because `peer` cannot be reached.
#[cold]
pub(crate) fn lost(peer: usize, cause: &dyn Display) -> ! {
    // A launcher that saw the peer die knows why, and should be the first to speak.
    std::thread::sleep(Duration::from_secs(2));
    fatal(format_args!("lost {}: {cause}", get().name(peer)))
}
