//! What is wrong with a configuration's memory settings, where, and how to mend it.

use std::collections::HashMap;

use serde::Serialize;

use crate::config::lines::Pair;
use crate::config::meaning::REGISTER_PERCENT;
use crate::config::{Cluster, Group, Memory, Partition};
use crate::error::Location;
use crate::facts::RealMemory;
use crate::plan::{self, Guard};

/// The outcome of [`check`].
#[derive(Debug, Serialize)]
pub struct Report {
    /// One for each `NodeName` line.
    pub groups: Vec<GroupMemory>,
    /// The gravest first.
    pub findings: Vec<Finding>,
}

/// The memory of each node in a group, in MiB.
#[derive(Debug, Serialize)]
pub struct GroupMemory {
    /// The nodes, as a host list.
    pub nodes: String,
    /// Their machine types, where known.
    pub types: Vec<String>,
    /// CPUs that jobs can have.
    pub cpus: u32,
    /// What the cloud advertises.
    pub nominal_mib: Option<u64>,
    /// What a booted node reports.
    pub real: Option<RealMemory>,
    /// `RealMemory`.
    pub configured_mib: u64,
    /// The most that a node's jobs may use together; `None` if nothing limits them.
    pub job_limits_mib: Option<u64>,
}

/// One fault.
#[derive(Debug, Serialize)]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// A stable name for this kind of fault, such as `will-drain`.
    pub kind: &'static str,
    /// The line to change.
    #[serde(flatten)]
    pub at: Location,
    /// The nodes, partitions or setting concerned.
    pub subject: String,
    /// What will happen.
    pub problem: String,
    /// What to do.
    pub fix: String,
}

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Nodes drain, jobs die or cannot run, or the configuration is refused.
    Serious,
    /// Money is wasted, or something serious is possible but not certain.
    Warning,
}

use Severity::{Serious, Warning};

impl Report {
    /// Whether any finding is serious.
    pub fn is_serious(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity == Serious)
    }
}

/// Judges a configuration.
pub fn check(cluster: &Cluster) -> Report {
    let mut checker = Checker { cluster, findings: Vec::new(), seen: HashMap::new() };
    for group in cluster.groups.iter().filter(|group| group.in_service) {
        checker.real_memory(group);
        checker.round_requests(group);
    }
    checker.accounting();
    for partition in &cluster.partitions {
        checker.default_memory(partition);
    }
    checker.weights();
    checker.controller_parameters();
    checker.parallelcluster();
    let mut findings = checker.findings;
    findings.sort_by_key(|finding| finding.severity);

    let memory = |group: &Group| GroupMemory {
        nodes: group.names.clone(),
        types: group.types.clone(),
        cpus: group.cpus,
        nominal_mib: group.nominal_mib,
        real: group.real,
        configured_mib: group.configured_mib,
        job_limits_mib: (group.allowed_percent.is_some() && cluster.counts_memory)
            .then(|| group.limit_mib(group.schedulable_mib())),
    };
    Report { groups: cluster.groups.iter().map(memory).collect(), findings }
}

/// Each on-demand group that Slurm may start although one in the same partition is cheaper, with that one.
pub(crate) fn against_price(cluster: &Cluster) -> Vec<(&Group, &Group)> {
    let mut found = std::collections::BTreeMap::new();
    for partition in &cluster.partitions {
        let members = partition.groups.iter().map(|&index| &cluster.groups[index]);
        let mut priced: Vec<_> =
            members.filter(|group| group.elastic && group.price.is_some()).collect();
        priced.sort_by(|a, b| a.price.unwrap_or(0.0).total_cmp(&b.price.unwrap_or(0.0)));
        let mut heaviest_cheaper: Option<&Group> = None;
        for alike in priced.chunk_by(|a, b| a.price == b.price) {
            for &group in alike {
                if let Some(cheaper) =
                    heaviest_cheaper.filter(|cheaper| cheaper.weight >= group.weight)
                {
                    found.entry(group.line).or_insert((group, cheaper));
                }
            }
            heaviest_cheaper =
                alike.iter().copied().chain(heaviest_cheaper).max_by_key(|group| group.weight);
        }
    }
    found.into_values().collect()
}

struct Checker<'a> {
    cluster: &'a Cluster,
    findings: Vec<Finding>,
    seen: HashMap<String, usize>,
}

