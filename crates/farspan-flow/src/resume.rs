//! Decides what a resumed flow can skip.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ring::digest;

use crate::directory::{Journal, Mark};
use crate::fill::Filler;
use crate::flow::Flow;
use crate::task::{Kind, Task};
use crate::text::{Piece, Slot, Text};

/// Journals keep these hashes, so a change to what goes in makes finished members run again.
#[derive(Clone)]
pub struct Hasher(digest::Context);

impl Hasher {
    pub fn new() -> Self {
        Self(digest::Context::new(&digest::SHA256))
    }

    pub fn add(&mut self, part: impl AsRef<[u8]>) {
        self.0.update(&(part.as_ref().len() as u64).to_le_bytes());
        self.0.update(part.as_ref());
    }

    pub fn finish(self) -> String {
        hex::encode(&self.0.finish().as_ref()[..16])
    }

    /// Placeholders count by what they mean, since ports and the secret differ from run to run.
    fn add_text(&mut self, flow: &Flow, task: &Task, text: &Text) {
        self.add([b'"', text.spread.into()]);
        for piece in &text.pieces {
            match piece {
                Piece::Literal(bytes) => self.add(bytes),
                Piece::Slot(slot) => self.add(match slot {
                    Slot::Parameter(at) => {
                        format!("\0={}", task.members.parameters().nth(*at).unwrap_or_default())
                    }
                    Slot::Member => "\0member".into(),
                    Slot::Root => "\0root".into(),
                    Slot::Directory => "\0dir".into(),
                    Slot::Secret => "\0secret".into(),
                    Slot::SecretFile => "\0secret_file".into(),
                    Slot::Rank(name) => format!("\0{name}"),
                    Slot::Of { task, field, port } => {
                        format!("\0{}.{}.{port}", flow.tasks[*task].name, *field as u8)
                    }
                }),
            }
        }
    }

    /// The size and the time of a file or, if `deep`, of each beneath a directory.
    fn add_stamp(&mut self, path: &Path, deep: bool) {
        match fs::metadata(path) {
            Ok(file) if file.is_file() => {
                self.add(format!("{} {}.{}", file.len(), file.mtime(), file.mtime_nsec()))
            }
            _ if deep => {
                let mut entries: Vec<_> =
                    fs::read_dir(path).into_iter().flatten().flatten().collect();
                entries.sort_by_key(fs::DirEntry::file_name);
                for entry in entries {
                    self.add(entry.file_name().as_encoded_bytes());
                    self.add_stamp(&entry.path(), !entry.path().is_symlink());
                }
            }
            _ => {}
        }
    }
}

/// What is to become of each member of a task.
pub struct Plan {
    pub fingerprints: Vec<String>,
    /// Whether it finished unchanged. For a service, whether nothing needs it any more.
    pub skip: Vec<bool>,
    /// Whether what the journal says of the task is to be disregarded.
    pub stale: bool,
    /// The service whose lost data is why finished members run again.
    pub refills: Option<usize>,
    /// Stands for all of the fingerprints.
    summary: String,
}

impl Plan {
    fn runs(&self) -> bool {
        self.skip.contains(&false)
    }

    fn invalidate(&mut self) -> bool {
        self.skip.fill(false);
        !std::mem::replace(&mut self.stale, true)
    }
}

/// How much of a flow is known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Horizon {
    Whole,
    /// More tasks may come, and any of them may read what these write to a service.
    Growing,
    /// The same, and something has already run, which the caller may have waited for.
    Diverged,
}

