//! Reading many scattered elements. Within a node they are loaded directly. Otherwise the indices are
//! sorted by owner, a batch at a time, and each owner answers with all of its elements at once.

use std::sync::atomic::{Ordering, fence};

use super::{Element, View};
use crate::engine::PACK_LIMIT;
use crate::region::Group;
use crate::{Activity, Op, access, job};

/// The bytes of elements in one batch. Two batches are under way at a time.
const BATCH_BYTES: usize = 256 << 10;

/// A batch whose elements are on their way.
struct Batch<T: Element> {
    /// The owner of each index, in the order asked.
    owners: Vec<u32>,
    /// Where each owner's elements begin in `answers`.
    starts: Vec<usize>,
    answers: Op<Vec<T>>,
}

impl<T: Element> Batch<T> {
    /// Puts the answers in the order asked, and gives back the batch's buffers.
    fn deliver(mut self, out: &mut [T]) -> (Vec<u32>, Vec<T>) {
        let answers = self.answers.wait().expect("a transfer does not fail");
        for (element, &owner) in out.iter_mut().zip(&self.owners) {
            let next = &mut self.starts[owner as usize];
            *element = answers[*next];
            *next += 1;
        }
        (self.owners, answers)
    }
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
    fn gather_batched(&self, mut indices: impl Iterator<Item = usize>, out: &mut [T]) {
        let placement = self.placement;
        let mut offsets = vec![Vec::new(); placement.members];
        let (mut previous, mut spare): (Option<(Batch<T>, &mut [T])>, _) =
            (None, (Vec::new(), Vec::new()));
        for run in out.chunks_mut(BATCH_BYTES / size_of::<T>().max(8)) {
            let (mut owners, answers) = std::mem::take(&mut spare);
            owners.resize(run.len(), 0);
            for owner in &mut owners {
                let (rank, offset) = placement.locate(indices.next().expect(TOO_FEW));
                offsets[rank].push(offset as u32);
                *owner = rank as u32;
            }
            let batch = self.request(&mut offsets, owners, answers);
            if let Some((batch, run)) = previous.replace((batch, run)) {
                spare = batch.deliver(run);
            }
        }
        if let Some((batch, run)) = previous {
            batch.deliver(run);
        }
    }

    /// Asks each owner for the elements at its `offsets`, which it empties.
    fn request(&self, offsets: &mut [Vec<u32>], owners: Vec<u32>, mut answers: Vec<T>) -> Batch<T> {
        answers.resize(owners.len(), T::zeroed());
        let ends = offsets
            .iter()
            .scan(0, |end, offsets| Some(std::mem::replace(end, *end + offsets.len())));
        let starts: Vec<_> = ends.collect();
        let (mut group, base, size) = (Group::watched(), answers.as_mut_ptr(), size_of::<T>());
        // Other nodes are asked first, so that they work while this one does.
        for mapped in [false, true] {
            for (rank, part) in self.region.parts.iter().enumerate() {
                if part.mapped.is_null() == mapped || offsets[rank].is_empty() {
                    continue;
                }
                // SAFETY: the offsets are of elements of this part, and its share of `answers` has room for
                // them. The handle owns `answers` until they have come.
                unsafe {
                    let to = base.add(starts[rank]).cast();
                    if mapped {
                        job::get().count(
                            Activity::Get,
                            part.target.locale,
                            size * offsets[rank].len(),
                        );
                        access::gather(to, part.mapped, size, bytemuck::cast_slice(&offsets[rank]));
                    } else {
                        group.add_gather(self.region.at(rank, 0), size, &offsets[rank], to);
                    }
                }
            }
            if !mapped {
                crate::raw::progress();
            }
        }
        for offsets in offsets {
            offsets.clear();
            // A skewed stream must not leave every owner with room for a whole batch.
            offsets.shrink_to(4 * owners.len() / starts.len());
        }
        Batch { owners, starts, answers: Op::transfer(group.close(), answers) }
    }
}
