//! Node definitions that pack round requests, register, and cannot overcommit their machines.

mod change;
mod fresh;
mod guard;
mod pcluster;
mod slurm_conf;

use serde::Serialize;

pub use change::{FileChange, save};
pub use fresh::{Fleet, plan_fleet};
pub(crate) use guard::Guard;
pub(crate) use pcluster::BUCKET_PLACEHOLDER;

use crate::check::Finding;
use crate::config::lines::{Conf, Pair};
use crate::config::meaning::REGISTER_PERCENT;
use crate::config::{Cluster, Group, Partition};
use crate::error::Result;
use crate::facts::{Facts, RealMemory};

/// The memory kept from jobs on each node by default, for the system and `slurmd`.
pub const DEFAULT_RESERVE_MIB: u64 = 256;

/// How `RealMemory` is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// What the cloud advertises, so that round requests fit.
    Nominal,
    /// This percentage of what the cloud advertises.
    Percent(u32),
    /// What the machine has, less the reserve, so that a job may use all that it asked for.
    Measured,
}

/// A policy and its margin.
#[derive(Clone, Copy, Debug)]
pub struct Sizing {
    /// How `RealMemory` is chosen.
    pub policy: Policy,
    /// The memory kept from jobs on each node.
    pub reserve_mib: u64,
}

/// Files to write, and what they mean for each kind of node.
#[derive(Debug, Serialize)]
pub struct Plan {
    /// The planned nodes.
    pub groups: Vec<PlannedGroup>,
    /// `node_reg_mem_percent`.
    pub register_percent: Option<f64>,
    /// What the administrator should know or do next.
    pub notes: Vec<String>,
    /// What `check` will still find once the files are saved.
    pub remaining: Vec<Finding>,
    /// The files; none if all is as planned already.
    pub changes: Vec<FileChange>,
}

/// The memory of each node in a planned group, in MiB.
#[derive(Debug, Serialize)]
pub struct PlannedGroup {
    /// The nodes, as a host list.
    pub nodes: String,
    /// What the cloud advertises.
    pub nominal_mib: Option<u64>,
    /// What a booted node reports.
    pub real: RealMemory,
    /// `RealMemory`.
    pub configured_mib: u64,
    /// `AllowedRAMSpace`: the share of its request that a job may use.
    pub allowed_percent: f64,
    /// The `AllowedRAMSpace` that these nodes could have on their own.
    pub alone_percent: u32,
    /// The most that a node's jobs may use together.
    pub job_limits_mib: u64,
    /// How much lower that is because a worse node shares the setting.
    pub given_up_mib: u64,
}

/// Plans the change that brings an existing configuration in line with `sizing`.
///
/// `script_url` is where ParallelCluster's nodes will fetch the start-up script.
pub fn plan_change(
    cluster: &Cluster,
    facts: &Facts,
    sizing: Sizing,
    script_url: Option<&str>,
) -> Result<Plan> {
    if !cluster.groups.iter().any(|group| sizing.real_memory(group).is_some()) {
        return Err(cluster.groups[0].at.error(
            "no node's machine type is known; pass --catalog, and name each type in Feature= or with --node-type NODES=TYPE",
        ));
    }
    match &cluster.pcluster {
        Some(layout) => pcluster::plan(cluster, layout, facts, sizing, script_url),
        None => slurm_conf::plan(cluster, facts, sizing),
    }
}

impl Sizing {
    /// `None` if too little is known of the group, which then stays as it is.
    fn real_memory(self, group: &Group) -> Option<u64> {
        let mib = match self.policy {
            Policy::Nominal => group.nominal_mib?,
            Policy::Percent(percent) => group.nominal_mib? * u64::from(percent) / 100,
            // A point to spare, as the guard demands, leaves AllowedRAMSpace at 100.
            Policy::Measured => {
                let real = group.real?.mib;
                real.saturating_sub(self.reserve_mib)
                    .min(real * 100 / 101)
                    .min(group.nominal_mib.unwrap_or(real))
            }
        };
        Some(mib.max(1))
    }

    /// The groups as they will be. The guard takes over the job of `MemSpecLimit`.
    fn resize(self, groups: &[Group]) -> Vec<Group> {
        let resized = |group: &Group| match self.real_memory(group) {
            Some(configured_mib) => Group { configured_mib, withheld_mib: 0, ..group.clone() },
            None => group.clone(),
        };
        groups.iter().map(resized).collect()
    }

