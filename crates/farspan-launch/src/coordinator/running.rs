//! A step from its launch on: its parts, and what their agents report.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_plan::{Plan, Size, hostlist};

use super::barrier::Barrier;
use super::queue::Scope;
use super::{AgentId, Alarm, ClientId, Coordinator, Effect};
use crate::outcome::more_memory;
use crate::protocol::{
    ATTACHED_LOG, Chunk, Launch, Notice, Placed, Process, Receipt, Report, Throttled, ToAgent,
};
use crate::record::{Event, Tally};
use crate::{Cause, Error, Outcome, StepId};

/// The most output of a step that is on its way to the reader, however slow that is.
const IN_FLIGHT: u32 = 12 << 20;

/// The ranks that one agent runs.
#[derive(Default)]
pub struct Part {
    /// `None` while a direct step waits for it.
    pub agent: Option<AgentId>,
    /// The position of its node in the plan, and of its ranks in that node's.
    pub node: usize,
    pub ranks: Range<usize>,
    pub launched: bool,
    pub done: bool,
    processes: Vec<Process>,
    /// The sum of its ranks' peaks.
    held: Size,
}

#[derive(Default)]
pub struct Running {
    pub plan: Plan,
    pub parts: Vec<Part>,
    /// The steps that it has started.
    pub inner: Option<Scope>,
    pub verdict: Option<Outcome>,
    /// Whether the starter of a direct step has yet to end.
    pub starter_running: bool,
    /// The signal that it is being stopped with.
    pub stopping: Option<i32>,
    /// The least time that its ranks have been given to stop in.
    pub grace: Option<Duration>,
    /// Where each agent's part is in `parts`.
    pub part_of: std::collections::HashMap<AgentId, usize>,
    parts_started: usize,
    pub parts_done: usize,
    /// Whether any rank has joined PMI, and the first that succeeded without doing so.
    pub joined: bool,
    pub absentee: Option<u32>,
    pub barrier: Barrier,
    /// Whether its agents have failed to reach each other.
    pub unrelayed: bool,
    /// Whether its clients have been told that a node is throttled.
    throttled: bool,
    pub peak: Size,
    traffic: Tally,
    logged: usize,
    pub alarms: Vec<(Instant, Alarm)>,
}

impl Running {
    pub fn is_on(&self, agent: AgentId) -> bool {
        self.part_of.get(&agent).is_some_and(|&part| !self.parts[part].done)
    }

    /// The host of the part that an agent runs.
    pub fn host_of(&self, agent: AgentId) -> String {
        self.plan.nodes[self.parts[self.part_of[&agent]].node].share.name.clone()
    }

    pub fn is_ending(&self) -> bool {
        self.stopping.is_some() || self.parts_done == self.parts.len()
    }

    pub fn assign(&mut self, part: usize, agent: AgentId) {
        self.parts[part].agent = Some(agent);
        self.part_of.insert(agent, part);
    }

    pub fn is_staffed(&self) -> bool {
        self.part_of.len() == self.parts.len()
    }

    pub fn node_of(&self, rank: u32) -> &farspan_plan::NodePlan {
        &self.plan.nodes[self.plan.nodes.partition_point(|node| node.ranks[0].rank <= rank) - 1]
    }

    fn size(&self) -> u32 {
        self.plan.nodes.last().and_then(|node| node.ranks.last()).map_or(0, |last| last.rank + 1)
    }

    /// The record's entry for its end.
    pub fn ending(&self, outcome: Outcome, detached: bool) -> Event {
        let nodes = self.parts.chunk_by(|a, b| a.node == b.node).filter(|_| self.size() > 1);
        Event::Ended {
            outcome,
            peak: self.peak,
            peaks: nodes.map(|parts| Size(parts.iter().map(|part| part.held.0).sum())).collect(),
            traffic: self.traffic.traffic(self.size()),
            truncated: !detached && self.logged > ATTACHED_LOG,
        }
    }

    pub fn active_agents(&self) -> Vec<AgentId> {
        self.parts
            .iter()
            .filter(|part| part.launched && !part.done)
            .filter_map(|part| part.agent)
            .collect()
    }
}

impl Coordinator {
    pub(super) fn running(&mut self, id: StepId) -> Option<&mut Running> {
        self.steps.get_mut(&id)?.running.as_mut()
    }

