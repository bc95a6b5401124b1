//! The agent: one process on each node, with one thread, that runs steps for the coordinator.
//!
//! It owns the ranks' pipes and PMI sockets. The ranks themselves are children of a keeper.

mod clients;
mod connect;
mod crowd;
mod keeper;
mod memory;
mod output;
mod program;
mod rank_environment;
mod relay;
mod step;
mod wire_up;

use std::collections::{HashMap, HashSet};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use clients::Clients;
pub use connect::AgentOptions;
use keeper::{Keeper, ToKeeper};
use memory::MemoryWatch;
use rank_environment::NodeFacts;
pub use rank_environment::segment_sizes;
use relay::{Arrival, Relays};
use step::Step;
pub use wire_up::host_pmix;

use crate::net::{HEARTBEAT, Link, Pulse, Unanswered};
use crate::os::{self, Reaped, Signals, Waits};
use crate::protocol::{Delivery, FromAgent, Greeting, Launch, Report, Route, ToAgent};
use crate::signal::{SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2};
use crate::{Context, Result, StepId};

/// How long ranks have after a SIGTERM from outside, which is Slurm's own default.
pub(crate) const OUTSIDE_GRACE: Duration = Duration::from_secs(30);

/// Runs an agent until its coordinator closes the connection or is lost.
///
/// The process must have no other thread.
pub fn run(options: &AgentOptions) -> Result<()> {
    if let AgentOptions::Crowd(hosts) = options {
        return crowd::run(hosts);
    }
    let signals = Signals::take_over().cannot(|| "take over signals")?;
    os::adopt_orphans();
    let (mut link, pulse, hello) = connect::connect(options)?;
    let memory = MemoryWatch::new(&hello.resources.memory);
    let facts = NodeFacts::new(&hello);
    link.greet(&Greeting::Agent(Box::new(hello)));
    let node = Node { link, facts, memory, ports: HashSet::new(), scratch: Vec::new() };
    let mut agent = Agent {
        node,
        pulse,
        signals,
        steps: HashMap::new(),
        idle: Vec::new(),
        single_step: false,
        clients: Clients::default(),
        relays: Relays::default(),
    };
    // The end of the connection is the only way out, and how it ended changes nothing.
    let _ = agent.serve();
    agent.end();
    Ok(())
}

/// What the steps of an agent share.
struct Node {
    link: Link,
    facts: NodeFacts,
    memory: MemoryWatch,
    /// Ports given to running steps, which may not have bound them yet.
    ports: HashSet<u16>,
    scratch: Vec<u8>,
}

impl Node {
    fn report(&mut self, step: StepId, report: Report) {
        self.link.send(&FromAgent::Step(step, report));
    }
}

struct Agent {
    node: Node,
    pulse: Option<Pulse>,
    signals: Signals,
    steps: HashMap<StepId, Step>,
    idle: Vec<Keeper>,
    /// Whether the pool is for one step, whose keeper can then be exiting while its end is reported.
    single_step: bool,
    clients: Clients,
    relays: Relays,
}

#[derive(Clone, Copy)]
enum Ready {
    Signals,
    Coordinator,
    /// Only a reason to wake: everything is flushed, and barriers are passed on, on each turn.
    Wake,
    Clients(clients::Ready),
    Step(StepId, step::Ready),
}

impl Agent {
    fn serve(&mut self) -> std::io::Result<()> {
        let mut next_beat = Instant::now() + HEARTBEAT;
        // The first keeper gets ready while the coordinator waits for the other agents.
        self.node.link.flush()?;
        self.idle.extend(Keeper::fork(&mut self.node.facts).ok());
        loop {
            self.node.link.flush()?;
            let wake = self.steps.values().filter_map(Step::deadline).fold(next_beat, Instant::min);
            for ready in self.waits().wait(Some(wake.saturating_duration_since(Instant::now()))) {
                match ready {
                    Ready::Signals => self.take_signals(),
                    Ready::Coordinator => self.take_orders()?,
                    Ready::Wake => {}
                    Ready::Clients(ready) => self.clients.serve(ready, &mut self.node.link),
                    Ready::Step(id, ready) => self.serve_step(id, ready),
                }
            }
            for arrival in self.relays.advance(&mut self.node.link) {
                self.release(arrival);
            }
            let now = Instant::now();
            self.steps.values_mut().for_each(|step| step.tick(now, &mut self.node));
            self.clients.flush();
            if now >= next_beat {
                next_beat = now + HEARTBEAT;
                if self.pulse.as_ref().is_some_and(|pulse| pulse.is_cut(&Unanswered::default())) {
                    return Ok(());
                }
                if !self.node.link.is_backed_up() {
                    self.node.link.send(&FromAgent::Heartbeat);
                }
                if self.node.link.trim() {
                    os::release_freed_memory();
                }
                self.node.memory.sample();
                if let Some(throttled) = self.node.memory.check_throttling() {
                    self.node.link.send(&FromAgent::Throttled(throttled));
                }
            }
        }
    }

