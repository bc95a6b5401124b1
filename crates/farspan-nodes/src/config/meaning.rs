//! What Slurm makes of its configuration lines: defaults, node order, partitions and node sets.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use farspan_plan::hostlist::{self, MAX_HOSTS};

use super::lines::{Conf, Line, Pair};
use super::{Cluster, Group, Memory, Node, Partition};
use crate::LARGEST_NODE_MIB;
use crate::error::{Result, excerpt, nearest};

/// The parameter of `SlurmctldParameters` that lets a node with less than `RealMemory` register.
pub(crate) const REGISTER_PERCENT: &str = "node_reg_mem_percent";

pub(super) fn interpret(path: &Path, conf: Conf, cgroup: Conf) -> Result<Cluster> {
    let selection = conf.get("SelectTypeParameters").map(|pair| pair.value.to_lowercase());
    let linear =
        conf.get("SelectType").is_some_and(|pair| pair.value.to_lowercase().contains("linear"));
    let selection = selection.unwrap_or_else(|| if linear { "" } else { "cr_core_memory" }.into());
    let allowed_percent = allowed_percent(&conf, &cgroup)?;

    let (mut groups, mut nodes) = (Vec::new(), Vec::new());
    for (index, record) in records(&conf, "NodeName") {
        let hosts = expand(record.head(), &record.head().value)?;
        if nodes.len() + hosts.len() > MAX_HOSTS {
            return Err(record.head().at.error(format!("more than {MAX_HOSTS} nodes")));
        }
        let group = Group { allowed_percent, ..group(index, &record, &selection)? };
        let always_on = !group.cloud;
        nodes.extend(hosts.into_iter().map(|name| Node { name, group: groups.len(), always_on }));
        groups.push(group);
    }
    nodes.sort_by(|a, b| natord::compare(&a.name, &b.name));
    if let Some([node, again]) = nodes.array_windows().find(|[a, b]| a.name == b.name) {
        let (first, second) = (&groups[node.group].at, &groups[again.group].at);
        return Err(second.error(format!("node {} is already defined at {first}", node.name)));
    }

    let names = Names::new(&conf, &groups, &nodes)?;
    let mut partitions = Vec::new();
    for (line, record) in records(&conf, "PartitionName") {
        let mut members = record.get("Nodes").map_or(Ok(Vec::new()), |pair| names.resolve(pair))?;
        members.retain(|&node| groups[nodes[node].group].in_service);
        let mut member_groups: Vec<_> = members.iter().map(|&node| nodes[node].group).collect();
        member_groups.sort_unstable();
        member_groups.dedup();
        let sharing = record.get("OverSubscribe").or_else(|| record.get("Shared"));
        let idle = record.get("SuspendTime").or_else(|| conf.get("SuspendTime"));
        partitions.push(Partition {
            name: record.head().value.clone(),
            line,
            at: record.head().at.clone(),
            nodes: members,
            groups: member_groups,
            default: record.get("Default").is_some_and(Pair::is_yes),
            exclusive: linear
                || sharing.is_some_and(|pair| pair.value.eq_ignore_ascii_case("exclusive")),
            least_loaded: selection.contains("cr_lln")
                || record.get("LLN").is_some_and(Pair::is_yes),
            default_memory: default_memory(&record, &conf)?,
            idle_seconds: idle.map(seconds).transpose()?,
        });
    }
    for node in never_suspended(&conf, &names, &partitions)? {
        nodes[node].always_on = true;
    }
    for node in &nodes {
        groups[node.group].elastic |= !node.always_on;
    }
    Ok(Cluster {
        path: path.to_owned(),
        counts_memory: selection.contains("memory"),
        counts_cores: !selection.contains("cr_cpu"),
        register_percent: register_percent(&conf)?,
        trusts_configuration: conf.get("SlurmdParameters").is_some_and(|pair| {
            pair.items().any(|item| item.eq_ignore_ascii_case("config_overrides"))
        }),
        stop_seconds: conf.get("SuspendTimeout").map_or(Ok(30), seconds)?.max(0),
        conf,
        cgroup,
        pcluster: None,
        groups,
        nodes,
        partitions,
    })
}

/// The lines that start with `key`, each completed from the `key=DEFAULT` lines above it.
fn records(conf: &Conf, key: &str) -> Vec<(usize, Line)> {
    let mut defaults: Vec<Pair> = Vec::new();
    let mut found = Vec::new();
    for (index, line) in conf.lines.iter().enumerate().filter(|(_, line)| line.head().is(key)) {
        let (head, own) = line.0.split_at(1);
        if head[0].value.eq_ignore_ascii_case("default") {
            defaults.retain(|pair| line.get(&pair.key).is_none());
            defaults.extend_from_slice(own);
        } else {
            found.push((index, Line([head, &defaults, own].concat())));
        }
    }
    found
}

