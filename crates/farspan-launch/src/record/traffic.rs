//! Who talked to whom in a step, in a table whose size does not depend on the step's.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The most rows, and columns, of the table.
const SIDE: u32 = 128;

/// What a step's ranks counted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// How many consecutive ranks are counted together, under the number of the first.
    pub group: u32,
    /// From, to, operations and bytes.
    pub sent: Vec<(u32, u32, u64, u64)>,
}

/// Adds up counts as they come.
#[derive(Default)]
pub(crate) struct Tally(BTreeMap<(u32, u32), (u64, u64)>);

impl Tally {
    /// Adds counts of a step that has `ranks`, whether or not they have been grouped before.
    pub fn add(&mut self, ranks: u32, sent: impl IntoIterator<Item = (u32, u32, u64, u64)>) {
        let first = |rank: u32| rank - rank % ranks.div_ceil(SIDE);
        for (from, to, operations, bytes) in sent.into_iter().filter(|sent| sent.1 < ranks) {
            let cell = self.0.entry((first(from), first(to))).or_default();
            *cell = (cell.0.saturating_add(operations), cell.1.saturating_add(bytes));
        }
    }

    /// The table, unless nothing was counted.
    pub fn traffic(&self, ranks: u32) -> Option<Traffic> {
        let sent = self.0.iter().map(|(&(from, to), &(count, bytes))| (from, to, count, bytes));
        (!self.0.is_empty()).then(|| Traffic { group: ranks.div_ceil(SIDE), sent: sent.collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_step_is_grouped_and_loses_no_byte() {
        let (ranks, mut all) = (1000, Tally::default());
        for from in 0..ranks {
            let mut own = Tally::default();
            own.add(ranks, (0..ranks + 5).step_by(3).map(|to| (from, to, 1, 8)));
            all.add(ranks, own.traffic(ranks).unwrap().sent);
        }
        let Traffic { group, sent } = all.traffic(ranks).unwrap();
        assert_eq!((group, sent.len()), (8, 125 * 125));
        assert_eq!(sent.iter().map(|sent| sent.3).sum::<u64>(), 1000 * 334 * 8);
    }
}
