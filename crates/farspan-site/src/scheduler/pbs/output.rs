//! Reads what PBS's commands print, other than a job's attributes.

use std::collections::HashMap;

use farspan_plan::Size;

use super::json;
use crate::Reply;
use crate::scheduler::slots;

/// Reads `qstat --version` as a product and its release.
pub fn version(reply: &Reply) -> Option<String> {
    let read = |line: &str| match line.trim().split_once([':', '='])? {
        ("pbs_version ", release) => Some(format!("PBS {}", release.trim())),
        ("Version" | "version", release) => Some(format!("Torque {}", release.trim())),
        _ => None,
    };
    reply.stderr.lines().chain(reply.stdout.lines()).find_map(read)
}

/// The number and array index of an id such as `12`, `12.server` or `12[3].server`.
pub fn sequence(id: &str) -> &str {
    id.split(['.', '@']).next().unwrap_or_default()
}

/// Sites wrap qsub, and their wrappers add text.
pub fn submitted_id(stdout: &str) -> Option<String> {
    let is_id = |line: &&str| {
        let number = sequence(line).trim_end_matches("[]");
        let server = &line[sequence(line).len()..];
        !number.is_empty()
            && number.bytes().all(|byte| byte.is_ascii_digit())
            && server.chars().all(|c| c.is_ascii_alphanumeric() || ".-_@".contains(c))
            && (server.is_empty() || server.contains(char::is_alphabetic))
    };
    slots::only_id(stdout.lines().map(str::trim).filter(is_id))
}

/// PBS's sizes are bytes unless they say otherwise, and may be in words of eight.
pub fn size(text: &str) -> Option<Size> {
    let text = text.to_ascii_lowercase();
    match text.strip_suffix('w') {
        Some(words) => Some(format!("{words}b").parse::<Size>().ok()?.share(8, 1)),
        None => format!("{}b", text.trim_end_matches('b')).parse().ok(),
    }
}

/// Each host's CPUs and memory, from `pbsnodes -a -F json`. A host may be several vnodes.
pub fn hosts(stdout: &str) -> Option<Vec<(u64, Size)>> {
    let mut hosts: HashMap<String, (u64, Size)> = HashMap::new();
    for (name, vnode) in json::document(stdout)?.get("nodes")?.as_object()? {
        let attributes = json::attributes(vnode);
        let has = |what: &str| attributes.get(&format!("resources_available.{what}"));
        let (cpus, memory) = hosts.entry(has("host").unwrap_or(name).clone()).or_default();
        *cpus = cpus.saturating_add(has("ncpus")?.parse().ok()?);
        // A node that states no memory takes any request for it.
        memory.0 =
            memory.0.saturating_add(has("mem").map_or(Some(Size(u64::MAX)), |all| size(all))?.0);
    }
    Some(hosts.into_values().collect())
}
