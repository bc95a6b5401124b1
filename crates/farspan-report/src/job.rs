//! The page of a job or a step. The summary is written here, and `job.js` draws the steps.

use farspan_launch::jobs::{Jobs, State, Status, Subject};
use farspan_launch::record::{Attempt, Steps};
use farspan_launch::{Cause, Result};
use farspan_plan::{Size, counted, time};
use maud::{Html, html};

use crate::page::{card, page, table, thousands, tile};
use crate::steps::{self, brief};

/// Why each lost host was lost.
type Losses = std::collections::BTreeMap<String, String>;

/// The page of a job or a step.
pub fn job(jobs: &Jobs, subject: &Subject) -> Result<Report> {
    let (status, attempt) =
        (jobs.status(subject, true)?, Attempt::latest(&subject.slot, Steps::None)?);
    let lost = attempt.as_ref().map(|attempt| attempt.losses(&subject.slot)).transpose()?;
    let html = write(&status, subject.step.is_some(), attempt.as_ref(), &lost.unwrap_or_default());
    Ok(Report { html, id: status.id })
}

/// A page, and the id of what it shows.
#[derive(Debug, Clone)]
pub struct Report {
    /// The id that users know it by.
    pub id: String,
    /// The page.
    pub html: String,
}

fn write(job: &Status, is_step: bool, attempt: Option<&Attempt>, lost: &Losses) -> String {
    let steps = if is_step { std::slice::from_ref(job) } else { &job.steps };
    // What is stopped because of a failure ends after it, and is only cancelled.
    let failed = steps.iter().enumerate().filter(|(_, step)| step.state == State::Failed);
    let first_failure = failed.min_by_key(|(_, step)| step.ended.unwrap_or(u64::MAX));
    let interest = |(_, step): &(usize, &Status)| (step.traffic.is_some(), ranks(step));
    let chosen = first_failure.or(steps.iter().enumerate().rev().max_by_key(interest));
    let (chosen, first_failure) =
        (chosen.map_or(0, |step| step.0), first_failure.map(|step| step.1));
    let attempt = attempt.filter(|attempt| !is_step && !attempt.nodes.is_empty());
    let hosts = attempt.iter().flat_map(|attempt| &attempt.nodes).map(|node| node.host.as_str());

    let byline = html! {
        span.state.(job.state.name()) { (job.state.name()) }
        code { (job.id) }
        time data-at=(job.queued) {}
        @if job.restarts > 0 { span { "restarted " (counted(job.restarts, "time")) } }
        @if job.name.is_some() { code { (brief(job.command.join(" "))) } }
    };
    let body = html! {
        (tiles(job, steps, attempt))
        @if let Some(step) = first_failure { (verdict("First failure", step)) }
        @if !job.detail.is_empty() && !first_failure.is_some_and(|step| follows_from(job, step)) {
            (verdict(if job.outcome.is_some() { "How it ended" } else { "Where it stands" }, job))
        }
        @if !steps.is_empty() {
            noscript { "The timeline and the steps need JavaScript." }
            (explorer(steps.len()))
            pre #data hidden { (steps::data(job, steps, hosts.collect(), chosen)) }
        }
        @if let Some(attempt) = attempt { (nodes(attempt, lost)) }
        script { (Html::from_already_escaped_const(concat!(include_str!("words.js"), include_str!("timeline.js"), include_str!("job.js")))) }
    };
    page("report", &brief(job.title()), byline, body)
}

/// Whether a job's ending says nothing that a failed step's has not.
fn follows_from(job: &Status, step: &Status) -> bool {
    let exited = job.outcome.as_ref().is_some_and(|outcome| outcome.cause == Cause::Exited);
    job.detail == step.detail || (exited && job.exit_status == step.exit_status)
}

fn ranks(step: &Status) -> usize {
    step.nodes.iter().map(|node| node.ranks.len()).sum()
}

