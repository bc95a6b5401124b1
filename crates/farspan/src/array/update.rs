//! The update phase of a distributed array: noting updates, sorting them by owner, and applying them.
//!
//! Applying waits for memory and sorting does not, so they take turns, a block of updates at a time. The
//! elements are prefetched meanwhile, so their cache misses pass during the sorting and the program's own work.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::Element;
use super::bins::{BLOCK, Bins};
use super::layout::{self, Placement};
use crate::team::Round;
use crate::team::courier::{Courier, Sink};
use crate::{Result, access};

/// How many updates ahead their elements are prefetched.
const LOOKAHEAD: usize = 2 * BLOCK;
/// The bytes of batches that may wait for their turn.
const BACKLOG: usize = 1 << 20;
/// The same where locales take turns on CPUs. Each evicts the others' elements from the caches, so there
/// updates are hoarded and applied many at once.
const HOARD: usize = 4 << 20;

/// Takes the updates of a [`DistArray::update`](crate::DistArray::update), whose type has an example.
pub struct Updates<'p, V> {
    // A push only notes the update. These few fields stay in registers, which makes that nearly free.
    len: usize,
    noted: usize,
    notes: Box<Notes>,
    values: Box<[V; BLOCK]>,
    phase: Box<dyn Turns<V> + 'p>,
}

#[repr(align(64))]
struct Notes {
    indices: [usize; BLOCK],
    /// The elements that a later turn will update.
    upcoming: [*const u8; BLOCK],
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
        if self.noted >= BLOCK {
            // First, in case applying an update panics.
            self.noted = 0;
            // SAFETY: the indices were checked as they were noted.
            unsafe { self.phase.turn(&mut self.notes, &self.values) };
        }
        let at = self.noted % BLOCK;
        access::prefetch(self.notes.upcoming[at]);
        (self.notes.indices[at], self.values[at], self.noted) = (index, value, at + 1);
    }
}

/// A phase, whatever its element type and its way of applying updates.
trait Turns<V> {
    /// Sorts these updates, and applies as many.
    ///
    /// # Safety
    /// The indices must be in range.
    unsafe fn turn(&mut self, notes: &mut Notes, values: &[V; BLOCK]);

    /// Sorts the last updates, and ends the phase.
    ///
    /// # Safety
    /// The indices must be in range, and no more than a block.
    unsafe fn finish(self: Box<Self>, indices: &mut [usize], values: &[V]) -> Result<()>;
}

/// Applies batches of items: an offset of `WIDTH` bytes, then the value.
struct Applier<'a, T, V, F, const WIDTH: usize> {
    local: &'a mut [T],
    apply: F,
    /// The batch in hand, and how many of its bytes have been applied.
    batch: Vec<u8>,
    done: usize,
    backlog: VecDeque<Vec<u8>>,
    backlog_len: usize,
    hoards: bool,
    values: PhantomData<V>,
}

#[expect(clippy::chunks_exact_to_as_chunks, reason = "an array's length cannot depend on `V`")]
impl<T, V: Element, F: FnMut(&mut T, V), const WIDTH: usize> Applier<'_, T, V, F, WIDTH> {
    const SIZE: usize = WIDTH + size_of::<V>();

    #[inline(always)]
    fn offset_in(item: &[u8]) -> usize {
        let mut bytes = [0; 8];
        bytes[..WIDTH].copy_from_slice(&item[..WIDTH]);
        u64::from_le_bytes(bytes) as usize
    }

    #[inline(always)]
    fn apply_one(local: &mut [T], apply: &mut F, item: &[u8]) {
        apply(&mut local[Self::offset_in(item)], bytemuck::pod_read_unaligned(&item[WIDTH..]));
    }

    /// Applies a block of items, and says which elements a later one is for.
    #[inline(always)]
    fn step(&mut self, upcoming: &mut [*const u8; BLOCK]) {
        let Some(items) = self.batch.get(self.done..self.done + (LOOKAHEAD + BLOCK) * Self::SIZE)
        else {
            return self.finish_batch();
        };
        self.done += BLOCK * Self::SIZE;
        let local = &mut *self.local;
        for item in items[..BLOCK * Self::SIZE].chunks_exact(Self::SIZE) {
            Self::apply_one(local, &mut self.apply, item);
        }
        *upcoming = std::array::from_fn(|k| {
            local
                .as_ptr()
                .wrapping_add(Self::offset_in(&items[(LOOKAHEAD + k) * Self::SIZE..]))
                .cast()
        });
    }

    /// Applies the rest of the batch in hand, and takes up the next.
    #[inline(never)]
    fn finish_batch(&mut self) {
        let batch =
            std::mem::replace(&mut self.batch, self.backlog.pop_front().unwrap_or_default());
        self.backlog_len -= self.batch.len();
        let (local, apply) = (&mut *self.local, &mut self.apply);
        let items = batch[std::mem::take(&mut self.done)..].chunks_exact(Self::SIZE);
        let later = items.clone().skip(LOOKAHEAD);
        for (item, later) in items.clone().zip(later.clone()) {
            access::prefetch(local.as_ptr().wrapping_add(Self::offset_in(later)));
            Self::apply_one(local, apply, item);
        }
        items.skip(later.len()).for_each(|item| Self::apply_one(local, apply, item));
    }
}

