//! What a user asks for.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{BadValue, Size};

/// The most ranks that one step may have.
pub const MAX_RANKS: u32 = 1 << 20;

/// Ranks and what each needs. Whatever is `None` takes its default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// How many nodes.
    pub nodes: Option<u32>,
    /// How many ranks in all.
    pub ranks: Option<u32>,
    /// The most ranks on one node.
    pub ranks_per_node: Option<u32>,
    /// CPUs for each rank.
    pub cpus_per_rank: Option<u32>,
    /// GPUs for each rank.
    pub gpus_per_rank: Option<u32>,
    /// Memory on each node; zero is all of it.
    pub mem: Option<Size>,
    /// Memory for each CPU.
    pub mem_per_cpu: Option<Size>,
    /// Whether ranks are tied to their CPUs and GPUs.
    pub bind: Bind,
}

impl Shape {
    /// The number of nodes, where the request decides it.
    pub fn node_count(&self) -> Option<u32> {
        match (self.nodes, self.ranks, self.ranks_per_node) {
            (None, Some(ranks), Some(per_node)) => Some(ranks.div_ceil(per_node.max(1))),
            (nodes, ..) => nodes,
        }
    }

    /// The most ranks that a node of a new allocation must hold, where the request decides it.
    pub fn busiest_node(&self) -> Option<u32> {
        match (self.node_count(), self.ranks) {
            (Some(nodes), Some(ranks)) => Some(ranks.div_ceil(nodes.max(1))),
            (Some(_), None) => self.ranks_per_node.or(Some(1)),
            (None, _) => self.ranks_per_node,
        }
    }

    /// Finds a request that contradicts itself, whatever the cluster.
    pub fn check(&self) -> Result<(), String> {
        let per_node = u64::from(self.ranks_per_node.unwrap_or(1));
        let implied = u64::from(self.nodes.unwrap_or(1)) * per_node;
        let counts = [self.nodes, self.ranks, self.ranks_per_node, self.cpus_per_rank];
        if counts.contains(&Some(0)) {
            return Err("counts of nodes, ranks and CPUs must be at least 1".into());
        }
        match (self.nodes, self.ranks, self.ranks_per_node) {
            _ if self.mem.is_some() && self.mem_per_cpu.is_some() => {
                Err("give --mem or --mem-per-cpu, not both".into())
            }
            _ if self.ranks.map_or(implied, u64::from) > u64::from(MAX_RANKS) => Err(format!(
                "{} ranks were asked for, and the limit is {MAX_RANKS}",
                self.ranks.map_or(implied, u64::from)
            )),
            (Some(nodes), Some(ranks), _) if ranks < nodes => Err(format!(
                "{nodes} nodes were asked for, but only {}; raise -n or lower -N",
                crate::counted(ranks, "rank")
            )),
            (Some(nodes), Some(ranks), Some(_)) if u64::from(ranks) > implied => Err(format!(
                "{ranks} ranks were asked for, but -N {nodes} with --ranks-per-node {per_node} \
                 holds only {implied}"
            )),
            _ => Ok(()),
        }
    }
}

/// Whether ranks are tied to their CPUs and GPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Bind {
    /// Wherever the job's own CPUs are known and there are enough.
    #[default]
    Auto,
    /// Never.
    None,
}

impl FromStr for Bind {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "none" => Ok(Self::None),
            _ => Err(BadValue::new("binding", text, "write auto or none")),
        }
    }
}

/// A [`Shape`], and what a scheduler needs to know besides.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// Ranks and their needs.
    pub shape: Shape,
    /// The time limit.
    pub time: Option<Duration>,
    /// The partition or queue.
    pub partition: Option<String>,
    /// The account or project to charge.
    pub account: Option<String>,
    /// The quality of service.
    pub qos: Option<String>,
    /// Features that nodes must have.
    pub constraint: Option<String>,
    /// The job's name.
    pub name: Option<String>,
    /// Whether to keep other jobs off the nodes.
    pub exclusive: bool,
    /// The site's own flags, passed to the scheduler as they are.
    pub scheduler_args: Vec<String>,
}
