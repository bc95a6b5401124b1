//! Writes many ranks' output to one file, so that no line is torn.
//!
//! Agents send whole lines, except where a line is slow to end, as a prompt is. Such a line is
//! shown at once and then has the floor: others' output waits until it ends, or until it has kept
//! them waiting too long.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use crate::lane::{self, Load};
use crate::os::Waits;
use crate::{StepId, Stream};

/// The most output that waits for an unfinished line.
const MOST_HELD: usize = 24 << 20;

pub type Source = (StepId, u32, Stream);

#[derive(Default)]
struct Held {
    turn: u64,
    label: String,
    bytes: Vec<u8>,
    last: bool,
}

/// One file, and the lines that are going to it.
pub struct Sink<W> {
    out: W,
    patience: Duration,
    /// Whether `out` is a pipe, once bulk output has made that matter.
    to_pipe: Option<bool>,
    /// Who has the floor.
    floor: Option<Source>,
    /// Whether the last byte written was not a newline.
    mid_line: bool,
    held: HashMap<Source, Held>,
    held_bytes: usize,
    held_since: Option<Instant>,
    turns: u64,
}

impl<W: Write> Sink<W> {
    pub fn new(out: W, patience: Duration) -> Self {
        Self {
            out,
            patience,
            to_pipe: None,
            floor: None,
            mid_line: false,
            held: HashMap::new(),
            held_bytes: 0,
            held_since: None,
            turns: 0,
        }
    }

    pub fn push(
        &mut self,
        source: Source,
        label: &str,
        bytes: &[u8],
        last: bool,
    ) -> io::Result<()> {
        if self.floor.is_none_or(|floor| floor == source) {
            self.write(source, label, bytes, last)?;
            return self.release();
        }
        self.turns += 1;
        let held = self.held.entry(source).or_insert_with(|| Held {
            turn: self.turns,
            label: label.into(),
            ..Held::default()
        });
        held.bytes.extend_from_slice(bytes);
        held.last = last;
        self.held_bytes += bytes.len();
        self.held_since.get_or_insert_with(Instant::now);
        if self.held_bytes > MOST_HELD { self.interrupt() } else { Ok(()) }
    }

    fn write(&mut self, source: Source, label: &str, bytes: &[u8], last: bool) -> io::Result<()> {
        let continuing = self.floor == Some(source);
        if !bytes.is_empty() {
            if !continuing {
                self.end_line()?;
            }
            if label.is_empty() {
                self.out.write_all(bytes)?;
            } else {
                let mut labelled = Vec::with_capacity(bytes.len() * 2);
                for (index, line) in bytes.split_inclusive(|&byte| byte == b'\n').enumerate() {
                    labelled.extend_from_slice(if index == 0 && continuing {
                        b""
                    } else {
                        label.as_bytes()
                    });
                    labelled.extend_from_slice(line);
                }
                self.out.write_all(&labelled)?;
            }
            self.mid_line = !bytes.ends_with(b"\n");
        }
        if continuing || !bytes.is_empty() {
            self.floor = (self.mid_line && !last).then_some(source);
        }
        Ok(())
    }

    pub fn end_line(&mut self) -> io::Result<()> {
        self.floor = None;
        if std::mem::take(&mut self.mid_line) { self.out.write_all(b"\n") } else { Ok(()) }
    }

    /// If the floor is free, writes every whole line that has waited, and then one unfinished one.
    fn release(&mut self) -> io::Result<()> {
        if self.floor.is_some() || self.held.is_empty() {
            return Ok(());
        }
        let mut waiting: Vec<(Source, Held)> = self.held.drain().collect();
        waiting.sort_unstable_by_key(|(_, held)| held.turn);
        for (source, held) in &mut waiting {
            let whole = if held.last {
                held.bytes.len()
            } else {
                memchr::memrchr(b'\n', &held.bytes).map_or(0, |at| at + 1)
            };
            let rest = held.bytes.split_off(whole);
            self.write(*source, &held.label, &std::mem::replace(&mut held.bytes, rest), held.last)?;
        }
        let mut unfinished = waiting.into_iter().filter(|(_, held)| !held.bytes.is_empty());
        let first = unfinished.next();
        self.held.extend(unfinished);
        self.held_bytes = self.held.values().map(|held| held.bytes.len()).sum();
        self.held_since = (!self.held.is_empty()).then(Instant::now);
        first.map_or(Ok(()), |(source, held)| self.write(source, &held.label, &held.bytes, false))
    }

    pub fn interrupt(&mut self) -> io::Result<()> {
        self.end_line().and_then(|()| self.release())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.held_since.map(|since| since + self.patience)
    }

