//! Reading many scattered elements. Within a node they are loaded directly. Otherwise the indices are
//! sorted by owner, a batch at a time, and each owner answers with all of its elements at once.

use std::cell::RefCell;
use std::sync::atomic::{Ordering, fence};

use super::bins::{BLOCK, Bins};
use super::layout::Placement;
use super::{Element, View};
use crate::engine::PACK_LIMIT;
use crate::region::Group;
use crate::{Activity, Op, access, job};

/// The bytes of answers in one batch, and from one owner. Two batches are under way at a time.
const BATCH_BYTES: usize = 2 << 20;
const OWNER_BYTES: usize = 140 << 10;
const FEWEST_ANSWERS: usize = 64;
/// How many mapped elements are prefetched before the first is loaded.
const LOOKAHEAD: usize = 64;

#[derive(Default)]
struct Batch {
    /// For each place in the bins, the offset to ask its owner for, and the element.
    offsets: Vec<[u8; 4]>,
    answers: Vec<u8>,
    /// The place of each index, in the order asked.
    places: Vec<u32>,
}

impl Batch {
    /// Sorts the next `count` indices, at most a block, and returns whether a bin has become full.
    ///
    /// # Safety
    /// The bins must be for `placement`, with an offset for each place, and none may be full.
    #[inline(always)]
    #[track_caller]
    unsafe fn add(
        &mut self,
        (bins, placement): (&mut Bins, Placement),
        indices: &mut impl Iterator<Item = usize>,
        taken: &mut usize,
        count: usize,
    ) -> bool {
        let block = &mut [0; BLOCK][..count];
        for index in &mut *block {
            *index = placement.check(indices.next().expect(TOO_FEW));
        }
        let (places, offsets) = (&mut self.places[*taken..][..count], self.offsets.as_mut_ptr());
        *taken += count;
        let any_full = bins.sort(block, places);
        for (&place, &offset) in places.iter().zip(&*block) {
            // SAFETY: the indices were in range, so the place is in the bins.
            unsafe { offsets.add(place as usize).write((offset as u32).to_ne_bytes()) };
        }
        any_full
    }
}

thread_local! {
    /// Fresh memory would cost more in page faults than a batch takes.
    static SPARE: RefCell<Vec<Batch>> = const { RefCell::new(Vec::new()) };
}

fn grow<T: Clone + Default>(buffer: &mut Vec<T>, len: usize) {
    buffer.resize(len.max(buffer.len()), T::default());
}

/// Puts a batch's answers in the order asked.
fn deliver<T: Element>(batch: Op<Batch>, out: &mut [T]) {
    let batch = batch.wait().expect("a transfer does not fail");
    let answers = batch.answers.as_ptr().cast::<T>();
    for (element, &place) in out.iter_mut().zip(&batch.places) {
        // SAFETY: `answers` has an element for every place, and any bytes are a value.
        *element = unsafe { answers.add(place as usize).read_unaligned() };
    }
    SPARE.with_borrow_mut(|spare| spare.push(batch));
}

const TOO_FEW: &str = "gather needs an index for each element of the buffer";

impl<T: Element> View<T> {
    /// Fills `out` with the elements at `indices`, which must have at least as many. This is far faster than
    /// a `get` for each, and needs nothing of the owners.
    #[track_caller]
    pub fn gather(&self, indices: impl IntoIterator<Item = usize>, out: &mut [T]) {
        let mut indices = indices.into_iter();
        let fits_batches =
            size_of::<T>() <= PACK_LIMIT && self.placement.indices(0).len() <= u32::MAX as usize;
        if self.all_direct {
            self.gather_mapped(indices, out);
        } else if fits_batches {
            self.gather_batched(indices, out);
        } else {
            crate::scope(|scope| {
                out.iter_mut().for_each(|to| scope.get(self, indices.next().expect(TOO_FEW), to))
            });
        }
    }