impl<T, V: Element, F: FnMut(&mut T, V), const WIDTH: usize> Sink for Applier<'_, T, V, F, WIDTH> {
    fn take(&mut self, batch: Cow<'_, [u8]>) -> Result<()> {
        self.backlog_len += batch.len();
        self.backlog.push_back(batch.into_owned());
        if self.backlog_len > HOARD {
            self.catch_up();
        }
        while self.backlog_len > BACKLOG && !self.hoards {
            self.finish_batch();
        }
        Ok(())
    }

    fn hoards(&self) -> bool {
        self.hoards
    }

    fn catch_up(&mut self) {
        while !self.batch.is_empty() || !self.backlog.is_empty() {
            self.finish_batch();
        }
    }
}

struct Phase<'p, T, V, F, const WIDTH: usize> {
    bins: Bins,
    /// An item for each place in the bins.
    items: Box<[MaybeUninit<u8>]>,
    courier: Courier<'p>,
    applier: Applier<'p, T, V, F, WIDTH>,
}

/// # Safety
/// The items of `size` bytes at these places must have been written.
unsafe fn written(items: &[MaybeUninit<u8>], size: usize, places: Range<usize>) -> &[u8] {
    // SAFETY: passed on to the caller.
    unsafe { items[places.start * size..places.end * size].assume_init_ref() }
}

impl<T, V: Element, F: FnMut(&mut T, V), const WIDTH: usize> Phase<'_, T, V, F, WIDTH> {
    const SIZE: usize = WIDTH + size_of::<V>();

    /// # Safety
    /// The indices must be in range, and no more than a block.
    #[inline(always)]
    unsafe fn sort(&mut self, indices: &mut [usize], values: &[V]) {
        let (places, items) = (&mut [0; BLOCK][..indices.len()], self.items.as_mut_ptr());
        let any_full = self.bins.sort(indices, places);
        for ((&place, &offset), &value) in places.iter().zip(&*indices).zip(values) {
            // SAFETY: no bin is left full, so the place is one of `items`.
            unsafe {
                let item = items.add(place as usize * Self::SIZE).cast::<u8>();
                item.copy_from_nonoverlapping((offset as u64).to_le_bytes().as_ptr(), WIDTH);
                item.add(WIDTH).cast::<V>().write_unaligned(value);
            }
        }
        if any_full {
            self.ship_full(places);
        }
    }

    #[cold]
    #[inline(never)]
    fn ship_full(&mut self, places: &[u32]) {
        // All are emptied first, in case applying an update panics.
        let full: Vec<_> =
            places.iter().filter_map(|&place| self.bins.take_if_full(place)).collect();
        for (rank, contents) in full {
            // SAFETY: an item is written at each place as it is taken.
            let batch = unsafe { written(&self.items, Self::SIZE, contents) };
            self.courier.ship(rank, batch, &mut self.applier);
        }
    }
}

impl<T, V: Element, F: FnMut(&mut T, V), const WIDTH: usize> Turns<V>
    for Phase<'_, T, V, F, WIDTH>
{
    unsafe fn turn(&mut self, notes: &mut Notes, values: &[V; BLOCK]) {
        // SAFETY: passed on to the caller.
        unsafe { self.sort(&mut notes.indices, values) };
        if !self.applier.hoards {
            // Pushes in a tight loop prefetch too quickly to keep memory busy throughout, so it is done here too.
            notes.upcoming[BLOCK / 2..].iter().for_each(|&element| access::prefetch(element));
            self.applier.step(&mut notes.upcoming);
            notes.upcoming[..BLOCK / 2].iter().for_each(|&element| access::prefetch(element));
        }
    }

    unsafe fn finish(mut self: Box<Self>, indices: &mut [usize], values: &[V]) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.sort(indices, values) };
        // SAFETY: an item is written at each place as it is taken.
        let rest = |rank| unsafe { written(&self.items, Self::SIZE, self.bins.contents(rank)) };
        self.courier.finish(&rest, &mut self.applier)
    }
}

fn begin<'p, T, V: Element, const WIDTH: usize>(
    courier: Courier<'p>,
    placement: Placement,
    local: &'p mut [T],
    apply: impl FnMut(&mut T, V) + 'p,
) -> Box<dyn Turns<V> + 'p> {
    let size = WIDTH + size_of::<V>();
    let (bins, (batch, backlog, values)) =
        (Bins::new(placement, courier.batch_len / size), Default::default());
    let hoards = courier.round.team.is_crowded();
    let applier = Applier::<T, V, _, WIDTH> {
        local,
        apply,
        batch,
        done: 0,
        backlog,
        backlog_len: 0,
        hoards,
        values,
    };
    Box::new(Phase { items: Box::new_uninit_slice(bins.capacity() * size), bins, courier, applier })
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
    let notes = Box::new(Notes { indices: [0; _], upcoming: [local.as_ptr().cast(); _] });
    let phase = begin(Courier::begin(round)?, placement, local, apply);
    let values = bytemuck::zeroed_box();
    let mut updates = Updates { len: placement.len, noted: 0, notes, values, phase };
    let result = body(&mut updates);
    let Updates { noted, mut notes, values, phase, .. } = updates;
    // SAFETY: the indices were checked as they were noted.
    unsafe { phase.finish(&mut notes.indices[..noted], &values[..noted]) }.map(|()| result)
}
