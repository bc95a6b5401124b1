//! The files that a member or a shard finds in its directory.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use farspan_launch::{Context, Result};

use crate::fill::Filler;
use crate::flow::{Flow, read_text};
use crate::text::{Role, Scope, Slot, Tag, Text};
use crate::value::Place;

/// A file with placeholders, read once.
#[derive(Debug)]
pub struct Template {
    name: OsString,
    mode: u32,
    pub text: Text,
}

impl Template {
    pub fn read(scope: &Scope, written: &Path, tag: Tag, place: &Place) -> Result<Self> {
        let path = scope.flow.root.join(written);
        let bytes = read_text(&path, place)?;
        let file = Place::new(&written.display().to_string());
        let (mut line, mut counted) = (1, 0);
        let text = tag.scan(&bytes, |name, offset| {
            line += memchr::memchr_iter(b'\n', &bytes[counted..offset]).count();
            counted = offset;
            scope.slot(name, Role::Template, tag, &file.line(line))
        });
        let text = text.map_err(|error| place.error(error))?;
        let mode = fs::metadata(&path).map_or(0o666, |found| found.permissions().mode() | 0o600);
        let private = text.slots().any(|slot| *slot == Slot::Secret);
        let name = path.file_name().unwrap_or_default().into();
        Ok(Self { name, mode: mode & if private { 0o700 } else { 0o777 }, text })
    }
}

/// What a member has copied or linked, each with where that was asked for.
pub fn sources<'a>(filler: &'a Filler) -> impl Iterator<Item = (PathBuf, &'a Place)> {
    let texts = &filler.task.texts;
    texts.copy.iter().chain(&texts.link).map(|(text, place)| (filler.path(text), place))
}

/// The names of the files that a member is given.
pub fn names(filler: &Filler) -> impl Iterator<Item = OsString> {
    let templates = filler.task.texts.templates.iter().map(|template| template.name.clone());
    sources(filler).map(|(path, _)| path.file_name().unwrap_or_default().into()).chain(templates)
}

/// Finds files that are missing or would overwrite each other.
pub fn check(flow: &Flow, index: usize) -> Result<()> {
    let (task, mut seen) = (&*flow.tasks[index], HashSet::new());
    // What is missing now may be made by an earlier step.
    let mut missing =
        |path: &Path| task.after.is_empty() && seen.insert(path.to_owned()) && !path.exists();
    for member in 0..task.members.count() {
        let filler = Filler::early(flow, task, member);
        for (position, (path, place)) in sources(&filler).enumerate() {
            let problem = match path.file_name() {
                None => "has no name of its own",
                _ if position < task.texts.copy.len() && flow.directory.starts_with(&path) => {
                    "holds the flow's directory, so it cannot be copied there"
                }
                _ if missing(&path) && !path.starts_with(&flow.directory) => "is not there",
                _ => continue,
            };
            return Err(place.error(format!("{} {problem}", path.display())));
        }
        let mut given = HashSet::new();
        if let Some(name) = names(&filler).find(|name| is_log(name) || !given.insert(name.clone()))
        {
            return Err(task.error(format!("two of its files would both be named {name:?}")));
        }
        let fixed = task.texts.command[0].slots().all(|slot| matches!(slot, Slot::Parameter(_)));
        if let Some(program) =
            filler.program(&task.texts.command).filter(|path| fixed && missing(path))
        {
            return Err(task.error(format!("the program {} is not there", program.display())));
        }
    }
    Ok(())
}

fn is_log(name: &OsString) -> bool {
    name == LOG
}

/// The output of a shard, or of a step or a member that has one rank.
pub const LOG: &str = "output.log";

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return fs::copy(from, to).map(drop);
    }
    fs::create_dir(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let entry = entry?;
        let to = to.join(entry.file_name());
        match entry.file_type()?.is_symlink() && entry.path().is_dir() {
            true => symlink(entry.path().canonicalize()?, to),
            false => copy(&entry.path(), &to),
        }
    })
}

/// Gives a member its files. In a directory that was `kept`, copies and links stay as they are.
pub fn stage(filler: &Filler, directory: &Path, kept: bool) -> Result<()> {
    let texts = &filler.task.texts;
    for (position, (from, _)) in sources(filler).enumerate() {
        let to = directory.join(from.file_name().unwrap_or_default());
        match position < texts.copy.len() {
            _ if kept && to.symlink_metadata().is_ok() => Ok(()),
            true => copy(&from, &to),
            false => fs::metadata(&from).and_then(|_| symlink(&from, &to)),
        }
        .cannot(|| format!("put {} in {}", from.display(), directory.display()))?;
    }
    for template in &texts.templates {
        let path = directory.join(&template.name);
        let file =
            File::options().write(true).create(true).truncate(true).mode(template.mode).open(&path);
        file.and_then(|mut file| file.write_all(&filler.bytes(&template.text)))
            .cannot(|| format!("write {}", path.display()))?;
    }
    Ok(())
}
