//! Packing records into packets, one open packet for each locale, and handing packets to a transport.

use std::borrow::Cow;
use std::collections::VecDeque;

use super::record::{Kind, Topic, WORD, header};
use super::{Engine, Shared, SlotId, Then};
use crate::access::Spaced;
use crate::job;
use crate::transport::PACKET;

/// The bytes of a packet that records may fill. The rest is for a closing `Sync`.
pub(super) const ROOM: usize = PACKET - WORD;
const ENVELOPE: usize = 4 * WORD;
/// The longest message that travels in one packet.
pub(crate) const MAX_INLINE: usize = ROOM - ENVELOPE;
/// Between nodes, a longer message than this is read by its receiver.
const MAX_STREAM: usize = 128 << 10;
/// Unordered operations pause while this many full packets are unacknowledged.
const WINDOW: usize = 32;
/// With this many packets open, all are sent, so memory does not grow with the number of locales.
const MAX_OPEN: usize = 128;

/// A message's topic, and three words whose meaning depends on it.
#[derive(Clone, Copy)]
pub(crate) struct Envelope(pub Topic, pub [u64; 3]);

enum Sealed {
    Packet(Vec<u8>),
    /// Bytes to send in records of this kind, and how many have gone.
    Stream(Kind, Cow<'static, [u8]>, usize),
}

/// The last `Words` record of an open packet: the address and the place that follow it, and where its count is.
#[derive(Clone, Copy, Default)]
pub(super) struct Run {
    pub address: u64,
    pub end: usize,
    pub count_at: usize,
}

#[derive(Default)]
pub(super) struct Peer {
    pub run: Run,
    pub open: Vec<u8>,
    /// What `open` may still take. A request counts as a share of its answer if that is longer.
    room: usize,
    sealed: VecDeque<Sealed>,
    /// Whether it is in `Outboxes::waiting`.
    waiting: bool,
    /// Whether anything waiting is more than a letter.
    urgent: bool,
    /// Whether unordered operations have been appended since the last `Sync`.
    unsynced: bool,
    /// Whether a confirmation has been asked of it, and none has come since.
    awaited: bool,
    /// Whether it is in `Outboxes::touched`.
    pub touched: bool,
    /// Where the answers to its outstanding requests go, oldest first.
    pub answers: VecDeque<*mut u8>,
    pub spaced_answers: VecDeque<Spaced>,
    /// The long message that it is sending here: its envelope, its length and the bytes so far.
    pub incoming: Option<Box<(Envelope, usize, Vec<u8>)>>,
}

pub(super) struct Outboxes {
    pub peers: Box<[Peer]>,
    /// Locales with something to send.
    waiting: Vec<usize>,
    /// Locales that unordered operations have gone to since the last fence.
    touched: Vec<usize>,
    spare: Vec<Vec<u8>>,
    /// How many peers are `awaited`.
    awaited: usize,
    pub unacknowledged: usize,
    /// Set when a packet fills up: whoever is filling it should poll before going on.
    pub crowded: bool,
}

impl Outboxes {
    pub fn new(locales: usize) -> Self {
        let peers = (0..locales).map(|_| Peer::default()).collect();
        Outboxes {
            peers,
            waiting: Vec::new(),
            touched: Vec::new(),
            spare: Vec::new(),
            awaited: 0,
            unacknowledged: 0,
            crowded: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    #[inline(always)]
    pub fn set_awaited(&mut self, locale: usize, awaited: bool) {
        self.awaited += usize::from(awaited);
        self.awaited -= usize::from(std::mem::replace(&mut self.peers[locale].awaited, awaited));
    }

    pub fn window_is_open(&self) -> bool {
        self.unacknowledged < WINDOW
    }
}

impl Shared {
    /// Has `write` add an unordered operation of `len` bytes to the packet for `to`, and leaves it to the timer.
    /// What it needs comes as two words, so that it stays in registers.
    #[inline(always)]
    pub(super) fn pack(
        &self,
        to: usize,
        len: usize,
        words: [u64; 2],
        write: impl FnOnce(&mut Peer, [u64; 2]),
    ) {
        // After the first of a burst there is nothing to keep track of.
        if let Some(mut engine) = self.engine.try_lock()
            && engine.watchdog.is_due()
            && let Some(peer) = engine.outboxes.peers.get_mut(to)
            && peer.unsynced
            && peer.room >= len
        {
            (peer.room, peer.urgent) = (peer.room - len, true);
            return write(peer, words);
        }
        self.pack_first(to, len, (words[0], words[1]), write);
    }

    #[cold]
    #[inline(never)]
    fn pack_first(
        &self,
        to: usize,
        len: usize,
        words: (u64, u64),
        write: impl FnOnce(&mut Peer, [u64; 2]),
    ) {
        let mut engine = self.lock();
        write(engine.reserve_unordered(to, len), words.into());
        engine.leave();
    }
}

impl Engine {
    /// The outbox of `to`, with room for `len` bytes.
    #[inline(always)]
    fn reserve(&mut self, to: usize, len: usize) -> &mut Peer {
        if self.outboxes.peers[to].room < len {
            self.next_packet(to);
        }
        let peer = &mut self.outboxes.peers[to];
        peer.room -= len;
        peer
    }

    #[inline(always)]
    pub(super) fn reserve_urgent(&mut self, to: usize, len: usize) -> &mut Vec<u8> {
        let peer = self.reserve(to, len);
        peer.urgent = true;
        &mut peer.open
    }

    /// The same, for an operation that a fence must confirm.
    #[inline(always)]
    pub(super) fn reserve_unordered(&mut self, to: usize, len: usize) -> &mut Peer {
        let peer = self.reserve(to, len);
        (peer.urgent, peer.unsynced) = (true, true);
        if !std::mem::replace(&mut peer.touched, true) {
            self.outboxes.touched.push(to);
        }
        &mut self.outboxes.peers[to]
    }

    #[inline(never)]
    fn next_packet(&mut self, to: usize) {
        if !self.outboxes.peers[to].open.is_empty() {
            if std::mem::take(&mut self.outboxes.peers[to].unsynced) {
                self.outboxes.unacknowledged += 1;
                self.outboxes.crowded = true;
                self.detached(Then::OpenWindow, |engine, slot| {
                    engine.slots.add_part(slot);
                    engine.outboxes.peers[to].open.extend_from_slice(&header(
                        Kind::Sync,
                        0,
                        slot.word(),
                    ));
                });
            }
            self.seal(to);
            self.send_waiting(to);
        } else if self.outboxes.waiting.len() >= MAX_OPEN
            && self.outboxes.waiting.len().is_multiple_of(MAX_OPEN)
        {
            self.flush();
        }
        let peer = &mut self.outboxes.peers[to];
        peer.open = self.outboxes.spare.pop().unwrap_or_else(|| Vec::with_capacity(PACKET));
        (peer.room, peer.run) = (ROOM, Run::default());
        if !std::mem::replace(&mut peer.waiting, true) {
            self.outboxes.waiting.push(to);
        }
    }

    fn seal(&mut self, to: usize) {
        let peer = &mut self.outboxes.peers[to];
        peer.room = 0;
        peer.sealed.push_back(Sealed::Packet(std::mem::take(&mut peer.open)));
    }

    /// Queues bytes of any length, in records of [`ROOM`] bytes, after what has been packed for `to`.
    pub(super) fn stream(&mut self, to: usize, kind: Kind, bytes: Cow<'static, [u8]>) {
        self.reserve_urgent(to, WORD);
        self.seal(to);
        self.outboxes.peers[to].sealed.push_back(Sealed::Stream(kind, bytes, 0));
    }

    pub(super) fn append_word(&mut self, to: usize, kind: Kind, value: u64) {
        self.reserve_urgent(to, WORD).extend_from_slice(&header(kind, 0, value));
    }

    /// Makes `slot` wait until everything packed for `to` so far has taken effect.
    pub fn confirm(&mut self, to: usize, slot: SlotId) {
        self.slots.add_part(slot);
        self.outboxes.peers[to].unsynced = false;
        self.outboxes.set_awaited(to, true);
        self.append_word(to, Kind::Sync, slot.word());
    }

    /// The same, for every locale that unordered operations have gone to since this was last done.
    fn confirm_all(&mut self, slot: SlotId) {
        while let Some(to) = self.outboxes.touched.pop() {
            self.outboxes.peers[to].touched = false;
            if self.outboxes.peers[to].unsynced {
                self.confirm(to, slot);
            }
        }
    }

    /// Starts confirming every unordered operation, and returns the ticket that follows them all.
    pub fn start_fence(&mut self) -> u64 {
        if !self.outboxes.touched.is_empty() {
            self.detached(Then::Nothing, Engine::confirm_all);
        }
        self.slots.next_ticket()
    }

    /// Sends a message of any length: at once if nothing is ahead of it, else at the next flush.
    #[inline]
    pub fn send(
        &mut self,
        to: usize,
        envelope @ Envelope(topic, [a, b, c]): Envelope,
        bytes: Cow<'_, [u8]>,
    ) {
        if bytes.len() <= MAX_INLINE && !self.outboxes.peers[to].waiting {
            let head = [
                header(Kind::Message, topic as u8, bytes.len() as u64),
                a.to_ne_bytes(),
                b.to_ne_bytes(),
                c.to_ne_bytes(),
            ];
            if self.transmit(to, head.as_flattened(), &bytes, topic != Topic::Letter) {
                return;
            }
        }
        self.pack_message(to, envelope, bytes);
    }

    /// Queues a message that can wait for company. It leaves at the next flush.
    pub fn pack_message(
        &mut self,
        to: usize,
        Envelope(topic, words): Envelope,
        bytes: Cow<'_, [u8]>,
    ) {
        let len = bytes.len();
        let start = |engine: &mut Engine, kind, rest: &[u8]| {
            let peer = engine.reserve(to, ENVELOPE + rest.len());
            peer.urgent |= topic != Topic::Letter || kind != Kind::Message;
            peer.open.extend_from_slice(&header(kind, topic as u8, len as u64));
            peer.open.extend_from_slice(bytemuck::bytes_of(&words));
            peer.open.extend_from_slice(rest);
        };
        if len <= MAX_INLINE {
            return start(self, Kind::Message, &bytes);
        }
        let mut bytes = bytes.into_owned();
        if len <= MAX_STREAM || self.node.reaches(to) {
            start(self, Kind::Stream, &[]);
            return self.stream(to, Kind::Fragment, bytes.into());
        }
        // SAFETY: the slot owns the bytes, unchanged, until it withdraws the registration.
        let registration =
            unsafe { self.network().endpoint.register(bytes.as_mut_ptr(), len, false) };
        let registration = registration.unwrap_or_else(|error| job::fatal(error));
        let (slot, window) = (self.slots.open(), registration.window);
        self.slots[slot].then = Then::Withdraw(registration, bytes);
        self.slots.detach(slot, Box::new(()));
        start(self, Kind::Pull, bytemuck::bytes_of(&[window.address, window.key, slot.word()]));
    }

    /// Sends all that the transports will take, and returns whether they took anything.
    #[inline]
    pub fn flush(&mut self) -> bool {
        !self.outboxes.is_empty() && self.flush_waiting()
    }

    /// If confirmations are awaited and something waits to be sent, sends only to those that owe them,
    /// which may be waiting likewise, and returns true.
    pub(super) fn answer_awaited(&mut self) -> bool {
        if self.outboxes.awaited == 0 || self.outboxes.is_empty() {
            return false;
        }
        for at in 0..self.outboxes.waiting.len() {
            let to = self.outboxes.waiting[at];
            if self.outboxes.peers[to].awaited {
                self.send_waiting(to);
            }
        }
        true
    }

    fn flush_waiting(&mut self) -> bool {
        let (mut waiting, mut sent) = (std::mem::take(&mut self.outboxes.waiting), false);
        waiting.retain(|&to| {
            sent |= self.send_waiting(to);
            let peer = &mut self.outboxes.peers[to];
            peer.waiting = !peer.sealed.is_empty() || !peer.open.is_empty();
            peer.urgent &= peer.waiting;
            peer.waiting
        });
        self.outboxes.waiting = waiting;
        sent
    }

    fn send_waiting(&mut self, to: usize) -> bool {
        let (mut sent, urgent) = (false, self.outboxes.peers[to].urgent);
        while let Some(mut sealed) = self.outboxes.peers[to].sealed.pop_front() {
            let finished = match &mut sealed {
                Sealed::Packet(packet) => self.transmit(to, &[], packet, urgent),
                Sealed::Stream(kind, bytes, done) => bytes[*done..].chunks(ROOM).all(|fragment| {
                    let taken = self.transmit(
                        to,
                        &header(*kind, 0, fragment.len() as u64),
                        fragment,
                        urgent,
                    );
                    *done += if taken { fragment.len() } else { 0 };
                    sent |= taken;
                    taken
                }),
            };
            match sealed {
                _ if !finished => {
                    self.outboxes.peers[to].sealed.push_front(sealed);
                    return sent;
                }
                Sealed::Packet(packet) => self.recycle(packet),
                Sealed::Stream(..) => {}
            }
            sent = true;
        }
        // The open packet stays open if it is refused, so that a stalled locale's packets fill up.
        let packet = std::mem::take(&mut self.outboxes.peers[to].open);
        if packet.is_empty() || !self.transmit(to, &[], &packet, urgent) {
            self.outboxes.peers[to].open = packet;
            return sent;
        }
        self.outboxes.peers[to].room = 0;
        self.recycle(packet);
        true
    }

    fn recycle(&mut self, mut packet: Vec<u8>) {
        if self.outboxes.spare.len() < MAX_OPEN {
            packet.clear();
            self.outboxes.spare.push(packet);
        }
    }

    #[inline]
    fn transmit(&mut self, to: usize, head: &[u8], body: &[u8], urgent: bool) -> bool {
        let outcome = if self.node.reaches(to) {
            self.node.try_send(to, head, body, urgent).map_err(|error| error.to_string())
        } else {
            self.network().try_send(to, head, body).map_err(|error| error.to_string())
        };
        outcome.unwrap_or_else(|cause| {
            self.lose(to, &cause);
            true
        })
    }
}
