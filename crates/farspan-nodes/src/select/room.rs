//! Finds the started nodes that may have room for a job, 64 at a time.
//!
//! On a large, busy cluster most nodes have a little to spare and few have enough, so looking at
//! each would dominate a replay. Nodes are indexed by the powers of two that their free CPUs and
//! memory reach.

use std::ops::Range;

use crate::job::Share;

pub(super) struct Room {
    cpus: Levels,
    memory: Levels,
}

impl Room {
    pub fn new(nodes: usize) -> Self {
        Self { cpus: Levels::new(nodes), memory: Levels::new(nodes) }
    }

    /// Records what `node` has free; `None` if it is not started.
    pub fn set(&mut self, node: usize, free: Option<Share>) {
        self.cpus.set(node, free.map_or(0, |free| free.cpus.into()));
        self.memory.set(node, free.map_or(0, |free| free.mib));
    }

    /// In order, all of `nodes` that have `need` free, and some that have more than half of it.
    pub fn candidates(&self, nodes: Range<usize>, need: Share) -> impl Iterator<Item = usize> {
        let (cpus, memory) = (self.cpus.reaching(need.cpus.into()), self.memory.reaching(need.mib));
        let in_word = move |word: usize| {
            let bits = Some(cpus[word] & memory[word]).filter(|&bits| bits != 0);
            let rests = std::iter::successors(bits, |bits| {
                Some(bits & (bits - 1)).filter(|&rest| rest != 0)
            });
            rests.map(move |rest| word * 64 + rest.trailing_zeros() as usize)
        };
        (nodes.start / 64..nodes.end.div_ceil(64))
            .flat_map(in_word)
            .filter(move |node| nodes.contains(node))
    }
}

/// For each power of two, a bit for each node whose amount is at least that.
struct Levels {
    bits: Vec<Vec<u64>>,
    /// How many levels each node is in.
    heights: Vec<u8>,
}

impl Levels {
    fn new(nodes: usize) -> Self {
        let levels = crate::LARGEST_NODE_MIB.ilog2() as usize + 1;
        Self { bits: vec![vec![0; nodes.div_ceil(64)]; levels], heights: vec![0; nodes] }
    }

    fn set(&mut self, node: usize, amount: u64) {
        let new = amount.checked_ilog2().map_or(0, |log| log as u8 + 1);
        let old = std::mem::replace(&mut self.heights[node], new);
        for level in &mut self.bits[old.min(new).into()..old.max(new).into()] {
            level[node / 64] ^= 1 << (node % 64);
        }
    }

    fn reaching(&self, amount: u64) -> &[u64] {
        &self.bits[amount.max(1).ilog2() as usize]
    }
}
