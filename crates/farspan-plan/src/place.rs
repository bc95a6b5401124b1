//! Decides which node each rank runs on, and what it gets there.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use serde::{Deserialize, Serialize};

use crate::index::{Index, Spare};
use crate::{Bind, Cpu, Gpu, MAX_RANKS, Node, Shape, Size, counted, topology};

/// How a step relates to others on the same nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sharing {
    /// It is alone: ranks divide all there is, and may outnumber the CPUs.
    Whole,
    /// It takes only what it asks for, and nobody else gets that.
    Disjoint,
    /// It is sized like a disjoint step, but runs beside whatever is there.
    Overlap,
}

/// Where every rank of a step runs. Ranks are numbered node by node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// The nodes that have ranks.
    pub nodes: Vec<NodePlan>,
}

/// The ranks on one node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodePlan {
    /// The node's position in the list that was placed on.
    pub index: usize,
    /// All that the step has of the node.
    pub share: Node,
    /// Why the ranks are not tied to their CPUs, if they are not.
    pub unbound: Option<String>,
    /// Its ranks, in order.
    pub ranks: Vec<RankPlan>,
}

/// What one rank gets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankPlan {
    /// Its number in the step.
    pub rank: u32,
    /// Its CPUs.
    pub cpus: Vec<u32>,
    /// Its GPUs.
    pub gpus: Vec<String>,
    /// The memory that it can safely use.
    pub memory: Size,
}

/// Why a step does not fit, with both numbers.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unfit(pub String);

impl Plan {
    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.nodes.iter().map(|node| node.ranks.len() as u32).sum()
    }
}

/// Places `shape` on nodes that nothing else is using.
///
/// `tasks` is the number of ranks when the shape gives no count at all.
pub fn place(
    shape: &Shape,
    tasks: Option<u32>,
    nodes: &[Node],
    sharing: Sharing,
) -> Result<Plan, Unfit> {
    let all: Vec<usize> = (0..nodes.len()).collect();
    Placer { shape, sharing, all: nodes, free: nodes }.place(tasks, Eligible::Listed(all))
}

/// The nodes that a step may go on.
pub(crate) enum Eligible<'a> {
    Listed(Vec<usize>),
    /// All that an index of the free nodes has, which are so many.
    Indexed(&'a Index, usize),
}

pub(crate) struct Placer<'a> {
    pub shape: &'a Shape,
    pub sharing: Sharing,
    /// The nodes when empty, which is what proportions refer to.
    pub all: &'a [Node],
    pub free: &'a [Node],
}

