//! Where records are kept: one private directory per job, and a link to it for a scheduler's id.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::{Context, Result, os};

/// All of one user's records.
#[derive(Debug, Clone)]
pub struct Store {
    jobs: PathBuf,
}

/// One job's directory.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Slot {
    /// The directory's own name, which is random and is also the pool's.
    pub name: String,
    /// The directory.
    pub directory: PathBuf,
}

/// Six characters that are hard to misread, starting with a letter so that no scheduler's id matches.
fn random_name() -> String {
    let alphabet = b"abcdefghjkmnpqrstuvwxyz23456789";
    let pick = |(place, byte): (usize, u8)| {
        alphabet[usize::from(byte) % if place == 0 { 23 } else { alphabet.len() }] as char
    };
    os::random::<6>().into_iter().enumerate().map(pick).collect()
}

impl Store {
    /// The records beneath a state directory.
    pub fn at(state_dir: &Path) -> Self {
        Self { jobs: state_dir.join("jobs") }
    }

    /// The directory that holds them.
    pub fn path(&self) -> &Path {
        &self.jobs
    }

    /// The place for the job with this name, which may not exist.
    pub fn slot(&self, name: &str) -> Slot {
        Slot { name: name.into(), directory: self.jobs.join(name) }
    }

    /// A place that no job has. Nothing is made yet.
    pub fn vacant(&self) -> Slot {
        loop {
            let slot = self.slot(&random_name());
            if !slot.directory.exists() {
                return slot;
            }
        }
    }

    /// The job that has this id or name.
    pub fn find(&self, id: &str) -> Option<Slot> {
        if id.is_empty() || id.starts_with('.') || id.contains('/') {
            return None;
        }
        let linked = fs::read_link(self.jobs.join(id))
            .ok()
            .and_then(|name| name.into_os_string().into_string().ok());
        Some(self.slot(linked.as_deref().unwrap_or(id))).filter(|slot| slot.directory.is_dir())
    }

    /// Makes `id` lead to a job. Schedulers reuse ids; the older job is still there by its name.
    pub fn link(&self, id: &str, slot: &Slot) -> Result<()> {
        let temporary = self.jobs.join(format!(".{}", random_name()));
        std::os::unix::fs::symlink(&slot.name, &temporary)
            .and_then(|()| fs::rename(&temporary, self.jobs.join(id.replace('/', "_"))))
            .cannot(|| format!("record job {id} in {}", self.jobs.display()))
    }

    fn entries(&self) -> impl Iterator<Item = fs::DirEntry> {
        fs::read_dir(&self.jobs).into_iter().flatten().flatten()
    }

    /// Every id that leads to a job through a link.
    pub fn linked_ids(&self) -> Vec<String> {
        let links =
            self.entries().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
        links.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    /// The `count` jobs that changed last, oldest first. An array's elements are not listed.
    pub fn recent(&self, count: usize) -> Vec<Slot> {
        let dated = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok().filter(|name| !name.contains('_'))?;
            let changed = entry.metadata().ok().filter(fs::Metadata::is_dir)?.modified().ok()?;
            Some((changed, name))
        };
        let mut jobs: Vec<_> = self.entries().filter_map(dated).collect();
        jobs.sort_unstable();
        jobs[jobs.len().saturating_sub(count)..].iter().map(|(_, name)| self.slot(name)).collect()
    }
}

impl Slot {
    /// Makes the directory, for this user alone.
    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)
    }

    /// Writes a private file in the directory, so that readers see all of it or none.
    pub fn put(&self, file: &str, bytes: &[u8]) -> Result<()> {
        let (path, temporary) =
            (self.directory.join(file), self.directory.join(format!(".{}", random_name())));
        let write = || {
            OpenOptions::new()
                .create_new(true)
                .write(true)
                .mode(0o600)
                .open(&temporary)?
                .write_all(bytes)
        };
        self.create()
            .and_then(|()| write())
            .and_then(|()| fs::rename(&temporary, &path))
            .cannot(|| format!("write {}", path.display()))
    }

    /// Reads a file in the directory, if it is there.
    pub fn get(&self, file: &str) -> Result<Option<Vec<u8>>> {
        let path = self.directory.join(file);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => bytes.map(Some).cannot(|| format!("read {}", path.display())),
        }
    }

    /// How many times the job has started.
    pub fn attempts(&self) -> u32 {
        (0..).take_while(|&attempt| self.events_path(attempt).exists()).count() as u32
    }

    /// Removes the record of an attempt, to make way for another writer.
    pub(crate) fn forget_attempt(&self, attempt: u32) {
        // If this fails, so does that writer's first write, which is where it is reported.
        let _ = fs::remove_file(self.events_path(attempt));
    }

    pub(super) fn events_path(&self, attempt: u32) -> PathBuf {
        self.directory.join(format!("{attempt}.jsonl"))
    }

    pub(super) fn output_path(&self, attempt: u32) -> PathBuf {
        self.directory.join(format!("{attempt}.out"))
    }
}
