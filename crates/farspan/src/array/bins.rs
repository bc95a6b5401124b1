//! Sorting indices by their owner. Each member has a bin, which is a run of places in a buffer of the
//! caller's, and each index is given the next place in its owner's.

use std::ops::Range;

use super::layout::Placement;

/// The most indices that are sorted at once.
pub(super) const BLOCK: usize = 32;
/// The 32-bit numbers in a vector register.
const LANES: usize = 8;

pub(super) struct Bins {
    placement: Placement,
    /// The places of one bin.
    len: u32,
    /// How many of each bin's are taken. There are at least `LANES`.
    taken: Vec<u32>,
}

impl Bins {
    /// Empty bins of about `len` places each.
    pub fn new(placement: Placement, len: usize) -> Bins {
        // An odd number of blocks keeps the bins from evicting each other from the cache.
        let len = (((len / BLOCK).max(3) - 1) | 1) * BLOCK;
        assert!(placement.members * len <= u32::MAX as usize, "places have 32 bits");
        Bins { placement, len: len as u32, taken: vec![0; placement.members.max(LANES)] }
    }

    /// The places of all bins.
    pub fn capacity(&self) -> usize {
        self.placement.members * self.len as usize
    }

    /// The places that are taken in a member's bin.
    pub fn contents(&self, rank: usize) -> Range<usize> {
        let start = rank * self.len as usize;
        start..start + self.taken[rank] as usize
    }

    /// Empties a member's bin, and returns what its contents were.
    pub fn take(&mut self, rank: usize) -> Range<usize> {
        let contents = self.contents(rank);
        self.taken[rank] = 0;
        contents
    }

    /// The same for the bin that has this place, if it is full.
    pub fn take_if_full(&mut self, place: u32) -> Option<(usize, Range<usize>)> {
        let rank = (place / self.len) as usize;
        (self.taken[rank] > self.most()).then(|| (rank, self.take(rank)))
    }

    /// A bin that holds more is full: it has no room for another block.
    fn most(&self) -> u32 {
        self.len - BLOCK as u32
    }

    /// Gives each of at most [`BLOCK`] indices a place, and replaces it by its offset in its owner's part.
    /// Returns whether a bin has become full. The places are below the capacity, provided that the indices
    /// were in range and no bin was full.
    #[inline]
    pub fn sort(&mut self, indices: &mut [usize], places: &mut [u32]) -> bool {
        #[cfg(target_arch = "x86_64")]
        if let (Ok(indices), Ok(places)) = (indices.try_into(), places.try_into())
            && is_x86_feature_detected!("avx2")
        {
            // SAFETY: the CPU has the feature.
            return unsafe { self.sort_with_avx2(indices, places) };
        }
        self.sort_one_by_one(indices, places)
    }

    fn sort_one_by_one(&mut self, indices: &mut [usize], places: &mut [u32]) -> bool {
        self.placement.locate_all(indices, places);
        self.count_off(places)
    }

    /// Replaces each owner by the next place in its bin.
    #[inline(always)]
    fn count_off(&mut self, owners: &mut [u32]) -> bool {
        let (len, most, bins, mut fullest) = (self.len, self.most(), &mut self.taken[..], 0);
        for owner in owners {
            let taken = &mut bins[*owner as usize];
            *owner = *owner * len + *taken;
            *taken += 1;
            fullest = fullest.max(*taken);
        }
        fullest > most
    }

    /// With few members, one index after another goes to the same bin, and would wait for the one before to
    /// be counted in memory. So the counts are then kept in a register.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn sort_with_avx2(&mut self, indices: &mut [usize; BLOCK], places: &mut [u32; BLOCK]) -> bool {
        use bytemuck::cast;
        use std::arch::x86_64::*;

        self.placement.locate_all(indices, places);
        let (len, most) = (self.len, self.most());
        let Ok(taken) = <&mut [u32; LANES]>::try_from(&mut self.taken[..]) else {
            return self.count_off(places);
        };
        let (all, ranks) = (_mm256_set1_epi32, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
        // A tally is a number with four bits for each member.
        let digit = |rank| _mm256_slli_epi32::<2>(rank);
        let count_in =
            |tally, rank| _mm256_and_si256(_mm256_srlv_epi32(tally, digit(rank)), all(15));
        let starts = _mm256_mullo_epi32(ranks, all(len as i32));
        let mut next = _mm256_add_epi32(starts, cast(*taken));
        for group in places.as_chunks_mut::<LANES>().0 {
            let owners = cast(*group);
            let own = _mm256_sllv_epi32(all(1), digit(owners));
            // Each lane adds up those before it: within each half, and then the lower half's sum.
            let tally = _mm256_add_epi32(own, _mm256_slli_si256::<4>(own));
            let tally = _mm256_add_epi32(tally, _mm256_slli_si256::<8>(tally));
            let halves = _mm256_shuffle_epi32::<0xff>(tally);
            let tally = _mm256_add_epi32(tally, _mm256_permute2x128_si256::<0x08>(halves, halves));
            let earlier = count_in(_mm256_sub_epi32(tally, own), owners);
            *group = cast(_mm256_add_epi32(_mm256_permutevar8x32_epi32(next, owners), earlier));
            next =
                _mm256_add_epi32(next, count_in(_mm256_permutevar8x32_epi32(tally, all(7)), ranks));
        }
        let counts = _mm256_sub_epi32(next, starts);
        *taken = cast(counts);
        _mm256_movemask_epi8(_mm256_cmpgt_epi32(counts, all(most as i32))) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;

    #[test]
    fn each_index_gets_the_next_place_of_its_owner() {
        let mut rng = fastrand::Rng::with_seed(11);
        for _ in 0..2000 {
            let len = rng.choice([1, 7, 1000, 1 << 30, 1 << 31, 1 << 32, 1 << 50]).unwrap();
            let len = len + rng.usize(..2) * rng.usize(..len);
            let layout = if rng.bool() { Layout::Block(len) } else { Layout::Cyclic(len) };
            let placement = Placement::new(layout, rng.usize(1..20));
            let (mut bins, mut counts) = (Bins::new(placement, rng.usize(..300)), [0; 20]);
            let first = if rng.bool() { 0 } else { len - 1 };
            let mut full = false;
            while !full {
                let count = if rng.bool() { BLOCK } else { rng.usize(..BLOCK) };
                let indices: Vec<_> = (0..count).map(|_| rng.usize(first..len)).collect();
                let (mut offsets, mut places) = (indices.clone(), vec![0; count]);
                full = bins.sort(&mut offsets, &mut places);
                for (k, &index) in indices.iter().enumerate() {
                    let (rank, offset) = placement.locate(index);
                    let place = bins.contents(rank).start + counts[rank];
                    assert_eq!((offsets[k], places[k] as usize), (offset, place), "{layout:?}");
                    counts[rank] += 1;
                }
                assert!(
                    (0..placement.members).all(|rank| bins.contents(rank).len() == counts[rank])
                );
                assert_eq!(full, counts.iter().any(|count| count + BLOCK > bins.len as usize));
            }
        }
    }
}
