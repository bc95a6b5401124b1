//! Works out the state of a job or a step. A question that gets no answer means "unknown".

use std::time::Duration;

use farspan_plan::{Size, hostlist};
use farspan_site::scheduler::{self, JobState};
use serde::Serialize;

use super::{Jobs, Subject, ended_by_scheduler};
use crate::record::{Attempt, StepRecord, Steps, Traffic};
use crate::{Cause, Client, Error, Outcome, Placed, Result, StepId, successor};

/// How a batch job ended that could not say so itself, kept because the scheduler will forget.
pub(crate) const VERDICT: &str = "verdict.json";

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
enum Finding {
    Alive(State, String),
    Over(Outcome),
}

impl Status {
    fn new(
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
    fn of_step(job: &Status, id: StepId, step: StepRecord) -> Self {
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

impl Jobs {
    /// The status of a job or a step; with `steps`, a job's includes those of its steps or elements.
    pub fn status(&self, subject: &Subject, steps: bool) -> Result<Status> {
        let elements = self.elements(subject);
        if !elements.is_empty() {
            return self.array_status(subject, &elements, steps);
        }
        let wanted = subject.step.map_or(if steps { Steps::All } else { Steps::None }, Steps::One);
        let mut job =
            self.job_status(subject, wanted, &mut |scheduler, id| self.ask(scheduler, id))?;
        let Some(step) = subject.step else { return Ok(job) };
        job.steps.pop().ok_or(Error::usage(format!("job {} has no step {step}", job.id)))
    }

    pub(super) fn ask(&self, scheduler: &str, id: &str) -> Result<JobState> {
        let scheduler = scheduler::named(scheduler).ok_or(Error::failure(format!(
            "{scheduler} is not a scheduler that this Farspan knows"
        )))?;
        Ok(scheduler.state(&self.here, id)?)
    }

    fn job_status(
        &self,
        subject: &Subject,
        wanted: Steps,
        ask: &mut dyn FnMut(&str, &str) -> Result<JobState>,
    ) -> Result<Status> {
        let mut attempt = Attempt::latest(&subject.slot, wanted)?;
        let step_over = |attempt: &Attempt| {
            matches!(wanted, Steps::One(_))
                && attempt.steps.values().any(|step| step.ended.is_some())
        };
        let mut finding = match &attempt {
            Some(attempt) if step_over(attempt) => Finding::Alive(State::Running, String::new()),
            attempt => self.investigate(subject, attempt.as_ref(), ask)?,
        };
        // The job may have written its last entries while it was being asked after.
        if let Finding::Over(found) = &finding
            && attempt
                .as_ref()
                .is_none_or(|attempt| attempt.closed.is_none() || subject.submitted.is_some())
        {
            attempt = Attempt::latest(&subject.slot, wanted)?;
            if let Some((_, outcome)) = attempt.as_ref().and_then(|attempt| attempt.closed.clone())
            {
                finding = Finding::Over(outcome.or_limit(found.clone()));
            }
        }
        let mut status = match (subject.submitted.clone(), &attempt) {
            (Some(job), _) => Status::new(job.id, job.name, job.command, job.time, finding),
            (None, Some(Attempt { opening, opened, .. })) => Status::new(
                opening.id.clone(),
                opening.name.clone(),
                opening.command.clone(),
                *opened,
                finding,
            ),
            (None, None) => Status::new(subject.slot.name.clone(), None, Vec::new(), 0, finding),
        };
        let Some(attempt) = attempt else { return Ok(status) };
        status.started = attempt.ready;
        status.ended = attempt.closed.map(|(time, _)| time).filter(|_| status.outcome.is_some());
        status.restarts = attempt.number;
        status.hosts = hostlist::compress(attempt.nodes.iter().map(|node| &node.host));
        status.steps = attempt
            .steps
            .into_iter()
            .map(|(id, step)| Status::of_step(&status, id, step))
            .collect();
        Ok(status)
    }

    fn investigate(
        &self,
        subject: &Subject,
        attempt: Option<&Attempt>,
        ask: &mut dyn FnMut(&str, &str) -> Result<JobState>,
    ) -> Result<Finding> {
        let closed = attempt.and_then(|attempt| attempt.closed.clone()).map(|(_, outcome)| outcome);
        // A batch job that has failed may be on its way back to the queue.
        if let Some(outcome) =
            closed.clone().filter(|outcome| outcome.status == 0 || subject.submitted.is_none())
        {
            return Ok(Finding::Over(outcome));
        }
        let Some(job) = &subject.submitted else {
            return Ok(self.investigate_unqueued(subject, attempt, ask));
        };
        if let Some(outcome) =
            subject.slot.get(VERDICT)?.and_then(|json| serde_json::from_slice(&json).ok())
        {
            return Ok(Finding::Over(outcome));
        }
        let before = successor::latest(&subject.slot);
        let state = match &before {
            Some(id) => self.ask(&job.scheduler, id),
            None => ask(&job.scheduler, &job.id),
        };
        // The job may have queued a successor and ended while it was being asked after.
        if successor::latest(&subject.slot) != before {
            return self.investigate(subject, attempt, ask);
        }
        let outcome = match state {
            Ok(JobState::Running) => return Ok(Finding::Alive(State::Running, String::new())),
            Ok(JobState::Queued { reason, start, .. }) => {
                return Ok(Finding::Alive(
                    State::Queued,
                    start.map_or(reason.clone(), |start| {
                        format!("{reason}; estimated start {start}")
                    }),
                ));
            }
            Err(error) => {
                return Ok(
                    closed.map_or(Finding::Alive(State::Unknown, error.message), Finding::Over)
                );
            }
            Ok(JobState::Ended { ending, words }) => {
                let verdict = ended_by_scheduler(&job.id, ending, &words);
                closed.map_or(verdict.clone(), |closed| closed.or_limit(verdict))
            }
            Ok(JobState::Forgotten) => closed.unwrap_or_else(|| {
                let what = if attempt.is_some() {
                    "it did not record how it ended"
                } else {
                    "it never started"
                };
                Error::failure(format!("the scheduler has forgotten job {}, and {what}", job.id))
                    .into()
            }),
        };
        self.keep_verdict(subject, &outcome);
        Ok(Finding::Over(outcome))
    }

    pub(super) fn keep_verdict(&self, subject: &Subject, outcome: &Outcome) {
        // Without it the scheduler is only asked again.

        let _ = subject.slot.put(VERDICT, &serde_json::to_vec(outcome).unwrap_or_default());
    }

    /// For a `run` or a `pool` that has no final entry.
    fn investigate_unqueued(
        &self,
        subject: &Subject,
        attempt: Option<&Attempt>,
        ask: &mut dyn FnMut(&str, &str) -> Result<JobState>,
    ) -> Finding {
        if Client::reach(&subject.slot).is_some() {
            let ready = attempt.is_some_and(|attempt| attempt.ready.is_some());
            return Finding::Alive(
                if ready { State::Running } else { State::Queued },
                String::new(),
            );
        }
        let Some(Attempt { opening, requested, .. }) = attempt else {
            return Finding::Alive(State::Unknown, "its record is empty".into());
        };
        let coordinator = format!("its coordinator, process {} on {},", opening.pid, opening.host);
        let job = opening.scheduler.as_ref().zip(opening.job.as_ref().or(requested.as_ref()));
        let over = |(scheduler, job): (&String, &String)| {
            matches!(ask(scheduler, job), Ok(JobState::Ended { .. } | JobState::Forgotten))
        };
        if opening.host == farspan_host::hostname() || job.is_some_and(over) {
            return Finding::Over(
                Error::failure(format!("{coordinator} was killed before it recorded an end"))
                    .into(),
            );
        }
        Finding::Alive(
            State::Unknown,
            format!("{coordinator} cannot be reached from here; ask on that host"),
        )
    }

    /// Asks about the array once, not about each element.
    fn array_status(&self, array: &Subject, elements: &[Subject], keep: bool) -> Result<Status> {
        let job = array.submitted.clone().expect("an array was submitted");
        let mut whole = None;
        let mut statuses = Vec::new();
        for element in elements {
            let mut ask = |_: &str, id: &str| match whole
                .get_or_insert_with(|| self.ask(&job.scheduler, &job.id))
                .clone()?
            {
                JobState::Running if element.slot.attempts() == 0 => Ok(JobState::Queued {
                    reason: "its turn has not come".into(),
                    start: None,
                    hopeless: false,
                }),
                JobState::Running | JobState::Ended { .. } => self.ask(&job.scheduler, id),
                state => Ok(state),
            };
            statuses.push(self.job_status(element, Steps::None, &mut ask)?);
        }
        let count = |state| statuses.iter().filter(|status| status.state == state).count();
        let alive = [State::Running, State::Queued, State::Unknown]
            .into_iter()
            .find(|&state| count(state) > 0);
        let failure = statuses.iter().find_map(|status| {
            Some((status, status.outcome.clone().filter(|outcome| outcome.status != 0)?))
        });
        let tally = format!("{} of {} succeeded", count(State::Succeeded), statuses.len());
        let finding = match (alive, failure) {
            (Some(state), _) => Finding::Alive(state, tally),
            (None, Some((first, outcome))) => Finding::Over(Outcome {
                message: format!("{tally}; {}: {}", first.id, outcome.message),
                ..outcome
            }),
            (None, None) => Finding::Over(Outcome::success()),
        };
        Ok(Status {
            started: statuses.iter().filter_map(|status| status.started).min(),
            ended: statuses
                .iter()
                .filter_map(|status| status.ended)
                .max()
                .filter(|_| alive.is_none()),
            steps: if keep { statuses } else { Vec::new() },
            ..Status::new(job.id, job.name, job.command, job.time, finding)
        })
    }
}
