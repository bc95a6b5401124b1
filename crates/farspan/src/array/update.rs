//! The update phase of a distributed array: noting updates, sorting them by owner, and applying them.
//!
//! Applying waits for memory and sorting does not, so they take turns, a few updates at a time. The cache
//! misses of the one then pass during the other, and during the program's own work.

use std::collections::VecDeque;
use std::marker::PhantomData;

use super::Element;
use super::layout::{self, Placement};
use crate::team::Round;
use crate::team::bins::{ABREAST, Bins};
use crate::team::courier::{Courier, Sink};
use crate::{Result, access};

/// How many updates ahead their elements are prefetched.
const LOOKAHEAD: usize = 3 * ABREAST;
/// The batches that may wait for their turn.
const BACKLOG: usize = 16;

type Note<V> = (usize, V);

/// Takes the updates of a [`DistArray::update`](crate::DistArray::update), whose type has an example.
pub struct Updates<'p, V> {
    // A push only notes the update. These few fields stay in registers, which makes that nearly free.
    len: usize,
    next: *mut Note<V>,
    end: *mut Note<V>,
    phase: Box<dyn Turns<V> + 'p>,
}

impl<V: Element> Updates<'_, V> {
    /// Has the owner of `index` apply `value` to that element, some time before the phase ends. An index
    /// outside the array panics.
    #[inline(always)]
    #[track_caller]
    pub fn push(&mut self, index: usize, value: V) {
        if index >= self.len {
            layout::out_of_range(index, self.len);
        }
        let note = self.next;
        self.next = note.wrapping_add(1);
        // SAFETY: the notes are filled in order and started afresh when full, so there is room for one more.
        unsafe {
            note.write((index, value));
            if self.next == self.end {
                // First, in case applying an update panics.
                self.next = self.end.sub(ABREAST);
                self.phase.turn(&*self.next.cast());
            }
        }
    }
}

/// A phase, whatever its element type and its way of applying updates.
trait Turns<V> {
    /// Sorts these updates, and applies as many.
    ///
    /// # Safety
    /// The indices must be in range.
    unsafe fn turn(&mut self, notes: &[Note<V>; ABREAST]);

    /// Sorts the last updates, and ends the phase.
    ///
    /// # Safety
    /// The indices must be in range.
    unsafe fn finish(self: Box<Self>, notes: &[Note<V>]) -> Result<()>;
}

/// Applies batches of items: an offset of `WIDTH` bytes, then the value.
struct Applier<'a, T, V, F, const WIDTH: usize> {
    local: &'a mut [T],
    apply: F,
    /// The batch in hand, and how many of its bytes have been applied.
    batch: Vec<u8>,
    done: usize,
    backlog: VecDeque<Vec<u8>>,
    values: PhantomData<V>,
}

impl<T, V: Element, F: FnMut(&mut T, V), const WIDTH: usize> Applier<'_, T, V, F, WIDTH> {
    const SIZE: usize = WIDTH + size_of::<V>();

    #[inline(always)]
    fn offset_in(item: &[u8]) -> usize {
        let mut bytes = [0; 8];
        bytes[..WIDTH].copy_from_slice(&item[..WIDTH]);
        u64::from_le_bytes(bytes) as usize
    }

    #[inline(always)]
    fn apply_all(local: &mut [T], apply: &mut F, items: &[u8]) {
        for item in items.chunks_exact(Self::SIZE) {
            apply(&mut local[Self::offset_in(item)], bytemuck::pod_read_unaligned(&item[WIDTH..]));
        }
    }

    /// Applies a few items. Returns false if that was the end of the batch in hand.
    #[inline(always)]
    fn step(&mut self) -> bool {
        let Some(items) = self.batch.get(self.done..self.done + (LOOKAHEAD + ABREAST) * Self::SIZE)
        else {
            self.next_batch();
            return false;
        };
        self.done += ABREAST * Self::SIZE;
        Self::apply_all(self.local, &mut self.apply, &items[..ABREAST * Self::SIZE]);
        for item in items[LOOKAHEAD * Self::SIZE..].chunks_exact(Self::SIZE) {
            access::prefetch(self.local.as_ptr().wrapping_add(Self::offset_in(item)));
        }
        true
    }

    #[inline(never)]
    fn next_batch(&mut self) {
        let batch =
            std::mem::replace(&mut self.batch, self.backlog.pop_front().unwrap_or_default());
        Self::apply_all(self.local, &mut self.apply, &batch[std::mem::take(&mut self.done)..]);
    }

    #[inline(never)]
    fn finish_batch(&mut self) {
        while self.step() {}
    }
}

