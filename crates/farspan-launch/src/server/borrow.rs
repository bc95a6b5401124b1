//! The caller's side of a [loan](crate::loan): waits for the job, and then stands in for its
//! coordinator, so that the pool's client cannot tell the difference.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use farspan_site::scheduler::{Ending, JobState, SCHEDULER_OUTPUT};
use farspan_site::{Command, Reply, Scheduler};

use super::helper::Helper;
use super::hub::Input;
use super::queue_watch::QueueWatch;
use super::{Server, TICKET_FILE};
use crate::loan::{self, Answer};
use crate::net::{Link, Ticket};
use crate::protocol::Greeting;
use crate::record::{Attempt, Event, Steps};
use crate::{Context, Error, Notice, Order, Outcome, Purpose, Result, StepId, jobs, os};

/// How long the scheduler has to cancel a job, or to say how one ended, while a person waits.
const PATIENCE: Duration = Duration::from_secs(10);

/// The process that cancels the job when `socket` closes.
struct Guard {
    helper: Helper,
    socket: UnixStream,
}

/// What the pool's client has been told.
#[derive(Default)]
struct Told {
    unfinished: BTreeSet<StepId>,
    closing: bool,
    /// Whether the client has asked for a stop itself.
    stopping: bool,
    /// The end of a `run` that something outside caused, kept until the scheduler has said why.
    withheld: Option<Outcome>,
}

impl Server {
    /// Runs the pool in a batch job, and gives how it ended.
    pub(super) fn borrow(&mut self, scheduler: &'static dyn Scheduler) -> Outcome {
        let (mut guard, mut told) = (None, Told::default());
        let served = self.queue(scheduler, &mut guard).and_then(|job| {
            let link = self.claim(scheduler, &job)?;
            match self.relay(link, &mut told).map_err(|error| error.kind()) {
                Err(ErrorKind::TimedOut | ErrorKind::HostUnreachable) => Err(cut_off(&job)),
                _ => Ok(job),
            }
        });
        let recorded = self.recorded_end();
        let outcome = match (served, told.withheld.take(), recorded.clone()) {
            (Err(outcome), ..) | (_, None, Some(outcome)) => outcome,
            (Ok(job), withheld, _) => self.explain(scheduler, &job, withheld),
        };
        for step in told.unfinished {
            self.hub.send(self.owner, &Notice::Ended(step, outcome.clone()));
        }
        if !told.closing {
            self.hub.send(self.owner, &Notice::Closing(outcome.clone()));
        }
        if let Some(Guard { mut helper, mut socket }) = guard {
            if recorded.is_some() {
                let _ = socket.write_all(loan::RETURNED);
            }
            drop(socket);
            // One that is still trying is left to go on.
            let deadline = Instant::now() + PATIENCE;
            while helper.poll().is_none() && Instant::now() < deadline {
                self.hub.wait(Some(Instant::now() + Duration::from_millis(50)));
            }
        }
        outcome
    }

    /// Queues the job, and gives its id.
    fn queue(
        &mut self,
        scheduler: &dyn Scheduler,
        guard: &mut Option<Guard>,
    ) -> Result<String, Outcome> {
        // A wrong name should not be found only after hours in the queue.
        self.options.site.starter()?;
        let submit = loan::prepare(&self.options, &self.slot)?;
        let order =
            serde_json::to_string(&(scheduler.name(), submit)).cannot(|| "describe the job")?;
        let (mut socket, theirs) = UnixStream::pair().cannot(|| "make a socket")?;
        let command = Command::new(&self.options.executable).arg("guard");
        let process = self.options.site.here.prepare(&command).map_err(Error::from)?;
        let helper = Helper::start(&mut self.hub, process, &command, Some(theirs.into()), false)?;
        writeln!(socket, "{order}")
            .and_then(|()| os::set_nonblocking(&socket))
            .and_then(|()| self.hub.watch(&socket))
            .cannot(|| "hand over the job")?;
        let (guard, mut heard) = (guard.insert(Guard { helper, socket }), Vec::new());
        while !heard.ends_with(b"\n") {
            self.wait_starting(Instant::now() + Duration::from_millis(250))?;
            let ended = guard.helper.poll().is_some();
            let _ = guard.socket.read_to_end(&mut heard);
            if ended {
                break;
            }
        }
        let answer: Answer = serde_json::from_slice(&heard).map_err(|_| {
            Error::failure(format!("the job was not queued:{}", guard.helper.words()))
        })?;
        let job = scheduler.submitted_id(&answer?).map_err(Error::from)?;
        self.record.record(None, Event::Requested { job: job.clone() });
        // The job may have replaced the record already, and from now on it is the job's to write.
        let _ = self.record.flush_events();
        self.record_failed = true;
        Ok(job)
    }

