//! Waits for, signals and stops jobs and steps.

use std::time::{Duration, Instant};

use farspan_site::Scheduler;
use farspan_site::scheduler::{self, JobState};

use super::{Jobs, State, Status, Subject};
use crate::signal::{self, SIGKILL, SIGTERM};
use crate::{Client, Error, Notice, Order, Outcome, Result, StepId, Target, successor};

/// How long to sleep before looking again at something that has been waited for since `since`.
pub(super) fn pause(since: Instant) -> Duration {
    (since.elapsed() / 8).clamp(Duration::from_millis(20), Duration::from_secs(15))
}

/// Waits until a step has ended or, without one, until the pool has. Gives up after `timeout`.
fn await_end(client: &Client, step: Option<StepId>, timeout: Option<Duration>) -> Option<Outcome> {
    client.send(step.map_or(Order::Identify, Order::Watch));
    loop {
        match client.receive(timeout).ok()?? {
            Notice::Ended(_, outcome) => return Some(outcome),
            Notice::Unknown(_) => return None,
            _ => {}
        }
    }
}

impl Jobs {
    /// The status once there is an outcome, or `None` if `timeout` passes first. `say` is told
    /// whenever the state cannot be found out, which is waited through.
    pub fn wait(
        &self,
        subject: &Subject,
        timeout: Option<Duration>,
        say: &mut dyn FnMut(&str),
    ) -> Result<Option<Status>> {
        let (began, mut said) = (Instant::now(), String::new());
        let mut since = began;
        loop {
            let status = self.status(subject, false)?;
            let left = timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
            if status.outcome.is_some() || left.is_some_and(|left| left.is_zero()) {
                return Ok(Some(status).filter(|status| status.outcome.is_some()));
            }
            if status.state == State::Unknown && said != status.detail {
                say(&format!("the state of {} is unknown: {}", status.id, status.detail));
                said = status.detail;
            }
            let nap = left.map_or(pause(since), |left| left.min(pause(since)));
            match Client::reach(&subject.slot) {
                Some(client) => {
                    // The limit is for a node that goes down without closing the connection.
                    let ended = await_end(
                        &client,
                        subject.step,
                        Some(left.unwrap_or(Duration::MAX).min(Duration::from_secs(30))),
                    );
                    since = Instant::now();
                    std::thread::sleep(Duration::from_millis(if ended.is_some() { 0 } else { 5 }));
                }
                None => std::thread::sleep(nap),
            }
        }
    }

    /// Waits for the steps that `pool` has now, and gives their statuses as they are at the end or
    /// after `timeout`. A step waits for those that it started, and anything else for the rest.
    pub fn wait_for_steps(
        &self,
        pool: &Subject,
        timeout: Option<Duration>,
        say: &mut dyn FnMut(&str),
    ) -> Result<Vec<Status>> {
        let (own, began, mut count) =
            (std::env::var("FARSPAN_STEP").ok(), Instant::now(), usize::MAX);
        loop {
            let all = self.status(pool, true)?.steps.into_iter();
            let steps: Vec<Status> = all.filter(|step| step.parent == own).take(count).collect();
            count = steps.len();
            // Steps start in order, so when the newest has ended few others are left.
            let Some(newest) = steps.iter().rfind(|step| step.outcome.is_none()) else {
                return Ok(steps);
            };
            let step = newest.id.rsplit_once('.').and_then(|(_, step)| step.parse().ok());
            let left = timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
            if self.wait(&Subject { step, ..pool.clone() }, left, say)?.is_none() {
                return Ok(steps);
            }
        }
    }

    /// Asks a pool why one of its steps has not started.
    pub fn why_waiting(&self, subject: &Subject) -> Option<String> {
        let (client, step) = (Client::reach(&subject.slot)?, subject.step?);
        client.send(Order::Why(step));
        let answer = |notice| match notice {
            Notice::Waiting(_, why) => Some(Some(why)),
            Notice::Identified(_) => Some(None),
            _ => None,
        };
        client.ask(Order::Identify, &mut |_| {}, answer).ok()?
    }

