//! Requests, allocations, placement and memory budgets, without I/O.

pub mod budget;
pub mod hostfile;
pub mod hostlist;
mod index;
mod ledger;
mod node;
mod place;
mod request;
mod size;
pub mod time;
mod topology;

pub use ledger::Ledger;
pub use node::{Allocation, Cpu, Gpu, Grant, Node};
pub use place::{NodePlan, Plan, RankPlan, Sharing, Unfit, place};
pub use request::{Bind, MAX_RANKS, Request, Shape};
pub use size::Size;

/// A value that could not be read, with what was wrong and what is accepted.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{value:?} is not a valid {kind}: {problem}")]
pub struct BadValue {
    kind: &'static str,
    value: String,
    problem: String,
}

impl BadValue {
    /// Says that `value` is not a valid `kind`. A long value is shortened.
    pub fn new(kind: &'static str, value: &str, problem: impl Into<String>) -> Self {
        let mut shown: String = value.chars().take(80).collect();
        if shown.len() < value.len() {
            shown.push_str("...");
        }
        Self { kind, value: shown, problem: problem.into() }
    }
}

/// `count` with `noun` in the singular or the plural: "1 node", "2 nodes".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
