//! Acting on the records of a packet. Packets come only from this job's locales, which are trusted: the
//! addresses in them are ones that this locale published and has not yet freed.

use std::borrow::Cow;
use std::sync::atomic::{Ordering, fence};

use farspan_fabric::{Direction, Window};

use super::record::{Kind, Reader, Topic, WORD, header};
use super::{Engine, Envelope, SlotId, Then};
use crate::access;

impl Engine {
    pub(super) fn handle(&mut self, from: usize, packet: &[u8]) {
        let mut reader = Reader(packet);
        while !reader.0.is_empty() {
            access::prefetch(reader.address_ahead());
            let (kind, detail, value) = reader.header();
            let address = value as *mut u8;
            match kind {
                Kind::Put => {
                    let len = reader.length(detail);
                    // SAFETY: the sender checked the range against a live region.
                    unsafe { access::write(address, reader.bytes(len).as_ptr(), len) };
                }
                Kind::Words => {
                    for (index, word) in reader
                        .bytes(WORD * usize::from(detail))
                        .as_chunks::<WORD>()
                        .0
                        .iter()
                        .enumerate()
                    {
                        // SAFETY: as for a put.
                        unsafe { access::write(address.add(WORD * index), word.as_ptr(), WORD) };
                    }
                }
                Kind::Get => {
                    let len = reader.length(detail);
                    // SAFETY: as for a put; `read` fills the answer.
                    unsafe { self.answer(from, len, |answer| access::read(answer, address, len)) };
                }
                Kind::Gather => {
                    let (size, count) = (reader.word() as usize, reader.word() as usize);
                    let indices = reader.bytes(4 * count).as_chunks().0;
                    // SAFETY: as for a get, for each element.
                    unsafe {
                        self.answer(from, size * count, |answer| {
                            access::gather(answer, address, size, indices)
                        })
                    };
                }
                Kind::Atomic => {
                    let (atomic, fetch) = reader.atomic(detail);
                    // SAFETY: as for a put; the sender also checked the alignment.
                    let found = unsafe { access::apply(address, atomic) };
                    if fetch {
                        // SAFETY: `store_bits` fills the answer.
                        unsafe {
                            self.answer(from, atomic.kind.size(), |to| {
                                access::store_bits(to, atomic.kind, found)
                            })
                        };
                    }
                }
                Kind::Data => {
                    let bytes = reader.bytes(value as usize);
                    let to =
                        self.outboxes.peers[from].answers.pop_front().expect("data was requested");
                    // SAFETY: the request lent a buffer of this length until its `Done`, which comes later.
                    unsafe { access::copy_private(to, bytes) };
                }
                Kind::Sync => {
                    // Other locales of this node must see the writes before anyone hears of them.
                    fence(Ordering::SeqCst);
                    self.append_word(from, Kind::Done, value);
                }
                Kind::Done => self.finish_part(SlotId::from_word(value)),
                Kind::Fragment => self.continue_message(from, reader.bytes(value as usize)),
                Kind::Message | Kind::Stream | Kind::Pull => {
                    let envelope = Envelope(
                        Topic::decode(detail),
                        [reader.word(), reader.word(), reader.word()],
                    );
                    self.begin_message(from, kind, envelope, value as usize, &mut reader);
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

    fn begin_message(
        &mut self,
        from: usize,
        kind: Kind,
        envelope: Envelope,
        len: usize,
        reader: &mut Reader<'_>,
    ) {
        if kind == Kind::Message {
            return self.deliver(from, envelope, reader.bytes(len).into());
        }
        if kind == Kind::Stream {
            self.outboxes.peers[from].incoming =
                Some(Box::new((envelope, len, Vec::with_capacity(len))));
            return;
        }
        let (window, theirs) = (
            Window { address: reader.word(), key: reader.word() },
            SlotId::from_word(reader.word()),
        );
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
