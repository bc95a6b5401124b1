//! Grids of any number of dimensions, cut into one box per member, each wrapped in a halo of copies of its
//! neighbours' edges.

use std::any::type_name;
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;

use super::Element;
use crate::budget::Reservation;
use crate::os::Mapping;
use crate::team::{FIRST_TAG, mix};
use crate::{Result, Team, job, region};

/// The shape of a [`Grid`], which has an example.
#[derive(Clone, Copy, Debug)]
pub struct Mesh<const D: usize> {
    extent: [usize; D],
    halo: usize,
    periodic: [bool; D],
}

impl<const D: usize> Mesh<D> {
    /// This many points along each axis, a halo of one, and edges that do not wrap.
    pub fn new(extent: [usize; D]) -> Self {
        Mesh { extent, halo: 1, periodic: [false; D] }
    }

    /// Sets the halo's depth.
    pub fn halo(self, halo: usize) -> Self {
        Mesh { halo, ..self }
    }

    /// Sets the axes along which the grid wraps around.
    pub fn periodic(self, periodic: [bool; D]) -> Self {
        Mesh { periodic, ..self }
    }

    /// How many boxes there are along each axis: each prime factor cuts the axis with the longest boxes.
    /// While the others have room the last counts for less, since each point of a face across it takes a
    /// cache line.
    fn cuts(&self, members: usize) -> [usize; D] {
        let (mut factors, mut rest) = (Vec::new(), members);
        for factor in 2..=members {
            while rest.is_multiple_of(factor) {
                factors.push(factor);
                rest /= factor;
            }
        }
        let mut cuts = [1; D];
        for factor in factors.into_iter().rev() {
            let merit = |&axis: &usize| {
                let len = self.extent[axis] / cuts[axis];
                let has_room = len / factor / 16 >= self.halo.max(1);
                len.saturating_mul(if axis < D - 1 && has_room { 8 } else { 1 })
            };
            let longest = (0..D).rev().max_by_key(merit).expect("there is an axis");
            cuts[longest] *= factor;
        }
        cuts
    }
}

/// A row-major grid of which each member owns a box, in ordinary memory, indexed by global coordinates.
///
/// A member can also index its halo: the points around its box, corners included, which
/// [`exchange_halo`](Self::exchange_halo) fills. Beyond a periodic edge coordinates carry on (-1 holds the
/// last point); beyond any other they hold zeros, or what the program put there. Any other point panics.
///
/// ```
/// use farspan::{Grid, Mesh};
///
/// farspan::run_spmd(|team| {
///     let mesh = Mesh::new([8, 8]).halo(1).periodic([true, true]);
///     let mut grid = Grid::from_fn(team, mesh, |[i, j]| 8 * i + j)?;
///     grid.exchange_halo(team)?;
///     for [i, j] in grid.points() {
///         assert_eq!(grid[[i - 1, j + 1]], 8 * (i - 1).rem_euclid(8) + (j + 1) % 8);
///     }
///     let [rows, columns] = grid.owned();
///     assert_eq!(grid.interior(), grid.owned());
///     grid.row_mut([rows.start, columns.start], columns.len()).fill(0);
///     assert_eq!(grid.row([rows.start, columns.start], 1), [0]);
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
pub struct Grid<T, const D: usize> {
    mesh: Mesh<D>,
    owned: [Range<isize>; D],
    /// The first stored point and the number stored along each axis, halo included.
    origin: [isize; D],
    stored: [usize; D],
    /// The ranks before and after this one along each axis.
    neighbours: [[Option<usize>; 2]; D],
    id: u64,
    members: Arc<[usize]>,
    memory: (Mapping, Reservation),
    elements: std::marker::PhantomData<T>,
}

/// The points of a box, last axis fastest.
fn points_of<const D: usize>(ranges: [Range<isize>; D]) -> impl Iterator<Item = [isize; D]> {
    let first = ranges
        .iter()
        .all(|range| !range.is_empty())
        .then(|| ranges.each_ref().map(|range| range.start));
    std::iter::successors(first, move |&(mut point)| {
        for axis in (0..D).rev() {
            point[axis] += 1;
            if point[axis] < ranges[axis].end {
                return Some(point);
            }
            point[axis] = ranges[axis].start;
        }
        None
    })
}

/// The first point and the length of each of a box's runs along the last axis.
fn rows_of<const D: usize>(
    mut ranges: [Range<isize>; D],
) -> impl Iterator<Item = ([isize; D], usize)> {
    let len = ranges[D - 1].len();
    ranges[D - 1].end = ranges[D - 1].start + isize::from(len > 0);
    points_of(ranges).map(move |start| (start, len))
}

