//! The collectives. Each is one sweep along the team's schedule, with its own cargo.

use std::any::type_name;
use std::borrow::Cow;

use bytemuck::Pod;

use super::round::{Cargo, FIRST_TAG, Round};
use super::schedule::{Action, Step};
use super::{Body, Team, mix};
use crate::engine::Lent;
use crate::wire::{append_item, decode};
use crate::{Result, Wire};

/// No bytes means no value.
#[inline]
fn pack<T: Wire>(value: Option<&T>) -> Result<Cow<'static, [u8]>> {
    let Some(value) = value else { return Ok(Cow::default()) };
    let mut bytes = Vec::with_capacity(64);
    append_item(value, &mut bytes).map(|()| bytes.into())
}

#[inline]
fn unpack<T: Wire>(body: Body) -> Result<Option<T>> {
    if body.is_empty() { Ok(None) } else { decode(&body.into_bytes()).map(Some) }
}

fn join<T>(lower: Option<T>, higher: Option<T>, combine: &mut impl FnMut(T, T) -> T) -> Option<T> {
    match (lower, higher) {
        (Some(lower), Some(higher)) => Some(combine(lower, higher)),
        (lower, higher) => lower.or(higher),
    }
}

/// Combines the members' values in rank order. With a root, a value is moved towards it; without, copied
/// to everyone.
struct Fold<'t, T, F> {
    team: &'t Team,
    root: Option<usize>,
    value: Option<T>,
    combine: F,
}

impl<T: Wire, F: FnMut(T, T) -> T> Cargo for Fold<'_, T, F> {
    fn load(&mut self, step: &Step) -> Result<Cow<'_, [u8]>> {
        let Some(root) = self.root else { return pack(self.value.as_ref()) };
        let towards_root = self.team.schedule.leads_to(step, root);
        pack(self.value.take_if(|_| towards_root).as_ref())
    }

    fn unload(&mut self, step: &Step, body: Body, _: &mut Vec<Lent>) -> Result<()> {
        let (theirs, mine) = (unpack(body)?, self.value.take());
        self.value = match step.action {
            Action::FromParent => theirs,
            _ if step.peer < self.team.rank => join(theirs, mine, &mut self.combine),
            _ => join(mine, theirs, &mut self.combine),
        };
        Ok(())
    }
}

/// The same for each element of a slice, in place and with no encoding.
struct Elementwise<'v, T, F> {
    rank: usize,
    values: &'v mut [T],
    combine: F,
}

impl<T: Pod, F: FnMut(T, T) -> T> Cargo for Elementwise<'_, T, F> {
    fn load(&mut self, _: &Step) -> Result<Cow<'_, [u8]>> {
        Ok(bytemuck::cast_slice(self.values).into())
    }

    fn unload(&mut self, step: &Step, body: Body, lent: &mut Vec<Lent>) -> Result<()> {
        if step.action == Action::FromParent {
            lent.clear();
            body.copy_to(bytemuck::cast_slice_mut(self.values));
            return Ok(());
        }
        let theirs = body.into_bytes();
        lent.clear();
        let theirs = theirs.chunks_exact(size_of::<T>().max(1)).map(bytemuck::pod_read_unaligned);
        let (pairs, combine) = (self.values.iter_mut().zip(theirs), &mut self.combine);
        if step.peer < self.rank {
            pairs.for_each(|(mine, theirs)| *mine = combine(theirs, *mine));
        } else {
            pairs.for_each(|(mine, theirs)| *mine = combine(*mine, theirs));
        }
        Ok(())
    }
}

/// Passes the root's bytes on to those that lack them. Each member is sent them once.
struct Spread<B, F> {
    root: usize,
    bytes: B,
    filled: bool,
    fill: F,
}

impl<B: AsRef<[u8]>, F: FnMut(&mut B, Body)> Cargo for Spread<B, F> {
    fn load(&mut self, step: &Step) -> Result<Cow<'_, [u8]>> {
        let wanted = self.filled && !step.beneath.contains(&self.root);
        Ok(if wanted { self.bytes.as_ref().into() } else { Cow::default() })
    }

    fn unload(&mut self, _: &Step, body: Body, _: &mut Vec<Lent>) -> Result<()> {
        if !body.is_empty() && !std::mem::replace(&mut self.filled, true) {
            (self.fill)(&mut self.bytes, body);
        }
        Ok(())
    }
}

/// Combines the values of the ranks before this one.
struct Prefix<T, F> {
    rank: usize,
    before: Option<T>,
    /// Of the ranks heard from so far, and this one.
    total: Option<T>,
    /// What `total` was before each child's share was added.
    before_children: Vec<Option<T>>,
    combine: F,
}

