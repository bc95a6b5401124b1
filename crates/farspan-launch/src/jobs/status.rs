//! What is known of a job or a step.

use std::time::Duration;

use farspan_plan::{Size, hostlist};
use serde::Serialize;

use crate::record::{StepRecord, Traffic};
use crate::{Cause, Error, Outcome, Placed, StepId};

/// Where a job or a step stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It is waiting for nodes, or for room in its pool.
    Queued,
    /// It is running.
    Running,
    /// It ended with status 0.
    Succeeded,
    /// It ended with another status.
    Failed,
    /// It was stopped by a user or the scheduler.
    Cancelled,
    /// It has no final entry, and nobody who would know has answered.
    Unknown,
}

impl State {
    /// Its name, as JSON and tables give it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Unknown => "unknown",
        }
    }
}

/// All that is known of a job or a step. Times are milliseconds since 1970.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Status {
    /// Its id.
    pub id: String,
    /// Where it stands.
    pub state: State,
    /// Its exit status, once it has ended.
    pub exit_status: Option<u8>,
    /// Why it is waiting, unknown or has failed.
    pub detail: String,
    /// How it ended.
    pub outcome: Option<Outcome>,
    /// Its name.
    pub name: Option<String>,
    /// What it runs.
    pub command: Vec<String>,
    /// When it was asked for.
    pub queued: u64,
    /// When it started.
    pub started: Option<u64>,
    /// When it ended.
    pub ended: Option<u64>,
    /// How many times a batch job has been started again.
    pub restarts: u32,
    /// Its nodes, as a host list.
    pub hosts: String,
    /// For a step, its ranks on each node.
    pub nodes: Vec<Placed>,
    /// For a step that has ended, the most memory that any one of its processes held.
    pub peak_memory: Option<Size>,
    /// For a step of several ranks that has ended, the sum of their peaks on each of `nodes`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub node_peaks: Vec<Size>,
    /// For a step that has ended, who talked to whom, if its ranks counted that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Traffic>,
    /// For a step, the id of the step that started it.
    pub parent: Option<String>,
    /// A job's steps, or an array's elements, if they were asked for.
    pub steps: Vec<Status>,
}

/// What was found out about whether a job is alive.
pub(super) enum Finding {
    Alive(State, String),
    Over(Outcome),
}

impl Status {
    pub(super) fn new(
        id: String,
        name: Option<String>,
        command: Vec<String>,
        queued: u64,
        finding: Finding,
    ) -> Self {
        let (state, detail, outcome) = match finding {
            Finding::Alive(state, detail) => (state, detail, None),
            Finding::Over(outcome) => {
                let state = match (outcome.cause, outcome.status) {
                    (Cause::Cancelled, _) => State::Cancelled,
                    (_, 0) => State::Succeeded,
                    _ => State::Failed,
                };
                (state, outcome.message.clone(), Some(outcome))
            }
        };
        let exit_status = outcome.as_ref().map(|outcome| outcome.status);
        let (started, ended, restarts, hosts, nodes, peak_memory, steps) = Default::default();
        Self {
            id,
            state,
            exit_status,
            detail,
            outcome,
            name,
            command,
            queued,
            started,
            ended,
            restarts,
            hosts,
            nodes,
            peak_memory,
            node_peaks: Vec::new(),
            traffic: None,
            parent: None,
            steps,
        }
    }

    /// How long it ran, or has run so far.
    pub fn elapsed(&self) -> Option<Duration> {
        let until = self.ended.or(self.outcome.is_none().then(crate::record::now))?;
        Some(Duration::from_millis(until.saturating_sub(self.started?)))
    }

    /// Its name, or else its command.
    pub fn title(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.command.join(" "))
    }

    /// A step, given how its job stands.
    pub(super) fn of_step(job: &Status, id: StepId, step: StepRecord) -> Self {
        let finding = match (&step.ended, &job.outcome) {
            (Some((_, outcome)), _) => Finding::Over(outcome.clone()),
            (None, Some(outcome)) => Finding::Over(
                Error::failure(format!("its pool ended first: {}", outcome.message)).into(),
            ),
            (None, None) if job.state == State::Unknown => {
                Finding::Alive(State::Unknown, job.detail.clone())
            }
            (None, None) => Finding::Alive(
                if step.started.is_some() { State::Running } else { State::Queued },
                String::new(),
            ),
        };
        Self {
            started: step.started,
            ended: step.ended.as_ref().map(|(time, _)| *time),
            hosts: hostlist::compress(step.nodes.iter().map(|node| &node.host)),
            peak_memory: step.ended.map(|_| step.peak),
            nodes: step.nodes,
            node_peaks: step.peaks,
            traffic: step.traffic,
            parent: step.parent.map(|parent| format!("{}.{parent}", job.id)),
            ..Self::new(format!("{}.{id}", job.id), step.name, step.command, step.queued, finding)
        }
    }
}
