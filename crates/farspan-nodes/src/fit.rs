//! Where one request lands on an empty cluster, and what it leaves unusable.

use farspan_plan::budget::Limits;
use farspan_plan::{Request, Size, counted, hostlist};
use serde::Serialize;

use crate::config::{Cluster, Group, Memory, Partition};
use crate::error::{Error, Result, excerpt, nearest};
use crate::facts::RealMemory;
use crate::job::{Job, Share, Shortfall};
use crate::select::{Nodes, Query, SlurmVersion};

/// The outcome of [`fit`].
#[derive(Debug, Serialize)]
pub struct Fit {
    /// The partition that the job goes to.
    pub partition: String,
    /// The nodes that it gets, as a host list; `None` if Slurm can never run it.
    pub nodes: Option<String>,
    /// How it fares on each group of the partition.
    pub groups: Vec<GroupFit>,
}

/// A request on the nodes of one group.
#[derive(Debug, Serialize)]
pub struct GroupFit {
    /// The group's nodes, as a host list.
    pub nodes: String,
    /// Their machine types, where known.
    pub types: Vec<String>,
    /// Whether the job gets any of them.
    pub chosen: bool,
    /// How it fits on one, or why it does not.
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// Whether a request fits a node.
#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It does.
    Fits(Packing),
    /// It does not, for this reason.
    Unfit(String),
}

/// A node filled with copies of one job.
#[derive(Debug, Serialize)]
pub struct Packing {
    /// The ranks of each on this node.
    pub ranks: u32,
    /// How many run at once.
    pub jobs_per_node: u32,
    /// CPUs that are then left over.
    pub stranded_cpus: u32,
    /// Memory that is then left over, if Slurm counts memory.
    pub stranded_mib: Option<u64>,
    /// GPUs that are then left over.
    pub stranded_gpus: u32,
    /// The memory that Slurm grants each job on the node.
    pub granted_mib: u64,
    /// Its cgroup limit, if there is one.
    pub limit_mib: Option<u64>,
    /// `FARSPAN_MEMORY` of each rank, in bytes.
    pub farspan_memory: u64,
    /// The node's real memory; without it, `RealMemory` was taken at its word.
    pub real: Option<RealMemory>,
    /// Each job's share of the node's hourly price.
    pub price_per_job_hour: Option<f64>,
}

/// Places `request` as `farspan run` would submit it.
pub fn fit(cluster: &Cluster, request: &Request, version: SlurmVersion) -> Result<Fit> {
    let job = job(request)?;
    let spread = request.shape.ranks.filter(|_| request.shape.node_count().is_none());
    let index = cluster.find_partition(request.partition.as_deref())?;
    let partition = &cluster.partitions[index];
    let constraint = Constraint::parse(request.constraint.as_deref().unwrap_or_default())?;

    let permits = |_, group: usize| constraint.admits(&cluster.groups[group]);
    let mut chosen = Vec::new();
    let query = Query { job: &job, spread, partition: index, permits: &permits, now: 0 };
    if !Nodes::new(cluster, version).select(&query, &mut chosen) {
        chosen.clear();
    }
    chosen.sort_unstable();

    let group_fit = |&index: &usize| {
        let group = &cluster.groups[index];
        // Slurm fills a node with the tasks of a job that may spread.
        let fuller = (2..=spread.unwrap_or(1).min(group.cpus)).map(|tasks| Job {
            tasks_per_node: tasks,
            gpus_per_node: job.gpus_per_node.saturating_mul(tasks),
            ..job.clone()
        });
        let job = fuller
            .rev()
            .find(|job| job.share(cluster, partition, group).is_ok())
            .unwrap_or(job.clone());
        let outcome = match job.share(cluster, partition, group) {
            _ if !constraint.admits(group) => Outcome::Unfit("lacks the features asked for".into()),
            Ok(share) => Outcome::Fits(pack(cluster, partition, group, &job, share)),
            Err(Shortfall::Cpus(cpus)) => {
                Outcome::Unfit(format!("needs {}, has {}", counted(cpus, "CPU"), group.cpus))
            }
            Err(Shortfall::Gpus(gpus)) => {
                Outcome::Unfit(format!("needs {}, has {}", counted(gpus, "GPU"), group.gpus))
            }
            Err(Shortfall::Memory(mib)) => {
                Outcome::Unfit(format!("needs {mib} MiB, has {}", group.schedulable_mib()))
            }
        };
        let chosen = chosen.iter().any(|&node| cluster.nodes[node].group == index);
        GroupFit { nodes: group.names.clone(), types: group.types.clone(), chosen, outcome }
    };
    let names = chosen.iter().map(|&node| &cluster.nodes[node].name);
    Ok(Fit {
        partition: partition.name.clone(),
        nodes: (!chosen.is_empty()).then(|| hostlist::compress(names)),
        groups: partition.groups.iter().map(group_fit).collect(),
    })
}

