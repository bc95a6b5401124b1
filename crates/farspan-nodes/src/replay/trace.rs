//! A history of jobs, from `sacct --parsable2` or a Standard Workload Format file.

use std::collections::HashMap;
use std::path::Path;

use farspan_plan::{Size, time};

use crate::config::Memory;
use crate::error::{Result, excerpt};
use crate::source::Source;
use crate::table::{Row, Table};

const SACCT: &str = "sacct -aX --parsable2 --noconvert -S 2026-01-01 -o JobIDRaw,Partition,Submit,Start,End,ReqNodes,ReqCPUS,ReqMem,ReqTRES";

/// Some 300 years: past any real time, and far from overflow when summed.
const LONGEST: i64 = 10_000_000_000;

/// Jobs that ran, in the order of their submission.
#[derive(Debug, Default)]
pub struct Trace {
    pub(super) jobs: Vec<Record>,
    pub(super) partitions: Vec<String>,
    /// All jobs' ids, end to end.
    ids: String,
    /// Jobs that never ran or have not ended.
    pub(super) unfinished: usize,
}

/// One job, with totals over all its nodes.
#[derive(Clone, Debug)]
pub(super) struct Record {
    id: std::ops::Range<u32>,
    pub submit: i64,
    pub seconds: i64,
    pub partition: Option<u32>,
    /// `None` if the job may be split at will.
    pub nodes: Option<u32>,
    pub cpus: u32,
    pub gpus: u32,
    pub memory: Requested,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Requested {
    Default,
    Each(Memory),
    Total(u64),
}

impl Trace {
    /// Reads a trace of either format.
    pub fn read(path: &Path) -> Result<Self> {
        let source = Source::read(path)?;
        let mut trace = Self::default();
        match Table::find(&source, |table| {
            table.column(&["submit"]).is_some() && table.columns.len() > 2
        }) {
            Some(table) if !source.text.trim_start().starts_with(';') => {
                trace.read_sacct(&table)?
            }
            _ => trace.read_swf(&source)?,
        }
        if trace.jobs.is_empty() {
            return Err(source.at(1).error(format!("no finished jobs here; `{SACCT}` lists them")));
        }
        trace.jobs.sort_by_key(|job| job.submit);
        Ok(trace)
    }

    pub(super) fn id(&self, job: &Record) -> &str {
        &self.ids[job.id.start as usize..job.id.end as usize]
    }

    fn remember(&mut self, id: &str) -> std::ops::Range<u32> {
        let start = self.ids.len() as u32;
        self.ids.push_str(id);
        start..self.ids.len() as u32
    }

    fn read_swf(&mut self, source: &Source) -> Result<()> {
        for (number, line) in source.lines() {
            let line = line.split([';', '#']).next().unwrap_or_default();
            let mut words = line.split_ascii_whitespace();
            let fields: [&str; 18] = std::array::from_fn(|_| words.next().unwrap_or_default());
            if fields[0].is_empty() {
                continue;
            }
            if fields[17].is_empty() || words.next().is_some() {
                return Err(source.at(number).error(format!(
                    "expected the 18 fields of the Standard Workload Format, or the header of `{SACCT}`"
                )));
            }
            // Fields are numbered from 1, and -1 is unknown.
            let field = |index: usize| {
                let text = fields[index - 1];
                let value = text.parse::<i64>().ok().or_else(|| {
                    text.parse().ok().filter(|n: &f64| n.is_finite()).map(|n| n.ceil() as i64)
                });
                value.filter(|value| (-1..LONGEST).contains(value)).ok_or_else(|| {
                    source.at(number).error(format!(
                        "field {index} is '{}', not -1 or a number below {LONGEST}",
                        excerpt(text)
                    ))
                })
            };
            let either = |first, second| {
                field(first).and_then(|value| if value > 0 { Ok(value) } else { field(second) })
            };
            let (submit, seconds, cpus, kib) =
                (field(2)?, field(4)?, either(8, 5)?, either(10, 7)?);
            if (2..=4).contains(&field(11)?) {
                continue; // part of a checkpointed job, which has a summary line too
            }
            if submit < 0 || seconds < 0 || cpus <= 0 {
                self.unfinished += 1;
                continue;
            }
            let memory = if kib > 0 {
                Requested::Each(Memory::PerCpu((kib as u64).div_ceil(1024)))
            } else {
                Requested::Default
            };
            let (id, cpus) = (self.remember(fields[0]), u32::try_from(cpus).unwrap_or(u32::MAX));
            self.jobs.push(Record {
                id,
                submit,
                seconds,
                partition: None,
                nodes: None,
                cpus,
                gpus: 0,
                memory,
            });
        }
        Ok(())
    }

