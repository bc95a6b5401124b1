//! Aggregation: a phase in which members push small items to each other, and each applies those that are
//! for it. Items collect in one lane per destination and travel a lane at a time.
//!
//! Lanes shrink as the team grows, and a sender has only a few unapplied at each destination, so the
//! phase's memory does not depend on how much is pushed.

use std::any::type_name;
use std::marker::PhantomData;

use super::Team;
use super::post::Letter;
use super::round::{FIRST_TAG, Round};
use crate::engine::MAX_INLINE;
use crate::{Error, Result, Wire, job};

/// The bytes of all lanes together, until each is down to `SHORTEST_LANE`.
const ALL_LANES: usize = 1 << 20;
const SHORTEST_LANE: usize = 1 << 10;
/// Leaves room in the packet for receipts.
const LONGEST_LANE: usize = MAX_INLINE - 256;
/// The bytes that may be unapplied at one member, from all senders, until each is down to two lanes.
const ALL_UNAPPLIED: usize = 4 << 20;

const BATCH: u16 = FIRST_TAG;
/// A batch that asks for a receipt.
const RECORDED_BATCH: u16 = FIRST_TAG + 1;
/// How many batches have been applied since the last receipt.
const RECEIPT: u16 = FIRST_TAG + 2;

/// Where a lane's next item goes. The lane is full once `next` is past `last`.
#[derive(Clone, Copy)]
struct Cursor {
    next: *mut u8,
    last: *mut u8,
}

/// What has passed between this member and another.
#[derive(Clone, Default)]
struct Account {
    /// Batches sent with no receipt yet, and those of them that no receipt has been asked for.
    unapplied: usize,
    unrecorded: usize,
    /// Batches applied since the last receipt given.
    applied: usize,
}

pub(crate) struct Lanes<'p> {
    cursors: Box<[Cursor]>,
    storage: Vec<u8>,
    lane_len: usize,
    window: usize,
    accounts: Vec<Account>,
    /// The members' locales, sorted, with their ranks.
    ranks: Vec<(usize, usize)>,
    round: &'p Round<'p>,
    apply: &'p mut dyn FnMut(&[u8]) -> Result<()>,
    /// Once set, items are dropped.
    failure: Option<Error>,
}

impl<'p> Lanes<'p> {
    /// Runs a phase. `body` pushes at most `reach` bytes at a time, and `apply` is given whole pushes.
    pub fn run<R>(
        round: &'p Round<'p>,
        reach: usize,
        apply: &'p mut dyn FnMut(&[u8]) -> Result<()>,
        body: impl FnOnce(Lanes<'p>) -> (Lanes<'p>, R),
    ) -> Result<R> {
        let (team, size) = (round.team, round.team.size());
        crate::fence();
        round.meet()?;
        let lane_len = (ALL_LANES / size).clamp(SHORTEST_LANE, LONGEST_LANE).max(reach);
        let mut storage = Vec::<u8>::with_capacity(lane_len * size);
        let starts = (0..size).map(|rank| storage.as_mut_ptr().wrapping_add(rank * lane_len));
        let cursors =
            starts.map(|next| Cursor { next, last: next.wrapping_add(lane_len - reach) }).collect();
        let mut ranks: Vec<_> = team.members.iter().copied().zip(0..).collect();
        ranks.sort_unstable();
        let (window, accounts) =
            ((ALL_UNAPPLIED / size / lane_len).clamp(2, 12), vec![Account::default(); size]);
        team.phase.set(Some(round.what.0));
        let (mut lanes, result) = body(Lanes {
            cursors,
            storage,
            lane_len,
            window,
            accounts,
            ranks,
            round,
            apply,
            failure: None,
        });
        team.phase.set(None);
        lanes.failure.take().map_or_else(|| lanes.finish(), Err).map(|()| result)
    }

