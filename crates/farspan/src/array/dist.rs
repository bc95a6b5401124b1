//! Arrays whose owners use plain slices, and which others reach only in collective phases.

use std::any::type_name;
use std::iter::StepBy;
use std::marker::PhantomData;
use std::ops::Range;

use super::layout::Placement;
use super::{Element, Layout, View};
use crate::team::exchange::Lanes;
use crate::team::mix;
use crate::{Result, Team, Wire, access};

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
/// # farspan::Result::Ok(())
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

/// Takes the updates of a [`DistArray::update`]. [`DistArray`] has an example.
pub struct Updates<'p, V> {
    placement: Placement,
    /// The bytes of an offset: 4, unless a part has more elements than that can count.
    width: usize,
    lanes: Lanes<'p>,
    values: PhantomData<fn(V)>,
}

impl<V: Element> Updates<'_, V> {
    /// Has the owner of `index` apply `value` to that element, some time before the phase ends. An index
    /// outside the array panics.
    #[inline(always)]
    #[track_caller]
    pub fn push(&mut self, index: usize, value: V) {
        let ((rank, offset), width) = (self.placement.locate(index), self.width);
        // SAFETY: an index's owner is a member, and the phase's reach is a wide offset and a value.
        unsafe {
            self.lanes.push(rank, |to| {
                to.cast::<[u8; 8]>().write((offset as u64).to_le_bytes());
                to.add(width).cast::<V>().write_unaligned(value);
                width + size_of::<V>()
            });
        }
    }
}

/// Applies a batch whose offsets have `WIDTH` bytes.
fn apply_batch<T, V: Element, const WIDTH: usize>(
    local: &mut [T],
    batch: &[u8],
    apply: &mut impl FnMut(&mut T, V),
) {
    let size = WIDTH + size_of::<V>();
    let offset_in = |item: &[u8]| {
        let mut bytes = [0; 8];
        bytes[..WIDTH].copy_from_slice(&item[..WIDTH]);
        u64::from_le_bytes(bytes) as usize
    };
    let start = local.as_ptr();
    let mut apply_item = |item: &[u8]| {
        apply(&mut local[offset_in(item)], bytemuck::pod_read_unaligned(&item[WIDTH..]))
    };
    let ahead = batch.get(access::LOOKAHEAD * size..).unwrap_or_default();
    let (most, rest) = batch.split_at(ahead.len());
    for (item, later) in most.chunks_exact(size).zip(ahead.chunks_exact(size)) {
        access::prefetch(start.wrapping_add(offset_in(later)));
        apply_item(item);
    }
    rest.chunks_exact(size).for_each(apply_item);
}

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
        mut apply: impl FnMut(&mut T, V),
        body: impl FnOnce(&mut Updates<'_, V>) -> R,
    ) -> Result<R> {
        let (placement, detail) =
            (self.0.placement, mix(self.0.region.lease.id, size_of::<V>() as u64));
        let round =
            team.begin_on(&self.0.members, "DistArray::update", type_name::<V>(), detail)?;
        let wide = placement.indices(0).len() > u32::MAX as usize;
        let local = self.local_mut();
        let mut apply_any = |batch: &[u8]| {
            (if wide { apply_batch::<T, V, 8> } else { apply_batch::<T, V, 4> })(
                local, batch, &mut apply,
            );
            Ok(())
        };
        Lanes::run(&round, 8 + size_of::<V>(), &mut apply_any, |lanes| {
            let mut updates =
                Updates { placement, width: if wide { 8 } else { 4 }, lanes, values: PhantomData };
            let result = body(&mut updates);
            (updates.lanes, result)
        })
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
