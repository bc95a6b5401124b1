//! Which nodes Slurm's `select/cons_tres` gives a job, without a topology plugin.
//!
//! Running nodes come before stopped ones, and lower weights first; `runs` chooses among equals.

mod room;
mod runs;

use std::ops::Range;
use std::str::FromStr;

use fixedbitset::FixedBitSet;

use room::Room;
use runs::{Run, Stretch, Wanted, take_best_runs};

use crate::config::{Cluster, Group, Memory, Partition};
use crate::job::{Job, Share};

/// The Slurm releases that differ in how they rank nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlurmVersion {
    /// Up to 22.05, stopped nodes ignore `Weight`, and groups with no started node come first.
    Until22_05,
    /// From 23.02 to 24.11, a booting node ranks as a running one.
    From23_02,
    /// From 25.05, booting nodes rank between running and stopped ones.
    From25_05,
    /// From 26.05, a job limited to one node takes the first that has room, not the tightest.
    From26_05,
}

impl FromStr for SlurmVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('.').and_then(|(year, _)| year.parse().ok()) {
            Some(14..=22_u32) => Ok(Self::Until22_05),
            Some(23..=24) => Ok(Self::From23_02),
            Some(25) => Ok(Self::From25_05),
            Some(26..=99) => Ok(Self::From26_05),
            _ => Err("expected a Slurm version, such as 24.11".into()),
        }
    }
}

/// Neighbouring nodes of one group that are in the same partitions.
struct Segment {
    nodes: Range<usize>,
    group: usize,
    /// How many are running or booting.
    started: usize,
    /// Stopped and free to start, counted from the segment's first node.
    stopped: FixedBitSet,
    /// When the last of them to be started finishes booting.
    all_ready_at: i64,
}

#[derive(Clone, Copy, PartialEq)]
enum Power {
    Running,
    Booting,
    /// Running or booting.
    Started,
    Stopped,
    /// Stopped, like all of its group in the partition.
    AllStopped,
    /// Stopped, unlike some of its group in the partition.
    SomeStopped,
}

/// A job, where it may run, and when.
pub(crate) struct Query<'a> {
    pub job: &'a Job,
    /// For `--ntasks` without `--nodes`: so many tasks on any number of nodes. `job` is then one task.
    pub spread: Option<u32>,
    pub partition: usize,
    /// Whether the job may use the segment with this index, whose group is the second argument.
    pub permits: &'a dyn Fn(usize, usize) -> bool,
    pub now: i64,
}

/// The state of every node, as far as selection depends on it.
pub(crate) struct Nodes<'a> {
    cluster: &'a Cluster,
    version: SlurmVersion,
    segments: Vec<Segment>,
    segment_of: Vec<usize>,
    /// Each partition's segments, by weight and then by name.
    by_weight: Vec<Vec<usize>>,
    free: Vec<Share>,
    room: Room,
    /// When each started node finishes booting.
    ready_at: Vec<i64>,
    stretches: Vec<Stretch>,
    runs: Vec<Run>,
}

impl<'a> Nodes<'a> {
    /// An empty cluster, in which only the nodes that are always on are running.
    pub fn new(cluster: &'a Cluster, version: SlurmVersion) -> Self {
        let nodes = &cluster.nodes;
        let differs = |index: usize| {
            (nodes[index - 1].group, nodes[index - 1].always_on)
                != (nodes[index].group, nodes[index].always_on)
        };
        let mut cuts: Vec<_> =
            (1..nodes.len()).filter(|&index| differs(index)).chain([0, nodes.len()]).collect();
        for neighbours in cluster
            .partitions
            .iter()
            .flat_map(|partition| partition.nodes.chunk_by(|a, b| a + 1 == *b))
        {
            cuts.extend([neighbours[0], neighbours[0] + neighbours.len()]);
        }
        cuts.sort_unstable();
        cuts.dedup();
        let segment = |ends: &[usize]| {
            let (first, count) = (&nodes[ends[0]], ends[1] - ends[0]);
            let mut stopped = FixedBitSet::with_capacity(count);
            stopped.set_range(.., !first.always_on);
            let started = if first.always_on { count } else { 0 };
            Segment {
                nodes: ends[0]..ends[1],
                group: first.group,
                started,
                stopped,
                all_ready_at: i64::MIN,
            }
        };
        let segments: Vec<_> = cuts.windows(2).map(segment).collect();
        let segment_of: Vec<usize> = (0..)
            .zip(&segments)
            .flat_map(|(index, each)| each.nodes.clone().map(move |_| index))
            .collect();
        let by_weight = |partition: &Partition| {
            let mut members: Vec<_> =
                partition.nodes.iter().map(|&node| segment_of[node]).collect();
            members.dedup();
            members.sort_by_key(|&index| cluster.groups[segments[index].group].weight);
            members
        };
        let free: Vec<_> =
            nodes.iter().map(|node| Share::all_of(&cluster.groups[node.group])).collect();
        let mut room = Room::new(nodes.len());
        (0..nodes.len())
            .filter(|&node| nodes[node].always_on)
            .for_each(|node| room.set(node, Some(free[node])));
        Self {
            cluster,
            version,
            by_weight: cluster.partitions.iter().map(by_weight).collect(),
            free,
            room,
            ready_at: vec![i64::MIN; nodes.len()],
            segments,
            segment_of,
            stretches: Vec::new(),
            runs: Vec::new(),
        }
    }

