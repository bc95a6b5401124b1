//! Steps that are waiting, and the order in which they start.
//!
//! Each running step has a queue and a ledger of its own for the steps that it starts. Those never
//! wait for anything outside their parent's share, so nesting cannot deadlock.

use std::collections::VecDeque;
use std::sync::Arc;

use farspan_plan::{Ledger, Plan, Sharing, counted, hostlist};

use super::{ClientId, Coordinator, Effect, Step};
use crate::protocol::Notice;
use crate::record::Event;
use crate::{Error, Outcome, Result, StepId, StepSpec, template};

pub struct Scope {
    pub ledger: Ledger,
    /// May still hold steps that were stopped while they waited.
    waiting: VecDeque<StepId>,
    /// How many steps are queued or running in it.
    pub members: usize,
}

impl Scope {
    pub fn new(ledger: Ledger) -> Self {
        Self { ledger, waiting: VecDeque::new(), members: 0 }
    }
}

impl Coordinator {
    /// The pool's scope, or that of a running step.
    pub(super) fn scope(&mut self, parent: Option<StepId>) -> Option<&mut Scope> {
        let Some(parent) = parent else { return Some(&mut self.root) };
        let running = self.steps.get_mut(&parent)?.running.as_mut()?;
        let shares = || running.plan.nodes.iter().map(|node| node.share.clone()).collect();
        Some(running.inner.get_or_insert_with(|| Scope::new(Ledger::new(shares(), None))))
    }

    /// Where a step would go if nothing else ran, or why it never can.
    pub(super) fn preview(&mut self, spec: &StepSpec) -> Result<Plan> {
        spec.check()?;
        if let Some(outcome) = &self.closing {
            return Err(Error::failure(format!(
                "pool {} is ending. {}",
                self.setup.id, outcome.message
            )));
        }
        let stopping = |id| {
            self.steps
                .get(&id)
                .and_then(|step| step.running.as_ref())
                .is_none_or(|running| running.is_ending())
        };
        let whose = match spec.parent {
            Some(parent) if stopping(parent) => {
                return Err(Error::failure(format!(
                    "step {}, which this command is part of, has ended",
                    self.step_name(parent)
                )));
            }
            Some(parent) => format!("step {}, whose share this divides,", self.step_name(parent)),
            None if self.lost.is_empty() => "the job".into(),
            None => format!(
                "the job, which has lost {},",
                hostlist::compress(self.lost.iter().map(|&agent| &self.setup.nodes[agent].name))
            ),
        };
        let ledger = &self.scope(spec.parent).expect("the parent is running").ledger;
        let plan = ledger.when_empty(&spec.shape, spec.sharing, &spec.hosts).map_err(|unfit| {
            let shareable = ledger.when_empty(&spec.shape, Sharing::Overlap, &spec.hosts).is_ok();
            let advice = if shareable { "; --overlap lets ranks share CPUs" } else { "" };
            Error::usage(unfit.0.replace("but the job", &format!("but {whose}")) + advice)
        })?;
        if let Some(rank) = spec.debug.filter(|&rank| rank >= plan.size()) {
            return Err(Error::usage(format!(
                "there is no rank {rank} to debug: the step has {}",
                counted(plan.size(), "rank")
            )));
        }
        match &spec.output {
            Some(pattern)
                if plan.nodes.len() > 1 && !template::differs_by_node(pattern.as_os_str()) =>
            {
                Err(Error::usage(format!(
                    "several nodes cannot safely write {} together; put {{rank}} or {{host}} in the name, or use `farspan logs`",
                    pattern.display()
                )))
            }
            _ => Ok(plan),
        }
    }

