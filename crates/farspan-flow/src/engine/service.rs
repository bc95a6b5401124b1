//! A service from its start, through being ready, to its end.

use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_launch::signal::SIGTERM;
use farspan_launch::{Cause, Error, Outcome, Placed};
use farspan_plan::time;

use super::report::log_name;
use super::state::State;
use super::{Event, Shard, Shared, Standing};
use crate::task::Task;

pub const READY_LOG: &str = "ready.log";
pub const SETUP_LOG: &str = "setup.log";
const UNNEEDED: &str = "stopped because nothing needs it any more";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Down,
    /// It has gone to the pool.
    Placing,
    /// It is running, and not yet ready.
    Probing,
    /// The same, while its `ready` command runs.
    Checking,
    SettingUp,
    Ready,
    Stopping,
}

/// What a shard has yet to do of the things that can be seen from here.
fn unmet(task: &Task, directory: &Path, rank: usize, shard: &Shard) -> Option<String> {
    let ready = &task.texts.ready;
    if let Some(endpoint) = ready.port.map(|port| shard.endpoint(port)) {
        let connect =
            |address: SocketAddr| TcpStream::connect_timeout(&address, Duration::from_secs(1));
        match endpoint.parse().map_err(std::io::Error::other).and_then(connect) {
            // A call to a free port of this machine can be given that very port to call from.
            Ok(stream) if stream.local_addr().ok() != stream.peer_addr().ok() => {}
            failed => {
                let why =
                    failed.err().map_or("nothing listens".into(), |error| error.kind().to_string());
                return Some(format!("did not answer at {endpoint} ({why})"));
            }
        }
    }
    let wanted = ready.log.as_ref()?;
    let log = std::fs::read(directory.join(log_name(task, rank))).unwrap_or_default();
    memchr::memmem::find(&log, wanted.as_bytes())
        .is_none()
        .then(|| format!("did not write {wanted:?}"))
}

/// Looks at a service that has started until it is ready, has ended or is out of time.
pub(super) fn watch(shared: &Arc<Shared>, service: usize) {
    let (task, directory, shards) = {
        let state = shared.lock();
        let task = Arc::clone(&state.flow.tasks[service]);
        let directory = state.flow.directory.join(&task.name);
        (task, directory, state.shards[service].clone())
    };
    let (since, ready, mut rank) = (Instant::now(), &task.texts.ready, 0);
    loop {
        let mut problem = None;
        while problem.is_none() && rank < shards.len() {
            problem = unmet(&task, &directory, rank, &shards[rank]);
            rank += usize::from(problem.is_none());
        }
        let watching = shared.change(|state| {
            match (state.tasks[service].phase, &problem) {
                (Phase::Probing, None) if ready.command.is_empty() => state.set_up(service),
                (Phase::Probing | Phase::Checking, _) if since.elapsed() >= ready.timeout => {
                    let (what, log) = match problem {
                        Some(problem) => (
                            format!("shard {rank} on {} {problem}", shards[rank].host),
                            log_name(&task, rank),
                        ),
                        None => ("its ready command did not succeed".into(), READY_LOG.into()),
                    };
                    let (limit, tail) =
                        (time::show(ready.timeout), state.tail(&directory.join(log)));
                    let why = format!(
                        "it was not ready after {limit}: {what}; ready.timeout allows longer{tail}"
                    );
                    state.stop_service(service, Outcome::new(Cause::TimeLimit, 1, why));
                }
                (Phase::Probing, None) => {
                    state.tasks[service].phase = Phase::Checking;
                    state.launch_helper(service, &ready.command, READY_LOG);
                }
                _ => {}
            }
            matches!(state.tasks[service].phase, Phase::Probing | Phase::Checking)
        });
        if !watching {
            return;
        }
        let least = Duration::from_millis(if ready.command.is_empty() { 2 } else { 50 });
        std::thread::sleep((since.elapsed() / 8).clamp(least, Duration::from_secs(1)));
    }
}

impl State {
    pub(super) fn is_ready(&self, service: usize) -> bool {
        self.tasks[service].phase == Phase::Ready
    }

