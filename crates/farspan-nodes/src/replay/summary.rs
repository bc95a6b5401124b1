//! Totals and time series of one replay.

use serde::Serialize;

use super::engine::{Arrival, History};
use crate::config::Cluster;

const HOUR: f64 = 3600.0;

/// The most points in a time series.
const POINTS: i64 = 200;

/// What running the jobs took under one configuration.
#[derive(Debug, Serialize)]
pub struct Usage {
    /// Hours of all nodes, booting and idle ones included.
    pub node_hours: f64,
    /// Their cost; `None` unless every node that ran has a price.
    pub cost: Option<f64>,
    /// How often a node was started.
    pub boots: usize,
    /// CPU-hours that jobs asked for, as a share of those paid for.
    pub cpu_use: f64,
    /// Seconds from submission to start, booting included.
    pub wait: Waits,
    /// The groups that ran at all.
    pub groups: Vec<GroupUsage>,
    /// How the replay unfolded.
    pub series: Series,
}

/// Waiting times, in seconds.
#[derive(Debug, Serialize)]
pub struct Waits {
    /// The mean.
    pub mean: f64,
    /// What 95% of jobs stayed within.
    pub p95: i64,
    /// The longest.
    pub longest: i64,
}

/// The use of one group of nodes.
#[derive(Debug, Serialize)]
pub struct GroupUsage {
    /// Its nodes, as a host list.
    pub nodes: String,
    /// Their hours.
    pub node_hours: f64,
    /// Their cost, if they have a price.
    pub cost: Option<f64>,
}

/// Means over equal intervals from the first submission. All lists have the same length.
#[derive(Debug, Serialize)]
pub struct Series {
    /// The length of an interval.
    pub step_seconds: i64,
    /// Nodes being paid for.
    pub nodes: Vec<f64>,
    /// Their CPUs.
    pub cpus: Vec<f64>,
    /// CPUs that running jobs asked for.
    pub busy_cpus: Vec<f64>,
    /// Jobs submitted and not yet started.
    pub waiting_jobs: Vec<f64>,
    /// The hourly price of those nodes that have one.
    pub cost_per_hour: Vec<f64>,
}

impl History {
    /// When the last job ends or the last node stops.
    pub(super) fn end(&self, arrivals: &[Arrival]) -> i64 {
        let jobs =
            self.started.iter().zip(arrivals).map(|((start, _), arrival)| start + arrival.seconds);
        jobs.chain(self.sessions.iter().filter_map(|session| session.2)).max().unwrap_or(0)
    }
}

/// Nodes that never stop are paid for until `end`, which all configurations share.
pub(super) fn usage(cluster: &Cluster, arrivals: &[Arrival], history: &History, end: i64) -> Usage {
    let [mut nodes, mut cpus, mut busy, mut waiting, mut cost] =
        std::array::from_fn(|_| Level::new(end));
    let mut hours = vec![0.0; cluster.groups.len()];
    let always_on = cluster
        .nodes
        .iter()
        .enumerate()
        .filter(|(_, node)| node.always_on && cluster.groups[node.group].in_service);
    for (node, from, until) in
        history.sessions.iter().copied().chain(always_on.map(|(node, _)| (node, 0, None)))
    {
        let (index, until) = (cluster.nodes[node].group, until.unwrap_or(end));
        hours[index] += (until - from) as f64 / HOUR;
        nodes.add(from, until, 1.0);
        cpus.add(from, until, cluster.groups[index].cpus.into());
        cost.add(from, until, cluster.groups[index].price.unwrap_or(0.0));
    }
    let mut waits = Vec::with_capacity(arrivals.len());
    for (&(start, _), Arrival { job, submit, seconds, .. }) in history.started.iter().zip(arrivals)
    {
        waits.push(start - submit);
        waiting.add(*submit, start, 1.0);
        busy.add(start, start + seconds, f64::from(job.nodes) * f64::from(job.cpus_per_node()));
    }
    waits.sort_unstable();

    let used = cluster.groups.iter().zip(hours).filter(|(_, hours)| *hours > 0.0);
    let groups: Vec<_> = used
        .map(|(group, node_hours)| GroupUsage {
            nodes: group.names.clone(),
            node_hours,
            cost: group.price.map(|price| price * node_hours),
        })
        .collect();
    Usage {
        node_hours: groups.iter().map(|group| group.node_hours).sum(),
        cost: groups.iter().map(|group| group.cost).sum(),
        boots: history.sessions.len(),
        cpu_use: busy.total / cpus.total.max(1.0),
        wait: Waits {
            mean: waits.iter().map(|&wait| wait as f64).sum::<f64>() / waits.len() as f64,
            p95: waits[(waits.len() * 95).div_ceil(100) - 1],
            longest: waits[waits.len() - 1],
        },
        groups,
        series: Series {
            step_seconds: nodes.step,
            nodes: nodes.means(),
            cpus: cpus.means(),
            busy_cpus: busy.means(),
            waiting_jobs: waiting.means(),
            cost_per_hour: cost.means(),
        },
    }
}

/// A quantity that steps up and down over time, averaged over intervals.
struct Level {
    step: i64,
    /// For each interval, the net change within it, and what those changes add to its area.
    changes: Vec<(f64, f64)>,
    total: f64,
}

impl Level {
    fn new(end: i64) -> Self {
        let step = end / POINTS + 1;
        Self { step, changes: vec![(0.0, 0.0); (end / step + 1) as usize], total: 0.0 }
    }

    fn add(&mut self, from: i64, until: i64, height: f64) {
        self.total += (until - from) as f64 * height;
        for (time, change) in [(from, height), (until, -height)] {
            let (net, area) = &mut self.changes[(time / self.step) as usize];
            *net += change;
            *area += change * (self.step - time % self.step) as f64;
        }
    }

    fn means(&self) -> Vec<f64> {
        let mean = |level: &mut f64, (net, area): &(f64, f64)| {
            let mean = *level + area / self.step as f64;
            *level += net;
            Some((mean * 1e4).round().abs() / 1e4)
        };
        self.changes.iter().scan(0.0, mean).collect()
    }
}