impl Checker<'_> {
    /// Records a finding; one line that affects several subjects alike is reported once.
    fn add(
        &mut self,
        severity: Severity,
        kind: &'static str,
        at: &Location,
        subject: &str,
        problem: String,
        fix: String,
    ) {
        let index =
            *self.seen.entry(format!("{at} {problem} {fix}")).or_insert(self.findings.len());
        match self.findings.get_mut(index) {
            Some(earlier) => earlier.subject.extend([",", subject]),
            None => self.findings.push(Finding {
                severity,
                kind,
                at: at.clone(),
                subject: subject.into(),
                problem,
                fix,
            }),
        }
    }

    /// The words for `slurm.conf`, or those for ParallelCluster.
    fn either<T>(&self, slurm: T, pcluster: T) -> T {
        if self.cluster.pcluster.is_some() { pcluster } else { slurm }
    }

    fn real_memory(&mut self, group: &Group) {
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

    fn round_requests(&mut self, group: &Group) {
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
    fn accounting(&mut self) {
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

    fn default_memory(&mut self, partition: &Partition) {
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

    fn weights(&mut self) {
        for (group, cheaper) in against_price(self.cluster) {
            let problem = format!(
                "they cost {} an hour and have weight {}, so Slurm may start one where {} (cost {}, weight {}) would do",
                group.price.unwrap_or(0.0),
                group.weight,
                cheaper.names,
                cheaper.price.unwrap_or(0.0),
                cheaper.weight
            );
            let fix = format!(
                "raise {} above {}",
                self.either("Weight", "DynamicNodePriority"),
                cheaper.weight
            );
            self.add(Warning, "weight-against-price", &group.weight_at, &group.names, problem, fix);
        }
    }

    fn controller_parameters(&mut self) {
        let settings: Vec<_> = self.cluster.conf.all("SlurmctldParameters").collect();
        let Some((last, earlier)) = settings.split_last() else { return };
        let name = plan::parameter_name;
        let merged = format!(
            "SlurmctldParameters={}",
            plan::merged_parameters(&self.cluster.conf, self.cluster.register_percent)
        );
        for pair in earlier {
            let dropped: Vec<_> = pair
                .items()
                .filter(|item| last.items().all(|kept| name(kept) != name(item)))
                .collect();
            if !dropped.is_empty() {
                let origin =
                    self.either(format!("the one at {}", pair.at), "ParallelCluster's own".into());
                let problem =
                    format!("this line replaces {origin}, which drops {}", dropped.join(", "));
                self.add(
                    Serious,
                    "parameters-dropped",
                    &last.at,
                    "SlurmctldParameters",
                    problem,
                    format!("write {merged}"),
                );
            }
        }
        let is_percent = |item: &str| name(item) == REGISTER_PERCENT;
        if last.items().any(is_percent) && !last.items().last().is_some_and(is_percent) {
            let problem = format!(
                "Slurm 25.05.0 and 25.05.1 misread {REGISTER_PERCENT} unless it comes last"
            );
            self.add(
                Warning,
                "parameter-order",
                &last.at,
                "SlurmctldParameters",
                problem,
                format!("write {merged}"),
            );
        }
    }

    fn parallelcluster(&mut self) {
        let Some(layout) = &self.cluster.pcluster else { return };
        for pair in &layout.denied {
            let fix = match &*pair.key.to_lowercase() {
                "slurmctldparameters" => {
                    "remove it; ParallelCluster already sets node_reg_mem_percent=75"
                }
                "weight" => "use StaticNodePriority and DynamicNodePriority",
                "suspendtime" => "use ScaledownIdletime under SlurmSettings",
                "oversubscribe" => "use JobExclusiveAllocation on the queue",
                _ => "remove it",
            };
            let problem = format!(
                "ParallelCluster refuses a configuration with {} in these CustomSlurmSettings",
                pair.key
            );
            self.add(Serious, "denied-key", &pair.at, &pair.key, problem, fix.into());
        }
        for group in self.cluster.groups.iter().filter(|group| layout.origin(group).is_some()) {
            if let Some(nominal) =
                group.nominal_mib.filter(|&nominal| nominal < group.configured_mib)
            {
                let problem = format!(
                    "ParallelCluster refuses a SchedulableMemory above the nominal {nominal} MiB"
                );
                self.add(
                    Serious,
                    "above-nominal",
                    &group.memory_at,
                    &group.names,
                    problem,
                    format!("set SchedulableMemory: {nominal}"),
                );
            }
        }
        for queue in &layout.queues {
            if let Some((url, _)) =
                queue.guard.as_ref().filter(|(url, _)| url.value.contains(plan::BUCKET_PLACEHOLDER))
            {
                let problem = "the start-up script's URL is still a placeholder".into();
                let fix =
                    "upload the script where the queue's nodes may read it, and put that URL here"
                        .into();
                self.add(
                    Serious,
                    "script-placeholder",
                    &url.at,
                    &format!("queue {}", queue.name),
                    problem,
                    fix,
                );
            }
        }
        if let Some(at) = &layout.unread_include {
            let problem = "this file was not read, and a SlurmctldParameters in it would drop ParallelCluster's own".into();
            let fix = "pass a local copy with --include-file".into();
            self.add(
                Warning,
                "include-not-read",
                at,
                "CustomSlurmSettingsIncludeFile",
                problem,
                fix,
            );
        }
    }
}
