//! The two percentages that make it safe to configure more memory than a machine has.

use super::Sizing;
use crate::config::{Cluster, Group};
use crate::error::Result;

/// Below this, jobs would get so little of their requests that the plan is a mistake.
const LEAST_PERCENT: u32 = 10;

/// A step between neighbouring nodes' own percentages that is worth telling about.
const DRAG_POINTS: u32 = 5;

/// `allowed_percent` never exceeds `register_percent`, so a node that has less than was assumed
/// is drained rather than overcommitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Guard {
    /// `node_reg_mem_percent`.
    pub register_percent: u32,
    /// `AllowedRAMSpace`.
    pub allowed_percent: u32,
}

impl Guard {
    pub fn of(configured_mib: u64, schedulable_mib: u64, real_mib: u64, reserve_mib: u64) -> Self {
        // One point spare, so that a new kernel or image does not drain the fleet.
        let register = (real_mib * 100 / configured_mib).saturating_sub(1).min(100);
        let allowed = (real_mib.saturating_sub(reserve_mib) * 100 / schedulable_mib).min(register);
        Self { register_percent: register as u32, allowed_percent: allowed as u32 }
    }

    fn and(self, other: Self) -> Self {
        Self {
            register_percent: self.register_percent.min(other.register_percent),
            allowed_percent: self.allowed_percent.min(other.allowed_percent),
        }
    }

    /// Keeps what nodes of unknown size may be relying on: neither percentage rises for them.
    pub(super) fn sparing_unknown(self, cluster: &Cluster) -> Self {
        let unknown = cluster.groups.iter().filter(|group| group.real.is_none());
        let present = |group: &Group| Self {
            register_percent: cluster.register_percent.unwrap_or(if group.cloud {
                90.0
            } else {
                100.0
            }) as u32,
            allowed_percent: group.allowed_percent.unwrap_or(100.0) as u32,
        };
        unknown.map(present).fold(self, Self::and)
    }
}

impl Sizing {
    pub(super) fn guard(self, group: &Group) -> Option<Guard> {
        Some(Guard::of(
            group.configured_mib,
            group.schedulable_mib(),
            group.real?.mib,
            self.reserve_mib,
        ))
    }

    /// The guard that suits all of `groups`. If a few hold the rest back, a note says so and offers `remedy`.
    pub(super) fn shared_guard<'a>(
        self,
        groups: impl IntoIterator<Item = &'a Group>,
        remedy: &str,
        notes: &mut Vec<String>,
    ) -> Result<Guard> {
        let mut each: Vec<_> =
            groups.into_iter().filter_map(|group| Some((self.guard(group)?, group))).collect();
        each.sort_by_key(|(guard, _)| guard.allowed_percent);
        let tiny = |(guard, group): &&(Guard, &Group)| {
            guard.allowed_percent < LEAST_PERCENT
                || group.real.is_some_and(|real| real.mib <= self.reserve_mib)
        };
        if let Some((_, group)) = each.iter().find(tiny) {
            return Err(crate::Error(format!(
                "a reserve of {} MiB leaves next to nothing for jobs on {}; lower --reserve or drop that type",
                self.reserve_mib,
                label(group)
            )));
        }
        let step = |index: usize| each[index].0.allowed_percent - each[index - 1].0.allowed_percent;
        if let Some(split) = (1..each.len())
            .max_by_key(|&index| step(index))
            .filter(|&index| step(index) >= DRAG_POINTS)
        {
            let mut small: Vec<_> = each[..split].iter().map(|(_, group)| label(group)).collect();
            small.dedup();
            notes.push(format!(
                "Because of {}, AllowedRAMSpace is {} where the other nodes could have {}. Drop the small \
                 types, lower --reserve, or {remedy}.",
                small.join(" and "), each[0].0.allowed_percent, each[split].0.allowed_percent
            ));
        }
        let unguarded = Guard { register_percent: 100, allowed_percent: 100 };
        Ok(each.iter().map(|(guard, _)| *guard).fold(unguarded, Guard::and))
    }
}

fn label(group: &Group) -> String {
    if group.types.is_empty() { group.names.clone() } else { group.types.join("/") }
}
