//! Thousands of simulated agents in one process, to load a real coordinator.
//!
//! Each has a connection and a handshake of its own, and starts no process. What its ranks are
//! said to do goes by the step's command:
//!
//! | Command | Each rank |
//! |---|---|
//! | `echo` | writes its number |
//! | `fence BYTES` | gives so many bytes to a barrier, and fails unless it gets everyone's |
//! | `abort` | aborts the job, and waits to be stopped |
//! | `sleep` | waits to be stopped |
//! | anything else | succeeds |

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use farspan_host::Resources;
use farspan_plan::budget::Limits;
use farspan_plan::{Node, Size, hostlist};
use farspan_site::starter::TICKET_VARIABLE;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use super::relay::{Arrival, Relays};
use crate::net::{Frame, Link, Ticket};
use crate::protocol::{
    Chunk, Exit, FromAgent, Greeting, Hello, Launch, Process, RankEnd, Report, Stream, ToAgent,
    Welcome,
};
use crate::{Context, Error, Result, StepId, os};

const CPUS: u32 = 50;
const BOTH: Interest = Interest::READABLE.add(Interest::WRITABLE);

/// The latest barrier to be passed on, of which the whole crowd keeps one copy.
type Shared = Option<(Vec<u8>, Frame)>;

struct Simulated {
    link: Link,
    welcome: Welcome,
    relays: Relays,
    /// Steps whose ranks are waiting, with the bytes that they expect from a barrier.
    waiting: HashMap<StepId, (Launch, usize)>,
}

/// Serves as each of `hosts`, which is a list as Hydra takes it, until the coordinator hangs up.
pub fn run(hosts: &str) -> Result<()> {
    let ticket = Ticket::decode(&std::env::var(TICKET_VARIABLE).unwrap_or_default());
    let ticket = ticket.filter(|ticket| !ticket.addresses.is_empty());
    let ticket = ticket.ok_or(Error::usage("a crowd is started by `farspan run`, not by hand"))?;
    let names = hosts.split(',').filter_map(|host| host.split(':').next());
    let _ = os::allow_open_files(u64::MAX);
    serve(&ticket, names).cannot(|| "simulate the agents")
}

fn serve<'a>(ticket: &Ticket, names: impl Iterator<Item = &'a str>) -> io::Result<()> {
    let (mut poll, mut agents) = (Poll::new()?, HashMap::new());
    for (number, name) in names.enumerate() {
        let agent = Simulated::call(ticket, name)?;
        let socket = agent.link.input().as_raw_fd();
        poll.registry().register(&mut SourceFd(&socket), Token(number), BOTH)?;
        agents.insert(Token(number), agent);
    }
    let (mut events, mut barrier) = (Events::with_capacity(256), None);
    while !agents.is_empty() {
        let _ = poll.poll(&mut events, None);
        for token in events.iter().map(|event| event.token()) {
            let Some(agent) = agents.get_mut(&token) else { continue };
            if agent.serve(&mut barrier).is_err() {
                agents.remove(&token);
                continue;
            }
            for (file, _) in agent.relays.files() {
                // Most are registered already.
                let _ = poll.registry().register(&mut SourceFd(&file.as_raw_fd()), token, BOTH);
            }
        }
    }
    Ok(())
}

impl Simulated {
    fn call(ticket: &Ticket, name: &str) -> io::Result<Self> {
        let stream = os::start_connecting(SocketAddr::new(ticket.addresses[0], ticket.port))?;
        let mut link = Link::encrypted(stream, &ticket.secret, true)?;
        let resources = Resources {
            cpus: Node::anonymous_cpus(CPUS),
            parallelism: CPUS,
            memory: Limits { physical: Size::mib(256 << 10), ..Limits::default() },
            ..Resources::default()
        };
        let hello = Hello { hostname: name.into(), resources, ..Hello::default() };
        link.greet(&Greeting::Agent(Box::new(hello)));
        let (welcome, relays, waiting) = Default::default();
        link.flush().map(|()| Self { link, welcome, relays, waiting })
    }

    fn serve(&mut self, barrier: &mut Shared) -> io::Result<()> {
        while self.link.fill()? {
            while let Some(order) = self.link.receive()? {
                match order {
                    ToAgent::Welcome(welcome) => self.welcome = *welcome,
                    ToAgent::Launch(launch) => self.launch(*launch),
                    ToAgent::Signal(step, delivery) => {
                        self.end(step, |_| Exit::Signal(delivery.signal))
                    }
                    ToAgent::Barrier(step, order) => {
                        let arrival = self.relays.obey(step, order, &mut self.link);
                        arrival.into_iter().for_each(|arrival| self.release(arrival, barrier));
                    }
                    ToAgent::Heartbeat => self.link.send(&FromAgent::Heartbeat),
                    _ => {}
                }
            }
        }
        for arrival in self.relays.advance(&mut self.link) {
            self.release(arrival, barrier);
        }
        self.link.flush()
    }

    fn release(&mut self, arrival: Arrival, shared: &mut Shared) {
        if arrival.to_hold {
            shared.take_if(|(bytes, _)| *bytes != arrival.bytes);
            let (_, frame) = shared.get_or_insert_with(|| (arrival.bytes.clone(), arrival.frame()));
            self.relays.hold(arrival.step, frame.clone(), &self.welcome, &mut self.link);
        }
        self.end(arrival.step, |expected| Exit::Code((arrival.bytes.len() != expected).into()));
        self.link.trim();
    }

    fn launch(&mut self, launch: Launch) {
        let (step, words) = (launch.step, launch.spec.words());
        let mut report = |report| self.link.send(&FromAgent::Step(step, report));
        let ranks = || launch.ranks.iter().map(|plan| plan.rank);
        if launch.head_port.is_none() {
            report(Report::HeadPort(1));
        }
        report(Report::Started(
            ranks().map(|rank| Process { rank, pid: 1, ports: Vec::new() }).collect(),
        ));
        let each: usize = words.get(1).and_then(|bytes| bytes.parse().ok()).unwrap_or(0);
        match words[0].as_str() {
            "echo" => ranks().for_each(|rank| {
                let bytes = format!("{rank}\n").into_bytes();
                report(Report::Output(Chunk { rank, stream: Stream::Out, bytes, last: false }, 0))
            }),
            "fence" => report(Report::Fence(vec![0; each * launch.ranks.len()])),
            "abort" => ranks().for_each(|rank| {
                report(Report::Aborted { rank, status: 3, predicate: "aborted the job".into() })
            }),
            _ => {}
        }
        let size: u32 = hostlist::expand_counts(&launch.counts).unwrap_or_default().iter().sum();
        self.waiting.insert(step, (launch, each * size as usize));
        if !["fence", "abort", "sleep"].contains(&words[0].as_str()) {
            self.end(step, |_| Exit::Code(0));
        }
    }

    fn end(&mut self, step: StepId, exit: impl Fn(usize) -> Exit) {
        let Some((launch, expected)) = self.waiting.remove(&step) else { return };
        for plan in launch.ranks {
            let end = RankEnd::new(plan.rank, exit(expected), Size::mib(1));
            self.link.send(&FromAgent::Step(step, Report::RankEnded(end)));
        }
        self.link.send(&FromAgent::Step(step, Report::Done));
    }
}
