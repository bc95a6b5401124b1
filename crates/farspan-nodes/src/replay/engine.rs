//! Runs jobs through a cluster whose nodes start on demand and stop when idle.
//!
//! Jobs start in order of submission. One that has to wait holds back later jobs from the nodes
//! that it could use, and from no others.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};

use super::Settings;
use crate::config::Cluster;
use crate::job::Job;
use crate::select::{Nodes, Query};

/// `SuspendTime` where the configuration has none.
const DEFAULT_IDLE_SECONDS: i64 = 600;

/// A job that the cluster can run.
pub(super) struct Arrival {
    pub job: Job,
    pub partition: usize,
    pub submit: i64,
    pub seconds: i64,
}

/// What happened.
#[derive(Default)]
pub(super) struct History {
    /// For each job, when it began and where its nodes start in `nodes`.
    pub started: Vec<(i64, usize)>,
    pub nodes: Vec<usize>,
    /// Each time that an on-demand node was paid for: the node, from, and until (`None` if it never stops).
    pub sessions: Vec<(usize, i64, Option<i64>)>,
}

/// At one instant, these happen in this order, and all before any submission.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    JobEnds(u32),
    IdleTimeIsUp(u32),
    NodeHasStopped(u32),
}

#[derive(Clone, Default)]
struct NodeState {
    jobs: u32,
    /// Negative for never.
    idle_seconds: i64,
    idle_since: i64,
    /// Whether an `IdleTimeIsUp` is outstanding.
    timed: bool,
    paid_since: Option<i64>,
}

/// Waiting jobs that can use the same segments, oldest first.
struct Queue {
    segments: Vec<usize>,
    jobs: VecDeque<usize>,
}

struct Engine<'a> {
    cluster: &'a Cluster,
    arrivals: &'a [Arrival],
    boot_seconds: i64,
    nodes: Nodes<'a>,
    states: Vec<NodeState>,
    events: BinaryHeap<Reverse<(i64, Event)>>,
    queues: Vec<Queue>,
    queue_of: HashMap<Vec<usize>, usize>,
    /// The queues that are not empty.
    waiting: Vec<usize>,
    /// Segments that an older, waiting job has a claim on.
    held: Vec<bool>,
    /// Segments that have more to offer than when the waiting jobs were last tried.
    eased: Vec<bool>,
    chosen: Vec<usize>,
    history: History,
}

pub(super) fn run<'a>(
    cluster: &'a Cluster,
    nodes: Nodes<'a>,
    arrivals: &'a [Arrival],
    settings: &Settings,
) -> History {
    let mut states = vec![NodeState::default(); cluster.nodes.len()];
    for partition in &cluster.partitions {
        let seconds =
            settings.idle_seconds.or(partition.idle_seconds).unwrap_or(DEFAULT_IDLE_SECONDS);
        for &node in &partition.nodes {
            // A node takes the longest time of its partitions, and never is longest.
            let own = &mut states[node].idle_seconds;
            *own = if seconds < 0 || *own < 0 || cluster.nodes[node].always_on {
                -1
            } else {
                seconds.max(*own)
            };
        }
    }
    let mut engine = Engine {
        cluster,
        arrivals,
        boot_seconds: settings.boot_seconds,
        held: vec![false; nodes.segment_count()],
        eased: vec![false; nodes.segment_count()],
        nodes,
        states,
        events: BinaryHeap::new(),
        queues: Vec::new(),
        queue_of: HashMap::new(),
        waiting: Vec::new(),
        chosen: Vec::new(),
        history: History { started: vec![(0, 0); arrivals.len()], ..History::default() },
    };
    for (index, arrival) in arrivals.iter().enumerate() {
        engine.advance(arrival.submit);
        if !engine.start(index, arrival.submit) {
            engine.enqueue(index);
        }
    }
    engine.advance(i64::MAX);
    let still_on = engine
        .states
        .iter()
        .enumerate()
        .filter_map(|(node, state)| Some((node, state.paid_since?, None)));
    engine.history.sessions.extend(still_on);
    engine.history
}

