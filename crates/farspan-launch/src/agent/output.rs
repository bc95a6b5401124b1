//! Reads ranks' output in whole lines, and sends it on or writes it to their files.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::Node;
use super::program::Job;
use super::rank_environment::Variables;
use crate::error::plain;
use crate::lane::{self, Entrance, Load};
use crate::protocol::{ATTACHED_LOG, Chunk, Report, Stream};
use crate::{Context, Result, StepId, os};

/// How long an unfinished line is kept back. After that it may be a prompt, and is shown.
const PROMPT_DELAY: Duration = Duration::from_millis(50);
/// The most of an unfinished line that is kept back.
const LONGEST_LINE: usize = 1 << 20;
const DEFAULT_PIPE: usize = 1 << 16;
const LARGE_PIPE: usize = 1 << 18;
/// A piece that fits two encrypted records, and stays in the cache on its way.
const READ: usize = 130_000;

struct Pipe {
    rank: u32,
    stream: Stream,
    file: Option<File>,
    enlarged: bool,
    unfinished: Vec<u8>,
    /// When `unfinished` is to be shown as it is.
    due: Option<Instant>,
    /// Whether the start of the current line has been shown.
    line_open: bool,
}

impl Pipe {
    /// Only for ranks that need it, since a user's pipes share a limit.
    fn enlarge(&mut self) {
        if let (false, Some(file)) = (std::mem::replace(&mut self.enlarged, true), &self.file) {
            os::keep_freed_memory();
            let _ = rustix::pipe::fcntl_setpipe_size(file, LARGE_PIPE);
        }
    }
}

/// A file that takes the output of some ranks.
struct Destination {
    path: PathBuf,
    /// `None` once writing has failed.
    file: Option<File>,
    ranks: usize,
}

/// The output of one step on this node.
pub struct Output {
    step: StepId,
    pipes: Vec<Pipe>,
    destinations: Vec<Destination>,
    destination_of: HashMap<u32, usize>,
    window: usize,
    /// Bytes sent and not yet acknowledged, and how many of those no receipt has been asked for.
    in_flight: usize,
    unbilled: usize,
    /// The client's lane, until enough has been sent for the record and it is tried.
    offered: Option<lane::Address>,
    sent: usize,
    lane: Option<Entrance>,
}

impl Output {
    /// Opens the step's output files, if it has any.
    pub fn new(job: &Job, node: &Node) -> Result<Self> {
        let (launch, spec) = (&job.launch, &job.launch.spec);
        let (mut destinations, mut destination_of) = (Vec::<Destination>::new(), HashMap::new());
        for (index, plan) in launch.ranks.iter().enumerate() {
            let Some(pattern) = &spec.output else { break };
            let variables = Variables::placeholders(job, index, &node.facts);
            let directory = if spec.expand {
                variables.fill(spec.directory.as_os_str()).into()
            } else {
                spec.directory.clone()
            };
            let path = directory.join(variables.fill(pattern.as_os_str()));
            let known = destinations.iter().position(|known| known.path == path);
            if known.is_none() {
                let _ = path.parent().map(std::fs::create_dir_all);
                // A restarted job keeps what its earlier attempts wrote.
                let restarted = node.facts.welcome.restarts > 0;
                let mut options = OpenOptions::new();
                options
                    .create(true)
                    .write(true)
                    .append(restarted)
                    .truncate(!restarted)
                    .mode(0o666 & !spec.umask);
                let file = options.open(&path).cannot(|| format!("write {}", path.display()))?;
                destinations.push(Destination { path, file: Some(file), ranks: 0 });
            }
            let position = known.unwrap_or(destinations.len() - 1);
            destinations[position].ranks += 1;
            destination_of.insert(plan.rank, position);
        }
        let window = launch.window as usize;
        Ok(Self {
            step: launch.step,
            pipes: Vec::new(),
            destinations,
            destination_of,
            window,
            in_flight: 0,
            unbilled: 0,
            // A lane keeps its order only with one agent on it.
            offered: spec.lane.clone().filter(|_| !spec.direct),
            sent: 0,
            lane: None,
        })
    }

    pub fn add(&mut self, rank: u32, stream: Stream, pipe: OwnedFd) {
        let _ = os::set_nonblocking(&pipe);
        let file = Some(pipe.into());
        self.pipes.push(Pipe {
            rank,
            stream,
            file,
            enlarged: false,
            unfinished: Vec::new(),
            due: None,
            line_open: false,
        });
    }

    /// While the reader is behind, pipes are not read, and so ranks wait.
    fn is_flowing(&self) -> bool {
        self.in_flight < self.window
    }

    pub fn consumed(&mut self, bytes: u32) {
        self.in_flight = self.in_flight.saturating_sub(bytes as usize);
    }

    /// The pipes to wait on, starting at a different one each time so that none is starved.
    pub fn pipes(&self) -> impl Iterator<Item = (usize, BorrowedFd<'_>)> {
        let count = if self.is_flowing() { self.pipes.len() } else { 0 };
        let indices = (0..count).map(move |turn| (turn + self.in_flight) % count);
        indices.filter_map(|index| Some((index, self.pipes[index].file.as_ref()?.as_fd())))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.pipes.iter().filter_map(|pipe| pipe.due).min().filter(|_| self.is_flowing())
    }

    pub fn serve(&mut self, index: usize, node: &mut Node) {
        if self.is_flowing() && !self.take_lane(index, node) {
            self.read(index, node);
        }
    }