    /// Describes `planned`, which is the configuration read back with `changes` applied.
    fn report(self, planned: &Cluster, changes: Vec<FileChange>, mut notes: Vec<String>) -> Plan {
        let row = |group: &Group| {
            let alone_percent = self.guard(group)?.allowed_percent;
            let job_limits_mib = group.limit_mib(group.schedulable_mib());
            Some(PlannedGroup {
                nodes: group.names.clone(),
                nominal_mib: group.nominal_mib,
                real: group.real?,
                configured_mib: group.configured_mib,
                allowed_percent: group.allowed_percent.unwrap_or(100.0),
                alone_percent,
                job_limits_mib,
                given_up_mib: (group.schedulable_mib() * u64::from(alone_percent) / 100)
                    .saturating_sub(job_limits_mib),
            })
        };
        let groups: Vec<_> = planned.groups.iter().filter_map(row).collect();
        let least = groups.iter().map(|group| group.allowed_percent).fold(100.0, f64::min);
        if least < 100.0 {
            notes.insert(0, format!(
                "At AllowedRAMSpace={least}, a job that asks for 4G is stopped at {} MiB. Programs that fill \
                 their memory should size themselves from FARSPAN_MEMORY or their cgroup.",
                (40.96 * least) as u64
            ));
        }
        if groups.iter().any(|group| group.real.estimated) {
            notes.push(
                "Sizes marked as estimates err low, which costs jobs a few percent. Run `slurmd -C` on one \
                 machine of each type and pass the output with --real-memory TYPE=FILE."
                    .into(),
            );
        }
        let remaining = crate::check::check(planned).findings;
        Plan { groups, register_percent: planned.register_percent, notes, remaining, changes }
    }
}

/// The largest round request that a machine of this size is expected to take.
pub(crate) fn round_size(nominal_mib: u64) -> u64 {
    if nominal_mib < 1024 { nominal_mib } else { nominal_mib / 1024 * 1024 }
}

/// `SelectTypeParameters` with memory made consumable.
pub(crate) fn with_memory(setting: Option<&Pair>) -> String {
    let mut items: Vec<String> =
        setting.iter().flat_map(|pair| pair.items()).map(str::to_owned).collect();
    let unit = items
        .iter()
        .position(|item| ["cr_cpu", "cr_core", "cr_socket"].contains(&&*item.to_lowercase()));
    match unit {
        Some(index) => items[index].push_str("_Memory"),
        None if items.iter().any(|item| item.to_lowercase().ends_with("_memory")) => {}
        None => items.insert(0, "CR_CPU_Memory".into()),
    }
    items.join(",")
}

/// `TaskPlugin` with the plugin that applies memory limits.
fn with_cgroup(setting: Option<&Pair>) -> String {
    let plugins = setting.iter().flat_map(|pair| pair.items());
    let mut plugins: Vec<_> = plugins.filter(|plugin| !plugin.ends_with("none")).collect();
    if !plugins.iter().any(|plugin| plugin.ends_with("cgroup")) {
        plugins.push("task/cgroup");
    }
    plugins.join(",")
}

pub(crate) fn parameter_name(item: &str) -> String {
    item.split('=').next().unwrap_or(item).to_lowercase()
}

/// Every `SlurmctldParameters` as one list. `node_reg_mem_percent` comes last, where all releases read it.
pub(crate) fn merged_parameters(conf: &Conf, register_percent: Option<f64>) -> String {
    let mut merged: Vec<String> = Vec::new();
    let percent = register_percent.map(|percent| format!("{REGISTER_PERCENT}={percent}"));
    for item in
        conf.all("SlurmctldParameters").flat_map(Pair::items).map(str::to_owned).chain(percent)
    {
        match merged.iter_mut().find(|earlier| parameter_name(earlier) == parameter_name(&item)) {
            Some(earlier) => *earlier = item,
            None => merged.push(item),
        }
    }
    merged.sort_by_key(|item| parameter_name(item) == REGISTER_PERCENT);
    merged.join(",")
}

/// The largest `DefMemPerCPU` at which every CPU of these groups can be used.
fn memory_per_cpu<'a>(groups: impl IntoIterator<Item = &'a Group>) -> Option<u64> {
    groups.into_iter().map(|group| (group.schedulable_mib() / u64::from(group.cpus)).max(1)).min()
}

/// A `DefMemPerCPU` for `partition`, unless the administrator's own default suits the `resized` groups.
fn new_default_memory(partition: &Partition, before: &[Group], resized: &[Group]) -> Option<u64> {
    use crate::config::Memory::PerCpu;
    let fitting =
        |groups: &[Group]| memory_per_cpu(partition.groups.iter().map(|&index| &groups[index]));
    let wanted = fitting(resized)?;
    match partition.default_memory {
        None => (!partition.exclusive).then_some(wanted),
        // A default that was derived from the old size follows it to the new.
        Some((PerCpu(mib), _))
            if mib != wanted && (mib > wanted || Some(mib) == fitting(before)) =>
        {
            Some(wanted)
        }
        Some(_) => None,
    }
}

/// Weights in the order of `costs`, equal for equal costs, and above those of static nodes.
fn weights(costs: &[Option<f64>]) -> Vec<Option<u32>> {
    let mut distinct: Vec<f64> = costs.iter().flatten().copied().collect();
    distinct.sort_by(f64::total_cmp);
    distinct.dedup();
    let weight = |cost: f64| 1000 + 10 * distinct.partition_point(|&other| other < cost) as u32;
    costs.iter().map(|cost| cost.map(weight)).collect()
}

/// New weights for the on-demand groups, if the present ones go against their prices.
fn new_weights(cluster: &Cluster) -> Vec<Option<u32>> {
    let needed = !crate::check::against_price(cluster).is_empty();
    let price = |group: &Group| group.price.filter(|_| needed && group.elastic);
    weights(&cluster.groups.iter().map(price).collect::<Vec<_>>())
}
