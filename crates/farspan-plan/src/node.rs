//! What a job has: as its scheduler states it, and as found on each node.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Size;

/// What a scheduler, or a list of hosts, says the job has.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    /// The scheduler's id for the job.
    pub job: Option<String>,
    /// Its compute nodes, in the scheduler's order, each once.
    pub nodes: Vec<Grant>,
    /// The number of tasks that it was asked for.
    pub tasks: Option<u32>,
    /// The time until the scheduler ends it.
    pub time_left: Option<Duration>,
    /// The variables that a starter needs for one process on a node to get all of the job's GPUs there.
    pub gpu_request: Vec<(String, String)>,
}

impl Allocation {
    /// The most CPUs that a job may have. Each takes memory to keep track of.
    pub const MAX_CPUS: u64 = 1 << 24;

    /// Itself, unless it is too large to be real.
    pub fn checked(self) -> Result<Self, String> {
        match self.nodes.iter().filter_map(|node| node.cpus).map(u64::from).sum() {
            ..=Self::MAX_CPUS => Ok(self),
            cpus => Err(format!(
                "the job's hosts have {cpus} CPUs, and the limit is {}",
                Self::MAX_CPUS
            )),
        }
    }
}

/// What is stated about one node of an [`Allocation`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The scheduler's name for the node.
    pub name: String,
    /// The job's CPUs there.
    pub cpus: Option<u32>,
    /// The job's memory there.
    pub memory: Option<Size>,
    /// The memory that the scheduler believes the whole node has.
    pub configured_memory: Option<Size>,
}

/// A hardware thread. The order keeps NUMA nodes and cores together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cpu {
    /// Its NUMA node.
    pub numa: u32,
    /// The lowest thread of its core.
    pub core: u32,
    /// The operating system's number for it.
    pub id: u32,
}

/// A GPU that the job may use.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gpu {
    /// Its place among the job's GPUs on the node.
    pub index: u32,
    /// What selects it in a variable such as `CUDA_VISIBLE_DEVICES`.
    pub id: String,
    /// The nearest NUMA node.
    pub numa: Option<u32>,
}

/// The part of a node that ranks can be placed on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// Its name.
    pub name: String,
    /// Its CPUs, sorted. Unless `bindable`, only their number means anything.
    pub cpus: Vec<Cpu>,
    /// Whether `cpus` are known to be the job's own.
    pub bindable: bool,
    /// Its GPUs, sorted.
    pub gpus: Vec<Gpu>,
    /// The memory that requests are counted against.
    pub memory: Size,
    /// How much of `memory` ranks can safely use.
    pub usable: Size,
    /// The most that one rank can, where there is a limit on each process.
    pub usable_each: Option<Size>,
}

impl Node {
    /// Stands for `count` CPUs whose identities are not known.
    pub fn anonymous_cpus(count: u32) -> Vec<Cpu> {
        (0..count).map(|id| Cpu { numa: 0, core: id, id }).collect()
    }
}
