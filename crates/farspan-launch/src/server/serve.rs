//! Feeds a ready pool's inputs to the coordinator, and carries out its effects.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use farspan_site::scheduler::JobState;

use super::Server;
use super::guests::Guests;
use super::hub::{Input, PeerId};
use crate::coordinator::{AgentId, ClientId, Coordinator, Effect};
use crate::protocol::{FromAgent, Notice, Order, Report, ToAgent};
use crate::{Outcome, Purpose, StepId, jobs};

pub struct Serving<'a> {
    pub server: &'a mut Server,
    pub coordinator: Coordinator,
    pub agent_on: HashMap<PeerId, AgentId>,
    pub guests: HashMap<StepId, Guests>,
    /// The agent that relays for a client, and the client's number there.
    relayed: HashMap<ClientId, (PeerId, u64)>,
    asked_scheduler: Option<Instant>,
}

/// A client that is connected directly has its connection's id, which is far below any of these.
fn relayed_id(agent: PeerId, number: u64) -> ClientId {
    (agent as u64) << 40 | number
}

impl<'a> Serving<'a> {
    pub fn new(server: &'a mut Server, coordinator: Coordinator) -> Self {
        let agent_on =
            server.fleet.agents.iter().flatten().map(|(peer, _)| *peer).zip(0..).collect();
        Self {
            server,
            coordinator,
            agent_on,
            guests: HashMap::new(),
            relayed: HashMap::new(),
            asked_scheduler: None,
        }
    }

    /// Serves until the pool has finished.
    pub fn run(mut self) -> Outcome {
        let mut inputs = std::mem::take(&mut self.server.deferred);
        let mut shared = Instant::now();
        loop {
            let now = Instant::now();
            self.coordinator.tick(now);
            for (peer, input) in inputs {
                let output = matches!(input, Input::Agent(FromAgent::Step(_, Report::Output(..))));
                self.take(peer, input);
                // Output that cannot be kept must fail its step before the next report ends it.
                if output {
                    self.act();
                }
            }
            self.tend_guests();
            self.act();
            if let Some(outcome) = self.coordinator.finished() {
                return outcome.clone();
            }
            if now > shared + Duration::from_secs(1) {
                self.server.record.share();
                shared = now;
            }
            inputs = self.server.hub.wait(self.coordinator.next_alarm());
        }
    }

    fn take(&mut self, peer: PeerId, input: Input) {
        match (input, self.agent_on.get(&peer).copied()) {
            (Input::Order(order), _) => self.order(peer as ClientId, order),
            (Input::Hello(hello), _) => self.guest_arrived(peer, *hello),
            (Input::Agent(FromAgent::Step(step, report)), Some(agent)) => {
                self.coordinator.report(agent, step, report)
            }
            (Input::Agent(FromAgent::Client(number, Some(order))), Some(_)) => {
                self.relayed.insert(relayed_id(peer, number), (peer, number));
                self.order(relayed_id(peer, number), *order);
            }
            (Input::Agent(FromAgent::Client(number, None)), Some(_)) => {
                self.relayed.remove(&relayed_id(peer, number));
                self.coordinator.client_left(relayed_id(peer, number));
            }
            (Input::Agent(FromAgent::Terminated(signal)), Some(agent)) => {
                self.ask_scheduler();
                self.coordinator.terminated(agent, signal);
            }
            (Input::Agent(FromAgent::Throttled(throttled)), Some(agent)) => {
                self.coordinator.throttled(agent, throttled)
            }
            (Input::Closed(why), Some(agent)) => {
                self.agent_on.remove(&peer);
                let standing = agent < self.server.fleet.hosts.len();
                if standing && self.server.options.purpose == Purpose::Pool {
                    self.server.fleet.outlive_loss();
                }
                self.ask_scheduler();
                self.server.intact &= !standing;
                self.coordinator.agent_lost(agent, &self.server.fleet.explain_loss(agent, why));
                for (client, _) in self.relayed.extract_if(|_, (relay, _)| *relay == peer) {
                    self.coordinator.client_left(client);
                }
            }
            (Input::Closed(_), None) => self.coordinator.client_left(peer as ClientId),
            (Input::Readable, _) => {
                // A starter that fills its pipe would block.
                if let Some(run) = self.server.fleet.run_with(peer) {
                    self.server.fleet.runs[run].helper.poll();
                }
            }
            (Input::Agent(_) | Input::Unusable(_), _) => {}
        }
    }

    fn order(&mut self, client: ClientId, order: Order) {
        if matches!(order, Order::Stop(_, _, None)) {
            self.ask_scheduler();
        }
        self.coordinator.order(client, order);
    }

    /// When something outside stops or kills part of the job, the scheduler may know why.
    fn ask_scheduler(&mut self) {
        let site = &self.server.options.site;
        let asked =
            self.asked_scheduler.is_some_and(|when| when.elapsed() < Duration::from_secs(1));
        let Some((scheduler, job)) = site.scheduler.zip(self.server.fleet.allocation.job.as_ref())
        else {
            return;
        };
        if asked || self.coordinator.is_closing() {
            return;
        }
        if let Ok(JobState::Ended { ending, words }) = scheduler.state(&site.here.hurried(), job) {
            self.coordinator.job_ending(jobs::ended_by_scheduler(job, ending, &words));
        }
        self.asked_scheduler = Some(Instant::now());
    }

    /// Nothing is sent until the hub is flushed, which is after the record has been written.
    fn act(&mut self) {
        loop {
            let (effects, mut logged) = (self.coordinator.take_effects(), Vec::new());
            if effects.is_empty() {
                return self.server.flush_record();
            }
            for effect in effects {
                match effect {
                    Effect::Agent(agent, order) => {
                        self.server.hub.send(self.peer_of(agent), &order)
                    }
                    Effect::Agents(agents, order) => {
                        let peers: Vec<_> = agents.into_iter().map(|to| self.peer_of(to)).collect();
                        self.server.hub.broadcast(peers, &order)
                    }
                    Effect::Client(client, output @ Notice::Output(..))
                        if client == self.server.owner as ClientId =>
                    {
                        self.server.common.handed_over().push_back(output);
                        self.server.hub.send(self.server.owner, &Notice::HandedOver);
                    }
                    Effect::Client(client, notice) => match self.relayed.get(&client) {
                        Some(&(relay, number)) => {
                            self.server.hub.send(relay, &ToAgent::Client(number, Box::new(notice)))
                        }
                        None => self.server.hub.send(client as PeerId, &notice),
                    },
                    Effect::Record(step, event) => self.server.record.record(step, event),
                    Effect::Log(step, chunk) => {
                        self.server.record.log(step, &chunk);
                        logged.push(step);
                    }
                    Effect::StartRanks(step, plan) => {
                        if let Err(error) = self.start_ranks(step, &plan) {
                            self.coordinator.starter_ended(step, Some(error));
                        }
                    }
                    Effect::EndRanks(step) => self.end_ranks(step),
                }
            }
            if let Err(error) = self.server.record.flush_output() {
                logged.into_iter().for_each(|step| self.coordinator.log_failed(step, &error));
            }
        }
    }

    fn peer_of(&self, agent: AgentId) -> PeerId {
        let agents = &self.server.fleet.agents;
        agents
            .get(agent)
            .and_then(Option::as_ref)
            .map_or_else(|| agent - agents.len(), |(peer, _)| *peer)
    }
}
