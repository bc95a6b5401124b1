//! Runs a flow on a pool. One thread takes the pool's notices; callers on any other add tasks, stop
//! them and wait.

mod launch;
mod report;
mod schedule;
mod service;
mod state;
mod stop;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use farspan_launch::signal::{SIGKILL, SIGTERM};
use farspan_launch::{Client, Context, Order, Outcome, Pool, PoolOptions, Result, Target};
use farspan_plan::Node;
pub use report::{Event, Report, Shard, Standing, Tally};
use state::State;

use crate::directory::Directory;
use crate::flow::Flow;
use crate::task::{Kind, Task};
use crate::value::Value;

/// Where a flow runs.
pub enum Venue {
    /// In a pool that is opened for it, and ends with it.
    Own(Box<PoolOptions>),
    /// In a pool that is already there.
    Joined(Client),
}

/// How a flow is run.
#[derive(Debug, Clone, Copy, Default)]
pub struct Policy {
    /// Whether to skip what an earlier run in the same directory finished.
    pub resume: bool,
    /// Whether to go on, after a failure, with all that does not depend on it.
    pub keep_going: bool,
    /// Whether to keep an [`Event`] for every start and end, and not only remarks.
    pub narrate: bool,
}

struct Shared {
    state: Mutex<State>,
    news: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a change, and then starts and stops whatever follows from it.
    fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        state.advance();
        for service in std::mem::take(&mut state.unwatched) {
            let shared = Arc::clone(self);
            std::thread::spawn(move || service::watch(&shared, service));
        }
        if std::mem::take(&mut state.news) {
            drop(state);
            self.news.notify_all();
        }
        result
    }

    fn wait<T>(
        &self,
        timeout: Duration,
        mut probe: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut found = None;
        drop(self.news.wait_timeout_while(self.lock(), timeout, |state| {
            found = probe(state);
            found.is_none()
        }));
        found
    }

    fn listen(self: &Arc<Self>, client: &Client) {
        while !self.lock().closed {
            match client.receive(None) {
                Ok(notice) => {
                    self.change(|state| notice.into_iter().for_each(|notice| state.hear(notice)))
                }
                Err(error) => return self.change(|state| state.lose_pool(error.into())),
            }
        }
    }
}

/// A running flow. Tasks are known by their positions in it. Dropping it stops them all.
///
/// Each method that takes a timeout gives `None` if that passes first.
pub struct Engine {
    shared: Arc<Shared>,
    listener: Mutex<Option<JoinHandle<()>>>,
}

impl Engine {
    /// Takes the flow's directory and starts to get nodes. The flow's tasks start once those are
    /// there, if all of them fit.
    pub fn open(flow: Flow, venue: Venue, policy: Policy) -> Result<Self> {
        let directory = Directory::claim(&flow.directory, policy.resume)?;
        let (pool, joined) = match venue {
            Venue::Own(options) => (Some(Pool::open(*options)?), None),
            Venue::Joined(client) => (None, Some(client)),
        };
        let client = pool.as_ref().map(Pool::client).or(joined.as_ref());
        let sender = client.expect("there is a pool or a client").sender();
        sender.send(Order::Describe);
        let state = State::new(flow, directory, sender, policy, pool.is_some());
        let shared = Arc::new(Shared { state: Mutex::new(state), news: Condvar::new() });
        let theirs = Arc::clone(&shared);
        let listener = std::thread::Builder::new().spawn(move || {
            pool.iter().map(Pool::client).chain(&joined).for_each(|client| theirs.listen(client));
        });
        Ok(Self { shared, listener: Mutex::new(Some(listener.cannot(|| "start a thread")?)) })
    }

    /// The pool's id and nodes once it has them, or why it never will.
    pub fn ready(&self, timeout: Duration) -> Option<Result<(String, Vec<Node>), Outcome>> {
        self.shared.wait(timeout, |state| match &state.pool {
            Some((id, ledger)) => Some(Ok((id.clone(), ledger.nodes().to_vec()))),
            None => state.interruption.as_deref().cloned().map(Err),
        })
    }

    /// Adds a task to a flow that is [ready](Self::ready). A service stays until it is released.
    pub fn add(&self, kind: Kind, name: &str, table: &Value) -> Result<usize> {
        self.shared.change(|state| state.add(Task::read(&state.flow, kind, name, table)?))
    }

