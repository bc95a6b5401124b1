//! The coordinator's decisions, as a state machine without I/O: orders, reports and the time go
//! in, and [`Effect`]s come out.

mod barrier;
mod direct;
mod ending;
mod queue;
mod running;
#[cfg(test)]
mod tests;

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_plan::{Ledger, Node, Plan};
use queue::Scope;
use running::Running;

use crate::agent::OUTSIDE_GRACE;
use crate::protocol::{Chunk, Delivery, Notice, Order, Route, Target, ToAgent};
use crate::record::Event;
use crate::signal::{SIGKILL, SIGTERM, Warning};
use crate::{Cause, Environment, Outcome, StepId, StepSpec};

/// A node's agent has the node's position in the pool. Agents of direct steps come after those.
pub type AgentId = usize;
pub type ClientId = u64;

#[derive(Debug)]
pub enum Effect {
    Agent(AgentId, ToAgent),
    Agents(Vec<AgentId>, ToAgent),
    Client(ClientId, Notice),
    /// Must be written before any message that comes after it is sent.
    Record(Option<StepId>, Event),
    Log(StepId, Chunk),
    /// Run the starter for a direct step.
    StartRanks(StepId, Plan),
    /// Dismiss the agents and the starter of a direct step.
    EndRanks(StepId),
}

/// What a pool is, once its agents have reported.
#[derive(Debug, Clone, Default)]
pub struct Setup {
    pub id: String,
    pub nodes: Vec<Node>,
    /// Where other nodes reach each of `nodes`.
    pub addresses: Vec<String>,
    /// The number of ranks of a step that gives no count.
    pub tasks: Option<u32>,
    /// Whether memory is something to ask a scheduler for.
    pub scheduled: bool,
    /// Whether agents may call each other.
    pub relays: bool,
    pub grace: Duration,
    pub start_timeout: Duration,
    /// The time until the pool ends, by whoever's hand.
    pub time_left: Option<Duration>,
    /// The pool's own time limit, where no scheduler enforces it.
    pub limit: Option<Duration>,
    pub warning: Option<Warning>,
}

