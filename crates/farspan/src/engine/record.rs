//! The format of a packet: records back to back, each starting with one word that holds its kind, a
//! byte of detail and a 48-bit address or length. All locales have the same byte order.

use farspan_fabric::{Atomic, AtomicOp, AtomicType, Window};

use super::Envelope;
use crate::access::Spaced;

pub(super) const WORD: usize = 8;
/// An answer fits one packet.
const LONGEST_ANSWER: usize = super::outbound::ROOM - WORD;
const LONGEST_RUN: usize = LONGEST_ANSWER / WORD;
const LOOKAHEAD: usize = 48 * WORD;

/// Declares an enum of bytes together with its decoder.
macro_rules! byte_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq)]
        pub(crate) enum $name { $($(#[$doc])* $variant),* }

        impl $name {
            #[inline]
            fn decode(byte: u8) -> Option<Self> {
                $(if byte == Self::$variant as u8 { return Some(Self::$variant); })*
                None
            }
        }
    };
}

byte_enum! {
    Kind {
        /// Address; a length (the detail, or the next word if that is zero); the bytes.
        Put,
        /// Address; the detail counts them; words for consecutive addresses.
        Words,
        /// Address; a length. Answered by `Data`, or a run of them for words by `WordData`.
        Get,
        /// Address; the element size and count; an index of 4 bytes for each. Answered by `Data`.
        Gather,
        /// Address; the element size, count and stride; the elements.
        SpacedPut,
        /// Address; the element size, count and stride. Answered by `SpacedData`.
        SpacedGet,
        /// Address; the length of a loan. Answered by as many `Data` as that takes.
        Fetch,
        /// Address; the detail describes it; the operand and any comparand. If it fetches, answered by `Data`.
        Atomic,
        /// Length; the bytes for the oldest unanswered request.
        Data,
        /// The same for the oldest `SpacedGet`.
        SpacedData,
        /// Length; a word for each of the oldest unanswered requests.
        WordData,
        /// Slot. Answered by `Done`, which proves that all earlier records have taken effect.
        Sync,
        /// Slot.
        Done,
        /// Length; the detail is a topic; three words; the bytes.
        Message,
        /// A message whose bytes follow in `Fragment`s.
        Stream,
        /// Length; the bytes.
        Fragment,
        /// A message whose bytes stay with the sender: then their window and a slot. Answered by `Done`.
        Pull,
    }
}

byte_enum! {
    /// Whom a message is for. Each receiver documents its three words.
    Topic { Call, FastCall, TeamCall, Return, Letter, Loan, Failure, Probe, Whereabouts, Release, Free, Shutdown }
}

#[inline(always)]
pub(super) fn header(kind: Kind, detail: u8, value: u64) -> [u8; WORD] {
    debug_assert!(value >> 48 == 0);
    (kind as u64 | u64::from(detail) << 8 | value << 16).to_le_bytes()
}

#[inline(always)]
pub(super) fn address_in(header: [u8; WORD]) -> *mut u8 {
    (u64::from_le_bytes(header) >> 16) as *mut u8
}

/// Appends the start of a `Put` or `Get`.
#[inline(always)]
pub(super) fn write_access(packet: &mut Vec<u8>, kind: Kind, address: u64, len: usize) {
    packet.extend_from_slice(&header(kind, u8::try_from(len).unwrap_or(0), address));
    if len > u8::MAX.into() {
        packet.extend_from_slice(&(len as u64).to_ne_bytes());
    }
}

/// Appends the start of a `SpacedPut` or `SpacedGet`.
pub(super) fn write_spaced(packet: &mut Vec<u8>, kind: Kind, spaced: Spaced) {
    packet.extend_from_slice(&header(kind, 0, spaced.start as u64));
    packet.extend_from_slice(bytemuck::bytes_of(&[
        spaced.size as u64,
        spaced.count as u64,
        spaced.stride as u64,
    ]));
}

/// Appends `len` bytes.
///
/// # Safety
/// `fill` must write them.
#[inline(always)]
pub(super) unsafe fn write_with(packet: &mut Vec<u8>, len: usize, fill: impl FnOnce(*mut u8)) {
    fill(packet.spare_capacity_mut()[..len].as_mut_ptr().cast());
    // SAFETY: the caller filled them.
    unsafe { packet.set_len(packet.len() + len) };
}

#[inline(always)]
fn atomic_words(address: u64, atomic: Atomic, fetch: bool) -> [u64; 2] {
    let detail = atomic.op as u8 | (atomic.kind as u8) << 4 | u8::from(fetch) << 7;
    [u64::from_ne_bytes(header(Kind::Atomic, detail, address)), atomic.operand]
}

/// The whole record of an atomic operation that neither fetches nor compares.
#[inline(always)]
pub(super) fn update(address: u64, atomic: Atomic) -> [u64; 2] {
    atomic_words(address, atomic, false)
}

#[inline(always)]
pub(super) fn write_atomic(packet: &mut Vec<u8>, address: u64, atomic: Atomic, fetch: bool) {
    packet.extend_from_slice(
        atomic_words(address, atomic, fetch).map(u64::to_ne_bytes).as_flattened(),
    );
    if atomic.op == AtomicOp::CompareExchange {
        packet.extend_from_slice(&atomic.comparand.to_ne_bytes());
    }
}

/// A record as read. [`Kind`] says what each means.
pub(crate) enum Record<'p> {
    Put(*mut u8, &'p [u8]),
    Words(*mut u8, &'p [[u8; WORD]]),
    Get(*mut u8, usize),
    Gather { start: *mut u8, size: usize, indices: &'p [[u8; 4]] },
    Atomic { address: *mut u8, atomic: Atomic, fetch: bool },
    SpacedPut(Spaced, &'p [u8]),
    SpacedGet(Spaced),
    Fetch(*const u8, usize),
    Data(&'p [u8]),
    SpacedData(&'p [u8]),
    WordData(&'p [[u8; WORD]]),
    Sync(u64),
    Done(u64),
    Message(Envelope, &'p [u8]),
    Stream(Envelope, usize),
    Fragment(&'p [u8]),
    Pull { envelope: Envelope, len: usize, window: Window, slot: u64 },
}

/// The unread part of a packet.
pub(crate) struct Reader<'p>(pub &'p [u8]);

impl<'p> Reader<'p> {
    /// The next record, unless what follows is not a whole one.
    #[inline(always)]
    pub fn record(&mut self) -> Option<Record<'p>> {
        let word = u64::from_le(self.word()?);
        let (detail, value) = ((word >> 8) as u8, word >> 16);
        let (address, len) = (value as *mut u8, value as usize);
        Some(match Kind::decode(word as u8)? {
            Kind::Put => {
                let len = self.length(detail)?;
                Record::Put(address, self.bytes(len)?)
            }
            Kind::Words => {
                Record::Words(address, self.bytes(WORD * usize::from(detail))?.as_chunks().0)
            }
            Kind::Get => {
                Record::Get(address, self.length(detail).filter(|&len| len <= LONGEST_ANSWER)?)
            }
            Kind::Gather => {
                let (size, count) = (self.word()? as usize, self.word()? as usize);
                size.checked_mul(count).filter(|&len| len <= LONGEST_ANSWER)?;
                Record::Gather {
                    start: address,
                    size,
                    indices: self.bytes(count.checked_mul(4)?)?.as_chunks().0,
                }
            }
            Kind::Atomic => {
                let op = *AtomicOp::ALL.get(usize::from(detail & 15))?;
                let (kind, operand) =
                    (*AtomicType::ALL.get(usize::from(detail >> 4 & 7))?, self.word()?);
                let comparand = if op == AtomicOp::CompareExchange { self.word()? } else { 0 };
                Record::Atomic {
                    address,
                    atomic: Atomic { kind, op, operand, comparand },
                    fetch: detail >> 7 != 0,
                }
            }
            Kind::SpacedPut => {
                let spaced = self.spaced(address)?;
                Record::SpacedPut(spaced, self.bytes(spaced.len())?)
            }
            Kind::SpacedGet => Record::SpacedGet(self.spaced(address)?),
            Kind::Fetch => Record::Fetch(address, self.word()? as usize),
            Kind::SpacedData => Record::SpacedData(self.bytes(len)?),
            Kind::WordData => Record::WordData(self.bytes(len)?.as_chunks().0),
            Kind::Data => Record::Data(self.bytes(len)?),
            Kind::Sync => Record::Sync(value),
            Kind::Done => Record::Done(value),
            Kind::Message => Record::Message(self.envelope(detail)?, self.bytes(len)?),
            Kind::Stream => Record::Stream(self.envelope(detail)?, len),
            Kind::Fragment => Record::Fragment(self.bytes(len)?),
            Kind::Pull => Record::Pull {
                envelope: self.envelope(detail)?,
                len,
                window: Window { address: self.word()?, key: self.word()? },
                slot: self.word()?,
            },
        })
    }

    /// Takes the records that start like the one of `N` words that has just been read, apart from their
    /// address, and gives them after that one. `start` is what was unread before it.
    #[inline(always)]
    pub fn run_from<const N: usize>(&mut self, start: &'p [u8]) -> &'p [[[u8; WORD]; N]] {
        let records = start.as_chunks::<WORD>().0.as_chunks::<N>().0;
        let alike = |record: &&[[u8; WORD]; N]| record[0][..2] == start[..2];
        let count = records.iter().take(LONGEST_RUN).take_while(alike).count();
        self.0 = &start[count * N * WORD..];
        &records[..count]
    }

    /// What would be the address of a record some way ahead. In a run of short records, it is one.
    #[inline(always)]
    pub fn address_ahead(&self) -> *const u8 {
        let word = self.0.get(LOOKAHEAD..).and_then(<[u8]>::first_chunk);
        word.map_or(self.0.as_ptr(), |&word| address_in(word))
    }

    #[inline(always)]
    fn bytes(&mut self, len: usize) -> Option<&'p [u8]> {
        self.0.split_off(..len)
    }

    #[inline(always)]
    fn word(&mut self) -> Option<u64> {
        self.bytes(WORD).map(bytemuck::pod_read_unaligned)
    }

    #[inline(always)]
    fn length(&mut self, detail: u8) -> Option<usize> {
        Some(if detail == 0 { self.word()? as usize } else { detail.into() })
    }

    fn spaced(&mut self, start: *mut u8) -> Option<Spaced> {
        let (size, count, stride) =
            (self.word()? as usize, self.word()? as usize, self.word()? as isize);
        size.checked_mul(count).filter(|&len| len <= LONGEST_ANSWER)?;
        Some(Spaced { start, size, count, stride })
    }

    #[inline(always)]
    fn envelope(&mut self, detail: u8) -> Option<Envelope> {
        Some(Envelope(Topic::decode(detail)?, [self.word()?, self.word()?, self.word()?]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_read_back_whole_or_not_at_all() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let (mut packet, address, len) = (Vec::new(), rng.u64(..1 << 48), rng.usize(1..600));
            let (kind, op) =
                (rng.choice(AtomicType::ALL).unwrap(), rng.choice(AtomicOp::ALL).unwrap());
            let (sent, fetches) =
                (Atomic { kind, op, operand: rng.u64(..), comparand: 0 }, rng.bool());
            write_access(&mut packet, Kind::Put, address, len);
            packet.resize(packet.len() + len, 7);
            write_atomic(&mut packet, address, sent, fetches);

            let mut reader = Reader(&packet);
            assert!(
                matches!(reader.record(), Some(Record::Put(to, bytes)) if to as u64 == address && bytes == vec![7; len])
            );
            let Some(Record::Atomic { atomic, fetch, .. }) = reader.record() else {
                panic!("no atomic")
            };
            assert_eq!(
                (atomic.kind, atomic.op, atomic.operand, fetch),
                (kind, op, sent.operand, fetches)
            );
            assert!(reader.0.is_empty());

            let mut cut = Reader(&packet[..rng.usize(..packet.len())]);
            assert!(cut.record().and_then(|_| cut.record()).is_none());
        }
    }
}