    #[track_caller]
    fn gather_mapped(&self, mut indices: impl Iterator<Item = usize>, out: &mut [T]) {
        let (parts, mut addresses) = (&*self.region.parts, [std::ptr::null_mut(); LOOKAHEAD]);
        let mut prefetch_next = |placement: Placement| {
            let (rank, offset) = placement.locate(indices.next().expect(TOO_FEW));
            // SAFETY: an index's owner is a member.
            let address =
                unsafe { parts.get_unchecked(rank) }.direct.wrapping_add(offset * size_of::<T>());
            access::prefetch(address);
            address
        };
        // SAFETY: every address that is loaded is an element's, in a mapped part.
        let load = |element: &mut T, address| unsafe {
            access::read_element(element, address);
        };
        let (early, last) = out.split_at_mut(out.len().saturating_sub(LOOKAHEAD));
        addresses[..last.len()].fill_with(|| prefetch_next(self.placement));
        self.placement.specialized(
            #[inline(always)]
            |placement| {
                for (at, element) in early.iter_mut().enumerate() {
                    load(
                        element,
                        std::mem::replace(&mut addresses[at % LOOKAHEAD], prefetch_next(placement)),
                    );
                }
            },
        );
        for (element, at) in last.iter_mut().zip(early.len()..) {
            load(element, addresses[at % LOOKAHEAD]);
        }
        fence(Ordering::Acquire);
    }

    #[track_caller]
    fn gather_batched(&self, mut indices: impl Iterator<Item = usize>, mut out: &mut [T]) {
        let members = self.placement.members;
        let answers =
            ((BATCH_BYTES / members).min(OWNER_BYTES) / size_of::<T>().max(8)).max(FEWEST_ANSWERS);
        // Batches of equal length leave no short one at the end, and their bins seldom fill.
        let batches = out.len().div_ceil(answers * members * 7 / 8).max(1);
        let longest = out.len().div_ceil(batches).next_multiple_of(BLOCK);
        let mut previous = None;
        while !out.is_empty() {
            let mut batch = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
            let (wanted, mut taken) = (longest.min(out.len()), 0);
            let mut bins = Bins::new(self.placement, answers.min(wanted) + 3 * BLOCK);
            grow(&mut batch.places, wanted);
            grow(&mut batch.offsets, bins.capacity());
            grow(&mut batch.answers, bins.capacity() * size_of::<T>());
            let mut full = false;
            // SAFETY: adding stops when a bin is full.
            unsafe {
                while !full && wanted - taken >= BLOCK {
                    full = batch.add((&mut bins, self.placement), &mut indices, &mut taken, BLOCK);
                }
                if !full {
                    let rest = wanted - taken;
                    batch.add((&mut bins, self.placement), &mut indices, &mut taken, rest);
                }
            }
            let run = out.split_off_mut(..taken).expect("no more was taken than was left");
            if let Some((batch, run)) = previous.replace((self.request(&bins, batch), run)) {
                deliver(batch, run);
            }
        }
        if let Some((batch, run)) = previous {
            deliver(batch, run);
        }
    }

    /// Asks each owner for the elements at the offsets in its bin.
    fn request(&self, bins: &Bins, mut batch: Batch) -> Op<Batch> {
        let (mut group, answers, size) =
            (Group::watched(), batch.answers.as_mut_ptr(), size_of::<T>());
        let asked = self.region.parts.iter().enumerate().filter_map(|(rank, part)| {
            let places = bins.contents(rank);
            let to = answers.wrapping_add(places.start * size);
            (!places.is_empty()).then(|| (rank, part, &batch.offsets[places], to))
        });
        // Other nodes are asked first, so that they work while this one does.
        for (rank, _, offsets, to) in asked.clone().filter(|(_, part, ..)| part.mapped.is_null()) {
            // SAFETY: the offsets are of elements of this part, and `answers` has room for them. The handle
            // owns the batch until they have come.
            unsafe { group.add_gather(self.region.at(rank, 0), size, offsets, to) };
        }
        crate::raw::progress();
        for (_, part, offsets, to) in asked.filter(|(_, part, ..)| !part.mapped.is_null()) {
            job::get().count(Activity::Get, part.target.locale, size * offsets.len());
            // SAFETY: as above.
            unsafe { access::gather(to, part.mapped, size, offsets) };
        }
        crate::raw::progress();
        Op::transfer(group.close(), batch)
    }
}
