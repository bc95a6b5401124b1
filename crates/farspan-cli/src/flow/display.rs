//! A flow's events, progress and results, in words and tables.

use std::sync::Arc;
use std::time::Duration;

use farspan_flow::{Engine, Event, Kind, Report, Standing, Tally, Task};
use farspan_plan::{counted, hostlist, time};

use crate::words::{shorten, table};

/// The most tasks that a terminal shows the progress of at once.
pub const SHOWN: usize = 8;

/// On a terminal, the progress display stands in for lines about what went well.
pub fn line(event: &Event, live: bool) -> Option<String> {
    let first_line =
        |report: &Report| report.outcome.message.lines().next().unwrap_or_default().to_string();
    Some(match event {
        Event::Remark(text) => text.clone(),
        Event::Started(_) if live => return None,
        Event::Started(task) if task.kind == Kind::Ensemble => {
            format!("{} started, with {}", task.name, counted(task.members.count(), "member"))
        }
        Event::Started(task) => format!("{} started", task.name),
        Event::Ready(task, shards) if task.ports.is_empty() => {
            let hosts: std::collections::BTreeSet<_> =
                shards.iter().map(|shard| &shard.host).collect();
            format!("{} is ready on {}", task.name, hostlist::compress(hosts))
        }
        Event::Ready(task, shards) => {
            let endpoints: Vec<String> = shards.iter().map(|shard| shard.endpoint(0)).collect();
            format!("{} is ready at {}", task.name, shorten(&endpoints.join(","), 200))
        }
        Event::Retrying(report) => {
            format!("{} failed, and will be tried again: {}", report.name(), first_line(report))
        }
        Event::Ended(report) => match report.standing {
            Standing::Failed => format!("{} failed: {}", report.name(), first_line(report)),
            _ if live => return None,
            Standing::Succeeded if report.task.kind == Kind::Service => {
                format!("{} stopped", report.name())
            }
            standing => format!(
                "{} {} after {}",
                report.name(),
                standing.name(),
                time::show(report.elapsed)
            ),
        },
    })
}

pub fn progress(tasks: &[Arc<Task>], tallies: &[Tally]) -> String {
    const WIDTH: usize = 24;
    let row = |(task, tally): (&Arc<Task>, &Tally)| {
        let filled = WIDTH * tally.ended() / tally.members;
        let failed =
            if tally.failed > 0 { format!(", {} failed", tally.failed) } else { String::new() };
        let standing = match task.kind {
            Kind::Ensemble => format!(
                "[{}{}] {}/{}, {} running{failed}",
                "#".repeat(filled),
                "-".repeat(WIDTH - filled),
                tally.ended(),
                tally.members,
                tally.running
            ),
            _ if tally.running > 0 => "running".into(),
            _ => "waiting".into(),
        };
        [shorten(&task.name, 24), standing]
    };
    let mut open: Vec<_> =
        tasks.iter().zip(tallies).filter(|(_, tally)| tally.ended() < tally.members).collect();
    open.sort_by_key(|(_, tally)| tally.running + tally.ended() == 0);
    let more = open.len().checked_sub(SHOWN + 1).map(|more| format!("and {} more", more + 1));
    (table(open.into_iter().take(SHOWN).map(row)) + &more.unwrap_or_default()).trim_end().into()
}

pub fn closing_table(tasks: &[Arc<Task>], tallies: &[Tally]) -> String {
    let row = |(task, tally): (&Arc<Task>, &Tally)| {
        let counts = [tally.succeeded, tally.skipped, tally.failed, tally.cancelled]
            .map(|count| count.to_string());
        [task.name.clone(), task.kind.name().into()]
            .into_iter()
            .chain(counts)
            .chain([time::show(tally.elapsed)])
            .collect()
    };
    let heading = ["NAME", "KIND", "SUCCEEDED", "SKIPPED", "FAILED", "CANCELLED", "TIME"];
    table(
        std::iter::once(heading.map(String::from).to_vec())
            .chain(tasks.iter().zip(tallies).map(row)),
    )
}

pub fn as_json(engine: &Engine, tasks: &[Arc<Task>]) -> Vec<serde_json::Value> {
    let object = |report: Report| {
        let parameters: std::collections::BTreeMap<_, _> =
            report.task.members.values(report.member).collect();
        serde_json::json!({
            "name": report.name(), "kind": report.task.kind.name(), "parameters": parameters,
            "state": report.standing.name(), "status": report.outcome.status,
            "reason": report.outcome.message, "directory": report.directory(), "log": report.log(),
            "attempts": report.attempts, "seconds": report.elapsed.as_secs_f64(),
        })
    };
    let reports = |task| {
        let mut reports = engine.reports(task, 0, 0, Duration::ZERO).unwrap_or_default();
        reports.sort_by_key(|report| report.member);
        reports
    };
    (0..tasks.len()).flat_map(reports).map(object).collect()
}
