//! The Slurm lines that AWS ParallelCluster generates from its YAML, each pointing back at the
//! YAML line that caused it.

use std::path::PathBuf;

use super::Group;
use super::lines::{Conf, Line, Pair};
use super::meaning::{REGISTER_PERCENT, percent};
use crate::error::{Location, Result, excerpt};
use crate::facts::Catalog;
use crate::source::Source;
use crate::yaml::Yaml;

/// The start-up script that sets `AllowedRAMSpace`; its one argument is the percentage.
pub(crate) const GUARD_SCRIPT: &str = "farspan-ram-guard.sh";

/// The moments at which a queue can run a script, all before `slurmd` starts.
pub(crate) const HOOKS: [&str; 2] = ["OnNodeConfigured", "OnNodeStart"];

/// Keys that `CustomSlurmSettings` may not hold, as of ParallelCluster 3.16.
const DENIED_GLOBALLY: &str = "Epilog GresTypes LaunchParameters Prolog ReconfigFlags ResumeFailProgram \
    ResumeProgram ResumeTimeout SlurmctldHost SlurmctldLogFile SlurmctldParameters SlurmdLogFile SlurmUser \
    SuspendExcNodes SuspendProgram SuspendTime TaskPlugin TreeWidth";
const DENIED_WITH_ACCOUNTING: &str = "AccountingStorageType AccountingStorageHost AccountingStoragePort \
    AccountingStorageUser JobAcctGatherType";
const DENIED_ON_QUEUE: &str = "Nodes PartitionName ResumeTimeout State SuspendTime OverSubscribe";
const DENIED_ON_RESOURCE: &str = "CPUs Gres NodeAddr NodeHostname NodeName State Weight";

/// What the YAML says beyond Slurm's lines.
#[derive(Debug, Default)]
pub(crate) struct Layout {
    pub queues: Vec<Queue>,
    /// `EnableMemoryBasedScheduling`.
    pub memory_scheduling: bool,
    /// Settings that ParallelCluster would refuse.
    pub denied: Vec<Pair>,
    /// Where `CustomSlurmSettingsIncludeFile` names a file of which there is no local copy.
    pub unread_include: Option<Location>,
    pub include_file: Option<PathBuf>,
}

#[derive(Debug)]
pub(crate) struct Queue {
    pub name: String,
    pub resources: Vec<Resource>,
    /// The guard script's URL and percentage, if the queue runs it.
    pub guard: Option<(Pair, f64)>,
}

#[derive(Debug)]
pub(crate) struct Resource {
    /// The host lists of its static and dynamic nodes.
    pub host_lists: Vec<String>,
    pub types: Vec<String>,
}

impl Layout {
    pub(super) fn describe(&self, groups: &mut [Group]) {
        for group in groups {
            group.allowed_percent = self.memory_scheduling.then_some(100.0);
            if let Some((queue, resource)) = self.origin(group) {
                let queue = &self.queues[queue];
                group.types.clone_from(&queue.resources[resource].types);
                // The script turns ConstrainRAMSpace on as well.
                group.allowed_percent =
                    queue.guard.as_ref().map(|(_, percent)| *percent).or(group.allowed_percent);
            }
        }
    }

    /// The indices of the queue and compute resource behind `group`.
    pub fn origin(&self, group: &Group) -> Option<(usize, usize)> {
        self.queues.iter().enumerate().find_map(|(index, queue)| {
            Some((
                index,
                queue.resources.iter().position(|each| each.host_lists.contains(&group.names))?,
            ))
        })
    }
}

/// In `slurm.conf` the first statement has `=` before any `:`; in YAML it is the other way round.
pub(super) fn is_yaml(source: &Source) -> bool {
    let mut statements = source.text.lines().map(str::trim).filter(|line| !line.starts_with('#'));
    let sign = statements.find_map(|line| line.chars().find(|c| "=:".contains(*c)));
    sign == Some(':')
}

pub(super) fn render(source: Source, catalog: &Catalog) -> Result<(Conf, Layout)> {
    let root = Yaml::parse(&source)?;
    let mut renderer = Renderer {
        source: &source,
        catalog,
        lines: Vec::new(),
        layout: Layout::default(),
        ratio: 0.95,
    };
    renderer.cluster(&root)?;
    let Renderer { lines, layout, .. } = renderer;
    Ok((Conf { lines, sources: vec![source] }, layout))
}

