//! One step on one node: its keeper, its streams and its PMI.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use farspan_plan::Size;
use farspan_pmi::server::Standing;

use super::Node;
use super::keeper::{FromKeeper, Keeper, ToKeeper};
use super::output::Output;
use super::program::Job;
use super::wire_up::{self, WireUp};
use crate::os::{self, Waits};
use crate::protocol::{Delivery, Exit, Launch, Process, RankEnd, Report, Stream};
use crate::signal::SIGKILL;
use crate::{Context, Result, StepId};

pub struct Step {
    id: StepId,
    job: Job,
    keeper: Keeper,
    started: Vec<Process>,
    output: Output,
    wire_up: WireUp,
    /// The pipe to the rank that reads standard input, and what it has yet to take.
    input: Option<File>,
    unfed: VecDeque<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub enum Ready {
    Keeper,
    Output(usize),
    WireUp(wire_up::Ready),
    Input,
}

impl Step {
    pub const FILES_PER_RANK: usize = 7;

    pub fn start(launch: Launch, keeper: Keeper, node: &mut Node) -> Result<Self> {
        let id = launch.step;
        let mut port = || {
            let unused = |port: &std::io::Result<u16>| {
                port.as_ref().map_or(true, |&port| node.ports.insert(port))
            };
            let port = std::iter::repeat_with(os::free_port).take(1000).find(unused);
            port.unwrap_or(Err(ErrorKind::AddrInUse.into())).cannot(|| "find a free port")
        };
        let head_port = launch.head_port.map_or_else(&mut port, Ok)?;
        let ports = launch
            .ranks
            .iter()
            .map(|_| (0..launch.spec.ports).map(|_| port()).collect())
            .collect::<Result<_>>()?;
        if launch.head_port.is_none() {
            node.report(id, Report::HeadPort(head_port));
        }
        let wire_up = WireUp::new(&launch, node)?;
        let job = Job { launch, head_port, ports, pmix_port: wire_up.pmix_port() };
        let output = Output::new(&job, node)?;
        keeper.send(&ToKeeper::Start(Box::new(job.clone())));
        Ok(Self {
            id,
            job,
            keeper,
            started: Vec::new(),
            output,
            wire_up,
            input: None,
            unfed: VecDeque::new(),
        })
    }

    /// The agent's children that work for the step.
    pub fn processes(&self) -> impl Iterator<Item = u32> {
        [self.keeper.pid].into_iter().chain(self.pmix_host())
    }

    pub fn pmix_host(&self) -> Option<u32> {
        self.wire_up.host()
    }

    pub fn open_files(&self) -> usize {
        self.job.launch.ranks.len() * Self::FILES_PER_RANK
    }

    pub fn watch<'a>(&'a self, waits: &mut Waits<'a, super::Ready>) {
        let token = |ready| super::Ready::Step(self.id, ready);
        self.output
            .pipes()
            .for_each(|(index, pipe)| waits.readable(pipe, token(Ready::Output(index))));
        self.wire_up
            .sockets()
            .for_each(|(ready, socket)| waits.readable(socket, token(Ready::WireUp(ready))));
        if let Some(input) = self.input.as_ref().filter(|_| !self.unfed.is_empty()) {
            waits.writable(input.as_fd(), token(Ready::Input));
        }
        waits.readable(self.keeper.socket.as_fd(), token(Ready::Keeper));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.output.deadline()
    }

    pub fn tick(&mut self, now: Instant, node: &mut Node) {
        self.output.tick(now, node);
    }

    pub fn signal(&self, delivery: Delivery) {
        self.keeper.send(&ToKeeper::Signal(delivery));
    }

    pub fn consumed(&mut self, bytes: u32) {
        self.output.consumed(bytes);
    }

    pub fn release(&mut self, all: &[u8], node: &mut Node) {
        self.wire_up.release(all, node);
    }