struct Step {
    spec: Arc<StepSpec>,
    /// The client that it is attached to.
    owner: Option<ClientId>,
    watchers: Vec<ClientId>,
    running: Option<Running>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Alarm {
    Warn(Option<StepId>),
    Limit(Option<StepId>),
    /// The agents of a direct step should have reported by now.
    Guests(StepId),
}

pub struct Coordinator {
    setup: Setup,
    agent_of: HashMap<String, AgentId>,
    lost: BTreeSet<AgentId>,
    root: Scope,
    /// Steps that are queued or running.
    steps: HashMap<StepId, Step>,
    next_step: StepId,
    /// Most steps have the same environment as the one before, and can share it.
    last_environment: Arc<Environment>,
    alarms: BTreeSet<(Instant, Alarm)>,
    now: Instant,
    end: Option<Instant>,
    owner: Option<ClientId>,
    closing: Option<Outcome>,
    finish: Option<Outcome>,
    /// Each client, with the steps that are attached to it.
    clients: HashMap<ClientId, BTreeSet<StepId>>,
    effects: Vec<Effect>,
}

impl Coordinator {
    pub fn new(setup: Setup, now: Instant) -> Self {
        let end = setup.time_left.into_iter().chain(setup.limit).min().map(|left| now + left);
        let warn =
            setup.warning.zip(end).map(|(warning, end)| (warning.due(now, end), Alarm::Warn(None)));
        Self {
            agent_of: setup
                .nodes
                .iter()
                .enumerate()
                .map(|(agent, node)| (node.name.clone(), agent))
                .collect(),
            lost: BTreeSet::new(),
            root: Scope::new(Ledger::new(setup.nodes.clone(), setup.tasks)),
            steps: HashMap::new(),
            next_step: 0,
            last_environment: Arc::default(),
            alarms: setup
                .limit
                .map(|limit| (now + limit, Alarm::Limit(None)))
                .into_iter()
                .chain(warn)
                .collect(),
            now,
            end,
            owner: None,
            closing: None,
            finish: None,
            clients: HashMap::new(),
            effects: Vec::new(),
            setup,
        }
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// The pool's outcome, once it has been told to finish and its last step is gone.
    pub fn finished(&self) -> Option<&Outcome> {
        self.finish.as_ref().filter(|_| self.steps.is_empty())
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    pub fn next_alarm(&self) -> Option<Instant> {
        self.alarms.first().map(|&(at, _)| at)
    }

    /// Sets the clock, which must be done before each batch of input.
    pub fn tick(&mut self, now: Instant) {
        self.now = now;
        while self.next_alarm().is_some_and(|at| at <= now)
            && let Some((_, alarm)) = self.alarms.pop_first()
        {
            let spec = |id| self.steps.get(&id).map(|step| &step.spec);
            match alarm {
                Alarm::Warn(None) => {
                    let signal = self.setup.warning.map_or(0, |warning| warning.signal);
                    self.all_steps()
                        .into_iter()
                        .for_each(|id| self.signal(id, signal, Route::Pool));
                }
                Alarm::Warn(Some(id)) => {
                    let signal =
                        spec(id).and_then(|spec| spec.warning).map_or(0, |warning| warning.signal);
                    self.signal(id, signal, Route::Step);
                }
                Alarm::Limit(None) => {
                    self.close(Outcome::time_limit(self.setup.limit), self.setup.grace)
                }
                Alarm::Limit(Some(id)) => {
                    self.fail(id, Outcome::time_limit(spec(id).and_then(|spec| spec.time)))
                }
                Alarm::Guests(id) => self.guests_overdue(id),
            }
        }
    }

    pub fn order(&mut self, client: ClientId, order: Order) {
        if let Entry::Vacant(newcomer) = self.clients.entry(client) {
            newcomer.insert(BTreeSet::new());
            self.closing
                .clone()
                .into_iter()
                .for_each(|outcome| self.tell(client, Notice::Closing(outcome)));
        }
        match order {
            Order::Start(spec) => self.accept(client, *spec),
            Order::Plan(spec) => {
                let notice = self.preview(&spec).map_or_else(Notice::Refused, Notice::Planned);
                self.tell(client, notice);
            }
            Order::Signal(target, signal) => {
                self.targets(client, target)
                    .into_iter()
                    .for_each(|id| self.signal(id, signal, route(target)));
            }
            Order::Stop(target, signal, outcome) => {
                let grace = match outcome {
                    _ if signal == SIGKILL => Duration::ZERO,
                    Some(_) => self.setup.grace,
                    None => self.setup.grace.max(OUTSIDE_GRACE),
                };
                let delivery = Delivery { signal, route: route(target), grace: Some(grace) };
                self.targets(client, target)
                    .into_iter()
                    .for_each(|id| self.stop(id, delivery, outcome.clone()));
            }
            Order::Input(id, bytes) => self.input(id, bytes),
            Order::Consumed(receipt) => {
                self.command(receipt.agent, ToAgent::Consumed(receipt.step, receipt.bytes))
            }
            Order::Why(id) => {
                self.why(id).into_iter().for_each(|why| self.tell(client, Notice::Waiting(id, why)))
            }
            Order::Watch(id) => self.watch(client, id),
            Order::Describe => self
                .tell(client, Notice::Described(self.setup.id.clone(), self.setup.nodes.clone())),
            Order::Identify => self.tell(client, Notice::Identified(self.setup.id.clone())),
            Order::Own => self.owner = Some(client),
            Order::Close(outcome) => self.close(outcome, self.setup.grace),
            Order::Finish(outcome) => self.finish(outcome),
        }
    }

    pub fn client_left(&mut self, client: ClientId) {
        for id in self.clients.remove(&client).unwrap_or_default().into_iter().rev() {
            self.fail(
                id,
                Outcome::cancelled(SIGTERM, "stopped because the command that started it has gone"),
            );
            if let Some(step) = self.steps.get_mut(&id) {
                step.owner = None;
            }
        }
        if self.owner == Some(client) {
            self.finish(Outcome::abandoned());
        }
    }

    /// An agent has had a signal that means "stop", and has passed it to its ranks.
    pub fn terminated(&mut self, agent: AgentId, signal: i32) {
        let delivery = Delivery { signal, route: Route::Pool, grace: Some(OUTSIDE_GRACE) };
        self.steps_on(agent).into_iter().for_each(|id| self.stop(id, delivery, None));
    }

    /// The scheduler says that it is ending the job, which explains whatever has just died.
    pub fn job_ending(&mut self, outcome: Outcome) {
        for running in self.steps.values_mut().filter_map(|step| step.running.as_mut()) {
            running
                .verdict
                .take_if(|verdict| matches!(verdict.cause, Cause::Signalled | Cause::NodeLost));
        }
        self.close(outcome, OUTSIDE_GRACE);
    }

    pub fn agent_lost(&mut self, agent: AgentId, why: &str) {
        let Some(host) = self.setup.nodes.get(agent).map(|node| node.name.clone()) else {
            return self.guest_lost(agent, why);
        };
        if !self.lost.insert(agent) {
            return;
        }
        let outcome = Outcome::node_lost(&host, why);
        self.effects
            .push(Effect::Record(None, Event::NodeLost { host: host.clone(), why: why.into() }));
        self.lose(&host);
        for id in self.steps_on(agent) {
            self.fail(id, outcome.clone());
            self.part_done(id, agent);
        }
        if self.lost.len() == self.setup.nodes.len() {
            self.close(outcome, self.setup.grace);
        }
        self.admit_everywhere();
    }

    /// A step's output could not be recorded, which for a detached step means that it is lost.
    pub fn log_failed(&mut self, id: StepId, error: &crate::Error) {
        if self.steps.get(&id).is_some_and(|step| step.spec.detached) {
            self.fail(id, error.clone().into());
        }
    }

    /// Stops a step, which ends with `outcome` unless it has failed already.
    pub fn fail(&mut self, id: StepId, outcome: Outcome) {
        self.stop(
            id,
            Delivery { signal: SIGTERM, route: Route::Pool, grace: Some(self.setup.grace) },
            Some(outcome),
        );
    }

    fn close(&mut self, outcome: Outcome, grace: Duration) {
        if self.closing.is_some() {
            return;
        }
        self.closing = Some(outcome.clone());
        let for_steps = match outcome.cause {
            Cause::Cancelled | Cause::TimeLimit | Cause::Failed | Cause::NodeLost => {
                outcome.clone()
            }
            _ => Outcome::cancelled(SIGTERM, "stopped because its pool ended"),
        };
        let delivery = Delivery { signal: SIGTERM, route: Route::Pool, grace: Some(grace) };
        self.all_steps()
            .into_iter()
            .for_each(|id| self.stop(id, delivery, Some(for_steps.clone())));
        let notice = |&client| Effect::Client(client, Notice::Closing(outcome.clone()));
        self.effects.extend(self.clients.keys().map(notice));
    }

    fn finish(&mut self, outcome: Outcome) {
        self.close(outcome.clone(), self.setup.grace);
        self.finish.get_or_insert(outcome);
    }

    /// Newest first, so that stopping them all starts none that was waiting.
    fn steps_where(&self, wanted: impl Fn(&Step) -> bool) -> Vec<StepId> {
        let mut ids: Vec<StepId> =
            self.steps.iter().filter(|(_, step)| wanted(step)).map(|(&id, _)| id).collect();
        ids.sort_unstable_by(|a, b| b.cmp(a));
        ids
    }

    fn all_steps(&self) -> Vec<StepId> {
        self.steps_where(|_| true)
    }

    fn steps_on(&self, agent: AgentId) -> Vec<StepId> {
        self.steps_where(|step| step.running.as_ref().is_some_and(|running| running.is_on(agent)))
    }

    fn targets(&self, client: ClientId, target: Target) -> Vec<StepId> {
        match target {
            Target::Step(id) => vec![id],
            Target::Mine => self.clients[&client].iter().rev().copied().collect(),
            Target::All => self.all_steps(),
        }
    }

    fn tell(&mut self, client: ClientId, notice: Notice) {
        self.effects.push(Effect::Client(client, notice));
    }

    fn command(&mut self, agent: AgentId, order: ToAgent) {
        self.effects.push(Effect::Agent(agent, order));
    }

    fn step_name(&self, id: StepId) -> String {
        format!("{}.{id}", self.setup.id)
    }
}

fn route(target: Target) -> Route {
    if target == Target::All { Route::Pool } else { Route::Step }
}

impl Warning {
    /// When to warn ranks that start `now`. They need a moment to install their handlers.
    fn due(self, now: Instant, end: Instant) -> Instant {
        end.checked_sub(self.before).unwrap_or(now).max(now + Duration::from_secs(1))
    }
}