    /// Sends a signal to each rank of a job or a step that is running.
    pub fn signal(&self, subject: &Subject, signal: i32) -> Result<()> {
        let elements = self.elements(subject);
        if !elements.is_empty() {
            let running = elements.iter().filter(|element| element.slot.attempts() > 0);
            let reached = running.filter(|element| self.signal(element, signal).is_ok()).count();
            return if reached > 0 {
                Ok(())
            } else {
                Err(Error::failure("no element of the array is running"))
            };
        }
        let status = self.status(subject, false)?;
        if status.state != State::Running {
            return Err(Error::failure(format!(
                "{} is not running, so it cannot be signalled",
                status.id
            )));
        }
        match (Client::reach(&subject.slot), &subject.submitted, subject.step) {
            (Some(client), ..) => {
                client.send(Order::Signal(subject.step.map_or(Target::All, Target::Step), signal));
                client.identify().map(drop).map_err(|outcome| Error::failure(outcome.message))
            }
            (None, Some(job), None) => {
                let scheduler =
                    scheduler::named(&job.scheduler).ok_or_else(|| unreachable(&status))?;
                Ok(scheduler.signal(
                    &self.here,
                    &successor::latest(&subject.slot).unwrap_or(job.id.clone()),
                    signal::name(signal).trim_start_matches("SIG"),
                )?)
            }
            _ => Err(unreachable(&status)),
        }
    }

    /// Stops a job or a step, with no grace if `at_once`, and waits until all of it is gone.
    /// One that has ended already is left as it is.
    pub fn kill(&self, subject: &Subject, at_once: bool) -> Result<()> {
        let before = self.status(subject, false)?;
        if before.outcome.is_some() {
            return Ok(());
        }
        let signal = if at_once { SIGKILL } else { SIGTERM };
        let killed = Outcome::cancelled(signal, "stopped by `farspan kill`");
        let client = Client::reach(&subject.slot);
        let job = subject.submitted.as_ref().filter(|_| subject.step.is_none());
        match (&client, subject.step) {
            (Some(client), Some(step)) => {
                client.send(Order::Stop(Target::Step(step), signal, Some(killed.clone())))
            }
            (Some(client), None) => {
                client.send(Order::Stop(Target::All, signal, Some(killed.clone())));
                client.send(Order::Close(killed.clone()));
            }
            (None, _) if job.is_some() => {}
            (None, _) => {
                return self
                    .status(subject, false)?
                    .outcome
                    .map(drop)
                    .ok_or_else(|| unreachable(&before));
            }
        }
        if let Some((job, scheduler)) =
            job.and_then(|job| Some((job, scheduler::named(&job.scheduler)?)))
        {
            scheduler.cancel(&self.here, &job.id)?;
            // A job that never starts can write nothing, and the scheduler may forget it at once.
            let elements = self.elements(subject);
            let jobs = if elements.is_empty() { std::slice::from_ref(subject) } else { &elements };
            for job in jobs {
                let Some(id) = successor::latest(&job.slot) else { continue };
                scheduler.cancel(&self.here, &id)?;
            }
            jobs.iter()
                .filter(|job| job.slot.attempts() == 0)
                .for_each(|job| self.keep_verdict(job, &killed));
        }
        if let Some(client) = client {
            await_end(&client, subject.step, Some(Duration::from_secs(120)));
        }
        match self.wait(subject, Some(Duration::from_secs(120)), &mut |_| {})? {
            Some(_) => Ok(()),
            None => Err(Error::failure(format!(
                "{} was told to stop, but has yet to; see `farspan status`",
                before.id
            ))),
        }
    }

    /// Drops dependencies on jobs that have ended, since a scheduler that has forgotten a job
    /// either refuses them or takes them for met.
    pub(crate) fn prune_dependencies(
        &self,
        scheduler: &dyn Scheduler,
        after_ok: &mut Vec<String>,
        after_any: &mut Vec<String>,
    ) -> Result<()> {
        for (ids, must_succeed) in [(after_ok, true), (after_any, false)] {
            for id in std::mem::take(ids) {
                let outcome = match self.find(&id) {
                    Ok(subject) if subject.submitted.is_none() || subject.step.is_some() => {
                        return Err(Error::usage(format!(
                            "{id} is not a batch job, so the scheduler cannot wait for it"
                        )));
                    }
                    Ok(subject) => self.status(&subject, false)?.outcome,
                    Err(_) if scheduler.state(&self.here, &id) == Ok(JobState::Forgotten) => {
                        return Err(Error::usage(format!(
                            "neither Farspan nor the scheduler knows of a job {id:?} to wait for"
                        )));
                    }
                    Err(_) => None,
                };
                match outcome {
                    None => {
                        let slot = self.store.find(&id);
                        ids.push(slot.and_then(|slot| successor::latest(&slot)).unwrap_or(id))
                    }
                    Some(outcome) if must_succeed && outcome.status != 0 => {
                        return Err(Error::usage(format!(
                            "job {id} has already failed, so this one could never start: {}",
                            outcome.message
                        )));
                    }
                    Some(_) => {}
                }
            }
        }
        Ok(())
    }
}

fn unreachable(status: &Status) -> Error {
    Error::failure(format!(
        "{} cannot be reached from {}; try from one of its own nodes",
        status.id,
        farspan_host::hostname()
    ))
}
