//! The format of a packet: records back to back, each starting with one word that holds its kind, a
//! byte of detail and a 48-bit address or length. All locales have the same byte order.

use farspan_fabric::{Atomic, AtomicOp, AtomicType};

pub(super) const WORD: usize = 8;
const LOOKAHEAD: usize = 48 * WORD;

/// Declares an enum of bytes together with its decoder.
macro_rules! byte_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq)]
        pub(crate) enum $name { $($(#[$doc])* $variant),* }

        impl $name {
            #[inline]
            pub(super) fn decode(byte: u8) -> Self {
                $(if byte == Self::$variant as u8 { return Self::$variant; })*
                unreachable!("a locale of this job sent {} {byte}", stringify!($name))
            }
        }
    };
}

byte_enum! {
    Kind {
        /// Address; a length (see [`Reader::length`]); the bytes.
        Put,
        /// Address; the detail counts them; words for consecutive addresses.
        Words,
        /// Address; a length. Answered by `Data`.
        Get,
        /// Address; the element size and count; an index of 4 bytes for each. Answered by `Data`.
        Gather,
        /// Address; the detail describes it; the operand and any comparand. If it fetches, answered by `Data`.
        Atomic,
        /// Length; the bytes for the oldest unanswered request.
        Data,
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
    Topic { Call, FastCall, TeamCall, Return, Letter, Failure, Probe, Whereabouts, Release, Free, Shutdown }
}

#[inline(always)]
pub(super) fn header(kind: Kind, detail: u8, value: u64) -> [u8; WORD] {
    debug_assert!(value >> 48 == 0);
    (kind as u64 | u64::from(detail) << 8 | value << 16).to_le_bytes()
}

/// Appends the start of a `Put` or `Get`.
#[inline(always)]
pub(super) fn write_access(packet: &mut Vec<u8>, kind: Kind, address: u64, len: usize) {
    packet.extend_from_slice(&header(kind, u8::try_from(len).unwrap_or(0), address));
    if len > u8::MAX.into() {
        packet.extend_from_slice(&(len as u64).to_ne_bytes());
    }
}

#[inline(always)]
pub(super) fn write_atomic(packet: &mut Vec<u8>, address: u64, atomic: Atomic, fetch: bool) {
    let detail = atomic.op as u8 | (atomic.kind as u8) << 4 | u8::from(fetch) << 7;
    packet.extend_from_slice(
        [header(Kind::Atomic, detail, address), atomic.operand.to_ne_bytes()].as_flattened(),
    );
    if atomic.op == AtomicOp::CompareExchange {
        packet.extend_from_slice(&atomic.comparand.to_ne_bytes());
    }
}

/// The unread part of a packet.
pub(super) struct Reader<'p>(pub &'p [u8]);

impl<'p> Reader<'p> {
    #[inline(always)]
    pub fn bytes(&mut self, len: usize) -> &'p [u8] {
        self.0.split_off(..len).expect("records are whole")
    }

    #[inline(always)]
    pub fn word(&mut self) -> u64 {
        bytemuck::pod_read_unaligned(self.bytes(WORD))
    }

    #[inline(always)]
    pub fn header(&mut self) -> (Kind, u8, u64) {
        let word = u64::from_le(self.word());
        (Kind::decode(word as u8), (word >> 8) as u8, word >> 16)
    }

    /// What would be the address of a record some way ahead. In a run of short records, it is one.
    #[inline(always)]
    pub fn address_ahead(&self) -> *const u8 {
        let word = self.0.get(LOOKAHEAD..).and_then(<[u8]>::first_chunk);
        word.map_or(self.0.as_ptr(), |&word| (u64::from_le_bytes(word) >> 16) as *const u8)
    }

    /// A length is the detail, or the next word if that is zero.
    #[inline(always)]
    pub fn length(&mut self, detail: u8) -> usize {
        if detail == 0 { self.word() as usize } else { detail.into() }
    }

    /// The operation, and whether it fetches.
    #[inline(always)]
    pub fn atomic(&mut self, detail: u8) -> (Atomic, bool) {
        let (op, kind) = (
            AtomicOp::ALL[usize::from(detail & 15)],
            AtomicType::ALL[usize::from(detail >> 4 & 7)],
        );
        let operand = self.word();
        let comparand = if op == AtomicOp::CompareExchange { self.word() } else { 0 };
        (Atomic { kind, op, operand, comparand }, detail >> 7 != 0)
    }
}
