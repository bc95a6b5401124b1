//! What the engine tells its caller.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use farspan_launch::Outcome;

use super::state::State;
use crate::files::LOG;
use crate::task::{Kind, Task};

const TAIL_LINES: usize = 12;
const TAIL_BYTES: u64 = 4096;

/// How a service, a step or a member ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// It succeeded or, being a service, ran until it was no longer needed.
    Succeeded,
    /// An earlier run finished it.
    Skipped,
    /// It failed, or a service that it needs did.
    Failed,
    /// It was stopped, or never started.
    Cancelled,
}

impl Standing {
    /// Its word.
    pub fn name(self) -> &'static str {
        match self {
            Self::Succeeded => "succeeded",
            Self::Skipped => "skipped",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

/// A service, a step or a member that has ended.
#[derive(Debug, Clone)]
pub struct Report {
    /// Its task.
    pub task: Arc<Task>,
    /// Its number in that.
    pub member: usize,
    /// How it ended.
    pub standing: Standing,
    /// Its exit status and, for a failure, the explanation with the end of its log.
    pub outcome: Arc<Outcome>,
    /// How many times it was started.
    pub attempts: u32,
    /// How long its last attempt ran.
    pub elapsed: Duration,
    flow_directory: Arc<Path>,
}

impl Report {
    /// Its name.
    pub fn name(&self) -> String {
        self.task.member_name(self.member)
    }

    /// Its directory.
    pub fn directory(&self) -> PathBuf {
        self.flow_directory.join(self.name())
    }

    /// The output of the rank that failed, or else of the first.
    pub fn log(&self) -> PathBuf {
        self.directory().join(log_name(&self.task, self.outcome.rank.unwrap_or(0)))
    }
}

/// The path of a rank's output within the directory of its service, step or member.
pub(super) fn log_name(task: &Task, rank: impl std::fmt::Display) -> String {
    match task.kind {
        Kind::Service => format!("{rank}/{LOG}"),
        _ if task.shape.ranks == Some(1) => LOG.into(),
        _ => format!("output.{rank}.log"),
    }
}

/// A rank of a service.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shard {
    /// Its node.
    pub host: String,
    /// Where other nodes reach that.
    pub address: String,
    /// Its process id there.
    pub pid: u32,
    /// Its ports, in the order of their names.
    pub ports: Vec<u16>,
}

impl Shard {
    /// `ADDRESS:PORT` for the port with this number.
    pub fn endpoint(&self, port: usize) -> String {
        match self.address.contains(':') {
            true => format!("[{}]:{}", self.address, self.ports[port]),
            false => format!("{}:{}", self.address, self.ports[port]),
        }
    }
}

/// How many of a task's members stand each way.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tally {
    /// All of them.
    pub members: usize,
    /// Those that are running.
    pub running: usize,
    /// Those that succeeded.
    pub succeeded: usize,
    /// Those that an earlier run finished.
    pub skipped: usize,
    /// Those that failed.
    pub failed: usize,
    /// Those that were stopped or never started.
    pub cancelled: usize,
    /// From the first start to the latest end.
    pub elapsed: Duration,
}

impl Tally {
    /// How many have ended.
    pub fn ended(&self) -> usize {
        self.succeeded + self.skipped + self.failed + self.cancelled
    }
}

/// Something that has happened.
#[derive(Debug, Clone)]
pub enum Event {
    /// Something that a person should be told.
    Remark(String),
    /// The first rank of this task has started.
    Started(Arc<Task>),
    /// A service is ready.
    Ready(Arc<Task>, Vec<Shard>),
    /// An attempt has failed, and another will follow.
    Retrying(Report),
    /// Something that had started has ended.
    Ended(Report),
}

impl State {
    pub(super) fn report(&self, task: usize, member: usize) -> Report {
        let unit = &self.tasks[task].units[member];
        let (standing, outcome) = unit.result.clone().expect("it has ended");
        self.report_as(task, member, standing, outcome)
    }

    pub(super) fn report_as(
        &self,
        task: usize,
        member: usize,
        standing: Standing,
        outcome: Arc<Outcome>,
    ) -> Report {
        let unit = &self.tasks[task].units[member];
        Report {
            task: Arc::clone(&self.flow.tasks[task]),
            member,
            standing,
            outcome,
            attempts: unit.attempts,
            elapsed: unit.elapsed,
            flow_directory: self.flow.directory.as_path().into(),
        }
    }

    /// The last lines of a log, to follow an explanation; nothing if it is empty.
    pub(super) fn tail(&self, log: &Path) -> String {
        let mut bytes = Vec::new();
        let _ = File::open(log).and_then(|mut file| {
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
            file.take(TAIL_BYTES).read_to_end(&mut bytes)
        });
        let mut text = String::from_utf8_lossy_owned(bytes);
        if let Some(directory) = &self.directory {
            text = text.replace(&directory.secret, "{secret}");
        }
        let lines: Vec<&str> = text.trim_end().lines().collect();
        let quote = |line: &&str| format!("\n  | {}", line.replace(char::is_control, " "));
        let quoted: String =
            lines[lines.len().saturating_sub(TAIL_LINES)..].iter().map(quote).collect();
        if quoted.is_empty() { quoted } else { format!("\n  {} ends:{quoted}", log.display()) }
    }
}