impl<T, V: Element, F: FnMut(&mut T, V), const WIDTH: usize> Sink for Applier<'_, T, V, F, WIDTH> {
    fn take(&mut self, batch: Vec<u8>) -> Result<()> {
        self.backlog.push_back(batch);
        if self.backlog.len() > BACKLOG {
            self.finish_batch();
        }
        Ok(())
    }

    fn catch_up(&mut self) {
        while !self.batch.is_empty() || !self.backlog.is_empty() {
            self.finish_batch();
        }
    }
}

struct Phase<'p, T, V, F, const WIDTH: usize> {
    placement: Placement,
    bins: Bins,
    courier: Courier<'p>,
    applier: Applier<'p, T, V, F, WIDTH>,
}

impl<T, V: Element, F: FnMut(&mut T, V), const WIDTH: usize> Phase<'_, T, V, F, WIDTH> {
    /// # Safety
    /// The indices must be in range, and `N` at most `ABREAST`.
    #[inline(always)]
    unsafe fn sort<const N: usize>(&mut self, placement: Placement, notes: &[Note<V>; N]) {
        // SAFETY: an index's owner is a member, the bins are for such items, and none is left full.
        let any_full = unsafe {
            self.bins.push::<N, _>(
                WIDTH + size_of::<V>(),
                #[inline(always)]
                |k| placement.locate_within(notes[k].0),
                #[inline(always)]
                |k, offset, to| {
                    to.copy_from_nonoverlapping((offset as u64).to_le_bytes().as_ptr(), WIDTH);
                    to.add(WIDTH).cast::<V>().write_unaligned(notes[k].1);
                },
            )
        };
        if any_full {
            self.ship_full(notes);
        }
    }

    #[cold]
    #[inline(never)]
    fn ship_full(&mut self, notes: &[Note<V>]) {
        // All are emptied first, in case applying an update panics.
        let mut full = Vec::new();
        for (rank, _) in notes.iter().map(|note| self.placement.locate_within(note.0)) {
            if self.bins.is_full(rank) {
                full.push((rank, self.bins.take(rank)));
            }
        }
        for (rank, batch) in full {
            self.courier.ship(rank, batch, &mut self.applier);
        }
    }
}

impl<T, V: Element, F: FnMut(&mut T, V), const WIDTH: usize> Turns<V>
    for Phase<'_, T, V, F, WIDTH>
{
    unsafe fn turn(&mut self, notes: &[Note<V>; ABREAST]) {
        // SAFETY: passed on to the caller.
        self.placement.specialized(
            #[inline(always)]
            |placement| unsafe { self.sort(placement, notes) },
        );
        self.applier.step();
    }

    unsafe fn finish(mut self: Box<Self>, notes: &[Note<V>]) -> Result<()> {
        for note in notes {
            // SAFETY: passed on to the caller.
            unsafe { self.sort(self.placement, std::array::from_ref(note)) };
        }
        self.courier.finish(&mut self.bins, &mut self.applier)
    }
}

fn begin<'p, T, V: Element, const WIDTH: usize>(
    courier: Courier<'p>,
    placement: Placement,
    local: &'p mut [T],
    apply: impl FnMut(&mut T, V) + 'p,
) -> Box<dyn Turns<V> + 'p> {
    let (mut bins, batch, backlog, values): (Bins, _, _, _) = Default::default();
    bins.reset_for_items(placement.members, courier.batch_len, WIDTH + size_of::<V>());
    let applier = Applier::<T, V, _, WIDTH> { local, apply, batch, done: 0, backlog, values };
    Box::new(Phase { placement, bins, courier, applier })
}

/// Runs the phase on this member's part.
pub(super) fn run<T, V: Element, R>(
    round: &Round<'_>,
    placement: Placement,
    local: &mut [T],
    apply: impl FnMut(&mut T, V),
    body: impl FnOnce(&mut Updates<'_, V>) -> R,
) -> Result<R> {
    let wide = placement.indices(0).len() > u32::MAX as usize;
    let begin = if wide { begin::<T, V, 8> } else { begin::<T, V, 4> };
    let phase = begin(Courier::begin(round)?, placement, local, apply);
    let mut notes = Vec::with_capacity(ABREAST);
    let start: *mut Note<V> = notes.as_mut_ptr();
    let mut updates =
        Updates { len: placement.len, next: start, end: start.wrapping_add(ABREAST), phase };
    let result = body(&mut updates);
    // SAFETY: `push` wrote the notes, and checked their indices.
    unsafe {
        notes.set_len(updates.next.offset_from_unsigned(start));
        updates.phase.finish(&notes).map(|()| result)
    }
}