    /// Has `write(k, place)` append an item of `len` bytes to the lane of `ranks[k]`, for each `k`. Taking
    /// several at once lets the processor find their places without waiting on the stores between.
    ///
    /// # Safety
    /// The ranks must be in the team. `write` must fill the item, and all the items together must be
    /// within the phase's `reach`.
    #[inline(always)]
    pub unsafe fn push<const N: usize>(
        &mut self,
        ranks: [usize; N],
        len: usize,
        mut write: impl FnMut(usize, *mut u8),
    ) {
        let (cursors, mut overrun) = (self.cursors.as_mut_ptr(), 0);
        let mut places = [std::ptr::null_mut(); N];
        for k in 0..N {
            // SAFETY: the caller vouches for the rank.
            let cursor = unsafe { &mut *cursors.add(ranks[k]) };
            places[k] = cursor.next;
            cursor.next = cursor.next.wrapping_add(len);
            overrun |= cursor.last.addr().wrapping_sub(cursor.next.addr()).cast_signed();
        }
        for (k, place) in places.into_iter().enumerate() {
            write(k, place);
        }
        if overrun < 0 {
            for rank in ranks {
                self.ship_if_full(rank);
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn ship_if_full(&mut self, rank: usize) {
        if self.cursors[rank].next > self.cursors[rank].last {
            let batch = self.empty_lane(rank);
            // SAFETY: the lane is not written again before this returns.
            self.ship_or_fail(rank, unsafe { &*batch });
        }
    }

    fn ship_or_fail(&mut self, rank: usize, batch: &[u8]) {
        if self.failure.is_none() {
            self.failure = self.ship(rank, batch, false).and_then(|()| self.serve_arrived()).err();
        }
    }

    /// Resets a lane, and returns what had been pushed into it.
    fn empty_lane(&mut self, rank: usize) -> *const [u8] {
        let start = self.storage.as_mut_ptr().wrapping_add(rank * self.lane_len);
        let len = std::mem::replace(&mut self.cursors[rank].next, start).addr() - start.addr();
        std::ptr::slice_from_raw_parts(start, len)
    }

    fn ship(&mut self, rank: usize, batch: &[u8], record: bool) -> Result<()> {
        if rank == self.round.team.rank {
            return self.apply(batch);
        }
        while self.accounts[rank].unapplied >= self.window {
            self.serve_next()?;
        }
        let account = &mut self.accounts[rank];
        // A long letter can be overtaken, so it asks for its own receipt.
        let record =
            record || batch.len() > MAX_INLINE || 2 * (account.unrecorded + 1) >= self.window;
        account.unapplied += 1;
        account.unrecorded = if record { 0 } else { account.unrecorded + 1 };
        let mut engine = job::engine();
        self.round.post(
            &mut engine,
            rank,
            if record { RECORDED_BATCH } else { BATCH },
            batch.into(),
        );
        engine.poll_now();
        Ok(())
    }

    fn apply(&mut self, batch: &[u8]) -> Result<()> {
        (self.apply)(batch).map_err(|error| self.round.team.blame(&error))
    }

    fn serve(&mut self, letter: Letter) -> Result<()> {
        let rank = self.ranks[self.ranks.partition_point(|&(locale, _)| locale < letter.from)].1;
        if letter.tag == RECEIPT {
            self.accounts[rank].unapplied -= usize::from(letter.bytes[0]);
            return Ok(());
        }
        self.apply(&letter.bytes)?;
        self.accounts[rank].applied += 1;
        if letter.tag == RECORDED_BATCH {
            let (count, mut engine) =
                (std::mem::take(&mut self.accounts[rank].applied) as u8, job::engine());
            // It leaves with the next batch.
            let (to, envelope) = self.round.address(rank, RECEIPT, 1);
            engine.pack_message(to, envelope, [count][..].into());
            engine.leave();
        }
        Ok(())
    }

    fn serve_next(&mut self) -> Result<()> {
        self.serve(self.round.receive(job::engine(), |letter| letter.tag >= FIRST_TAG)?)
    }

    fn serve_arrived(&mut self) -> Result<()> {
        while let Some(letter) =
            self.round.try_receive(job::engine(), |letter| letter.tag >= FIRST_TAG)?
        {
            self.serve(letter)?;
        }
        Ok(())
    }

    /// Ships what is left, and serves the others until everything of everyone's has been applied.
    fn finish(&mut self) -> Result<()> {
        let (size, here) = (self.round.team.size(), self.round.team.rank);
        for rank in (1..=size).map(|step| (here + step) % size) {
            // SAFETY: nothing is pushed any more.
            let batch = unsafe { &*self.empty_lane(rank) };
            if !batch.is_empty() || self.accounts[rank].unrecorded > 0 {
                self.ship(rank, batch, true)?;
            }
        }
        for rank in 0..size {
            while self.accounts[rank].unapplied > 0 {
                self.serve_next()?;
            }
        }
        self.round.meet_serving(Some(&mut |letter| self.serve(letter)))
    }
}

/// The longest encoded item that shares a lane with others.
const SHORT_ITEM: usize = 512;

/// Takes the items of a [`Team::exchange`], which has an example.
pub struct Outbox<'p, V> {
    lanes: Lanes<'p>,
    items: PhantomData<fn(V)>,
}

impl<V: Wire> Outbox<'_, V> {
    /// Sends `item` to the member with this rank, some time before the phase ends.
    #[inline]
    #[track_caller]
    pub fn push(&mut self, rank: usize, item: V) {
        self.lanes.round.team.locale(rank);
        // The mark gives even an empty item a length.
        let (item, mut short) = ((true, item), [0; SHORT_ITEM]);
        if let Ok(bytes) = postcard::to_slice(&item, &mut short) {
            // SAFETY: the rank was checked, and the bytes are within the phase's reach.
            return unsafe {
                self.lanes
                    .push([rank], bytes.len(), |_, to| to.copy_from(bytes.as_ptr(), bytes.len()))
            };
        }
        match crate::call::encode(&item) {
            Ok(bytes) => self.lanes.ship_or_fail(rank, &bytes),
            Err(error) => self.lanes.failure = Some(self.lanes.round.team.blame(&error)),
        }
    }
}

impl Team {
    /// A collective phase in which `body` pushes items to any members, and each member's `apply` is given
    /// those pushed to it, in no particular order. They travel in batches. Both run on the calling thread,
    /// and when this returns, all items of all members have been applied.
    ///
    /// ```
    /// farspan::run_spmd(|team| {
    ///     let mut words = Vec::new();
    ///     team.exchange(
    ///         |word: String| words.push(word),
    ///         |out| "to be or not".split(' ').for_each(|word| out.push(word.len() % team.size(), word.into())),
    ///     )?;
    ///     assert_eq!(team.all_reduce(words.len(), |a, b| a + b)?, 4 * team.size());
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn exchange<V: Wire, R>(
        &self,
        apply: impl FnMut(V),
        body: impl FnOnce(&mut Outbox<'_, V>) -> R,
    ) -> Result<R> {
        self.begin("exchange", type_name::<V>(), 0)?.exchange(apply, body)
    }
}

impl Round<'_> {
    pub fn exchange<V: Wire, R>(
        &self,
        mut apply: impl FnMut(V),
        body: impl FnOnce(&mut Outbox<'_, V>) -> R,
    ) -> Result<R> {
        let mut apply_batch = |mut batch: &[u8]| {
            while !batch.is_empty() {
                let ((_, item), rest) =
                    postcard::take_from_bytes::<(bool, V)>(batch).map_err(|error| {
                        Error::Call(format!("cannot decode a {}: {error}", type_name::<V>()))
                    })?;
                apply(item);
                batch = rest;
            }
            Ok(())
        };
        Lanes::run(self, SHORT_ITEM, &mut apply_batch, |lanes| {
            let mut outbox = Outbox { lanes, items: PhantomData };
            let result = body(&mut outbox);
            (outbox.lanes, result)
        })
    }
}
