//! Which member owns which index.

use std::iter::StepBy;
use std::ops::Range;

/// An array's length, and how its indices are dealt to the members of a team.
///
/// ```
/// use farspan::{Block, Cyclic, DistArray, Rows};
///
/// farspan::run_spmd(|team| {
///     for layout in [Block(12), Cyclic(12), Rows(3, 4)] {
///         let array = DistArray::<u8>::zeroed(team, layout)?;
///         assert!(array.len() == 12 && array.local_indices().all(|i| array.owner(i) == team.rank()));
///     }
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Each member has one run of `len / members` indices, rounded up; the last ones may have fewer.
    Block(usize),
    /// Index `i` is on member `i % members`.
    Cyclic(usize),
    /// A row-major matrix of this many rows and columns, in blocks of whole rows.
    Rows(usize, usize),
}

/// Division by a number that is known in advance, as a multiplication. Exact for dividends below 2^63.
#[derive(Clone, Copy)]
struct Divisor {
    value: usize,
    reciprocal: u64,
    shift: u32,
}

impl Divisor {
    fn new(value: usize) -> Divisor {
        let shift = value.next_power_of_two().ilog2();
        Divisor { value, reciprocal: (1u128 << (63 + shift)).div_ceil(value as u128) as u64, shift }
    }

    #[inline(always)]
    fn divide(self, dividend: usize) -> (usize, usize) {
        let quotient = ((u128::from(2 * dividend as u64) * u128::from(self.reciprocal)) >> 64)
            as usize
            >> self.shift;
        (quotient, dividend - quotient * self.value)
    }

    /// The same for numbers below 2^31, whose products a vector unit can make.
    #[inline(always)]
    fn divide_narrow(self, dividend: usize) -> (usize, usize) {
        let product = |a: u64, b: u64| u64::from(a as u32) * u64::from(b as u32);
        let quotient =
            product(dividend as u64, self.reciprocal.div_ceil(1 << 32)) >> (31 + self.shift);
        (quotient as usize, dividend - product(quotient, self.value as u64) as usize)
    }
}

/// A layout on a team of a known size.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub len: usize,
    pub members: usize,
    pub cyclic: bool,
    /// The number of members if cyclic, else the length of a block.
    divisor: Divisor,
}

