//! Acting on the records of a packet. Packets come only from this job's locales, which are trusted: the
//! addresses in them are ones that this locale published and has not yet freed.

use std::borrow::Cow;
use std::sync::atomic::{Ordering, fence};

use farspan_fabric::{Atomic, AtomicOp, AtomicType, Direction, Window};

use super::record::{self, Kind, Reader, Record, Topic, WORD, address_in, header};
use super::{Engine, Envelope, SlotId, Then};
use crate::team::Body;
use crate::{access, job};

#[cold]
fn garbled(from: usize) -> ! {
    job::fatal(format_args!(
        "a message from {} is garbled; suspect the network, or memory overwritten by unsafe code",
        job::get().name(from)
    ))
}

/// Does operations like `first` with the addresses and operands in `records`.
///
/// # Safety
/// Each address must be valid and aligned for the type.
#[inline(never)]
unsafe fn apply_all(records: &[[[u8; WORD]; 2]], first: Atomic) {
    let apply = |like: Atomic| {
        #[inline(always)]
        move |&[header, operand]: &[[u8; WORD]; 2]| {
            let operand = u64::from_ne_bytes(operand);
            // SAFETY: passed on to the caller.
            unsafe { access::apply(address_in(header), Atomic { operand, ..like }) };
        }
    };
    let address = |record: &[[u8; WORD]; 2]| address_in(record[0]);
    // Counting gets a loop of its own.
    if first.op == AtomicOp::Add && matches!(first.kind, AtomicType::U64 | AtomicType::I64) {
        let add = Atomic { kind: AtomicType::U64, op: AtomicOp::Add, ..first };
        access::prefetching(records, address, apply(add));
    } else {
        access::prefetching(records, address, apply(first));
    }
}

impl Engine {
    pub(super) fn handle(&mut self, from: usize, packet: &[u8]) {
        let mut reader = Reader(packet);
        while !reader.0.is_empty() {
            access::prefetch(reader.address_ahead());
            let start = reader.0;
            match reader.record().unwrap_or_else(|| garbled(from)) {
                // SAFETY: the sender checked the range against a live region.
                Record::Put(address, bytes) => unsafe {
                    access::write(address, bytes.as_ptr(), bytes.len())
                },
                Record::Words(address, words) => {
                    for (index, word) in words.iter().enumerate() {
                        // SAFETY: as for a put.
                        unsafe { access::write(address.add(WORD * index), word.as_ptr(), WORD) };
                    }
                }
                // SAFETY: as for a put, for each word; they fill the answer.
                Record::Get(_, WORD) => unsafe {
                    let gets = reader.run_from::<1>(start).as_flattened();
                    self.answer(from, Kind::WordData, WORD * gets.len(), |answer| {
                        access::read_each(answer, WORD, gets, |&get| address_in(get))
                    });
                },
                // SAFETY: as for a put; `read` fills the answer.
                Record::Get(address, len) => unsafe {
                    self.answer(from, Kind::Data, len, |answer| access::read(answer, address, len))
                },
                // SAFETY: as for a get, for each element.
                Record::Gather { start, size, indices } => unsafe {
                    self.answer(from, Kind::Data, size * indices.len(), |answer| {
                        access::gather(answer, start, size, indices)
                    });
                },
                // SAFETY: as for a put; the sender also checked the alignment. `store_bits` fills the answer.
                Record::Atomic { address, atomic, fetch } => unsafe {
                    if !fetch && atomic.op != AtomicOp::CompareExchange {
                        apply_all(reader.run_from(start), atomic);
                        continue;
                    }
                    let found = access::apply(address, atomic);
                    if fetch {
                        self.answer(from, Kind::Data, atomic.kind.size(), |to| {
                            access::store_bits(to, atomic.kind, found)
                        });
                    }
                },
                // SAFETY: as for a put, for each element.
                Record::SpacedPut(to, bytes) => unsafe {
                    to.copy(Direction::Put, to.dense_at(bytes.as_ptr()))
                },
                // SAFETY: as for a get, for each element.
                Record::SpacedGet(here) => unsafe {
                    self.answer(from, Kind::SpacedData, here.len(), |answer| {
                        here.copy(Direction::Get, here.dense_at(answer))
                    });
                },
                Record::SpacedData(bytes) => {
                    let to = self.outboxes.peers[from]
                        .spaced_answers
                        .pop_front()
                        .expect("data was requested");
                    // SAFETY: as for data.
                    unsafe { to.copy(Direction::Put, to.dense_at(bytes.as_ptr())) };
                }
                Record::Fetch(start, len) => {
                    // SAFETY: this locale lent these bytes, and leaves them alone until they have all arrived.
                    self.stream(
                        from,
                        Kind::Data,
                        unsafe { std::slice::from_raw_parts(start, len) }.into(),
                    );
                }
                Record::Data(bytes) => {
                    let to =
                        self.outboxes.peers[from].answers.pop_front().expect("data was requested");
                    // SAFETY: the request lent a buffer of this length until its `Done`, which comes later.
                    unsafe { access::copy_private(to, bytes) };
                }
                Record::WordData(words) => {
                    let answers = &mut self.outboxes.peers[from].answers;
                    for (to, &word) in answers.drain(..words.len()).zip(words) {
                        // SAFETY: as for data.
                        unsafe { to.cast::<[u8; WORD]>().write(word) };
                    }
                }
                Record::Sync(slot) => {
                    // Other locales of this node must see the writes before anyone hears of them.
                    fence(Ordering::SeqCst);
                    self.append_word(from, Kind::Done, slot);
                }
                Record::Done(slot) => {
                    self.outboxes.set_awaited(from, false);
                    self.finish_part(SlotId::from_word(slot))
                }
                Record::Message(envelope, bytes) => self.deliver(from, envelope, bytes.into()),
                Record::Stream(envelope, len) => {
                    self.outboxes.peers[from].incoming =
                        Some(Box::new((envelope, len, crate::os::buffer_for(len))));
                }
                Record::Fragment(bytes) => self.continue_message(from, bytes),
                Record::Pull { envelope, len, window, slot } => {
                    self.pull_message(from, envelope, len, window, SlotId::from_word(slot))
                }
            }
        }
    }

