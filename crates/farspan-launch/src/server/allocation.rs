//! Asks a scheduler for nodes, and holds them.
//!
//! The scheduler's command runs `farspan hold`, which hands over the job's variables and then
//! waits for its input to close. So the nodes are given back however the coordinator ends.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use farspan_site::Scheduler;

use super::Server;
use super::helper::{Helper, dismiss};
use super::queue_watch::QueueWatch;
use crate::record::Event;
use crate::{Context, Environment, Error, Result, os};

/// Comes before and after the variables, since site scripts write to the same stream.
const FENCE: &[u8] = b"\0\0farspan\0\0";

/// What `farspan hold` does.
pub fn hold() -> Result<()> {
    let mut out = std::io::stdout();
    let variables = [FENCE, Environment::current().as_bytes(), FENCE].concat();
    out.write_all(&variables)
        .and_then(|()| out.flush())
        .cannot(|| "hand over the job's variables")?;
    let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    Ok(())
}

/// Nodes that were asked for.
pub struct Holding {
    helper: Helper,
    holder: Option<UnixStream>,
    granted: bool,
    job: Option<String>,
}

impl Server {
    /// Waits for nodes, and gives the variables of the job that has them.
    pub(super) fn allocate(&mut self, scheduler: &'static dyn Scheduler) -> Result<Environment> {
        let (here, request) = (self.options.site.here.clone(), self.options.request.clone());
        let holder = [self.options.executable.clone().into(), "hold".into()];
        let named = farspan_plan::Request {
            name: request.name.clone().or(Some("farspan".into())),
            ..request.clone()
        };
        let command = scheduler.allocate(&named, &holder).expect("nodes are otherwise borrowed");
        let (ours, theirs) = UnixStream::pair().cannot(|| "make a socket")?;
        os::set_nonblocking(&ours)
            .and_then(|()| self.hub.watch(&ours))
            .cannot(|| "make a socket")?;
        let mut process = here.prepare(&command)?;
        // Sent SIGTERM just as its command ends, salloc can go on spinning for ever.
        os::tie_with(&mut process, rustix::process::Signal::HUP);
        let helper = Helper::start(&mut self.hub, process, &command, Some(theirs.into()), false)?;
        self.holding = Some(Holding { helper, holder: Some(ours), granted: false, job: None });
        let explained = |error: Error| match scheduler.explain_refusal(&here.hurried(), &request) {
            Some(shortfall) => Error::usage(format!("{shortfall}; {error}")),
            None => error,
        };

        let (mut watch, mut heard) =
            (QueueWatch::new(self.options.settings.queue_timeout), Vec::new());
        loop {
            self.wait_starting(watch.deadline())?;
            let holding = self.holding.as_mut().expect("it was just set");
            let status = holding.helper.poll();
            let _ = holding.holder.as_ref().map(|mut holder| holder.read_to_end(&mut heard));
            let fences: Vec<usize> = memchr::memmem::find_iter(&heard, FENCE).collect();
            holding.granted = fences.len() >= 2;
            if holding.job.is_none()
                && let Some(job) = scheduler.pending_id(&holding.helper.said())
            {
                holding.job = Some(job.clone());
                self.record.record(None, Event::Requested { job });
                let _ = self.record.flush_events();
            }
            if let [first, second, ..] = fences[..] {
                return Ok(Environment::from_bytes(heard[first + FENCE.len()..second].to_vec()));
            }
            if status.is_some() {
                return Err(explained(Error::failure(format!(
                    "{} gave no nodes:{}",
                    holding.helper.name,
                    holding.helper.words()
                ))));
            }
            let job = holding.job.clone();
            let news = watch.check(scheduler, &here, job.as_deref()).map_err(explained)?;
            news.into_iter().for_each(|news| self.remark(news));
        }
    }

    /// Gives back nodes that were asked for, or leaves the queue.
    pub(super) fn release(&mut self) {
        let Some(mut holding) = self.holding.take() else { return };
        holding.holder = None;
        let patience = Duration::from_secs(if holding.granted { 10 } else { 0 });
        let clean = dismiss(&mut [&mut holding.helper], &mut self.hub, patience);
        if let (false, Some(scheduler)) = (clean, self.options.site.scheduler)
            && let Some(job) = holding.job.or_else(|| scheduler.pending_id(&holding.helper.said()))
        {
            let _ = scheduler.cancel(&self.options.site.here.hurried(), &job);
        }
    }
}
