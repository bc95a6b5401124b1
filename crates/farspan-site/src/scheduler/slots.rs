//! What PBS and LSF have in common: hosts listed once per slot, and requests counted in slots.

use std::collections::HashMap;

use farspan_plan::{Grant, Shape, Size, hostfile, hostlist};

use crate::{Command, Error, Result, Surroundings};

/// Set in a job whose scheduler counts only CPUs, when each rank was asked for with several.
pub const SLOTS_PER_RANK: &str = "FARSPAN_SLOTS_PER_RANK";

/// Set in a job that was queued in place of a rerun, to the id that users know it by.
pub const FIRST_JOB: &str = "FARSPAN_FIRST_JOB";

/// Sums the slots of each host, in the order in which hosts first appear. Names are kept whole,
/// since two hosts may differ only after the first dot.
pub fn tally<'a>(slots: impl IntoIterator<Item = (&'a str, u32)>) -> Vec<Grant> {
    let (mut grants, mut places) = (Vec::<Grant>::new(), HashMap::new());
    for (name, count) in slots {
        let place = *places.entry(name.to_ascii_lowercase()).or_insert(grants.len());
        match grants.get_mut(place) {
            Some(grant) => grant.cpus = grant.cpus.map(|cpus| cpus.saturating_add(count)),
            None => grants.push(Grant { name: name.into(), cpus: Some(count), ..Grant::default() }),
        }
    }
    grants
}

fn is_host(name: &str) -> bool {
    !name.contains('[') && hostlist::expand(name).is_ok_and(|names| names == [name])
}

/// The nodes, unless there is none or one has no host's name.
pub fn checked(nodes: Vec<Grant>) -> Option<Vec<Grant>> {
    (!nodes.is_empty() && nodes.iter().all(|node| is_host(&node.name))).then_some(nodes)
}

/// The hosts in the file that `variable` names, one for each slot.
pub fn read_file(site: &dyn Surroundings, variable: &str) -> Result<Vec<String>> {
    let path = site.var(variable).ok_or(Error(format!("{variable} is not set")))?;
    let text = site.read(path.as_ref()).map_err(|error| Error(format!("{variable}: {error}")))?;
    let mut hosts = Vec::new();
    for (index, line) in hostfile::lines(&text).enumerate() {
        match line {
            "" => {}
            host if is_host(host) => hosts.push(host.to_string()),
            other => {
                let line = index + 1;
                return Err(Error(format!(
                    "{path} ({variable}), line {line}: {other:?} is not one host's name"
                )));
            }
        }
    }
    match hosts.is_empty() {
        true => Err(Error(format!("{path} ({variable}) names no host"))),
        false => Ok(hosts),
    }
}

/// The number of ranks that a job with these slots was asked for.
pub fn ranks(site: &dyn Surroundings, nodes: &[Grant]) -> u32 {
    let each = site.var(SLOTS_PER_RANK).and_then(|each| each.parse().ok()).unwrap_or(1u32).max(1);
    nodes.iter().map(|node| (node.cpus.unwrap_or(1) / each).max(1)).fold(0, u32::saturating_add)
}

/// A request as equal pieces, none of which may be split between hosts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Chunks {
    pub count: u64,
    /// Whether each needs a host of its own.
    pub scattered: bool,
    pub ranks: u64,
    pub cpus: u64,
    pub gpus: u64,
    pub memory: Option<Size>,
}

impl Chunks {
    /// `None` if the shape leaves everything to the script's directives and the site's defaults.
    pub fn of(shape: &Shape) -> Option<Self> {
        if (Shape { bind: Default::default(), ..shape.clone() }) == Shape::default() {
            return None;
        }
        let (count, ranks, scattered) = match (shape.node_count(), shape.ranks) {
            // Memory is per node, so it can be asked for only once the nodes are settled.
            (None, Some(ranks)) if shape.mem.is_some() => (1, ranks, true),
            (None, Some(ranks)) => (ranks, 1, false),
            (nodes, _) => (nodes.unwrap_or(1), shape.busiest_node().unwrap_or(1), true),
        };
        let times = |each: u32| u64::from(ranks) * u64::from(each);
        let cpus = times(shape.cpus_per_rank.unwrap_or(1));
        let memory = shape.mem.or(shape.mem_per_cpu.map(|each| each.share(cpus, 1)));
        Some(Self {
            count: count.into(),
            scattered,
            ranks: ranks.into(),
            cpus,
            gpus: times(shape.gpus_per_rank.unwrap_or(0)),
            memory: memory.filter(|&memory| memory > Size(0)),
        })
    }
}

/// Neither scheduler has a way to say "all of the memory" other than "all of the node".
pub fn wants_whole_nodes(request: &farspan_plan::Request) -> bool {
    request.exclusive || request.shape.mem.or(request.shape.mem_per_cpu) == Some(Size(0))
}

/// A job's name in the characters that neither scheduler refuses or gives a meaning to.
/// Farspan's record keeps the name as it was given.
pub fn plain_name(name: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' };
    let lead = if name.starts_with(|c: char| c.is_ascii_alphabetic()) { "" } else { "j" };
    lead.chars().chain(name.chars().map(plain)).take(200).collect()
}

/// The two words of an option, if it has a value.
pub fn flag(name: &str, value: Option<impl ToString>) -> impl Iterator<Item = String> {
    value.into_iter().flat_map(move |value| [name.to_string(), value.to_string()])
}

/// The only id in a reply. Of two different ones, neither can be trusted.
pub fn only_id<'a>(mut ids: impl Iterator<Item = &'a str>) -> Option<String> {
    let first = ids.next()?;
    ids.all(|other| other == first).then(|| first.into())
}

/// Keeps the variables of the job that this is in from reaching the one that `command` queues.
pub fn outside_job(site: &dyn Surroundings, command: Command) -> Command {
    let names = site.variable_names().into_iter();
    command.unset(names.filter(|name| crate::variables::belongs_to_job(name.as_bytes())))
}
