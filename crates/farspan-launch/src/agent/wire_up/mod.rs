//! Connects a step's ranks on this node to its PMI and PMIx services.

mod host;
mod pmix;

use std::collections::{HashMap, HashSet};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use farspan_plan::hostlist;
use farspan_pmi::server::{Action, Service, Standing, World};
pub use host::host_pmix;
use host::{FromHost, ToHost};
use pmix::Pmix;

use super::Node;
use super::program::Job;
use super::rank_environment::{NodeFacts, Variables};
use crate::protocol::{Launch, Report};
use crate::record::{Tally, Traffic};
use crate::{Context, Error, Result, StepId, os};

/// A node's bytes for a barrier start with one of these and their length.
const BY_PMI: u8 = 1;
const BY_PMIX: u8 = 2;

const MIXED: &str = "some ranks joined through PMI, as MPICH does, and others through PMIx, as Open MPI \
                     does; programs of one step must be built with the same MPI";

const ISOLATED: &str = "in direct mode srun gave the ranks no PMI, so each would be a world of one; name one \
                        from `srun --mpi=list`, as in --starter-arg=--mpi=pmix, or use --mpi builtin";

/// Open MPI 5 names its shared memory by 16 bits of a hash of what precedes the `@`, and the number
/// after it. That number keeps a pool's steps apart.
fn world_name(launch: &Launch, pool: &str) -> String {
    format!("{}{pool}-{}@{}", farspan_pmi::OWN_NAMES, launch.step >> 14, (launch.step & 0x3fff) + 1)
}

fn world(launch: &Launch, pool: &str) -> World {
    let ranks_per_node = hostlist::expand_counts(&launch.counts).unwrap_or_default();
    let mut ranks_per_program: Vec<u32> =
        launch.spec.programs.iter().map(|program| program.ranks).collect();
    ranks_per_program.pop();
    ranks_per_program
        .push(ranks_per_node.iter().sum::<u32>().saturating_sub(ranks_per_program.iter().sum()));
    let first = launch.ranks[0].rank;
    let local = first..first + launch.ranks.len() as u32;
    World { name: world_name(launch, pool), local, ranks_per_node, ranks_per_program }
}

/// Sets the variables by which the job's rank number `index` here finds the services.
pub fn describe(variables: &mut Variables, job: &Job, index: usize, facts: &NodeFacts, pmi: RawFd) {
    let (launch, rank) = (&job.launch, job.launch.ranks[index].rank);
    let size: u32 = hostlist::expand_counts(&launch.counts).unwrap_or_default().iter().sum();
    variables.set("PMI_FD", pmi);
    for (names, value) in [
        (["PMI_RANK", "OMPI_COMM_WORLD_RANK"], rank as usize),
        (["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"], size as usize),
        (["MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"], index),
        (["MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"], launch.ranks.len()),
    ] {
        names.into_iter().for_each(|name| variables.set(name, value));
    }
    let name = world_name(launch, &facts.welcome.pool);
    for (name, value) in
        farspan_pmi::server::pmix::variables(&name, &facts.welcome.host, rank, job.pmix_port)
    {
        variables.set(name, value);
    }
    // With any other value, Open MPI 4 does not look for a server, and each rank is a world of one.
    variables.set_for_step("OMPI_MCA_schizo", "ompi");
    // Ranks' addresses travel with the fence, and cannot be fetched one at a time.
    variables.set_for_step("OMPI_MCA_pmix_base_async_modex", "0");
    // MPICH 5 refuses to choose when it is offered both PMI and PMIx.
    variables.set_default("MPIR_CVAR_PMI_VERSION", "1");
    let cpus = launch.ranks.iter().flat_map(|plan| &plan.cpus);
    if !launch.bound && cpus.collect::<HashSet<_>>().len() < launch.ranks.len() {
        variables.set_default("OMPI_MCA_mpi_yield_when_idle", "1");
    }
}

#[derive(Clone, Copy)]
pub enum Ready {
    Pmi(u32),
    PmixCaller,
    PmixHost,
}

pub struct WireUp {
    step: StepId,
    size: u32,
    /// Whether the services are offered only to catch ranks that needed the starter's.
    isolated: bool,
    service: Service,
    sockets: HashMap<u32, UnixStream>,
    pmix: Pmix,
    /// How far the ranks that use PMIx have come.
    by_pmix: HashMap<u32, Standing>,
}

impl WireUp {
    pub fn new(launch: &Launch, node: &Node) -> Result<Self> {
        let world = world(launch, &node.facts.welcome.pool);
        let isolated = world.size() > 1 && node.facts.is_isolated_guest();
        // Other libraries give themselves away by calling the services.
        if isolated && launch.spec.needs_own_starter().is_some() {
            return Err(Error::failure(ISOLATED));
        }
        Ok(Self {
            step: launch.step,
            size: world.size(),
            isolated,
            service: Service::new(world),
            sockets: HashMap::new(),
            pmix: Pmix::offer(node).cannot(|| "listen on the loopback interface for PMIx")?,
            by_pmix: HashMap::new(),
        })
    }

    pub fn pmix_port(&self) -> u16 {
        self.pmix.port
    }

    /// The process that serves PMIx, once there is one.
    pub fn host(&self) -> Option<u32> {
        self.pmix.host().map(|(pid, _)| pid)
    }

    pub fn add(&mut self, rank: u32, socket: OwnedFd) {
        let _ = os::set_nonblocking(&socket);
        self.sockets.insert(rank, socket.into());
    }

    pub fn sockets(&self) -> impl Iterator<Item = (Ready, BorrowedFd<'_>)> {
        let pmi = self.sockets.iter().map(|(&rank, socket)| (Ready::Pmi(rank), socket.as_fd()));
        let host = self.pmix.host().map(|(_, socket)| (Ready::PmixHost, socket));
        pmi.chain(host).chain([(Ready::PmixCaller, self.pmix.listener())])
    }