    fn waits(&self) -> Waits<'_, Ready> {
        let mut waits = Waits::new();
        // First, so that a stop from outside is reported ahead of the deaths that it causes.
        waits.readable(self.signals.as_fd(), Ready::Signals);
        waits.readable(self.node.link.input(), Ready::Coordinator);
        if self.node.link.is_backed_up() {
            waits.writable(self.node.link.output(), Ready::Wake);
        }
        for (file, writing) in self.relays.files() {
            if writing {
                waits.writable(file, Ready::Wake)
            } else {
                waits.readable(file, Ready::Wake)
            }
        }
        self.clients.watch(&mut waits);
        self.steps.values().for_each(|step| step.watch(&mut waits));
        waits
    }

    fn take_signals(&mut self) {
        while let Some(signal) = self.signals.next() {
            let grace = match signal {
                SIGUSR1 | SIGUSR2 => None,
                SIGTERM | SIGINT | SIGHUP => {
                    self.node.link.send(&FromAgent::Terminated(signal));
                    Some(OUTSIDE_GRACE)
                }
                libc::SIGCHLD => {
                    while let Reaped::Child(pid, ..) = os::reap() {
                        self.idle.retain(|keeper| keeper.pid != pid);
                    }
                    continue;
                }
                _ => continue,
            };
            self.steps
                .values()
                .for_each(|step| step.signal(Delivery { signal, route: Route::Agent, grace }));
        }
    }

    fn take_orders(&mut self) -> std::io::Result<()> {
        self.node.link.fill()?;
        self.pulse.iter_mut().for_each(Pulse::heard);
        while let Some(order) = self.node.link.receive()? {
            let node = &mut self.node;
            match order {
                ToAgent::Welcome(welcome) => {
                    let news = ToKeeper::Welcome(welcome.clone());
                    self.idle.iter().for_each(|keeper| keeper.send(&news));
                    self.clients.listen(&welcome.pool);
                    node.facts.learn(*welcome);
                }
                ToAgent::Launch(launch) => self.launch(*launch),
                ToAgent::Signal(id, delivery) => {
                    self.steps.get(&id).into_iter().for_each(|step| step.signal(delivery))
                }
                ToAgent::Input(id, bytes) => {
                    self.steps.get_mut(&id).into_iter().for_each(|step| step.input(&bytes, node))
                }
                ToAgent::Consumed(id, bytes) => {
                    self.steps.get_mut(&id).into_iter().for_each(|step| step.consumed(bytes))
                }
                ToAgent::Barrier(id, order) => {
                    let arrival = self.relays.obey(id, order, &mut node.link);
                    arrival.into_iter().for_each(|arrival| self.release(arrival))
                }
                ToAgent::Client(client, notice) => self.clients.tell(client, &notice),
                ToAgent::Heartbeat => {}
            }
        }
        Ok(())
    }

    fn release(&mut self, arrival: Arrival) {
        let node = &mut self.node;
        if arrival.to_hold {
            self.relays.hold(arrival.step, arrival.frame(), &node.facts.welcome, &mut node.link);
            // The next agent can be calling while this one's ranks are answered.
            let _ = node.link.flush();
        }
        if let Some(step) = self.steps.get_mut(&arrival.step) {
            step.release(&arrival.bytes, node);
        }
    }

    fn launch(&mut self, launch: Launch) {
        let id = launch.step;
        self.single_step |= launch.spec.sharing == farspan_plan::Sharing::Whole;
        let files = self.steps.values().map(Step::open_files).sum::<usize>()
            + Step::FILES_PER_RANK * launch.ranks.len();
        let allowed =
            os::allow_open_files((files + self.clients.count() + self.idle.len() + 64) as u64);
        let keeper = allowed
            .map_err(|limit| format!("the limit on open files is {limit}"))
            .cannot(|| {
                format!(
                    "watch {} more ranks (raise `ulimit -Hn`, or use fewer ranks per node)",
                    launch.ranks.len()
                )
            })
            .and_then(|()| self.idle.pop().map_or_else(|| Keeper::fork(&mut self.node.facts), Ok));
        match keeper.and_then(|keeper| Step::start(launch, keeper, &mut self.node)) {
            Ok(step) => drop(self.steps.insert(id, step)),
            Err(error) => {
                self.node.report(id, Report::Failed(error.message));
                self.node.report(id, Report::Done);
            }
        }
    }

    fn serve_step(&mut self, id: StepId, ready: step::Ready) {
        let alone = self.steps.len() == 1;
        let Some(step) = self.steps.get_mut(&id) else { return };
        let Some(reusable) = step.serve(ready, alone, &mut self.node) else { return };
        let Some(step) = self.steps.remove(&id) else { return };
        if !reusable {
            // The PMIx host has yet to remove the step's files.
            self.kill_strays(step.pmix_host());
        }
        let keeper = step.finish(&mut self.node);
        self.idle.extend((reusable && !(alone && self.single_step)).then_some(keeper));
    }

    /// Kills what a keeper has left behind by dying.
    fn kill_strays(&self, spared: Option<u32>) {
        let idle = self.idle.iter().map(|keeper| keeper.pid).chain(spared);
        let spared: Vec<u32> = self.steps.values().flat_map(Step::processes).chain(idle).collect();
        let mut killed = HashSet::new();
        loop {
            let mut fresh = os::descendants(std::process::id(), &spared);
            fresh.retain(|&pid| killed.insert(pid));
            if fresh.is_empty() {
                return;
            }
            fresh.into_iter().for_each(|pid| os::kill(pid, SIGKILL));
        }
    }

    /// A keeper whose socket closes ends its ranks, and then itself.
    fn end(mut self) {
        (self.steps, self.idle, self.clients, self.relays) = Default::default();
        let deadline = Instant::now() + keeper::ORPHAN_GRACE * 2;
        while Instant::now() < deadline {
            match os::reap() {
                Reaped::NoChildren => return,
                Reaped::Child(..) => {}
                Reaped::AllRunning => {
                    let mut waits = Waits::new();
                    waits.readable(self.signals.as_fd(), ());
                    waits.wait(Some(deadline - Instant::now()));
                    while self.signals.next().is_some() {}
                }
            }
        }
        self.kill_strays(None);
    }
}
