//! Acting on the records of a packet. Packets come only from this job's locales, which are trusted: the
//! addresses in them are ones that this locale published and has not yet freed.

use std::borrow::Cow;
use std::sync::atomic::{Ordering, fence};

use farspan_fabric::{Direction, Window};

use super::record::{Kind, Reader, Record, Topic, WORD, header};
use super::{Engine, Envelope, SlotId, Then};
use crate::{access, job};

#[cold]
fn garbled(from: usize) -> ! {
    job::fatal(format_args!(
        "a message from {} is garbled; suspect the network, or memory overwritten by unsafe code",
        job::get().name(from)
    ))
}

impl Engine {
    pub(super) fn handle(&mut self, from: usize, packet: &[u8]) {
        let mut reader = Reader(packet);
        while !reader.0.is_empty() {
            access::prefetch(reader.address_ahead());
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
                // SAFETY: as for a put; `read` fills the answer.
                Record::Get(address, len) => unsafe {
                    self.answer(from, len, |answer| access::read(answer, address, len))
                },
                // SAFETY: as for a get, for each element.
                Record::Gather { start, size, indices } => unsafe {
                    self.answer(from, size * indices.len(), |answer| {
                        access::gather(answer, start, size, indices)
                    });
                },
                // SAFETY: as for a put; the sender also checked the alignment. `store_bits` fills the answer.
                Record::Atomic { address, atomic, fetch } => unsafe {
                    let found = access::apply(address, atomic);
                    if fetch {
                        self.answer(from, atomic.kind.size(), |to| {
                            access::store_bits(to, atomic.kind, found)
                        });
                    }
                },
                Record::Data(bytes) => {
                    let to =
                        self.outboxes.peers[from].answers.pop_front().expect("data was requested");
                    // SAFETY: the request lent a buffer of this length until its `Done`, which comes later.
                    unsafe { access::copy_private(to, bytes) };
                }
                Record::Sync(slot) => {
                    // Other locales of this node must see the writes before anyone hears of them.
                    fence(Ordering::SeqCst);
                    self.append_word(from, Kind::Done, slot);
                }
                Record::Done(slot) => self.finish_part(SlotId::from_word(slot)),
                Record::Message(envelope, bytes) => self.deliver(from, envelope, bytes.into()),
                Record::Stream(envelope, len) => {
                    self.outboxes.peers[from].incoming =
                        Some(Box::new((envelope, len, Vec::with_capacity(len))));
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
    unsafe fn answer(&mut self, to: usize, len: usize, fill: impl FnOnce(*mut u8)) {
        let packet = self.reserve_urgent(to, WORD + len);
        packet.extend_from_slice(&header(Kind::Data, 0, len as u64));
        fill(packet.spare_capacity_mut()[..len].as_mut_ptr().cast());
        // SAFETY: the caller filled them.
        unsafe { packet.set_len(packet.len() + len) };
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
            Topic::Letter => self.post.receive(from, words, bytes.into_owned()),
            Topic::Failure => self.post.fail(words[0], &String::from_utf8_lossy(&bytes)),
            Topic::Probe => self.answer_probe(from, words),
            Topic::Whereabouts => self.post.note_whereabouts(from, words),
            Topic::Release => self.count_release(words[0]),
            Topic::Free => self.free(words[0]),
            Topic::Shutdown => self.close_pool(),
        }
    }
}