    pub(super) fn service_started(&mut self, service: usize, nodes: Vec<Placed>) {
        for node in nodes {
            self.shards[service].extend(node.ranks.into_iter().map(|rank| Shard {
                host: node.host.clone(),
                address: node.address.clone(),
                pid: rank.pid,
                ports: rank.ports,
            }));
        }
        self.forget_fits();
        if self.tasks[service].phase == Phase::Placing {
            self.tasks[service].phase = Phase::Probing;
            self.unwatched.push(service);
        }
    }

    fn set_up(&mut self, service: usize) {
        let task = Arc::clone(&self.flow.tasks[service]);
        self.tasks[service].phase = Phase::SettingUp;
        match task.texts.setup.is_empty() {
            true => self.helper_ended(service, Outcome::success()),
            false => self.launch_helper(service, &task.texts.setup, SETUP_LOG),
        }
    }

    pub(super) fn helper_ended(&mut self, service: usize, outcome: Outcome) {
        match (self.tasks[service].phase, outcome.status) {
            (Phase::Checking, 0) => self.set_up(service),
            (Phase::Checking, _) if outcome.cause != Cause::NotStarted => {
                self.tasks[service].phase = Phase::Probing
            }
            (Phase::SettingUp, 0) => match self.note_beginning(service, 0) {
                Ok(()) => {
                    self.tasks[service].phase = Phase::Ready;
                    (self.unsettled, self.news) = (true, true);
                    self.narrate(|state| {
                        Event::Ready(
                            Arc::clone(&state.flow.tasks[service]),
                            state.shards[service].clone(),
                        )
                    });
                }
                Err(error) => self.stop_service(service, error.into()),
            },
            (phase @ (Phase::Checking | Phase::SettingUp), _) => {
                let task = &self.flow.tasks[service];
                let (key, log) = if phase == Phase::Checking {
                    ("ready", READY_LOG)
                } else {
                    ("setup", SETUP_LOG)
                };
                let why = match outcome.cause {
                    Cause::TimeLimit => "it took longer than ready.timeout",
                    _ => &outcome.message,
                };
                let tail = self.tail(&self.flow.directory.join(&task.name).join(log));
                let message = format!("its {key} command failed: {why}{tail}");
                self.stop_service(service, Outcome { message, rank: None, ..outcome });
            }
            _ => {}
        }
    }

    fn stop_service(&mut self, service: usize, outcome: Outcome) {
        self.tasks[service].phase = Phase::Stopping;
        self.doom(&Arc::new(outcome), |flight| flight.task == service);
    }

    /// Stops a service if nothing needs it any more.
    pub(super) fn retire(&mut self, service: usize) {
        let progress = &self.tasks[service];
        let held = progress.held && !(self.sealed && self.open_steps == 0);
        if held
            || progress.is_over()
            || progress.dependants.iter().any(|&other| !self.tasks[other].is_over())
        {
            return;
        }
        let unneeded = Outcome::cancelled(SIGTERM, UNNEEDED);
        match progress.phase {
            Phase::Down => self.abandon(service, &Arc::new(unneeded)),
            Phase::Stopping => {}
            _ => self.stop_service(service, unneeded),
        }
    }

    pub(super) fn service_ended(&mut self, service: usize, outcome: Arc<Outcome>) {
        self.tasks[service].phase = Phase::Down;
        self.forget_fits();
        if outcome.message == UNNEEDED {
            return self.finish(service, 0, Arc::new(Outcome::success()));
        }
        // Its dependants fail with it, rather than being cancelled with the rest of the flow.
        self.tasks[service].units[0].result = Some((Standing::Failed, Arc::clone(&outcome)));
        let loss = self.loss_of(service);
        self.doom(&loss, |flight| flight.task == service);
        for dependant in self.tasks[service].dependants.clone() {
            if self.tasks[dependant].phase != Phase::Down {
                self.tasks[dependant].phase = Phase::Stopping;
            }
            self.cancel(dependant, &loss, true);
        }
        self.finish(service, 0, outcome);
    }

    /// How tasks end that need a service which is not there.
    pub(super) fn loss_of(&self, service: usize) -> Arc<Outcome> {
        let name = &self.flow.tasks[service].name;
        Arc::new(match &self.tasks[service].units[0].result {
            Some((Standing::Failed, outcome)) => {
                let message = format!("service {name} failed: {}", outcome.message);
                Error { status: Error::FAILURE, message }.into()
            }
            _ => Outcome::cancelled(
                SIGTERM,
                format!("not run, because service {name} is not running"),
            ),
        })
    }
}
