//! The I/O around the coordinator: getting nodes, starting agents, connections and the record.

mod allocation;
mod borrow;
pub(crate) mod fleet;
mod guests;
mod helper;
mod hub;
mod muster;
mod queue_watch;
mod serve;

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allocation::Holding;
pub use allocation::hold;
use farspan_plan::{Grant, Node, Sharing, Size};
use farspan_site::starter::Delivery;
use fleet::Fleet;
use hub::{Hub, Input, PeerId};
use serve::Serving;

use crate::coordinator::{Coordinator, Setup};
use crate::net::Link;
use crate::pool::Common;
use crate::protocol::{Notice, Order, ToAgent, Welcome};
use crate::record::{Event, FORMAT, NodeRecord, Opening, Slot, Writer};
use crate::refine::refine;
use crate::{Context, Error, Here, Outcome, PoolOptions, Purpose, Result, site};

/// The file, in a running job's directory, by which its owner can reach it from another machine.
pub(crate) const TICKET_FILE: &str = "ticket";

pub(crate) struct Server {
    options: PoolOptions,
    slot: Slot,
    id: String,
    hub: Hub,
    owner: PeerId,
    common: Arc<Common>,
    record: Writer,
    record_failed: bool,
    holding: Option<Holding>,
    fleet: Fleet,
    /// Whether every agent started and none was lost.
    intact: bool,
    /// What clients have said before the pool was ready.
    deferred: Vec<(PeerId, Input)>,
}

impl Server {
    /// Call this before the process has a second thread, where that can be: a local agent is then
    /// quicker to start.
    pub fn new(
        options: PoolOptions,
        slot: Slot,
        owner: UnixStream,
        common: Arc<Common>,
    ) -> Result<Self> {
        let name = options.lender().map_or(slot.name.clone(), |_| crate::loan::waiting_name(&slot));
        let mut hub = Hub::new(&name).cannot(|| "listen for the pool's clients")?;
        let owner = Link::private(owner, None).and_then(|link| hub.add(link));
        let owner = owner.cannot(|| "make a socket")?;
        let mut fleet = Fleet::default();
        if options.site.is_this_machine() {
            fleet.start_here(&mut hub, &options, &slot)?;
        }
        Ok(Self {
            id: options.batch.as_ref().map_or(slot.name.clone(), |batch| batch.id.clone()),
            record: Writer::new(&slot, options.batch.as_ref().map_or(0, |batch| batch.attempt)),
            options,
            slot,
            hub,
            owner,
            common,
            record_failed: false,
            holding: None,
            fleet,
            intact: false,
            deferred: Vec::new(),
        })
    }

    /// Runs the pool from start to finish.
    pub fn run(mut self) {
        self.open_record();
        if let Some(lender) = self.options.lender() {
            let outcome = self.borrow(lender);
            return self.end(outcome);
        }
        let outcome = match self.start() {
            Ok(coordinator) => Serving::new(&mut self, coordinator).run(),
            Err(error) => {
                self.hub.send(self.owner, &Notice::Closing(error.clone().into()));
                error.into()
            }
        };
        self.end(outcome);
    }

    fn open_record(&mut self) {
        let PoolOptions { purpose, request, site, command, batch, .. } = &self.options;
        let opening = Opening {
            format: FORMAT,
            id: self.id.clone(),
            purpose: *purpose,
            name: request.name.clone(),
            command: command.clone(),
            host: farspan_host::hostname(),
            pid: std::process::id(),
            scheduler: site.scheduler.map(|scheduler| scheduler.name().into()),
            job: site
                .scheduler
                .and_then(|scheduler| scheduler.current_job(&site.here))
                .map(|job| job.id),
            output: batch
                .as_ref()
                .filter(|batch| !batch.is_loan())
                .map(|batch| batch.output.to_string_lossy().into_owned().into()),
        };
        if batch.is_some() {
            // Someone has put a job that had ended back in the queue.
            let _ = std::fs::remove_file(self.slot.directory.join(crate::jobs::VERDICT));
        }
        self.record.record(None, Event::Opened(opening));
    }

