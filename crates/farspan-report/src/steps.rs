//! A job's steps in the compact form that the page's script reads.

use std::collections::HashMap;

use farspan_launch::jobs::{State, Status};
use farspan_launch::record::{self, Traffic};
use serde::Serialize;

/// The most of a command that the page shows.
const LONGEST: usize = 400;

/// A host's position, the first rank there, how many, their budget, and the sum of their peaks.
type Part = (usize, u32, usize, u64, Option<u64>);

/// The id after the job's, state, command, detail, then when it was queued, started and ended, in
/// milliseconds after the job was, its parts, and its traffic.
#[derive(Serialize)]
struct Step<'a>(
    &'a str,
    State,
    String,
    &'a str,
    u64,
    Option<u64>,
    Option<u64>,
    Vec<Part>,
    Option<&'a Traffic>,
);

#[derive(Serialize)]
struct Data<'a> {
    /// What the ids of all steps start with.
    prefix: &'a str,
    hosts: Vec<&'a str>,
    /// When the page was written, or else the job ended.
    now: u64,
    /// The step to show first.
    chosen: usize,
    steps: Vec<Step<'a>>,
}

pub fn brief(text: String) -> String {
    text.char_indices().nth(LONGEST).map(|(at, _)| format!("{}…", &text[..at])).unwrap_or(text)
}

/// What a step's ranks held together on its node number `node`, if that was recorded.
pub fn peak(step: &Status, node: usize) -> Option<u64> {
    let alone = step.nodes.len() == 1 && step.nodes[0].ranks.len() == 1;
    let peak = step.node_peaks.get(node).copied().or(step.peak_memory.filter(|_| alone));
    // Nothing is known of a node that was lost.
    peak.map(|peak| peak.0).filter(|&peak| peak > 0)
}

/// `steps` as JSON. The timeline has the pool's `hosts` in their order, and then any others.
pub fn data<'a>(
    job: &'a Status,
    steps: &'a [Status],
    hosts: Vec<&'a str>,
    chosen: usize,
) -> String {
    let origin = steps.iter().map(|step| step.queued).min().unwrap_or(job.queued);
    let since = |time: u64| time.saturating_sub(origin);
    let own = steps.iter().all(|step| step.id.starts_with(&job.id));
    let latest = steps.iter().flat_map(|step| [Some(step.queued), step.started, step.ended]);
    let now = if job.outcome.is_none() { Some(record::now()) } else { job.ended };
    let mut position: HashMap<&str, usize> = hosts.iter().copied().zip(0..).collect();
    let mut data = Data {
        prefix: if own { &job.id } else { "" },
        hosts,
        now: since(latest.chain([now]).flatten().max().unwrap_or(0)),
        chosen,
        steps: Vec::with_capacity(steps.len()),
    };
    for step in steps {
        let mut host = |name: &'a str| {
            *position.entry(name).or_insert_with(|| {
                data.hosts.push(name);
                data.hosts.len() - 1
            })
        };
        let mut parts: Vec<Part> = Vec::new();
        for (index, node) in step.nodes.iter().enumerate() {
            let first = node.ranks.first().map_or(0, |process| process.rank);
            let (ranks, budget) = (node.ranks.len(), node.memory.0);
            parts.push((host(&node.host), first, ranks, budget, peak(step, index)));
        }
        // An element of an array has only hosts, and a step that did not start the one to blame.
        let blamed = step.outcome.as_ref().and_then(|outcome| outcome.host.as_deref());
        let hosts = Some(step.hosts.as_str()).filter(|hosts| !hosts.is_empty()).or(blamed);
        if let Some(hosts) = hosts.filter(|_| parts.is_empty()) {
            parts.push((host(hosts), 0, 0, 0, None));
        }
        data.steps.push(Step(
            &step.id[data.prefix.len()..],
            step.state,
            brief(step.title()),
            &step.detail,
            since(step.queued),
            step.started.map(since),
            step.ended.map(since),
            parts,
            step.traffic.as_ref(),
        ));
    }
    serde_json::to_string(&data).expect("these values can be written as JSON")
}
