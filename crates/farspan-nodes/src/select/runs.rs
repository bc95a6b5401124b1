//! Slurm's choice among nodes of equal rank.
//!
//! It looks at runs of usable nodes that are neighbours by name, takes the smallest run that
//! suffices (else the largest), and within it the first nodes, or for a single node the tightest.

use std::ops::Range;

/// Neighbouring nodes that each offer a job the same number of CPUs.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    pub first: usize,
    pub count: u32,
    pub cpus: u32,
}

/// Stretches that touch.
pub(super) struct Run {
    stretches: Range<usize>,
    nodes: u32,
    cpus: i64,
}

/// What a job still lacks.
pub(super) struct Wanted {
    pub nodes: u32,
    /// Of a job that may spread over any number of nodes; otherwise enough nodes bring enough CPUs.
    pub cpus: i64,
}

impl Wanted {
    pub fn is_met(&self) -> bool {
        self.nodes == 0 && self.cpus <= 0
    }

    /// Takes as much of `stretch` as is still wanted.
    pub fn take(&mut self, stretch: &Stretch, chosen: &mut Vec<usize>) {
        let for_cpus = (self.cpus.max(0) as u64).div_ceil(stretch.cpus.max(1).into());
        let count = u64::from(stretch.count).min(for_cpus.max(self.nodes.into())) as u32;
        chosen.extend(stretch.first..stretch.first + count as usize);
        self.nodes = self.nodes.saturating_sub(count);
        self.cpus -= i64::from(count) * i64::from(stretch.cpus);
    }
}

/// Takes nodes of one rank until the job has enough or there are no more.
pub(super) fn take_best_runs(
    stretches: &[Stretch],
    runs: &mut Vec<Run>,
    wanted: &mut Wanted,
    chosen: &mut Vec<usize>,
) {
    runs.clear();
    let mut start = 0;
    for touching in stretches.chunk_by(|a, b| a.first + a.count as usize == b.first) {
        let nodes = touching.iter().map(|stretch| stretch.count).sum();
        let cpus =
            touching.iter().map(|stretch| i64::from(stretch.count) * i64::from(stretch.cpus)).sum();
        runs.push(Run { stretches: start..start + touching.len(), nodes, cpus });
        start += touching.len();
    }
    let takes_all =
        runs.iter().map(|run| run.nodes).sum::<u32>() <= wanted.nodes && wanted.cpus <= 0;
    while !wanted.is_met() && !runs.is_empty() {
        let suffices = |run: &Run| run.nodes >= wanted.nodes && run.cpus >= wanted.cpus;
        // Not an ordering: as in Slurm, a larger run that falls short displaces one that suffices.
        let displaces = |run: &Run, best: &Run| match suffices(run) {
            true => !suffices(best) || run.cpus < best.cpus,
            false => run.cpus > best.cpus,
        };
        let better = |best: usize, index: usize| {
            if displaces(&runs[index], &runs[best]) { index } else { best }
        };
        let best = if takes_all { runs.len() - 1 } else { (1..runs.len()).fold(0, better) };
        let mut members = &stretches[runs.remove(best).stretches];
        if wanted.nodes <= 1 {
            let enough = members.iter().filter(|stretch| i64::from(stretch.cpus) >= wanted.cpus);
            members =
                enough.min_by_key(|stretch| stretch.cpus).map_or(members, std::slice::from_ref);
        }
        members.iter().for_each(|stretch| wanted.take(stretch, chosen));
    }
}

/// Whether the last stretch but one is a lone node with exactly `cpus`, which no later run can beat.
pub(super) fn passed_the_best(stretches: &[Stretch], cpus: u32) -> bool {
    let [earlier @ .., candidate, last] = stretches else { return false };
    let apart = |a: &Stretch, b: &Stretch| a.first + (a.count as usize) < b.first;
    candidate.cpus == cpus
        && apart(candidate, last)
        && earlier.last().is_none_or(|before| apart(before, candidate))
}
