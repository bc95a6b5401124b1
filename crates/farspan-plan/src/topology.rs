//! Divides one node's CPUs and GPUs between ranks, along NUMA and core boundaries.

use std::cmp::Reverse;

use crate::{Cpu, Gpu};

fn domains(cpus: &[Cpu]) -> impl Iterator<Item = &[Cpu]> {
    cpus.chunk_by(|a, b| a.numa == b.numa)
}

fn cores(cpus: &[Cpu]) -> impl Iterator<Item = &[Cpu]> {
    cpus.chunk_by(|a, b| a.core == b.core)
}

/// The most CPUs that each of `ranks` can have without splitting a core or straddling NUMA nodes.
pub fn even_share(cpus: &[Cpu], ranks: usize) -> usize {
    let even = cpus.len() / ranks;
    if ranks == 1 || even == 0 {
        return even;
    }
    let sizes: Vec<usize> = domains(cpus).map(<[Cpu]>::len).collect();
    let largest = sizes.iter().copied().max().unwrap_or(1);
    if even > largest {
        let uniform = sizes.iter().all(|&size| size == largest);
        return if uniform { even - even % largest } else { even };
    }
    let fits = |share: &usize| sizes.iter().map(|size| size / share).sum::<usize>() >= ranks;
    let share = (1..=even).rev().find(fits).unwrap_or(1);
    let threads = cores(cpus).map(<[Cpu]>::len).max().unwrap_or(1);
    if share > threads { share - share % threads } else { share }
}

/// Removes `count` CPUs from `free`: whole cores first, from one NUMA node where one has room,
/// and for choice one that still has `wanted_gpus` of `gpus`.
pub fn take_cpus(free: &mut Vec<Cpu>, count: usize, gpus: &[Gpu], wanted_gpus: usize) -> Vec<Cpu> {
    let mut order: Vec<&[Cpu]> = domains(free).collect();
    order.sort_by_key(|domain| {
        let near = gpus.iter().filter(|gpu| gpu.numa == Some(domain[0].numa)).count();
        Reverse((domain.len() >= count, near.min(wanted_gpus), domain.len()))
    });
    let fullest_first = |domain| {
        let mut cores: Vec<&[Cpu]> = cores(domain).collect();
        cores.sort_by_key(|core| Reverse(core.len()));
        cores.into_iter().flatten().copied()
    };
    let mut taken: Vec<Cpu> = order.into_iter().flat_map(fullest_first).take(count).collect();
    taken.sort_unstable();
    free.retain(|cpu| taken.binary_search(cpu).is_err());
    taken
}

/// Gives each rank `count` GPUs, nearest first. With too few to go round, they are shared evenly.
pub fn assign_gpus(gpus: &[Gpu], ranks: &[Vec<Cpu>], count: usize) -> Vec<Vec<Gpu>> {
    let mut assigned = vec![Vec::new(); ranks.len()];
    if count == 0 || gpus.is_empty() {
        return assigned;
    }
    let most_users = (ranks.len() * count).div_ceil(gpus.len());
    let mut users = vec![0; gpus.len()];
    // Every rank has its pick of the near ones before any takes a far one.
    for near_only in [true, false] {
        for (cpus, own) in ranks.iter().zip(&mut assigned) {
            while own.len() < count {
                let near = |gpu: &Gpu| cpus.iter().any(|cpu| Some(cpu.numa) == gpu.numa);
                let open = (0..gpus.len()).filter(|&index| {
                    users[index] < most_users && (!near_only || near(&gpus[index]))
                });
                let Some(index) = open.min_by_key(|&index| users[index]) else { break };
                users[index] += 1;
                own.push(gpus[index].clone());
            }
            own.sort();
        }
    }
    assigned
}