    fn read_sacct(&mut self, table: &Table) -> Result<()> {
        let lacks = |what: &str| table.header().error(format!("{what}; use `{SACCT}`"));
        if table.delimiter == ' ' {
            return Err(lacks("sacct's aligned output cuts values short"));
        }
        let column = |names: &[&str]| table.column(names);
        let (submit, eligible) = (column(&["submit"]), column(&["eligible"]));
        let (start, end, elapsed) =
            (column(&["start"]), column(&["end"]), column(&["elapsedraw", "elapsed"]));
        let (id, partition) = (column(&["jobidraw", "jobid"]), column(&["partition"]));
        let (nodes, cpus) = (
            column(&["reqnodes", "nnodes", "allocnodes"]),
            column(&["reqcpus", "ncpus", "alloccpus"]),
        );
        let (memory, tres) = (column(&["reqmem"]), column(&["reqtres", "alloctres"]));
        for (present, what) in [
            (elapsed.or(start.and(end)), "no Elapsed, nor Start and End"),
            (cpus.or(tres), "no ReqCPUS or ReqTRES"),
            (memory.or(tres), "no ReqMem or ReqTRES"),
        ] {
            present.ok_or_else(|| lacks(&format!("this header has {what}")))?;
        }

        let (mut partitions, mut last_job) = (HashMap::new(), String::new());
        table.for_each(|row| {
            if row.overflows() || row.width() < table.columns.len() {
                return Err(row.at().error(format!(
                    "{} fields where the header has {}; leave out free text such as JobName and SubmitLine",
                    row.width(), table.columns.len()
                )));
            }
            let cell = |column: Option<usize>| column.map_or("", |column| row.cell(column));
            // A step follows its job. Any other dot is from a spreadsheet's way with numbers.
            let is_step = |(job, step): (&str, &str)| job == last_job || step.starts_with(char::is_alphabetic);
            if cell(id).split_once('.').is_some_and(is_step) {
                return Ok(());
            }
            cell(id).clone_into(&mut last_job);
            let (began, ended) = (moment(row, cell(start))?, moment(row, cell(end))?);
            let seconds = match (began, ended) {
                (None, _) if start.is_some() => None,
                (_, None) if end.is_some() => None,
                // Elapsed is right across a change of daylight saving time.
                _ if elapsed.is_some() => Some(time::parse_timeout(cell(elapsed)).map_err(|cause| row.at().error(cause))?.as_secs().min(LONGEST as u64) as i64),
                _ => began.zip(ended).map(|(began, ended)| (ended - began).max(0)),
            };
            // A job held by a dependency or --begin asks for nothing until it is eligible.
            let Some((submit, seconds)) = moment(row, cell(eligible))?.or(moment(row, cell(submit))?).zip(seconds) else {
                self.unfinished += 1;
                return Ok(());
            };

            let resources = cell(tres).split(',').filter_map(|item| item.split_once('='));
            let resource = |name: &str| resources.clone().find(|(key, _)| *key == name).map_or("", |(_, value)| value);
            let typed_gpus = || resources.clone().find(|(key, _)| key.starts_with("gres/gpu:")).map_or("", |(_, value)| value);
            let or = |own, other| if str::is_empty(own) { other } else { own };
            let name = cell(partition).split(',').next().filter(|name| !name.is_empty());
            let partition = name.map(|name| {
                partitions.get(name).copied().unwrap_or_else(|| {
                    self.partitions.push(name.to_owned());
                    partitions.insert(name.to_owned(), self.partitions.len() as u32 - 1);
                    self.partitions.len() as u32 - 1
                })
            });
            let record = Record {
                id: self.remember(cell(id)),
                submit,
                seconds,
                partition,
                nodes: Some(count(row, or(cell(nodes), resource("node")))?.max(1)),
                cpus: count(row, or(cell(cpus), resource("cpu")))?.max(1),
                gpus: count(row, or(resource("gres/gpu"), typed_gpus()))?,
                memory: requested(row, or(cell(memory), resource("mem")))?,
            };
            self.jobs.push(record);
            Ok(())
        })
    }
}

/// Seconds since 1970 on the cluster's own clock; `None` for what has not happened.
fn moment(row: &Row, text: &str) -> Result<Option<i64>> {
    if ["", "unknown", "none"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Ok(None);
    }
    let civil = || {
        let time: jiff::civil::DateTime = text.trim_suffix('Z').parse().ok()?;
        Some(jiff::tz::Offset::UTC.to_timestamp(time).ok()?.as_second())
    };
    let seconds = text.parse().ok().or_else(civil).filter(|seconds| (0..LONGEST).contains(seconds));
    seconds.map(Some).ok_or_else(|| {
        row.at().error(format!("'{}' is not a time like 2026-01-31T09:00:00; unset SLURM_TIME_FORMAT, and do not let a spreadsheet rewrite dates", excerpt(text)))
    })
}

fn count(row: &Row, text: &str) -> Result<u32> {
    // A range of nodes counts as its lower end; 1024 is shown as 1K.
    let least = text.split_once('-').map_or(text, |(least, _)| least);
    let (digits, scale) = least.strip_suffix('K').map_or((least, 1.0), |digits| (digits, 1024.0));
    let number = if text.is_empty() {
        Some(0.0)
    } else {
        digits.parse::<f64>().ok().map(|number| number * scale)
    };
    let whole = number
        .filter(|number| (0.0..1e9).contains(number) && (scale > 1.0 || number.fract() == 0.0));
    whole.map(|number| number as u32).ok_or_else(|| {
        row.at().error(format!("'{}' is not a count of nodes, CPUs or GPUs", excerpt(text)))
    })
}

/// `ReqMem` is the whole job's from Slurm 21.08; before, it ended in `n` or `c` for per node or CPU.
fn requested(row: &Row, text: &str) -> Result<Requested> {
    if text.is_empty() || text.ends_with('?') {
        return Ok(Requested::Default);
    }
    let size: Size =
        text.trim_end_matches(['n', 'c']).parse().map_err(|cause| row.at().error(cause))?;
    Ok(match (size.ceil_mib(), text.chars().last()) {
        (0, _) => Requested::Each(Memory::All),
        (mib, Some('n')) => Requested::Each(Memory::PerNode(mib)),
        (mib, Some('c')) => Requested::Each(Memory::PerCpu(mib)),
        (mib, _) => Requested::Total(mib),
    })
}
