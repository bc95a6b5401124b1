//! Keeps account of which CPUs, GPUs and memory of a set of nodes are in use.

use std::collections::HashSet;

use crate::place::Placer;
use crate::{Node, Plan, Shape, Sharing, Unfit};

/// Nodes, and what is free on each.
#[derive(Debug, Clone)]
pub struct Ledger {
    all: Vec<Node>,
    free: Vec<Node>,
    lost: Vec<bool>,
    tasks: Option<u32>,
}

impl Ledger {
    /// Empty nodes. `tasks` is the number of ranks for a shape that gives no count.
    pub fn new(nodes: Vec<Node>, tasks: Option<u32>) -> Self {
        Self { lost: vec![false; nodes.len()], free: nodes.clone(), all: nodes, tasks }
    }

    /// The nodes, as they are when empty.
    pub fn nodes(&self) -> &[Node] {
        &self.all
    }

    /// Where `shape` would go if nothing else ran. An error means that waiting cannot help.
    ///
    /// Only `hosts` are used, unless that is empty.
    pub fn when_empty(
        &self,
        shape: &Shape,
        sharing: Sharing,
        hosts: &[String],
    ) -> Result<Plan, Unfit> {
        let named = self.all.iter().filter(|_| !hosts.is_empty());
        let ours: HashSet<&String> = named.map(|node| &node.name).collect();
        if let Some(stranger) = hosts.iter().find(|host| !ours.contains(host)) {
            let ours = crate::hostlist::compress(self.all.iter().map(|node| &node.name));
            return Err(Unfit(format!("{stranger} is not among the job's nodes, {ours}")));
        }
        self.place(shape, sharing, hosts, &self.all)
    }

    /// Finds room for `shape` now and, for a disjoint step, marks it as used.
    pub fn take(&mut self, shape: &Shape, sharing: Sharing, hosts: &[String]) -> Option<Plan> {
        if sharing != Sharing::Disjoint {
            return self.when_empty(shape, sharing, hosts).ok();
        }
        let plan = self.place(shape, sharing, hosts, &self.free).ok()?;
        for node in &plan.nodes {
            let free = &mut self.free[node.index];
            free.cpus.retain(|cpu| node.share.cpus.binary_search(cpu).is_err());
            free.gpus.retain(|gpu| !node.share.gpus.contains(gpu));
            free.memory.0 -= node.share.memory.0;
        }
        Some(plan)
    }

    /// Frees what [`take`](Self::take) gave a disjoint step.
    pub fn give_back(&mut self, plan: &Plan) {
        for node in &plan.nodes {
            let free = &mut self.free[node.index];
            free.cpus.extend(&node.share.cpus);
            free.cpus.sort();
            free.gpus.extend_from_slice(&node.share.gpus);
            free.gpus.sort();
            free.memory.0 += node.share.memory.0;
        }
    }

    /// Places nothing more on `host`.
    pub fn lose(&mut self, host: &str) {
        if let Some(index) = self.all.iter().position(|node| node.name == host) {
            self.lost[index] = true;
            self.tasks = None;
        }
    }

    fn place(
        &self,
        shape: &Shape,
        sharing: Sharing,
        hosts: &[String],
        free: &[Node],
    ) -> Result<Plan, Unfit> {
        let hosts: HashSet<&String> = hosts.iter().collect();
        let wanted = |index: usize| hosts.is_empty() || hosts.contains(&self.all[index].name);
        let eligible: Vec<usize> =
            (0..self.all.len()).filter(|&index| !self.lost[index] && wanted(index)).collect();
        let tasks = self.tasks.filter(|_| hosts.is_empty());
        Placer { shape, sharing, all: &self.all, free }.place(tasks, &eligible)
    }
}
