//! What every array can do: say where its elements are, and read them.

use std::any::type_name;
use std::iter::StepBy;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use farspan_fabric::Direction;

use super::Element;
use super::layout::{Layout, Placement};
use crate::region::{Commit, Completion, Group, Region, Remote, Shape};
use crate::team::Round;
use crate::{Op, Result, Team, Wire, access};

/// Read access to a whole array. [`SharedArray`](crate::SharedArray) and
/// [`AtomicArray`](crate::AtomicArray) dereference to it, and [`DistArray::read`](crate::DistArray::read)
/// lends one. An index outside the array panics.
///
/// ```
/// farspan::run_spmd(|team| {
///     let squares = farspan::SharedArray::from_fn(team, farspan::Cyclic(100), |i| i * i)?;
///     assert_eq!(squares.get(9), 81);
///
///     let mut three = [0; 3];
///     squares.read(2, &mut three);
///     assert_eq!(three, [4, 9, 16]);
///     squares.read_strided(0, 10, &mut three);
///     assert_eq!(three, [0, 100, 400]);
///     squares.gather([7, 1, 7], &mut three);
///     assert_eq!(three, [49, 1, 49]);
///     assert_eq!(squares.start_read(98, vec![0; 2]).wait()?, [9604, 9801]);
///
///     assert_eq!(squares.to_local().len(), squares.local_indices().len());
///     assert_eq!(squares.reduce(team, usize::max)?, Some(9801));
///     if let Some(all) = squares.collect(team, 0)? {
///         assert_eq!(all[12], 144);
///     }
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
pub struct View<T> {
    pub(super) placement: Placement,
    pub(super) region: Region,
    pub(super) members: Arc<[usize]>,
    /// Whether every part is reached by plain loads.
    pub(super) all_direct: bool,
    elements: PhantomData<T>,
}

impl<T: Element> View<T> {
    #[track_caller]
    pub(super) fn zeroed(team: &Team, kind: &'static str, layout: Layout) -> Result<Self> {
        const {
            assert!(
                size_of::<T>() > 0 && align_of::<T>() <= 4096,
                "elements need a size, and at most page alignment"
            )
        };
        let placement = Placement::new(layout, team.size());
        let len = placement.indices(team.rank()).len().saturating_mul(size_of::<T>());
        let region = Region::allocate_as(
            team,
            kind,
            type_name::<T>(),
            placement.digest(),
            len,
            Commit::Now,
        )?;
        // Members that disagree about a type can still agree on its name, and bounds checks rest on this.
        let expected = |rank| placement.indices(rank).len() * size_of::<T>();
        if (0..team.size()).any(|rank| region.len_at(rank) != expected(rank)) {
            return Err(team.blame(&format_args!(
                "members of {kind} disagree on the size of {}",
                type_name::<T>()
            )));
        }
        let all_direct = region.parts.iter().all(|part| !part.direct.is_null());
        Ok(View {
            placement,
            region,
            members: team.members().clone(),
            all_direct,
            elements: PhantomData,
        })
    }

    /// `zeroed`, then filled by the owners before anyone can read.
    #[track_caller]
    pub(super) fn from_fn(
        team: &Team,
        kind: &'static str,
        layout: Layout,
        mut value: impl FnMut(usize) -> T,
    ) -> Result<Self> {
        let view = Self::zeroed(team, kind, layout)?;
        // SAFETY: no member has a handle to the array before the meeting below.
        let local = unsafe { &mut *view.local_part() };
        local
            .iter_mut()
            .zip(view.local_indices())
            .for_each(|(element, index)| *element = value(index));
        view.begin(team, kind)?.meet()?;
        Ok(view)
    }

    pub(super) fn local_part(&self) -> *mut [T] {
        let len = self.region.len_at(self.region.rank) / size_of::<T>();
        std::ptr::slice_from_raw_parts_mut(self.region.local().cast(), len)
    }

    #[track_caller]
    pub(super) fn begin<'t>(&self, team: &'t Team, kind: &'static str) -> Result<Round<'t>> {
        team.begin_on(&self.members, kind, type_name::<T>(), self.region.lease.id)
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn element(&self, index: usize) -> Remote<'_> {
        let (rank, offset) = self.placement.locate(index);
        // SAFETY: the placement puts every index inside a part, and parts start on page boundaries.
        unsafe { self.region.at(rank, offset * size_of::<T>()) }
    }

    /// Adds to `group` the transfer of `buffer` to or from every `stride`-th element from `start`.
    ///
    /// # Safety
    /// The buffer must stay valid, and be left alone, until the group is complete.
    #[track_caller]
    pub(super) unsafe fn transfer(
        &self,
        group: &mut Group,
        way: Direction,
        start: usize,
        stride: usize,
        buffer: *mut [T],
    ) {
        let size = size_of::<T>();
        for piece in self.placement.pieces(start, stride, buffer.len()) {
            let [local_stride, remote_stride] =
                [piece.step, piece.stride].map(|step| step.wrapping_mul(size) as isize);
            let (local, shape) = (
                buffer.cast::<T>().wrapping_add(piece.first),
                Shape { size, count: piece.count, local_stride, remote_stride },
            );
            // SAFETY: a piece lies inside its part and inside the buffer, which the caller vouches for.
            unsafe {
                group.add(self.region.at(piece.rank, piece.offset * size), way, local.cast(), shape)
            };
        }
    }

