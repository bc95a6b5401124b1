//! A list of tasks in which each comes after those that it depends on.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use farspan_launch::settings::suggest;
use farspan_launch::{Context, Error, Result};

use crate::task::{Kind, Task};
use crate::value::{Place, Value};

const MOST_TASKS_IN_A_FILE: usize = 10_000;
const LARGEST_FILE: u64 = 64 << 20;

/// Tasks, and the directories that they refer to.
#[derive(Debug, Clone)]
pub struct Flow {
    /// What relative paths start from.
    pub root: PathBuf,
    /// Where the tasks' own directories go.
    pub directory: PathBuf,
    /// The tasks.
    pub tasks: Vec<Arc<Task>>,
    positions: HashMap<String, usize>,
}

/// The contents of a flow file or a template, which `place` names.
pub(crate) fn read_text(path: &Path, place: &Place) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
        .cannot(|| format!("read {}", path.display()))
        .map_err(|error| place.error(error))?;
    let problem = match &bytes {
        bytes if bytes.len() as u64 > LARGEST_FILE => "is larger than the limit of 64 MiB",
        bytes if bytes.contains(&0) => "has NUL bytes; if it is UTF-16, save it as UTF-8",
        _ => return Ok(bytes),
    };
    Err(place.error(format!("{} {problem}", path.display())))
}

pub(crate) fn unknown<'a>(
    item: &Value,
    name: &str,
    known: impl Iterator<Item = &'a str> + Clone,
) -> Error {
    item.place.error(format!("nothing is named {name:?}; {}", suggest(name, known)))
}

/// A task of a file, before it is read.
struct Draft<'a> {
    kind: Kind,
    name: &'a str,
    table: &'a Value,
}

/// The drafts in the order written, except that each follows those that it names.
fn in_order<'a>(drafts: &'a [Draft<'a>]) -> Result<Vec<&'a Draft<'a>>> {
    let positions: HashMap<&str, usize> = drafts.iter().map(|draft| draft.name).zip(0..).collect();
    let named_by = |at: usize| -> Result<_> {
        let keys = drafts[at].kind.keys(drafts[at].name, drafts[at].table)?;
        Ok((at, keys.items("needs").iter().chain(keys.items("after"))))
    };
    let (mut ordered, mut seen) = (Vec::new(), vec![false; drafts.len()]);
    for first in 0..drafts.len() {
        if std::mem::replace(&mut seen[first], true) {
            continue;
        }
        let mut path = vec![named_by(first)?];
        while let Some((at, named)) = path.last_mut() {
            let Some(item) = named.next() else {
                ordered.push(&drafts[*at]);
                path.pop();
                continue;
            };
            let name = item.text("a name")?;
            let known = drafts.iter().map(|draft| draft.name);
            let &next = positions.get(name).ok_or_else(|| unknown(item, name, known))?;
            if !std::mem::replace(&mut seen[next], true) {
                path.push(named_by(next)?);
            } else if let Some(start) = path.iter().position(|(at, _)| *at == next) {
                let cycle: Vec<&str> =
                    path[start..].iter().map(|(at, _)| drafts[*at].name).collect();
                let cycle = cycle.join(" waits for ");
                return Err(item.place.error(format!("this is a cycle: {cycle} waits for {name}")));
            }
        }
    }
    Ok(ordered)
}

impl Flow {
    /// A flow with no tasks yet.
    pub fn new(root: &Path, directory: &Path) -> Result<Self> {
        let absolute = |path: &Path| {
            let path = std::path::absolute(path).cannot(|| format!("find {}", path.display()))?;
            match path.to_str() {
                Some(_) => Ok(path.components().collect()),
                None => Err(Error::usage(format!("{path:?} is not UTF-8; rename it"))),
            }
        };
        let (root, directory) = (absolute(root)?, absolute(directory)?);
        Ok(Self { root, directory, tasks: Vec::new(), positions: HashMap::new() })
    }

    /// Reads and checks a TOML file. Unless `directory` is given, `a.toml` runs in `a.run`.
    pub fn load(file: &Path, directory: Option<&Path>) -> Result<Self> {
        let name = file.display().to_string();
        let place = Place::new(&name);
        let text =
            String::from_utf8(read_text(file, &Place::new("the flow"))?).map_err(|error| {
                let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
                let line = memchr::memchr_iter(b'\n', valid).count() + 1;
                place.line(line).error("this is not UTF-8; save the file as that")
            })?;
        let document = Value::from_toml(&text, &name)?;
        let mut drafts = Vec::new();
        for (word, tables) in document.entries("a flow")? {
            let kind = Kind::named(word, &tables.place)?;
            let form = || tables.place.error(format!("start each {word} with [{word}.NAME]"));
            for (name, table) in tables.entries(word).map_err(|_| form())? {
                table.entries(name).map_err(|_| form())?;
                drafts.push(Draft { kind, name, table });
            }
        }
        match drafts.len() {
            0 => {
                return Err(
                    place.error("there is no [service.NAME], [step.NAME] or [ensemble.NAME]")
                );
            }
            1..=MOST_TASKS_IN_A_FILE => {}
            count => {
                return Err(place.error(format!(
                    "there are {count} tasks, and the limit is {MOST_TASKS_IN_A_FILE}; use ensembles"
                )));
            }
        }
        drafts.sort_by_key(|draft| draft.table.place.number());
        let root = file.parent().filter(|parent| *parent != Path::new("")).unwrap_or(".".as_ref());
        let mut flow = Self::new(root, directory.unwrap_or(&file.with_extension("run")))?;
        for draft in in_order(&drafts)? {
            flow.push(Task::read(&flow, draft.kind, draft.name, draft.table)?)?;
        }
        Ok(flow)
    }

    /// Appends a task, unless its files are missing.
    pub(crate) fn push(&mut self, task: Task) -> Result<usize> {
        let index = self.tasks.len();
        self.positions.insert(task.name.clone(), index);
        self.tasks.push(Arc::new(task));
        crate::files::check(self, index).map(|()| index).inspect_err(|_| self.pop())
    }

    pub(crate) fn pop(&mut self) {
        self.tasks.pop().map(|task| self.positions.remove(&task.name));
    }

    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        self.positions.get(name).copied()
    }

    /// Every task that `task` depends on, however indirectly.
    pub(crate) fn ancestors(&self, task: &Task) -> BTreeSet<usize> {
        self.reach(task, |task| [&task.needs, &task.after])
    }

    /// Every service that is running whenever `task` is.
    pub(crate) fn services_of(&self, task: &Task) -> BTreeSet<usize> {
        self.reach(task, |task| [&task.needs, &[]])
    }

    fn reach(&self, from: &Task, edges: fn(&Task) -> [&[usize]; 2]) -> BTreeSet<usize> {
        let (mut found, mut pending) = (BTreeSet::new(), edges(from).concat());
        while let Some(index) = pending.pop() {
            if found.insert(index) {
                pending.extend(edges(&self.tasks[index]).into_iter().flatten());
            }
        }
        found
    }

    /// Refuses a directory that has something other than a flow in it.
    pub fn check_directory(&self) -> Result<()> {
        crate::directory::Directory::check(&self.directory)
    }

    /// How many members of each task `--resume` would skip.
    pub fn skippable(&self) -> Result<Vec<usize>> {
        let journal = crate::directory::Journal::read(&self.directory)?;
        let mut plans = Vec::new();
        crate::resume::plan(self, &journal, &mut plans, crate::resume::Horizon::Whole);
        Ok(plans.iter().map(|plan| plan.skip.iter().filter(|&&skip| skip).count()).collect())
    }
}
