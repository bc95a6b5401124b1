//! Carrying the batches of an aggregated phase to the members that apply them.
//!
//! Batches shrink as the team grows, and a sender has only a few under way to each member, so the phase's
//! memory does not depend on how much is pushed.

use std::borrow::Cow;

use super::post::Letter;
use super::round::{FIRST_TAG, Round};
use crate::engine::MAX_INLINE;
use crate::{Error, Result, job};

/// The bytes of one batch for every member, until each is down to `SHORTEST_BATCH`.
const ALL_BATCHES: usize = 1 << 20;
const SHORTEST_BATCH: usize = 1 << 10;
/// Leaves room in the packet for receipts.
const LONGEST_BATCH: usize = MAX_INLINE - 256;
/// The bytes that may be under way to one member, from all senders, until each is down to two batches.
const ALL_UNDER_WAY: usize = 4 << 20;

const BATCH: u16 = FIRST_TAG;
/// A batch that asks for a receipt.
const RECORDED_BATCH: u16 = FIRST_TAG + 1;
/// How many batches have been taken since the last receipt.
const RECEIPT: u16 = FIRST_TAG + 2;

/// What applies a member's batches.
pub(crate) trait Sink {
    /// Applies a batch, or keeps a few for later.
    fn take(&mut self, batch: Cow<'_, [u8]>) -> Result<()>;
    /// Applies those that it has kept.
    fn catch_up(&mut self) {}
    /// Whether it would rather keep them than use a wait to apply them. Members must agree.
    fn hoards(&self) -> bool {
        false
    }
}

/// What has passed between this member and another.
#[derive(Clone, Default)]
struct Account {
    /// Batches sent with no receipt yet, and those of them that no receipt has been asked for.
    under_way: usize,
    unrecorded: usize,
    /// Batches taken since the last receipt given.
    taken: usize,
}

pub(crate) struct Courier<'p> {
    pub round: &'p Round<'p>,
    /// How long a batch should be.
    pub batch_len: usize,
    window: usize,
    accounts: Vec<Account>,
    /// The members' locales, sorted, with their ranks.
    ranks: Vec<(usize, usize)>,
    /// Once set, batches are dropped.
    pub failure: Option<Error>,
}

impl<'p> Courier<'p> {
    /// Begins a phase, once every member has.
    pub fn begin(round: &'p Round<'p>) -> Result<Self> {
        let (team, size) = (round.team, round.team.size());
        crate::fence();
        round.meet()?;
        let batch_len = (ALL_BATCHES / size).clamp(SHORTEST_BATCH, LONGEST_BATCH);
        let mut ranks: Vec<_> = team.members.iter().copied().zip(0..).collect();
        ranks.sort_unstable();
        team.phase.set(Some(round.what.0));
        Ok(Courier {
            round,
            batch_len,
            window: (ALL_UNDER_WAY / size / batch_len).clamp(2, 12),
            accounts: vec![Account::default(); size],
            ranks,
            failure: None,
        })
    }

    /// Sends a batch to the member with this rank, and takes those that have come.
    pub fn ship(&mut self, rank: usize, batch: &[u8], sink: &mut dyn Sink) {
        if self.failure.is_none() {
            self.failure =
                self.send(rank, batch, false, sink).and_then(|()| self.serve_arrived(sink)).err();
        }
    }

    fn send(&mut self, rank: usize, batch: &[u8], last: bool, sink: &mut dyn Sink) -> Result<()> {
        if rank == self.round.team.rank {
            return self.hand_over(batch.into(), sink);
        }
        while self.accounts[rank].under_way >= self.window {
            self.serve_next(sink)?;
        }
        let account = &mut self.accounts[rank];
        // A long letter can be overtaken, so it asks for its own receipt.
        let record =
            last || batch.len() > MAX_INLINE || 2 * (account.unrecorded + 1) >= self.window;
        account.under_way += 1;
        account.unrecorded = if record { 0 } else { account.unrecorded + 1 };
        let (mut engine, tag) = (job::engine(), if record { RECORDED_BATCH } else { BATCH });
        self.round.post(&mut engine, rank, tag, batch.into());
        engine.poll_now();
        Ok(())
    }

    fn hand_over(&self, batch: Cow<'_, [u8]>, sink: &mut dyn Sink) -> Result<()> {
        sink.take(batch).map_err(|error| self.round.team.blame(&error))
    }

    fn serve(&mut self, letter: Letter, sink: &mut dyn Sink) -> Result<()> {
        let rank = self.ranks[self.ranks.partition_point(|&(locale, _)| locale < letter.from)].1;
        if letter.tag == RECEIPT {
            self.accounts[rank].under_way -= usize::from(letter.body.into_bytes()[0]);
            return Ok(());
        }
        self.hand_over(letter.body.into_bytes().into(), sink)?;
        self.accounts[rank].taken += 1;
        if letter.tag == RECORDED_BATCH {
            let count = std::mem::take(&mut self.accounts[rank].taken) as u8;
            // It leaves with the next batch.
            let ((to, envelope), mut engine) =
                (self.round.address(rank, RECEIPT, 1), job::engine());
            engine.pack_message(to, envelope, [count][..].into());
            engine.leave();
        }
        Ok(())
    }

    fn serve_next(&mut self, sink: &mut dyn Sink) -> Result<()> {
        if !sink.hoards() {
            sink.catch_up();
        }
        self.serve(self.round.receive(job::engine(), |letter| letter.tag >= FIRST_TAG)?, sink)
    }

    fn serve_arrived(&mut self, sink: &mut dyn Sink) -> Result<()> {
        while let Some(letter) =
            self.round.try_receive(job::engine(), |letter| letter.tag >= FIRST_TAG)?
        {
            self.serve(letter, sink)?;
        }
        Ok(())
    }

    /// Ships the `rest` for each rank, and serves the others until everything of everyone's has been applied.
    pub fn finish<'r>(
        mut self,
        rest: &dyn Fn(usize) -> &'r [u8],
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let (size, here) = (self.round.team.size(), self.round.team.rank);
        self.round.team.phase.set(None);
        self.failure.take().map_or(Ok(()), Err)?;
        for rank in (1..=size).map(|step| (here + step) % size) {
            let batch = rest(rank);
            if !batch.is_empty() || self.accounts[rank].unrecorded > 0 {
                self.send(rank, batch, true, sink)?;
            }
        }
        for rank in 0..size {
            while self.accounts[rank].under_way > 0 {
                self.serve_next(sink)?;
            }
        }
        if sink.hoards() {
            self.round.meet_serving(Some(&mut |letter| self.serve(letter, sink)))?;
        }
        // Others may leave as soon as they have their receipts, so from here on nothing is kept.
        sink.catch_up();
        self.round.meet_serving(Some(&mut |letter| self.serve(letter, &mut Prompt(sink))))
    }
}

/// A sink that keeps nothing.
struct Prompt<'s>(&'s mut dyn Sink);

impl Sink for Prompt<'_> {
    fn take(&mut self, batch: Cow<'_, [u8]>) -> Result<()> {
        self.0.take(batch).map(|()| self.0.catch_up())
    }
}
