//! Appends to the record of one attempt.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use super::{Entry, Event, Slot, output};
use crate::{Chunk, Context, Error, Result, StepId};

/// A file that is created by its first write. After a failure nothing more is written to it, so
/// that only its last entry can be torn.
struct Appender {
    slot: Slot,
    path: PathBuf,
    file: Option<File>,
    pending: Vec<u8>,
    length: u64,
    failure: Option<Error>,
}

impl Appender {
    fn new(slot: &Slot, path: PathBuf) -> Self {
        Self { slot: slot.clone(), path, file: None, pending: Vec::new(), length: 0, failure: None }
    }

    fn write(&mut self) -> io::Result<()> {
        if self.file.is_none() {
            self.slot.create()?;
        }
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(
                OpenOptions::new().create_new(true).append(true).mode(0o600).open(&self.path)?,
            ),
        };
        file.write_all(&self.pending)
    }

    fn flush(&mut self) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        if self.failure.is_none() {
            let host = || farspan_host::hostname();
            self.failure = self
                .write()
                .cannot(|| format!("write {} on {}", self.path.display(), host()))
                .err();
            self.length += self.pending.len() as u64;
        }
        self.pending.clear();
        self.failure.clone().map_or(Ok(()), Err)
    }
}

pub struct Writer {
    events: Appender,
    output: Appender,
    /// The lengths of both files when they were last synchronised.
    synced: u64,
    syncing: Option<std::thread::JoinHandle<()>>,
}

impl Writer {
    pub fn new(slot: &Slot, attempt: u32) -> Self {
        let (events, output) = (
            Appender::new(slot, slot.events_path(attempt)),
            Appender::new(slot, slot.output_path(attempt)),
        );
        Self { events, output, synced: 0, syncing: None }
    }

    pub fn record(&mut self, step: Option<StepId>, event: Event) {
        let entry = Entry {
            step,
            time: super::now(),
            log: self.output.length + self.output.pending.len() as u64,
            event,
        };
        // Only a path that is not UTF-8 can fail, and none is put in an event.
        self.events
            .pending
            .extend(serde_json::to_vec(&entry).expect("events can be written as JSON"));
        self.events.pending.push(b'\n');
    }

    pub fn log(&mut self, step: StepId, chunk: &Chunk) {
        output::append(&mut self.output.pending, step, chunk);
    }

    /// Must come before [`flush_events`](Self::flush_events), whose entries point into the output.
    pub fn flush_output(&mut self) -> Result<()> {
        self.output.flush()
    }

    pub fn flush_events(&mut self) -> Result<()> {
        self.events.flush()
    }

    /// Pushes what was written out to a network file system, which would otherwise hide it from
    /// other hosts for half a minute. It does not wait.
    pub fn share(&mut self) {
        let written = self.events.length + self.output.length;
        if written != self.synced && self.syncing.as_ref().is_none_or(|thread| thread.is_finished())
        {
            self.synced = written;
            let files: Vec<File> = [&self.output.file, &self.events.file]
                .into_iter()
                .flatten()
                .flat_map(File::try_clone)
                .collect();
            self.syncing = std::thread::Builder::new()
                .spawn(move || files.iter().for_each(|file| drop(file.sync_data())))
                .ok();
        }
    }
}