impl<T: Wire + Clone, F: FnMut(T, T) -> T> Cargo for Prefix<T, F> {
    fn load(&mut self, step: &Step) -> Result<Cow<'_, [u8]>> {
        if step.action != Action::ToChild {
            return pack(self.total.as_ref());
        }
        pack(
            join(self.before.clone(), self.before_children.pop().flatten(), &mut self.combine)
                .as_ref(),
        )
    }

    fn unload(&mut self, step: &Step, body: Body, _: &mut Vec<Lent>) -> Result<()> {
        let theirs = unpack::<T>(body)?;
        if step.action == Action::FromChild {
            self.before_children.push(self.total.clone());
        }
        if step.action == Action::FromParent {
            self.before = theirs;
        } else if step.peer < self.rank {
            self.before = join(theirs.clone(), self.before.take(), &mut self.combine);
            self.total = join(theirs, self.total.take(), &mut self.combine);
        } else {
            self.total = join(self.total.take(), theirs, &mut self.combine);
        }
        Ok(())
    }
}

impl Round<'_> {
    /// The combination of the members' values, on `root` or else on all.
    pub fn fold<T: Wire>(
        &self,
        value: Option<T>,
        root: Option<usize>,
        combine: impl FnMut(T, T) -> T,
    ) -> Result<Option<T>> {
        let mut fold = Fold { team: self.team, root, value, combine };
        self.sweep(&mut fold, None)?;
        Ok(fold.value)
    }

    pub fn gather<T: Wire>(&self, value: T, root: Option<usize>) -> Result<Option<Vec<T>>> {
        self.fold(Some(vec![value]), root, |mut lower, higher| {
            lower.extend(higher);
            lower
        })
    }

    /// Each member combines one share of the elements for all. However large the team, each then moves about
    /// twice its slice.
    fn reduce_in_shares<T: Pod>(
        &self,
        values: &mut [T],
        mut combine: impl FnMut(T, T) -> T,
    ) -> Result<()> {
        let (team, len) = (self.team, values.len());
        let share = |rank: usize| rank * len / team.size()..(rank + 1) * len / team.size();
        let mut terms = vec![Vec::new(); team.size()];
        let parts = team.others().map(|rank| (rank, bytemuck::cast_slice(&values[share(rank)])));
        self.send_apart(FIRST_TAG, parts, || {
            self.meet()?;
            team.others().try_for_each(|rank| {
                self.receive_apart(FIRST_TAG, rank).map(|body| terms[rank] = body.into_values())
            })
        })?;

        let mut rest = values;
        let mut shares: Vec<_> =
            (0..team.size()).map_while(|rank| rest.split_off_mut(..share(rank).len())).collect();
        let total = std::mem::take(&mut shares[team.rank]);
        for lower in terms[..team.rank].iter().rev() {
            total.iter_mut().zip(lower).for_each(|(total, &term)| *total = combine(term, *total));
        }
        for higher in &terms[team.rank + 1..] {
            total.iter_mut().zip(higher).for_each(|(total, &term)| *total = combine(*total, term));
        }

        let parts = team.others().map(|rank| (rank, bytemuck::cast_slice(total)));
        self.send_apart(FIRST_TAG + 1, parts, || {
            team.others().try_for_each(|rank| {
                let body = self.receive_apart(FIRST_TAG + 1, rank)?;
                body.copy_to(bytemuck::cast_slice_mut(shares[rank]));
                Ok(())
            })
        })
    }

    fn spread<T: Wire>(&self, root: usize, value: Option<T>) -> Result<T> {
        let blame = |error| self.team.blame(&error);
        let (bytes, filled) = (pack(value.as_ref()).map_err(blame)?.into_owned(), value.is_some());
        let fill = |bytes: &mut Vec<u8>, body: Body| *bytes = body.into_bytes();
        let mut spread = Spread { root, bytes, filled, fill };
        self.sweep(&mut spread, None)?;
        value.map_or_else(|| decode(&spread.bytes).map_err(blame), Ok)
    }
}

/// The bytes that are worth a letter to each member.
const SHORTEST_SHARE: usize = 32 << 10;
const EVERYONE: &str = "with no root, every member gets the result";

impl Team {
    #[track_caller]
    pub(crate) fn check_root(&self, root: usize) -> u64 {
        self.locale(root);
        root as u64
    }