/// The scripts under one of a queue's [`HOOKS`].
pub(crate) fn scripts<'a>(queue: &'a Yaml, hook: &str) -> &'a [Yaml] {
    let hook = queue.descend(&["CustomActions", hook]);
    hook.map_or(&[], |hook| hook.get("Sequence").map_or(std::slice::from_ref(hook), Yaml::items))
}

pub(crate) fn is_guard(script: &Yaml) -> bool {
    script.get("Script").and_then(Yaml::text).is_some_and(|url| url.ends_with(GUARD_SCRIPT))
}

struct Renderer<'a> {
    source: &'a Source,
    catalog: &'a Catalog,
    lines: Vec<Line>,
    layout: Layout,
    /// The share of nominal memory that becomes `RealMemory` by default.
    ratio: f64,
}

impl Renderer<'_> {
    fn cluster(&mut self, root: &Yaml) -> Result<()> {
        let queues = root.descend(&["Scheduling", "SlurmQueues"]).map_or(&[][..], Yaml::items);
        let Some(scheduling) = root.get("Scheduling").filter(|_| !queues.is_empty()) else {
            return Err(self.at(root).error(
                "no list under Scheduling: SlurmQueues; expected a ParallelCluster 3 configuration or a slurm.conf",
            ));
        };
        let settings = scheduling.get("SlurmSettings").unwrap_or(scheduling);
        let register = self.chef_attributes(root)?;
        let scheduling_at =
            self.at(settings.get("EnableMemoryBasedScheduling").unwrap_or(settings));
        self.layout.memory_scheduling = self.flag(settings, "EnableMemoryBasedScheduling")?;
        self.layout.unread_include =
            settings.get("CustomSlurmSettingsIncludeFile").map(|url| self.at(url));
        let idle_minutes = self.number(settings, "ScaledownIdletime")?.unwrap_or(10);
        let parameters = format!(
            "idle_on_node_suspend,power_save_min_interval=30,{REGISTER_PERCENT}={register}"
        );
        for (key, value) in [
            ("SelectType", "select/cons_tres"),
            (
                "SelectTypeParameters",
                if self.layout.memory_scheduling { "CR_CPU_Memory" } else { "CR_CPU" },
            ),
            ("TaskPlugin", "task/affinity,task/cgroup"),
            ("SlurmctldParameters", &parameters),
            ("SuspendTime", &(idle_minutes * 60).max(-1).to_string()),
            ("SuspendTimeout", "120"),
        ] {
            self.lines.push(Line(vec![Pair::derived(key, value, &scheduling_at)]));
        }

        let mut always_on = Vec::new();
        for queue in queues {
            self.queue(queue, &mut always_on)?;
        }
        if !always_on.is_empty() {
            self.lines.push(Line(vec![Pair::derived(
                "SuspendExcNodes",
                always_on.join(","),
                &scheduling_at,
            )]));
        }

        let accounting =
            if settings.get("Database").is_some() { DENIED_WITH_ACCOUNTING } else { "" };
        for entry in settings.get("CustomSlurmSettings").map_or(&[][..], Yaml::items) {
            // Entries with several keys, such as partitions, escape the deny list.
            let denied = if entry.entries().len() == 1 {
                format!("{DENIED_GLOBALLY} {accounting}")
            } else {
                String::new()
            };
            let mut pairs = self.custom(Some(entry), &denied)?;
            pairs.sort_by_key(|pair| {
                !["NodeName", "PartitionName", "NodeSet"].iter().any(|key| pair.is(key))
            });
            self.lines.extend((!pairs.is_empty()).then_some(Line(pairs)));
        }
        Ok(())
    }

    /// Applies the two cookbook attributes that bear on memory, and returns `node_reg_mem_percent`.
    fn chef_attributes(&mut self, root: &Yaml) -> Result<f64> {
        let Some(text) = root.descend(&["DevSettings", "Cookbook", "ExtraChefAttributes"]) else {
            return Ok(75.0);
        };
        let json: serde_json::Value = serde_json::from_str(text.text().unwrap_or_default())
            .map_err(|cause| {
                self.at(text).error(format!("ExtraChefAttributes is not JSON: {cause}"))
            })?;
        let number = |name: &str| {
            let value = &json["cluster"][name];
            value.as_f64().or_else(|| value.as_str()?.parse().ok())
        };
        self.ratio = number("realmemory_to_ec2memory_ratio").unwrap_or(self.ratio);
        Ok(number("slurm_node_reg_mem_percent").unwrap_or(75.0))
    }

    fn queue(&mut self, queue: &Yaml, always_on: &mut Vec<String>) -> Result<()> {
        let (name, at) = (self.name(queue)?, self.at(queue));
        let mut resources = Vec::new();
        for resource in queue.get("ComputeResources").map_or(&[][..], Yaml::items) {
            resources.push(self.resource(&name, resource, always_on)?);
        }
        if resources.is_empty() {
            return Err(at.error(format!("queue {name} has no list under ComputeResources")));
        }
        let hosts: Vec<_> = resources.iter().flat_map(|each| each.host_lists.clone()).collect();
        let pair = |key, value: &str| Pair::derived(key, value, &at);
        let set = format!("{name}_nodes");
        self.lines.push(Line(vec![pair("NodeSet", &set), pair("Nodes", &hosts.join(","))]));
        let mut partition = vec![
            pair("PartitionName", &name),
            pair("Nodes", &set),
            pair("MaxTime", "INFINITE"),
            pair("State", "UP"),
        ];
        partition.extend(self.layout.queues.is_empty().then(|| pair("Default", "YES")));
        partition.extend(
            self.flag(queue, "JobExclusiveAllocation")?.then(|| pair("OverSubscribe", "EXCLUSIVE")),
        );
        partition.extend(self.custom(queue.get("CustomSlurmSettings"), DENIED_ON_QUEUE)?);
        self.lines.push(Line(partition));

        let script =
            HOOKS.iter().flat_map(|hook| scripts(queue, hook)).find(|script| is_guard(script));
        let guard = script.map(|script| {
            let at = self.at(script);
            let argument = script
                .get("Args")
                .and_then(|args| args.items().first()?.text())
                .unwrap_or_default();
            let url = script.get("Script").and_then(Yaml::text).unwrap_or_default();
            Ok((Pair::derived("Script", url, &at), percent(&Pair::derived("Args", argument, &at))?))
        });
        self.layout.queues.push(Queue { name, resources, guard: guard.transpose()? });
        Ok(())
    }

    fn resource(
        &mut self,
        queue: &str,
        resource: &Yaml,
        always_on: &mut Vec<String>,
    ) -> Result<Resource> {
        let (name, at) = (self.name(resource)?, self.at(resource));
        let listed = resource.get("Instances").map_or(std::slice::from_ref(resource), Yaml::items);
        let mut machines = Vec::new();
        for node in listed.iter().filter_map(|each| each.get("InstanceType")) {
            machines.push(
                self.catalog
                    .get(node.text().unwrap_or_default())
                    .map_err(|cause| self.at(node).error(cause))?,
            );
        }
        let (Some(fewest_cpus), Some(fewest_gpus), Some(nominal)) = (
            machines.iter().min_by_key(|machine| machine.cpus),
            machines.iter().min_by_key(|machine| machine.gpus),
            machines.iter().map(|machine| machine.nominal_mib).min(),
        ) else {
            return Err(
                at.error(format!("compute resource {name} has neither InstanceType nor Instances"))
            );
        };
        let threads = if self.flag(resource, "DisableSimultaneousMultithreading")? {
            fewest_cpus.threads_per_core
        } else {
            1
        };
        let memory = self
            .number(resource, "SchedulableMemory")?
            .unwrap_or((nominal as f64 * self.ratio) as i64);
        let least = self.number(resource, "MinCount")?.unwrap_or(0);
        let most = self.number(resource, "MaxCount")?.unwrap_or(10);
        if !(0..=most).contains(&least) {
            return Err(at.error(format!(
                "MinCount {least} of {name} is not between 0 and its MaxCount, {most}"
            )));
        }

        let mut features = Vec::new();
        features.extend((machines.len() == 1).then_some(machines[0].name.as_str()));
        features.push(&name);
        features.extend(
            resource
                .get("Efa")
                .map_or(Ok(false), |efa| self.flag(efa, "Enabled"))?
                .then_some("efa"),
        );
        features.extend((fewest_gpus.gpus > 0).then_some("gpu"));
        let custom = self.custom(resource.get("CustomSlurmSettings"), DENIED_ON_RESOURCE)?;

        let mut host_lists = Vec::new();
        for (tag, feature, count, priority, weight) in [
            ("st", "static", least, "StaticNodePriority", 1),
            ("dy", "dynamic", most - least, "DynamicNodePriority", 1000),
        ] {
            if count == 0 {
                continue;
            }
            let hosts = format!("{queue}-{tag}-{name}-[1-{count}]");
            let place = |key| self.at(resource.get(key).unwrap_or(resource));
            let mut pairs = vec![
                Pair::derived("NodeName", &hosts, &at),
                Pair::derived("CPUs", fewest_cpus.cpus / threads, &at),
                Pair::derived("RealMemory", memory, &place("SchedulableMemory")),
                Pair::derived("State", "CLOUD", &at),
                Pair::derived("Feature", format!("{feature},{}", features.join(",")), &at),
                Pair::derived(
                    "Weight",
                    self.number(resource, priority)?.unwrap_or(weight),
                    &place(priority),
                ),
            ];
            if let (gpus @ 1.., Some(model)) = (fewest_gpus.gpus, &fewest_gpus.gpu_model) {
                pairs.push(Pair::derived("Gres", format!("gpu:{model}:{gpus}"), &at));
            }
            pairs.extend(custom.iter().cloned());
            self.lines.push(Line(pairs));
            always_on.extend((tag == "st").then(|| hosts.clone()));
            host_lists.push(hosts);
        }
        Ok(Resource {
            host_lists,
            types: machines.iter().map(|machine| machine.name.clone()).collect(),
        })
    }

    /// The pairs of one `CustomSlurmSettings` mapping, with those in `denied` set aside.
    fn custom(&mut self, settings: Option<&Yaml>, denied: &str) -> Result<Vec<Pair>> {
        let mut pairs = Vec::new();
        for (key, value) in settings.map_or(Vec::new(), Yaml::entries) {
            let (Some(name), Some(text)) = (key.text(), value.text()) else {
                return Err(self
                    .at(key)
                    .error("each of CustomSlurmSettings must be a plain Key: value"));
            };
            let pair = Pair::derived(name, text, &self.at(key));
            let refused = denied.split_whitespace().any(|name| pair.is(name));
            if refused { &mut self.layout.denied } else { &mut pairs }.push(pair);
        }
        Ok(pairs)
    }

    fn at(&self, node: &Yaml) -> Location {
        self.source.at(node.line)
    }

    fn name(&self, node: &Yaml) -> Result<String> {
        let name = node.get("Name").and_then(Yaml::text).unwrap_or_default();
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
            return Err(self.at(node).error(format!(
                "expected a Name of letters, digits and hyphens, not '{}'",
                excerpt(name)
            )));
        }
        Ok(name.to_owned())
    }

    fn parsed<T>(
        &self,
        map: &Yaml,
        key: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(node) = map.get(key) else { return Ok(None) };
        let text = node.text().unwrap_or("{...}");
        let invalid =
            || self.at(node).error(format!("{key} must be {expected}, not '{}'", excerpt(text)));
        parse(text).map(Some).ok_or_else(invalid)
    }

    fn number(&self, map: &Yaml, key: &str) -> Result<Option<i64>> {
        self.parsed(map, key, "a whole number", |text| {
            text.parse().ok().filter(|n| (-1..=i64::from(u32::MAX)).contains(n))
        })
    }

    fn flag(&self, map: &Yaml, key: &str) -> Result<bool> {
        let parse = |text: &str| match &*text.to_lowercase() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            _ => None,
        };
        Ok(self.parsed(map, key, "true or false", parse)?.unwrap_or(false))
    }
}
