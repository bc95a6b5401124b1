//! Moves about among the lines of a record, without parsing more of them than it must.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::Entry;
use crate::StepId;

/// A stretch that is quicker read than searched.
const BLOCK: u64 = 16 << 10;

/// The step that a line is about, which always comes first in it.
pub fn step_of(line: &[u8]) -> Option<StepId> {
    let rest = line.strip_prefix(b"{\"step\":")?;
    str::from_utf8(&rest[..rest.iter().position(|&byte| byte == b',')?]).ok()?.parse().ok()
}

pub struct Lines {
    file: BufReader<File>,
    /// The current line, and where it starts.
    line: Vec<u8>,
    start: u64,
}

impl Lines {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = BufReader::with_capacity(BLOCK as usize, File::open(path)?);
        Ok(Self { file, line: Vec::new(), start: 0 })
    }

    /// Where the current line starts.
    pub fn position(&self) -> u64 {
        self.start
    }

    fn seek(&mut self, position: u64) -> io::Result<()> {
        self.line.clear();
        self.file.seek(SeekFrom::Start(position)).map(|_| self.start = position)
    }

    /// Moves to the next line, unless that is missing or torn.
    pub fn next(&mut self) -> io::Result<Option<&[u8]>> {
        self.start += self.line.len() as u64;
        self.line.clear();
        self.file.read_until(b'\n', &mut self.line)?;
        Ok(self.line.ends_with(b"\n").then_some(&self.line))
    }

    /// Moves to the last whole line, if it is not before the current one.
    pub fn last(&mut self) -> io::Result<Option<&[u8]>> {
        let (floor, length) = (self.start, self.file.get_ref().metadata()?.len());
        let mut span = BLOCK;
        loop {
            let from = length.saturating_sub(span).max(floor);
            let mut tail = vec![0; length.saturating_sub(from) as usize];
            self.file.get_ref().read_exact_at(&mut tail, from)?;
            let after = memchr::memrchr_iter(b'\n', &tail).nth(1).map(|at| from + at as u64 + 1);
            if let Some(start) = after.or((from == floor).then_some(floor)) {
                return self.seek(start).and_then(|()| self.next());
            }
            span *= 4;
        }
    }

    /// Moves to somewhere not long before a step's first line, which is not before `low`.
    ///
    /// Steps are queued in order, so that line is after any on which an earlier one was queued, and
    /// is not after any about itself.
    pub fn seek_before_step(&mut self, mut low: u64, wanted: StepId) -> io::Result<()> {
        let queued = memchr::memmem::Finder::new(b",\"event\":\"queued\"");
        let mut high = self.file.get_ref().metadata()?.len();
        while high.saturating_sub(low) > BLOCK {
            let middle = low + (high - low) / 2;
            self.seek(middle)?;
            self.next()?;
            let mut earlier = false;
            while !earlier
                && self.start < high
                && let Some(line) = self.next()?
            {
                match step_of(line) {
                    Some(step) if step >= wanted => break,
                    step => earlier = step.is_some() && queued.find(line).is_some(),
                }
            }
            if earlier { low = self.start } else { high = middle }
        }
        self.seek(low)
    }

    /// Parses the current line.
    pub fn entry(&mut self) -> io::Result<Entry> {
        let quick = step_of(&self.line).and_then(|_| super::quick::step_entry(&self.line));
        quick.map_or_else(|| serde_json::from_slice(&self.line), Ok).or_else(|error| {
            self.file.rewind()?;
            let number = self.file.by_ref().take(self.start).split(b'\n').count() + 1;
            Err(io::Error::other(format!("line {number} is damaged: {error}")))
        })
    }
}

#[cfg(test)]
mod tests {
    use farspan_plan::Size;

    use crate::record::{Attempt, Event, Opening, Steps, Store, Writer};
    use crate::{Outcome, Purpose};

    #[test]
    fn a_step_reads_the_same_alone_as_among_all() {
        let directory = tempfile::tempdir().unwrap();
        for seed in 0..8 {
            let (mut rng, slot) =
                (fastrand::Rng::with_seed(seed), Store::at(directory.path()).vacant());
            let (mut writer, mut open, mut count) = (Writer::new(&slot, 0), Vec::new(), 0);
            let (id, name, command, host, pid, scheduler, job, output) = Default::default();
            let (format, purpose) = (1, Purpose::Pool);
            let opening =
                Opening { format, id, purpose, name, command, host, pid, scheduler, job, output };
            writer.record(None, Event::Opened(opening));
            while count < 500 {
                for _ in 0..rng.usize(..1 << seed) + 1 {
                    let word = ",\"event\":\"queued\"".repeat(rng.usize(..4000) >> rng.u32(..12));
                    writer.record(
                        Some(count),
                        Event::Queued { command: vec![word], name: None, parent: None },
                    );
                    open.push(count);
                    count += 1;
                }
                rng.shuffle(&mut open);
                for step in open.split_off(rng.usize(..=open.len())) {
                    let (outcome, peak) = (Outcome::cancelled(9, "x".repeat(300)), Size(step));
                    let (peaks, traffic, truncated) = Default::default();
                    writer.record(
                        Some(step),
                        Event::Ended { outcome, peak, peaks, traffic, truncated },
                    );
                }
            }
            if seed % 2 == 0 {
                writer.record(
                    None,
                    Event::Closed { outcome: Outcome::cancelled(9, "y".repeat(50_000)) },
                );
            }
            writer.flush_events().unwrap();
            let read = |steps| Attempt::read(&slot, 0, steps).unwrap().unwrap();
            let all = read(Steps::All);
            assert_eq!(read(Steps::None), Attempt { steps: [].into(), ..all.clone() });
            for step in 0..count + 2 {
                assert_eq!(read(Steps::One(step)).steps.get(&step), all.steps.get(&step), "{seed}");
            }
        }
    }
}
