//! Shows what a run would do.

use farspan_launch::{PoolOptions, Preview, StepSpec};
use farspan_plan::{NodePlan, RankPlan, Size, counted, hostlist};
use farspan_site::quote;
use serde_json::json;

use crate::Done;
use crate::words::{self, say, table};

/// The most ranks that are listed one by one; past that, each node has a line.
const LISTED: u32 = 256;

/// For `-v`: says what was chosen. Whatever is wrong will be found by the run itself.
pub fn explain(options: &PoolOptions) {
    let Ok(preview) = Preview::of(options, false) else { return };
    preview
        .decisions
        .iter()
        .for_each(|(what, choice, why)| say(&format!("{what}: {choice} ({why})")));
    preview.commands.iter().take(4).for_each(|command| say(&format!("running {command}")));
}

pub fn print(preview: &Preview, spec: Option<&StepSpec>, json: bool) -> Done {
    if json {
        words::print_json(&as_json(preview, spec))
    } else {
        words::print(&as_text(preview, spec))
    }
}

fn ranks(preview: &Preview) -> impl Iterator<Item = (&NodePlan, &RankPlan)> {
    preview.plan.nodes.iter().flat_map(|node| node.ranks.iter().map(move |rank| (node, rank)))
}

fn program(spec: Option<&StepSpec>, rank: &RankPlan) -> String {
    spec.map(|spec| quote(&spec.program_of(rank.rank).argv).display().to_string())
        .unwrap_or_default()
}

fn as_json(preview: &Preview, spec: Option<&StepSpec>) -> serde_json::Value {
    let decision = |(what, choice, why): &(&str, String, String)| {
        (what.to_string(), json!({ "choice": choice, "why": why }))
    };
    let rank = |(node, rank): (&NodePlan, &RankPlan)| {
        json!({
            "rank": rank.rank,
            "host": node.share.name,
            "cpus": rank.cpus.len(),
            "bound_to": node.unbound.is_none().then_some(&rank.cpus),
            "gpus": rank.gpus,
            "memory": Some(rank.memory).filter(|&memory| memory > Size(0)),
            "program": program(spec, rank),
        })
    };
    json!({
        "decisions": preview.decisions.iter().map(decision).collect::<serde_json::Map<_, _>>(),
        "commands": preview.commands.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "measured": preview.measured,
        "ranks": ranks(preview).map(rank).collect::<Vec<_>>(),
    })
}

pub fn as_text(preview: &Preview, spec: Option<&StepSpec>) -> String {
    let mut text = table(
        preview
            .decisions
            .iter()
            .map(|(what, choice, why)| [what.to_string(), format!("{choice}: {why}")]),
    );
    if !preview.commands.is_empty() {
        text += "\ncommands:\n";
    }
    for command in &preview.commands {
        text += &format!("  {command}\n");
        let files = command.files.iter().map(|(path, bytes)| (path.display().to_string(), bytes));
        for (name, bytes) in
            files.chain((!command.input.is_empty()).then(|| ("its input".into(), &command.input)))
        {
            text += &format!("  with {name}:\n");
            text.extend(String::from_utf8_lossy(bytes).lines().map(|line| format!("    {line}\n")));
        }
    }

    let brief = preview.plan.size() > LISTED;
    let row = |(node, rank): (&NodePlan, &RankPlan)| {
        let cpus = match &node.unbound {
            None if !brief => format!(
                "{}, bound to {}",
                rank.cpus.len(),
                hostlist::compress_numbers(rank.cpus.clone())
            ),
            Some(why) if preview.measured => format!("{}, unbound: {why}", rank.cpus.len()),
            _ => rank.cpus.len().to_string(),
        };
        let numbers = hostlist::compress_numbers(node.ranks.iter().map(|rank| rank.rank));
        let memory = if rank.memory > Size(0) { rank.memory.to_string() } else { "?".into() };
        let gpus = if brief { counted(rank.gpus.len(), "GPU") } else { rank.gpus.join(",") };
        let gpus = if rank.gpus.is_empty() { "-".into() } else { gpus };
        [
            if brief { numbers } else { rank.rank.to_string() },
            node.share.name.clone(),
            cpus,
            gpus,
            memory,
            program(spec, rank),
        ]
    };
    let heading =
        ["RANK", "HOST", "CPUS", "GPUS", "MEMORY", if spec.is_some() { "PROGRAM" } else { "" }]
            .map(String::from);
    let shown = ranks(preview).filter(|(node, rank)| !brief || rank.rank == node.ranks[0].rank);
    text += "\n";
    text += &table(std::iter::once(heading).chain(shown.map(row)));
    if !preview.measured {
        text += "\nEach node's agent will find its real CPUs, GPUs and memory before any rank starts.\n";
    }
    text
}