    /// Nothing more is coming from a step, even if its node was lost in mid-line.
    pub fn end_step(&mut self, step: StepId) -> io::Result<()> {
        self.held
            .iter_mut()
            .filter(|(source, _)| source.0 == step)
            .for_each(|(_, held)| held.last = true);
        self.floor.take_if(|floor| floor.0 == step);
        self.release()
    }
}

/// A file that waits when it is full, even if another process has made it nonblocking.
pub struct Patient(pub File);

impl Patient {
    fn retry(&self, mut write: impl FnMut(&File) -> io::Result<usize>) -> io::Result<usize> {
        loop {
            match write(&self.0) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    let mut waits = Waits::new();
                    waits.writable(self.0.as_fd(), ());
                    waits.wait(None);
                }
                result => return result,
            }
        }
    }
}

impl Sink<Patient> {
    /// Makes room for bulk output, and says whether that is going to a pipe.
    pub fn widen(&mut self) -> bool {
        let enlarge = || rustix::pipe::fcntl_setpipe_size(&self.out.0, lane::CAPACITY);
        // A reader that takes more at a time is woken less. Failing to arrange that does no harm.
        *self.to_pipe.get_or_insert_with(|| {
            enlarge().is_ok() || rustix::pipe::fcntl_getpipe_size(&self.out.0).is_ok()
        })
    }

    /// Moves bytes from the lane without copying them, where they can go as they are.
    pub fn unload(
        &mut self,
        source: Source,
        label: &str,
        lane: &PipeReader,
        load: Load,
    ) -> io::Result<()> {
        let to_pipe = self.widen();
        // Splicing to a file would race with others that write to it.
        if !to_pipe || !label.is_empty() || self.floor.is_some_and(|floor| floor != source) {
            let mut bytes = Vec::with_capacity(load.bytes);
            lane.take(load.bytes as u64).read_to_end(&mut bytes)?;
            return self.push(source, label, &bytes, false);
        }
        if self.floor.is_none() {
            self.end_line()?;
        }
        let (mut left, flags) = (load.bytes, rustix::pipe::SpliceFlags::empty());
        while left > 0 {
            match self
                .out
                .retry(|out| Ok(rustix::pipe::splice(lane, None, out, None, left, flags)?))?
            {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                moved => left -= moved,
            }
        }
        (self.mid_line, self.floor) = (!load.ends_line, (!load.ends_line).then_some(source));
        self.release()
    }
}

impl Write for Patient {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|mut file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sink() -> Sink<Vec<u8>> {
        Sink::new(Vec::new(), Duration::ZERO)
    }

    #[test]
    fn lines_stay_whole_however_they_are_cut_and_mixed() {
        let mut rng = fastrand::Rng::with_seed(10);
        for _ in 0..300 {
            let text = |rank| {
                (0..20)
                    .map(|line| format!("{rank}:{line}:{}\n", "x".repeat(line)))
                    .collect::<String>()
            };
            let (mut sink, mut unsent) = (sink(), (0..4).map(text).collect::<Vec<_>>());
            while let Some(rank) =
                rng.choice((0..4).filter(|&rank| !unsent[rank].is_empty()).collect::<Vec<_>>())
            {
                let length = rng.usize(1..=unsent[rank].len().min(30));
                let piece: String = unsent[rank].drain(..length).collect();
                sink.push(
                    (0, rank as u32, Stream::Out),
                    &format!("[{rank}] "),
                    piece.as_bytes(),
                    false,
                )
                .unwrap();
            }
            let shown = String::from_utf8(sink.out).unwrap();
            for rank in 0..4 {
                let own = shown
                    .split_inclusive('\n')
                    .filter_map(|line| line.strip_prefix(&format!("[{rank}] ")));
                assert_eq!(own.collect::<String>(), text(rank));
            }
        }
    }

    #[test]
    fn a_prompt_shows_at_once_and_gives_way_in_the_end() {
        let mut sink = sink();
        sink.push((0, 0, Stream::Out), "", b"name? ", false).unwrap();
        sink.push((0, 1, Stream::Out), "", b"news\n", false).unwrap();
        assert_eq!(sink.out, b"name? ");
        assert!(sink.deadline().is_some());
        sink.interrupt().unwrap();
        assert_eq!(sink.out, b"name? \nnews\n");
    }

    #[test]
    fn a_missing_last_newline_is_added_only_between_ranks() {
        let mut sink = sink();
        sink.push((0, 0, Stream::Out), "", b"a", true).unwrap();
        sink.push((0, 1, Stream::Out), "", b"b", true).unwrap();
        sink.end_step(0).unwrap();
        assert_eq!(sink.out, b"a\nb");
    }
}