fn fingerprints(flow: &Flow, task: &Task, earlier: &[Plan]) -> Vec<String> {
    let (mut common, texts, shape) = (Hasher::new(), &task.texts, &task.shape);
    let variables = || texts.env.iter().chain(&texts.export);
    let all = (texts.command.iter().chain(&texts.setup).chain(&texts.chdir))
        .chain(variables().map(|(_, text)| text))
        .chain(texts.copy.iter().chain(&texts.link).map(|(text, _)| text))
        .chain(texts.templates.iter().map(|template| &template.text));
    let mut numbered = false;
    for text in all {
        common.add_text(flow, task, text);
        numbered |= text.slots().any(|slot| *slot == Slot::Member);
    }
    variables().for_each(|(name, _)| common.add(name));
    for count in [shape.nodes, shape.ranks, shape.ranks_per_node] {
        common.add(count.unwrap_or(0).to_le_bytes());
    }
    task.needs.iter().chain(&task.after).for_each(|&other| common.add(&earlier[other].summary));

    let mut stamps = HashMap::<PathBuf, String>::new();
    let fingerprint = |member| {
        let (filler, mut hasher) = (Filler::early(flow, task, member), common.clone());
        hasher.add(task.member_name(member));
        hasher.add(if numbered { member as u64 } else { 0 }.to_le_bytes());
        // The word after the program is often a script.
        let words = texts.command.iter().take(2).map(|word| (filler.path(word), false));
        let given = crate::files::sources(&filler)
            .enumerate()
            .map(|(at, (path, _))| (path, at < texts.copy.len()));
        for (path, deep) in
            words.chain(given).filter(|(path, _)| !path.starts_with(&flow.directory))
        {
            hasher.add(stamps.entry(path).or_insert_with_key(|path| {
                let mut stamp = Hasher::new();
                stamp.add_stamp(path, deep);
                stamp.finish()
            }));
        }
        hasher.finish()
    };
    (0..task.members.count()).map(fingerprint).collect()
}

/// Appends to `plans` one for each task of `flow` that has none yet.
pub fn plan(flow: &Flow, journal: &Journal, plans: &mut Vec<Plan>, horizon: Horizon) {
    let new = plans.len()..flow.tasks.len();
    for task in &flow.tasks[new.clone()] {
        let fingerprints = fingerprints(flow, task, plans);
        let wanted = if task.kind == Kind::Service { Mark::Began } else { Mark::Done };
        let intact = |(member, fingerprint): (usize, &String)| {
            let name = task.member_name(member);
            journal.mark(&name, fingerprint) == wanted && flow.directory.join(name).is_dir()
        };
        let skip: Vec<bool> = fingerprints.iter().enumerate().map(intact).collect();
        let mut summary = Hasher::new();
        fingerprints.iter().for_each(|fingerprint| summary.add(fingerprint));
        let stale = task.kind == Kind::Service && !(task.persistent && skip[0]);
        plans.push(Plan { fingerprints, skip, stale, refills: None, summary: summary.finish() });
    }
    while spread(flow, plans, new.clone(), horizon) {}

    let mut needed = HashMap::new();
    for index in new.rev() {
        let task = &flow.tasks[index];
        if task.kind == Kind::Service {
            plans[index].skip[0] = horizon == Horizon::Whole && needed.get(&index) == Some(&false);
        }
        task.needs
            .iter()
            .for_each(|&service| *needed.entry(service).or_default() |= plans[index].runs());
    }
}

/// Makes run again whatever follows from something else that does. Says whether there was any.
fn spread(flow: &Flow, plans: &mut [Plan], new: std::ops::Range<usize>, horizon: Horizon) -> bool {
    let mut changed = false;
    let mut refill = |plan: &mut Plan, service| {
        plan.refills = plan.refills.or(plan.skip.contains(&true).then_some(service));
        changed |= plan.invalidate();
    };
    let mut followed = false;
    for index in new.clone() {
        let task = &flow.tasks[index];
        let diverged = horizon == Horizon::Diverged && task.kind != Kind::Service;
        if diverged || task.after.iter().any(|&earlier| plans[earlier].runs()) {
            followed |= plans[index].invalidate();
        }
        // A stale service starts empty, without what finished steps wrote to it.
        for &service in &task.needs {
            if !plans[service].stale || task.kind == Kind::Service {
                continue;
            }
            if horizon != Horizon::Whole || flow.tasks[service].persistent {
                refill(&mut plans[index], service);
            } else if plans[index].runs() && plans.iter().any(|plan| plan.skip.contains(&true)) {
                for writer in flow.ancestors(task) {
                    let other = &flow.tasks[writer];
                    if other.kind != Kind::Service && other.needs.contains(&service) {
                        refill(&mut plans[writer], service);
                    }
                }
            }
        }
    }
    changed || followed
}
