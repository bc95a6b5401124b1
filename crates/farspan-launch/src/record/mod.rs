//! Job records: plain files that one process appends to and any number read, without locks.
//!
//! `docs/records.md` gives the format.

mod lines;
mod output;
mod quick;
mod read;
mod store;
mod traffic;
mod write;

use std::path::PathBuf;
use std::time::SystemTime;

use farspan_plan::Size;
pub use output::OutputReader;
pub(crate) use read::check_format;
pub use read::{Attempt, StepRecord, Steps};
use serde::{Deserialize, Serialize};
pub use store::{Slot, Store};
pub(crate) use traffic::Tally;
pub use traffic::Traffic;
pub(crate) use write::Writer;

use crate::{Outcome, Placed, Purpose, StepId};

/// The version of the format that this release writes.
pub const FORMAT: u32 = 1;

/// One line of a record.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The step that it is about. It comes first, so that a reader can skip lines unparsed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<StepId>,
    /// Milliseconds since 1970.
    pub time: u64,
    /// The length of the attempt's output file at that moment.
    pub log: u64,
    /// What happened.
    #[serde(flatten)]
    pub event: Event,
}

/// Something that happened to a job or a step.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// The coordinator has started.
    Opened(Opening),
    /// The job has a place in the scheduler's queue.
    Requested {
        /// The scheduler's id for it.
        job: String,
    },
    /// Every agent has reported.
    Ready {
        /// The nodes.
        nodes: Vec<NodeRecord>,
    },
    /// A step was accepted.
    Queued {
        /// What it runs.
        command: Vec<String>,
        /// Its name.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        /// The step that started it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        parent: Option<StepId>,
    },
    /// Every rank of a step is running.
    Started {
        /// Where.
        nodes: Vec<Placed>,
    },
    /// A step is over.
    Ended {
        /// How.
        outcome: Outcome,
        /// The most memory that any one of its processes held.
        peak: Size,
        /// For a step of several ranks, the sum of their peaks on each node.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        peaks: Vec<Size>,
        /// Who talked to whom, if the ranks counted that.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        traffic: Option<Traffic>,
        /// Whether only the start of its output was kept.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        truncated: bool,
    },
    /// A node's agent is gone.
    NodeLost {
        /// The node.
        host: String,
        /// What was seen.
        why: String,
    },
    /// The attempt is over.
    Closed {
        /// How.
        outcome: Outcome,
    },
}

/// The first line of a record.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opening {
    /// The version of the format.
    pub format: u32,
    /// The job's id.
    pub id: String,
    /// Whether it is one step or a pool of them.
    pub purpose: Purpose,
    /// Its name.
    pub name: Option<String>,
    /// What it runs.
    pub command: Vec<String>,
    /// The coordinator's host.
    pub host: String,
    /// The coordinator's process id.
    pub pid: u32,
    /// The scheduler.
    pub scheduler: Option<String>,
    /// The scheduler's job that it was started inside.
    pub job: Option<String>,
    /// For a batch job, the file that takes its output.
    pub output: Option<PathBuf>,
}

/// A node of a pool.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRecord {
    /// Its name.
    pub host: String,
    /// The job's CPUs there.
    pub cpus: usize,
    /// The job's GPUs there.
    pub gpus: usize,
    /// The job's memory budget there.
    pub memory: Size,
}

/// Milliseconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}
