//! Where every task stands, and what the pool's notices do to that.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ffi::OsString;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_launch::signal::SIGTERM;
use farspan_launch::{Cause, Error, Notice, Order, Outcome, Result, Sender, StepId, StepSpec};
use farspan_plan::{Ledger, Node, Sharing};

use super::report::log_name;
use super::service::Phase;
use super::{Event, Policy, Shard, Standing, Tally};
use crate::directory::{Directory, Mark};
use crate::flow::Flow;
use crate::resume::{self, Horizon, Plan};
use crate::task::{Kind, Task};

/// A member; or a step or a service, which has one.
#[derive(Default, Clone)]
pub struct Unit {
    pub attempts: u32,
    pub elapsed: Duration,
    pub result: Option<(Standing, Arc<Outcome>)>,
}

pub struct Progress {
    pub units: Vec<Unit>,
    /// Members that have yet to go to the pool.
    pub waiting: VecDeque<usize>,
    /// Members in the order that they ended.
    pub ended: Vec<usize>,
    /// The length of `ended` at which someone wants to be woken.
    pub awaited: usize,
    pub tally: Tally,
    pub began: Option<Instant>,
    /// What its steps inherit from this process.
    pub template: Arc<StepSpec>,
    /// Whether it is known to fit beside the services that are running.
    pub fits: Option<bool>,
    /// Whether each program that it has started runs in direct mode.
    pub direct: HashMap<OsString, bool>,
    /// The rest is for services.
    pub phase: Phase,
    pub dependants: Vec<usize>,
    /// Whether it is to run even when nothing needs it.
    pub held: bool,
}

impl Progress {
    pub fn is_over(&self) -> bool {
        self.ended.len() == self.units.len()
    }

    pub fn has_failed(&self) -> bool {
        self.tally.failed + self.tally.cancelled > 0
    }
}

/// A step that has gone to the pool.
pub struct Flight {
    pub task: usize,
    /// `None` for a service's `ready` or `setup` command.
    pub member: Option<usize>,
    pub started: Option<Instant>,
    /// How it is to end, if it is being stopped.
    pub doom: Option<Arc<Outcome>>,
}

pub struct State {
    pub flow: Flow,
    pub policy: Policy,
    /// `None` once the flow is closed.
    pub directory: Option<Directory>,
    pub sender: Sender,
    pub owns_pool: bool,
    /// The pool's id and its nodes, once it has them.
    pub pool: Option<(String, Ledger)>,
    /// The id of a pool while it is being asked for the enclosing step's share.
    enclosing_id: String,
    pub plans: Vec<Plan>,
    pub tasks: Vec<Progress>,
    pub shards: Vec<Vec<Shard>>,
    /// Tasks that wait for others, those that wait only for room, and services that have not ended.
    pub blocked: BTreeSet<usize>,
    pub runnable: BTreeSet<usize>,
    pub services: BTreeSet<usize>,
    /// How many steps and ensembles have not ended.
    pub open_steps: usize,
    /// Steps that the pool has yet to number, and those that it has.
    pub asked: VecDeque<Flight>,
    pub flights: HashMap<StepId, Flight>,
    /// Services that have started, and need a thread to see when they are ready.
    pub unwatched: Vec<usize>,
    pub events: Vec<Event>,
    pub interruption: Option<Arc<Outcome>>,
    /// The first failure of a service, and of anything else.
    failures: [Option<Outcome>; 2],
    /// Whether a step has ended that was not skipped.
    diverged: bool,
    pub sealed: bool,
    pub closed: bool,
    /// Whether something has happened that tasks, or callers, may be waiting for.
    pub unsettled: bool,
    pub news: bool,
}

impl State {
    pub fn new(
        flow: Flow,
        directory: Directory,
        sender: Sender,
        policy: Policy,
        owns_pool: bool,
    ) -> Self {
        Self {
            flow,
            policy,
            directory: Some(directory),
            sender,
            owns_pool,
            pool: None,
            enclosing_id: String::new(),
            plans: Vec::new(),
            tasks: Vec::new(),
            shards: Vec::new(),
            blocked: BTreeSet::new(),
            runnable: BTreeSet::new(),
            services: BTreeSet::new(),
            open_steps: 0,
            asked: VecDeque::new(),
            flights: HashMap::new(),
            unwatched: Vec::new(),
            events: Vec::new(),
            interruption: None,
            failures: [None, None],
            diverged: false,
            sealed: false,
            closed: false,
            unsettled: false,
            news: false,
        }
    }

