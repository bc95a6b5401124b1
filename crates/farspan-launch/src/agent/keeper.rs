//! A keeper: the parent and subreaper of one step's ranks on one node.
//!
//! Whatever a step starts, daemons included, stays beneath its keeper, so it can all be ended
//! without cgroups and without touching another step. Keeper and agent each clean up if the other
//! is killed. A keeper is forked once and used for step after step.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use farspan_plan::Size;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::program::{self, Job};
use super::rank_environment::NodeFacts;
use crate::os::{self, Reaped, Signals, Waits};
use crate::protocol::{Delivery, Exit, Route, Welcome};
use crate::signal::{SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2};
use crate::{Context, Result};

/// How long processes have after SIGTERM when their agent, or the last of their ranks, has gone.
pub const ORPHAN_GRACE: Duration = Duration::from_secs(1);
/// How long helpers such as `tee` have to finish by themselves after the last rank.
const LINGER: Duration = Duration::from_millis(200);
/// A process that survives SIGKILL this long is stuck in the kernel, and is left to it.
const STUCK: Duration = Duration::from_secs(10);
/// Signals this close together that came by different routes are one signal.
const SAME_SIGNAL: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub enum ToKeeper {
    /// For a keeper that was forked before its agent had this.
    Welcome(Box<Welcome>),
    Start(Box<Job>),
    Signal(Delivery),
}

#[derive(Serialize, Deserialize)]
pub enum FromKeeper {
    /// Comes with the rank's standard output, its standard error, its PMI socket, and its
    /// standard input if it reads the caller's.
    Spawned {
        rank: u32,
        pid: u32,
    },
    Ended {
        rank: u32,
        exit: Exit,
        peak: Size,
    },
    /// The step has no process left, unless one is `stuck`.
    Empty {
        stuck: bool,
    },
}

pub fn send(socket: &UnixStream, message: &impl Serialize, files: &[BorrowedFd]) -> io::Result<()> {
    os::send_with_files(socket, &postcard::to_vec(message).map_err(io::Error::other)?, files)
}

pub fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
    match os::receive_with_files(socket) {
        Ok((bytes, files)) => {
            Ok(Some((postcard::from_bytes(&bytes).map_err(io::Error::other)?, files)))
        }
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error),
    }
}

/// The agent's handle on a keeper.
pub struct Keeper {
    pub pid: u32,
    pub socket: UnixStream,
}

impl Keeper {
    pub fn fork(facts: &mut NodeFacts) -> Result<Self> {
        let mut fork = || {
            let (socket, theirs) = UnixStream::pair()?;
            os::fork(theirs.as_raw_fd(), || keep(&theirs, facts)).map(|pid| Self { pid, socket })
        };
        fork().cannot(|| "start a process (see `ulimit -u`)")
    }

    /// A keeper that has died is noticed when its socket is read.
    pub fn send(&self, order: &ToKeeper) {
        let _ = send(&self.socket, order, &[]);
    }

    pub fn receive(&self) -> io::Result<Option<(FromKeeper, Vec<OwnedFd>)>> {
        receive(&self.socket)
    }
}

fn keep(socket: &UnixStream, facts: &mut NodeFacts) {
    let Ok(signals) = Signals::watch() else { return };
    os::adopt_orphans();
    // Under another name it outlives `pkill -9 farspan`, and cleans up.
    let _ = rustix::thread::set_name(c"step-keeper");
    let _ = rustix::process::setrlimit(rustix::process::Resource::Nofile, facts.open_files);
    // Ranks inherit this, so that the kernel kills one of them and the agent lives to explain.
    let _ = std::fs::write("/proc/self/oom_score_adj", "500");
    let (mut tree, mut orphaned) = (None::<Tree>, false);
    while !orphaned || tree.is_some() {
        let mut waits = Waits::new();
        waits.readable(signals.as_fd(), ());
        if !orphaned {
            waits.readable(socket.as_fd(), ());
        }
        let alarm = tree.as_ref().and_then(Tree::alarm);
        waits.wait(alarm.map(|alarm| alarm.saturating_duration_since(Instant::now())));

        while let Some(signal) = signals.next() {
            if let (Some(tree), SIGTERM | SIGUSR1 | SIGUSR2) = (&mut tree, signal) {
                tree.deliver(Delivery { signal, route: Route::Everyone, grace: None });
            }
        }
        let order = if orphaned { Ok(None) } else { receive(socket) };
        match (order, &mut tree) {
            (Ok(None), _) | (Ok(Some((ToKeeper::Signal(_), _))), None) => {}
            (Ok(Some((ToKeeper::Signal(delivery), _))), Some(tree)) => tree.deliver(delivery),
            (Ok(Some((ToKeeper::Welcome(welcome), _))), _) => facts.learn(*welcome),
            (Ok(Some((ToKeeper::Start(job), _))), _) => {
                tree = Some(Tree::start(&job, facts, socket))
            }
            (Err(_), tree) => {
                orphaned = true;
                let stop =
                    Delivery { signal: SIGTERM, route: Route::Agent, grace: Some(ORPHAN_GRACE) };
                tree.iter_mut().for_each(|tree| tree.deliver(stop));
            }
        }
        if let Some(stuck) = tree.as_mut().and_then(|tree| tree.advance(socket)) {
            let _ = send(socket, &FromKeeper::Empty { stuck }, &[]);
            tree.take().into_iter().for_each(|tree| tree.remove_shared_memory());
        }
    }
}

