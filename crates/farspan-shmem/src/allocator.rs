//! Which offsets of the heap are in use. Every PE makes the same requests, and so gets the same answers.
//! Nothing is kept in the heap itself, where a stray put could reach it.

use std::collections::{BTreeMap, BTreeSet};

/// Every block starts and ends on a multiple of this, which suits any C type.
pub const GRAIN: usize = 16;

#[derive(Default)]
pub struct Allocator {
    /// Lengths by offset.
    blocks: BTreeMap<usize, usize>,
    gaps: BTreeMap<usize, usize>,
    /// The gaps again, as (length, offset).
    gaps_by_len: BTreeSet<(usize, usize)>,
}

impl Allocator {
    pub fn new(len: usize) -> Allocator {
        let mut allocator = Allocator::default();
        allocator.add_gap(0, len);
        allocator
    }

    pub fn len_of(&self, offset: usize) -> Option<usize> {
        self.blocks.get(&offset).copied()
    }

    pub fn largest_gap(&self) -> usize {
        self.gaps_by_len.last().map_or(0, |&(len, _)| len)
    }

    fn add_gap(&mut self, start: usize, end: usize) {
        if start < end {
            self.gaps.insert(start, end - start);
            self.gaps_by_len.insert((end - start, start));
        }
    }

    /// Returns the length of the gap that started there, or 0.
    fn remove_gap(&mut self, start: usize) -> usize {
        let len = self.gaps.remove(&start).unwrap_or(0);
        self.gaps_by_len.remove(&(len, start));
        len
    }

    /// Makes a block of bytes that lie in one gap.
    fn take(&mut self, offset: usize, len: usize) {
        let (&start, _) = self.gaps.range(..=offset).next_back().expect("the bytes are free");
        let end = start + self.remove_gap(start);
        self.add_gap(start, offset);
        self.add_gap(offset + len, end);
        self.blocks.insert(offset, len);
    }

    /// Uses the smallest gap that is sure to fit, and only then searches those that alignment may spoil.
    pub fn allocate(&mut self, size: usize, alignment: usize) -> Option<usize> {
        let len = size.checked_next_multiple_of(GRAIN)?;
        let roomy = len.saturating_add(alignment.saturating_sub(GRAIN));
        let fit = |&(room, start): &(usize, usize)| {
            Some(start.next_multiple_of(alignment)).filter(|offset| offset + len <= start + room)
        };
        let gaps = &self.gaps_by_len;
        let offset = gaps.range((roomy, 0)..).chain(gaps.range((len, 0)..)).find_map(fit)?;
        self.take(offset, len);
        Some(offset)
    }

    /// Frees a block, and returns the end of the gap that it is now part of.
    pub fn free(&mut self, offset: usize) -> usize {
        let mut end = offset + self.blocks.remove(&offset).expect("the caller has checked");
        end += self.remove_gap(end);
        let before = self.gaps.range(..offset).next_back();
        let start = before.filter(|&(start, len)| start + len == offset).map_or(offset, |it| *it.0);
        self.remove_gap(start);
        self.add_gap(start, end);
        end
    }

    /// Gives a block a new size, where it is if possible. Its new bytes may overlap its old ones. On failure
    /// it stays as it was.
    pub fn resize(&mut self, offset: usize, size: usize) -> Option<usize> {
        let (old, len) = (self.blocks[&offset], size.checked_next_multiple_of(GRAIN)?);
        if len <= self.free(offset) - offset {
            self.take(offset, len);
            return Some(offset);
        }
        let moved = self.allocate(len, GRAIN);
        if moved.is_none() {
            self.take(offset, old);
        }
        moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_all_space_comes_back() {
        const LEN: usize = 1 << 16;
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut allocator, mut live) = (Allocator::new(LEN), Vec::<(usize, usize)>::new());
        for _ in 0..20_000 {
            let size = rng.usize(1..=1 << rng.clone().u32(..15));
            let chosen =
                (!live.is_empty() && rng.bool()).then(|| live.swap_remove(rng.usize(..live.len())));
            let block = match chosen {
                Some((offset, _)) if rng.bool() => {
                    allocator.free(offset);
                    None
                }
                Some(old) => {
                    Some(allocator.resize(old.0, size).map_or(old, |offset| (offset, size)))
                }
                None => {
                    let (alignment, room) = (1 << rng.u32(3..12), allocator.largest_gap());
                    let offset = allocator.allocate(size, alignment);
                    assert!(offset.map_or(size + alignment > room, |it| it % alignment == 0));
                    offset.map(|offset| (offset, size))
                }
            };
            if let Some((offset, size)) = block {
                assert!(offset % GRAIN == 0 && offset + size <= LEN);
                assert!(allocator.len_of(offset) >= Some(size));
                assert!(live.iter().all(|&(at, len)| at + len <= offset || offset + size <= at));
                live.push((offset, size));
            }
        }
        live.iter().for_each(|&(offset, _)| _ = allocator.free(offset));
        assert_eq!(allocator.allocate(usize::MAX, GRAIN), None);
        assert_eq!(allocator.allocate(LEN, 4096), Some(0));
    }
}