fn tiles(job: &Status, steps: &[Status], attempt: Option<&Attempt>) -> Html {
    let show = |milliseconds| time::show(std::time::Duration::from_millis(milliseconds));
    let waited = job.started.map(|started| show(started.saturating_sub(job.queued)));
    let states = [State::Failed, State::Cancelled, State::Running, State::Queued, State::Unknown];
    let others = states.into_iter().filter_map(|state| {
        let count = steps.iter().filter(|step| step.state == state).count();
        (count > 0).then(|| format!("{} {}", thousands(count as u64), state.name()))
    });
    let others = Some(others.collect::<Vec<_>>().join(", ")).filter(|others| !others.is_empty());
    let parts = steps.iter().flat_map(|step| {
        let part = |(index, node): (usize, &farspan_launch::Placed)| {
            Some((steps::peak(step, index)?, node.memory.0.max(1)))
        };
        step.nodes.iter().enumerate().filter_map(part)
    });
    let share = |(peak, budget): (u64, u64)| peak as f64 / budget as f64;
    let fullest = parts.max_by(|&a, &b| share(a).total_cmp(&share(b)));
    let largest = steps.iter().filter_map(|step| step.peak_memory).max();
    let nodes = attempt.map_or(job.nodes.len(), |attempt| attempt.nodes.len());
    let most_ranks = steps.iter().map(ranks).max().unwrap_or(0);
    html! {
        div.tiles {
            @if let Some((elapsed, waited)) = job.elapsed().zip(waited) {
                (tile("Ran for", time::show(elapsed), format!("after {waited} of waiting")))
            }
            @if !steps.is_empty() {
                (tile("Steps", thousands(steps.len() as u64), others.as_deref().unwrap_or("all succeeded")))
            }
            @if nodes > 0 { (tile("Nodes", thousands(nodes as u64), &job.hosts)) }
            @if most_ranks > 0 { (tile("Ranks", thousands(most_ranks as u64), "in the widest step")) }
            @if let Some(part) = fullest {
                (tile("Peak memory", format!("{:.0}%", share(part) * 100.0), format!("{} of {}", Size(part.0), Size(part.1))))
            } @else if let Some(largest) = largest {
                (tile("Peak memory", largest.to_string(), "of the largest process"))
            }
        }
    }
}

fn verdict(title: &str, status: &Status) -> Html {
    html! {
        section.card.verdict.(status.state.name()) {
            h2 { (title) }
            p.message { (status.detail) }
            p.note {
                @if let Some(exit) = status.exit_status { "Status " (exit) ". " }
                code { "farspan logs " (status.id) } " shows the output."
            }
        }
    }
}

/// The boxes that the script fills.
fn explorer(steps: usize) -> Html {
    let timeline = html! { canvas #timeline role="img" aria-label="Steps over time, by node" {} };
    let places = html! {
        div #places { (table(&["Node", "Ranks", "Peak", "Budget", ""], [])) }
    };
    let list = html! {
        div.controls {
            input #filter type="search" aria-label="Filter" placeholder="Filter by id, state, command, node or message";
            span #shown {}
            button #earlier aria-label="Previous page" { "‹" }
            button #later aria-label="Next page" { "›" }
        }
        div #list { (table(&["Step", "State", "Command", "Nodes", "Waited", "Ran", "Memory"], [])) }
    };
    let legend = html! {
        @for state in ["succeeded", "failed", "cancelled", "running"] { span.swatch.(state) { (state) } }
        "Drag to zoom, double-click to zoom out, click to choose a step."
    };
    html! {
        (card("Timeline", legend, timeline))
        div #chosen {}
        div.pair {
            (card("Where ranks ran", "Peak is the sum of the ranks' peaks on the node.", places))
            (card("Who talked to whom", html! { span #talk {} }, html! { canvas #traffic role="img" aria-label="Bytes between ranks" {} }))
        }
        div hidden[steps == 1] { (card("Steps", "Click a heading to sort, or a row to choose a step.", list)) }
        div #tip hidden {}
    }
}

fn nodes(attempt: &Attempt, lost: &Losses) -> Html {
    let rows = attempt.nodes.iter().map(|node| {
        html! { tr {
            td { (node.host) }
            td.number { (node.cpus) }
            td.number { (node.gpus) }
            td.number { (node.memory) }
            td.half {
                @if let Some(why) = lost.get(&node.host) { span.state.failed { "lost" } " " (why) }
            }
        } }
    });
    card("Nodes", "What the job had on each.", table(&["Node", "CPUs", "GPUs", "Budget", ""], rows))
}
