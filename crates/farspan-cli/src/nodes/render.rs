//! The results of `farspan nodes` in words and tables.

use farspan_nodes::RealMemory;
use farspan_nodes::check::{Finding, Report, Severity};
use farspan_nodes::fit::{Fit, GroupFit, Outcome};
use farspan_nodes::plan::{FileChange, Plan};
use farspan_plan::{Size, counted};

use crate::words;

const WIDTH: usize = 100;

pub fn check(report: &Report) -> String {
    let rows = report.groups.iter().map(|group| {
        vec![
            group.nodes.clone(),
            or_dash(Some(group.types.join("/")).filter(|types| !types.is_empty())),
            group.cpus.to_string(),
            or_dash(group.nominal_mib),
            or_dash(group.real.map(real)),
            group.configured_mib.to_string(),
            group.job_limits_mib.map_or("no limit".into(), |mib| mib.to_string()),
        ]
    });
    let header = ["Nodes", "Type", "CPUs", "Nominal", "Real", "Configured", "Jobs may use"];
    let mut text =
        table(&header, rows) + &legend(report.groups.iter().filter_map(|group| group.real));
    text.extend(report.findings.iter().map(finding));
    let serious =
        report.findings.iter().filter(|finding| finding.severity == Severity::Serious).count();
    match report.findings.len() {
        0 => text + "\nNo findings.\n",
        all => {
            text + &format!(
                "\n{}, {serious} serious. `farspan nodes plan` on this file shows a change.\n",
                counted(all, "finding")
            )
        }
    }
}

pub fn plan(plan: &Plan) -> String {
    let rows = plan.groups.iter().map(|group| {
        vec![
            group.nodes.clone(),
            or_dash(group.nominal_mib),
            real(group.real),
            group.configured_mib.to_string(),
            format!("{}%", group.allowed_percent),
            group.job_limits_mib.to_string(),
            format!("{}%", group.alone_percent),
            group.given_up_mib.to_string(),
        ]
    });
    let header =
        ["Nodes", "Nominal", "Real", "RealMemory", "Allowed", "Jobs may use", "Alone", "Given up"];
    let mut text = table(&header, rows) + &legend(plan.groups.iter().map(|group| group.real));
    text += "Allowed is AllowedRAMSpace. Alone is what it could be without smaller nodes, which cost Given up.\n";
    text.extend(plan.register_percent.map(|percent| {
        format!("A node registers if it has {percent}% of RealMemory (node_reg_mem_percent).\n")
    }));
    text.extend(plan.notes.iter().map(|note| format!("\n{}", wrap(note, ""))));
    if !plan.remaining.is_empty() {
        text += "\nThis leaves for you:\n";
        text.extend(plan.remaining.iter().map(finding));
    }
    text
}

pub fn files(changes: &[FileChange], saved: bool) -> String {
    let names: Vec<_> = changes.iter().map(|change| change.path.to_string_lossy()).collect();
    match (names.is_empty(), saved) {
        (true, _) => "\nNothing to change.\n".into(),
        (false, true) => format!("\nWrote {}.\n", names.join(", ")),
        (false, false) => format!("\nNothing was written. --write changes {}.\n", names.join(", ")),
    }
}

pub fn fit(fit: &Fit) -> String {
    let fits = |group: &&GroupFit| matches!(group.outcome, Outcome::Fits(_));
    let mut text = match &fit.nodes {
        Some(nodes) => format!(
            "With no other job running, this one gets {nodes} in partition {}.\n",
            fit.partition
        ),
        None if fit.groups.iter().any(|group| fits(&group)) => {
            format!("Partition {} has too few nodes that hold this job.\n", fit.partition)
        }
        None => format!("No node of partition {} holds this job.\n", fit.partition),
    };
    for group in fit.groups.iter().filter(|group| group.chosen) {
        let Outcome::Fits(packing) = &group.outcome else { continue };
        let limit = packing
            .limit_mib
            .map_or("no cgroup limit".into(), |mib| format!("a cgroup limit of {mib} MiB"));
        let basis = match packing.real {
            None => " The node's real memory is unknown, so it may be less.",
            Some(real) if real.estimated => " The node's real memory is an estimate.",
            Some(_) => "",
        };
        text += &wrap(
            &format!(
                "On each node of {} it has {} with {} MiB and {limit}: FARSPAN_MEMORY={} ({}).{basis}",
                group.nodes,
                counted(packing.ranks, "rank"),
                packing.granted_mib,
                packing.farspan_memory,
                Size(packing.farspan_memory)
            ),
            "",
        );
    }
    let row = |group: &GroupFit| {
        let name = format!("{} {}", if group.chosen { "*" } else { " " }, group.nodes);
        match &group.outcome {
            Outcome::Unfit(reason) => vec![name, reason.clone(), "0".into(), String::new()],
            Outcome::Fits(packing) => {
                let stranded = [
                    (packing.stranded_cpus > 0).then(|| counted(packing.stranded_cpus, "CPU")),
                    packing.stranded_mib.filter(|&mib| mib > 0).map(|mib| format!("{mib} MiB")),
                    (packing.stranded_gpus > 0).then(|| counted(packing.stranded_gpus, "GPU")),
                ];
                let stranded: Vec<_> = stranded.into_iter().flatten().collect();
                vec![
                    name,
                    format!(
                        "strands {}",
                        if stranded.is_empty() { "nothing".into() } else { stranded.join(", ") }
                    ),
                    packing.jobs_per_node.to_string(),
                    or_dash(packing.price_per_job_hour.map(|price| format!("{price:.4}"))),
                ]
            }
        }
    };
    text + "\n"
        + &table(
            &["  Nodes", "Filled with such jobs", "Jobs a node", "Cost a job-hour"],
            fit.groups.iter().map(row),
        )
}

fn finding(finding: &Finding) -> String {
    let severity = if finding.severity == Severity::Serious { "serious" } else { "warning" };
    let (problem, fix) =
        (format!("{}: {}", finding.subject, finding.problem), format!("Fix: {}", finding.fix));
    format!(
        "\n{}: {severity}: {}\n{}{}",
        finding.at,
        finding.kind,
        wrap(&problem, "  "),
        wrap(&fix, "  ")
    )
}

fn real(memory: RealMemory) -> String {
    format!("{}{}", if memory.estimated { "~" } else { "" }, memory.mib)
}

fn legend(mut sizes: impl Iterator<Item = RealMemory>) -> String {
    let estimate = if sizes.any(|size| size.estimated) {
        " ~ marks an estimate, not a measurement."
    } else {
        ""
    };
    format!("Memory is in MiB for each node.{estimate}\n")
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// One group with a long list of nodes should not widen every row.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let header = header.iter().map(|&name| name.to_owned()).collect();
    let narrowed = |mut row: Vec<String>| {
        row[0] = words::shorten(&row[0], WIDTH);
        row
    };
    words::table([header].into_iter().chain(rows.into_iter().map(narrowed)))
}

pub fn wrap(text: &str, margin: &str) -> String {
    let options = textwrap::Options::new(WIDTH).initial_indent(margin).subsequent_indent(margin);
    // Host lists and flags are copied from here, so no word is split.
    let whole = options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(text, whole) + "\n"
}