fn group(line: usize, record: &Line, selection: &str) -> Result<Group> {
    let count =
        |key| record.get(key).map(|pair| Ok(pair.number(u16::MAX.into())?.max(1))).transpose();
    let size =
        |key, default| record.get(key).map_or(Ok(default), |pair| pair.number(LARGEST_NODE_MIB));
    let place = |key| record.get(key).unwrap_or(record.head()).at.clone();

    let (cores, threads) =
        (count("CoresPerSocket")?.unwrap_or(1), count("ThreadsPerCore")?.unwrap_or(1));
    let boards = count("Boards")?.unwrap_or(1);
    let stated = count("CPUs")?.or(count("Procs")?);
    let implied =
        stated.filter(|cpus| cpus % (cores * threads) == 0).map(|cpus| cpus / (cores * threads));
    let sockets =
        count("SocketsPerBoard")?.map(|each| each * boards).or(count("Sockets")?).or(implied);
    let all_cores = sockets.unwrap_or(boards) * cores;
    let countable = [all_cores / cores, all_cores, all_cores * threads];
    let cpus = stated.filter(|cpus| countable.contains(cpus)).unwrap_or(all_cores * threads);
    if cpus > u16::MAX.into() {
        return Err(record
            .head()
            .at
            .error(format!("{cpus} CPUs are more than a Slurm node can have")));
    }
    let per_core = (cpus / all_cores).max(1);
    let special = size("CoreSpecCount", 0)?.min(all_cores.min(cpus) - 1) * per_core;
    let cpu_unit =
        if selection.contains("cr_socket") { cpus / (all_cores / cores) } else { per_core };

    let configured_mib = size("RealMemory", 1)?.max(1);
    let state = record.get("State").map_or(String::new(), |pair| pair.value.to_lowercase());
    let features = record.0.iter().rfind(|pair| pair.is("Feature") || pair.is("Features"));
    Ok(Group {
        names: record.head().value.clone(),
        line,
        at: record.head().at.clone(),
        memory_at: place("RealMemory"),
        weight_at: place("Weight"),
        cpus: (cpus - special) as u32,
        cpu_unit: cpu_unit as u32,
        gpus: record.get("Gres").map_or(Ok(0), gpus)?,
        configured_mib,
        withheld_mib: Some(size("MemSpecLimit", 0)?)
            .filter(|&mib| mib < configured_mib)
            .unwrap_or(0),
        weight: record.get("Weight").map_or(Ok(1), |pair| pair.number(u32::MAX.into()))? as u32,
        features: features.iter().flat_map(|pair| pair.items()).map(str::to_owned).collect(),
        cloud: state == "cloud",
        in_service: !["future", "down", "drain", "fail", "failing"].contains(&&*state),
        elastic: false,
        allowed_percent: None,
        types: Vec::new(),
        nominal_mib: None,
        real: None,
        price: None,
    })
}

/// The GPUs in a list such as `gpu:a100:4(S:0-1),nvme:1`.
fn gpus(gres: &Pair) -> Result<u32> {
    let mut total = 0_u32;
    for item in gres
        .items()
        .filter(|item| item.split(':').next().is_some_and(|name| name.eq_ignore_ascii_case("gpu")))
    {
        let last =
            item.split('(').next().and_then(|plain| plain.rsplit(':').next()).unwrap_or_default();
        let counted = !last.is_empty() && last.bytes().all(|b| b.is_ascii_digit());
        let count = if counted {
            last.parse::<u16>().map_err(|_| gres.invalid("a number of GPUs"))?
        } else {
            1
        };
        total = total.saturating_add(count.into());
    }
    Ok(total)
}

fn default_memory(partition: &Line, conf: &Conf) -> Result<Option<(Memory, Pair)>> {
    let own = ["DefMemPerNode", "DefMemPerCPU"].map(|key| partition.get(key));
    let global = ["DefMemPerNode", "DefMemPerCPU"].map(|key| conf.get(key));
    for pair in own.into_iter().chain(global).flatten() {
        let unlimited = ["unlimited", "infinite"].contains(&&*pair.value.to_lowercase());
        let mib = if unlimited { 0 } else { pair.number(LARGEST_NODE_MIB)? };
        if mib > 0 {
            let memory =
                if pair.is("DefMemPerCPU") { Memory::PerCpu(mib) } else { Memory::PerNode(mib) };
            return Ok(Some((memory, pair.clone())));
        }
    }
    Ok(None)
}

/// Negative for never.
fn seconds(pair: &Pair) -> Result<i64> {
    if ["infinite", "unlimited", "none", "-1"].contains(&&*pair.value.to_lowercase()) {
        return Ok(-1);
    }
    Ok(pair.number(u32::MAX.into())? as i64)
}

