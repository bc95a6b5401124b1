//! How much memory a job's ranks can use on a node without being killed.

use serde::{Deserialize, Serialize};

use crate::Size;

/// Everything that limits a job's memory on one node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// What the scheduler gave the job here; without a scheduler, what is not in use.
    pub grant: Option<Size>,
    /// The tightest enclosing cgroup.
    pub cgroup: Option<Size>,
    /// What the node really has.
    pub physical: Size,
    /// What the scheduler believes it has, and may hand out: Slurm's RealMemory.
    pub configured: Option<Size>,
}

impl Limits {
    /// The least of the limits, and which one that is.
    pub fn tightest(&self) -> (Size, &'static str) {
        // A scheduler that believes in more memory than there is can fill the node with jobs that
        // are all within their limits, so each may count only on its fraction of what exists.
        let share = match (self.grant.or(self.cgroup), self.configured) {
            (Some(ours), Some(all)) if all > self.physical => self.physical.share(ours.0, all.0),
            _ => self.physical,
        };
        let mut tightest = (share.min(self.physical), "the job's share of physical memory");
        for (limit, name) in [(self.cgroup, "the cgroup limit"), (self.grant, "what the job has")] {
            if let Some(limit) = limit.filter(|limit| *limit <= tightest.0) {
                tightest = (limit, name);
            }
        }
        tightest
    }

    /// What all of the job's ranks on the node can use together.
    ///
    /// The headroom, 64 MiB and 5% but at most 35%, is for page tables, socket buffers, the agent
    /// and the scheduler's own processes.
    pub fn budget(&self) -> Size {
        let limit = self.tightest().0;
        let headroom = (Size::mib(64).0 + limit.0 / 20).min(limit.share(35, 100).0);
        Size::mib(Size(limit.0 - headroom).floor_mib())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mib(mib: u64) -> Option<Size> {
        Some(Size::mib(mib))
    }

    #[test]
    fn offers_four_fifths_of_a_gibibyte_or_more() {
        for grant in [1024, 1500, 4096, 1 << 20] {
            let limits =
                Limits { grant: mib(grant), physical: Size::mib(1 << 21), ..Limits::default() };
            assert!((grant * 8 / 10..grant).contains(&limits.budget().floor_mib()));
        }
    }

    #[test]
    fn a_cgroup_below_the_grant_wins() {
        let physical = Size::mib(8192);
        let limits = Limits { grant: mib(4096), cgroup: mib(3000), physical, configured: None };
        assert_eq!(limits.tightest(), (Size::mib(3000), "the cgroup limit"));
    }

    #[test]
    fn jobs_that_fill_an_overstated_node_fit_in_what_it_has() {
        let physical = Size::mib(7000);
        let half = Limits { grant: mib(4096), cgroup: mib(4096), physical, configured: mib(8192) };
        assert_eq!(half.tightest().0, Size::mib(3500));
        assert!(half.budget().0 * 2 < physical.0);
    }
}
