//! Why a cluster cannot hold a request, with both numbers.

use farspan_plan::{Request, Size, counted};

/// Compares a request with the CPUs and memory of each node that `place` has.
pub fn shortfall(place: &str, nodes: &[(u64, Size)], request: &Request) -> Option<String> {
    let most_cpus = nodes.iter().map(|node| node.0).max()?;
    let most_memory = nodes.iter().map(|node| node.1).max()?;
    let all_cpus = nodes.iter().map(|node| node.0).fold(0, u64::saturating_add);

    let shape = &request.shape;
    let each = u64::from(shape.cpus_per_rank.unwrap_or(1));
    let cpus = each * u64::from(shape.busiest_node().unwrap_or(1));
    let total = each * u64::from(shape.ranks.unwrap_or(1));
    let memory =
        shape.mem.or(shape.mem_per_cpu.map(|each| each.share(cpus, 1))).unwrap_or_default();
    let (needs, has) = match shape.node_count().unwrap_or(1) as usize {
        count if count > nodes.len() => (counted(count, "node"), nodes.len().to_string()),
        _ if cpus > most_cpus => (format!("{cpus} CPUs on a node"), format!("at most {most_cpus}")),
        _ if total > all_cpus => (format!("{total} CPUs"), all_cpus.to_string()),
        _ if memory > most_memory => {
            (format!("{memory} on a node"), format!("at most {most_memory}"))
        }
        _ => return None,
    };
    Some(format!("this needs {needs}, but {place} has {has}"))
}
