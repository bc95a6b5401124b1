//! Works out the state of a job or a step. A question that gets no answer means "unknown".

use farspan_plan::hostlist;
use farspan_site::scheduler::{self, JobState};

use super::status::{Finding, State, Status};
use super::{Jobs, Subject, ended_by_scheduler};
use crate::record::{Attempt, Steps};
use crate::{Client, Error, Outcome, Result, successor};

/// How a batch job ended that could not say so itself, kept because the scheduler will forget.
pub(crate) const VERDICT: &str = "verdict.json";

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