    /// Sends whole lines by the client's lane if that is worth it, and says whether it did.
    fn take_lane(&mut self, index: usize, node: &mut Node) -> bool {
        if let Some(address) = self.offered.take_if(|_| self.sent > ATTACHED_LOG) {
            self.lane = Entrance::open(&address);
        }
        let (Some(lane), Some(file)) = (&mut self.lane, &self.pipes[index].file) else {
            return false;
        };
        let found = lane.whole_lines(file);
        self.lane.take_if(|_| found.is_err());
        let (Ok(Some(lines)), Some(lane)) = (found, &self.lane) else { return false };
        let bytes = lane.load(file, lines);
        if bytes == 0 {
            return false;
        }
        self.window = lane::CAPACITY * 3 / 4;
        if !self.pipes[index].unfinished.is_empty() {
            self.emit(index, &[], false, node);
        }
        let (billed, pipe) = (self.bill(bytes), &mut self.pipes[index]);
        pipe.enlarge();
        pipe.line_open = bytes < lines;
        let load = Load { rank: pipe.rank, stream: pipe.stream, bytes, ends_line: bytes == lines };
        node.report(self.step, Report::Loaded(load, billed));
        true
    }

    /// Counts bytes as sent, and gives how many the reader is now to acknowledge.
    fn bill(&mut self, bytes: usize) -> u32 {
        // A message costs memory even when it is nearly empty.
        let cost = bytes + 32;
        self.sent += bytes;
        self.in_flight += cost;
        self.unbilled += cost;
        if self.unbilled >= self.window / 4 { std::mem::take(&mut self.unbilled) as u32 } else { 0 }
    }

    /// Shows unfinished lines that have waited long enough.
    pub fn tick(&mut self, now: Instant, node: &mut Node) {
        for index in 0..self.pipes.len() {
            let due = |output: &Self| {
                output.is_flowing() && output.pipes[index].due.is_some_and(|due| due <= now)
            };
            if due(self) {
                self.read(index, node);
            }
            if due(self) {
                self.emit(index, &[], false, node);
            }
        }
    }

    /// Sends what is left in the pipes of a step that has no processes, however full the window.
    pub fn drain(&mut self, node: &mut Node) {
        for index in 0..self.pipes.len() {
            // Bounded, because a process outside the step may have been handed the pipe.
            for _ in 0..16 {
                if !self.read(index, node) {
                    break;
                }
            }
            self.close(index, node);
        }
    }

    /// Reads a pipe once, and says whether there was anything.
    fn read(&mut self, index: usize, node: &mut Node) -> bool {
        let pipe = &mut self.pipes[index];
        let Some(file) = &mut pipe.file else { return false };
        let mut scratch = std::mem::take(&mut node.scratch);
        if scratch.is_empty() {
            scratch = vec![0; READ];
        }
        let count = match file.read(&mut scratch) {
            Ok(count @ 1..) => {
                if count >= DEFAULT_PIPE {
                    pipe.enlarge();
                }
                self.take(index, &scratch[..count], node);
                count
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            _ => {
                self.close(index, node);
                0
            }
        };
        node.scratch = scratch;
        count > 0
    }

    fn take(&mut self, index: usize, bytes: &[u8], node: &mut Node) {
        let (lines, rest) = bytes.split_at(memchr::memrchr(b'\n', bytes).map_or(0, |at| at + 1));
        if !lines.is_empty() {
            self.emit(index, lines, false, node);
        }
        if rest.is_empty() {
            return;
        }
        let pipe = &mut self.pipes[index];
        let shares_file =
            self.destination_of.get(&pipe.rank).is_some_and(|&at| self.destinations[at].ranks > 1);
        if pipe.line_open || pipe.unfinished.len() + rest.len() > LONGEST_LINE {
            return self.emit(index, rest, false, node);
        }
        pipe.unfinished.extend_from_slice(rest);
        if !shares_file {
            pipe.due.get_or_insert_with(|| Instant::now() + PROMPT_DELAY);
        }
    }

    fn close(&mut self, index: usize, node: &mut Node) {
        let pipe = &mut self.pipes[index];
        if pipe.file.take().is_some() && (pipe.line_open || !pipe.unfinished.is_empty()) {
            self.emit(index, &[], true, node);
        }
    }

    /// Passes on the unfinished line followed by `more`.
    fn emit(&mut self, index: usize, more: &[u8], last: bool, node: &mut Node) {
        let pipe = &mut self.pipes[index];
        let mut bytes = [&pipe.unfinished, more].concat();
        (pipe.unfinished, pipe.due, pipe.line_open) = (Vec::new(), None, !bytes.ends_with(b"\n"));
        if let Some(&at) = self.destination_of.get(&pipe.rank) {
            let destination = &mut self.destinations[at];
            bytes.extend((last && destination.ranks > 1).then_some(b'\n'));
            if let Some(Err(error)) = destination.file.as_mut().map(|file| file.write_all(&bytes)) {
                destination.file = None;
                let why = format!("cannot write {}: {}", destination.path.display(), plain(error));
                node.report(self.step, Report::Failed(why));
            }
            return;
        }
        let chunk = Chunk { rank: pipe.rank, stream: pipe.stream, bytes, last };
        let billed = self.bill(chunk.bytes.len());
        node.report(self.step, Report::Output(chunk, billed));
    }
}