    pub fn directory(&mut self) -> Result<&mut Directory> {
        self.directory.as_mut().ok_or_else(|| Error::usage("the pool has been closed"))
    }

    pub fn is_finished(&self) -> bool {
        (self.pool.is_some() || self.interruption.is_some())
            && self.open_steps == 0
            && self.services.is_empty()
    }

    /// A dead service explains the failures around it, even those that were heard of first.
    pub fn outcome(&self) -> Outcome {
        let mut causes =
            self.interruption.as_deref().into_iter().chain(self.failures.iter().flatten());
        causes.next().cloned().unwrap_or_else(Outcome::success)
    }

    pub fn narrate(&mut self, event: impl FnOnce(&Self) -> Event) {
        if self.policy.narrate {
            self.events.push(event(self));
        }
    }

    pub fn add(&mut self, task: Task) -> Result<usize> {
        self.directory()?;
        if let Some(outcome) = &self.interruption {
            return Err(Error::failure(format!("the pool is ending: {}", outcome.message)));
        }
        let (_, ledger) = self.pool.as_ref().ok_or(Error::usage("the pool has no nodes yet"))?;
        crate::fit::check_task(&self.flow, &task, ledger)?;
        let index = self.flow.push(task)?;
        let admitted = self.admit(if self.diverged { Horizon::Diverged } else { Horizon::Growing });
        admitted.map(|()| index).inspect_err(|_| {
            self.flow.pop();
            self.plans.truncate(index);
        })
    }

    /// Takes on the flow's new tasks.
    fn admit(&mut self, horizon: Horizon) -> Result<()> {
        let new = self.tasks.len()..self.flow.tasks.len();
        let mut template = StepSpec::new(Vec::new())?;
        template.parent.take_if(|_| self.owns_pool);
        let template = Arc::new(template);
        let Some(directory) = &mut self.directory else { return Ok(()) };
        resume::plan(&self.flow, &directory.journal, &mut self.plans, horizon);
        let had_set_aside = directory.earlier.is_some();
        for index in new.clone() {
            super::launch::clear_the_way(directory, &self.flow, index, &self.plans[index])?;
        }
        if let Some(earlier) = directory.earlier.as_ref().filter(|_| !had_set_aside) {
            self.events.push(Event::Remark(format!(
                "earlier results have moved to {}",
                earlier.display()
            )));
        }
        for index in new.clone() {
            let task = Arc::clone(&self.flow.tasks[index]);
            let members = task.members.count();
            self.tasks.push(Progress {
                units: vec![Unit::default(); members],
                waiting: (0..members).filter(|&member| !self.plans[index].skip[member]).collect(),
                ended: Vec::new(),
                awaited: usize::MAX,
                tally: Tally { members, ..Tally::default() },
                began: None,
                template: Arc::clone(&template),
                fits: None,
                direct: HashMap::new(),
                phase: Phase::Down,
                dependants: Vec::new(),
                held: true,
            });
            self.shards.push(Vec::new());
            self.blocked.insert(index);
            match task.kind {
                Kind::Service => drop(self.services.insert(index)),
                _ => self.open_steps += 1,
            }
            for &service in &task.needs {
                self.tasks[service].dependants.push(index);
                self.tasks[service].held &= horizon != Horizon::Whole;
            }
            if let Some(service) = self.plans[index].refills {
                self.events.push(Event::Remark(format!(
                    "all of {} runs again, because {} starts without what was written to it; \
                     a service that keeps its data in its directory can say persistent = true",
                    task.name, self.flow.tasks[service].name
                )));
            }
            let success = Arc::new(Outcome::success());
            for member in 0..members {
                if self.plans[index].skip[member] {
                    self.conclude(index, member, Standing::Skipped, Arc::clone(&success));
                }
            }
        }
        self.unsettled = true;
        Ok(())
    }

