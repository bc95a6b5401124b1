//! `farspan bench`: which metrics there are, how they are timed, and how they are printed. The work is that
//! of `bench/peers/bench.c`, so that figures compare.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use farspan::{Error, Result, Team};
use farspan_report::Figure;

use super::workload::{self, Workload};

/// Timed runs for each figure, and the least that each lasts, in seconds.
const SAMPLES: usize = 9;
const SHORTEST_RUN: f64 = 0.008;
const MIB: f64 = (1 << 20) as f64;

/// What to measure.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct BenchArgs {
    /// Print one JSON object of metric to number
    #[arg(long)]
    pub json: bool,
    /// Also write the figures as a page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Measure only these metrics
    #[arg(long, value_name = "METRIC", value_delimiter = ',', value_parser = METRICS.map(|(name, ..)| name))]
    pub only: Vec<String>,
    /// The size of each locale's table, for histo and gather
    #[arg(long, value_name = "MIB", default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=16384))]
    pub table_mib: u32,
    /// Draw half of all indices from a few hot slots on locale 0
    #[arg(long)]
    pub skewed: bool,
}

impl BenchArgs {
    /// The arguments that parse to these.
    pub fn to_args(&self) -> Vec<OsString> {
        let mut args = vec![format!("--table-mib={}", self.table_mib)];
        args.extend(self.only.iter().map(|metric| format!("--only={metric}")));
        args.extend(self.json.then(|| "--json".into()));
        args.extend(self.skewed.then(|| "--skewed".into()));
        // The ranks may start in another directory.
        let html = self.html.iter().map(|path| std::path::absolute(path).unwrap_or(path.clone()));
        let html = html.flat_map(|path| ["--html".into(), path.into()]);
        args.into_iter().map(OsString::from).chain(html).collect()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Unit {
    Microseconds,
    /// Of transfers of 1 MiB.
    Gigabytes,
    /// Millions of operations a second by one locale, by each of them, or by all but the first.
    Rate,
    TotalRate,
    InwardRate,
}

const METRICS: [(&str, Unit, &str); 22] = [
    ("rtt", Unit::Microseconds, "a remote call and its reply"),
    ("rtt_fast", Unit::Microseconds, "the same in the fast form"),
    ("barrier", Unit::Microseconds, "a barrier"),
    ("allreduce", Unit::Microseconds, "an all-reduce of 8 bytes"),
    ("put8", Unit::Microseconds, "a put of 8 bytes, to completion"),
    ("get8", Unit::Microseconds, "a get of 8 bytes"),
    ("fadd8", Unit::Microseconds, "a fetch-add"),
    ("put1m", Unit::Gigabytes, "puts of 1 MiB"),
    ("get1m", Unit::Gigabytes, "gets of 1 MiB"),
    ("busy_put", Unit::Microseconds, "a put to a locale that is computing"),
    ("busy_get", Unit::Microseconds, "a get from one"),
    ("busy_fadd", Unit::Microseconds, "a fetch-add on one"),
    ("busy_call", Unit::Microseconds, "a remote call to one"),
    ("put_rate", Unit::Rate, "unordered puts of 8 bytes, fenced every 1024"),
    ("histo", Unit::TotalRate, "random atomic adds by all, fenced every 1024"),
    ("gather", Unit::TotalRate, "random gets by all, fenced every 1024"),
    ("histo_agg", Unit::TotalRate, "random updates in a phase"),
    ("gather_agg", Unit::TotalRate, "random reads in a phase"),
    ("local_adds", Unit::TotalRate, "plain random adds to each locale's own table: memory's limit"),
    ("local_loads", Unit::TotalRate, "plain random loads from it"),
    ("fanin", Unit::InwardRate, "remote calls from all to locale 0"),
    ("fanin_fast", Unit::InwardRate, "the same in the fast form"),
];

impl Unit {
    fn name(self) -> &'static str {
        match self {
            Unit::Microseconds => "us",
            Unit::Gigabytes => "GB/s",
            Unit::Rate | Unit::TotalRate | Unit::InwardRate => "Mop/s",
        }
    }

    fn of(self, seconds: f64, locales: usize) -> f64 {
        match self {
            Unit::Microseconds => seconds * 1e6,
            Unit::Gigabytes => MIB / seconds * 1e-9,
            Unit::Rate => 1e-6 / seconds,
            Unit::TotalRate => locales as f64 * 1e-6 / seconds,
            Unit::InwardRate => (locales - 1).max(1) as f64 * 1e-6 / seconds,
        }
    }
}

pub(super) fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The seconds per operation, and how many were done in all. `run` does `count` operations, numbered from
/// `done`, and returns the seconds that they took. Counts are multiples of `least`.
pub(super) fn sample(
    least: u64,
    mut run: impl FnMut(u64, u64) -> Result<f64>,
) -> Result<(f64, u64)> {
    let (mut count, mut done) = (least, 0);
    let mut timed = |count| {
        done += count;
        run(done - count, count)
    };
    // The first run pays for connections and page faults.
    timed(count)?;
    while timed(count)? < SHORTEST_RUN || timed(count)? < SHORTEST_RUN {
        count *= 2;
    }
    let samples = (0..SAMPLES).map(|_| Ok(timed(count)? / count as f64)).collect::<Result<_>>()?;
    Ok((median(samples), done))
}

/// [`sample`] on a team, by the longest that any member took: where they take turns on CPUs, some start
/// late. Those with nothing to do wait in a barrier.
pub(super) fn sample_together(
    team: &Team,
    least: u64,
    mut work: impl FnMut(u64, u64) -> Result<()>,
) -> Result<(f64, u64)> {
    sample(least, |done, count| {
        team.barrier()?;
        let start = Instant::now();
        work(done, count)?;
        let seconds = start.elapsed().as_secs_f64();
        team.barrier()?;
        team.all_reduce(seconds, f64::max)
    })
}

pub(super) fn verify(what: &str, wrong: u64) -> Result<()> {
    if wrong == 0 {
        Ok(())
    } else {
        Err(Error::other(format!("{what} gave {wrong} wrong results")))
    }
}

pub(super) fn measure(args: &BenchArgs) -> Result<()> {
    let (mut figures, mut out) = (Vec::new(), std::io::stdout());
    let locales = farspan::locales().len();
    let route = workload::partner().transport();
    if !args.json {
        writeln!(
            out,
            "{locales} locales; locale 0 reaches locale {} by {route}",
            workload::partner()
        )?;
    }
    for (name, unit, meaning) in METRICS {
        if !args.only.is_empty() && !args.only.iter().any(|wanted| wanted == name) {
            continue;
        }
        let workload = Workload { slots: (args.table_mib as usize) << 17, skewed: args.skewed };
        let figure = unit.of(workload.seconds_per_operation(name)?, locales);
        figures.push(Figure { name, meaning, unit: unit.name(), value: figure });
        if !args.json {
            let decimals = if figure < 1.0 { 4 } else { 2 };
            writeln!(out, "{name:<11}{figure:>11.decimals$} {:<6} {meaning}", unit.name())?;
        }
    }
    if args.json {
        let pairs = figures.iter().map(|figure| (figure.name, figure.value));
        writeln!(out, "{}", serde_json::Value::from_iter(pairs))?;
    }
    let Some(path) = &args.html else { return Ok(()) };
    crate::report::save(path, &farspan_report::bench(locales, route, &figures))
        .map_err(Error::other)
}
