//! A rank's side: finding out which job this process belongs to, and exchanging bytes with the rest.

mod pmi1;
mod pmix;

use std::env;

use crate::traffic::{self, Sent};

/// Why a rank could not reach the rest of its job.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A starter made several tasks but offers them no process management interface.
    #[error(
        "this is one of {tasks} tasks ({variable}={tasks}), but its starter gave them no way to find \
         each other; start the program with `farspan run`, `srun --mpi=pmi2`, `srun --mpi=pmix` or mpirun"
    )]
    Isolated {
        /// The variable that counts the tasks.
        variable: &'static str,
        /// Its value.
        tasks: usize,
    },
    /// The starter's PMI-1 server failed or went away.
    #[error("cannot talk to the starter over PMI-1: {0}")]
    Pmi1(String),
    /// The PMIx library is missing or reported a failure.
    #[error("cannot talk to the starter over PMIx: {0}")]
    Pmix(String),
}

/// What the protocols have in common: a key-value store with a fence.
trait Store: Send {
    fn put(&mut self, round: u32, value: &[u8]) -> Result<(), Error>;
    fn fence(&mut self) -> Result<(), Error>;
    /// What each of `size` ranks has put.
    fn get_all(&mut self, round: u32, size: usize) -> Result<Vec<Vec<u8>>, Error>;
    fn abort(&mut self, status: i32, message: &str);
    fn finalize(&mut self) -> Result<(), Error>;
    fn is_farspans(&self) -> bool {
        false
    }
}

/// This process's membership of a job.
pub struct Client {
    rank: usize,
    size: usize,
    protocol: &'static str,
    round: u32,
    store: Option<Box<dyn Store>>,
}

/// Variables in which starters count the tasks that they started together. `SLURM_NTASKS` is not one:
/// a batch script has it too.
const TASK_COUNTS: [&str; 6] = [
    "FARSPAN_SIZE",
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "JSM_NAMESPACE_SIZE",
    "PALS_LOCAL_SIZE",
    "SLURM_STEP_NUM_TASKS",
];

impl Client {
    /// Joins the job that the environment describes; with no starter, a job of one. A process can join
    /// only once.
    pub fn join() -> Result<Self, Error> {
        if env::var_os("PMI_FD").is_some() {
            return pmi1::join();
        }
        if env::var_os("PMIX_RANK").is_some() {
            return pmix::join();
        }
        let count = |variable| Some((variable, env::var(variable).ok()?.parse().ok()?));
        match TASK_COUNTS.into_iter().find_map(count) {
            Some((variable, tasks @ 2..)) => Err(Error::Isolated { variable, tasks }),
            _ => Ok(Client { rank: 0, size: 1, protocol: "none", round: 0, store: None }),
        }
    }

    /// Joins a job through a PMI-1 server at the other end of `socket`.
    pub fn over(
        socket: std::os::unix::net::UnixStream,
        rank: usize,
        size: usize,
    ) -> Result<Self, Error> {
        let store = pmi1::Connection::open(socket, rank)?;
        Ok(Client { rank, size, protocol: "PMI-1", round: 0, store: Some(Box::new(store)) })
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of processes in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The name of the protocol in use.
    pub fn protocol(&self) -> &'static str {
        self.protocol
    }

    /// Gives `value` to every rank and returns every rank's, in rank order. All ranks must call it.
    pub fn all_gather(&mut self, value: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let Some(store) = self.store.as_mut().filter(|_| self.size > 1) else {
            return Ok(vec![value.to_vec()]);
        };
        self.round += 1;
        store.put(self.round, value)?;
        store.fence()?;
        store.get_all(self.round, self.size)
    }

    /// Leaves this rank's counts with its starter, if that is Farspan.
    pub fn report_traffic(&mut self, sent: &[Sent]) -> Result<(), Error> {
        let store = self.store.as_mut().filter(|store| store.is_farspans() && !sent.is_empty());
        store.map_or(Ok(()), |store| store.put(traffic::ROUND, &traffic::encode(sent)))
    }

    /// Waits until every rank has called it.
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.store.as_mut().map_or(Ok(()), |store| store.fence())
    }

    /// Asks the starter to end every rank. The caller should exit next.
    pub fn abort(&mut self, status: i32, message: &str) {
        if let Some(store) = &mut self.store {
            store.abort(status, message);
        }
    }

    /// Tells the starter that this rank is leaving on purpose.
    pub fn finalize(&mut self) -> Result<(), Error> {
        self.store.take().map_or(Ok(()), |mut store| store.finalize())
    }
}
