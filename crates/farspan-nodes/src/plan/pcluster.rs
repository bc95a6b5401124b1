//! The change to a ParallelCluster configuration, in keys that it allows.

use super::{FileChange, Plan, Sizing};
use crate::config::Cluster;
use crate::config::pcluster::{GUARD_SCRIPT, HOOKS, Layout, is_guard, scripts};
use crate::error::{Error, Result};
use crate::facts::Facts;
use crate::source::Source;
use crate::yaml::Step::{Index, Key};
use crate::yaml::{self, Step, Yaml};

/// No bucket can have this name, so a cluster cannot start without its guard by oversight.
pub(crate) const BUCKET_PLACEHOLDER: &str = "<your-bucket>";

/// An edit under an anchor reaches its aliases, which the next pass puts right.
const MOST_PASSES: usize = 5;

pub(super) fn plan(
    cluster: &Cluster,
    layout: &Layout,
    facts: &Facts,
    sizing: Sizing,
    script_url: Option<&str>,
) -> Result<Plan> {
    if let Some(url) = script_url.filter(|url| {
        !url.ends_with(GUARD_SCRIPT) || !(url.starts_with("s3://") || url.starts_with("https://"))
    }) {
        return Err(Error(format!(
            "--script-url must start with s3:// or https:// and end in {GUARD_SCRIPT}, unlike '{url}'"
        )));
    }
    let resized = sizing.resize(&cluster.groups);
    let mut notes = Vec::new();
    let mut settings = Vec::new();
    if !layout.memory_scheduling {
        settings.push((
            vec![Key("Scheduling"), Key("SlurmSettings"), Key("EnableMemoryBasedScheduling")],
            Yaml::plain(true),
        ));
        notes.push("Stop the compute fleet before the update: EnableMemoryBasedScheduling cannot change while it runs.".into());
    }
    let weights = super::new_weights(cluster);
    let mut percentages = Vec::new();
    for (queue_index, queue) in layout.queues.iter().enumerate() {
        let mut members = Vec::new();
        for (group, weight) in resized.iter().zip(&weights) {
            let Some((_, resource)) =
                layout.origin(group).filter(|(index, _)| *index == queue_index)
            else {
                continue;
            };
            let key =
                |key| within(queue_index, &[Key("ComputeResources"), Index(resource), Key(key)]);
            settings.push((key("SchedulableMemory"), Yaml::plain(group.configured_mib)));
            settings.extend(weight.map(|weight| (key("DynamicNodePriority"), Yaml::plain(weight))));
            if let Some(real) = group.real.filter(|real| {
                (real.mib * 100) as f64 / (group.configured_mib as f64)
                    < cluster.register_percent_of(group)
            }) {
                return Err(group.at.error(format!(
                    "these nodes have {} of {} MiB and would drain, and node_reg_mem_percent is not a setting \
                     that ParallelCluster allows; use --policy measured",
                    real.mib, group.configured_mib
                )));
            }
            members.push(group);
        }
        let partition = cluster.partitions.iter().find(|partition| partition.name == queue.name);
        if let Some(mib) = partition
            .and_then(|partition| super::new_default_memory(partition, &cluster.groups, &resized))
        {
            let written = partition
                .and_then(|partition| cluster.conf.lines[partition.line].get("DefMemPerCPU"));
            let key = written.map_or("DefMemPerCPU", |pair| &pair.key);
            settings.push((
                within(queue_index, &[Key("CustomSlurmSettings"), Key(key)]),
                Yaml::plain(mib),
            ));
        }
        let percent = sizing
            .shared_guard(members, "move them to a queue of their own", &mut notes)?
            .allowed_percent;
        percentages.push((percent < 100 || queue.guard.is_some()).then_some(percent));
    }

    let present_url = layout
        .queues
        .iter()
        .find_map(|queue| queue.guard.as_ref())
        .map(|(url, _)| url.value.clone());
    let url = script_url
        .map(str::to_owned)
        .or(present_url)
        .unwrap_or_else(|| format!("s3://{BUCKET_PLACEHOLDER}/{GUARD_SCRIPT}"));
    let source = cluster.conf.sources[0].clone();
    let mut document = Document { root: Yaml::parse(&source)?, source };
    document.settle(|document| {
        for (path, value) in &settings {
            document.set(path, value)?;
        }
        for (queue, percent) in percentages.iter().enumerate() {
            percent.map_or(Ok(()), |percent| {
                document.run_guard(queue, &url, script_url.is_some(), percent)
            })?;
        }
        Ok(())
    })?;

    let mut files = vec![document.source];
    if percentages.iter().any(Option::is_some) {
        files.push(Source::new(
            cluster.path.with_file_name(GUARD_SCRIPT),
            include_str!("farspan-ram-guard.sh"),
        ));
        notes.push(format!(
            "ParallelCluster has no key for cgroup.conf, so {GUARD_SCRIPT} sets AllowedRAMSpace on each node. \
             Upload it to {url} (--script-url names the place) and let the queues read it (Iam: S3Access)."
        ));
    }
    let planned = Cluster::read_with(&cluster.path, layout.include_file.as_deref(), facts, &files)?;
    Ok(sizing.report(&planned, FileChange::towards(&files)?, notes))
}

