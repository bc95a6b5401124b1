//! What a job takes of a node.

use crate::config::{Cluster, Group, Memory, Partition};

/// A job that is alike on each of its nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Job {
    pub nodes: u32,
    pub tasks_per_node: u32,
    pub cpus_per_task: u32,
    pub gpus_per_node: u32,
    /// `None` for the partition's default.
    pub memory: Option<Memory>,
    pub exclusive: bool,
    /// Whether `--nodes` and `--ntasks-per-node` were given, which changes how Slurm compares nodes.
    pub states_nodes: bool,
    pub states_tasks_per_node: bool,
}

/// CPUs, memory and GPUs of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    pub cpus: u32,
    pub gpus: u32,
    pub mib: u64,
}

/// What a node is too small in, with the amount needed.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Shortfall {
    Cpus(u32),
    Gpus(u32),
    Memory(u64),
}

impl Share {
    pub fn all_of(group: &Group) -> Self {
        Self { cpus: group.cpus, gpus: group.gpus, mib: group.schedulable_mib() }
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.cpus >= other.cpus && self.mib >= other.mib && self.gpus >= other.gpus
    }
}

impl Job {
    pub fn cpus_per_node(&self) -> u32 {
        self.tasks_per_node.saturating_mul(self.cpus_per_task)
    }

    pub fn memory_in(&self, partition: &Partition) -> Memory {
        self.memory
            .or(partition.default_memory.as_ref().map(|(memory, _)| *memory))
            .unwrap_or(Memory::All)
    }

    pub fn is_exclusive_in(&self, partition: &Partition) -> bool {
        self.exclusive || partition.exclusive
    }

    /// The memory that the job is granted along with `cpus`.
    pub fn grant_mib(
        &self,
        cluster: &Cluster,
        partition: &Partition,
        group: &Group,
        cpus: u32,
    ) -> u64 {
        let cpus = if cluster.counts_cores || self.is_exclusive_in(partition) {
            cpus
        } else {
            cpus.min(self.cpus_per_node())
        };
        match self.memory_in(partition) {
            Memory::All => group.schedulable_mib(),
            Memory::PerNode(mib) => mib,
            Memory::PerCpu(mib) => mib.saturating_mul(cpus.into()),
        }
    }

    /// What Slurm subtracts from a node of `group`, or why an empty one is too small.
    pub fn share(
        &self,
        cluster: &Cluster,
        partition: &Partition,
        group: &Group,
    ) -> Result<Share, Shortfall> {
        if self.cpus_per_node() > group.cpus {
            return Err(Shortfall::Cpus(self.cpus_per_node()));
        }
        if self.gpus_per_node > group.gpus {
            return Err(Shortfall::Gpus(self.gpus_per_node));
        }
        let (cpus, gpus) = match self.is_exclusive_in(partition) {
            true => (group.cpus, group.gpus),
            false => (
                self.cpus_per_node().next_multiple_of(group.cpu_unit).min(group.cpus),
                self.gpus_per_node,
            ),
        };
        // Uncounted memory is still compared, as stated, with the node's.
        let mib =
            self.grant_mib(cluster, partition, group, if cluster.counts_memory { cpus } else { 1 });
        if mib > if cluster.counts_memory { group.schedulable_mib() } else { group.configured_mib }
        {
            return Err(Shortfall::Memory(mib));
        }
        Ok(Share { cpus, gpus, mib: if cluster.counts_memory { mib } else { 0 } })
    }
}
