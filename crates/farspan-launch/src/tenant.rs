//! The command that a pool is held for.

use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::agent::OUTSIDE_GRACE;
use crate::error::plain;
use crate::signal::{self, SIGHUP, SIGKILL, SIGTERM};
use crate::{Cause, Notice, Order, Outcome, Pool, os};

/// A command that runs inside a pool, on the coordinator's machine and terminal.
pub struct Tenant {
    grace: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    started: bool,
    /// Its process, for as long as that id is still its own.
    pid: Option<u32>,
    kill_at: Option<Instant>,
    ended: Option<Outcome>,
}

impl Tenant {
    /// One that has `grace` to end in, once its pool is closing.
    pub fn new(grace: Duration) -> Self {
        Self { grace, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether [`run`](Self::run) has been called.
    pub fn has_started(&self) -> bool {
        self.state().started
    }

    /// Passes on a signal from outside that means "stop". SIGKILL follows in the end.
    pub fn stop(&self, signal: i32) {
        self.stop_within(signal, self.grace.max(OUTSIDE_GRACE));
    }

    fn stop_within(&self, signal: i32, grace: Duration) {
        let mut state = self.state();
        if state.kill_at.is_none() {
            state.kill_at = Some(Instant::now() + grace);
            state.pid.into_iter().for_each(|pid| os::kill(pid, signal));
        }
    }

    /// Runs `command` in a pool that is ready, until it ends or the pool closes under it.
    pub fn run(&self, pool: &Pool, mut command: Command, say: &mut dyn FnMut(&str)) -> Outcome {
        let name = command.get_program().display().to_string();
        let own: Vec<_> = command
            .get_envs()
            .filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())))
            .collect();
        let interactive =
            command.get_args().len() == 0 && std::io::IsTerminal::is_terminal(&std::io::stdin());
        os::tie_to_this_thread(command.env_clear().envs(pool.environment().iter()).envs(own));
        let mut child = match command.spawn() {
            Ok(child) => child,
            Err(error) => {
                let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
                return Outcome::new(
                    Cause::NotStarted,
                    status,
                    format!("cannot run {name}: {}", plain(error)),
                );
            }
        };
        *self.state() = State { started: true, pid: Some(child.id()), ..State::default() };
        let (client, mut closing) = (pool.client(), None);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                os::await_exit(child.id());
                let mut state = self.state();
                let status = child.wait().unwrap_or(ExitStatusExt::from_raw(SIGKILL));
                let outcome = match (status.signal(), os::shell_status(status)) {
                    (_, 0) => Outcome::success(),
                    (Some(number), status) => Outcome::new(
                        Cause::Signalled,
                        status,
                        format!("{name} was killed by {}", signal::name(number)),
                    ),
                    (None, status) => Outcome::new(
                        Cause::Exited,
                        status,
                        format!("{name} exited with status {status}"),
                    ),
                };
                (state.pid, state.ended) = (None, Some(outcome));
                drop(state);
                // Any answer will do to wake the loop below.
                client.send(Order::Identify);
            });
            while self.state().ended.is_none() {
                match client
                    .receive(Some(Duration::from_millis(500)))
                    .unwrap_or_else(|error| Some(Notice::Closing(error.into())))
                {
                    Some(Notice::Remark(text)) => say(&text),
                    Some(Notice::Closing(_)) if closing.is_some() => {
                        std::thread::sleep(Duration::from_millis(20))
                    }
                    Some(Notice::Closing(outcome)) => {
                        closing = Some(outcome);
                        // A shell on a terminal ignores SIGTERM.
                        self.stop_within(if interactive { SIGHUP } else { SIGTERM }, self.grace);
                    }
                    _ => {}
                }
                let state = self.state();
                state
                    .pid
                    .filter(|_| state.kill_at.is_some_and(|at| at <= Instant::now()))
                    .into_iter()
                    .for_each(|pid| os::kill(pid, SIGKILL));
            }
        });
        closing.or(self.state().ended.take()).unwrap_or_else(Outcome::success)
    }
}
