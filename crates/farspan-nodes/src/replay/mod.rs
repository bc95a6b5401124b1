//! The same jobs under several configurations. A comparison, not a forecast.

mod engine;
mod summary;
mod trace;

use std::path::PathBuf;

use farspan_plan::hostlist;
use serde::Serialize;

use engine::{Arrival, History};
pub use summary::{GroupUsage, Series, Usage, Waits};
pub use trace::Trace;
use trace::{Record, Requested};

use crate::config::{Cluster, Memory};
use crate::error::{Error, Result};
use crate::job::Job;
use crate::select::{Nodes, SlurmVersion};

/// What the result must be read with.
const CAVEAT: &str = "This is a comparison, not a forecast: jobs start in order of submission, \
    without backfill, priorities or failures, and run as long on any machine.";

/// What the configurations do not say.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// From the choice of a stopped node to its being ready.
    pub boot_seconds: i64,
    /// Overrides `SuspendTime`.
    pub idle_seconds: Option<i64>,
    /// Whose node order to follow.
    pub version: SlurmVersion,
    /// Sends each job to the partition with the smallest nodes that hold it, not to its own.
    pub smallest_partition: bool,
    /// Whether to list every job's nodes and start.
    pub placements: bool,
}

/// The outcome of [`replay`].
#[derive(Debug, Serialize)]
pub struct Comparison {
    /// The limits of the model, in a sentence.
    pub caveat: &'static str,
    /// Jobs replayed: those that every configuration can run.
    pub jobs: usize,
    /// Jobs left out everywhere because some configuration refuses them.
    pub refused_jobs: usize,
    /// Jobs in the trace that never ran or have not ended.
    pub unfinished_jobs: usize,
    /// The trace's own time of the first submission, from which all other times count.
    pub start: i64,
    /// Seconds from then until all is over, under the slowest configuration.
    pub seconds: i64,
    /// One for each configuration, in the order given.
    pub runs: Vec<Run>,
}

/// The jobs under one configuration.
#[derive(Debug, Serialize)]
pub struct Run {
    /// The configuration's file.
    pub config: PathBuf,
    /// Jobs that none of its nodes can hold.
    pub refused_jobs: usize,
    /// Jobs whose partition it lacks, which went to its default one.
    pub moved_jobs: usize,
    /// Hours, cost and waiting.
    #[serde(flatten)]
    pub usage: Usage,
    /// Each job, if asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub placements: Vec<Placement>,
}

/// Where and when one job ran.
#[derive(Debug, Serialize)]
pub struct Placement {
    /// Its id in the trace.
    pub job: String,
    /// Its nodes, as a host list.
    pub nodes: String,
    /// When it began.
    pub start: i64,
}