/// The elements of a strided range that one member owns.
#[derive(Debug)]
pub(crate) struct Piece {
    pub rank: usize,
    /// The first one's place in the member's part, and the step there.
    pub offset: usize,
    pub stride: usize,
    /// The first one's place in the range, and the step there.
    pub first: usize,
    pub step: usize,
    pub count: usize,
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Placement {
    /// A length that no machine could hold is cut down to one that the budget refuses just the same.
    pub fn new(layout: Layout, members: usize) -> Placement {
        let (len, cyclic, divisor) = match layout {
            Layout::Block(len) => (len, false, len.div_ceil(members)),
            Layout::Cyclic(len) => (len, true, members),
            Layout::Rows(rows, columns) => (
                rows.saturating_mul(columns),
                false,
                rows.div_ceil(members).saturating_mul(columns),
            ),
        };
        Placement {
            len: len.min(1 << 62),
            members,
            cyclic,
            divisor: Divisor::new(divisor.clamp(1, 1 << 62)),
        }
    }

    /// What members must agree on.
    pub fn digest(&self) -> u64 {
        crate::team::mix(self.len as u64, 2 * self.divisor.value as u64 + u64::from(self.cyclic))
    }

    /// The index, if it is in range.
    #[inline(always)]
    #[track_caller]
    pub fn check(&self, index: usize) -> usize {
        if index >= self.len {
            out_of_range(index, self.len);
        }
        index
    }

    /// The owner of an index, and its place in the owner's part.
    #[inline(always)]
    #[track_caller]
    pub fn locate(&self, index: usize) -> (usize, usize) {
        self.owner_and_offset(self.divisor.divide(self.check(index)))
    }

    /// Replaces indices that are in range by their places in their owners' parts, and gives the owners.
    #[inline(always)]
    pub fn locate_all(&self, indices: &mut [usize], owners: &mut [u32]) {
        #[inline(always)]
        fn each(
            indices: &mut [usize],
            owners: &mut [u32],
            locate: impl Fn(usize) -> (usize, usize),
        ) {
            for (index, owner) in indices.iter_mut().zip(owners) {
                let (rank, offset) = locate(*index);
                (*owner, *index) = (rank as u32, offset);
            }
        }
        let narrow = self.len <= 1 << 31 && self.divisor.value <= 1 << 31;
        self.specialized(
            #[inline(always)]
            |it| {
                if narrow {
                    each(indices, owners, |index| {
                        it.owner_and_offset(it.divisor.divide_narrow(index))
                    });
                } else {
                    each(indices, owners, |index| it.owner_and_offset(it.divisor.divide(index)));
                }
            },
        );
    }

    #[inline(always)]
    fn owner_and_offset(&self, (quotient, remainder): (usize, usize)) -> (usize, usize) {
        if self.cyclic { (remainder, quotient) } else { (quotient, remainder) }
    }

    /// Calls `work` in such a way that, once inlined, it has code of its own for each kind of layout.
    #[inline(always)]
    pub fn specialized<R>(self, mut work: impl FnMut(Placement) -> R) -> R {
        if self.cyclic {
            work(Placement { cyclic: true, ..self })
        } else {
            work(Placement { cyclic: false, ..self })
        }
    }

    /// The index at a place in a member's part.
    #[inline]
    pub fn index_at(&self, rank: usize, offset: usize) -> usize {
        if self.cyclic { offset * self.members + rank } else { rank * self.divisor.value + offset }
    }

    /// The indices that a member owns, in the order of its part.
    pub fn indices(&self, rank: usize) -> StepBy<Range<usize>> {
        let block = |rank: usize| self.divisor.value.saturating_mul(rank).min(self.len);
        if self.cyclic {
            (rank.min(self.len)..self.len).step_by(self.members)
        } else {
            (block(rank)..block(rank + 1)).step_by(1)
        }
    }

    /// Cuts `count` indices, from `start` in steps of `stride`, by owner.
    #[track_caller]
    pub fn pieces(&self, start: usize, stride: usize, count: usize) -> impl Iterator<Item = Piece> {
        assert!(stride > 0, "a stride must be at least 1");
        if let Some(steps) = count.checked_sub(1) {
            self.locate(start.saturating_add(steps.saturating_mul(stride)));
        }
        let stride = if count > 1 { stride } else { 1 };
        let period = self.members / gcd(stride, self.members);
        let mut first = 0;
        std::iter::from_fn(move || {
            if first >= count || (self.cyclic && first >= period) {
                return None;
            }
            let (rank, offset) = self.locate(start + first * stride);
            let piece = if self.cyclic {
                let stride = stride / (self.members / period);
                Piece {
                    rank,
                    offset,
                    stride,
                    first,
                    step: period,
                    count: (count - first).div_ceil(period),
                }
            } else {
                let count = (count - first).min((self.divisor.value - offset).div_ceil(stride));
                Piece { rank, offset, stride, first, step: 1, count }
            };
            first += if self.cyclic { 1 } else { piece.count };
            Some(piece)
        })
    }
}

#[cold]
#[track_caller]
pub(super) fn out_of_range(index: usize, len: usize) -> ! {
    panic!("index {index} is outside an array of {len} elements")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn division_is_exact() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let value = (rng.usize(..=1 << 62) >> rng.u32(..63)).max(1);
            let multiple = (rng.usize(..1 << 62) >> rng.u32(..62)) / value * value;
            for dividend in
                [multiple, multiple.saturating_sub(1), multiple + value - 1, isize::MAX as usize]
            {
                assert_eq!(
                    Divisor::new(value).divide(dividend),
                    (dividend / value, dividend % value)
                );
            }
        }
    }

    #[test]
    fn pieces_cover_a_strided_range_once() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..3000 {
            let (rows, columns) = (rng.usize(1..12), rng.usize(1..12));
            let (len, stride) = (rows * columns, rng.usize(1..14));
            let layout = rng
                .choice([Layout::Block(len), Layout::Cyclic(len), Layout::Rows(rows, columns)])
                .unwrap();
            let (placement, start) = (Placement::new(layout, rng.usize(1..10)), rng.usize(..len));
            let mut found = vec![None; rng.usize(..=(len - start).div_ceil(stride))];
            for piece in placement.pieces(start, stride, found.len()) {
                for k in 0..piece.count {
                    let index = placement.indices(piece.rank).nth(piece.offset + k * piece.stride);
                    assert!(
                        std::mem::replace(&mut found[piece.first + k * piece.step], index)
                            .is_none()
                    );
                }
            }
            assert!(
                found.iter().enumerate().all(|(k, &index)| index == Some(start + k * stride)),
                "{layout:?}"
            );
        }
    }
}