    /// A flow that is itself in a step has only that step's share, which a plan for all of it shows.
    fn described(&mut self, id: String, nodes: Vec<Node>) {
        match StepSpec::new(vec!["true".into()]) {
            Ok(spec) if spec.parent.is_some() && !self.owns_pool => {
                self.enclosing_id = id;
                self.sender
                    .send(Order::Plan(Box::new(StepSpec { sharing: Sharing::Whole, ..spec })));
            }
            _ => self.begin(id, nodes),
        }
    }

    fn begin(&mut self, id: String, nodes: Vec<Node>) {
        self.pool = Some((id, Ledger::new(nodes.clone(), None)));
        self.news = true;
        if self.interruption.is_none()
            && let Err(error) =
                crate::fit::check(&self.flow, nodes).and_then(|()| self.admit(Horizon::Whole))
        {
            self.interrupt(error.into());
        }
    }

    pub fn hear(&mut self, notice: Notice) {
        match notice {
            Notice::Remark(text) => self.events.push(Event::Remark(text)),
            Notice::Described(id, nodes) if self.pool.is_none() => self.described(id, nodes),
            Notice::Planned(plan) => {
                let shares = plan.nodes.into_iter().map(|node| node.share).collect();
                let id = std::mem::take(&mut self.enclosing_id);
                self.begin(id, shares);
            }
            Notice::Refused(error) if self.pool.is_none() => self.interrupt(error.into()),
            Notice::Accepted(step) => {
                let Some(flight) = self.asked.pop_front() else { return };
                flight.doom.iter().for_each(|outcome| self.send_stop(step, outcome));
                self.flights.insert(step, flight);
            }
            Notice::Refused(error) => self
                .asked
                .pop_front()
                .into_iter()
                .for_each(|flight| self.land(flight, error.clone().into())),
            Notice::Started(step, nodes) => {
                let Some(flight) =
                    self.flights.get_mut(&step).filter(|flight| flight.member.is_some())
                else {
                    return;
                };
                let (task, now) = (flight.task, Instant::now());
                flight.started = Some(now);
                self.tasks[task].tally.running += 1;
                if self.tasks[task].began.is_none() {
                    self.tasks[task].began = Some(now);
                    self.narrate(|state| Event::Started(Arc::clone(&state.flow.tasks[task])));
                }
                if self.flow.tasks[task].kind == Kind::Service {
                    self.service_started(task, nodes);
                }
            }
            Notice::Ended(step, outcome) => self
                .flights
                .remove(&step)
                .into_iter()
                .for_each(|flight| self.land(flight, outcome.clone())),
            Notice::Closing(outcome) if !self.closed => self.pool_closing(outcome),
            _ => {}
        }
    }

    pub fn lose_pool(&mut self, outcome: Outcome) {
        if !self.closed {
            self.interrupt(outcome.clone());
        }
        let flights: Vec<Flight> =
            self.flights.drain().map(|(_, flight)| flight).chain(self.asked.drain(..)).collect();
        flights.into_iter().for_each(|flight| self.land(flight, outcome.clone()));
    }

