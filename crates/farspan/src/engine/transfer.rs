//! Starting puts, gets and atomics on memory that is not mapped here, and waiting for them.
//!
//! A short operation that need not complete at once is packed with others. Anything else is native: the
//! provider's own RMA or atomic.

use farspan_fabric::{Atomic, AtomicType, Direction, Window};

use super::outbound::{ROOM, Run};
use super::record::{self, Kind, WORD, header};
use super::{Engine, Guard, Rest, SlotId, Then};

/// The longest put or get that is packed.
pub(crate) const PACK_LIMIT: usize = 4096;
/// Starting transfers pauses while this many native ones are unfinished.
const MAX_NATIVE: usize = 4096;

/// A byte of some locale's memory.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub locale: usize,
    /// Its address in that locale's process.
    pub address: u64,
    pub window: Window,
}

#[derive(Default)]
pub(super) struct Transfers {
    /// Native operations in flight.
    native: usize,
    /// How many times ordering has been asked for, and how many of those a fence has followed. While they
    /// differ, packed operations must complete before a native one starts.
    orders: u64,
    honoured: u64,
}

impl Engine {
    #[inline(always)]
    pub fn pack_put(&mut self, target: Target, bytes: &[u8]) {
        let packet = &mut self.reserve_unordered(target.locale, 2 * WORD + bytes.len()).open;
        record::write_access(packet, Kind::Put, target.address, bytes.len());
        packet.extend_from_slice(bytes);
    }

    /// A put of one word. One that continues the record before it joins that record.
    #[inline(always)]
    pub fn pack_word(&mut self, target: Target, word: [u8; WORD]) {
        let peer = self.reserve_unordered(target.locale, 2 * WORD);
        let (len, Run { address, end, words }) = (peer.open.len(), peer.run);
        let words = if (address, end) == (target.address, len) && words < u8::MAX {
            // The count is the second byte of the record.
            peer.open[len - WORD * usize::from(words) - WORD + 1] = words + 1;
            peer.open.extend_from_slice(&word);
            words + 1
        } else {
            peer.open
                .extend_from_slice([header(Kind::Words, 1, target.address), word].as_flattened());
            1
        };
        peer.run = Run { address: target.address + WORD as u64, end: peer.open.len(), words };
    }

    /// # Safety
    /// `to` must stay valid for `len` bytes until the get is confirmed.
    #[inline(always)]
    pub unsafe fn pack_get(&mut self, target: Target, to: *mut u8, len: usize) {
        let peer = self.reserve_unordered(target.locale, 2 * WORD + len);
        record::write_access(&mut peer.open, Kind::Get, target.address, len);
        peer.answers.push_back(to);
    }

    /// Gets the elements of `size` bytes (at most [`PACK_LIMIT`]) at these indices from `target`.
    ///
    /// # Safety
    /// `to` must stay valid for all of them until the gather is confirmed.
    pub unsafe fn pack_gather(
        &mut self,
        target: Target,
        size: usize,
        indices: &[u32],
        mut to: *mut u8,
    ) {
        for part in indices.chunks((ROOM - 3 * WORD) / size.max(4)) {
            let peer = self.reserve_unordered(target.locale, 3 * WORD + part.len() * size.max(4));
            peer.open.extend_from_slice(&header(Kind::Gather, 0, target.address));
            peer.open.extend_from_slice(bytemuck::bytes_of(&[size as u64, part.len() as u64]));
            peer.open.extend_from_slice(bytemuck::cast_slice(part));
            peer.answers.push_back(to);
            to = to.wrapping_add(part.len() * size);
        }
    }

    /// # Safety
    /// `local` must stay valid for `len` bytes until `slot` finishes.
    pub unsafe fn native(
        &mut self,
        way: Direction,
        to: usize,
        local: *mut u8,
        remote: Window,
        len: usize,
        slot: SlotId,
    ) {
        // SAFETY: passed on to the caller.
        unsafe { self.network().endpoint.start(way, to, local, remote, len, slot.word()) };
        self.post_native(slot);
    }

    fn post_native(&mut self, slot: SlotId) {
        self.slots.add_part(slot);
        self.transfers.native += 1;
        self.outboxes.crowded |= self.transfers.native > MAX_NATIVE;
        if let Some(network) = &mut self.network {
            network.endpoint.post_waiting(&mut self.events);
        }
    }