impl<T: Element, const D: usize> Grid<T, D> {
    /// Collectively allocates a grid in which the owner of each point has put `value(point)`.
    #[track_caller]
    pub fn from_fn(
        team: &Team,
        mesh: Mesh<D>,
        mut value: impl FnMut([isize; D]) -> T,
    ) -> Result<Self> {
        const {
            assert!(
                D > 0 && size_of::<T>() > 0 && align_of::<T>() <= 4096,
                "a grid needs an axis, and sized elements"
            )
        };
        let digest = (0..D).fold(mesh.halo as u64, |digest, axis| {
            mix(mix(digest, mesh.extent[axis] as u64), mesh.periodic[axis].into())
        });
        let id = team.begin("Grid::from_fn", type_name::<T>(), digest)?.meet()?;
        let cuts = mesh.cuts(team.size());
        if (0..D).any(|axis| {
            mesh.extent[axis] / cuts[axis] < mesh.halo.max(1) || mesh.extent[axis] > 1 << 48
        }) {
            let (extent, halo) = (mesh.extent, mesh.halo);
            return Err(crate::Error::other(format!(
                "a grid of {extent:?} cannot be cut into {cuts:?} boxes that are each as deep as its halo of {halo}"
            )));
        }
        let step = |axis: usize| cuts[axis + 1..].iter().product::<usize>();
        let place = |axis: usize| team.rank() / step(axis) % cuts[axis];
        let bound = |axis: usize, cut: usize| {
            (mesh.extent[axis] as u128 * cut as u128 / cuts[axis] as u128) as isize
        };
        let owned: [_; D] =
            std::array::from_fn(|axis| bound(axis, place(axis))..bound(axis, place(axis) + 1));
        let neighbours = std::array::from_fn(|axis| {
            [-1, 1].map(|way| {
                let (next, count) = (place(axis) as isize + way, cuts[axis] as isize);
                let rank = team.rank() - place(axis) * step(axis)
                    + next.rem_euclid(count) as usize * step(axis);
                (mesh.periodic[axis] || (0..count).contains(&next)).then_some(rank)
            })
        });
        let origin = owned.each_ref().map(|range| range.start - mesh.halo as isize);
        let stored = owned.each_ref().map(|range| range.len() + 2 * mesh.halo);
        let memory = region::allocate_private(
            team,
            stored.into_iter().fold(size_of::<T>(), usize::saturating_mul),
        )?;
        let members = team.members().clone();
        let mut grid = Grid {
            mesh,
            owned,
            origin,
            stored,
            neighbours,
            id,
            members,
            memory,
            elements: Default::default(),
        };
        for (mut point, len) in rows_of(grid.owned()) {
            for element in grid.row_mut(point, len) {
                *element = value(point);
                point[D - 1] += 1;
            }
        }
        Ok(grid)
    }

    /// The box that this locale owns.
    pub fn owned(&self) -> [Range<isize>; D] {
        self.owned.clone()
    }

    /// The same, less the points within a halo's depth of an edge that does not wrap.
    pub fn interior(&self) -> [Range<isize>; D] {
        std::array::from_fn(|axis| {
            let rim = if self.mesh.periodic[axis] { 0 } else { self.mesh.halo as isize };
            self.owned[axis].start.max(rim)
                ..self.owned[axis].end.min(self.mesh.extent[axis] as isize - rim)
        })
    }

    /// The points that this locale owns, last axis fastest.
    pub fn points(&self) -> impl Iterator<Item = [isize; D]> + use<T, D> {
        points_of(self.owned())
    }

    #[inline(always)]
    #[track_caller]
    fn locate(&self, start: [isize; D], len: usize) -> *mut [T] {
        let mut offset = 0;
        for axis in 0..D {
            let (along, span) = (
                start[axis].wrapping_sub(self.origin[axis]) as usize,
                if axis == D - 1 { len } else { 1 },
            );
            if along > self.stored[axis] || span > self.stored[axis] - along {
                self.out_of_reach(start, len);
            }
            offset = offset * self.stored[axis] + along;
        }
        std::ptr::slice_from_raw_parts_mut(
            self.memory.0.start.cast::<T>().wrapping_add(offset),
            len,
        )
    }

    #[cold]
    #[track_caller]
    fn out_of_reach(&self, start: [isize; D], len: usize) -> ! {
        let run = if len == 1 { String::new() } else { format!("a row of {len} from ") };
        panic!(
            "{run}{start:?} is outside this locale's box {:?} and its halo of {}",
            self.owned, self.mesh.halo
        )
    }

