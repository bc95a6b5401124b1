//! How a step or a job ended, and the words that explain it.

use std::time::Duration;

use farspan_plan::{Size, time};
use serde::{Deserialize, Serialize};

use crate::protocol::{Exit, OutOfMemory};
use crate::{Error, signal};

/// How a step or a job ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// The exit status.
    pub status: u8,
    /// The kind of ending.
    pub cause: Cause,
    /// The explanation; empty for success.
    pub message: String,
    /// The rank that failed first.
    pub rank: Option<u32>,
    /// The host where it went wrong.
    pub host: Option<String>,
}

/// The kinds of ending.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Every rank exited with status 0.
    Succeeded,
    /// A rank, or a pool's command, exited with another status or aborted.
    Exited,
    /// A rank was killed by a signal.
    Signalled,
    /// The kernel killed a rank for memory.
    OutOfMemory,
    /// The time limit was reached.
    TimeLimit,
    /// A rank's program could not be started.
    NotStarted,
    /// A node or its agent was lost.
    NodeLost,
    /// A user or the scheduler stopped it.
    Cancelled,
    /// Farspan or the scheduler failed.
    Failed,
}

impl Outcome {
    /// An ending that no one rank or host is to blame for.
    pub fn new(cause: Cause, status: u8, message: impl Into<String>) -> Self {
        Self { status, cause, message: message.into(), rank: None, host: None }
    }

    /// Success.
    pub fn success() -> Self {
        Self::new(Cause::Succeeded, 0, "")
    }

    /// Stopped on purpose, with `signal`.
    pub fn cancelled(signal: i32, message: impl Into<String>) -> Self {
        Self::new(Cause::Cancelled, 128 + signal as u8, message)
    }

    pub(crate) fn abandoned() -> Self {
        Self::cancelled(signal::SIGTERM, "stopped because the command that owned it has gone")
    }

    pub(crate) fn stopped_from_outside(signal: i32) -> Self {
        let name = signal::name(signal);
        Self::cancelled(
            signal,
            format!(
                "stopped by a {name} from outside Farspan, such as a cancellation or a shutdown"
            ),
        )
    }

    /// Whether all that is known is that one of `signals` came from elsewhere.
    pub(crate) fn is_only(&self, signals: [i32; 3]) -> bool {
        let signal = i32::from(self.status) - 128;
        signals.contains(&signal)
            && (self.cause == Cause::Signalled || *self == Self::stopped_from_outside(signal))
    }

    /// Whether this is only a signal such as a scheduler sends when a job passes a limit.
    pub(crate) fn is_unexplained(&self) -> bool {
        self.is_only([signal::SIGINT, signal::SIGTERM, signal::SIGKILL])
    }

    /// PBS and LSF name the limit that a job passed only once it has ended.
    pub(crate) fn or_limit(self, verdict: Self) -> Self {
        let limit = matches!(verdict.cause, Cause::OutOfMemory | Cause::TimeLimit);
        if limit && self.is_unexplained() { verdict } else { self }
    }

    pub(crate) fn time_limit(limit: Option<Duration>) -> Self {
        let limit = limit.map_or("the job's time limit".into(), |limit| {
            format!("the time limit of {}", time::show(limit))
        });
        let message = format!(
            "{limit} was reached; ask for more with --time, or for a warning with --signal USR1@5m"
        );
        Self::new(Cause::TimeLimit, 128 + signal::SIGTERM as u8, message)
    }

    pub(crate) fn node_lost(host: &str, why: &str) -> Self {
        Self {
            host: Some(host.into()),
            ..Self::new(Cause::NodeLost, Error::FAILURE, format!("lost {host}: {why}"))
        }
    }
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self::new(
            if error.status > 128 { Cause::Cancelled } else { Cause::Failed },
            error.status,
            error.message,
        )
    }
}

/// A rank that is to blame.
pub(crate) struct Culprit<'a> {
    pub rank: u32,
    pub host: &'a str,
    pub program: String,
}

impl Culprit<'_> {
    /// "rank 3 on node2 (./sim) PREDICATE".
    pub fn did(&self, cause: Cause, status: u8, predicate: &str) -> Outcome {
        let Self { rank, host, program } = self;
        let message = format!("rank {rank} on {host} ({program}) {predicate}");
        Outcome { status, cause, message, rank: Some(*rank), host: Some(host.to_string()) }
    }

    /// The failure that `exit` is, if it is one.
    pub fn ended(&self, exit: &Exit) -> Option<Outcome> {
        Some(match *exit {
            Exit::Code(0) => return None,
            Exit::Code(code) => {
                self.did(Cause::Exited, code, &format!("exited with status {code}"))
            }
            Exit::Signal(number) => {
                let gloss = match number {
                    libc::SIGKILL => {
                        ", sent by another process; the kernel counted no kill for memory"
                    }
                    libc::SIGSEGV => " (segmentation fault)",
                    libc::SIGBUS => {
                        " (bus error: a mapped file was cut short, or /dev/shm is full)"
                    }
                    libc::SIGILL => " (illegal instruction: was it built for another kind of CPU?)",
                    libc::SIGXFSZ => " (a file passed `ulimit -f`)",
                    libc::SIGXCPU => " (it passed `ulimit -t`)",
                    _ => "",
                };
                self.did(
                    Cause::Signalled,
                    128 + number as u8,
                    &format!("was killed by {}{gloss}", signal::name(number)),
                )
            }
            Exit::CpuLimit(seconds) => {
                let predicate = format!(
                    "was killed at its limit of {seconds} s of CPU time (`ulimit -t`); raise that, or \
                     run it in a job that has more"
                );
                self.did(Cause::Signalled, 128 + libc::SIGKILL as u8, &predicate)
            }
            Exit::NotStarted(ref error) => {
                self.did(Cause::NotStarted, error.status, &format!("did not start: {error}"))
            }
        })
    }

    /// `offered` is the rank's `FARSPAN_MEMORY`, and `peak` the most that it held.
    pub fn out_of_memory(
        &self,
        status: u8,
        kill: &OutOfMemory,
        offered: Size,
        peak: Size,
        scheduled: bool,
    ) -> Outcome {
        let OutOfMemory { limit, peak: all } = kill;
        let all = all.map(|all| format!(", all processes there at {all}")).unwrap_or_default();
        let more = more_memory(*limit, scheduled);
        let predicate = format!(
            "ran out of memory and was killed. The limit on {} is {limit}; the rank peaked at {peak}{all}. \
             {more}, or keep the rank within its FARSPAN_MEMORY of {offered}",
            self.host
        );
        self.did(Cause::OutOfMemory, status, &predicate)
    }
}

/// Advice for a job that has reached `limit`.
pub(crate) fn more_memory(limit: Size, scheduled: bool) -> String {
    match scheduled {
        true => format!("Ask for more, such as --mem={}M on the job", limit.ceil_mib() * 2),
        false => "Use more nodes or larger ones".into(),
    }
}