    pub fn input(&mut self, bytes: &[u8], node: &mut Node) {
        self.unfed.push_back(bytes.into());
        self.feed(node);
    }

    fn feed(&mut self, node: &mut Node) {
        while let (Some(input), Some(bytes)) = (&mut self.input, self.unfed.front_mut()) {
            match input.write(bytes) {
                Ok(count @ 1..) if count == bytes.len() => {
                    self.unfed.pop_front();
                    node.report(self.id, Report::InputTaken);
                }
                Ok(count @ 1..) => drop(bytes.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // The input has ended, or the rank has stopped reading it.
                _ => self.input = None,
            }
        }
    }

    /// Once the step has no processes, says whether its keeper can be used again.
    ///
    /// `alone` is whether this is the only step on the node.
    pub fn serve(&mut self, ready: Ready, alone: bool, node: &mut Node) -> Option<bool> {
        match ready {
            Ready::Output(index) => self.output.serve(index, node),
            Ready::WireUp(ready) => self.wire_up.serve(ready, &self.job, self.keeper.pid, node),
            Ready::Input => self.feed(node),
            Ready::Keeper => loop {
                match self.keeper.receive() {
                    Ok(None) => break,
                    Ok(Some((FromKeeper::Spawned { rank, pid }, files))) => {
                        self.spawned(rank, pid, files, node)
                    }
                    Ok(Some((FromKeeper::Ended { rank, exit, peak }, _))) => {
                        self.ended(rank, exit, peak, alone, node)
                    }
                    Ok(Some((FromKeeper::Empty { stuck }, _))) => return Some(!stuck),
                    Err(_) => {
                        let cause = node
                            .memory
                            .claim()
                            .map_or("", |_| " because the node ran out of memory");
                        node.report(
                            self.id,
                            Report::Failed(format!("the parent of the ranks was killed{cause}")),
                        );
                        return Some(false);
                    }
                }
            },
        }
        None
    }

    fn spawned(&mut self, rank: u32, pid: u32, files: Vec<OwnedFd>, node: &mut Node) {
        let mut files = files.into_iter();
        let (Some(out), Some(err), Some(pmi)) = (files.next(), files.next(), files.next()) else {
            return node.report(
                self.id,
                Report::Failed("the agent has run out of open files; raise `ulimit -Hn`".into()),
            );
        };
        self.output.add(rank, Stream::Out, out);
        self.output.add(rank, Stream::Err, err);
        self.wire_up.add(rank, pmi);
        if let Some(input) = files.next() {
            let _ = os::set_nonblocking(&input);
            self.input = Some(input.into());
        }
        self.started.push(Process { rank, pid, ports: self.job.ports[self.started.len()].clone() });
        if self.started.len() == self.job.ports.len() {
            node.report(self.id, Report::Started(self.started.clone()));
        }
    }

    fn ended(&mut self, rank: u32, exit: Exit, peak: Size, alone: bool, node: &mut Node) {
        let standing = self.wire_up.last_standing(rank, node);
        let suspect = match exit {
            // 137 is a script that reports its child's death.
            Exit::Signal(SIGKILL) | Exit::Code(137) | Exit::CpuLimit(_) => true,
            Exit::Code(code) => code != 0 && alone,
            _ => false,
        };
        let out_of_memory = if suspect { node.memory.claim() } else { None };
        let (joined, finalised) = (standing != Standing::Absent, standing == Standing::Finished);
        let traffic = self.wire_up.traffic(rank);
        let end = RankEnd { rank, exit, peak, out_of_memory, joined, finalised, traffic };
        node.report(self.id, Report::RankEnded(end));
    }

    pub fn finish(mut self, node: &mut Node) -> Keeper {
        self.output.drain(node);
        let head_port = self.job.launch.head_port.is_none().then_some(&self.job.head_port);
        for port in self.job.ports.iter().flatten().chain(head_port) {
            node.ports.remove(port);
        }
        node.report(self.id, Report::Done);
        self.keeper
    }
}
