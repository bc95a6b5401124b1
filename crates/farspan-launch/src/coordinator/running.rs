//! A step from its launch to its end.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_plan::{Plan, Sharing, Size, hostlist};

use super::queue::Scope;
use super::{AgentId, Alarm, ClientId, Coordinator, Effect, stopped_from_outside};
use crate::outcome::Culprit;
use crate::protocol::{
    ATTACHED_LOG, Chunk, Delivery, Exit, Launch, Notice, Placed, Process, RankEnd, Receipt, Report,
    Route, ToAgent,
};
use crate::record::{Event, Tally};
use crate::signal::SIGTERM;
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
    launched: bool,
    done: bool,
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
    stopping: Option<i32>,
    /// Where each agent's part is in `parts`.
    part_of: std::collections::HashMap<AgentId, usize>,
    parts_started: usize,
    parts_done: usize,
    /// Whether any rank has joined PMI, and the first that succeeded without doing so.
    joined: bool,
    absentee: Option<u32>,
    fence: (usize, Vec<u8>),
    peak: Size,
    traffic: Tally,
    logged: usize,
    alarms: Vec<(Instant, Alarm)>,
}

impl Running {
    pub fn is_on(&self, agent: AgentId) -> bool {
        self.part_of.get(&agent).is_some_and(|&part| !self.parts[part].done)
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

    fn node_of(&self, rank: u32) -> &farspan_plan::NodePlan {
        &self.plan.nodes[self.plan.nodes.partition_point(|node| node.ranks[0].rank <= rank) - 1]
    }

    fn size(&self) -> u32 {
        self.plan.nodes.last().and_then(|node| node.ranks.last()).map_or(0, |last| last.rank + 1)
    }

    /// The record's entry for its end.
    fn ending(&self, outcome: Outcome, detached: bool) -> Event {
        let nodes = self.parts.chunk_by(|a, b| a.node == b.node).filter(|_| self.size() > 1);
        Event::Ended {
            outcome,
            peak: self.peak,
            peaks: nodes.map(|parts| Size(parts.iter().map(|part| part.held.0).sum())).collect(),
            traffic: self.traffic.traffic(self.size()),
            truncated: !detached && self.logged > ATTACHED_LOG,
        }
    }

    fn active_agents(&self) -> Vec<AgentId> {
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
                window: (IN_FLIGHT / count as u32).clamp(16 << 10, 2 << 20),
            };
            part.launched = true;
            self.effects.extend(
                part.agent.map(|agent| Effect::Agent(agent, ToAgent::Launch(Box::new(launch)))),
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
            Report::Fence(bytes) => {
                running.fence.0 += 1;
                running.fence.1.extend(bytes);
                if running.fence.0 == running.parts.len() {
                    let (_, all) = std::mem::take(&mut running.fence);
                    running
                        .active_agents()
                        .into_iter()
                        .for_each(|agent| self.command(agent, ToAgent::Release(id, all.clone())));
                }
            }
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
                let host = running.plan.nodes[running.parts[part].node].share.name.clone();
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

    fn announce(&mut self, id: StepId, notice: Notice) {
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

    fn culprit(&self, id: StepId, rank: u32) -> Culprit<'_> {
        let step = &self.steps[&id];
        let host = step.running.as_ref().map_or("", |running| &running.node_of(rank).share.name);
        Culprit { rank, host, program: step.spec.program_of(rank).argv[0].display().to_string() }
    }

    fn rank_ended(&mut self, id: StepId, end: RankEnd) {
        let Some(running) = self.running(id) else { return };
        running.peak = running.peak.max(end.peak);
        let (stopping, offered) = (running.stopping, running.node_of(end.rank).ranks[0].memory);
        let culprit = self.culprit(id, end.rank);
        let failure = match (culprit.ended(&end.exit), &end.out_of_memory, stopping) {
            (Some(failure), Some(kill), _) => Some(culprit.out_of_memory(
                failure.status,
                kill,
                offered,
                end.peak,
                self.setup.scheduled,
            )),
            (_, _, Some(signal)) if matches!(end.exit, Exit::Signal(_)) => {
                Some(stopped_from_outside(signal))
            }
            (None, _, None) if self.steps[&id].spec.lasting => Some(culprit.did(
                Cause::Exited,
                1,
                "exited with status 0, though it was to run until stopped",
            )),
            (None, _, None) if end.joined && !end.finalised => Some(culprit.did(
                Cause::Exited,
                1,
                "exited without finalising (MPI_Finalize), which would leave the others waiting",
            )),
            (failure, ..) => failure,
        };
        let Some(running) = self.running(id) else { return };
        match failure {
            // A rank that sees its peer vanish may be heard of before the kill that caused it.
            Some(failure) if failure.cause == Cause::OutOfMemory => {
                running
                    .verdict
                    .take_if(|verdict| matches!(verdict.cause, Cause::Exited | Cause::Signalled));
                self.fail(id, failure);
            }
            // Ranks that were told to stop keep all of the time that they were given.
            Some(failure) if stopping.is_some() => drop(running.verdict.get_or_insert(failure)),
            Some(failure) => self.fail(id, failure),
            None if !end.joined && stopping.is_none() => {
                running.absentee.get_or_insert(end.rank);
                self.check_attendance(id);
            }
            None => {}
        }
    }

    /// Ranks that have joined PMI wait at its barrier for all the others.
    fn check_attendance(&mut self, id: StepId) {
        if let Some(rank) =
            self.running(id).filter(|running| running.joined).and_then(|running| running.absentee)
        {
            let predicate =
                "exited without joining the others (MPI_Init), which would leave them waiting";
            self.fail(id, self.culprit(id, rank).did(Cause::Exited, 1, predicate));
        }
    }

    pub(super) fn signal(&mut self, id: StepId, signal: i32, route: Route) {
        let agents = self.running(id).map(|running| running.active_agents()).unwrap_or_default();
        agents.into_iter().for_each(|agent| {
            self.command(agent, ToAgent::Signal(id, Delivery { signal, route, grace: None }))
        });
    }

    /// Without an `outcome`, a step that has started ends as its ranks do.
    pub(super) fn stop(&mut self, id: StepId, delivery: Delivery, outcome: Option<Outcome>) {
        let Some(step) = self.steps.get_mut(&id) else { return };
        let Some(running) = &mut step.running else {
            return self.end(id, outcome.unwrap_or(stopped_from_outside(delivery.signal)));
        };
        running.stopping.get_or_insert(delivery.signal);
        let never_launched = running.parts.iter_mut().filter(|part| !part.launched && !part.done);
        let dropped = never_launched.map(|part| part.done = true).count();
        running.parts_done += dropped;
        let outcome = outcome.or((dropped > 0).then(|| stopped_from_outside(delivery.signal)));
        running.verdict = running.verdict.take().or(outcome);
        running
            .active_agents()
            .into_iter()
            .for_each(|agent| self.command(agent, ToAgent::Signal(id, delivery)));
        if dropped > 0 {
            self.settle(id);
        }
    }

    pub(super) fn part_done(&mut self, id: StepId, agent: AgentId) {
        if let Some(running) = self.running(id).filter(|running| running.is_on(agent)) {
            running.parts[running.part_of[&agent]].done = true;
            running.parts_done += 1;
            self.settle(id);
        }
    }

    /// Ends a step whose ranks are gone, once nothing else is using its share.
    pub(super) fn settle(&mut self, id: StepId) {
        let Some(running) =
            self.running(id).filter(|running| running.parts_done == running.parts.len())
        else {
            return;
        };
        if running.inner.as_ref().is_some_and(|inner| inner.members > 0) {
            let children = self.steps_where(|step| {
                step.spec.parent == Some(id)
                    && step.running.as_ref().is_none_or(|running| running.verdict.is_none())
            });
            let outcome = Outcome::cancelled(
                SIGTERM,
                format!("stopped because step {}, which started it, ended", self.step_name(id)),
            );
            children.into_iter().for_each(|child| self.fail(child, outcome.clone()));
        } else if running.starter_running {
            self.effects.push(Effect::EndRanks(id));
        } else {
            let outcome = running.verdict.take().unwrap_or_else(Outcome::success);
            self.end(id, self.blame_time_limit(outcome));
        }
    }

    /// PBS and LSF stop a job at its limit with a signal, and give the reason only afterwards.
    /// LSF's first is SIGUSR2, and its last comes ten minutes later.
    fn blame_time_limit(&self, outcome: Outcome) -> Outcome {
        let (early, late) = (Duration::from_secs(3), Duration::from_secs(660));
        let due = self.end.is_some_and(|end| end < self.now + early && self.now < end + late);
        let signal = i32::from(outcome.status) - 128;
        let sent = [libc::SIGTERM, libc::SIGKILL, libc::SIGUSR2].contains(&signal);
        let outside =
            || outcome.cause == Cause::Signalled || outcome == stopped_from_outside(signal);
        if self.setup.scheduled && due && sent && outside() {
            Outcome::time_limit(None)
        } else {
            outcome
        }
    }

    fn end(&mut self, id: StepId, outcome: Outcome) {
        let parent = self.steps[&id].spec.parent;
        self.remove(id, outcome);
        self.admit(parent);
        parent.into_iter().for_each(|parent| self.settle(parent));
    }

    /// Records a step's end, tells those who care, and frees what it had.
    pub(super) fn remove(&mut self, id: StepId, outcome: Outcome) {
        let step = &self.steps[&id];
        let never_ran = Running::default();
        let ending = step.running.as_ref().unwrap_or(&never_ran);
        let ending = ending.ending(outcome.clone(), step.spec.detached);
        self.effects.push(Effect::Record(Some(id), ending));
        self.announce(id, Notice::Ended(id, outcome));
        let step = self.steps.remove(&id).expect("the step is known");
        if let Some(attached) = step.owner.and_then(|owner| self.clients.get_mut(&owner)) {
            attached.remove(&id);
        }
        for alarm in step.running.iter().flat_map(|running| &running.alarms) {
            self.alarms.remove(alarm);
        }
        let scope = self.scope(step.spec.parent).expect("a parent outlives its steps");
        scope.members -= 1;
        if let (Some(running), Sharing::Disjoint) = (step.running, step.spec.sharing) {
            scope.ledger.give_back(&running.plan);
        }
    }
}
