//! Where ranks' output goes: this process's own streams, or a file.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, PipeReader};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use super::sink::{Patient, Sink};
use crate::lane::Load;
use crate::signal::SIGPIPE;
use crate::{Chunk, Context, Error, Outcome, Result, StepId, Stream};

/// A piece this large would nearly fill a pipe of the usual size.
const BULK: usize = 48 << 10;

fn sink_for(sinks: &mut [Sink<Patient>], stream: Stream) -> &mut Sink<Patient> {
    &mut sinks[if stream == Stream::Out { 0 } else { sinks.len() - 1 }]
}

/// Where ranks' output goes.
pub struct Console {
    /// For standard output, and then for standard error if that is another file.
    sinks: Vec<Sink<Patient>>,
    name: String,
    failed: bool,
}

impl Console {
    /// This process's standard output and standard error.
    pub fn standard() -> Result<Self> {
        let copies =
            [io::stdout().as_fd().try_clone_to_owned(), io::stderr().as_fd().try_clone_to_owned()];
        let mut files = copies
            .into_iter()
            .map(|fd| fd.map(File::from))
            .collect::<io::Result<Vec<_>>>()
            .cannot(|| "use the standard streams")?;
        files.dedup_by_key(|file| {
            file.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
        });
        Ok(Self::of(files, "the output".into()))
    }

    /// One file, for both streams.
    pub fn file(path: &std::path::Path, append: bool) -> Result<Self> {
        let _ = path.parent().map(std::fs::create_dir_all);
        let file =
            File::options().create(true).write(true).append(append).truncate(!append).open(path);
        Ok(Self::of(
            vec![file.cannot(|| format!("write {}", path.display()))?],
            path.display().to_string(),
        ))
    }

    fn of(files: Vec<File>, name: String) -> Self {
        let sink = |file: File| {
            // A person is watching a terminal, and a program may be parsing anything else.
            let patience = Duration::from_secs(if file.is_terminal() { 2 } else { 10 });
            Sink::new(Patient(file), patience)
        };
        Self { sinks: files.into_iter().map(sink).collect(), name, failed: false }
    }

    /// Once writing has failed, output is dropped. The error says how the step should end.
    fn attempt(
        &mut self,
        write: impl FnOnce(&mut [Sink<Patient>]) -> io::Result<()>,
    ) -> Result<(), Outcome> {
        let result = if self.failed { Ok(()) } else { write(&mut self.sinks) };
        self.failed |= result.is_err();
        match result {
            // As in any pipeline, a reader that has had enough is nothing to remark on.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                Err(Outcome::cancelled(SIGPIPE, ""))
            }
            result => {
                let host = farspan_host::hostname;
                let failed = |error: Error| Outcome { host: Some(host()), ..error.into() };
                result.cannot(|| format!("write {} on {}", self.name, host())).map_err(failed)
            }
        }
    }

    /// Writes a piece of a step's output, with `label` before each line.
    pub fn show(&mut self, step: StepId, label: &str, chunk: &Chunk) -> Result<(), Outcome> {
        let source = (step, chunk.rank, chunk.stream);
        self.attempt(|sinks| {
            let sink = sink_for(sinks, chunk.stream);
            if chunk.bytes.len() >= BULK {
                sink.widen();
            }
            sink.push(source, label, &chunk.bytes, chunk.last)
        })
    }

    /// The same, for output that is waiting in `lane`.
    pub(super) fn unload(
        &mut self,
        step: StepId,
        label: &str,
        lane: &PipeReader,
        load: Load,
    ) -> Result<(), Outcome> {
        let source = (step, load.rank, load.stream);
        self.attempt(|sinks| sink_for(sinks, load.stream).unload(source, label, lane, load))
    }

    /// How long until [`tick`](Self::tick) has something to do.
    pub fn timeout(&self) -> Option<Duration> {
        let deadline = self.sinks.iter().filter_map(Sink::deadline).min().filter(|_| !self.failed);
        deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// Cuts short a line that has kept others waiting too long. Call it when no output is pending.
    pub fn tick(&mut self) -> Result<(), Outcome> {
        let overdue = |sink: &&mut Sink<Patient>| {
            sink.deadline().is_some_and(|deadline| deadline <= Instant::now())
        };
        self.attempt(|sinks| sinks.iter_mut().filter(overdue).try_for_each(Sink::interrupt))
    }

    /// Writes all that is left of a step's output.
    pub fn end_step(&mut self, step: StepId) -> Result<(), Outcome> {
        self.attempt(|sinks| sinks.iter_mut().try_for_each(|sink| sink.end_step(step)))
    }

    /// Ends an unfinished line on standard error, before Farspan says something of its own.
    pub fn make_way(&mut self) {
        let _ = self.attempt(|sinks| sinks.last_mut().map_or(Ok(()), Sink::end_line));
    }
}
