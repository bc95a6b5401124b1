//! The result of `farspan nodes replay`, as text and as a page.

use std::time::Duration;

use farspan_nodes::replay::{Comparison, Run};
use farspan_plan::{counted, time};

use super::render::{or_dash, table, wrap};

pub fn words(comparison: &Comparison) -> String {
    let names: Vec<_> = comparison.runs.iter().map(|run| run.config.to_string_lossy()).collect();
    let header: Vec<&str> = [""].into_iter().chain(names.iter().map(AsRef::as_ref)).collect();
    let remarks = remarks(comparison).into_iter().chain([comparison.caveat.into()]);
    let remarks: String = remarks.map(|remark| wrap(&remark, "")).collect();
    format!("{}\n\n{}\n{remarks}", title(comparison), table(&header, totals(comparison)))
}

pub fn page(comparison: &Comparison) -> String {
    farspan_report::replay(
        comparison,
        &title(comparison),
        &totals(comparison),
        &remarks(comparison),
    )
}

fn title(comparison: &Comparison) -> String {
    let days = comparison.seconds as f64 / 86_400.0;
    format!("{} over {days:.1} days", counted(comparison.jobs, "job"))
}

/// A row for each measure: its name, and its value under each configuration.
fn totals(comparison: &Comparison) -> [Vec<String>; 8] {
    let span = |seconds: f64| {
        let unit = [3600.0, 60.0].into_iter().find(|unit| seconds >= 24.0 * unit).unwrap_or(1.0);
        time::show(Duration::from_secs_f64((seconds / unit).round() * unit))
    };
    let measure =
        |name: &str, value: &dyn Fn(&Run) -> Option<f64>, show: &dyn Fn(f64) -> String| {
            let first = value(&comparison.runs[0]).filter(|&first| show(first) != show(0.0));
            let cell = |(index, run): (usize, &Run)| {
                let change = first.zip(value(run)).filter(|_| index > 0);
                let change = change.map_or(String::new(), |(first, own)| {
                    format!(" ({:+.1}%)", (own / first - 1.0) * 100.0)
                });
                or_dash(value(run).map(show)) + &change
            };
            [name.to_owned()]
                .into_iter()
                .chain(comparison.runs.iter().enumerate().map(cell))
                .collect::<Vec<_>>()
        };
    let whole = |value: f64| format!("{value:.0}");
    [
        measure("Node-hours", &|run| Some(run.usage.node_hours), &|hours| format!("{hours:.1}")),
        measure("Cost", &|run| run.usage.cost, &|cost| format!("{cost:.2}")),
        measure("CPUs in use", &|run| Some(run.usage.cpu_use), &|share| {
            format!("{:.1}%", share * 100.0)
        }),
        measure("Nodes started", &|run| Some(run.usage.boots as f64), &whole),
        measure("Mean wait", &|run| Some(run.usage.wait.mean), &span),
        measure("95% wait under", &|run| Some(run.usage.wait.p95 as f64), &span),
        measure("Longest wait", &|run| Some(run.usage.wait.longest as f64), &span),
        measure("Jobs refused", &|run| Some(run.refused_jobs as f64), &whole),
    ]
}

/// What was left out of the totals.
fn remarks(comparison: &Comparison) -> Vec<String> {
    let mut remarks = Vec::new();
    let mut say = |count: usize, what: &str| {
        remarks.extend((count > 0).then(|| format!("{}: {what}.", counted(count, "job"))))
    };
    say(comparison.refused_jobs, "refused by a configuration, and so left out of all totals");
    say(comparison.unfinished_jobs, "never ran or not yet ended, and so left out");
    for run in &comparison.runs {
        let name = run.config.display();
        say(
            run.moved_jobs,
            &format!("sent to the default partition of {name}, which lacks their own"),
        );
    }
    let mut groups = comparison.runs.iter().flat_map(|run| &run.usage.groups);
    remarks.extend(groups.find(|group| group.cost.is_none()).map(|group| {
        format!("Cost needs --catalog and --prices with the type of {}.", group.nodes)
    }));
    remarks
}
