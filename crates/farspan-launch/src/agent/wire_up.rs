//! Connects a step's ranks on this node to its PMI service.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use farspan_plan::hostlist;
use farspan_pmi::server::{Action, Service, Standing, World};

use super::Node;
use super::program::Job;
use super::rank_environment::Variables;
use crate::protocol::{Launch, Report};
use crate::{Error, StepId, os};

/// Sets the variables by which the job's rank number `index` here finds the service.
pub fn describe(variables: &mut Variables, job: &Job, index: usize, pmi: RawFd) {
    let size: u32 = hostlist::expand_counts(&job.launch.counts).unwrap_or_default().iter().sum();
    variables.set("PMI_FD", pmi);
    variables.set("PMI_RANK", job.launch.ranks[index].rank);
    variables.set("PMI_SIZE", size);
    variables.set("MPI_LOCALRANKID", index);
    variables.set("MPI_LOCALNRANKS", job.launch.ranks.len());
}

pub struct WireUp {
    step: StepId,
    service: Service,
    sockets: HashMap<u32, UnixStream>,
}

impl WireUp {
    pub fn new(launch: &Launch, node: &Node) -> Self {
        let ranks_per_node = hostlist::expand_counts(&launch.counts).unwrap_or_default();
        let mut ranks_per_program: Vec<u32> =
            launch.spec.programs.iter().map(|program| program.ranks).collect();
        ranks_per_program.pop();
        ranks_per_program.push(
            ranks_per_node.iter().sum::<u32>().saturating_sub(ranks_per_program.iter().sum()),
        );
        let first = launch.ranks[0].rank;
        let world = World {
            name: format!("farspan-{}-{}", node.facts.welcome.pool, launch.step),
            local: first..first + launch.ranks.len() as u32,
            ranks_per_node,
            ranks_per_program,
        };
        Self { step: launch.step, service: Service::new(world), sockets: HashMap::new() }
    }

    pub fn add(&mut self, rank: u32, socket: OwnedFd) {
        let _ = os::set_nonblocking(&socket);
        self.sockets.insert(rank, socket.into());
    }

    pub fn sockets(&self) -> impl Iterator<Item = (u32, BorrowedFd<'_>)> {
        self.sockets.iter().map(|(&rank, socket)| (rank, socket.as_fd()))
    }

    pub fn standing(&self, rank: u32) -> Standing {
        self.service.standing(rank)
    }

    /// Answers what a rank has sent.
    pub fn serve(&mut self, rank: u32, node: &mut Node) {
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

    pub fn release(&mut self, all: &[u8], node: &mut Node) {
        let actions = self.service.release(all);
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
                Action::Joined => Report::Joined,
                Action::Fence(bytes) => Report::Fence(bytes),
                Action::Abort(rank, code, message) => {
                    let message = if message.is_empty() { message } else { format!(": {message}") };
                    // A code such as 256 must not come out as success.
                    let status = if code as u8 == 0 && code != 0 { 1 } else { code as u8 };
                    Report::Aborted {
                        rank,
                        status,
                        predicate: format!("aborted the job with code {code}{message}"),
                    }
                }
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
