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

use crate::net::{Link, Ticket};
use crate::protocol::{
    Chunk, Exit, FromAgent, Greeting, Hello, Launch, Process, RankEnd, Report, Stream, ToAgent,
};
use crate::{Context, Error, Result, StepId, os};

const CPUS: u32 = 50;

struct Simulated {
    link: Link,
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
        let (socket, both) =
            (agent.link.input().as_raw_fd(), Interest::READABLE | Interest::WRITABLE);
        poll.registry().register(&mut SourceFd(&socket), Token(number), both)?;
        agents.insert(Token(number), agent);
    }
    let mut events = Events::with_capacity(256);
    while !agents.is_empty() {
        let _ = poll.poll(&mut events, None);
        for token in events.iter().map(|event| event.token()) {
            if agents.get_mut(&token).is_some_and(|agent| agent.serve().is_err()) {
                agents.remove(&token);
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
        link.flush().map(|()| Self { link, waiting: HashMap::new() })
    }

    fn serve(&mut self) -> io::Result<()> {
        while self.link.fill()? {
            while let Some(order) = self.link.receive()? {
                match order {
                    ToAgent::Launch(launch) => self.launch(*launch),
                    ToAgent::Signal(step, delivery) => {
                        self.end(step, |_| Exit::Signal(delivery.signal))
                    }
                    ToAgent::Release(step, all) => {
                        self.end(step, |expected| Exit::Code((all.len() != expected).into()));
                        self.link.trim();
                    }
                    ToAgent::Heartbeat => self.link.send(&FromAgent::Heartbeat),
                    _ => {}
                }
            }
        }
        self.link.flush()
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