    pub(super) fn finish_native(&mut self, slot: SlotId) {
        self.transfers.native -= 1;
        self.finish_part(slot);
    }

    #[inline(always)]
    pub fn is_on_network(&self, kind: AtomicType) -> bool {
        self.network_atomics >> kind as u8 & 1 != 0
    }

    /// Starts an atomic operation by way of the one actor for its type, as part of `slot` if there is one.
    ///
    /// # Safety
    /// `result` must be null, or stay valid for the type until the operation is complete.
    #[inline(always)]
    pub unsafe fn atomic(
        &mut self,
        target: Target,
        atomic: Atomic,
        result: *mut u8,
        slot: Option<SlotId>,
    ) {
        if self.is_on_network(atomic.kind) {
            // SAFETY: passed on to the caller.
            return unsafe { self.native_atomic(target, atomic, result, slot) };
        }
        let peer = self.reserve_unordered(target.locale, 3 * WORD);
        record::write_atomic(&mut peer.open, target.address, atomic, !result.is_null());
        if !result.is_null() {
            peer.answers.push_back(result);
        }
        if let Some(slot) = slot {
            self.confirm(target.locale, slot);
        }
    }

    /// # Safety
    /// As for [`Self::atomic`].
    #[inline(never)]
    unsafe fn native_atomic(
        &mut self,
        target: Target,
        atomic: Atomic,
        result: *mut u8,
        slot: Option<SlotId>,
    ) {
        let start = |engine: &mut Engine, slot: SlotId| {
            // SAFETY: the caller vouches for `result`; a type is on the network only with all its operations.
            unsafe {
                engine.network().endpoint.start_atomic(
                    atomic,
                    target.locale,
                    result,
                    target.window,
                    slot.word(),
                )
            };
            engine.post_native(slot);
        };
        match slot {
            Some(slot) => start(self, slot),
            None => self.detached(Then::Nothing, start),
        }
    }
}

impl Guard<'_> {
    /// Lets go after starting something that nobody waits for yet: the timer will send it. If much is
    /// outstanding, it waits for some of that, which bounds the memory that a flood can take.
    #[inline(always)]
    pub fn leave(mut self) {
        if self.outboxes.crowded {
            return self.relieve();
        }
        self.watchdog.remind();
    }

    /// The same, between the parts of a long transfer.
    #[inline(always)]
    pub fn after_any_crowding(self) -> Self {
        if !self.outboxes.crowded {
            return self;
        }
        let shared = self.shared;
        self.relieve();
        shared.lock()
    }

    #[inline(never)]
    fn relieve(mut self) {
        self.outboxes.crowded = false;
        self.poll_now();
        let has_room = |engine: &Engine| {
            engine.outboxes.window_is_open() && engine.transfers.native <= MAX_NATIVE
        };
        self.wait(Rest::Watching, |engine| has_room(engine).then_some(()));
    }

    /// Runs `start` with a fresh slot, and waits for what it adds to that slot.
    #[inline(always)]
    pub fn complete(mut self, start: impl FnOnce(&mut Engine, SlotId)) {
        let slot = self.slots.open_transfer();
        start(&mut self, slot);
        self.finish_part(slot);
        self.wait_for(slot);
    }

    /// Waits for every transfer that this locale has started.
    pub fn fence(mut self) {
        let (ticket, orders) = (self.start_fence(), self.transfers.orders);
        self.wait(Rest::Watching, |engine| {
            engine
                .slots
                .finished_before(ticket)
                .then(|| engine.transfers.honoured = orders.max(engine.transfers.honoured))
        });
    }

    /// Makes transfers that start later take effect after earlier ones to the same locale. Packed ones
    /// do so anyway, so this waits only when a native one is involved.
    pub fn order(mut self) {
        if self.transfers.native > 0 { self.fence() } else { self.transfers.orders += 1 }
    }

    /// Honours an earlier [`order`](Self::order), before a native operation. The caller must not hold a
    /// transfer's slot open.
    #[inline(always)]
    pub fn ready_for_native(self) -> Self {
        if self.transfers.orders == self.transfers.honoured {
            return self;
        }
        let shared = self.shared;
        self.fence();
        shared.lock()
    }
}