    /// How far a rank that has ended had come. What it said last may be an abort, which explains it.
    pub fn last_standing(&mut self, rank: u32, node: &mut Node) -> Standing {
        self.serve_pmi(rank, node);
        self.serve_pmix(node);
        match (self.service.standing(rank), self.by_pmix.get(&rank)) {
            (Standing::Joined, _) => Standing::Joined,
            (by_pmi, by_pmix) => by_pmix.copied().unwrap_or(by_pmi),
        }
    }

    /// What a rank that has ended said that it had sent.
    pub fn traffic(&mut self, rank: u32) -> Option<Traffic> {
        let sent = Some(self.service.take_traffic(rank)).filter(|sent| !sent.is_empty())?;
        let mut tally = Tally::default();
        tally
            .add(self.size, sent.iter().map(|sent| (rank, sent.peer, sent.operations, sent.bytes)));
        tally.traffic(self.size)
    }

    pub fn serve(&mut self, ready: Ready, job: &Job, keeper: u32, node: &mut Node) {
        match ready {
            Ready::Pmi(rank) => self.serve_pmi(rank, node),
            Ready::PmixHost => self.serve_pmix(node),
            Ready::PmixCaller => {
                if let Err(error) = self.pmix.accept(job, keeper, node) {
                    node.report(self.step, Report::Failed(error.message));
                }
            }
        }
        if self.is_mixed(job) {
            node.report(self.step, Report::Failed(MIXED.into()));
        }
    }

    /// Whether two ranks here wait in services that the other has never spoken to.
    fn is_mixed(&self, job: &Job) -> bool {
        let only_pmix = |(&rank, &standing): (&u32, &Standing)| {
            standing == Standing::Joined && self.service.standing(rank) == Standing::Absent
        };
        let only_pmi = |rank| {
            self.service.standing(rank) == Standing::Joined && !self.by_pmix.contains_key(&rank)
        };
        self.by_pmix.iter().any(only_pmix)
            && job.launch.ranks.iter().any(|plan| only_pmi(plan.rank))
    }

    fn joined(&self) -> Report {
        if self.isolated { Report::Failed(ISOLATED.into()) } else { Report::Joined }
    }

    fn serve_pmix(&mut self, node: &mut Node) {
        while let Some(news) = self.pmix.receive() {
            match news {
                FromHost::Joined(rank) => {
                    if self.by_pmix.is_empty() {
                        node.report(self.step, self.joined());
                    }
                    self.by_pmix.insert(rank, Standing::Joined);
                }
                FromHost::Finished(rank) => drop(self.by_pmix.insert(rank, Standing::Finished)),
                FromHost::Fence(bytes) => node.report(self.step, fence(BY_PMIX, &bytes)),
                FromHost::Abort(rank, code, message) => {
                    node.report(self.step, aborted(rank, code, &message))
                }
                FromHost::Failed(why) => node.report(self.step, Report::Failed(why)),
            }
        }
    }

    fn serve_pmi(&mut self, rank: u32, node: &mut Node) {
        let Some(mut socket) = self.sockets.get(&rank) else { return };
        let mut bytes = [0; 4096];
        match socket.read(&mut bytes) {
            Ok(count @ 1..) => {
                let actions = self.service.receive(rank, &bytes[..count]);
                self.act(actions, node);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => drop(self.sockets.remove(&rank)),
        }
    }

    pub fn release(&mut self, mut all: &[u8], node: &mut Node) {
        let (by, mut joined) = (all.first().copied(), Vec::new());
        while let Some(([protocol, length @ ..], rest)) = all.split_first_chunk::<5>() {
            if Some(*protocol) != by {
                return node.report(self.step, Report::Failed(MIXED.into()));
            }
            let bytes;
            (bytes, all) = rest.split_at(u32::from_le_bytes(*length) as usize);
            joined.extend_from_slice(bytes);
        }
        if by == Some(BY_PMIX) {
            return self.pmix.send(&ToHost::Release(joined), &[]);
        }
        let actions = self.service.release(&joined);
        self.act(actions, node);
    }

    fn act(&mut self, actions: Vec<Action>, node: &mut Node) {
        for action in actions {
            let report = match action {
                Action::Reply(rank, bytes) => {
                    // A rank reads each reply before it asks again, so only a broken one is full.
                    if self
                        .sockets
                        .get(&rank)
                        .is_some_and(|mut socket| socket.write_all(&bytes).is_err())
                    {
                        self.sockets.remove(&rank);
                    }
                    continue;
                }
                Action::Joined => self.joined(),
                Action::Fence(bytes) => fence(BY_PMI, &bytes),
                Action::Abort(rank, code, message) => aborted(rank, code, &message),
                Action::Violation(rank, what) => Report::Aborted {
                    rank,
                    status: Error::FAILURE,
                    predicate: format!("sent its PMI service {what}"),
                },
            };
            node.report(self.step, report);
        }
    }
}

fn fence(protocol: u8, bytes: &[u8]) -> Report {
    Report::Fence([&[protocol], &(bytes.len() as u32).to_le_bytes()[..], bytes].concat())
}

fn aborted(rank: u32, code: i32, message: &str) -> Report {
    // Open MPI and MPICH 5 always give the same word.
    let message = match message.trim() {
        "" | "N/A" | "abort" => String::new(),
        message => format!(": {message}"),
    };
    // A code such as 256 must not come out as success.
    let status = if code as u8 == 0 && code != 0 { 1 } else { code as u8 };
    Report::Aborted {
        rank,
        status,
        predicate: format!("aborted the job with code {code}{message}"),
    }
}
