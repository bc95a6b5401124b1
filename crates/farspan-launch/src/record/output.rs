//! The output of all of an attempt's steps, in one file: a line `STEP RANK STREAM LENGTH`, then
//! that many bytes. A capital in `out` or `err` marks the end of the stream.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::path::PathBuf;

use super::Slot;
use crate::{Chunk, Context, Result, StepId, Stream};

const STREAMS: [(&str, Stream, bool); 4] = [
    ("out", Stream::Out, false),
    ("err", Stream::Err, false),
    ("Out", Stream::Out, true),
    ("Err", Stream::Err, true),
];

pub(super) fn append(file: &mut Vec<u8>, step: StepId, chunk: &Chunk) {
    let word = STREAMS
        .iter()
        .find(|known| (known.1, known.2) == (chunk.stream, chunk.last))
        .map_or("", |known| known.0);
    file.extend(format!("{step} {} {word} {}\n", chunk.rank, chunk.bytes.len()).bytes());
    file.extend(&chunk.bytes);
}

/// Reads an attempt's output, and can go on where it stopped when more has been written.
pub struct OutputReader {
    path: PathBuf,
    position: u64,
}

impl OutputReader {
    /// Starts at `position`, which is 0 or the `log` of one of the record's entries.
    pub fn new(slot: &Slot, attempt: u32, position: u64) -> Self {
        Self { path: slot.output_path(attempt), position }
    }

    /// Gives `take` every whole chunk before `end`, of `only` one step or of all.
    pub fn read(
        &mut self,
        only: Option<StepId>,
        end: Option<u64>,
        mut take: impl FnMut(StepId, Chunk) -> Result<()>,
    ) -> Result<()> {
        let path = self.path.clone();
        let reading = || format!("read {}", path.display());
        // Opened afresh each time, which is what makes a network file system show new bytes.
        let mut file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            file => BufReader::with_capacity(1 << 16, file.cannot(reading)?),
        };
        let end = end.unwrap_or(u64::MAX).min(file.get_ref().metadata().cannot(reading)?.len());
        file.seek(SeekFrom::Start(self.position)).cannot(reading)?;
        while let Some((step, chunk)) = self.next(&mut file, only, end).cannot(reading)? {
            take(step, chunk)?;
        }
        Ok(())
    }

    fn next(
        &mut self,
        file: &mut BufReader<File>,
        only: Option<StepId>,
        end: u64,
    ) -> io::Result<Option<(StepId, Chunk)>> {
        loop {
            let mut line = String::new();
            file.take(end.saturating_sub(self.position).min(80)).read_line(&mut line)?;
            let start = self.position + line.len() as u64;
            if !line.ends_with('\n') && start >= end {
                return Ok(None);
            }
            let damaged = || io::Error::other(format!("it is damaged at byte {}", self.position));
            let (step, mut chunk, length) = header(&line).ok_or_else(damaged)?;
            if start + u64::from(length) > end {
                return Ok(None);
            }
            self.position = start + u64::from(length);
            if only.is_none_or(|only| only == step) {
                file.take(length.into()).read_to_end(&mut chunk.bytes)?;
                return Ok(Some((step, chunk)));
            }
            file.seek_relative(length.into())?;
        }
    }
}

fn header(line: &str) -> Option<(StepId, Chunk, u32)> {
    let [step, rank, stream, length] = line.strip_suffix('\n')?.split(' ').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let &(_, stream, last) = STREAMS.iter().find(|known| known.0 == stream)?;
    Some((
        step.parse().ok()?,
        Chunk { rank: rank.parse().ok()?, stream, bytes: Vec::new(), last },
        length.parse().ok()?,
    ))
}