fn within<'a>(queue: usize, rest: &[Step<'a>]) -> Vec<Step<'a>> {
    [&[Key("Scheduling"), Key("SlurmQueues"), Index(queue)], rest].concat()
}

struct Document {
    source: Source,
    root: Yaml,
}

impl Document {
    fn set(&mut self, path: &[Step], value: &Yaml) -> Result<()> {
        yaml::set(&mut self.source, &mut self.root, path, value)
    }

    /// Repeats `pass` until it changes nothing.
    fn settle(&mut self, pass: impl Fn(&mut Self) -> Result<()>) -> Result<()> {
        for _ in 0..MOST_PASSES {
            let before = self.source.text.clone();
            pass(self)?;
            if self.source.text == before {
                return Ok(());
            }
        }
        Err(self.source.at(1).error("the queues share values through anchors in a way that cannot be edited; write them out"))
    }

    /// Has a queue run the guard script, beside any scripts of its own.
    fn run_guard(
        &mut self,
        index: usize,
        url: &str,
        replace_url: bool,
        percent: u32,
    ) -> Result<()> {
        let queues = self.root.descend(&["Scheduling", "SlurmQueues"]).map_or(&[][..], Yaml::items);
        let queue = &queues[index].clone();
        let hook_path = |hook, rest: &[Step<'static>]| {
            within(index, &[&[Key("CustomActions"), Key(hook)], rest].concat())
        };
        let in_sequence = |hook| queue.descend(&["CustomActions", hook, "Sequence"]).is_some();
        let arguments = Yaml::list([Yaml::string(percent)]);
        for hook in HOOKS {
            if let Some(position) = scripts(queue, hook).iter().position(is_guard) {
                let script =
                    if in_sequence(hook) { &[Key("Sequence"), Index(position)][..] } else { &[] };
                if replace_url {
                    self.set(
                        &hook_path(hook, &[script, &[Key("Script")]].concat()),
                        &Yaml::string(url),
                    )?;
                }
                return self.set(
                    &hook_path(hook, &[script, &[Key("Args"), Index(0)]].concat()),
                    &Yaml::string(percent),
                );
            }
        }
        let guard = Yaml::map([("Script", Yaml::string(url)), ("Args", arguments)]);
        if let Some(hook) =
            HOOKS.into_iter().find(|hook| scripts(queue, hook).is_empty() && !in_sequence(hook))
        {
            return self.set(&hook_path(hook, &[]), &guard);
        }
        let hook = HOOKS.into_iter().find(|hook| in_sequence(hook)).unwrap_or(HOOKS[0]);
        if !in_sequence(hook) {
            yaml::enlist(&mut self.source, &mut self.root, &hook_path(hook, &[]), "Sequence")?;
        }
        self.set(&hook_path(hook, &[Key("Sequence"), Index(scripts(queue, hook).len())]), &guard)
    }
}
