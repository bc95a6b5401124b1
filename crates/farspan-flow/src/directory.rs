//! A flow's directory: its journal, its secret, and what earlier runs left.
//!
//! Nothing in it is ever deleted. What is in the way moves to `.earlier/N`.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use farspan_launch::{Context, Error, Result};

const OWN: &str = ".farspan";
const JOURNAL: &str = ".farspan/journal";
const HEADING: &str = "farspan-flow 1";

pub fn secret_file(directory: &Path) -> PathBuf {
    directory.join(OWN).join("secret")
}

/// The last word on a member.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    /// Its directory is worth keeping for its next attempt.
    Began,
    Done,
    /// What was said of it before no longer holds.
    Void,
}

const MARKS: [(Mark, &str); 3] =
    [(Mark::Began, "began"), (Mark::Done, "done"), (Mark::Void, "void")];

/// Lines of `MARK FINGERPRINT NAME .`, of which each name's last counts. One without its dot is torn.
#[derive(Default)]
pub struct Journal(HashMap<String, (Mark, String)>);

impl Journal {
    pub fn read(directory: &Path) -> Result<Self> {
        let path = directory.join(JOURNAL);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => read.cannot(|| format!("read {}", path.display()))?,
        };
        let (text, mut journal) = (String::from_utf8_lossy(&bytes), Self::default());
        for line in text.lines() {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["farspan-flow", version] if !version.is_empty() && line != HEADING => {
                    let path = path.display();
                    return Err(Error::usage(format!("{path} is from a later Farspan; upgrade")));
                }
                [word, fingerprint, name, "."] => {
                    let mark = MARKS.iter().find(|(_, known)| *known == word);
                    journal
                        .0
                        .extend(mark.map(|&(mark, _)| (name.into(), (mark, fingerprint.into()))));
                }
                _ => {}
            }
        }
        Ok(journal)
    }

    /// What is known of a member that had this fingerprint.
    pub fn mark(&self, name: &str, fingerprint: &str) -> Mark {
        self.0
            .get(name)
            .filter(|(_, known)| known == fingerprint)
            .map_or(Mark::Void, |(mark, _)| *mark)
    }

    pub fn mentions(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|(mark, _)| *mark != Mark::Void)
    }
}

/// A flow's directory, held against other flows.
pub struct Directory {
    path: PathBuf,
    pub resume: bool,
    pub journal: Journal,
    pub secret: String,
    /// Opened by the first entry, so that a flow that never starts leaves the last run's alone.
    writer: Option<File>,
    /// Where this run has put what was in its way.
    pub earlier: Option<PathBuf>,
    _lock: File,
}

impl Directory {
    /// Refuses a directory that has something other than a flow in it.
    pub fn check(path: &Path) -> Result<()> {
        let used = fs::read_dir(path).map_or(path.exists(), |mut entries| entries.next().is_some());
        if used && !path.join(OWN).is_dir() {
            let path = path.display();
            return Err(Error::usage(format!(
                "{path} is not empty and not a flow's; name another directory"
            )));
        }
        Ok(())
    }

    pub fn claim(path: &Path, resume: bool) -> Result<Self> {
        Self::check(path)?;
        let own = path.join(OWN);
        let lock = fs::create_dir_all(path)
            .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&own))
            .and_then(|()| File::create(own.join("lock")))
            .cannot(|| format!("make {}", own.display()))?;
        // Some parallel file systems have no locks, which is no reason not to run.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let path = path.display();
            return Err(Error::usage(format!(
                "another flow is running in {path}; wait for it, or name another directory"
            )));
        }
        let kept = fs::read_to_string(secret_file(path))
            .ok()
            .filter(|secret| resume && !secret.is_empty());
        Ok(Self {
            path: path.into(),
            resume,
            journal: if resume { Journal::read(path)? } else { Journal::default() },
            secret: kept.map_or_else(|| new_secret(&secret_file(path)), Ok)?,
            writer: None,
            earlier: None,
            _lock: lock,
        })
    }

    /// Makes this run the one that the journal is about.
    pub fn begin(&mut self) -> Result<()> {
        if self.writer.is_none() {
            if !self.resume {
                self.set_aside(JOURNAL)?;
            }
            let path = self.path.join(JOURNAL);
            let file = File::options().create(true).append(true).open(&path);
            let file = file.and_then(|mut file| write!(file, "\n{HEADING}\n").map(|()| file));
            self.writer = Some(file.cannot(|| format!("write {}", path.display()))?);
        }
        Ok(())
    }

    pub fn note(&mut self, name: &str, mark: Mark, fingerprint: &str) -> Result<()> {
        let word = MARKS.iter().find(|(known, _)| *known == mark).map_or("", |(_, word)| word);
        self.journal.0.insert(name.into(), (mark, fingerprint.into()));
        let line = format!("{word} {fingerprint} {name} .\n");
        let written = self.writer.iter_mut().try_for_each(|file| file.write_all(line.as_bytes()));
        written.cannot(|| format!("write {}", self.path.join(JOURNAL).display()))
    }

    /// Moves what has this path within the directory, if anything does, out of the way.
    pub fn set_aside(&mut self, name: &str) -> Result<()> {
        let from = self.path.join(name);
        if from.symlink_metadata().is_err() {
            return Ok(());
        }
        let vacant = |path: &dyn Fn(u32) -> PathBuf| {
            (1..).map(path).find(|path| path.symlink_metadata().is_err()).unwrap_or_default()
        };
        let runs = self.path.join(".earlier");
        let earlier = self.earlier.get_or_insert_with(|| vacant(&|run| runs.join(run.to_string())));
        let to = vacant(&|turn| match turn {
            1 => earlier.join(name),
            _ => earlier.join(format!("{name}.{turn}")),
        });
        fs::create_dir_all(to.parent().unwrap_or(earlier))
            .and_then(|()| fs::rename(&from, &to))
            .cannot(|| format!("move {} to {}", from.display(), to.display()))
    }

    /// Makes an empty directory with this path.
    pub fn make(&mut self, name: &str, mode: u32) -> Result<()> {
        let path = self.path.join(name);
        let create = || DirBuilder::new().mode(mode).create(&path);
        match create() {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.set_aside(name)?;
                create()
            }
            made => made,
        }
        .cannot(|| format!("make {}", path.display()))
    }
}

fn new_secret(path: &Path) -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).cannot(|| "make a secret")?;
    let secret = hex::encode(bytes);
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(secret.as_bytes()))
        .cannot(|| format!("write {}", path.display()))?;
    Ok(secret)
}
