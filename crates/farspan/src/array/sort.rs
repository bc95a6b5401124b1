//! Sample sort: agree on splitters, send each element to its range's member, sort there, and write the
//! sorted runs back over the array.

use std::cmp::Ordering;

use farspan_fabric::Direction;

use super::{DistArray, Element};
use crate::team::mix;
use crate::{Result, Team, job};

/// Samples from the whole team, until each member is down to `FEWEST_SAMPLES`.
const SAMPLES: usize = 4096;
const FEWEST_SAMPLES: usize = 64;

impl<T: Element> DistArray<T> {
    /// Collectively sorts the array, keeping its layout. Each member needs room for about two more copies
    /// of its part.
    ///
    /// ```
    /// farspan::run_spmd(|team| {
    ///     let mut array = farspan::DistArray::from_fn(team, farspan::Block(100), |i| 99 - i)?;
    ///     array.sort(team)?;
    ///     assert!(array.iter().all(|(index, &value)| value == index));
    ///     array.sort_by(team, |a, b| b.cmp(a))?;
    ///     assert!(array.iter().all(|(index, &value)| value == 99 - index));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn sort(&mut self, team: &Team) -> Result<()>
    where
        T: Ord,
    {
        self.sort_with(team, T::cmp, <[T]>::sort_unstable)
    }

    /// The same, by a total order that all members agree on. Equal elements may change places.
    #[track_caller]
    pub fn sort_by(&mut self, team: &Team, compare: impl Fn(&T, &T) -> Ordering) -> Result<()> {
        self.sort_with(team, &compare, |run| run.sort_unstable_by(&compare))
    }

    /// One element for each boundary between members. Each comes with its index, which breaks ties, so
    /// that equal elements spread over members too.
    #[track_caller]
    fn splitters(
        &self,
        team: &Team,
        compare: &impl Fn(&T, &T) -> Ordering,
    ) -> Result<Vec<(T, usize)>> {
        let (local, longest) = (self.local(), self.0.placement.indices(0).len().max(1));
        let count = (local.len() * (SAMPLES / team.size()).max(FEWEST_SAMPLES))
            .div_ceil(longest)
            .min(local.len());
        let offsets =
            (0..count).map(|draw| mix(team.rank() as u64, draw as u64) as usize % local.len());
        let (values, indices): (Vec<_>, Vec<_>) =
            offsets.filter_map(|at| Some((local[at], self.local_indices().nth(at)?))).unzip();
        let values = self
            .0
            .begin(team, "DistArray::sort")?
            .gather_slices(&values, None)?
            .unwrap_or_default();
        let mut samples: Vec<_> =
            values.concat().into_iter().zip(team.all_gather_slices(&indices)?.concat()).collect();
        samples.sort_unstable_by(|a, b| compare(&a.0, &b.0).then(a.1.cmp(&b.1)));
        Ok((1..team.size())
            .filter_map(|rank| samples.get(rank * samples.len() / team.size()).copied())
            .collect())
    }

    #[track_caller]
    fn sort_with(
        &mut self,
        team: &Team,
        compare: impl Fn(&T, &T) -> Ordering,
        sort: impl FnOnce(&mut [T]),
    ) -> Result<()> {
        let splitters = self.splitters(team, &compare)?;
        let share = self.local().len() / team.size();
        let mut parts: Vec<Vec<T>> =
            (0..team.size()).map(|_| Vec::with_capacity(share + share / 8)).collect();
        // This member's own part also takes what the others send.
        parts[team.rank()].reserve(self.local().len() + self.local().len() / 8);
        for (index, value) in self.iter() {
            let below = |(splitter, at): &(T, usize)| {
                let order = compare(splitter, value);
                order.is_lt() | (order.is_eq() & (*at <= index))
            };
            parts[splitters.partition_point(below)].push(*value);
        }
        let mut run = std::mem::take(&mut parts[team.rank()]);
        let append = |_, bytes: &[u8]| {
            run.extend(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>))
        };
        self.0
            .begin(team, "DistArray::sort")?
            .swap_parts(|rank| bytemuck::cast_slice(&parts[rank]), append)?;
        drop(parts);
        sort(&mut run);

        // From here on others write to this part, so it must not be given back to the program half-way.
        let start = team
            .scan(run.len(), |a, b| a + b)
            .unwrap_or_else(|error| job::fatal(error))
            .unwrap_or(0);
        // SAFETY: every member is past the scan, so has copied its part out, and the runs do not overlap.
        unsafe { self.0.transfer_now(Direction::Put, start, 1, &mut run[..]) };
        team.barrier().or_else(|error| job::fatal(error))
    }
}