    /// A full or read-only home is no reason to stop a job.
    fn flush_record(&mut self) {
        if let Err(error) = self.record.flush_events()
            && !std::mem::replace(&mut self.record_failed, true)
        {
            self.remark(format!("{error}; the job goes on, but `status`, `wait` and `logs` will not know of it (see the `state_dir` setting)"));
        }
    }

    fn remark(&mut self, text: String) {
        self.hub.send(self.owner, &Notice::Remark(text));
    }

    /// Waits while the pool is starting. Clients' orders are kept for later, unless they call it off.
    fn wait_starting(&mut self, deadline: Instant) -> Result<Vec<(PeerId, Input)>> {
        // Not before, so that a slow file system is waited for while the starter works.
        self.flush_record();
        let mut others = Vec::new();
        for (peer, input) in self.hub.wait(Some(deadline)) {
            match input {
                Input::Order(Order::Stop(_, signal, _)) => return Err(Error::interrupted(signal)),
                Input::Order(Order::Close(outcome) | Order::Finish(outcome)) => {
                    return Err(Error { status: outcome.status, message: outcome.message });
                }
                Input::Order(_) => self.deferred.push((peer, input)),
                Input::Closed(why) if self.deferred.iter().any(|(client, _)| *client == peer) => {
                    self.deferred.push((peer, Input::Closed(why)))
                }
                _ => others.push((peer, input)),
            }
        }
        Ok(others)
    }

    fn start(&mut self) -> Result<Coordinator> {
        let limit = self.options.own_time_limit().filter(|_| self.options.purpose == Purpose::Pool);
        let own_job = self.options.batch.is_some() || self.options.site.needs_allocation();
        self.fleet.starter = self.options.site.starter()?;
        if let Some(scheduler) =
            self.options.site.scheduler.filter(|_| self.options.site.needs_allocation())
        {
            self.options.site.here = Here::with(self.allocate(scheduler)?);
        }
        let (site, request) = (self.options.site.clone(), self.options.request.clone());
        self.common.variables.get_or_init(|| site.here.environment().clone());
        let mut allocation = site.allocation()?;
        self.fleet.hosts = site.hosts_for(&allocation, &request.shape)?;
        let (asked, state_dir) = (Instant::now(), self.options.settings.state_dir.clone());
        let first = site.scheduler.filter(|scheduler| scheduler.starter_needs_refining(&site.here));
        if let Some(scheduler) = first {
            refine(scheduler, &site.here, &state_dir, &mut allocation);
        }
        self.fleet.allocation = allocation.clone();
        std::thread::scope(|scope| {
            if let Some(scheduler) = site.scheduler.filter(|_| first.is_none()) {
                let (here, allocation) = (site.here.hurried(), &mut allocation);
                scope.spawn(move || refine(scheduler, &here, &state_dir, allocation));
            }
            self.start_agents()
        })?;
        self.fleet.allocation = allocation;
        self.intact = true;

        let nodes = self.nodes()?;
        for node in 0..nodes.len() {
            let peer = self.fleet.agents[node].as_ref().map_or(0, |(peer, _)| *peer);
            self.hub.send(peer, &ToAgent::Welcome(Box::new(self.welcome(node))));
        }
        let describe = |node: &Node| NodeRecord {
            host: node.name.clone(),
            cpus: node.cpus.len(),
            gpus: node.gpus.len(),
            memory: node.usable,
        };
        self.record.record(None, Event::Ready { nodes: nodes.iter().map(describe).collect() });
        let allocation = &self.fleet.allocation;
        let setup = Setup {
            id: self.id.clone(),
            addresses: (0..nodes.len()).map(|node| self.address(node)).collect(),
            tasks: self.tasks(nodes.len()),
            nodes,
            scheduled: site.scheduler.is_some(),
            relays: self.relays(),
            grace: self.options.settings.grace,
            start_timeout: self.options.settings.start_timeout,
            time_left: allocation
                .time_left
                .or(request.time.filter(|_| own_job))
                .map(|left| left.saturating_sub(asked.elapsed())),
            limit,
            warning: self.options.warning,
        };
        Ok(Coordinator::new(setup, Instant::now()))
    }