    /// Deals with the end of a step, or with its failure to start.
    pub fn land(&mut self, flight: Flight, mut outcome: Outcome) {
        let (index, task) = (flight.task, Arc::clone(&self.flow.tasks[flight.task]));
        let Some(member) = flight.member else { return self.helper_ended(index, outcome) };
        let progress = &mut self.tasks[index];
        if let Some(started) = flight.started {
            progress.tally.running -= 1;
            progress.units[member].elapsed = started.elapsed();
        }
        progress.tally.elapsed = progress.began.map(|began| began.elapsed()).unwrap_or_default();
        let doomed = flight.doom.filter(|doom| {
            **doom == outcome || (outcome.status != 0 && self.interruption.is_some())
        });
        let name = task.member_name(member);
        if doomed.is_none() && outcome.status != 0 && outcome.cause != Cause::Cancelled {
            let log = log_name(&task, outcome.rank.unwrap_or(0));
            outcome.message += &self.tail(&self.flow.directory.join(&name).join(log));
        }
        let unit = &mut self.tasks[index].units[member];
        unit.attempts += u32::from(flight.started.is_some() || doomed.is_none());
        let attempts = unit.attempts;
        if task.kind == Kind::Service {
            return self.service_ended(index, doomed.unwrap_or_else(|| Arc::new(outcome)));
        }
        self.diverged = true;
        // Ranks that exit cleanly on a scheduler's SIGTERM have not necessarily finished.
        let outcome = match (doomed, &self.interruption) {
            (Some(doom), _) => doom,
            (None, Some(interruption)) if outcome.status == 0 => Arc::clone(interruption),
            (None, None) if outcome.status == 0 => {
                let fingerprint = self.plans[index].fingerprints[member].clone();
                let noted = self
                    .directory()
                    .and_then(|directory| directory.note(&name, Mark::Done, &fingerprint));
                Arc::new(noted.map_or_else(Outcome::from, |()| outcome))
            }
            (None, None)
                if attempts <= task.retries
                    && outcome.cause != Cause::Cancelled
                    && self.may_start(index) =>
            {
                self.narrate(|state| {
                    Event::Retrying(state.report_as(
                        index,
                        member,
                        Standing::Failed,
                        Arc::new(outcome),
                    ))
                });
                self.tasks[index].waiting.push_front(member);
                self.runnable.insert(index);
                return;
            }
            _ => Arc::new(outcome),
        };
        self.finish(index, member, outcome);
    }

    fn may_start(&self, task: usize) -> bool {
        (self.policy.keep_going || self.failures == [None, None])
            && self.flow.tasks[task].needs.iter().all(|&service| self.is_ready(service))
    }

    /// Ends a member that went to the pool.
    pub fn finish(&mut self, index: usize, member: usize, outcome: Arc<Outcome>) {
        self.conclude(index, member, standing(&outcome), Arc::clone(&outcome));
        if self.tasks[index].units[member].attempts > 0 {
            self.narrate(|state| Event::Ended(state.report(index, member)));
        }
        if outcome.status != 0 {
            self.blame(index, member, &outcome);
        }
    }

    /// Notes a failure and, unless the flow is to keep going, starts nothing more.
    pub fn blame(&mut self, index: usize, member: usize, outcome: &Outcome) {
        let task = &self.flow.tasks[index];
        let (name, first) = (task.member_name(member), self.failures == [None, None]);
        let service = task.kind == Kind::Service && (first || outcome.cause != Cause::Cancelled);
        let what =
            format!("{}{name} {}", if service { "service " } else { "" }, standing(outcome).name());
        self.failures[usize::from(!service)].get_or_insert_with(|| Outcome {
            message: format!("{what}: {}", outcome.message),
            ..outcome.clone()
        });
        if first && !self.policy.keep_going {
            self.cancel_all(
                &Arc::new(Outcome::cancelled(SIGTERM, format!("not run, because {what}"))),
                false,
            );
        }
    }

    pub fn conclude(
        &mut self,
        index: usize,
        member: usize,
        standing: Standing,
        outcome: Arc<Outcome>,
    ) {
        let progress = &mut self.tasks[index];
        progress.units[member].result = Some((standing, outcome));
        progress.ended.push(member);
        *match standing {
            Standing::Succeeded => &mut progress.tally.succeeded,
            Standing::Skipped => &mut progress.tally.skipped,
            Standing::Failed => &mut progress.tally.failed,
            Standing::Cancelled => &mut progress.tally.cancelled,
        } += 1;
        if progress.ended.len() >= progress.awaited {
            (progress.awaited, self.news) = (usize::MAX, true);
        }
        if progress.is_over() {
            self.blocked.remove(&index);
            self.runnable.remove(&index);
            if !self.services.remove(&index) {
                self.open_steps -= 1;
            }
            (self.unsettled, self.news) = (true, true);
        }
    }
}

pub fn standing(outcome: &Outcome) -> Standing {
    match (outcome.status, outcome.cause) {
        (0, _) => Standing::Succeeded,
        (_, Cause::Cancelled) => Standing::Cancelled,
        _ => Standing::Failed,
    }
}
