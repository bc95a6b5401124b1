//! Why a step ends, and how it is stopped.

use std::time::Duration;

use farspan_plan::Sharing;

use super::running::Running;
use super::{AgentId, Coordinator, Effect};
use crate::outcome::Culprit;
use crate::protocol::{Delivery, Exit, Notice, RankEnd, Route, ToAgent};
use crate::signal::SIGTERM;
use crate::{Cause, Outcome, StepId};

impl Coordinator {
    pub(super) fn culprit(&self, id: StepId, rank: u32) -> Culprit<'_> {
        let step = &self.steps[&id];
        let host = step.running.as_ref().map_or("", |running| &running.node_of(rank).share.name);
        Culprit { rank, host, program: step.spec.program_of(rank).argv[0].display().to_string() }
    }

    pub(super) fn rank_ended(&mut self, id: StepId, end: RankEnd) {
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
                Some(Outcome::stopped_from_outside(signal))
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
    pub(super) fn check_attendance(&mut self, id: StepId) {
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
            return self.end(id, outcome.unwrap_or(Outcome::stopped_from_outside(delivery.signal)));
        };
        // When every rank fails at once, each agent is still told only once.
        if running.stopping.is_some() && running.grace <= delivery.grace {
            running.verdict = running.verdict.take().or(outcome);
            return;
        }
        running.stopping.get_or_insert(delivery.signal);
        running.grace = delivery.grace;
        let never_launched = running.parts.iter_mut().filter(|part| !part.launched && !part.done);
        let dropped = never_launched.map(|part| part.done = true).count();
        running.parts_done += dropped;
        let outcome =
            outcome.or((dropped > 0).then(|| Outcome::stopped_from_outside(delivery.signal)));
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
        let sent = [libc::SIGTERM, libc::SIGKILL, libc::SIGUSR2];
        if self.setup.scheduled && due && outcome.is_only(sent) {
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
        let mut step = self.steps.remove(&id).expect("the step is known");
        self.effects.extend(step.running.as_mut().and_then(|running| running.barrier.call_off(id)));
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
