//! What is wrong with a configuration's memory settings, where, and how to mend it.

mod memory;
mod parameters;

use std::collections::HashMap;

use serde::Serialize;

use crate::config::{Cluster, Group};
use crate::error::Location;
use crate::facts::RealMemory;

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

use Severity::Serious;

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
}