/// Runs `trace` through each of `clusters`.
pub fn replay(trace: &Trace, clusters: &[Cluster], settings: &Settings) -> Result<Comparison> {
    let routers = clusters
        .iter()
        .map(|cluster| Router::new(trace, cluster, settings))
        .collect::<Result<Vec<_>>>()?;
    // Totals over different jobs would flatter the configuration that refuses more.
    let mut refusals = vec![0; clusters.len()];
    let mut arrivals: Vec<Vec<Arrival>> =
        clusters.iter().map(|_| Vec::with_capacity(trace.jobs.len())).collect();
    let mut kept: Vec<&Record> = Vec::with_capacity(trace.jobs.len());
    for record in &trace.jobs {
        let start = kept.first().unwrap_or(&record).submit;
        for ((router, own), refused) in routers.iter().zip(&mut arrivals).zip(&mut refusals) {
            match router.route(record) {
                Some((job, partition)) => own.push(Arrival {
                    job,
                    partition,
                    submit: record.submit - start,
                    seconds: record.seconds,
                }),
                None => *refused += 1,
            }
        }
        if arrivals.iter().all(|own| own.len() > kept.len()) {
            kept.push(record);
        }
        arrivals.iter_mut().for_each(|own| own.truncate(kept.len()));
    }
    let Some(first) = kept.first() else {
        let counts: Vec<_> = clusters
            .iter()
            .zip(&refusals)
            .map(|(cluster, count)| format!("{} refuses {count}", cluster.path.display()))
            .collect();
        return Err(Error(format!(
            "none of the {} jobs fits everywhere ({}); `farspan nodes fit` says why",
            trace.jobs.len(),
            counts.join(", ")
        )));
    };

    let moved: Vec<_> = routers
        .iter()
        .map(|router| kept.iter().filter(|record| router.moves(record)).count())
        .collect();
    let histories: Vec<History> = std::thread::scope(|scope| {
        let spawn = |(router, own)| {
            let Router { cluster, nodes, .. } = router;
            scope.spawn(move || engine::run(cluster, nodes, Vec::as_slice(own), settings))
        };
        let threads: Vec<_> = routers.into_iter().zip(&arrivals).map(spawn).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    let seconds =
        histories.iter().zip(&arrivals).map(|(history, own)| history.end(own)).max().unwrap_or(0);
    let run = |index: usize| {
        let (cluster, own, history) = (&clusters[index], &arrivals[index], &histories[index]);
        let placement = |position: usize| {
            let (start, first) = history.started[position];
            let mut nodes = history.nodes[first..first + own[position].job.nodes as usize].to_vec();
            nodes.sort_unstable();
            let nodes = hostlist::compress(nodes.iter().map(|&node| &cluster.nodes[node].name));
            Placement { job: trace.id(kept[position]).to_owned(), nodes, start }
        };
        Run {
            config: cluster.path.clone(),
            refused_jobs: refusals[index],
            moved_jobs: moved[index],
            usage: summary::usage(cluster, own, history, seconds),
            placements: (0..if settings.placements { kept.len() } else { 0 })
                .map(placement)
                .collect(),
        }
    };
    Ok(Comparison {
        caveat: CAVEAT,
        jobs: kept.len(),
        refused_jobs: trace.jobs.len() - kept.len(),
        unfinished_jobs: trace.unfinished,
        start: first.submit,
        seconds,
        runs: (0..clusters.len()).map(run).collect(),
    })
}

/// Gives each recorded job a partition and a shape in one cluster.
struct Router<'a> {
    cluster: &'a Cluster,
    nodes: Nodes<'a>,
    /// By the trace's partition number.
    namesakes: Vec<Option<usize>>,
    /// Where other jobs may go, in order of preference.
    others: Vec<usize>,
}

impl<'a> Router<'a> {
    fn new(trace: &Trace, cluster: &'a Cluster, settings: &Settings) -> Result<Self> {
        let nodes = Nodes::new(cluster, settings.version);
        if settings.smallest_partition {
            let mut others: Vec<_> = (0..cluster.partitions.len()).collect();
            others.sort_by_key(|&index| {
                let partition = &cluster.partitions[index];
                (
                    partition
                        .groups
                        .iter()
                        .map(|&group| cluster.groups[group].configured_mib)
                        .max(),
                    partition.nodes.len(),
                )
            });
            return Ok(Self { cluster, nodes, namesakes: Vec::new(), others });
        }
        let position =
            |name: &String| cluster.partitions.iter().position(|partition| partition.name == *name);
        let mut router = Self {
            cluster,
            nodes,
            namesakes: trace.partitions.iter().map(position).collect(),
            others: Vec::new(),
        };
        if trace.jobs.iter().any(|record| router.namesake(record).is_none()) {
            router.others.push(cluster.find_partition(None)?);
        }
        Ok(router)
    }

    fn namesake(&self, record: &Record) -> Option<usize> {
        *self.namesakes.get(record.partition? as usize)?
    }

    fn moves(&self, record: &Record) -> bool {
        record.partition.is_some_and(|name| self.namesakes.get(name as usize) == Some(&None))
    }

    fn route(&self, record: &Record) -> Option<(Job, usize)> {
        let own = self.namesake(record);
        let candidates = if own.is_some() { own.as_slice() } else { &self.others };
        let mut best: Option<(Job, usize)> = None;
        for &partition in candidates {
            let Some(job) = self.shape(record, partition) else { continue };
            // A small partition is no saving if it splits a job that another keeps together.
            if job.nodes <= record.nodes.unwrap_or(1) {
                return Some((job, partition));
            }
            best = best.filter(|(other, _)| other.nodes <= job.nodes).or(Some((job, partition)));
        }
        best
    }

    /// The job on as many nodes as it asked for, or on the fewest that its CPUs need.
    fn shape(&self, record: &Record, index: usize) -> Option<Job> {
        let partition = &self.cluster.partitions[index];
        let on = |nodes: u32| Job {
            nodes,
            tasks_per_node: record.cpus.div_ceil(nodes),
            cpus_per_task: 1,
            gpus_per_node: record.gpus.div_ceil(nodes),
            memory: match record.memory {
                Requested::Default => None,
                Requested::Each(memory) => Some(memory),
                Requested::Total(mib) => Some(Memory::PerNode(mib.div_ceil(nodes.into()))),
            },
            exclusive: false,
            states_nodes: true,
            states_tasks_per_node: nodes > 1,
        };
        // Without a node count, memory per CPU can force a split too.
        let per_cpu = match (record.nodes, on(1).memory_in(partition)) {
            (None, Memory::PerCpu(mib)) if self.cluster.counts_memory => mib,
            _ => 0,
        };
        let groups = partition.groups.iter().map(|&group| &self.cluster.groups[group]);
        let widest = groups.map(|group| {
            let affordable = group
                .schedulable_mib()
                .checked_div(per_cpu)
                .unwrap_or(u64::MAX)
                .min(group.cpus.into()) as u32;
            affordable - affordable % group.cpu_unit
        });
        let job = on(record
            .cpus
            .div_ceil(widest.max().filter(|&cpus| cpus > 0)?)
            .max(record.nodes.unwrap_or(1)));
        let mut found = 0;
        let enough = self.nodes.suitable(&job, index).any(|(_, count)| {
            found += count;
            found >= job.nodes as usize
        });
        enough.then_some(job)
    }
}
