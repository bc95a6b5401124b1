//! Reading many scattered elements. Within a node they are loaded directly. Otherwise the indices are
//! sorted by owner, a batch at a time, and each owner answers with all of its elements at once.

use std::cell::RefCell;
use std::sync::atomic::{Ordering, fence};

use super::{Element, View};
use crate::engine::PACK_LIMIT;
use crate::region::Group;
use crate::{Activity, Op, access, job};

/// The bytes of answers in one batch, until each owner is down to `SHORTEST_LANE` elements. Two batches are
/// under way at a time.
const BATCH_BYTES: usize = 250 << 10;
const SHORTEST_LANE: usize = 64;
/// Indices that go through each step together, so that no step waits on the stores of the one before.
const ABREAST: usize = 8;

/// One batch. `offsets` and `answers` are cut into a lane for each owner.
#[derive(Default)]
struct Batch {
    offsets: Vec<u32>,
    answers: Vec<u8>,
    /// For each index in the order asked, its place in the lanes.
    places: Vec<u32>,
}

impl Batch {
    /// Adds owners' ranks and offsets, and returns whether a lane might not take `ABREAST` more.
    ///
    /// # Safety
    /// The ranks must be indices of `filled`, and their lanes must have room.
    #[inline(always)]
    unsafe fn add<const N: usize>(
        &mut self,
        located: [(usize, usize); N],
        lane: usize,
        filled: &mut [usize],
        taken: &mut usize,
    ) -> bool {
        let (offsets, mut places, mut any_full) = (self.offsets.as_mut_ptr(), [0; N], false);
        for k in 0..N {
            // SAFETY: the caller vouches for the rank.
            let filled = unsafe { filled.get_unchecked_mut(located[k].0) };
            places[k] = (located[k].0 * lane + *filled) as u32;
            *filled += 1;
            any_full |= *filled + ABREAST > lane;
        }
        self.places[*taken..][..N].copy_from_slice(&places);
        *taken += N;
        for k in 0..N {
            // SAFETY: the caller vouches for the room.
            unsafe { offsets.add(places[k] as usize).write(located[k].1 as u32) };
        }
        any_full
    }
}

thread_local! {
    /// Fresh memory would cost more in page faults than a batch takes.
    static SPARE: RefCell<Vec<Batch>> = const { RefCell::new(Vec::new()) };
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
        // Working out a run of addresses first lets all of their cache misses overlap.
        let mut addresses = [std::ptr::null_mut(); 128];
        let (placement, parts) = (self.placement, &*self.region.parts);
        for run in out.chunks_mut(addresses.len()) {
            for address in &mut addresses[..run.len()] {
                let (rank, offset) = placement.locate(indices.next().expect(TOO_FEW));
                // SAFETY: an index's owner is a member.
                *address = unsafe { parts.get_unchecked(rank) }
                    .direct
                    .wrapping_add(offset * size_of::<T>());
                access::prefetch(*address);
            }
            for (element, &address) in run.iter_mut().zip(&addresses) {
                // SAFETY: the address is an element's, in a mapped part.
                unsafe {
                    access::read_unordered(
                        std::ptr::from_mut(element).cast(),
                        address,
                        size_of::<T>(),
                    )
                };
            }
        }
        fence(Ordering::Acquire);
    }

    #[track_caller]
    fn gather_batched(&self, mut indices: impl Iterator<Item = usize>, mut out: &mut [T]) {
        let (placement, members) = (self.placement, self.placement.members);
        let lane = (BATCH_BYTES / size_of::<T>().max(8) / members)
            .max(SHORTEST_LANE)
            .min(out.len() + ABREAST);
        let mut previous = None;
        while !out.is_empty() {
            let mut batch = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
            let room = lane * members;
            batch.offsets.resize(room.max(batch.offsets.len()), 0);
            batch.places.resize(room.max(batch.places.len()), 0);
            batch.answers.resize((room * size_of::<T>()).max(batch.answers.len()), 0);
            let (mut filled, mut taken, mut any_full) = (vec![0; members], 0, false);
            while !any_full && taken < out.len() {
                let mut next = || placement.locate(indices.next().expect(TOO_FEW));
                // SAFETY: an index's owner is a member, and no lane is full.
                any_full = unsafe {
                    if out.len() - taken >= ABREAST {
                        let mut located = [(0, 0); ABREAST];
                        for place in &mut located {
                            *place = next();
                        }
                        batch.add(located, lane, &mut filled, &mut taken)
                    } else {
                        batch.add([next()], lane, &mut filled, &mut taken)
                    }
                };
            }
            let run = out.split_off_mut(..taken).expect("no more was taken than was left");
            if let Some((batch, run)) = previous.replace((self.request(batch, lane, &filled), run))
            {
                deliver(batch, run);
            }
        }
        if let Some((batch, run)) = previous {
            deliver(batch, run);
        }
    }

    /// Asks each owner for the elements at the offsets that fill its lane.
    fn request(&self, mut batch: Batch, lane: usize, filled: &[usize]) -> Op<Batch> {
        let (mut group, answers, size) =
            (Group::watched(), batch.answers.as_mut_ptr(), size_of::<T>());
        let lanes =
            filled.iter().enumerate().filter(|(_, count)| **count > 0).map(|(rank, &count)| {
                (
                    rank,
                    &self.region.parts[rank],
                    &batch.offsets[rank * lane..][..count],
                    answers.wrapping_add(rank * lane * size),
                )
            });
        // Other nodes are asked first, so that they work while this one does.
        for (rank, _, offsets, to) in lanes.clone().filter(|(_, part, ..)| part.mapped.is_null()) {
            // SAFETY: the offsets are of elements of this part, and its lane of `answers` has room for them.
            // The handle owns the batch until they have come.
            unsafe { group.add_gather(self.region.at(rank, 0), size, offsets, to) };
        }
        crate::raw::progress();
        for (_, part, offsets, to) in lanes.filter(|(_, part, ..)| !part.mapped.is_null()) {
            job::get().count(Activity::Get, part.target.locale, size * offsets.len());
            // SAFETY: as above.
            unsafe { access::gather(to, part.mapped, size, bytemuck::cast_slice(offsets)) };
        }
        crate::raw::progress();
        Op::transfer(group.close(), batch)
    }
}