    /// The number of ranks for a step that gives no count.
    fn tasks(&self, nodes: usize) -> Option<u32> {
        let (shape, allocation) = (&self.options.request.shape, &self.fleet.allocation);
        let per_node = shape.ranks_per_node.map(|each| each.saturating_mul(nodes as u32));
        shape.ranks.or(per_node).or(allocation.tasks.filter(|_| nodes == allocation.nodes.len()))
    }

    fn nodes(&self) -> Result<Vec<Node>> {
        let fleet = &self.fleet;
        let grants: std::collections::HashMap<&str, &Grant> =
            fleet.allocation.nodes.iter().map(|grant| (grant.name.as_str(), grant)).collect();
        let found = fleet.hosts.iter().zip(fleet.agents.iter().flatten());
        let mut nodes: Vec<Node> = found
            .map(|(host, (_, hello))| site::node(grants[host.as_str()], &hello.resources))
            .collect();
        if self.options.purpose == Purpose::Run {
            return Ok(nodes);
        }
        // A pool has no more memory than it asked for, and room for as many ranks as it asked for.
        let shape = &self.options.request.shape;
        let plan = farspan_plan::place(shape, self.tasks(nodes.len()), &nodes, Sharing::Whole)
            .map_err(Error::usage)?;
        for placed in plan.nodes {
            let node = &mut nodes[placed.index];
            (node.memory, node.usable) = (placed.share.memory.max(Size(1)), placed.share.usable);
            if placed.ranks.len() > node.cpus.len() {
                (node.cpus, node.bindable) =
                    (Node::anonymous_cpus(placed.ranks.len() as u32), false);
            }
        }
        Ok(nodes)
    }

    fn address(&self, node: usize) -> String {
        let address = self.fleet.agents[node].as_ref().and_then(|(_, hello)| hello.address);
        address.map_or("127.0.0.1".into(), |address| address.to_string())
    }

    /// Whether agents may call each other. Those that ssh has started open no port.
    fn relays(&self) -> bool {
        self.fleet.starter.as_ref().is_some_and(|starter| starter.delivery() != Delivery::Streams)
    }

    fn welcome(&self, node: usize) -> Welcome {
        Welcome {
            pool: self.slot.name.clone(),
            id: self.id.clone(),
            host: self.fleet.hosts[node].clone(),
            address: self.address(node),
            ports: self.relays().then(|| self.options.settings.ports.clone()),
            scheduler: self.options.site.scheduler.map(|scheduler| scheduler.name().into()),
            starter_environment: self.fleet.forwarded.clone(),
            restarts: self.options.batch.as_ref().map_or(0, |batch| batch.attempt),
        }
    }

    fn end(mut self, outcome: Outcome) {
        self.record.record(None, Event::Closed { outcome });
        self.flush_record();
        let _ = std::fs::remove_file(self.slot.directory.join(TICKET_FILE));
        self.hub.flush();
        // Clients that agents relay for must hear how their steps ended.
        let deadline = Instant::now() + Duration::from_secs(1);
        while self.hub.is_backed_up() && Instant::now() < deadline {
            self.hub.wait(Some(deadline));
            self.hub.flush();
        }
        self.hub.close_all_but(self.owner);
        self.fleet.wake_starter();
        // A starter goes on waiting for a node that is lost or never started.
        let patience = Duration::from_millis(if self.intact { 10_000 } else { 500 });
        let mut helpers: Vec<_> = self.fleet.runs.iter_mut().map(|run| &mut run.helper).collect();
        if !helper::dismiss(&mut helpers, &mut self.hub, patience)
            && let Some(starter) = &self.fleet.starter
        {
            starter.clean_up(&self.options.site.here.hurried(), &self.fleet.identities());
        }
        self.release();
    }
}
