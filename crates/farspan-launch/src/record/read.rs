//! Reads the record of one attempt, which may still be growing or have been cut short.

use std::collections::BTreeMap;
use std::io;

use farspan_plan::Size;

use super::lines::{Lines, step_of};
use super::{Entry, Event, FORMAT, NodeRecord, Opening, Slot, Traffic};
use crate::{Context, Outcome, Placed, Result, StepId};

/// Which steps to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Steps {
    /// None.
    None,
    /// This one.
    One(StepId),
    /// All.
    All,
}

/// What is recorded of a step. Times are milliseconds since 1970.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StepRecord {
    /// What it runs.
    pub command: Vec<String>,
    /// Its name.
    pub name: Option<String>,
    /// The step that started it.
    pub parent: Option<StepId>,
    /// When it was accepted.
    pub queued: u64,
    /// When all of its ranks were running.
    pub started: Option<u64>,
    /// When and how it ended.
    pub ended: Option<(u64, Outcome)>,
    /// Where its ranks ran.
    pub nodes: Vec<Placed>,
    /// The most memory that any one of its processes held.
    pub peak: Size,
    /// For a step of several ranks, the sum of their peaks on each of `nodes`.
    pub peaks: Vec<Size>,
    /// Who talked to whom, if the ranks counted that.
    pub traffic: Option<Traffic>,
    /// Where its output begins and ends in the attempt's output file.
    pub log: (u64, Option<u64>),
    /// Whether only the start of its output was kept.
    pub truncated: bool,
}

/// What is recorded of one attempt at a job. Times are milliseconds since 1970.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attempt {
    /// Its number, from 0.
    pub number: u32,
    /// Its first line.
    pub opening: Opening,
    /// When the coordinator started.
    pub opened: u64,
    /// The scheduler's id for an allocation that it asked for.
    pub requested: Option<String>,
    /// When every agent had reported.
    pub ready: Option<u64>,
    /// Its nodes.
    pub nodes: Vec<NodeRecord>,
    /// The steps that were asked for.
    pub steps: BTreeMap<StepId, StepRecord>,
    /// When and how it ended.
    pub closed: Option<(u64, Outcome)>,
}

impl Attempt {
    /// The job's latest attempt, unless it has never started.
    pub fn latest(slot: &Slot, steps: Steps) -> Result<Option<Self>> {
        slot.attempts().checked_sub(1).map_or(Ok(None), |number| Self::read(slot, number, steps))
    }

    /// One attempt, unless not even its first line is there yet.
    pub fn read(slot: &Slot, number: u32, steps: Steps) -> Result<Option<Self>> {
        let path = slot.events_path(number);
        let read =
            Lines::open(&path).and_then(|mut lines| Self::read_from(&mut lines, number, steps));
        read.cannot(|| format!("read {}", path.display()))
    }

    /// Unless all steps are wanted, most of the file is jumped over.
    fn read_from(lines: &mut Lines, number: u32, steps: Steps) -> io::Result<Option<Self>> {
        let Some(first) = lines.next()? else { return Ok(None) };
        check_format(first).map_err(io::Error::other)?;
        let Entry { event: Event::Opened(opening), time, .. } = lines.entry()? else {
            return Err(io::Error::other("the record has lost its first line"));
        };
        let mut attempt = Self::new(number, opening, time);
        while lines.next()?.is_some_and(|line| steps == Steps::All || step_of(line).is_none()) {
            attempt.apply(lines.entry()?);
        }
        // The end is read first, so that a job is never seen to close before a step that did not.
        let (body, last) = (lines.position(), lines.last()?);
        if steps != Steps::All && last.is_some_and(|line| step_of(line).is_none()) {
            attempt.apply(lines.entry()?);
        }
        let Steps::One(wanted) = steps else { return Ok(Some(attempt)) };
        lines.seek_before_step(body, wanted)?;
        while attempt.steps.get(&wanted).is_none_or(|step| step.ended.is_none())
            && let Some(line) = lines.next()?
        {
            if step_of(line) == Some(wanted) {
                attempt.apply(lines.entry()?);
            }
        }
        Ok(Some(attempt))
    }

    /// The nodes that it lost, and why.
    pub fn losses(&self, slot: &Slot) -> Result<BTreeMap<String, String>> {
        let path = slot.events_path(self.number);
        let read = || {
            let (mut lines, mut losses) = (Lines::open(&path)?, BTreeMap::new());
            while let Some(line) = lines.next()? {
                if step_of(line).is_none()
                    && let Event::NodeLost { host, why } = lines.entry()?.event
                {
                    losses.insert(host, why);
                }
            }
            io::Result::Ok(losses)
        };
        read().cannot(|| format!("read {}", path.display()))
    }

    fn new(number: u32, opening: Opening, opened: u64) -> Self {
        let (nodes, steps) = Default::default();
        Self { number, opening, opened, requested: None, ready: None, nodes, steps, closed: None }
    }

    fn apply(&mut self, Entry { step, time, log, event }: Entry) {
        match (event, step.map(|step| self.steps.entry(step).or_default())) {
            (Event::Requested { job }, _) => self.requested = Some(job),
            (Event::Ready { nodes }, _) => (self.ready, self.nodes) = (Some(time), nodes),
            (Event::Closed { outcome }, _) => self.closed = Some((time, outcome)),
            (Event::Queued { command, name, parent }, Some(step)) => {
                *step = StepRecord {
                    command,
                    name,
                    parent,
                    queued: time,
                    log: (log, None),
                    ..StepRecord::default()
                };
            }
            (Event::Started { nodes }, Some(step)) => {
                (step.started, step.nodes) = (Some(time), nodes)
            }
            (Event::Ended { outcome, peak, peaks, traffic, truncated }, Some(step)) => {
                (step.peaks, step.traffic) = (peaks, traffic);
                (step.ended, step.peak, step.log.1, step.truncated) =
                    (Some((time, outcome)), peak, Some(log), truncated);
            }
            _ => {}
        }
    }
}

/// Refuses a JSON object whose `format` is later than this release's.
pub(crate) fn check_format(json: &[u8]) -> Result<(), String> {
    let format = serde_json::from_slice::<serde_json::Value>(json)
        .ok()
        .and_then(|object| object["format"].as_u64());
    match format.filter(|&format| format > u64::from(FORMAT)) {
        Some(format) => Err(format!(
            "it has record format {format}, and this Farspan reads up to {FORMAT}; upgrade Farspan"
        )),
        None => Ok(()),
    }
}
