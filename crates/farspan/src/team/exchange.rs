//! A phase in which members push items of any type to each other, and each applies those that are for it.

use std::any::type_name;
use std::borrow::Cow;
use std::marker::PhantomData;

use super::Team;

use super::courier::{Courier, Sink};
use super::round::Round;
use crate::{Result, Wire, wire};

/// A batch that has less room than this is sent.
const SHORT_ITEM: usize = 512;

/// Takes the items of a [`Team::exchange`], which has an example.
pub struct Outbox<'p, V> {
    /// By rank.
    batches: Vec<Vec<u8>>,
    courier: Courier<'p>,
    sink: &'p mut dyn Sink,
    items: PhantomData<fn(V)>,
}

impl<V: Wire> Outbox<'_, V> {
    /// Sends `item` to the member with this rank, some time before the phase ends.
    #[inline]
    #[track_caller]
    pub fn push(&mut self, rank: usize, item: V) {
        let team = self.courier.round.team;
        team.locale(rank);
        let batch = &mut self.batches[rank];

        if let Err(error) = wire::append_item(&item, batch) {
            self.courier.failure = Some(team.blame(&error));
        } else if batch.len() + SHORT_ITEM > self.courier.batch_len {
            self.ship(rank);
        }
    }

    #[cold]
    fn ship(&mut self, rank: usize) {
        // It is taken out first, in case applying an item panics.
        let mut batch = std::mem::take(&mut self.batches[rank]);
        self.courier.ship(rank, &batch, self.sink);
        batch.clear();
        batch.shrink_to(self.courier.batch_len);
        self.batches[rank] = batch;
    }
}

struct Decoder<V, F>(F, PhantomData<V>);

impl<V: Wire, F: FnMut(V)> Sink for Decoder<V, F> {
    fn take(&mut self, batch: Cow<'_, [u8]>) -> Result<()> {
        let mut rest = &batch[..];
        while !rest.is_empty() {
            self.0(wire::take_item(&mut rest)?);
        }
        Ok(())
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
        apply: impl FnMut(V),
        body: impl FnOnce(&mut Outbox<'_, V>) -> R,
    ) -> Result<R> {
        let (courier, batches) = (Courier::begin(self)?, vec![Vec::new(); self.team.size()]);
        let sink = &mut Decoder(apply, PhantomData);
        let mut outbox = Outbox { batches, courier, sink, items: PhantomData };
        let result = body(&mut outbox);
        outbox.courier.finish(&|rank| &outbox.batches[rank], outbox.sink).map(|()| result)
    }
}