    /// `len` points along the last axis, from `start`. Loops over rows vectorise.
    #[inline]
    #[track_caller]
    pub fn row(&self, start: [isize; D], len: usize) -> &[T] {
        // SAFETY: the row is inside memory that only this grid can reach, and that started as zeros.
        unsafe { &*self.locate(start, len) }
    }

    /// The same, to change.
    #[inline]
    #[track_caller]
    pub fn row_mut(&mut self, start: [isize; D], len: usize) -> &mut [T] {
        // SAFETY: as in `row`.
        unsafe { &mut *self.locate(start, len) }
    }

    /// A layer of the halo's depth across the whole stored box, from `start` along `axis`.
    fn layer(&self, axis: usize, start: isize) -> [Range<isize>; D] {
        let mut ranges: [_; D] =
            std::array::from_fn(|a| self.origin[a]..self.origin[a] + self.stored[a] as isize);
        ranges[axis] = start..start + self.mesh.halo as isize;
        ranges
    }

    /// Collectively copies the neighbours' edges into this locale's halo. It waits only for the neighbours.
    #[track_caller]
    pub fn exchange_halo(&mut self, team: &Team) -> Result<()> {
        let round =
            team.begin_on(&self.members, "Grid::exchange_halo", type_name::<T>(), self.id)?;
        let depth = self.mesh.halo as isize;
        // Each axis passes on what the earlier ones received, which fills the corners.
        for axis in 0..D {
            let (Range { start, end }, tag) =
                (self.owned[axis].clone(), |side| FIRST_TAG + (2 * axis + side) as u16);
            if self.neighbours[axis] == [Some(team.rank()); 2] {
                self.wrap_around(axis);
                continue;
            }
            let sides = self.neighbours[axis]
                .into_iter()
                .enumerate()
                .filter_map(|(side, rank)| Some((side, rank?)));
            for (side, rank) in sides.clone() {
                let layer = self.layer(axis, [start, end - depth][side]);
                let mut values = Vec::with_capacity(layer.iter().map(Range::len).product());
                for (point, len) in rows_of(layer) {
                    // A column has rows of one element, which are not worth a call of `memcpy`.
                    match self.row(point, len) {
                        &[value] => values.push(value),
                        row => values.extend_from_slice(row),
                    }
                }
                let mut engine = job::engine();
                round.post(&mut engine, rank, tag(side), bytemuck::cast_slice(&values).into());
                engine.dispatch();
            }
            for (side, rank) in sides {
                let from = self.members[rank];
                let letter = round.receive(job::engine(), |letter| {
                    letter.tag == tag(1 - side) && letter.from == from
                })?;
                let values = letter.body.into_values::<T>();
                let mut values = &values[..];
                for (point, len) in rows_of(self.layer(axis, [start - depth, end][side])) {
                    match (
                        self.row_mut(point, len),
                        values.split_off(..len).expect("neighbours' layers match"),
                    ) {
                        ([element], &[value]) => *element = value,
                        (row, values) => row.copy_from_slice(values),
                    }
                }
            }
        }
        Ok(())
    }

    /// Fills the halo along a periodic axis that is not cut.
    fn wrap_around(&mut self, axis: usize) {
        let (Range { start, end }, depth) = (self.owned[axis].clone(), self.mesh.halo as isize);
        for (point, len) in rows_of(self.layer(axis, start)) {
            let row = |shift: isize| {
                let mut moved = point;
                moved[axis] += shift;
                self.locate(moved, len).cast::<T>()
            };
            for (from, to) in [(row(0), row(end - start)), (row(end - start - depth), row(-depth))]
            {
                // SAFETY: `locate` has checked both rows, and `&mut self` keeps others from them.
                unsafe { if len == 1 { *to = *from } else { to.copy_from(from, len) } }
            }
        }
    }
}

impl<T: Element, const D: usize> Index<[isize; D]> for Grid<T, D> {
    type Output = T;
    #[inline]
    #[track_caller]
    fn index(&self, point: [isize; D]) -> &T {
        &self.row(point, 1)[0]
    }
}

impl<T: Element, const D: usize> IndexMut<[isize; D]> for Grid<T, D> {
    #[inline]
    #[track_caller]
    fn index_mut(&mut self, point: [isize; D]) -> &mut T {
        &mut self.row_mut(point, 1)[0]
    }
}

#[cfg(test)]
mod tests {
    use super::Mesh;

    #[test]
    fn rows_stay_whole_until_boxes_would_be_thin() {
        assert_eq!(Mesh::new([2000, 2000]).cuts(8), [8, 1]);
        assert_eq!(Mesh::new([2000, 2000]).cuts(512), [64, 8]);
        assert_eq!(Mesh::new([8, 12]).halo(2).cuts(24), [4, 6]);
    }
}