fn register_percent(conf: &Conf) -> Result<Option<f64>> {
    let Some(pair) = conf.get("SlurmctldParameters") else { return Ok(None) };
    let mut settings = pair.items().filter_map(|item| item.split_once('='));
    let setting = settings.find(|(name, _)| name.eq_ignore_ascii_case(REGISTER_PERCENT));
    setting.map(|(name, value)| percent(&Pair::derived(name, value, &pair.at))).transpose()
}

/// A limit needs both the plugin that applies it and the setting that asks for it.
fn allowed_percent(conf: &Conf, cgroup: &Conf) -> Result<Option<f64>> {
    let allowed = cgroup.get("AllowedRAMSpace").map_or(Ok(100.0), percent)?;
    let applied =
        conf.get("TaskPlugin").is_some_and(|pair| pair.value.to_lowercase().contains("cgroup"));
    Ok((applied && cgroup.get("ConstrainRAMSpace").is_some_and(Pair::is_yes)).then_some(allowed))
}

pub(super) fn percent(pair: &Pair) -> Result<f64> {
    let number = pair.value.parse().ok().filter(|percent| (0.0..=10_000.0).contains(percent));
    number.ok_or_else(|| pair.invalid("a percentage, such as 90"))
}

fn never_suspended(conf: &Conf, names: &Names, partitions: &[Partition]) -> Result<Vec<usize>> {
    let mut nodes = Vec::new();
    if let Some(pair) = conf.get("SuspendExcNodes") {
        // In "a[1-9]:2,b[1-4]", the count keeps only so many of the list before it.
        let mut list = pair.value.as_str();
        while let Some((hosts, after)) = list.split_once(':') {
            let (count, rest) = after.split_once(',').unwrap_or((after, ""));
            let count = count
                .parse()
                .map_err(|_| pair.invalid("a list of nodes, each with an optional :COUNT"))?;
            nodes.extend(
                names.resolve(&Pair::derived(&pair.key, hosts, &pair.at))?.into_iter().take(count),
            );
            list = rest;
        }
        nodes.extend(names.resolve(&Pair::derived(&pair.key, list, &pair.at))?);
    }
    for name in conf.get("SuspendExcParts").iter().flat_map(|pair| pair.items()) {
        nodes.extend(
            partitions.iter().filter(|each| each.name == name).flat_map(|each| &each.nodes),
        );
    }
    Ok(nodes)
}

fn expand(pair: &Pair, list: &str) -> Result<Vec<String>> {
    hostlist::expand(list).map_err(|cause| pair.at.error(format!("{}: {cause}", pair.key)))
}

/// The names that may stand in a list of nodes.
struct Names<'a> {
    nodes: HashMap<&'a str, usize>,
    sets: HashMap<String, Vec<usize>>,
}

impl<'a> Names<'a> {
    fn new(conf: &Conf, groups: &[Group], nodes: &'a [Node]) -> Result<Self> {
        let by_name = nodes.iter().enumerate().map(|(index, node)| (node.name.as_str(), index));
        let mut names = Self { nodes: by_name.collect(), sets: HashMap::new() };
        for line in conf.lines.iter().filter(|line| line.head().is("NodeSet")) {
            let mut members =
                line.get("Nodes").map_or(Ok(Vec::new()), |pair| names.resolve(pair))?;
            if let Some(feature) = line.get("Feature") {
                let has =
                    |&index: &usize| groups[nodes[index].group].features.contains(&feature.value);
                members.extend((0..nodes.len()).filter(has));
            }
            names.sets.insert(line.head().value.clone(), members);
        }
        Ok(names)
    }

    /// Ascending node indices.
    fn resolve(&self, pair: &Pair) -> Result<Vec<usize>> {
        if pair.value.eq_ignore_ascii_case("all") {
            return Ok((0..self.nodes.len()).collect());
        }
        if pair.value.trim().is_empty() {
            return Ok(Vec::new());
        }
        let mut members = Vec::new();
        // A set that is named again and again would otherwise be copied each time.
        let mut seen = HashSet::new();
        for name in expand(pair, &pair.value)?.into_iter().filter(|name| seen.insert(name.clone()))
        {
            match (self.nodes.get(&*name), self.sets.get(&name)) {
                (Some(&node), _) => members.push(node),
                (None, Some(set)) => members.extend(set),
                (None, None) => {
                    let mut known: Vec<_> = self
                        .nodes
                        .keys()
                        .copied()
                        .chain(self.sets.keys().map(|set| &**set))
                        .collect();
                    known.sort_unstable();
                    let hint = nearest(&name, known)
                        .map_or(String::new(), |(other, _)| format!("; the nearest is {other}"));
                    return Err(pair
                        .at
                        .error(format!("no node or NodeSet is called {}{hint}", excerpt(&name))));
                }
            }
        }
        members.sort_unstable();
        members.dedup();
        Ok(members)
    }
}