    pub fn segment_of(&self, node: usize) -> usize {
        self.segment_of[node]
    }

    pub fn segment_count(&self) -> usize {
        self.segments.len()
    }

    /// The index and node count of each segment of `partition` whose empty nodes can hold `job`.
    pub fn suitable(&self, job: &Job, partition: usize) -> impl Iterator<Item = (usize, usize)> {
        let cluster = self.cluster;
        let each = self.by_weight[partition].iter().map(|&index| (index, &self.segments[index]));
        each.filter(move |(_, segment)| {
            job.share(cluster, &cluster.partitions[partition], &cluster.groups[segment.group])
                .is_ok()
        })
        .map(|(index, segment)| (index, segment.nodes.len()))
    }

    /// Puts the nodes that Slurm would choose in `chosen`; false if the job has to wait.
    pub fn select(&mut self, query: &Query, chosen: &mut Vec<usize>) -> bool {
        chosen.clear();
        let job = query.job;
        let mut wanted = Wanted {
            nodes: job.nodes,
            cpus: i64::from(query.spread.unwrap_or(0)) * i64::from(job.cpus_per_task),
        };
        let order: &[Power] = match self.version {
            SlurmVersion::From25_05 | SlurmVersion::From26_05 => {
                &[Power::Running, Power::Booting, Power::Stopped]
            }
            SlurmVersion::From23_02 => &[Power::Started, Power::Stopped],
            SlurmVersion::Until22_05 => &[Power::Started, Power::AllStopped, Power::SomeStopped],
        };
        let (mut stretches, mut runs) =
            (std::mem::take(&mut self.stretches), std::mem::take(&mut self.runs));
        'search: for &power in order {
            let weightless = matches!(power, Power::AllStopped | Power::SomeStopped);
            let weight = |&index: &usize| self.cluster.groups[self.segments[index].group].weight;
            for tier in self.by_weight[query.partition]
                .chunk_by(|a, b| weightless || weight(a) == weight(b))
            {
                stretches.clear();
                for &index in tier {
                    self.offer(query, index, power, &mut stretches);
                }
                if weightless {
                    stretches.sort_unstable_by_key(|stretch| stretch.first);
                }
                if self.cluster.partitions[query.partition].least_loaded {
                    self.take_least_loaded(&mut stretches, &mut wanted, chosen);
                } else if self.version == SlurmVersion::From26_05
                    && job.nodes == 1
                    && job.states_nodes
                {
                    stretches.iter().take(1).for_each(|first| wanted.take(first, chosen));
                } else {
                    take_best_runs(&stretches, &mut runs, &mut wanted, chosen);
                }
                if wanted.is_met() {
                    break 'search;
                }
            }
        }
        (self.stretches, self.runs) = (stretches, runs);
        wanted.is_met()
    }

    /// Appends the nodes of one segment that are in this `power` state and have room for the job.
    fn offer(&self, query: &Query, index: usize, power: Power, stretches: &mut Vec<Stretch>) {
        let (segment, job) = (&self.segments[index], query.job);
        let stopped = matches!(power, Power::Stopped | Power::AllStopped | Power::SomeStopped);
        let none = match power {
            Power::Running | Power::Started => segment.started == 0,
            Power::Booting => segment.all_ready_at <= query.now,
            _ => segment.started == segment.nodes.len(),
        };
        if none || !(query.permits)(index, segment.group) {
            return;
        }
        let (partition, group) =
            (&self.cluster.partitions[query.partition], &self.cluster.groups[segment.group]);
        let Ok(share) = job.share(self.cluster, partition, group) else { return };
        let cpus_offered = self.measure(query, group);
        let base = segment.nodes.start;
        if stopped {
            let mut siblings =
                self.by_weight[query.partition].iter().map(|&other| &self.segments[other]);
            let touched = |other: &Segment| other.group == segment.group && other.started > 0;
            if power != Power::Stopped && siblings.any(touched) != (power == Power::SomeStopped) {
                return;
            }
            let (cpus, mut first) = (cpus_offered(&Share::all_of(group)), 0);
            for end in segment.stopped.zeroes().chain([segment.nodes.len()]) {
                if end > first {
                    stretches.push(Stretch {
                        first: base + first,
                        count: (end - first) as u32,
                        cpus,
                    });
                }
                first = end + 1;
            }
            return;
        }
        let wants_tightest = job.nodes == 1 && query.spread.is_none() && !partition.least_loaded;
        for node in self.room.candidates(segment.nodes.clone(), share) {
            let in_state = || {
                power == Power::Started
                    || (self.ready_at[node] > query.now) == (power == Power::Booting)
            };
            if self.free[node].covers(&share) && in_state() {
                stretches.push(Stretch {
                    first: node,
                    count: 1,
                    cpus: cpus_offered(&self.free[node]),
                });
                if wants_tightest && runs::passed_the_best(stretches, job.cpus_per_node()) {
                    return;
                }
            }
        }
    }

    /// How many CPUs Slurm credits a node with when it compares nodes that all have room for the job.
    fn measure(&self, query: &Query, group: &Group) -> impl Fn(&Share) -> u32 {
        let (job, partition) = (query.job, &self.cluster.partitions[query.partition]);
        let per_cpu = match job.memory_in(partition) {
            Memory::PerCpu(mib) if self.cluster.counts_memory => Some(mib),
            _ => None,
        };
        let recent = self.version != SlurmVersion::Until22_05;
        let (exclusive, has_gpus) = (job.is_exclusive_in(partition), job.gpus_per_node > 0);
        let most_tasks = match query.spread {
            Some(_) => None,
            None if has_gpus => {
                (job.states_tasks_per_node || job.nodes == 1).then_some(job.tasks_per_node)
            }
            None => {
                (recent && job.states_tasks_per_node && !exclusive).then_some(job.tasks_per_node)
            }
        };
        let gpus_per_task = query.spread.map_or(0, |_| job.gpus_per_node);
        let whole_tasks = per_cpu.is_some() || (recent && !has_gpus);
        let step = if self.cluster.counts_cores { group.cpu_unit } else { 1 };
        let per_task = job.cpus_per_task;
        move |free| {
            let mut cpus = free.cpus;
            if let Some(mib) = per_cpu.filter(|mib| mib * u64::from(cpus) > free.mib) {
                cpus = (free.mib / mib) as u32 / step * step;
            }
            if whole_tasks {
                cpus -= cpus % per_task;
            }
            let tasks = most_tasks.or(free.gpus.checked_div(gpus_per_task));
            tasks.map_or(cpus, |tasks| cpus.min(tasks.saturating_mul(per_task)))
        }
    }

    /// `LLN`: the nodes with the largest share of their CPUs free, the first of equals.
    fn take_least_loaded(
        &self,
        stretches: &mut [Stretch],
        wanted: &mut Wanted,
        chosen: &mut Vec<usize>,
    ) {
        let load = |stretch: &Stretch| {
            let all = self.cluster.groups[self.cluster.nodes[stretch.first].group].cpus;
            f64::from(all) / f64::from(self.free[stretch.first].cpus)
        };
        stretches.sort_by(|a, b| load(a).total_cmp(&load(b)));
        stretches.iter().for_each(|stretch| wanted.take(stretch, chosen));
    }

    pub fn is_stopped(&self, node: usize) -> bool {
        let segment = &self.segments[self.segment_of[node]];
        segment.stopped[node - segment.nodes.start]
    }

    pub fn ready_at(&self, node: usize) -> i64 {
        self.ready_at[node]
    }

    pub fn start(&mut self, node: usize, ready_at: i64) {
        let segment = &mut self.segments[self.segment_of[node]];
        segment.stopped.remove(node - segment.nodes.start);
        segment.started += 1;
        (segment.all_ready_at, self.ready_at[node]) = (ready_at, ready_at);
        self.room.set(node, Some(self.free[node]));
    }

    /// A node on its way down can be neither used nor started.
    pub fn begin_stop(&mut self, node: usize) {
        self.segments[self.segment_of[node]].started -= 1;
        self.room.set(node, None);
    }

    pub fn finish_stop(&mut self, node: usize) {
        let segment = &mut self.segments[self.segment_of[node]];
        segment.stopped.insert(node - segment.nodes.start);
    }

    pub fn take(&mut self, node: usize, share: Share) {
        let free = &mut self.free[node];
        (free.cpus, free.gpus, free.mib) =
            (free.cpus - share.cpus, free.gpus - share.gpus, free.mib - share.mib);
        self.room.set(node, Some(*free));
    }

    pub fn release(&mut self, node: usize, share: Share) {
        let free = &mut self.free[node];
        (free.cpus, free.gpus, free.mib) =
            (free.cpus + share.cpus, free.gpus + share.gpus, free.mib + share.mib);
        self.room.set(node, Some(*free));
    }
}
