//! Sample sort: agree on splitters, cut each part by them in place, have each member fetch and sort one
//! range, and write the sorted runs back over the array.

use std::cmp::Ordering;
use std::ops::Range;

use farspan_fabric::Direction;

use super::{DistArray, Element};
use crate::region::{self, Group, Shape};
use crate::team::mix;
use crate::{Result, Team, job};

/// Samples from the whole team, until each member is down to `FEWEST_SAMPLES`.
const SAMPLES: usize = 4096;
const FEWEST_SAMPLES: usize = 64;

/// Arranges the elements at `range` by the splitters that they reach, and notes where each group starts and
/// ends. `reaches` is given an element, its place and a splitter.
fn cut<T, S>(
    part: &mut [T],
    range: Range<usize>,
    splitters: &[S],
    reaches: &impl Fn(&T, usize, &S) -> bool,
    groups: &mut Vec<[usize; 2]>,
) {
    let (lower, [middle, higher @ ..]) = splitters.split_at(splitters.len() / 2) else {
        return groups.push([range.start, range.end]);
    };
    // Swapping every element costs less than a branch that cannot be predicted.
    let mut boundary = range.start;
    for at in range.clone() {
        let stays_low = !reaches(&part[at], at, middle);
        part.swap(boundary, at);
        boundary += usize::from(stays_low);
    }
    cut(part, range.start..boundary, lower, reaches, groups);
    cut(part, boundary..range.end, higher, reaches, groups);
}

impl<T: Element> DistArray<T> {
    /// Collectively sorts the array, keeping its layout. Each member needs room for about one more copy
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
            offsets.map(|at| (local[at], self.0.placement.index_at(team.rank(), at))).unzip();
        let values = self.0.begin(team, "DistArray::sort")?.gather_slices(&values)?;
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
        let (placement, here, mut groups) = (self.0.placement, team.rank(), Vec::new());
        let reaches = |value: &T, at, (splitter, index): &(T, usize)| {
            let order = compare(value, splitter);
            order.is_gt() | (order.is_eq() & (placement.index_at(here, at) >= *index))
        };
        let part = self.local_mut();
        cut(part, 0..part.len(), &splitters, &reaches, &mut groups);
        // An empty array has no splitters.
        groups.resize(team.size(), [0, 0]);
        let mine = team.all_to_all(&groups)?;
        let len: usize = mine.iter().map(|group| group[1] - group[0]).sum();
        let (buffer, _reservation) = region::allocate_private(team, len * size_of::<T>())?;

        let (mut fetch, mut next) = (Group::watched(), buffer.start);
        for rank in team.others().chain([here]) {
            let [start, end] = [0, 1].map(|side| mine[rank][side] * size_of::<T>());
            // SAFETY: the group is inside that member's part, which it leaves alone until the scan, and the
            // buffer has room for all of them.
            unsafe {
                fetch.add(
                    self.0.region.at(rank, start),
                    Direction::Get,
                    next,
                    Shape::contiguous(end - start),
                )
            };
            next = next.wrapping_add(end - start);
        }
        fetch.wait();
        // SAFETY: the buffer is aligned and filled, and any bytes are a value.
        let run = unsafe { std::slice::from_raw_parts_mut(buffer.start.cast(), len) };
        sort(run);

        // From here on others write to this part, so it must not be given back to the program half-way.
        let start =
            team.scan(len, |a, b| a + b).unwrap_or_else(|error| job::fatal(error)).unwrap_or(0);
        // SAFETY: every member has reached the scan, so has fetched its range, and the runs do not overlap.
        unsafe { self.0.transfer_now(Direction::Put, start, 1, run) };
        team.barrier().or_else(|error| job::fatal(error))
    }
}
