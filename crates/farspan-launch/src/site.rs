//! Chooses the scheduler and the starter, and turns what agents report into nodes.

use std::collections::HashSet;

use farspan_host::Resources;
use farspan_plan::budget::Limits;
use farspan_plan::{Allocation, Grant, Node, Shape, Sharing, Size};
use farspan_site::{Scheduler, Starter, scheduler, starter};

use crate::settings::suggest;
use crate::{Error, Here, Result, Settings};

/// Where a job is to run.
#[derive(Clone)]
pub struct Site {
    /// This machine.
    pub here: Here,
    /// The scheduler, unless the job runs without one.
    pub scheduler: Option<&'static dyn Scheduler>,
    /// Why that one, or none.
    pub reason: String,
    hosts: Vec<Grant>,
    starter: Option<String>,
}

impl Site {
    /// Goes by `hosts` if there are any, then by the settings, then by what is found here.
    pub fn choose(settings: &Settings, hosts: Vec<Grant>) -> Result<Self> {
        let here = Here::current();
        let (scheduler, reason) = match settings.scheduler.as_deref() {
            _ if !hosts.is_empty() => (None, "hosts were named".into()),
            Some("local") => (None, "it was asked for".into()),
            Some(name) => {
                let names = std::iter::once("local")
                    .chain(scheduler::ALL.iter().map(|scheduler| scheduler.name()));
                let unknown = || {
                    Error::usage(format!("{name:?} is not a scheduler; {}", suggest(name, names)))
                };
                (Some(scheduler::named(name).ok_or_else(unknown)?), "it was asked for".into())
            }
            None => scheduler::detect(&here)
                .map_or((None, "no scheduler was found".into()), |(found, why)| (Some(found), why)),
        };
        Ok(Self { here, scheduler, reason, hosts, starter: settings.starter.clone() })
    }

    /// The scheduler's name, or `local`.
    pub fn scheduler_name(&self) -> &'static str {
        self.scheduler.map_or("local", |scheduler| scheduler.name())
    }

    /// Whether there is only this machine, with no scheduler or starter in between.
    pub(crate) fn is_this_machine(&self) -> bool {
        self.scheduler.is_none() && self.hosts.is_empty() && self.starter.is_none()
    }

    /// Whether nodes must be asked for.
    pub fn needs_allocation(&self) -> bool {
        self.scheduler.is_some_and(|scheduler| scheduler.current_job(&self.here).is_none())
    }

    /// What the job has, unless it [needs an allocation](Self::needs_allocation).
    pub fn allocation(&self) -> Result<Allocation> {
        if let Some(scheduler) = self.scheduler {
            return scheduler.allocation(&self.here)?.checked().map_err(Error::failure);
        }
        let this_machine = || vec![Grant { name: farspan_host::hostname(), ..Grant::default() }];
        let slots =
            self.hosts.iter().map(|host| host.cpus.unwrap_or(1)).fold(0, u32::saturating_add);
        Allocation {
            tasks: self.hosts.iter().any(|host| host.cpus.is_some()).then_some(slots),
            nodes: if self.hosts.is_empty() { this_machine() } else { self.hosts.clone() },
            ..Allocation::default()
        }
        .checked()
        .map_err(Error::usage)
    }

    /// The starter, unless the one agent is simply a child of this process.
    pub fn starter(&self) -> Result<Option<Box<dyn Starter>>> {
        let default = || match self.scheduler {
            Some(scheduler) => Some(scheduler.default_starter(&self.here)),
            None => (!self.hosts.is_empty()).then(|| "ssh".into()),
        };
        match self.starter.clone().or_else(default).filter(|name| name != "local") {
            Some(name) => starter::named(&self.here, &name).map(Some).map_err(Error::usage),
            None => Ok(None),
        }
    }

    /// The nodes of `allocation` that `shape` needs agents on.
    ///
    /// Only counts of nodes and CPUs are certain before the agents have reported.
    pub(crate) fn hosts_for(&self, allocation: &Allocation, shape: &Shape) -> Result<Vec<String>> {
        let known = allocation.nodes.iter().all(|grant| grant.cpus.is_some());
        let sketch = |grant: &Grant| {
            stated_node(&Grant { cpus: grant.cpus.filter(|_| known), ..grant.clone() }, 1)
        };
        let nodes: Vec<Node> = allocation.nodes.iter().map(sketch).collect();
        let cpus_per_rank =
            shape.cpus_per_rank.filter(|_| known && shape.ranks.or(shape.node_count()).is_some());
        let shape = Shape {
            cpus_per_rank,
            gpus_per_rank: None,
            mem: None,
            mem_per_cpu: None,
            ..shape.clone()
        };
        let plan =
            farspan_plan::place(&shape, None, &nodes, Sharing::Whole).map_err(
                |unfit| match self.scheduler {
                    None if self.hosts.is_empty() => Error::usage(format!(
                        "{unfit}: with no scheduler and no --hosts, there is only this machine"
                    )),
                    _ => Error::usage(unfit),
                },
            )?;
        Ok(plan.nodes.into_iter().map(|node| node.share.name).collect())
    }
}

/// A node as far as its scheduler states it, with `cpus` if it does not say.
pub(crate) fn stated_node(grant: &Grant, cpus: u32) -> Node {
    let limits = Limits {
        grant: grant.memory,
        physical: grant.memory.unwrap_or_default(),
        ..Limits::default()
    };
    Node {
        name: grant.name.clone(),
        cpus: Node::anonymous_cpus(grant.cpus.unwrap_or(cpus)),
        bindable: false,
        gpus: Vec::new(),
        memory: limits.physical,
        usable: limits.budget(),
        usable_each: None,
    }
}

/// Everything that limits the job's memory on a node. Where no scheduler keeps others off, only
/// what is free can be counted on.
pub(crate) fn limits(grant: &Grant, found: &Resources) -> Limits {
    let unreserved =
        found.available_memory.filter(|&free| found.memory.cgroup.is_none_or(|limit| free < limit));
    Limits {
        grant: grant.memory.or(unreserved),
        configured: grant
            .configured_memory
            .filter(|_| grant.memory.or(found.memory.cgroup).is_some()),
        ..found.memory
    }
}

/// A node, from what its scheduler states and what its agent found.
pub(crate) fn node(grant: &Grant, found: &Resources) -> Node {
    let count = grant.cpus.unwrap_or(found.parallelism).max(1);
    let cores = found.cpus.iter().map(|cpu| cpu.core).collect::<HashSet<_>>().len();
    // Some schedulers count cores, and give every thread of each.
    let bindable =
        found.cpus.len() == count as usize || (grant.cpus.is_some() && cores == count as usize);
    let mut seen = HashSet::new();
    let one_per_core = found.cpus.len() != count as usize;
    let own = found.cpus.iter().filter(|cpu| !one_per_core || seen.insert(cpu.core)).copied();
    let limits = limits(grant, found);
    Node {
        name: grant.name.clone(),
        cpus: if bindable { own.collect() } else { Node::anonymous_cpus(count) },
        bindable,
        gpus: found.gpus.devices.clone(),
        memory: grant.memory.unwrap_or(limits.tightest().0).max(Size(1)),
        usable: limits.budget(),
        usable_each: found.process_budget,
    }
}