    /// Completes this locale's transfers, then waits for every member to have done the same.
    ///
    /// ```
    /// farspan::run_spmd(|team| team.barrier())?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        crate::fence();
        self.begin("barrier", "", 0)?.meet().map(drop)
    }

    /// Gives every member the value that `make` returns on `root`, the only place where it runs.
    ///
    /// ```
    /// farspan::run_spmd(|team| Ok(assert_eq!(team.broadcast(0, || "hi".to_owned())?, "hi")))?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn broadcast<T: Wire>(&self, root: usize, make: impl FnOnce() -> T) -> Result<T> {
        let value = (self.rank == root).then(make);
        self.begin("broadcast", type_name::<T>(), self.check_root(root))?.spread(root, value)
    }

    /// Overwrites every member's `values`, which must be equally long, with those of `root`.
    ///
    /// ```
    /// farspan::run_spmd(|team| {
    ///     let mut ranks = [team.rank(); 3];
    ///     team.broadcast_slice(0, &mut ranks)?;
    ///     assert_eq!(ranks, [0; 3]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn broadcast_slice<T: Pod + Send>(&self, root: usize, values: &mut [T]) -> Result<()> {
        let round = self.begin(
            "broadcast_slice",
            type_name::<T>(),
            mix(self.check_root(root), values.len() as u64),
        )?;
        let fill = |bytes: &mut &mut [u8], body: Body| body.copy_to(bytes);
        let (bytes, filled) = (bytemuck::cast_slice_mut(values), self.rank == root);
        round.sweep(&mut Spread { root, bytes, filled, fill }, None)
    }

    /// Combines the members' values in rank order, and gives the result to `root`. `combine` must be
    /// associative.
    ///
    /// ```
    /// farspan::run_spmd(|team| {
    ///     let greatest = team.reduce(0, team.rank(), usize::max)?;
    ///     assert_eq!(greatest, (team.rank() == 0).then_some(team.size() - 1));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn reduce<T: Wire>(
        &self,
        root: usize,
        value: T,
        combine: impl FnMut(T, T) -> T,
    ) -> Result<Option<T>> {
        self.begin("reduce", type_name::<T>(), self.check_root(root))?.fold(
            Some(value),
            Some(root),
            combine,
        )
    }

    /// The same, with the result on every member. All get the same bits, even from floating-point sums.
    ///
    /// ```
    /// farspan::run_spmd(|team| Ok(assert_eq!(team.all_reduce(1, |a, b| a + b)?, team.size())))?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn all_reduce<T: Wire>(&self, value: T, combine: impl FnMut(T, T) -> T) -> Result<T> {
        Ok(self
            .begin("all_reduce", type_name::<T>(), 0)?
            .fold(Some(value), None, combine)?
            .expect(EVERYONE))
    }

    /// [`all_reduce`](Self::all_reduce) for each element of equally long slices, in place.
    ///
    /// ```
    /// farspan::run_spmd(|team| {
    ///     let mut counts = [1, 2];
    ///     team.all_reduce_slice(&mut counts, |a, b| a + b)?;
    ///     assert_eq!(counts, [team.size(), 2 * team.size()]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn all_reduce_slice<T: Pod + Send>(
        &self,
        values: &mut [T],
        combine: impl FnMut(T, T) -> T,
    ) -> Result<()> {
        let round = self.begin("all_reduce_slice", type_name::<T>(), values.len() as u64)?;
        if self.size() > 2 && size_of_val(values) / self.size() >= SHORTEST_SHARE {
            return round.reduce_in_shares(values, combine);
        }
        round.sweep(&mut Elementwise { rank: self.rank, values, combine }, None)
    }

    /// Combines the values of the ranks before this one; rank 0 gets `None`.
    ///
    /// ```
    /// farspan::run_spmd(|team| Ok(assert_eq!(team.scan(10, |a, b| a + b)?.unwrap_or(0), 10 * team.rank())))?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn scan<T: Wire + Clone>(
        &self,
        value: T,
        combine: impl FnMut(T, T) -> T,
    ) -> Result<Option<T>> {
        let mut prefix = Prefix {
            rank: self.rank,
            before: None,
            total: Some(value),
            before_children: Vec::new(),
            combine,
        };
        self.begin("scan", type_name::<T>(), 0)?.sweep(&mut prefix, None)?;
        Ok(prefix.before)
    }

    /// Gives `root` every member's value, in rank order.
    ///
    /// ```
    /// farspan::run_spmd(|team| {
    ///     if let Some(hosts) = team.gather(0, farspan::hostname())? {
    ///         assert_eq!(hosts.len(), team.size());
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn gather<T: Wire>(&self, root: usize, value: T) -> Result<Option<Vec<T>>> {
        self.begin("gather", type_name::<T>(), self.check_root(root))?.gather(value, Some(root))
    }

    /// Gives every member every member's value, in rank order. See [`Team`] for an example.
    #[track_caller]
    pub fn all_gather<T: Wire>(&self, value: T) -> Result<Vec<T>> {
        Ok(self.begin("all_gather", type_name::<T>(), 0)?.gather(value, None)?.expect(EVERYONE))
    }
}
