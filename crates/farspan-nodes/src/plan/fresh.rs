//! `nodes.conf`, `cgroup.conf` and `gres.conf` for a list of machine types.

use std::collections::BTreeMap;
use std::path::Path;

use farspan_plan::hostlist;

use super::slurm_conf::{OWN_CGROUP_CONF, guarded};
use super::{FileChange, Plan, Sizing};
use crate::config::lines::Conf;
use crate::config::{Cluster, Group};
use crate::error::{Error, Result, excerpt};
use crate::facts::{Facts, MachineType, slug};
use crate::source::Source;

const HEADER: &str = "# Written by `farspan nodes plan`.";
const ALL_NODES: &str = "on-demand";

/// The nodes to define.
#[derive(Debug)]
pub struct Fleet<'a> {
    /// Machine types from the catalogue.
    pub types: &'a [String],
    /// The most nodes of each type.
    pub count: u32,
    /// What precedes a node's number; `{type}` stands for its type.
    pub name: &'a str,
    /// The `slurm.conf` that will include the result, whose settings are merged in.
    pub base: Option<&'a Path>,
    /// Where the files go.
    pub directory: &'a Path,
}

/// Plans the files that define `fleet`.
pub fn plan_fleet(fleet: &Fleet, facts: &Facts, sizing: Sizing) -> Result<Plan> {
    let path = |name: &str| fleet.directory.join(name);
    let base = read_base(fleet)?;
    let (machines, hosts) = name_nodes(fleet, facts)?;
    let with = |text: String, cgroup: Conf| {
        let mut conf = base.conf.clone();
        conf.append(Source::new(path("nodes.conf"), text), &Source::read)?;
        Cluster::from_conf(&path("nodes.conf"), conf, cgroup, None, facts)
    };
    let draft = machines.iter().zip(&hosts).map(|(machine, hosts)| {
        format!("NodeName={hosts} CPUs={} State=CLOUD Feature={}\n", machine.cpus, machine.name)
    });
    let draft = with(draft.collect(), base.cgroup.clone())?;
    let (old, new) = draft.groups.split_at(base.groups.len());
    let groups = sizing.resize(new);

    let mut notes = Vec::new();
    let guard = sizing
        .shared_guard(old.iter().chain(&groups), OWN_CGROUP_CONF, &mut notes)?
        .sparing_unknown(&draft);
    let has_gpus = machines.iter().any(|machine| machine.gpus > 0);
    let mut lines = vec![format!("{HEADER} Include it at the end of slurm.conf.")];
    lines.extend(settings(&base, has_gpus, guard.register_percent));
    lines.push(String::new());
    lines.extend(node_lines(&machines, &groups, &mut notes));
    lines.push(String::new());
    lines.extend(partition_lines(&base, &groups)?);
    let nodes = Source::new(path("nodes.conf"), lines.join("\n") + "\n");

    // The base's own cgroup.conf, flattened, so that the new one can stand in for it anywhere.
    let mut cgroup = Conf::default();
    let kept: String = base.cgroup.lines.iter().map(|line| format!("{line}\n")).collect();
    let cgroup_path = path("cgroup.conf");
    let start = match &base.cgroup.sources[..] {
        [only] => only.text.clone(),
        _ => format!("{HEADER}\n{kept}"),
    };
    cgroup.append(Source::new(&cgroup_path, start), &Source::read)?;
    let mut editor = guarded(&cgroup, &cgroup_path, guard);
    if has_gpus && cgroup.get("ConstrainDevices").is_none() {
        editor.set("ConstrainDevices", "yes");
    }
    let files = [
        nodes,
        editor.finish().remove(0),
        Source::new(path("gres.conf"), gres(fleet, &machines, &hosts)?),
    ];

    let mut cgroup = Conf::default();
    cgroup.append(files[1].clone(), &Source::read)?;
    let planned = with(files[0].text.clone(), cgroup)?;
    notes.push(format!(
        "Put cgroup.conf and gres.conf beside slurm.conf on every node, and end slurm.conf with: Include {}",
        crate::config::lines::identity(&files[0].path).display()
    ));
    if fleet.base.is_none() {
        notes.push(
            "nodes.conf replaces any SlurmctldParameters, TaskPlugin and SelectTypeParameters of slurm.conf. \
             To merge them instead, name slurm.conf on this command."
                .into(),
        );
    }
    Ok(sizing.report(&planned, FileChange::towards(&files)?, notes))
}

