//! Ends a PMI barrier, which gives every node what all ranks put in.
//!
//! Sent from here, that would grow as the square of the job. So a large one goes to a few agents,
//! and each agent that has it is fetched from by one more at a time, which doubles their number in
//! each round. If any cannot fetch it, the rest get it from here after all.

use std::collections::{HashMap, VecDeque};

use super::{AgentId, Coordinator, Effect};
use crate::StepId;
use crate::protocol::{Notice, Relay, ToAgent};

/// Up to this many bytes in all, sending them is faster than the agents' handshakes.
const SENT_DIRECTLY: usize = 8 << 20;
/// How many agents get a large barrier from the coordinator.
const SEEDS: usize = 4;

#[derive(Default)]
pub struct Barrier {
    arrived: usize,
    bytes: Vec<u8>,
    spread: Option<Spread>,
}

/// A barrier on its way from agent to agent.
struct Spread {
    bytes: Vec<u8>,
    waiting: VecDeque<AgentId>,
    /// Agents that are getting it, each with the ticket of the one that it comes from.
    getting: HashMap<AgentId, Option<String>>,
    holders: Vec<AgentId>,
}

impl Barrier {
    /// Tells the agents that are passing it on, if any are, to stop.
    pub fn call_off(&mut self, id: StepId) -> Option<Effect> {
        let Spread { mut holders, getting, .. } = self.spread.take()?;
        holders.extend(getting.keys());
        Some(Effect::Agents(holders, ToAgent::Barrier(id, Relay::Forget)))
    }
}

impl Coordinator {
    /// All of one part's ranks have reached the barrier.
    pub(super) fn fence(&mut self, id: StepId, bytes: Vec<u8>) {
        let may_relay = self.setup.relays && !self.steps[&id].spec.direct;
        let Some(running) = self.running(id) else { return };
        running.barrier.arrived += 1;
        running.barrier.bytes.extend(bytes);
        if running.barrier.arrived < running.parts.len() {
            return;
        }
        let (bytes, mut agents) =
            (std::mem::take(&mut running.barrier).bytes, running.active_agents());
        let large = agents.len() > 2 * SEEDS && bytes.len() * agents.len() > SENT_DIRECTLY;
        let order = if large && may_relay && !running.unrelayed {
            running.barrier.spread = Some(Spread {
                bytes: bytes.clone(),
                waiting: agents.split_off(SEEDS).into(),
                getting: agents.iter().map(|&seed| (seed, None)).collect(),
                holders: Vec::new(),
            });
            Relay::Seed(bytes)
        } else {
            Relay::Release(bytes)
        };
        self.effects.push(Effect::Agents(agents, ToAgent::Barrier(id, order)));
    }

    /// An agent has the barrier, and with a ticket can be fetched from.
    pub(super) fn holds(&mut self, id: StepId, agent: AgentId, ticket: Option<String>) {
        let Some(spread) = self.running(id).and_then(|running| running.barrier.spread.as_mut())
        else {
            return;
        };
        let Some(source) = spread.getting.remove(&agent) else { return };
        spread.holders.push(agent);
        let mut fetches = Vec::new();
        for ticket in source.into_iter().chain(ticket) {
            let Some(next) = spread.waiting.pop_front() else { break };
            spread.getting.insert(next, Some(ticket.clone()));
            fetches.push(Effect::Agent(next, ToAgent::Barrier(id, Relay::Fetch(ticket))));
        }
        let over = spread.getting.is_empty();
        self.effects.extend(fetches);
        if over {
            self.end_spread(id);
        }
    }

    /// An agent could not fetch the barrier. The step's later ones do not try again.
    pub(super) fn unreached(&mut self, id: StepId, agent: AgentId, why: &str) {
        let Some(running) = self.running(id).filter(|running| running.barrier.spread.is_some())
        else {
            return;
        };
        running.unrelayed = true;
        let (host, ending) = (running.host_of(agent), running.is_ending());
        if let Some(owner) = self.steps[&id].owner.filter(|_| !ending) {
            let remark = format!(
                "{host} cannot reach another of the step's nodes ({why}), which slows the start \
                 of a large job; if a firewall is in the way, set `ports` to a range that it admits"
            );
            self.tell(owner, Notice::Remark(remark));
        }
        self.end_spread(id);
    }

    /// Whoever is not known to have the barrier gets it from here.
    fn end_spread(&mut self, id: StepId) {
        let Some(Spread { bytes, waiting, getting, holders }) =
            self.running(id).and_then(|running| running.barrier.spread.take())
        else {
            return;
        };
        self.effects.push(Effect::Agents(holders, ToAgent::Barrier(id, Relay::Forget)));
        let rest: Vec<AgentId> = getting.into_keys().chain(waiting).collect();
        if !rest.is_empty() {
            self.effects.push(Effect::Agents(rest, ToAgent::Barrier(id, Relay::Release(bytes))));
        }
    }
}