/// The processes of one step.
#[derive(Default)]
struct Tree {
    /// Ranks that are running, by process id.
    ranks: HashMap<u32, u32>,
    /// Processes that died by a signal.
    killed: Vec<u32>,
    /// For each signal, how often it has come by each route lately, and when last.
    recent: HashMap<i32, ([u32; 4], Instant)>,
    /// The rank under a debugger. SIGINT is for it alone.
    debugged: Option<u32>,
    stopping: bool,
    terminated: bool,
    terminate_at: Option<Instant>,
    kill_at: Option<Instant>,
}

impl Tree {
    fn start(job: &Job, facts: &NodeFacts, socket: &UnixStream) -> Self {
        let mut tree = Self { debugged: job.launch.spec.debug, ..Self::default() };
        for (index, plan) in job.launch.ranks.iter().enumerate() {
            let rank = plan.rank;
            match program::start(job, index, facts) {
                Ok((pid, files)) => {
                    tree.ranks.insert(pid, rank);
                    let files: Vec<BorrowedFd> = files.iter().map(AsFd::as_fd).collect();
                    let _ = send(socket, &FromKeeper::Spawned { rank, pid }, &files);
                }
                Err(error) => {
                    let _ = send(
                        socket,
                        &FromKeeper::Ended { rank, exit: Exit::NotStarted(error), peak: Size(0) },
                        &[],
                    );
                    break;
                }
            }
        }
        tree
    }

    /// Whether a signal is new, and not a copy of one that has come by another route.
    fn is_new(&mut self, signal: i32, route: Route) -> bool {
        let (counts, last) = self.recent.entry(signal).or_insert(([0; 4], Instant::now()));
        if std::mem::replace(last, Instant::now()).elapsed() > SAME_SIGNAL {
            *counts = [0; 4];
        }
        let delivered = counts.iter().copied().max().unwrap_or(0);
        counts[route as usize] += 1;
        counts[route as usize] > delivered
    }

    fn deliver(&mut self, Delivery { signal, route, grace }: Delivery) {
        let new = self.is_new(signal, route) && route != Route::Everyone;
        match grace {
            None if new => {
                let meant =
                    |rank: u32| signal != SIGINT || self.debugged.is_none_or(|only| only == rank);
                self.ranks
                    .iter()
                    .filter(|(_, rank)| meant(**rank))
                    .for_each(|(&pid, _)| os::kill(pid, signal));
            }
            None => {}
            Some(grace) => {
                if !std::mem::replace(&mut self.stopping, true) {
                    self.terminated = signal == SIGTERM;
                    if new {
                        signal_all(signal);
                    }
                }
                self.kill_within(grace);
            }
        }
    }

    fn kill_within(&mut self, grace: Duration) {
        let deadline = Instant::now() + grace;
        self.kill_at = Some(self.kill_at.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    fn alarm(&self) -> Option<Instant> {
        // Killing is repeated, in case a process forked while the others were being found.
        let again = Instant::now() + Duration::from_millis(50);
        let kill_at = self.kill_at.map(|at| if at <= Instant::now() { again } else { at });
        self.terminate_at.filter(|_| !self.terminated).into_iter().chain(kill_at).min()
    }

    /// Reaps, and acts on the timers. Once the tree is finished with, says whether any of it is stuck.
    fn advance(&mut self, socket: &UnixStream) -> Option<bool> {
        loop {
            match os::reap() {
                Reaped::NoChildren => return Some(false),
                Reaped::AllRunning => break,
                Reaped::Child(pid, status, peak, cpu_limit) => {
                    self.killed.extend(status.signal().map(|_| pid));
                    if let Some(rank) = self.ranks.remove(&pid) {
                        let signal =
                            cpu_limit.map(Exit::CpuLimit).or(status.signal().map(Exit::Signal));
                        let exit = signal.unwrap_or(Exit::Code(os::shell_status(status)));
                        let _ = send(socket, &FromKeeper::Ended { rank, exit, peak }, &[]);
                    }
                }
            }
        }
        let now = Instant::now();
        if self.ranks.is_empty()
            && !self.terminated
            && *self.terminate_at.get_or_insert(now + LINGER) <= now
        {
            self.terminated = true;
            signal_all(SIGTERM);
            self.kill_within(ORPHAN_GRACE);
        }
        let overdue = now.checked_duration_since(self.kill_at?)?;
        signal_all(SIGKILL);
        (overdue > STUCK).then_some(true)
    }

    /// libfabric's shm provider names its files `PID:UID:N`, and only a clean exit removes them.
    fn remove_shared_memory(&self) {
        if self.killed.is_empty() {
            return;
        }
        for entry in std::fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
            let name = entry.file_name();
            let theirs = |pid: &u32| {
                name.to_string_lossy().starts_with(&format!("{pid}:{}:", os::user_id()))
            };
            if self.killed.iter().any(theirs) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }
}

/// Signals every process of the step, and wakes those that are stopped so that they can act on it.
fn signal_all(signal: i32) {
    for pid in os::descendants(std::process::id(), &[]) {
        os::kill(pid, signal);
        os::kill(pid, libc::SIGCONT);
    }
}
