//! Turns a member into a directory and a step of the pool.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::sync::Arc;

use farspan_launch::{Context, Error, Order, Program, Result, StepSpec};
use farspan_plan::{Shape, Sharing};
use serde_json::json;

use super::report::log_name;
use super::service::Phase;
use super::state::{Flight, State};
use crate::directory::{Directory, Mark};
use crate::files;
use crate::fill::{Filler, escape, local_name};
use crate::flow::Flow;
use crate::resume::Plan;
use crate::task::Kind;
use crate::text::{Field, Slot, Text};

const MEMBER_LIST: &str = "members.jsonl";

/// Takes back what the journal says of members that are to run again, and moves aside results that
/// a later step could take for this run's.
pub(super) fn clear_the_way(
    directory: &mut Directory,
    flow: &Flow,
    index: usize,
    plan: &Plan,
) -> Result<()> {
    let task = &flow.tasks[index];
    directory.begin()?;
    if !directory.resume {
        directory.set_aside(&task.name)?;
    }
    let names: Vec<String> = (0..plan.skip.len()).map(|member| task.member_name(member)).collect();
    for ((name, fingerprint), &skip) in names.iter().zip(&plan.fingerprints).zip(&plan.skip) {
        let continues = !plan.stale && directory.journal.mark(name, fingerprint) == Mark::Began;
        if !skip && !continues && directory.journal.mentions(name) {
            directory.note(name, Mark::Void, fingerprint)?;
        }
    }
    if task.kind != Kind::Ensemble {
        return Ok(());
    }
    let (path, current) = (flow.directory.join(&task.name), names.iter().collect::<HashSet<_>>());
    for entry in fs::read_dir(&path).into_iter().flatten().flatten().collect::<Vec<_>>() {
        let name = format!("{}/{}", task.name, entry.file_name().display());
        if !current.contains(&name) && entry.path().is_dir() {
            directory.set_aside(&name)?;
        }
    }
    let line = |(member, name): (usize, &String)| {
        let parameters: BTreeMap<_, _> = task.members.values(member).collect();
        let directory = &name[task.name.len() + 1..];
        format!(
            "{}\n",
            json!({ "member": member, "directory": directory, "parameters": parameters })
        )
    };
    let list: String = names.iter().enumerate().map(line).collect();
    fs::create_dir_all(&path)
        .and_then(|()| fs::write(path.join(MEMBER_LIST), list))
        .cannot(|| format!("write {}", path.join(MEMBER_LIST).display()))
}

