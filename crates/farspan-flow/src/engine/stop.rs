//! Stops and signals what has gone to the pool, and calls off what has not.

use std::collections::BTreeSet;
use std::sync::Arc;

use farspan_launch::signal::SIGTERM;
use farspan_launch::{Cause, Order, Outcome, StepId, Target};

use super::state::{Flight, State, standing};

impl State {
    pub fn send_stop(&self, step: StepId, outcome: &Outcome) {
        self.sender.send(Order::Stop(Target::Step(step), SIGTERM, Some(outcome.clone())));
    }

    /// Stops the chosen steps, newest first so that none starts in the room that another leaves.
    pub fn doom(&mut self, outcome: &Arc<Outcome>, chosen: impl Fn(&Flight) -> bool) {
        let doom = |flight: &mut Flight| {
            let doomed = flight.doom.is_none() && chosen(flight);
            if doomed {
                flight.doom = Some(Arc::clone(outcome));
            }
            doomed
        };
        for flight in &mut self.asked {
            doom(flight);
        }
        let steps: BTreeSet<StepId> = self
            .flights
            .iter_mut()
            .filter_map(|(&step, flight)| doom(flight).then_some(step))
            .collect();
        steps.into_iter().rev().for_each(|step| self.send_stop(step, outcome));
    }

    /// Ends the members of a task that have not gone to the pool.
    pub fn abandon(&mut self, task: usize, outcome: &Arc<Outcome>) {
        self.runnable.remove(&task);
        self.blocked.remove(&task);
        for member in std::mem::take(&mut self.tasks[task].waiting) {
            self.conclude(task, member, standing(outcome), Arc::clone(outcome));
        }
    }

    /// Ends the members of a task that have not started and, with `running`, those that have.
    pub fn cancel(&mut self, task: usize, outcome: &Arc<Outcome>, running: bool) {
        self.abandon(task, outcome);
        self.doom(outcome, |flight| flight.task == task && (running || flight.started.is_none()));
    }

    /// Services that have started are left to stop after the last step that needs them.
    pub fn cancel_all(&mut self, outcome: &Arc<Outcome>, running: bool) {
        let services = self.services.clone();
        self.doom(outcome, |flight| {
            !services.contains(&flight.task) && (running || flight.started.is_none())
        });
        for task in &self.blocked | &self.runnable {
            self.abandon(task, outcome);
        }
        (self.sealed, self.unsettled) = (true, true);
    }

    pub fn interrupt(&mut self, outcome: Outcome) {
        if self.interruption.is_some() {
            return;
        }
        if self.pool.is_none() && self.owns_pool {
            self.sender.send(Order::Close(outcome.clone()));
        }
        let outcome = Arc::new(outcome);
        (self.interruption, self.news) = (Some(Arc::clone(&outcome)), true);
        self.cancel_all(&outcome, true);
    }

    pub fn signal(&self, signal: i32) {
        for (&step, _) in
            self.flights.iter().filter(|(_, flight)| !self.services.contains(&flight.task))
        {
            self.sender.send(Order::Signal(Target::Step(step), signal));
        }
    }

    pub fn pool_closing(&mut self, outcome: Outcome) {
        match outcome.cause {
            _ if outcome.status == 0 => {
                self.interrupt(Outcome::cancelled(SIGTERM, "stopped because its pool ended"))
            }
            Cause::Cancelled => self.interrupt(outcome),
            // This explains a signal that came first, as one does at a scheduler's time limit.
            _ => {
                self.interrupt(outcome.clone());
                self.interruption = Some(Arc::new(outcome));
            }
        }
    }
}
