//! Follows a job while it waits in a scheduler's queue.

use std::time::{Duration, Instant};

use farspan_plan::time;
use farspan_site::Scheduler;
use farspan_site::scheduler::JobState;

use crate::{Error, Here, Result};

/// Tells a person why a job is waiting, and decides when to give up.
pub(crate) struct QueueWatch {
    since: Instant,
    timeout: Option<Duration>,
    next_query: Instant,
    last: Option<String>,
    /// What the scheduler said last. A query that fails changes nothing.
    state: Option<JobState>,
}

impl QueueWatch {
    pub fn new(timeout: Option<Duration>) -> Self {
        let since = Instant::now();
        Self {
            since,
            timeout,
            next_query: since + Duration::from_millis(500),
            last: None,
            state: None,
        }
    }

    /// When [`check`](Self::check) next has something to do.
    pub fn deadline(&self) -> Instant {
        self.timeout.map_or(self.next_query, |timeout| self.next_query.min(self.since + timeout))
    }

    /// What the scheduler says of the job, if that has ended.
    pub fn ended(&self) -> Option<&JobState> {
        self.state
            .as_ref()
            .filter(|state| matches!(state, JobState::Ended { .. } | JobState::Forgotten))
    }

    /// Gives news worth showing, or an error when the wait is to end.
    pub fn check(
        &mut self,
        scheduler: &dyn Scheduler,
        here: &Here,
        job: Option<&str>,
    ) -> Result<Option<String>> {
        let (now, mut news) = (Instant::now(), None);
        if now < self.deadline() {
            return Ok(None);
        }
        // A busy controller is asked less and less often.
        self.next_query = now
            + (self.since.elapsed() / 2).clamp(Duration::from_millis(500), Duration::from_secs(30));
        let answer = job.and_then(|job| scheduler.state(&here.hurried(), job).ok());
        if answer == Some(JobState::Running) {
            self.timeout = None;
        }
        self.state = answer.clone().or(self.state.take());
        if let (Some(job), Some(JobState::Queued { reason, start, hopeless })) = (job, answer) {
            if hopeless {
                return Err(Error::usage(format!(
                    "job {job} could never start ({reason}), so it was cancelled"
                )));
            }
            let start = start.map_or("no start time is estimated yet".into(), |start| {
                format!("estimated start {start}")
            });
            let state = format!("{reason}; {start}");
            let advice = if self.last.is_none() {
                ". Ctrl-C gives up; `farspan submit` queues a job without waiting"
            } else {
                ""
            };
            news = (self.last.as_ref() != Some(&state))
                .then(|| format!("job {job} is waiting ({state}){advice}"));
            self.last = Some(state);
        }
        match self.timeout.filter(|&timeout| self.since.elapsed() >= timeout) {
            None => Ok(news),
            Some(timeout) => Err(Error::failure(format!(
                "no nodes after {} in the queue ({}), so the request was cancelled; use `farspan submit`, or a longer --queue-timeout",
                time::show(timeout),
                self.last.as_deref().unwrap_or("no reason was given")
            ))),
        }
    }
}
