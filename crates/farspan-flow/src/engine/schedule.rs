//! Decides what goes to the pool next.
//!
//! The pool starts steps strictly in order, and services do not end by themselves. So a step that
//! cannot fit beside the running services is never sent, since it would hold up all behind it.

use std::sync::Arc;

use farspan_launch::signal::SIGTERM;
use farspan_launch::{Error, Outcome};
use farspan_plan::{Shape, Sharing};

use super::service::Phase;
use super::state::State;
use crate::task::Kind;

/// Members go to the pool this many at a time, which saves it a wake-up for each.
const BATCH: usize = 16;

impl State {
    pub(super) fn advance(&mut self) {
        loop {
            while std::mem::take(&mut self.unsettled) {
                self.blocked.clone().into_iter().for_each(|task| self.unblock(task));
                self.services.clone().into_iter().rev().for_each(|service| self.retire(service));
            }
            self.send_runnable();
            if !self.unsettled {
                return;
            }
        }
    }

    fn follows_nothing_open(&self, task: usize) -> bool {
        self.flow.tasks[task].after.iter().all(|&earlier| self.tasks[earlier].is_over())
    }

    /// A service takes no room until something is waiting for it.
    fn is_wanted(&self, task: usize) -> bool {
        let progress = &self.tasks[task];
        let waits = |&other: &usize| {
            !self.tasks[other].is_over()
                && self.follows_nothing_open(other)
                && self.is_wanted(other)
        };
        self.flow.tasks[task].kind != Kind::Service
            || progress.held
            || progress.dependants.iter().any(waits)
    }

    fn unblock(&mut self, index: usize) {
        if !self.blocked.contains(&index) {
            return;
        }
        let task = Arc::clone(&self.flow.tasks[index]);
        if let Some(&service) = task.needs.iter().find(|&&service| {
            self.tasks[service].is_over() || self.tasks[service].phase == Phase::Stopping
        }) {
            let outcome = self.loss_of(service);
            self.abandon(index, &outcome);
        } else if let Some(&failed) =
            task.after.iter().find(|&&earlier| self.tasks[earlier].has_failed())
        {
            let why = format!("not run, because {} did not succeed", self.flow.tasks[failed].name);
            self.abandon(index, &Arc::new(Outcome::cancelled(SIGTERM, why)));
        } else if self.follows_nothing_open(index)
            && task.needs.iter().all(|&service| self.is_ready(service))
            && self.is_wanted(index)
        {
            self.blocked.remove(&index);
            if task.sharing == Sharing::Overlap && task.kind != Kind::Ensemble {
                // It takes no room, so it has no turn to wait for.
                self.tasks[index].waiting.clear();
                return self.launch(index, 0);
            }
            self.runnable.insert(index);
        }
    }

    /// Why a task cannot start beside the services that are running now.
    fn shortfall(&self, index: usize) -> Option<String> {
        let mut ledger = self.pool.as_ref()?.1.clone();
        let mut holders = Vec::new();
        for &service in &self.services {
            let task = &self.flow.tasks[service];
            for shards in self.shards[service].chunk_by(|a, b| a.host == b.host) {
                let shape = Shape {
                    nodes: Some(1),
                    ranks: Some(shards.len() as u32),
                    ranks_per_node: None,
                    ..task.shape.clone()
                };
                ledger.take(&shape, task.sharing, std::slice::from_ref(&shards[0].host));
            }
            if task.sharing == Sharing::Disjoint && !self.shards[service].is_empty() {
                holders.push(task.name.as_str());
            }
        }
        match self.hosts_for(index) {
            Ok(hosts) => crate::fit::shortfall(&ledger, &self.flow.tasks[index], &hosts, &holders),
            Err(error) => Some(error.message),
        }
    }

    fn send_runnable(&mut self) {
        let Some((_, ledger)) = self.pool.as_ref().filter(|_| !self.runnable.is_empty()) else {
            return;
        };
        // Enough to keep the pool full, and few enough that its other clients get their turn.
        let window = 2 * ledger.nodes().iter().map(|node| node.cpus.len()).sum::<usize>()
            + 2 * BATCH
            + self.services.len();
        let flying = |state: &Self| state.asked.len() + state.flights.len();
        let any_service = |state: &Self, phase: fn(Phase) -> bool| {
            state.services.iter().any(|&service| phase(state.tasks[service].phase))
        };
        if flying(self) + BATCH > window {
            return;
        }
        let mut next = 0;
        while let Some(&task) = self.runnable.range(next..).next() {
            // Until a service is placed, what it leaves for others is not known.
            if flying(self) >= window || any_service(self, |phase| phase == Phase::Placing) {
                return;
            }
            if self.tasks[task].fits.is_none() {
                self.tasks[task].fits = Some(self.shortfall(task).is_none());
            }
            if self.tasks[task].fits == Some(false) {
                next = task + 1;
                continue;
            }
            let member = self.tasks[task].waiting.pop_front();
            if self.tasks[task].waiting.is_empty() {
                self.runnable.remove(&task);
            }
            member.into_iter().for_each(|member| self.launch(task, member));
        }
        let only_services = self.asked.is_empty()
            && self.flights.values().all(|flight| self.services.contains(&flight.task));
        let changing = any_service(self, |phase| !matches!(phase, Phase::Down | Phase::Ready));
        if let Some(&stuck) =
            self.runnable.first().filter(|_| only_services && !changing && !self.unsettled)
        {
            let outcome =
                Arc::new(Outcome::from(Error::usage(self.shortfall(stuck).unwrap_or_default())));
            let member = self.tasks[stuck].waiting[0];
            self.abandon(stuck, &outcome);
            self.blame(stuck, member, &outcome);
        }
    }

    /// A service has taken room, or given it back.
    pub(super) fn forget_fits(&mut self) {
        self.tasks.iter_mut().for_each(|progress| progress.fits = None);
    }
}