fn job(request: &Request) -> Result<Job> {
    let shape = &request.shape;
    shape.check().map_err(Error)?;
    let tasks_per_node = shape.busiest_node().unwrap_or(1);
    let memory = match (shape.mem, shape.mem_per_cpu) {
        (Some(Size(0)), _) | (_, Some(Size(0))) => Some(Memory::All),
        (Some(size), _) => Some(Memory::PerNode(size.ceil_mib())),
        (_, size) => size.map(|size| Memory::PerCpu(size.ceil_mib())),
    };
    Ok(Job {
        nodes: shape.node_count().unwrap_or(1),
        tasks_per_node,
        cpus_per_task: shape.cpus_per_rank.unwrap_or(1),
        gpus_per_node: shape.gpus_per_rank.unwrap_or(0).saturating_mul(tasks_per_node),
        memory,
        exclusive: request.exclusive,
        states_nodes: shape.node_count().is_some(),
        states_tasks_per_node: shape
            .busiest_node()
            .and(shape.ranks.or(shape.ranks_per_node))
            .is_some(),
    })
}

fn pack(
    cluster: &Cluster,
    partition: &Partition,
    group: &Group,
    job: &Job,
    share: Share,
) -> Packing {
    let all = Share::all_of(group);
    let by_memory = all.mib.checked_div(share.mib).map(|jobs| jobs as u32);
    let jobs = [by_memory, all.gpus.checked_div(share.gpus)]
        .into_iter()
        .flatten()
        .fold(all.cpus / share.cpus, u32::min);

    let granted_mib = job.grant_mib(cluster, partition, group, share.cpus);
    let limit = group
        .allowed_percent
        .map(|percent| Size((Size::mib(granted_mib).0 as f64 * percent / 100.0) as u64));
    let limits = Limits {
        grant: Some(Size::mib(granted_mib)),
        cgroup: limit,
        physical: Size::mib(group.real.map_or(group.configured_mib, |real| real.mib)),
        configured: Some(Size::mib(group.configured_mib)),
    };
    Packing {
        ranks: job.tasks_per_node,
        jobs_per_node: jobs,
        stranded_cpus: all.cpus - jobs * share.cpus,
        stranded_mib: cluster.counts_memory.then(|| all.mib - u64::from(jobs) * share.mib),
        stranded_gpus: all.gpus - jobs * share.gpus,
        granted_mib,
        limit_mib: limit.map(Size::floor_mib),
        farspan_memory: per_rank(limits.budget(), job.tasks_per_node),
        real: group.real,
        price_per_job_hour: group.price.map(|price| price / f64::from(jobs)),
    }
}

/// Divides a node's budget as the launcher does.
fn per_rank(budget: Size, ranks: u32) -> u64 {
    let node = farspan_plan::Node {
        name: String::new(),
        cpus: farspan_plan::Node::anonymous_cpus(1),
        bindable: false,
        gpus: Vec::new(),
        memory: budget,
        usable: budget,
        usable_each: None,
    };
    let shape = farspan_plan::Shape { ranks: Some(ranks), ..Default::default() };
    let plan = farspan_plan::place(&shape, None, &[node], farspan_plan::Sharing::Whole);
    plan.expect("ranks may share a CPU").nodes[0].ranks[0].memory.0
}

impl Cluster {
    /// The partition called `name`, or the default one.
    pub(crate) fn find_partition(&self, name: Option<&str>) -> Result<usize> {
        let names = || self.partitions.iter().map(|partition| partition.name.as_str());
        let found = match name {
            Some(name) => names().position(|other| other == name),
            None => self.partitions.iter().rposition(|partition| partition.default),
        };
        found.ok_or_else(|| {
            let path = self.path.display();
            Error(match (name, nearest(name.unwrap_or_default(), names())) {
                (_, None) => format!("{path} has no PartitionName line, so no job can run"),
                (Some(name), Some((other, _))) => {
                    format!("{path} has no partition '{}'; the nearest is {other}", excerpt(name))
                }
                (None, Some((first, _))) => {
                    format!("{path} has no partition with Default=YES; mark one, such as {first}")
                }
            })
        })
    }
}

/// `--constraint`: features that are all needed, or of which one is.
struct Constraint<'a> {
    features: Vec<&'a str>,
    any: bool,
}

impl<'a> Constraint<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let any = text.contains('|');
        if text.contains(['[', '(', '*', '!']) || (any && text.contains(['&', ','])) {
            return Err(Error(format!(
                "the constraint '{}' is beyond `fit`, which takes a&b or a|b",
                excerpt(text)
            )));
        }
        Ok(Self {
            features: text.split(['&', ',', '|']).filter(|name| !name.is_empty()).collect(),
            any,
        })
    }

    fn admits(&self, group: &Group) -> bool {
        let has = |name: &&str| group.features.iter().any(|feature| feature == name);
        if self.any { self.features.iter().any(has) } else { self.features.iter().all(has) }
    }
}
