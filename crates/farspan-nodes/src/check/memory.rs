//! Findings about the memory of nodes, and what jobs are given of it.

use super::Checker;
use super::Severity::{Serious, Warning};
use crate::config::lines::Pair;
use crate::config::meaning::REGISTER_PERCENT;
use crate::config::{Group, Memory, Partition};
use crate::plan::{self, Guard};

impl Checker<'_> {
    pub(super) fn real_memory(&mut self, group: &Group) {
        let Some(real) = group.real else {
            if group.cloud {
                let problem =
                    "their machine type is unknown, so their memory was not checked".into();
                let fix = "pass --catalog, and name the type in Feature= or with --node-type NODES=TYPE; \
                           or pass a measurement with --real-memory";
                self.add(Warning, "unknown-memory", &group.at, &group.names, problem, fix.into());
            }
            return;
        };
        let has = format!("{} MiB{}", real.mib, if real.estimated { " (estimated)" } else { "" });
        // An estimate errs low, so a fault is certain only if the best machine would have it too:
        // none of those measured reports more than 99.1% of nominal.
        let at_best =
            group.nominal_mib.filter(|_| real.estimated).map_or(real.mib, |mib| mib * 992 / 1000);
        let severity = |needed: f64| if needed > at_best as f64 { Serious } else { Warning };
        let measure = if real.estimated { "; --real-memory replaces the estimate" } else { "" };
        let guard = Guard::of(
            group.configured_mib,
            group.schedulable_mib(),
            real.mib,
            plan::DEFAULT_RESERVE_MIB,
        );

        let threshold = self.cluster.register_percent_of(group);
        let needed = group.configured_mib as f64 * threshold / 100.0;
        if (real.mib as f64) < needed {
            let problem = format!(
                "a node has {has}, under {threshold}% of the {} configured, so it drains with \"Low RealMemory\"",
                group.configured_mib
            );
            let fix = self.either(
                format!("end SlurmctldParameters with {REGISTER_PERCENT}={}, or set RealMemory={}{measure}", guard.register_percent, real.mib),
                format!("set SchedulableMemory: {}{measure}", real.mib),
            );
            self.add(severity(needed), "will-drain", &group.memory_at, &group.names, problem, fix);
        }

        let promised = group.limit_mib(group.schedulable_mib());
        if promised > real.mib {
            let problem = format!(
                "jobs may use {promised} MiB on a node that has {has}, so one can be killed within its own limit"
            );
            let percent = guard.allowed_percent;
            let fix = self.either(
                format!("set ConstrainRAMSpace=yes and AllowedRAMSpace={percent} or lower in cgroup.conf, with task/cgroup in TaskPlugin{measure}"),
                format!("set AllowedRAMSpace={percent} or lower with the start-up script that `farspan nodes plan` writes{measure}"),
            );
            self.add(
                severity(promised as f64),
                "overcommitted",
                &group.memory_at,
                &group.names,
                problem,
                fix,
            );
        }

        if let Some(allowed) =
            group.allowed_percent.filter(|allowed| allowed + 15.0 < guard.allowed_percent.into())
        {
            let at = self.cluster.cgroup.get("AllowedRAMSpace").map_or(&group.at, |pair| &pair.at);
            let problem = format!(
                "jobs are stopped at {allowed}% of their requests, far below what these nodes can bear"
            );
            let fix = "raise AllowedRAMSpace; if smaller nodes need it this low, `farspan nodes plan` says which";
            self.add(Warning, "guard-too-tight", at, &group.names, problem, fix.into());
        }
    }

    pub(super) fn round_requests(&mut self, group: &Group) {
        let offered = group.schedulable_mib();
        let round = match group.nominal_mib {
            Some(nominal) => plan::round_size(nominal),
            None if group.cloud && offered * 8 > offered.next_power_of_two() * 7 => {
                offered.next_power_of_two()
            }
            None => return,
        };
        if offered < round {
            let flag = |mib: u64| {
                if mib.is_multiple_of(1024) {
                    format!("--mem={}G", mib / 1024)
                } else {
                    format!("--mem={mib}M")
                }
            };
            let halves = if group.cpus > group.cpu_unit {
                format!(", and two jobs of {} take two nodes", flag(round / 2))
            } else {
                String::new()
            };
            let problem =
                format!("a node offers {offered} MiB, so {} does not fit{halves}", flag(round));
            let size = group.nominal_mib.unwrap_or(round);
            let setting =
                self.either(format!("RealMemory={size}"), format!("SchedulableMemory: {size}"));
            let withheld = if group.withheld_mib > 0 { " and no MemSpecLimit" } else { "" };
            let fix = format!(
                "set {setting}{withheld}, with the AllowedRAMSpace that `farspan nodes plan` derives"
            );
            self.add(Warning, "round-requests", &group.memory_at, &group.names, problem, fix);
        }
    }

    /// Whether memory is counted when jobs are placed, and enforced when they run.
    pub(super) fn accounting(&mut self) {
        let cluster = self.cluster;
        let place =
            |pair: Option<&Pair>| pair.map_or_else(|| cluster.top(), |pair| pair.at.clone());
        if !cluster.counts_memory && cluster.partitions.iter().any(|partition| !partition.exclusive)
        {
            let setting = cluster.conf.get("SelectTypeParameters");
            let problem = "--mem only filters nodes and is not counted, so jobs that share a node can exhaust it";
            let fix = self.either(
                format!("set SelectTypeParameters={}", plan::with_memory(setting)),
                "set EnableMemoryBasedScheduling: true under SlurmSettings".into(),
            );
            self.add(
                Serious,
                "memory-not-consumable",
                &place(setting),
                "SelectTypeParameters",
                problem.into(),
                fix,
            );
        }
        if cluster.counts_memory
            && cluster.groups.iter().all(|group| group.allowed_percent.is_none())
        {
            let at = place(
                cluster.cgroup.get("ConstrainRAMSpace").or_else(|| cluster.conf.get("TaskPlugin")),
            );
            let problem =
                "no cgroup holds a job to its request, so one job can get the others killed";
            let fix = self.either(
                "set ConstrainRAMSpace=yes in the cgroup.conf beside slurm.conf, with task/cgroup in TaskPlugin",
                "set EnableMemoryBasedScheduling: true under SlurmSettings",
            );
            self.add(
                Warning,
                "memory-not-enforced",
                &at,
                "ConstrainRAMSpace",
                problem.into(),
                fix.into(),
            );
        }
    }

    pub(super) fn default_memory(&mut self, partition: &Partition) {
        let groups = || partition.groups.iter().map(|&index| &self.cluster.groups[index]);
        let per_cpu = |group: &Group| group.schedulable_mib() / u64::from(group.cpus);
        let Some(leanest) =
            groups().min_by_key(|group| per_cpu(group)).filter(|_| self.cluster.counts_memory)
        else {
            return;
        };
        let fix = self.either(
            format!("set DefMemPerCPU={} on the partition", per_cpu(leanest)),
            format!("set DefMemPerCPU: {} under the queue's CustomSlurmSettings", per_cpu(leanest)),
        );
        let subject = format!("partition {}", partition.name);
        match &partition.default_memory {
            None if !partition.exclusive => {
                let problem =
                    "without DefMemPerCPU, a job that gives no --mem takes all of a node's memory";
                self.add(
                    Warning,
                    "default-memory-missing",
                    &partition.at,
                    &subject,
                    problem.into(),
                    fix,
                );
            }
            Some((Memory::PerCpu(mib), pair)) if *mib > per_cpu(leanest) => {
                let least_cpus = |group: &Group| {
                    u64::from(if partition.exclusive { group.cpus } else { group.cpu_unit })
                };
                let hopeless =
                    groups().all(|group| mib * least_cpus(group) > group.schedulable_mib());
                let problem = if hopeless {
                    format!("at DefMemPerCPU={mib}, no job that omits --mem can run")
                } else {
                    let usable = leanest.schedulable_mib() / mib;
                    format!(
                        "at DefMemPerCPU={mib}, jobs that omit --mem can use only {usable} of the {} CPUs of {}",
                        leanest.cpus, leanest.names
                    )
                };
                self.add(
                    if hopeless { Serious } else { Warning },
                    "default-memory-too-large",
                    &pair.at,
                    &subject,
                    problem,
                    fix,
                );
            }
            _ => {}
        }
    }
}