impl State {
    fn filler(&self, task: usize, member: usize) -> Filler<'_> {
        let secret = self.directory.as_ref().map_or("", |directory| &directory.secret);
        Filler {
            flow: &self.flow,
            task: &self.flow.tasks[task],
            member,
            shards: &self.shards,
            secret,
        }
    }

    /// What the services that a task needs export, and then its own variables.
    fn variables(&self, task: usize) -> BTreeMap<&str, &Text> {
        let task = &self.flow.tasks[task];
        let exports = task.needs.iter().flat_map(|&service| &self.flow.tasks[service].texts.export);
        exports.chain(&task.texts.env).map(|(name, text)| (name.as_str(), text)).collect()
    }

    /// The nodes that a task may use, unless any will do: those with a shard that it calls `local`.
    pub(super) fn hosts_for(&self, index: usize) -> Result<Vec<String>> {
        let (task, variables) = (&self.flow.tasks[index], self.variables(index));
        let mut hosts = task.hosts.clone();
        for (service, _) in locals(task.texts.command.iter().chain(variables.into_values())) {
            let served: BTreeSet<&String> =
                self.shards[service].iter().map(|shard| &shard.host).collect();
            hosts = served
                .into_iter()
                .filter(|host| hosts.is_empty() || hosts.contains(host))
                .cloned()
                .collect();
            if hosts.is_empty() {
                let name = &self.flow.tasks[service].name;
                return Err(Error::usage(format!(
                    "it uses {{{name}.local}}, but none of its nodes has a shard"
                )));
            }
        }
        Ok(hosts)
    }

    fn spec(
        &self,
        filler: &Filler,
        task: usize,
        command: &[Text],
        variables: BTreeMap<&str, &Text>,
    ) -> Result<StepSpec> {
        let argv = filler.arguments(command)?.into_iter().map(Into::into).collect();
        let mut spec = StepSpec {
            programs: vec![Program { argv, ranks: 1 }],
            expand: true,
            ..(*self.tasks[task].template).clone()
        };
        for (service, port) in locals(command.iter().chain(variables.values().copied())) {
            let values =
                self.shards[service].iter().map(|shard| (shard.host.clone(), shard.endpoint(port)));
            spec.node_values.push((local_name(service, port), values.collect()));
        }
        for (name, text) in variables {
            spec.derived.push((name.into(), filler.for_agents(text)?));
        }
        Ok(spec)
    }

    /// Notes that a persistent member's directory is worth keeping.
    pub(super) fn note_beginning(&mut self, task: usize, member: usize) -> Result<()> {
        if !self.flow.tasks[task].persistent {
            return Ok(());
        }
        let (name, fingerprint) = (
            self.flow.tasks[task].member_name(member),
            self.plans[task].fingerprints[member].clone(),
        );
        self.directory()?.note(&name, Mark::Began, &fingerprint)
    }

    /// Makes a member's directory, or each of a service's, and gives the step that runs there.
    fn prepare(&mut self, index: usize, member: usize) -> Result<StepSpec> {
        let (task, hosts) = (Arc::clone(&self.flow.tasks[index]), self.hosts_for(index)?);
        let (name, service) = (task.member_name(member), task.kind == Kind::Service);
        let path = self.flow.directory.join(&name);
        let fingerprint = self.plans[index].fingerprints[member].clone();
        let directory = self.directory()?;
        let kept = task.persistent
            && directory.journal.mark(&name, &fingerprint) == Mark::Began
            && path.is_dir();
        if !kept {
            // Other users have no business with a database's files.
            directory.make(&name, if service { 0o700 } else { 0o777 })?;
        }
        let plan = self
            .pool
            .as_ref()
            .filter(|_| service || kept)
            .and_then(|(_, ledger)| ledger.when_empty(&task.shape, task.sharing, &hosts).ok());
        let ranks = plan.map_or(0, |plan| plan.size() as usize);
        for rank in (0..ranks).filter(|_| kept) {
            self.directory()?.set_aside(&format!("{name}/{}", log_name(&task, rank)))?;
        }
        if service {
            for filler in (0..ranks).map(|shard| self.filler(index, shard)) {
                let path = filler.directory();
                fs::create_dir_all(&path).cannot(|| format!("make {}", path.display()))?;
                files::stage(&filler, &path, kept)?;
            }
        } else {
            files::stage(&self.filler(index, member), &path, kept)?;
            self.note_beginning(index, member)?;
        }

        let (filler, own) = (self.filler(index, member), escape(&path.display().to_string()));
        let working = match &task.texts.chdir {
            Some(text) => escape(&filler.path(text).display().to_string()),
            None if service => format!("{own}/{{rank}}"),
            None => own.clone(),
        };
        let mut spec = StepSpec {
            name: Some(name),
            shape: task.shape.clone(),
            sharing: task.sharing,
            hosts,
            directory: working.into(),
            output: Some(format!("{own}/{}", log_name(&task, "{rank}")).into()),
            time: task.time,
            ports: task.ports.len() as u16,
            lasting: service,
            ..self.spec(&filler, index, &task.texts.command, self.variables(index))?
        };
        // Reading the program's libraries for every member would cost more than starting it.
        let program = spec.programs[0].argv.first().cloned().unwrap_or_default();
        spec.direct = *self.tasks[index].direct.entry(program).or_insert_with(|| {
            spec.choose_mpi(task.mpi);
            spec.direct
        });
        Ok(spec)
    }

    fn send(&mut self, task: usize, member: Option<usize>, spec: Result<StepSpec>) {
        let flight = Flight { task, member, started: None, doom: None };
        match spec {
            Ok(spec) => {
                self.sender.send(Order::Start(Box::new(spec)));
                self.asked.push_back(flight);
            }
            Err(error) => self.land(flight, error.into()),
        }
    }

    pub(super) fn launch(&mut self, task: usize, member: usize) {
        if self.flow.tasks[task].kind == Kind::Service {
            self.tasks[task].phase = Phase::Placing;
        }
        let spec = self.prepare(task, member);
        self.send(task, Some(member), spec);
    }

    /// Runs a command once for a whole service, beside its first shard.
    pub(super) fn launch_helper(&mut self, service: usize, command: &[Text], log: &str) {
        let task = &self.flow.tasks[service];
        let mut variables = self.variables(service);
        let is_port = |slot: &Slot| matches!(slot, Slot::Rank(name) if name.starts_with("port_"));
        variables.retain(|_, text| !text.slots().any(is_port));
        variables.extend(task.texts.export.iter().map(|(name, text)| (name.as_str(), text)));
        let directory = escape(&self.flow.directory.join(&task.name).display().to_string());
        let spec =
            self.spec(&self.filler(service, 0), service, command, variables).map(|spec| StepSpec {
                name: Some(format!("{}/{}", task.name, log.trim_end_matches(".log"))),
                shape: Shape { ranks: Some(1), ..Shape::default() },
                sharing: Sharing::Overlap,
                hosts: vec![self.shards[service][0].host.clone()],
                output: Some(format!("{directory}/{log}").into()),
                directory: format!("{directory}/0").into(),
                time: Some(task.texts.ready.timeout),
                ..spec
            });
        self.send(service, None, spec);
    }
}

/// Each service and port that `texts` want the local address of.
fn locals<'a>(texts: impl Iterator<Item = &'a Text>) -> BTreeSet<(usize, usize)> {
    let local = |slot: &Slot| match *slot {
        Slot::Of { task, field: Field::Local, port } => Some((task, port)),
        _ => None,
    };
    texts.flat_map(Text::slots).filter_map(local).collect()
}
