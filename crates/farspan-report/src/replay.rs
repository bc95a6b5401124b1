//! The page of `farspan nodes replay`.

use farspan_nodes::replay::{Comparison, Run, Series};
use maud::{Html, html};

use crate::chart::lines;
use crate::page::{bar, card, colour, figure, page, table};

/// A comparison, under its `title`. `totals` has a row for each measure: its name, and then a cell
/// for each configuration. `remarks` say what was left out.
pub fn replay(
    comparison: &Comparison,
    title: &str,
    totals: &[Vec<String>],
    remarks: &[String],
) -> String {
    let runs = &comparison.runs;
    let key = |(series, run): (usize, &Run)| -> Html {
        html! { span.swatch.(colour(series)) { (run.config.display()) } }
    };
    let chart = |name: &str, values: fn(&Series) -> &Vec<f64>| {
        let series: Vec<&[f64]> = runs.iter().map(|run| &values(&run.usage.series)[..]).collect();
        let legend = html! { @for run in runs.iter().enumerate() { (key(run)) } };
        card(name, legend, lines(name, runs[0].usage.series.step_seconds as f64, &series))
    };
    let groups = || {
        runs.iter()
            .enumerate()
            .flat_map(|run| run.1.usage.groups.iter().zip(std::iter::repeat(run)))
    };
    let most = groups().map(|(group, _)| group.node_hours).fold(f64::MIN_POSITIVE, f64::max);
    let rows = groups().map(|(group, run)| {
        html! { tr {
            td { (key(run)) }
            td { code { (group.nodes) } }
            td.number { (group.cost.map_or("-".into(), |cost| format!("{cost:.2}"))) }
            td.number { (figure(group.node_hours)) }
            td.wide { (bar(group.node_hours / most, run.0)) }
        } }
    });
    let totals = html! {
        div.scroll { table {
            thead { tr { th {} @for run in runs.iter().enumerate() { th { (key(run)) } } } }
            tbody { @for row in totals { tr { @for cell in row { td { (cell) } } } } }
        } }
    };
    let body = html! {
        (card("Totals", remarks.join(" "), totals))
        div.pair {
            (chart("Nodes paid for", |series| &series.nodes))
            @if runs.iter().any(|run| run.usage.cost.is_some()) {
                (chart("Cost an hour", |series| &series.cost_per_hour))
            } @else {
                (chart("CPUs paid for", |series| &series.cpus))
            }
            (chart("CPUs in use", |series| &series.busy_cpus))
            (chart("Jobs waiting", |series| &series.waiting_jobs))
        }
        (card("Where the hours went", "", table(&["Configuration", "Nodes", "Cost", "Node-hours", ""], rows)))
    };
    page("replay", title, html! { (comparison.caveat) }, body)
}