    /// # Safety
    /// `fill` must write `len` bytes.
    #[inline(always)]
    unsafe fn answer(&mut self, to: usize, kind: Kind, len: usize, fill: impl FnOnce(*mut u8)) {
        let packet = self.reserve_urgent(to, WORD + len);
        packet.extend_from_slice(&header(kind, 0, len as u64));
        // SAFETY: passed on to the caller.
        unsafe { record::write_with(packet, len, fill) };
    }

    fn pull_message(
        &mut self,
        from: usize,
        envelope: Envelope,
        len: usize,
        window: Window,
        theirs: SlotId,
    ) {
        let mut bytes = vec![0; len];
        let (buffer, slot) = (bytes.as_mut_ptr(), self.slots.open());
        self.slots[slot].then = Then::Deliver { from, envelope, bytes, theirs };
        self.slots.detach(slot, Box::new(()));
        // SAFETY: the slot owns the buffer until the read is complete.
        unsafe { self.native(Direction::Get, from, buffer, window, len, slot) };
        self.finish_part(slot);
    }

    fn continue_message(&mut self, from: usize, fragment: &[u8]) {
        let incoming = &mut self.outboxes.peers[from].incoming;
        incoming.as_mut().expect("a stream has begun").2.extend_from_slice(fragment);
        if let Some(whole) = incoming.take_if(|message| message.2.len() == message.1) {
            self.deliver(from, whole.0, whole.2.into());
        }
    }

    pub(super) fn deliver(
        &mut self,
        from: usize,
        Envelope(topic, words): Envelope,
        bytes: Cow<'_, [u8]>,
    ) {
        match topic {
            Topic::Call | Topic::TeamCall => {
                self.queue_call(from, topic, words, bytes.into_owned())
            }
            Topic::FastCall => self.run_fast_call(from, words, &bytes),
            Topic::Return => self.finish_call(words, bytes.into_owned()),
            Topic::Letter => self.post.receive(from, words, Body::Bytes(bytes.into_owned())),
            Topic::Loan => self.receive_loan(from, words, &bytes),
            Topic::Failure => self.fail_family(words[0], &String::from_utf8_lossy(&bytes)),
            Topic::Probe => self.answer_probe(from, words),
            Topic::Whereabouts => self.post.note_whereabouts(from, words),
            Topic::Release => self.count_release(words[0]),
            Topic::Free => self.free(words[0]),
            Topic::Shutdown => self.close_pool(),
        }
    }
}