    /// Waits until the job's pool listens, and connects to it.
    fn claim(&mut self, scheduler: &dyn Scheduler, job: &str) -> Result<Link, Outcome> {
        let (here, since) = (self.options.site.here.clone(), Instant::now());
        let (mut watch, mut first_call) =
            (QueueWatch::new(self.options.settings.queue_timeout), None);
        loop {
            // Listing the directory makes NFS forget that the file was missing.
            let _ = std::fs::read_dir(&self.slot.directory).map(Iterator::count);
            let ticket = self.slot.get(TICKET_FILE)?.unwrap_or_default();
            if let Some(ticket) = Ticket::decode(&String::from_utf8_lossy(&ticket)) {
                let waited = first_call.get_or_insert_with(Instant::now).elapsed();
                match ticket.call(Duration::from_secs(3)) {
                    Ok(call) => return Ok(call.link),
                    Err(error) if waited > self.options.settings.start_timeout / 2 => {
                        let advice = "or use `farspan submit`";
                        return Err(Error::failure(format!(
                            "job {job} started, but {error}, {advice}"
                        ))
                        .into());
                    }
                    Err(_) => {}
                }
            }
            let news = watch.check(scheduler, &here, Some(job)).map_err(|error| {
                let request = &self.options.request;
                match scheduler.explain_refusal(&here.hurried(), request) {
                    Some(shortfall) => Error::usage(format!("{shortfall}; {error}")),
                    None => error,
                }
            })?;
            news.into_iter().for_each(|news| self.remark(news));
            if let Some(outcome) = self.recorded_end() {
                return Err(outcome);
            }
            if let Some(state) = watch.ended() {
                return Err(self.verdict(job, state));
            }
            let pause =
                (since.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_secs(1));
            self.wait_starting(Instant::now() + pause)?;
        }
    }

    /// Passes on the owner's orders and the pool's notices, until either has gone.
    fn relay(&mut self, mut link: Link, told: &mut Told) -> io::Result<()> {
        // Other clients find the pool by its ticket.
        self.hub.close_all_but(self.owner);
        link.greet(&Greeting::Client);
        let mut inputs = std::mem::take(&mut self.deferred);
        let alone = self.options.purpose == Purpose::Run;
        self.hub.watch(link.input())?;
        loop {
            for (_, input) in inputs.drain(..).filter(|(peer, _)| *peer == self.owner) {
                match input {
                    Input::Order(order) => {
                        told.stopping |= matches!(order, Order::Stop(..));
                        link.send(&order);
                    }
                    _ => return Ok(()),
                }
            }
            // A pool that has gone is noticed by reading, after what it said last.
            let _ = link.flush();
            while link.fill()? {
                while let Some(notice) = link.receive()? {
                    match notice {
                        Notice::Ended(_, outcome)
                            if alone && !told.stopping && outcome.is_unexplained() =>
                        {
                            link.send(&Order::Finish(told.withheld.insert(outcome).clone()));
                        }
                        _ if told.withheld.is_some() => {}
                        notice => {
                            told.note(&notice);
                            self.hub.send(self.owner, &notice);
                        }
                    }
                }
                self.hub.flush();
            }
            let retry = link.is_backed_up().then(|| Instant::now() + Duration::from_millis(1));
            inputs = self.hub.wait(retry);
        }
    }

    fn recorded_end(&self) -> Option<Outcome> {
        Some(Attempt::latest(&self.slot, Steps::None).ok()??.closed?.1)
    }

    /// Why the pool ended as was `seen`, or without a word. A scheduler needs a moment to say.
    fn explain(&self, scheduler: &dyn Scheduler, job: &str, seen: Option<Outcome>) -> Outcome {
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            if let Ok(state @ (JobState::Ended { .. } | JobState::Forgotten)) =
                scheduler.state(&self.options.site.here.hurried(), job)
            {
                let verdict = self.verdict(job, &state);
                return seen
                    .or(self.recorded_end())
                    .map_or(verdict.clone(), |seen| seen.or_limit(verdict));
            }
            std::thread::sleep(Duration::from_millis(250));
        }
        seen.unwrap_or(cut_off(job))
    }

    /// The outcome of a job that ended without recording one.
    fn verdict(&self, job: &str, state: &JobState) -> Outcome {
        match state {
            JobState::Ended { ending, words } if *ending != Ending::Finished => {
                jobs::ended_by_scheduler(job, *ending, words)
            }
            _ => {
                let said =
                    [loan::OUTPUT, SCHEDULER_OUTPUT].map(|file| self.slot.get(file).ok().flatten());
                let stdout =
                    String::from_utf8_lossy(&said.map(Option::unwrap_or_default).concat()).into();
                Error::failure(format!(
                    "job {job} ended without closing its pool; it was killed, or its node cannot run {} or read {}{}",
                    self.options.executable.display(),
                    self.slot.directory.display(),
                    Reply { stdout, ..Reply::default() }.words()
                ))
                .into()
            }
        }
    }
}

fn cut_off(job: &str) -> Outcome {
    Error::failure(format!("the first node of job {job} is down, or its link is cut")).into()
}

impl Told {
    fn note(&mut self, notice: &Notice) {
        match notice {
            Notice::Accepted(step) => drop(self.unfinished.insert(*step)),
            Notice::Ended(step, _) => drop(self.unfinished.remove(step)),
            Notice::Closing(_) => self.closing = true,
            _ => {}
        }
    }
}
