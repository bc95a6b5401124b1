//! Finds the roomiest of many nodes without looking at each.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::{Node, Size};

/// What a node has free, or the most of each that any of several has.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Spare {
    pub cpus: usize,
    pub gpus: usize,
    pub memory: Size,
}

impl Spare {
    pub fn of(node: &Node) -> Self {
        Self { cpus: node.cpus.len(), gpus: node.gpus.len(), memory: node.memory }
    }

    fn most(self, other: Self) -> Self {
        Self {
            cpus: self.cpus.max(other.cpus),
            gpus: self.gpus.max(other.gpus),
            memory: self.memory.max(other.memory),
        }
    }
}

/// A binary tree whose leaves are the nodes, in order. Entry `i` has `2i` and `2i + 1` beneath it.
#[derive(Debug, Clone)]
pub(crate) struct Index(Vec<Option<Spare>>);

impl Index {
    pub fn new(nodes: &[Node]) -> Self {
        let mut index = Self(vec![None; 2 * nodes.len().next_power_of_two()]);
        nodes.iter().enumerate().for_each(|(at, node)| index.set(at, Some(Spare::of(node))));
        index
    }

    fn leaves(&self) -> usize {
        self.0.len() / 2
    }

    /// With `None`, the node is not found.
    pub fn set(&mut self, node: usize, spare: Option<Spare>) {
        let mut at = self.leaves() + node;
        self.0[at] = spare;
        while at > 1 {
            at /= 2;
            self.0[at] = self.0[2 * at..][..2].iter().flatten().copied().reduce(Spare::most);
        }
    }

    /// The nodes by falling room, then by falling free CPUs, and then in order.
    ///
    /// `room` is that of a node, and `at_most` must be no less for any node that has no more spare.
    pub fn roomiest(
        &self,
        room: impl Fn(usize) -> u32,
        at_most: impl Fn(Spare) -> u32,
    ) -> impl Iterator<Item = usize> {
        let leaves = self.leaves();
        let entry = move |at: usize| {
            let spare = self.0[at]?;
            let first = (at << (leaves.ilog2() - at.ilog2())) - leaves;
            let room = if at < leaves { at_most(spare) } else { room(first) };
            Some((room, spare.cpus, Reverse(first), at))
        };
        let mut open: BinaryHeap<_> = entry(1).into_iter().collect();
        std::iter::from_fn(move || {
            loop {
                match open.pop()? {
                    (.., at) if at < leaves => open.extend((2 * at..2 * at + 2).filter_map(&entry)),
                    (.., Reverse(node), _) => return Some(node),
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn one_of_many_nodes_is_found_by_looking_at_two() {
        let node = |cpus| Node {
            name: String::new(),
            cpus: Node::anonymous_cpus(cpus),
            bindable: false,
            gpus: Vec::new(),
            memory: Size(1),
            usable: Size(1),
            usable_each: None,
        };
        let nodes: Vec<Node> = (0..10_000).map(|at| node(if at < 7000 { 1 } else { 2 })).collect();
        let (index, looks) = (Index::new(&nodes), Cell::new(0));
        let room = |at: usize| {
            looks.set(looks.get() + 1);
            nodes[at].cpus.len() as u32
        };
        assert_eq!(index.roomiest(room, |spare| spare.cpus as u32).next(), Some(7000));
        assert_eq!(looks.get(), 2);
    }
}