    /// The same, at once. A get needs the buffer to be writable.
    #[track_caller]
    pub(super) unsafe fn transfer_now(
        &self,
        way: Direction,
        start: usize,
        stride: usize,
        buffer: *mut [T],
    ) {
        let mut group = Group::blocking();
        // SAFETY: the group is complete before this returns.
        unsafe { self.transfer(&mut group, way, start, stride, buffer) };
        group.wait();
    }

    #[track_caller]
    pub(super) fn start_transfer(
        &self,
        way: Direction,
        start: usize,
        stride: usize,
        mut buffer: Vec<T>,
    ) -> Op<Vec<T>> {
        let (mut group, elements) = (
            Group::watched(),
            std::ptr::slice_from_raw_parts_mut(buffer.as_mut_ptr(), buffer.len()),
        );
        // SAFETY: the handle owns the buffer until the group is complete, or else gives it to the runtime.
        unsafe { self.transfer(&mut group, way, start, stride, elements) };
        Op::transfer(group.close(), buffer)
    }

    /// The number of elements on all members together.
    pub fn len(&self) -> usize {
        self.placement.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The rank of the member that holds an element.
    #[track_caller]
    pub fn owner(&self, index: usize) -> usize {
        self.placement.locate(index).0
    }

    /// The indices that this locale holds, in order.
    pub fn local_indices(&self) -> StepBy<Range<usize>> {
        self.placement.indices(self.region.rank)
    }

    /// Reads one element.
    #[inline(always)]
    #[track_caller]
    pub fn get(&self, index: usize) -> T {
        let mut value = T::zeroed();
        // SAFETY: the element is in range, and the get is complete when it returns.
        unsafe {
            self.element(index).get((&raw mut value).cast(), size_of::<T>(), Completion::Remote)
        };
        value
    }

    /// Fills `buffer` with the elements from `start` on.
    #[track_caller]
    pub fn read(&self, start: usize, buffer: &mut [T]) {
        self.read_strided(start, 1, buffer);
    }

    /// Fills `buffer` with every `stride`-th element from `start` on.
    #[track_caller]
    pub fn read_strided(&self, start: usize, stride: usize, buffer: &mut [T]) {
        // SAFETY: the buffer is borrowed mutably.
        unsafe { self.transfer_now(Direction::Get, start, stride, buffer) }
    }

    /// Starts a [`read`](Self::read). The handle gives the buffer back.
    #[track_caller]
    pub fn start_read(&self, start: usize, buffer: Vec<T>) -> Op<Vec<T>> {
        self.start_transfer(Direction::Get, start, 1, buffer)
    }

    /// A copy of the elements that this locale holds.
    pub fn to_local(&self) -> Vec<T> {
        let mut copy = bytemuck::zeroed_vec::<T>(self.local_part().len());
        // SAFETY: the copy is as long as the part.
        unsafe {
            access::read(copy.as_mut_ptr().cast(), self.region.local(), size_of_val::<[T]>(&copy))
        };
        copy
    }

    /// Collectively combines all elements, after a barrier. `combine` must be associative and commutative.
    /// An empty array gives `None`.
    #[track_caller]
    pub fn reduce(&self, team: &Team, mut combine: impl FnMut(T, T) -> T) -> Result<Option<T>>
    where
        T: Wire,
    {
        let round = self.begin(team, "reduce")?;
        crate::fence();
        round.meet()?;
        let load = |offset| {
            let mut value = T::zeroed();
            // SAFETY: the offset is inside this locale's part.
            unsafe {
                access::read_unordered(
                    (&raw mut value).cast(),
                    self.local_part().cast::<T>().add(offset).cast(),
                    size_of::<T>(),
                )
            };
            value
        };
        round.fold((0..self.local_part().len()).map(load).reduce(&mut combine), None, combine)
    }

    /// Collectively copies the whole array, in order, to the member `root`, after a barrier.
    #[track_caller]
    pub fn collect(&self, team: &Team, root: usize) -> Result<Option<Vec<T>>> {
        let detail = crate::team::mix(self.region.lease.id, team.check_root(root));
        let round = team.begin_on(&self.members, "collect", type_name::<T>(), detail)?;
        crate::fence();
        round.meet()?;
        let all = (team.rank() == root).then(|| {
            let mut all = crate::os::buffer_for(self.len());
            all.resize(self.len(), T::zeroed());
            self.read(0, &mut all);
            all
        });
        round.meet().map(|_| all)
    }
}
