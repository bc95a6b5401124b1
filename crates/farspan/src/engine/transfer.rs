//! Starting puts, gets and atomics on memory that is not mapped here, and waiting for them.
//!
//! A short operation that need not complete at once is packed with others. Anything else is native: the
//! provider's own RMA or atomic.

use farspan_fabric::{Atomic, AtomicType, Direction, Window};

use super::outbound::{Peer, ROOM};
use super::record::{self, Kind, WORD, header};
use super::{Engine, Guard, Rest, Shared, SlotId, Then};
use crate::access::Spaced;

/// Puts and gets up to this long are packed on any provider.
pub(crate) const PACK_LIMIT: usize = 4096;
/// The same where the provider's RMA is itself a message, whose fixed cost outweighs copying this much.
const SOFTWARE_PACK_LIMIT: usize = 16 << 10;
/// The most bytes of elements in one strided record.
pub(crate) const MOST_SPACED: usize = ROOM - 4 * WORD;
/// A packet's requests ask for at most this many packets of answers.
const ANSWER_RATIO: usize = 4;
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

const fn get_charge(len: usize) -> usize {
    2 * WORD + len / ANSWER_RATIO
}

impl Peer {
    #[inline(always)]
    fn add_get(&mut self, address: u64, to: *mut u8, len: usize) {
        record::write_access(&mut self.open, Kind::Get, address, len);
        self.answers.push_back(to);
    }

    /// A word that continues the record before it joins that record.
    #[inline(always)]
    fn add_word(&mut self, address: u64, word: [u8; WORD]) {
        let (len, run) = (self.open.len(), &mut self.run);
        if (run.address, run.end) == (address, len) && self.open[run.count_at] < u8::MAX {
            self.open[run.count_at] += 1;
            self.open.extend_from_slice(&word);
        } else {
            // The count is the second byte of the record.
            run.count_at = len + 1;
            self.open.extend_from_slice([header(Kind::Words, 1, address), word].as_flattened());
        }
        (run.address, run.end) = (address + WORD as u64, self.open.len());
    }
}

/// The commonest unordered operations, which are complete at the next fence.
impl Shared {
    #[inline(always)]
    pub fn put_word(&self, Target { locale, address, .. }: Target, word: [u8; WORD]) {
        let words = [address, u64::from_ne_bytes(word)];
        self.pack(locale, 2 * WORD, words, |peer, [address, word]| {
            peer.add_word(address, word.to_ne_bytes())
        });
    }

    /// # Safety
    /// `to` must stay valid for a word until then.
    #[inline(always)]
    pub unsafe fn get_word(&self, Target { locale, address, .. }: Target, to: *mut u8) {
        self.pack(locale, get_charge(WORD), [address, to as u64], |peer, [address, to]| {
            peer.add_get(address, to as *mut u8, WORD)
        });
    }

    /// An atomic operation that neither fetches nor compares, by the CPU of `actor`, at an address of its own.
    #[inline(always)]
    pub fn apply_later(&self, actor: usize, address: u64, atomic: Atomic) {
        self.pack(actor, 2 * WORD, record::update(address, atomic), |peer, words| {
            peer.open.extend_from_slice(words.map(u64::to_ne_bytes).as_flattened())
        });
    }
}

impl Engine {
    /// Whether a put or get of `len` bytes should be packed. One that is `alone` will have no company.
    pub fn should_pack(&mut self, len: usize, alone: bool) -> bool {
        match (self.network().endpoint.is_software(), alone) {
            (true, false) => len <= SOFTWARE_PACK_LIMIT,
            // Unlike RMA, a message tells its target that there is traffic, and keeps it polling.
            (true, true) => len <= PACK_LIMIT,
            (false, _) => len <= PACK_LIMIT && !alone,
        }
    }

    #[inline(always)]
    pub fn pack_put(&mut self, target: Target, bytes: &[u8]) {
        let packet = &mut self.reserve_unordered(target.locale, 2 * WORD + bytes.len()).open;
        record::write_access(packet, Kind::Put, target.address, bytes.len());
        packet.extend_from_slice(bytes);
    }

    /// # Safety
    /// `to` must stay valid for `len` bytes until the get is confirmed.
    #[inline(always)]
    pub unsafe fn pack_get(&mut self, target: Target, to: *mut u8, len: usize) {
        self.reserve_unordered(target.locale, get_charge(len)).add_get(target.address, to, len);
    }

    /// Moves short elements with gaps between them, at most [`MOST_SPACED`] bytes in all.
    ///
    /// # Safety
    /// `local` must be valid, and for a get stay so until that is confirmed.
    pub unsafe fn pack_spaced(&mut self, way: Direction, to: usize, local: Spaced, remote: Spaced) {
        let len = local.len();
        if way == Direction::Get {
            let peer = self.reserve_unordered(to, 4 * WORD + len / ANSWER_RATIO);
            record::write_spaced(&mut peer.open, Kind::SpacedGet, remote);
            return peer.spaced_answers.push_back(local);
        }
        let packet = &mut self.reserve_unordered(to, 4 * WORD + len).open;
        record::write_spaced(packet, Kind::SpacedPut, remote);
        // SAFETY: the caller vouches for the elements, which fill that many bytes.
        unsafe {
            record::write_with(packet, len, |dense| {
                local.copy(Direction::Get, local.dense_at(dense))
            })
        };
    }

    /// Gets the elements of `size` bytes (at most [`PACK_LIMIT`]) at these indices from `target`.
    ///
    /// # Safety
    /// `to` must stay valid for all of them until the gather is confirmed.
    pub unsafe fn pack_gather(
        &mut self,
        target: Target,
        size: usize,
        indices: &[[u8; 4]],
        mut to: *mut u8,
    ) {
        for part in indices.chunks((ROOM - 3 * WORD) / size.max(4)) {
            let charge = (4 * part.len()).max(size * part.len() / ANSWER_RATIO);
            let peer = self.reserve_unordered(target.locale, 3 * WORD + charge);
            peer.open.extend_from_slice(&header(Kind::Gather, 0, target.address));
            peer.open.extend_from_slice(bytemuck::bytes_of(&[size as u64, part.len() as u64]));
            peer.open.extend_from_slice(part.as_flattened());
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
    /// do so anyway, so this waits only when a native one is involved, or a store might overtake one.
    pub fn order(mut self) {
        if self.transfers.native > 0 || self.outboxes.peers[crate::job::get().here].touched {
            self.fence()
        } else {
            self.transfers.orders += 1
        }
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