/// The including configuration, without the nodes of an earlier run of this plan.
fn read_base(fleet: &Fleet) -> Result<Cluster> {
    let ours = fleet.directory.join("nodes.conf");
    let Some(path) = fleet.base else {
        return Cluster::from_conf(
            &ours,
            Conf::default(),
            Conf::default(),
            None,
            &Facts::default(),
        );
    };
    // Parameters that were merged into the earlier file may be nowhere else by now.
    let earlier = if ours.exists() { Source::read(&ours)?.text } else { String::new() };
    let merged = earlier.lines().filter(|line| line.starts_with("SlurmctldParameters="));
    let stand_in = Source::new(&ours, merged.collect::<Vec<_>>().join("\n"));
    let base = Cluster::read_with(path, None, &Facts::default(), &[stand_in])?;
    if base.pcluster.is_some() {
        return Err(base.top().error("ParallelCluster defines its own nodes; add the types there, then plan it without --types"));
    }
    Ok(base)
}

/// Each type once, with the host list of its nodes.
fn name_nodes<'a>(fleet: &Fleet, facts: &'a Facts) -> Result<(Vec<&'a MachineType>, Vec<String>)> {
    let (mut machines, mut hosts) = (Vec::new(), Vec::new());
    for name in fleet.types.iter().map(|name| name.trim()).filter(|name| !name.is_empty()) {
        let machine = facts.catalog.get(name)?;
        if machines.contains(&machine) {
            continue;
        }
        let prefix = fleet.name.replace("{type}", &slug(&machine.name));
        if prefix.is_empty()
            || !prefix.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        {
            return Err(Error(format!(
                "'{}' cannot start a host name; use letters, digits, hyphens and {{type}}",
                excerpt(fleet.name)
            )));
        }
        // Types that share a prefix share its numbering.
        let before = if prefix == fleet.name { machines.len() * fleet.count as usize } else { 0 };
        if (machines.len() + 1) * fleet.count as usize > hostlist::MAX_HOSTS {
            return Err(Error(format!("more than {} nodes; lower --count", hostlist::MAX_HOSTS)));
        }
        hosts.push(format!("{prefix}[{}-{}]", before + 1, before + fleet.count as usize));
        machines.push(machine);
    }
    if machines.is_empty() {
        return Err(Error("--types names no machine type".into()));
    }
    Ok((machines, hosts))
}

/// The global settings that the nodes depend on, where the base lacks them.
fn settings(base: &Cluster, has_gpus: bool, register_percent: u32) -> Vec<String> {
    let conf = &base.conf;
    let mut resources: Vec<_> =
        conf.get("GresTypes").iter().flat_map(|pair| pair.items()).collect();
    resources.extend((has_gpus && !resources.contains(&"gpu")).then_some("gpu"));
    let wanted = [
        ("SelectType", "select/cons_tres".to_owned()),
        ("SelectTypeParameters", super::with_memory(conf.get("SelectTypeParameters"))),
        ("TaskPlugin", super::with_cgroup(conf.get("TaskPlugin"))),
        ("GresTypes", resources.join(",")),
    ];
    let lacking = wanted
        .into_iter()
        .filter(|(key, value)| conf.get(key).map_or("", |pair| &pair.value) != value);
    let parameters =
        ("SlurmctldParameters", super::merged_parameters(conf, Some(register_percent.into())));
    lacking.chain([parameters]).map(|(key, value)| format!("{key}={value}")).collect()
}

