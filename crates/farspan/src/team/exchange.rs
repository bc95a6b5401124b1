//! A phase in which members push items of any type to each other, and each applies those that are for it.

use std::any::type_name;
use std::marker::PhantomData;

use super::Team;
use super::bins::Bins;
use super::courier::{Courier, Sink};
use super::round::Round;
use crate::{Error, Result, Wire};

/// The longest encoded item that shares a batch with others.
const SHORT_ITEM: usize = 512;

/// Takes the items of a [`Team::exchange`], which has an example.
pub struct Outbox<'p, V> {
    bins: Bins,
    courier: Courier<'p>,
    sink: &'p mut dyn Sink,
    short: [u8; SHORT_ITEM],
    items: PhantomData<fn(V)>,
}

impl<V: Wire> Outbox<'_, V> {
    /// Sends `item` to the member with this rank, some time before the phase ends.
    #[inline]
    #[track_caller]
    pub fn push(&mut self, rank: usize, item: V) {
        let team = self.courier.round.team;
        team.locale(rank);
        // The mark gives even an empty item a length.
        let item = (true, item);
        let batch = if let Ok(bytes) = postcard::to_slice(&item, &mut self.short) {
            // SAFETY: the rank was checked, the bytes are within reach, and a full bin is emptied at once.
            let full = unsafe {
                let copy = |_, (), to: *mut u8| to.copy_from(bytes.as_ptr(), bytes.len());
                self.bins.push::<1, _>(bytes.len(), |_| (rank, ()), copy)
            };
            if !full {
                return;
            }
            Ok(self.bins.take(rank))
        } else {
            crate::call::encode(&item)
        };
        match batch {
            Ok(batch) => self.courier.ship(rank, batch, self.sink),
            Err(error) => self.courier.failure = Some(team.blame(&error)),
        }
    }
}

struct Decoder<V, F>(F, PhantomData<V>);

impl<V: Wire, F: FnMut(V)> Sink for Decoder<V, F> {
    fn take(&mut self, batch: Vec<u8>) -> Result<()> {
        let mut rest = &batch[..];
        while !rest.is_empty() {
            let item;
            ((_, item), rest) = postcard::take_from_bytes::<(bool, V)>(rest).map_err(|error| {
                Error::Call(format!("cannot decode a {}: {error}", type_name::<V>()))
            })?;
            self.0(item);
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
        let (courier, mut bins) = (Courier::begin(self)?, Bins::default());
        bins.reset(self.team.size(), courier.batch_len, SHORT_ITEM);
        let sink = &mut Decoder(apply, PhantomData);
        let mut outbox = Outbox { bins, courier, sink, short: [0; _], items: PhantomData };
        let result = body(&mut outbox);
        outbox.courier.finish(&mut outbox.bins, outbox.sink).map(|()| result)
    }
}