impl Placer<'_> {
    pub fn place(&self, tasks: Option<u32>, eligible: Eligible) -> Result<Plan, Unfit> {
        let shape = self.shape;
        shape.check().map_err(Unfit)?;
        let available = match &eligible {
            Eligible::Listed(nodes) => nodes.len() as u32,
            Eligible::Indexed(_, count) => *count as u32,
        };
        let exact_nodes = shape.node_count();
        if let Some(nodes) = exact_nodes.or(Some(1)).filter(|&nodes| nodes > available) {
            let asked = counted(nodes, "node");
            return Err(Unfit(format!("this needs {asked}, but the job has {available}")));
        }
        let ranks = shape.ranks.unwrap_or_else(|| match (exact_nodes, shape.ranks_per_node) {
            (None, None) => tasks.unwrap_or(available),
            (nodes, each) => nodes.unwrap_or(available).saturating_mul(each.unwrap_or(1)),
        });
        if ranks > MAX_RANKS {
            return Err(Unfit(format!("this needs {ranks} ranks, and the limit is {MAX_RANKS}")));
        }
        // With no count of ranks to say otherwise, "one per node" means every node.
        let every_node =
            shape.ranks.is_none() && (tasks.is_none() || shape.ranks_per_node.is_some());
        let exact_nodes = exact_nodes.or(every_node.then_some(available));

        let chosen = self.roomiest(eligible, exact_nodes.unwrap_or(ranks) as usize);
        let total: u64 = chosen.iter().map(|&(_, room)| u64::from(room)).sum();
        let left_out = exact_nodes.is_some() && chosen.iter().any(|&(_, room)| room == 0);
        if total < u64::from(ranks) || left_out {
            return Err(Unfit(self.explain(ranks, &chosen)));
        }

        let (mut next, mut nodes) = (0, Vec::new());
        for (&(index, _), count) in chosen.iter().zip(self.spread(ranks, &chosen)) {
            if count > 0 {
                nodes.push(self.divide(index, next, count as usize));
                next += count;
            }
        }
        Ok(Plan { nodes })
    }

    /// Up to `wanted` nodes in order, each with its room.
    fn roomiest(&self, eligible: Eligible, wanted: usize) -> Vec<(usize, u32)> {
        let room = |index| self.room(Spare::of(&self.free[index]), |cpus| self.memory(index, cpus));
        let mut nodes = match eligible {
            Eligible::Listed(mut nodes) => {
                nodes.sort_by_cached_key(|&at| (Reverse((room(at), self.free[at].cpus.len())), at));
                nodes.truncate(wanted);
                nodes
            }
            Eligible::Indexed(index, _) => {
                let least_memory = |cpus| self.stated_memory(cpus).unwrap_or_default();
                index.roomiest(room, |spare| self.room(spare, least_memory)).take(wanted).collect()
            }
        };
        nodes.sort_unstable();
        nodes.into_iter().map(|index| (index, room(index))).collect()
    }

    fn cpus_each(&self) -> u32 {
        self.shape.cpus_per_rank.unwrap_or(1)
    }

    fn may_share_cpus(&self) -> bool {
        self.sharing != Sharing::Disjoint && self.shape.cpus_per_rank.is_none()
    }

    /// The memory that ranks with so many CPUs take, if that is the same on every node.
    fn stated_memory(&self, cpus: u64) -> Option<Size> {
        match (self.shape.mem, self.shape.mem_per_cpu) {
            (Some(Size(0)), _) | (_, Some(Size(0))) => None,
            (mem, each) => mem.or(each.map(|each| each.share(cpus, 1))),
        }
    }

    /// The memory that ranks with so many CPUs take on a node.
    fn memory(&self, index: usize, cpus: u64) -> Size {
        let node = &self.all[index];
        let wants_all = self.shape.mem.or(self.shape.mem_per_cpu).is_some();
        match self.stated_memory(cpus) {
            Some(stated) => stated,
            None if wants_all || self.sharing == Sharing::Whole => node.memory,
            None => node.memory.share(cpus, node.cpus.len() as u64).min(node.memory),
        }
    }

    /// The most ranks that there is room for, given the `memory` that so many CPUs take.
    fn room(&self, free: Spare, memory: impl Fn(u64) -> Size) -> u32 {
        let mut room = self.shape.ranks_per_node.unwrap_or(MAX_RANKS);
        if !self.may_share_cpus() {
            room = room.min(free.cpus as u32 / self.cpus_each());
        }
        if let Some(each) = self.shape.gpus_per_rank.filter(|&each| each > 0) {
            room = room.min(free.gpus as u32 / each);
        }
        let fits =
            |ranks: u32| memory(u64::from(ranks) * u64::from(self.cpus_each())) <= free.memory;
        let mut known = 0;
        while known < room {
            let middle = (known + room).div_ceil(2);
            if fits(middle) { known = middle } else { room = middle - 1 }
        }
        room
    }

    /// Ranks per node: as even as the CPUs allow, and past that in proportion to them.
    fn spread(&self, ranks: u32, chosen: &[(usize, u32)]) -> Vec<u32> {
        let mut counts = vec![0; chosen.len()];
        let gpus = |index: usize| self.free[index].gpus.len() as u32;
        // As many ranks as GPUs are meant to have one each.
        let by_gpus = self.sharing == Sharing::Whole
            && chosen.iter().map(|&(index, _)| gpus(index)).sum::<u32>() == ranks
            && chosen.iter().all(|&(index, _)| gpus(index) > 0);
        let turn = |position: usize, count: u32| {
            let (index, room) = chosen[position];
            let slots = (self.free[index].cpus.len() as u32 / self.cpus_each()).max(1);
            let shares_gpu = by_gpus && count >= gpus(index);
            (count < room).then_some(Reverse((count / slots, shares_gpu, count % slots, position)))
        };
        let mut turns: BinaryHeap<_> = (0..chosen.len()).filter_map(|at| turn(at, 0)).collect();
        for _ in 0..ranks {
            let Some(Reverse((.., position))) = turns.pop() else { break };
            counts[position] += 1;
            turns.extend(turn(position, counts[position]));
        }
        counts
    }

    fn divide(&self, index: usize, first_rank: u32, count: usize) -> NodePlan {
        let (all, free, whole) =
            (&self.all[index], &self.free[index], self.sharing == Sharing::Whole);
        let crowded = count > free.cpus.len();
        let cpus_each = match self.shape.cpus_per_rank {
            None if whole => topology::even_share(&free.cpus, count).max(1),
            asked => asked.unwrap_or(1) as usize,
        };
        let gpus_each = match self.shape.gpus_per_rank {
            None if whole && !free.gpus.is_empty() => (free.gpus.len() / count).max(1),
            asked => asked.unwrap_or(0) as usize,
        };
        let cpus = match crowded {
            true => free.cpus.iter().cycle().take(count).map(|&cpu| vec![cpu]).collect(),
            false => Self::take_cpus(free, count, cpus_each, gpus_each),
        };
        let gpus = topology::assign_gpus(&free.gpus, &cpus, gpus_each);

        let memory = self.memory(index, (count * cpus_each) as u64).min(free.memory);
        let usable = all.usable.share(memory.0, all.memory.0);
        let share = Node {
            name: all.name.clone(),
            cpus: sorted_set(cpus.iter().flatten().copied()),
            bindable: all.bindable,
            gpus: sorted_set(gpus.iter().flatten().cloned()),
            memory,
            usable,
            usable_each: all.usable_each,
        };
        let each = Size(usable.0 / count as u64 / 4096 * 4096);
        let rank = |((rank, cpus), gpus): ((u32, Vec<Cpu>), Vec<Gpu>)| RankPlan {
            rank,
            cpus: sorted_set(cpus.iter().map(|cpu| cpu.id)),
            gpus: gpus.into_iter().map(|gpu| gpu.id).collect(),
            memory: all.usable_each.map_or(each, |most| each.min(most)),
        };
        let unbound = match self.shape.bind {
            Bind::None => Some("binding is turned off".into()),
            _ if crowded => {
                Some(format!("{count} ranks share {}", counted(free.cpus.len(), "CPU")))
            }
            _ if self.sharing == Sharing::Overlap => Some("the step overlaps others".into()),
            _ if !all.bindable => Some("which CPUs are the job's own is not known".into()),
            _ => None,
        };
        let ranks = (first_rank..).zip(cpus).zip(gpus).map(rank).collect();
        NodePlan { index, share, unbound, ranks }
    }

    fn take_cpus(node: &Node, count: usize, cpus_each: usize, gpus_each: usize) -> Vec<Vec<Cpu>> {
        let (mut cpus, mut gpus) = (node.cpus.clone(), node.gpus.clone());
        let take = |_| {
            let taken = topology::take_cpus(&mut cpus, cpus_each, &gpus, gpus_each);
            let near = topology::assign_gpus(
                &gpus,
                std::slice::from_ref(&taken),
                gpus_each.min(gpus.len()),
            );
            gpus.retain(|gpu| !near[0].contains(gpu));
            taken
        };
        let mut ranks: Vec<Vec<Cpu>> = (0..count).map(take).collect();
        ranks.sort_unstable();
        ranks
    }

    fn explain(&self, ranks: u32, chosen: &[(usize, u32)]) -> String {
        let nodes = || chosen.iter().map(|&(index, _)| &self.free[index]);
        let there = match chosen {
            [(index, _)] => format!("on {}", self.free[*index].name),
            _ => format!("on {} nodes", chosen.len()),
        };
        let asked = counted(ranks, "rank");
        let cpus = u64::from(ranks) * u64::from(self.cpus_each());
        let gpus = u64::from(ranks) * u64::from(self.shape.gpus_per_rank.unwrap_or(0));
        let have_cpus = nodes().map(|node| node.cpus.len() as u64).sum::<u64>();
        let have_gpus = nodes().map(|node| node.gpus.len() as u64).sum::<u64>();
        if cpus > have_cpus && !self.may_share_cpus() {
            let cpus = counted(cpus, "CPU");
            return format!("this needs {cpus} for {asked}, but the job has {have_cpus} {there}");
        }
        if gpus > have_gpus {
            let gpus = counted(gpus, "GPU");
            return format!("this needs {gpus} for {asked}, but the job has {have_gpus} {there}");
        }
        // The totals suffice, so some node cannot take its part.
        let part = ranks.div_ceil(chosen.len() as u32);
        let &(index, _) = chosen.iter().min_by_key(|&&(_, room)| room).unwrap_or(&chosen[0]);
        let (node, cpus) = (&self.free[index], u64::from(part) * u64::from(self.cpus_each()));
        let gpus = u64::from(part) * u64::from(self.shape.gpus_per_rank.unwrap_or(0));
        let (needs, has) = if self.memory(index, cpus) > node.memory {
            (format!("{} of memory", self.memory(index, cpus)), node.memory.to_string())
        } else if gpus > node.gpus.len() as u64 {
            (counted(gpus, "GPU"), node.gpus.len().to_string())
        } else {
            (counted(cpus, "CPU"), node.cpus.len().to_string())
        };
        format!(
            "this needs {needs} for {} on {}, but the job has {has} there",
            counted(part, "rank"),
            node.name
        )
    }
}

fn sorted_set<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<T> = items.collect();
    items.sort_unstable();
    items.dedup();
    items
}