    pub(super) fn accept(&mut self, client: ClientId, mut spec: StepSpec) {
        if let Err(error) = self.preview(&spec) {
            return self.tell(client, Notice::Refused(error));
        }
        if spec.environment == self.last_environment {
            spec.environment = Arc::clone(&self.last_environment);
        }
        self.last_environment = Arc::clone(&spec.environment);
        let (id, parent, waits) = (self.next_step, spec.parent, spec.sharing == Sharing::Disjoint);
        self.next_step += 1;
        let queued = Event::Queued { command: spec.words(), name: spec.name.clone(), parent };
        self.effects.push(Effect::Record(Some(id), queued));
        self.tell(client, Notice::Accepted(id));
        let owner = (!spec.detached).then_some(client);
        self.clients.entry(client).or_default().extend(owner.map(|_| id));
        self.steps
            .insert(id, Step { spec: Arc::new(spec), owner, watchers: Vec::new(), running: None });
        let scope = self.scope(parent).expect("the parent is running");
        scope.members += 1;
        if waits {
            scope.waiting.push_back(id)
        } else {
            scope.waiting.push_front(id)
        }
        self.admit(parent);
    }

    /// Starts waiting steps, strictly in order, so that a large one is never starved by small ones.
    pub(super) fn admit(&mut self, parent: Option<StepId>) {
        while let Some(&id) = self.scope(parent).and_then(|scope| scope.waiting.front()) {
            let spec = self.steps.get(&id).map(|step| Arc::clone(&step.spec));
            let Some(scope) = self.scope(parent) else { return };
            let Some(spec) = spec else {
                scope.waiting.pop_front();
                continue;
            };
            if let Some(plan) = scope.ledger.take(&spec.shape, spec.sharing, &spec.hosts) {
                scope.waiting.pop_front();
                self.launch(id, plan);
            } else if !self.lost.is_empty()
                && let Err(error) = self.preview(&spec)
            {
                self.remove(id, Outcome::from(Error::failure(error.message)));
            } else {
                return;
            }
        }
    }

    fn parents(&self) -> Vec<Option<StepId>> {
        let nested = self.steps_where(|step| {
            step.running.as_ref().is_some_and(|running| running.inner.is_some())
        });
        nested.into_iter().map(Some).chain([None]).collect()
    }

    pub(super) fn admit_everywhere(&mut self) {
        self.parents().into_iter().for_each(|parent| self.admit(parent));
    }

    pub(super) fn lose(&mut self, host: &str) {
        for parent in self.parents() {
            self.scope(parent).into_iter().for_each(|scope| scope.ledger.lose(host));
        }
    }

    /// Says who holds what a waiting step needs.
    pub(super) fn why(&mut self, id: StepId) -> Option<String> {
        let parent = self.steps.get(&id).filter(|step| step.running.is_none())?.spec.parent;
        let sibling =
            |step: &Step| step.spec.parent == parent && step.spec.sharing == Sharing::Disjoint;
        let ahead = self
            .steps
            .iter()
            .filter(|(other, step)| **other < id && sibling(step) && step.running.is_none())
            .count();
        let holders = self.steps_where(|step| sibling(step) && step.running.is_some());
        let describe = |holder: &StepId| {
            let step = &self.steps[holder];
            let shares = || {
                step.running.iter().flat_map(|running| &running.plan.nodes).map(|node| &node.share)
            };
            let gpus = Some(shares().map(|share| share.gpus.len()).sum::<usize>())
                .filter(|&gpus| gpus > 0);
            format!(
                "\n  {} ({}) holds {}{} and {} on {}",
                self.step_name(*holder),
                step.spec
                    .name
                    .clone()
                    .unwrap_or_else(|| step.spec.programs[0].argv[0].display().to_string()),
                counted(shares().map(|share| share.cpus.len()).sum::<usize>(), "CPU"),
                gpus.map(|gpus| format!(", {}", counted(gpus, "GPU"))).unwrap_or_default(),
                farspan_plan::Size(shares().map(|share| share.memory.0).sum()),
                hostlist::compress(shares().map(|share| &share.name)),
            )
        };
        let mut why = match ahead {
            0 => "waiting for room in the pool:".to_string(),
            _ => format!("waiting for room in the pool, behind {}:", counted(ahead, "step")),
        };
        why.extend(holders.iter().rev().take(5).map(describe));
        why.extend(holders.len().checked_sub(6).map(|more| format!("\n  and {} more", more + 1)));
        Some(why)
    }
}
