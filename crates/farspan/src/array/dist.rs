//! Arrays whose owners use plain slices, and which others reach only in collective phases.

use std::any::type_name;
use std::iter::StepBy;

use std::ops::Range;

use super::{Element, Layout, Updates, View, update};

use crate::team::mix;
use crate::{Result, Team, Wire};

/// An array of which each member has a plain slice. Other members' elements are reached inside
/// [`read`](Self::read) and [`update`](Self::update), which all members enter together and which borrow the
/// array, so nobody can be writing what somebody reads.
///
/// ```
/// use farspan::{Cyclic, DistArray};
///
/// farspan::run_spmd(|team| {
///     let mut counts = DistArray::<u64>::zeroed(team, Cyclic(10))?;
///     counts.update(team, |count, ()| *count += 1, |updates| {
///         for draw in 0..1000 {
///             updates.push(draw % 10, ());
///         }
///     })?;
///     assert!(counts.local().iter().all(|&count| count == 100 * team.size() as u64));
///
///     for (index, count) in counts.iter_mut() {
///         *count = index as u64;
///     }
///     assert_eq!(counts.read(team, |all| all.get(7))?, 7);
///     assert_eq!(counts.reduce(team, |a, b| a + b)?, Some(45));
///     if let Some(all) = counts.collect(team, 0)? {
///         assert_eq!(all.len(), counts.len());
///     }
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
///
/// The slice cannot be changed while others may be reading it:
///
/// ```compile_fail,E0502
/// # fn f(team: &farspan::Team, mut array: farspan::DistArray<u64>) {
/// array.read(team, |_| array.local_mut()[0] = 1);
/// # }
/// ```
///
/// A view does not outlive its phase:
///
/// ```compile_fail
/// # fn f(team: &farspan::Team, array: farspan::DistArray<u64>) {
/// let escaped = array.read(team, |view| view);
/// # }
/// ```
///
/// And the slice cannot be read while updates are being applied to it:
///
/// ```compile_fail,E0502
/// # fn f(team: &farspan::Team, mut array: farspan::DistArray<u64>) {
/// array.update(team, |slot, new| *slot = new, |updates| updates.push(0, array.local()[0]));
/// # }
/// ```
pub struct DistArray<T>(pub(super) View<T>);

impl<T: Element> DistArray<T> {
    /// Collectively allocates an array of zeros.
    #[track_caller]
    pub fn zeroed(team: &Team, layout: Layout) -> Result<Self> {
        View::zeroed(team, "DistArray::zeroed", layout).map(DistArray)
    }

    /// Collectively allocates an array in which the owner of each index has put `value(index)`.
    #[track_caller]
    pub fn from_fn(team: &Team, layout: Layout, value: impl FnMut(usize) -> T) -> Result<Self> {
        View::from_fn(team, "DistArray::from_fn", layout, value).map(DistArray)
    }

    /// The number of elements on all members together.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The rank of the member that holds an element.
    #[track_caller]
    pub fn owner(&self, index: usize) -> usize {
        self.0.owner(index)
    }

    /// The indices of [`local`](Self::local)'s elements.
    pub fn local_indices(&self) -> StepBy<Range<usize>> {
        self.0.local_indices()
    }

    /// This locale's elements.
    pub fn local(&self) -> &[T] {
        // SAFETY: the part is mapped, aligned and initialised. Others write to it only during a sort, which
        // borrows the array mutably.
        unsafe { &*self.0.local_part() }
    }

    /// This locale's elements, to change.
    pub fn local_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `local`; and others read it only during phases, which borrow the array.
        unsafe { &mut *self.0.local_part() }
    }

    /// This locale's elements, each with its index.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.local_indices().zip(self.local())
    }

    /// This locale's elements, each with its index, to change.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut T)> {
        self.local_indices().zip(self.local_mut())
    }

    /// A collective phase in which `body` may read any element, and nobody may change one.
    #[track_caller]
    pub fn read<R>(&self, team: &Team, body: impl FnOnce(&View<T>) -> R) -> Result<R> {
        self.0.begin(team, "DistArray::read")?.meet()?;
        let result = body(&self.0);
        crate::fence();
        self.0.begin(team, "the end of DistArray::read")?.meet().map(|_| result)
    }

    /// A collective phase in which `body` pushes values at any indices, and each owner calls its `apply` on
    /// the element and the value, in no particular order. When it returns, all members' updates have been
    /// applied. They travel in batches, at four bytes each beside the value.
    #[track_caller]
    pub fn update<V: Element, R>(
        &mut self,
        team: &Team,
        apply: impl FnMut(&mut T, V),
        body: impl FnOnce(&mut Updates<'_, V>) -> R,
    ) -> Result<R> {
        let (placement, detail) =
            (self.0.placement, mix(self.0.region.lease.id, size_of::<V>() as u64));
        let round =
            team.begin_on(&self.0.members, "DistArray::update", type_name::<V>(), detail)?;
        update::run(&round, placement, self.local_mut(), apply, body)
    }

    /// Collectively combines all elements. `combine` must be associative and commutative. An empty array
    /// gives `None`.
    #[track_caller]
    pub fn reduce(&self, team: &Team, mut combine: impl FnMut(T, T) -> T) -> Result<Option<T>>
    where
        T: Wire,
    {
        self.0.begin(team, "DistArray::reduce")?.fold(
            self.local().iter().copied().reduce(&mut combine),
            None,
            combine,
        )
    }

    /// Collectively copies the whole array, in order, to the member `root`.
    #[track_caller]
    pub fn collect(&self, team: &Team, root: usize) -> Result<Option<Vec<T>>> {
        self.0.collect(team, root)
    }
}
