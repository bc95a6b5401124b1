//! The one pattern of messages that every collective follows. Because it is always the same, members that
//! call different collectives still hear from each other, and notice.
//!
//! The team is cut into units: runs of ranks on one node, or single ranks if all share a node. Each unit
//! gathers *up* a binomial tree to its first rank; those ranks exchange *across* by recursive doubling; and
//! the result goes back *down*. Every step joins two adjacent runs of ranks, so order is kept.
//!
//! Where locales take turns on CPUs, each step of a chain waits for a turn. There the trees are wide, and
//! all of a host's ranks are one unit.

use std::ops::Range;

/// The branches at each level of a wide tree.
const WIDE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    FromChild,
    ToParent,
    /// The units whose numbers differ in this bit exchange.
    Across(usize),
    FromParent,
    ToChild,
}

#[derive(Clone, Debug)]
pub(super) struct Step {
    pub action: Action,
    pub peer: usize,
    /// For a child, the ranks beneath it.
    pub beneath: Range<usize>,
}

pub(super) struct Schedule {
    pub steps: Vec<Step>,
    /// The first rank of each unit that takes part in the exchange. Their number is a power of two.
    leaders: Vec<usize>,
}

impl Schedule {
    /// `nodes` has each member's node.
    pub fn new(nodes: &[usize], rank: usize, wide: bool) -> Schedule {
        let radix = if wide { WIDE } else { 2 };
        let one_node = !wide && nodes.iter().all(|&node| node == nodes[0]);
        let starts: Vec<_> =
            (0..nodes.len()).filter(|&r| r == 0 || one_node || nodes[r] != nodes[r - 1]).collect();
        let ranks_of =
            |unit: usize| starts[unit]..starts.get(unit + 1).copied().unwrap_or(nodes.len());
        // Surplus units become the last child of the unit before them.
        let surplus = starts.len() - (1 << starts.len().ilog2());
        let is_surplus = |unit: usize| unit < 2 * surplus && unit % 2 == 1;
        let leaders: Vec<_> =
            (0..starts.len()).filter(|&unit| !is_surplus(unit)).map(|unit| starts[unit]).collect();

        let unit = starts.partition_point(|&start| start <= rank) - 1;
        let (first, end) = (ranks_of(unit).start, ranks_of(unit).end);
        let levels = || std::iter::successors(Some(1), |size| Some(size * radix));
        let heads = |size: &usize| (rank - first).is_multiple_of(size * radix);
        let mut children: Vec<_> = levels()
            .take_while(|size| heads(size) && rank + size < end)
            .flat_map(|size| {
                (rank + size..end.min(rank + radix * size))
                    .step_by(size)
                    .map(move |child| child..end.min(child + size))
            })
            .collect();
        if rank == first && is_surplus(unit + 1) {
            children.push(ranks_of(unit + 1));
        }
        let parent = if rank == first {
            is_surplus(unit).then(|| starts[unit - 1])
        } else {
            levels().find(|size| !heads(size)).map(|size| rank - (rank - first) % (size * radix))
        };

        let with_child = |action| {
            move |ranks: &Range<usize>| Step { action, peer: ranks.start, beneath: ranks.clone() }
        };
        let with = |action, peer| Step { action, peer, beneath: 0..0 };
        let mut steps: Vec<_> = children.iter().map(with_child(Action::FromChild)).collect();
        if let Some(parent) = parent {
            steps.extend([with(Action::ToParent, parent), with(Action::FromParent, parent)]);
        } else {
            let mine = leaders.partition_point(|&leader| leader < rank);
            let bits = (0..leaders.len().ilog2()).map(|bit| 1 << bit);
            steps.extend(bits.map(|bit| with(Action::Across(bit), leaders[mine ^ bit])));
        }
        steps.extend(children.iter().rev().map(with_child(Action::ToChild)));
        Schedule { steps, leaders }
    }

    /// Whether something that is for `rank` must go with this step's letter.
    pub fn leads_to(&self, step: &Step, rank: usize) -> bool {
        let unit = |rank| self.leaders.partition_point(|&leader| leader <= rank) - 1;
        match step.action {
            Action::Across(bit) => unit(step.peer) & bit == unit(rank) & bit,
            Action::ToChild => step.beneath.contains(&rank),
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    /// Runs an all-gather by the schedules, and returns what each rank has and the messages between nodes.
    fn all_gather(nodes: &[usize], wide: bool) -> (Vec<Vec<usize>>, usize) {
        let schedules: Vec<_> =
            (0..nodes.len()).map(|rank| Schedule::new(nodes, rank, wide).steps).collect();
        let mut held: Vec<_> = (0..nodes.len()).map(|rank| vec![rank]).collect();
        let (mut next, mut sent, mut mail, mut crossings) =
            (vec![0; nodes.len()], vec![false; nodes.len()], HashMap::new(), 0);
        for _ in 0..200 {
            for rank in 0..nodes.len() {
                let Some(&Step { action, peer, .. }) = schedules[rank].get(next[rank]) else {
                    continue;
                };
                if !matches!(action, Action::FromChild | Action::FromParent)
                    && !std::mem::replace(&mut sent[rank], true)
                {
                    assert!(mail.insert((rank, peer), held[rank].clone()).is_none());
                    crossings += usize::from(nodes[rank] != nodes[peer]);
                }
                if !matches!(action, Action::ToChild | Action::ToParent) {
                    let Some(theirs) = mail.remove(&(peer, rank)) else { continue };
                    held[rank] = match action {
                        Action::FromParent => theirs,
                        _ if peer < rank => [theirs, held[rank].clone()].concat(),
                        _ => [held[rank].clone(), theirs].concat(),
                    };
                }
                (next[rank], sent[rank]) = (next[rank] + 1, false);
            }
        }
        let most = if wide { 6 } else { 2 } * nodes.len().ilog2() as usize + 4;
        assert!(schedules.iter().all(|steps| steps.len() <= most));
        (held, crossings)
    }

    #[test]
    fn any_placement_gathers_everything_in_order() {
        let mut rng = fastrand::Rng::with_seed(7);
        for size in 1..70 {
            for chance in [0, 10, 50, 100] {
                let mut node = 0;
                let nodes: Vec<_> = (0..size)
                    .map(|_| (node += usize::from(rng.u32(..100) < chance), node).1)
                    .collect();
                for wide in [false, true] {
                    let held = all_gather(&nodes, wide).0;
                    assert!(held.iter().all(|held| held.iter().copied().eq(0..size)), "{nodes:?}");
                }
            }
        }
    }

    #[test]
    fn only_one_rank_of_a_node_uses_the_network() {
        let nodes: Vec<_> = (0..64).map(|rank| rank / 16).collect();
        assert_eq!(all_gather(&nodes, false).1, 4 * 2);
    }
}