impl Engine<'_> {
    fn advance(&mut self, until: i64) {
        let mut freed = false;
        while let Some(&Reverse((now, event))) =
            self.events.peek().filter(|Reverse((time, _))| *time <= until)
        {
            self.events.pop();
            match event {
                Event::JobEnds(job) => self.end(job as usize, now),
                Event::IdleTimeIsUp(node) => self.stop_if_idle(node as usize, now),
                Event::NodeHasStopped(node) => {
                    self.nodes.finish_stop(node as usize);
                    self.eased[self.nodes.segment_of(node as usize)] = true;
                }
            }
            freed |= !matches!(event, Event::IdleTimeIsUp(_));
            // Jobs that end together free their nodes together, before any of them is stopped.
            let more_ends = matches!(self.events.peek(), Some(Reverse((time, Event::JobEnds(_)))) if *time == now);
            if freed && !more_ends && !self.waiting.is_empty() {
                self.start_waiting(now);
                freed = false;
            }
        }
    }

    /// Starts a job if there is room on nodes that are not held.
    fn start(&mut self, index: usize, now: i64) -> bool {
        let Arrival { job, partition, seconds, .. } = &self.arrivals[index];
        let query = Query {
            job,
            spread: None,
            partition: *partition,
            permits: &|segment, _| !self.held[segment],
            now,
        };
        if !self.nodes.select(&query, &mut self.chosen) {
            return false;
        }
        let mut begins = now;
        for &node in &self.chosen {
            if self.nodes.is_stopped(node) {
                self.nodes.start(node, now + self.boot_seconds);
                self.states[node].paid_since = Some(now);
            }
            self.nodes.take(node, share(self.cluster, &self.arrivals[index], node));
            self.states[node].jobs += 1;
            begins = begins.max(self.nodes.ready_at(node));
        }
        self.history.started[index] = (begins, self.history.nodes.len());
        self.history.nodes.extend(&self.chosen);
        self.events.push(Reverse((begins + seconds, Event::JobEnds(index as u32))));
        true
    }

    fn enqueue(&mut self, index: usize) {
        let arrival = &self.arrivals[index];
        let segments: Vec<_> = self
            .nodes
            .suitable(&arrival.job, arrival.partition)
            .map(|(segment, _)| segment)
            .collect();
        segments.iter().for_each(|&segment| self.held[segment] = true);
        let queue = *self.queue_of.entry(segments).or_insert_with_key(|segments| {
            self.queues.push(Queue { segments: segments.clone(), jobs: VecDeque::new() });
            self.queues.len() - 1
        });
        if self.queues[queue].jobs.is_empty() {
            self.waiting.push(queue);
        }
        self.queues[queue].jobs.push_back(index);
    }

    fn start_waiting(&mut self, now: i64) {
        self.held.fill(false);
        let mut heads: BinaryHeap<_> = self
            .waiting
            .drain(..)
            .map(|queue| Reverse((self.queues[queue].jobs[0], queue)))
            .collect();
        while let Some(Reverse((job, queue))) = heads.pop() {
            let promising = |&segment: &usize| self.eased[segment] && !self.held[segment];
            if self.queues[queue].segments.iter().any(promising) && self.start(job, now) {
                self.queues[queue].segments.iter().for_each(|&segment| self.eased[segment] = true);
                self.queues[queue].jobs.pop_front();
                heads.extend(self.queues[queue].jobs.front().map(|&next| Reverse((next, queue))));
            } else {
                self.queues[queue].segments.iter().for_each(|&segment| self.held[segment] = true);
                self.waiting.push(queue);
            }
        }
        self.eased.fill(false);
    }

    fn end(&mut self, index: usize, now: i64) {
        let (arrival, first) = (&self.arrivals[index], self.history.started[index].1);
        for &node in &self.history.nodes[first..first + arrival.job.nodes as usize] {
            self.nodes.release(node, share(self.cluster, arrival, node));
            self.eased[self.nodes.segment_of(node)] = true;
            let state = &mut self.states[node];
            (state.jobs, state.idle_since) = (state.jobs - 1, now);
            if state.jobs == 0 && state.idle_seconds >= 0 && !state.timed {
                state.timed = true;
                self.events
                    .push(Reverse((now + state.idle_seconds, Event::IdleTimeIsUp(node as u32))));
            }
        }
    }

    fn stop_if_idle(&mut self, node: usize, now: i64) {
        let state = &mut self.states[node];
        let due = state.idle_since + state.idle_seconds;
        state.timed = state.jobs == 0 && due > now;
        if state.timed {
            self.events.push(Reverse((due, Event::IdleTimeIsUp(node as u32))));
        } else if state.jobs == 0 {
            self.history
                .sessions
                .extend(state.paid_since.take().map(|since| (node, since, Some(now))));
            self.nodes.begin_stop(node);
            self.events.push(Reverse((
                now + self.cluster.stop_seconds,
                Event::NodeHasStopped(node as u32),
            )));
        }
    }
}

fn share(cluster: &Cluster, arrival: &Arrival, node: usize) -> crate::job::Share {
    let (partition, group) =
        (&cluster.partitions[arrival.partition], &cluster.groups[cluster.nodes[node].group]);
    arrival.job.share(cluster, partition, group).expect("the node was selected for the job")
}