fn node_lines(machines: &[&MachineType], groups: &[Group], notes: &mut Vec<String>) -> Vec<String> {
    let unpriced: Vec<_> = groups
        .iter()
        .filter(|group| group.price.is_none())
        .map(|group| group.types.join("/"))
        .collect();
    if !unpriced.is_empty() && groups.len() > 1 {
        notes.push(format!(
            "Weights follow size, because --prices gave no price for {}.",
            unpriced.join(", ")
        ));
    }
    // List prices run at roughly 8 GiB to a CPU, and 16 CPUs to a GPU.
    let size = |machine: &MachineType| {
        f64::from(machine.cpus)
            + machine.nominal_mib as f64 / 8192.0
            + 16.0 * f64::from(machine.gpus)
    };
    let cost = |(machine, group): (&&MachineType, &Group)| {
        if unpriced.is_empty() { group.price } else { Some(size(machine)) }
    };
    let weights = super::weights(&machines.iter().zip(groups).map(cost).collect::<Vec<_>>());
    let line = |((machine, group), weight): ((&&MachineType, &Group), u32)| {
        let gres = match (machine.gpus, &machine.gpu_model) {
            (0, _) => String::new(),
            (count, Some(model)) => format!(" Gres=gpu:{model}:{count}"),
            (count, None) => format!(" Gres=gpu:{count}"),
        };
        format!(
            "NodeName={} CPUs={} RealMemory={} State=CLOUD Feature={} Weight={weight}{gres}",
            group.names, machine.cpus, group.configured_mib, machine.name
        )
    };
    machines.iter().zip(groups).zip(weights.into_iter().flatten()).map(line).collect()
}

fn partition_lines(base: &Cluster, groups: &[Group]) -> Result<Vec<String>> {
    let mut by_size: BTreeMap<u64, Vec<&Group>> = BTreeMap::new();
    for group in groups {
        by_size.entry(super::round_size(group.nominal_mib.unwrap_or(0))).or_default().push(group);
    }
    let name = |mib: u64| {
        if mib < 1024 { format!("od-{mib}-mb") } else { format!("od-{}-gb", mib / 1024) }
    };
    let sized = by_size.into_iter().map(|(mib, members)| (name(mib), members));
    let needs_default = !base.partitions.iter().any(|partition| partition.default);
    let mut lines = vec!["# A job prefers any running node that it fits. A partition of one size keeps it off larger ones.".to_owned()];
    for (name, members) in
        [(ALL_NODES.to_owned(), groups.iter().collect())].into_iter().chain(sized)
    {
        if let Some(taken) = base.partitions.iter().find(|partition| partition.name == name) {
            return Err(taken
                .at
                .error(format!("the plan defines a partition {name} too; rename this one")));
        }
        let hosts: Vec<_> = members.iter().map(|group| group.names.as_str()).collect();
        let default = if name == ALL_NODES && needs_default { " Default=YES" } else { "" };
        let per_cpu = super::memory_per_cpu(members.iter().copied()).unwrap_or(1);
        lines.push(format!("PartitionName={name} Nodes={} DefMemPerCPU={per_cpu} MaxTime=INFINITE State=UP{default}", hosts.join(",")));
    }
    Ok(lines)
}

/// The base's `gres.conf`, if any, and a line for each type with GPUs, marked so that the next run can replace it.
fn gres(fleet: &Fleet, machines: &[&MachineType], hosts: &[String]) -> Result<String> {
    let present =
        fleet.base.map(|base| base.with_file_name("gres.conf")).filter(|path| path.exists());
    let present = present
        .map(|path| Source::read(&path))
        .transpose()?
        .map_or(String::new(), |source| source.text);
    let is_ours = |line: &str| line.ends_with(HEADER);
    let mut text: String =
        present.lines().filter(|line| !is_ours(line)).flat_map(|line| [line, "\n"]).collect();
    for (machine, hosts) in machines.iter().zip(hosts).filter(|(machine, _)| machine.gpus > 0) {
        let model =
            machine.gpu_model.as_ref().map_or(String::new(), |model| format!(" Type={model}"));
        let devices =
            if machine.gpus == 1 { "0".into() } else { format!("[0-{}]", machine.gpus - 1) };
        text.push_str(&format!(
            "NodeName={hosts} Name=gpu{model} File=/dev/nvidia{devices} {HEADER}\n"
        ));
    }
    Ok(if text.is_empty() { format!("{HEADER}\n") } else { text })
}
