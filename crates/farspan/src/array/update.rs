//! The update phase of a distributed array: noting updates, sorting them by owner, and applying them.
//!
//! Each step takes several updates abreast, so that it does not wait on the stores of the one before.

use super::Element;
use super::layout::{self, Placement};
use crate::Result;
use crate::team::Round;
use crate::team::exchange::Lanes;

const ABREAST: usize = 8;
/// The bytes of notes that are sorted at a time.
const NOTE_BYTES: usize = 4096;

/// Takes the updates of a [`DistArray::update`](crate::DistArray::update), whose type has an example.
pub struct Updates<'p, V> {
    // A push only notes the update. These few fields stay in registers, which makes that nearly free.
    len: usize,
    next: *mut (usize, V),
    end: *mut (usize, V),
    sorter: Box<Sorter<'p, V>>,
}

/// Sorts noted updates into their owners' lanes.
struct Sorter<'p, V> {
    placement: Placement,
    /// Whether a part has more elements than four bytes can count.
    wide: bool,
    /// Only its spare capacity is used.
    notes: Vec<(usize, V)>,
    lanes: Lanes<'p>,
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
                self.next = self.sorter.notes.as_mut_ptr();
                self.sorter.sort(self.end);
            }
        }
    }
}

impl<V: Element> Sorter<'_, V> {
    /// Sorts the notes before `end`.
    ///
    /// # Safety
    /// Those notes must have been written, with indices that are in range.
    #[inline(never)]
    unsafe fn sort(&mut self, end: *mut (usize, V)) {
        let (start, placement) = (self.notes.as_ptr(), self.placement);
        // SAFETY: passed on to the caller.
        unsafe {
            let (groups, rest) = std::slice::from_raw_parts(start, end.offset_from_unsigned(start))
                .as_chunks::<ABREAST>();
            // Each case gets a loop of its own.
            match (self.wide, placement.cyclic) {
                (false, false) => self.place(placement, 4, groups),
                (false, true) => self.place(placement, 4, groups),
                (true, _) => self.place(placement, 8, groups),
            }
            self.place::<1>(placement, if self.wide { 8 } else { 4 }, rest.as_chunks().0);
        }
    }

    /// # Safety
    /// The indices must be in range, and `N` at most `ABREAST`.
    #[inline(always)]
    unsafe fn place<const N: usize>(
        &mut self,
        placement: Placement,
        width: usize,
        groups: &[[(usize, V); N]],
    ) {
        for notes in groups {
            let (mut ranks, mut offsets) = ([0; N], [0; N]);
            for k in 0..N {
                (ranks[k], offsets[k]) = placement.locate_within(notes[k].0);
            }
            // SAFETY: an index's owner is a member, and the phase's reach is that many wide items.
            unsafe {
                self.lanes.push(ranks, width + size_of::<V>(), |k, to| {
                    to.copy_from_nonoverlapping((offsets[k] as u64).to_le_bytes().as_ptr(), width);
                    to.add(width).cast::<V>().write_unaligned(notes[k].1);
                });
            }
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
    let offset_in = |items: &[u8], k: usize| {
        let mut bytes = [0; 8];
        bytes[..WIDTH].copy_from_slice(&items[k * size..][..WIDTH]);
        u64::from_le_bytes(bytes) as usize
    };
    let value_in = |items: &[u8], k: usize| {
        bytemuck::pod_read_unaligned(&items[k * size + WIDTH..][..size - WIDTH])
    };
    let mut groups = batch.chunks_exact(ABREAST * size);
    for group in &mut groups {
        let offsets: [usize; ABREAST] = std::array::from_fn(|k| offset_in(group, k));
        for (k, offset) in offsets.into_iter().enumerate() {
            apply(&mut local[offset], value_in(group, k));
        }
    }
    for item in groups.remainder().chunks_exact(size) {
        apply(&mut local[offset_in(item, 0)], value_in(item, 0));
    }
}

/// Runs the phase on this member's part.
pub(super) fn run<T, V: Element, R>(
    round: &Round<'_>,
    placement: Placement,
    local: &mut [T],
    mut apply: impl FnMut(&mut T, V),
    body: impl FnOnce(&mut Updates<'_, V>) -> R,
) -> Result<R> {
    let wide = placement.indices(0).len() > u32::MAX as usize;
    let mut apply_any = |batch: &[u8]| {
        (if wide { apply_batch::<T, V, 8> } else { apply_batch::<T, V, 4> })(
            local, batch, &mut apply,
        );
        Ok(())
    };
    Lanes::run(round, ABREAST * (8 + size_of::<V>()), &mut apply_any, |lanes| {
        let count = (NOTE_BYTES / size_of::<(usize, V)>()).max(1).next_multiple_of(ABREAST);
        let mut sorter =
            Box::new(Sorter { placement, wide, notes: Vec::with_capacity(count), lanes });
        let next = sorter.notes.as_mut_ptr();
        let mut updates =
            Updates { len: placement.len, next, end: next.wrapping_add(count), sorter };
        let result = body(&mut updates);
        // SAFETY: `push` wrote the notes, and checked their indices.
        unsafe { updates.sorter.sort(updates.next) };
        (updates.sorter.lanes, result)
    })
}
