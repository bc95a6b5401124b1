//! Keeps account of which CPUs, GPUs and memory of a set of nodes are in use.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::index::{Index, Spare};
use crate::place::{Eligible, Placer};
use crate::{Node, Plan, Shape, Sharing, Unfit};

/// Nodes, and what is free on each.
#[derive(Debug, Clone)]
pub struct Ledger {
    all: Stock,
    free: Stock,
    named: HashMap<String, usize>,
    lost: HashSet<usize>,
    tasks: Option<u32>,
}

/// Nodes, with an index of those that are not lost.
#[derive(Debug, Clone)]
struct Stock {
    nodes: Vec<Node>,
    index: Index,
}

impl Ledger {
    /// Empty nodes. `tasks` is the number of ranks for a shape that gives no count.
    pub fn new(nodes: Vec<Node>, tasks: Option<u32>) -> Self {
        let named = nodes.iter().map(|node| node.name.clone()).zip(0..).collect();
        let all = Stock { index: Index::new(&nodes), nodes };
        Self { free: all.clone(), all, named, lost: HashSet::new(), tasks }
    }

    /// The nodes, as they are when empty.
    pub fn nodes(&self) -> &[Node] {
        &self.all.nodes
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
        if let Some(stranger) = hosts.iter().find(|&host| !self.named.contains_key(host)) {
            let ours = crate::hostlist::compress(self.nodes().iter().map(|node| &node.name));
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
        self.change(&plan, |free, share| {
            free.cpus.retain(|cpu| share.cpus.binary_search(cpu).is_err());
            free.gpus.retain(|gpu| !share.gpus.contains(gpu));
            free.memory.0 -= share.memory.0;
        });
        Some(plan)
    }

    /// Frees what [`take`](Self::take) gave a disjoint step.
    pub fn give_back(&mut self, plan: &Plan) {
        self.change(plan, |free, share| {
            free.cpus.extend(&share.cpus);
            free.cpus.sort();
            free.gpus.extend_from_slice(&share.gpus);
            free.gpus.sort();
            free.memory.0 += share.memory.0;
        });
    }

    /// Places nothing more on `host`.
    pub fn lose(&mut self, host: &str) {
        if let Some(&index) = self.named.get(host) {
            self.lost.insert(index);
            self.all.index.set(index, None);
            self.free.index.set(index, None);
            self.tasks = None;
        }
    }

    /// Changes what is free on each of a plan's nodes, given the plan's share of it.
    fn change(&mut self, plan: &Plan, change: impl Fn(&mut Node, &Node)) {
        for node in &plan.nodes {
            let free = &mut self.free.nodes[node.index];
            change(free, &node.share);
            let spare = (!self.lost.contains(&node.index)).then(|| Spare::of(free));
            self.free.index.set(node.index, spare);
        }
    }

    fn place(
        &self,
        shape: &Shape,
        sharing: Sharing,
        hosts: &[String],
        free: &Stock,
    ) -> Result<Plan, Unfit> {
        let placer = Placer { shape, sharing, all: self.nodes(), free: &free.nodes };
        if hosts.is_empty() {
            let count = free.nodes.len() - self.lost.len();
            return placer.place(self.tasks, Eligible::Indexed(&free.index, count));
        }
        let listed: BTreeSet<usize> =
            hosts.iter().filter_map(|host| self.named.get(host).copied()).collect();
        let listed = listed.into_iter().filter(|index| !self.lost.contains(index));
        placer.place(None, Eligible::Listed(listed.collect()))
    }
}