    /// The task at this position.
    pub fn task(&self, task: usize) -> Arc<Task> {
        Arc::clone(&self.shared.lock().flow.tasks[task])
    }

    /// The flow's secret.
    pub fn secret(&self) -> String {
        self.shared
            .lock()
            .directory
            .as_ref()
            .map(|directory| directory.secret.clone())
            .unwrap_or_default()
    }

    /// Lets services that nothing needs stop, once every step has ended.
    pub fn seal(&self) {
        self.shared.change(|state| (state.sealed, state.unsettled) = (true, true));
    }

    /// Stops a step or an ensemble now, or a service after the last task that needs it.
    pub fn stop(&self, task: usize) {
        self.shared.change(|state| match state.flow.tasks[task].kind {
            Kind::Service => (state.tasks[task].held, state.unsettled) = (false, true),
            _ => state.cancel(task, &Arc::new(Outcome::cancelled(SIGTERM, "cancelled")), true),
        });
    }

    /// Stops every step and then every service; or with `at_once` all of them, with no grace.
    pub fn interrupt(&self, outcome: Outcome, at_once: bool) {
        self.shared.change(|state| {
            state.interrupt(outcome.clone());
            if at_once {
                state.sender.send(Order::Stop(Target::Mine, SIGKILL, Some(outcome)));
            }
        });
    }

    /// Why the whole flow was stopped, if it was.
    pub fn interruption(&self) -> Option<Outcome> {
        self.shared.lock().interruption.as_deref().cloned()
    }

    /// Sends a signal to the ranks of every running step and member, but of no service.
    pub fn signal(&self, signal: i32) {
        self.shared.lock().signal(signal);
    }

    /// What has happened since the last call.
    pub fn events(&self) -> Vec<Event> {
        std::mem::take(&mut self.shared.lock().events)
    }

    /// Where each task stands. There are none until the pool is ready.
    pub fn tallies(&self) -> Vec<Tally> {
        self.shared.lock().tasks.iter().map(|progress| progress.tally).collect()
    }

    /// A service's shards once it is ready, or none if it has ended.
    pub fn shards(&self, task: usize, timeout: Duration) -> Option<Vec<Shard>> {
        self.shared.wait(timeout, |state| match state.tasks[task].is_over() {
            true => Some(Vec::new()),
            false => state.is_ready(task).then(|| state.shards[task].clone()),
        })
    }

    /// Reports of a task's members in the order that they ended, after the first `seen`.
    /// Waits until there are `wanted` of those, or all have ended.
    pub fn reports(
        &self,
        task: usize,
        seen: usize,
        wanted: usize,
        timeout: Duration,
    ) -> Option<Vec<Report>> {
        self.shared.wait(timeout, |state| {
            let progress = &mut state.tasks[task];
            let enough = seen.saturating_add(wanted);
            if progress.ended.len() < enough && !progress.is_over() {
                progress.awaited = progress.awaited.min(enough);
                return None;
            }
            let members = state.tasks[task].ended.iter().skip(seen);
            Some(members.map(|&member| state.report(task, member)).collect())
        })
    }

    /// The flow's outcome, once every task has ended.
    pub fn finished(&self, timeout: Duration) -> Option<Outcome> {
        self.shared.wait(timeout, |state| state.is_finished().then(|| state.outcome()))
    }

    /// Stops whatever is left and lets go of the directory. A pool of its own ends with `outcome`.
    pub fn close(&self, outcome: Outcome) {
        let Some(listener) = self.listener.lock().unwrap_or_else(PoisonError::into_inner).take()
        else {
            return;
        };
        if !self.shared.lock().is_finished() {
            self.shared.change(|state| state.interrupt(outcome.clone()));
            while self.finished(Duration::from_secs(60)).is_none() {}
        }
        self.shared.change(|state| {
            state.closed = true;
            // Either has an answer, which wakes the listener.
            state.sender.send(if state.owns_pool {
                Order::Finish(outcome)
            } else {
                Order::Describe
            });
        });
        let _ = listener.join();
        self.shared.lock().directory = None;
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close(Outcome::cancelled(
            SIGTERM,
            "stopped because the program that ran the flow let go of it",
        ));
    }
}