    pub(super) fn launch(&mut self, id: StepId, plan: Plan) {
        let spec = Arc::clone(&self.steps[&id].spec);
        let mut running = Running { starter_running: spec.direct, ..Running::default() };
        for (node, placed) in plan.nodes.iter().enumerate() {
            if spec.direct {
                running.parts.extend((0..placed.ranks.len()).map(|rank| Part {
                    node,
                    ranks: rank..rank + 1,
                    ..Part::default()
                }));
            } else {
                running.parts.push(Part { node, ranks: 0..placed.ranks.len(), ..Part::default() });
                running.assign(node, self.agent_of[&placed.share.name]);
            }
        }
        let limit = spec.time.map(|time| self.now + time);
        let warn = spec.warning.zip(limit.into_iter().chain(self.end).min());
        if let (Some(_), None, Some(owner)) = (spec.warning, warn, self.steps[&id].owner) {
            let remark =
                "there is no time limit, so the ranks will get no warning; set one with --time";
            self.tell(owner, Notice::Remark(remark.into()));
        }
        running.alarms.extend(limit.map(|at| (at, Alarm::Limit(Some(id)))));
        running
            .alarms
            .extend(warn.map(|(warning, end)| (warning.due(self.now, end), Alarm::Warn(Some(id)))));
        running.alarms.extend(
            spec.direct.then_some((self.now + self.setup.start_timeout, Alarm::Guests(id))),
        );
        self.alarms.extend(&running.alarms);
        self.effects.extend(spec.direct.then(|| Effect::StartRanks(id, plan.clone())));
        running.plan = plan;
        self.steps.get_mut(&id).expect("the step is queued").running = Some(running);
        if !spec.direct {
            self.launch_parts(id, None);
        }
    }

    /// The head part goes first and chooses the rendezvous port, and the others follow with it.
    pub(super) fn launch_parts(&mut self, id: StepId, head_port: Option<u16>) {
        let Some(step) = self.steps.get_mut(&id) else { return };
        let Some(running) = step.running.as_mut().filter(|running| running.stopping.is_none())
        else {
            return;
        };
        let (nodes, count) = (&running.plan.nodes, running.parts.len());
        let wanted = if head_port.is_some() { 1..count } else { 0..1 };
        if wanted.is_empty() {
            return;
        }
        let hosts = hostlist::compress(nodes.iter().map(|node| &node.share.name));
        let counts = hostlist::compress_counts(
            &nodes.iter().map(|node| node.ranks.len() as u32).collect::<Vec<_>>(),
        );
        let head_address = &self.setup.addresses[self.agent_of[&nodes[0].share.name]];
        let least_node_memory =
            nodes.iter().map(|node| node.share.usable).min().unwrap_or_default();
        for part in &mut running.parts[wanted] {
            let node = &nodes[part.node];
            let launch = Launch {
                step: id,
                spec: Arc::clone(&step.spec),
                hosts: hosts.clone(),
                counts: counts.clone(),
                node_rank: part.node as u32,
                head_address: head_address.clone(),
                head_port,
                ranks: node.ranks[part.ranks.clone()].to_vec(),
                bound: node.unbound.is_none(),
                node_memory: node.share.usable,
                least_node_memory,
                window: (IN_FLIGHT / count as u32).clamp(16 << 10, 512 << 10),
            };
            part.launched = true;
            self.effects.extend(
                part.agent.map(|agent| Effect::Agent(agent, ToAgent::Launch(Box::new(launch)))),
            );
        }
    }

    /// Throttled ranks look hung, so the clients of a node's steps are told why, once each.
    pub fn throttled(&mut self, agent: AgentId, Throttled { used, limit }: Throttled) {
        let more = more_memory(limit, self.setup.scheduled);
        let mut told = std::collections::HashSet::new();
        for id in self.steps_on(agent) {
            let Some(running) = self.running(id).filter(|running| !running.throttled) else {
                continue;
            };
            running.throttled = true;
            let remark = format!(
                "processes on {} are using {used} of memory. Past {limit} the kernel there slows them \
                 to a crawl instead of killing them. {more}, or keep each rank within its FARSPAN_MEMORY",
                running.host_of(agent)
            );
            let step = &self.steps[&id];
            let clients =
                step.owner.iter().chain(&step.watchers).filter(|&&client| told.insert(client));
            self.effects.extend(
                clients.map(|&client| Effect::Client(client, Notice::Remark(remark.clone()))),
            );
        }
    }

