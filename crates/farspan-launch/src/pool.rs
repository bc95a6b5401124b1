//! A pool, as the process that holds it sees it.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use farspan_plan::{Node, Request};
use farspan_site::Scheduler;
use serde::{Deserialize, Serialize};

use crate::batch::Batch;
use crate::net::Link;
use crate::record::Store;
use crate::server::Server;
use crate::signal::Warning;
use crate::{Client, Context, Environment, Error, Notice, Order, Outcome, Result, Settings, Site};

/// What a pool is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// One step, which has all of it.
    Run,
    /// Any number of steps.
    Pool,
}

/// How to make a pool.
#[derive(Clone)]
pub struct PoolOptions {
    /// What it is for.
    pub purpose: Purpose,
    /// What it needs.
    pub request: Request,
    /// Where it runs.
    pub site: Site,
    /// The site's and the user's settings.
    pub settings: Settings,
    /// The `farspan` program, at a path that every node has.
    pub executable: PathBuf,
    /// The command that it is held for, as `status` shows it.
    pub command: Vec<String>,
    /// A signal for every step's ranks before the pool's time is up.
    pub warning: Option<Warning>,
    /// The batch job that this process is the script of.
    pub batch: Option<Batch>,
}

impl PoolOptions {
    /// The part of the time limit that is for Farspan to enforce.
    ///
    /// A limit that was given to a scheduler is left to it, since an administrator may extend it,
    /// unless it had to be rounded up to whole minutes.
    pub fn own_time_limit(&self) -> Option<Duration> {
        let scheduled = self.batch.is_some() || self.site.needs_allocation();
        self.request.time.filter(|time| !scheduled || time.as_millis() % 60_000 != 0)
    }

    /// The scheduler, if nodes are needed and it lends them only to batch jobs.
    pub(crate) fn lender(&self) -> Option<&'static dyn Scheduler> {
        let batch_only =
            |scheduler: &&dyn Scheduler| scheduler.allocate(&self.request, &[]).is_none();
        self.site.scheduler.filter(|_| self.site.needs_allocation()).filter(batch_only)
    }
}

/// A coordinator and its agents. Dropping it stops everything in it.
pub struct Pool {
    name: String,
    state_dir: PathBuf,
    client: Client,
    server: Option<JoinHandle<()>>,
    common: Arc<Common>,
}

/// What a pool's thread shares with the rest of its process.
#[derive(Default)]
pub(crate) struct Common {
    /// The environment of the job that the pool is in.
    pub variables: OnceLock<Environment>,
    /// Output for the pool's own client, which is spared a trip through the socket.
    handed_over: Mutex<VecDeque<Notice>>,
}

impl Common {
    pub fn handed_over(&self) -> MutexGuard<'_, VecDeque<Notice>> {
        self.handed_over.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pool {
    /// Starts to get nodes and agents, and returns at once. Orders wait until the pool is ready;
    /// if it never is, its client is told [`Notice::Closing`].
    pub fn open(mut options: PoolOptions) -> Result<Self> {
        options.request.shape.check().map_err(Error::usage)?;
        options.request = options.settings.complete(&options.request);
        let vacant = || Store::at(&options.settings.state_dir).vacant();
        let slot = options.batch.as_ref().map_or_else(vacant, |batch| batch.slot.clone());
        let (name, state_dir) = (slot.name.clone(), options.settings.state_dir.clone());

        let (ours, theirs) = UnixStream::pair().cannot(|| "make a socket")?;
        let common = Arc::default();
        let client =
            Client::over(Link::private(ours, None).cannot(|| "make a socket")?).sharing(&common);
        client.send(Order::Own);
        let server = Server::new(options, slot, theirs, Arc::clone(&common))?;
        let server = std::thread::Builder::new().spawn(move || server.run());
        Ok(Self {
            name,
            state_dir,
            client,
            server: Some(server.cannot(|| "start a thread")?),
            common,
        })
    }

    /// The pool's own client.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Waits until every agent has reported, and gives the pool's id and nodes.
    pub fn ready(&self, say: &mut dyn FnMut(&str)) -> Result<(String, Vec<Node>), Outcome> {
        self.client.describe(say)
    }

    /// The environment for a command that is to use the pool, once that is ready: the caller's,
    /// with the variables of an allocation that was asked for.
    pub fn environment(&self) -> Environment {
        let mut environment =
            self.common.variables.get().cloned().unwrap_or_else(Environment::current);
        environment.remove("FARSPAN_STEP");
        environment.set("FARSPAN_POOL", &self.name);
        environment.set("FARSPAN_STATE_DIR", &self.state_dir);
        environment
    }

    /// Waits for the pool to end. At `deadline` this stops owning it, which ends it unless another
    /// client has become its owner.
    pub(crate) fn hand_over(mut self, deadline: Instant) {
        while let Some(left) = deadline.checked_duration_since(Instant::now())
            && self.client.receive(Some(left)).is_ok()
        {}
        self.client.hang_up();
        self.server.take().into_iter().for_each(|server| drop(server.join()));
    }

    /// Stops all that is left, records `outcome`, and gives back the nodes.
    pub fn finish(self, outcome: Outcome) {
        self.client.send(Order::Finish(outcome));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.client.send(Order::Finish(Outcome::abandoned()));
        // Output that is still coming must be taken, or its steps could not end.
        while let Ok(notice) = self.client.receive(None) {
            if let Some(Notice::Output(_, _, Some(receipt))) = notice {
                self.client.send(Order::Consumed(receipt));
            }
        }
        self.server.take().into_iter().for_each(|server| drop(server.join()));
    }
}