    pub fn report(&mut self, agent: AgentId, id: StepId, report: Report) {
        let Some(running) = self.running(id).filter(|running| running.is_on(agent)) else { return };
        let part = running.part_of[&agent];
        let receipt = |bytes| (bytes > 0).then_some(Receipt { step: id, agent, bytes });
        match report {
            Report::HeadPort(port) => self.launch_parts(id, Some(port)),
            Report::Started(processes) => {
                running.parts[part].processes = processes;
                running.parts_started += 1;
                if let Some(placed) = self.placed(id) {
                    self.effects
                        .push(Effect::Record(Some(id), Event::Started { nodes: placed.clone() }));
                    self.announce(id, Notice::Started(id, placed));
                }
            }
            Report::Output(chunk, billed) => self.output(id, chunk, receipt(billed)),
            Report::Loaded(load, billed) => {
                self.pass_on(id, Notice::Loaded(id, load, receipt(billed)), receipt(billed))
            }
            Report::InputTaken => self.steps[&id]
                .owner
                .into_iter()
                .for_each(|owner| self.tell(owner, Notice::InputTaken(id))),
            Report::Joined => {
                running.joined = true;
                self.check_attendance(id);
            }
            Report::Fence(bytes) => self.fence(id, bytes),
            Report::Holds(ticket) => self.holds(id, agent, ticket),
            Report::Unreached(why) => self.unreached(id, agent, &why),
            Report::Aborted { rank, status, predicate } => {
                self.fail(id, self.culprit(id, rank).did(Cause::Exited, status, &predicate))
            }
            Report::RankEnded(mut end) => {
                running.parts[part].held.0 += end.peak.0;
                if let Some(traffic) = end.traffic.take() {
                    running.traffic.add(running.size(), traffic.sent);
                }
                self.rank_ended(id, end)
            }
            Report::Failed(why) => {
                let host = running.host_of(agent);
                let failure = Outcome::from(Error::failure(format!("on {host}: {why}")));
                self.fail(id, Outcome { host: Some(host), ..failure });
            }
            Report::Done => self.part_done(id, agent),
        }
    }

    /// Where a step's ranks are, once all are running.
    fn placed(&self, id: StepId) -> Option<Vec<Placed>> {
        let running = self
            .steps
            .get(&id)?
            .running
            .as_ref()
            .filter(|running| running.parts_started == running.parts.len())?;
        let node = |parts: &[Part]| {
            let share = &running.plan.nodes[parts[0].node].share;
            Placed {
                host: share.name.clone(),
                address: self.setup.addresses[self.agent_of[&share.name]].clone(),
                memory: share.usable,
                ranks: parts.iter().flat_map(|part| part.processes.clone()).collect(),
            }
        };
        Some(running.parts.chunk_by(|a, b| a.node == b.node).map(node).collect())
    }

    pub(super) fn watch(&mut self, client: ClientId, id: StepId) {
        let Some(step) = self.steps.get_mut(&id) else {
            return self.tell(client, Notice::Unknown(id));
        };
        if step.owner != Some(client) && !step.watchers.contains(&client) {
            step.watchers.push(client);
        }
        self.placed(id)
            .into_iter()
            .for_each(|placed| self.tell(client, Notice::Started(id, placed)));
    }

    pub(super) fn announce(&mut self, id: StepId, notice: Notice) {
        let step = &self.steps[&id];
        self.effects.extend(
            step.owner
                .iter()
                .chain(&step.watchers)
                .map(|&client| Effect::Client(client, notice.clone())),
        );
    }

    fn output(&mut self, id: StepId, chunk: Chunk, receipt: Option<Receipt>) {
        let Some(step) = self.steps.get_mut(&id) else { return };
        let Some(running) = &mut step.running else { return };
        let kept = if step.spec.detached {
            usize::MAX
        } else {
            ATTACHED_LOG.saturating_sub(running.logged)
        };
        running.logged += chunk.bytes.len();
        if kept > 0 {
            let bytes = chunk.bytes[..chunk.bytes.len().min(kept)].to_vec();
            self.effects.push(Effect::Log(id, Chunk { bytes, ..chunk }));
        }
        self.pass_on(id, Notice::Output(id, chunk, receipt), receipt);
    }

    /// Output goes to the step's client, who returns the receipt. With no client, that is done here.
    fn pass_on(&mut self, id: StepId, output: Notice, receipt: Option<Receipt>) {
        match (self.steps[&id].owner, receipt) {
            (Some(owner), _) => self.tell(owner, output),
            (None, Some(receipt)) => {
                self.command(receipt.agent, ToAgent::Consumed(id, receipt.bytes))
            }
            (None, None) => {}
        }
    }

    pub(super) fn input(&mut self, id: StepId, bytes: Vec<u8>) {
        let Some(step) = self.steps.get(&id) else { return };
        let Some((running, rank)) = step.running.as_ref().zip(step.spec.input) else { return };
        let has_rank = |part: &&Part| {
            running.plan.nodes[part.node].ranks[part.ranks.clone()]
                .iter()
                .any(|plan| plan.rank == rank)
        };
        if let Some(agent) = running.parts.iter().find(has_rank).and_then(|part| part.agent) {
            self.command(agent, ToAgent::Input(id, bytes));
        }
    }
}
