//! A locale's inbox in shared memory: a bounded queue of packets with many senders and one receiver,
//! and the bell that tells senders whether the receiver must be woken.
//!
//! All zeros is an empty ring. A packet takes one cell, and space in `bulk` too if it does not fit
//! there, so a short one costs the receiver a single cache line.

use super::sync::{AtomicU32, AtomicU64, Ordering, UnsafeCell, fence};

const INLINE: usize = 112;

#[derive(Default)]
#[repr(C, align(128))]
struct Padded<T>(T);

#[derive(Default)]
#[repr(C, align(128))]
pub struct Cell {
    /// One more than the number of the last packet written here.
    stamp: AtomicU32,
    contents: UnsafeCell<Contents>,
}

#[derive(Default)]
#[repr(C)]
struct Contents {
    sender: u32,
    len: u32,
    /// The bulk position after this packet.
    bulk_end: u32,
    inline: [u32; INLINE / 4],
}

/// Counts of packets and of bulk bytes since the start, both wrapping.
#[derive(Clone, Copy)]
struct Position(u32, u32);

impl Position {
    fn load(word: &AtomicU64, order: Ordering) -> Self {
        let bits = word.load(order);
        Position(bits as u32, (bits >> 32) as u32)
    }

    fn bits(self) -> u64 {
        u64::from(self.0) | u64::from(self.1) << 32
    }
}

/// Which packets must wake the receiver.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Bell {
    /// None: a thread is polling, or soon will.
    Attended,
    /// Those that need an answer: the receiver is computing.
    Urgent,
    /// All: a thread sleeps until something arrives.
    Any,
}

/// `CELLS` and `BULK` are powers of two, and `BULK` is at least twice the longest packet.
#[repr(C)]
pub struct Ring<const CELLS: usize, const BULK: usize> {
    /// How far senders have reserved, and their latest sight of `consumed`. The sight saves most of them
    /// from reading the receiver's cache line.
    senders: Padded<[AtomicU64; 2]>,
    consumed: Padded<AtomicU64>,
    bell: Padded<AtomicU32>,
    cells: [Cell; CELLS],
    bulk: std::cell::UnsafeCell<[u8; BULK]>,
}

// SAFETY: a reservation gives one sender a cell and its bulk bytes; the stamp hands them to the
// receiver, and `consumed` hands them back.
unsafe impl<const CELLS: usize, const BULK: usize> Sync for Ring<CELLS, BULK> {}

impl<const CELLS: usize, const BULK: usize> Default for Ring<CELLS, BULK> {
    fn default() -> Self {
        let (senders, consumed, bell) = Default::default();
        Ring {
            senders,
            consumed,
            bell,
            cells: std::array::from_fn(|_| Cell::default()),
            bulk: [0; BULK].into(),
        }
    }
}

impl<const CELLS: usize, const BULK: usize> Ring<CELLS, BULK> {
    fn bulk_ending_at(&self, end: u32, len: usize) -> *mut u8 {
        self.bulk
            .get()
            .cast::<u8>()
            .wrapping_add(end.wrapping_sub(len.next_multiple_of(64) as u32) as usize % BULK)
    }

    /// Appends `head` and `body` as one packet, or returns false if there is no room.
    #[inline]
    pub fn push(&self, sender: u32, head: &[u8], body: &[u8]) -> bool {
        let len = head.len() + body.len();
        let size = if len > INLINE { len.next_multiple_of(64) } else { 0 };
        assert!(size <= BULK / 2, "a packet of {len} bytes is too long");
        let [reserved, seen] = &self.senders.0;
        let (at, next) = loop {
            let at = Position::load(reserved, Ordering::Relaxed);
            // A packet never wraps around the end of `bulk`.
            let to_end = BULK - at.1 as usize % BULK;
            let next = Position(
                at.0.wrapping_add(1),
                at.1.wrapping_add((size + if size > to_end { to_end } else { 0 }) as u32),
            );
            let fits = |seen: Position| {
                next.0.wrapping_sub(seen.0) as usize <= CELLS
                    && next.1.wrapping_sub(seen.1) as usize <= BULK
            };
            if !fits(Position::load(seen, Ordering::Acquire)) {
                let consumed = Position::load(&self.consumed.0, Ordering::Acquire);
                if !fits(consumed) {
                    return false;
                }
                seen.store(consumed.bits(), Ordering::Release);
            }
            if reserved
                .compare_exchange(at.bits(), next.bits(), Ordering::Relaxed, Ordering::Relaxed)
                .is_ok()
            {
                break (at, next);
            }
        };
        let cell = &self.cells[at.0 as usize % CELLS];
        // SAFETY: the reservation makes the cell and `size` bulk bytes ours until the stamp is set.
        cell.contents.with_mut(|contents| unsafe {
            ((*contents).sender, (*contents).len, (*contents).bulk_end) =
                (sender, len as u32, next.1);
            let to = if len > INLINE {
                self.bulk_ending_at(next.1, len)
            } else {
                (&raw mut (*contents).inline).cast()
            };
            to.copy_from_nonoverlapping(head.as_ptr(), head.len());
            to.add(head.len()).copy_from_nonoverlapping(body.as_ptr(), body.len());
        });
        cell.stamp.store(next.0, Ordering::Release);
        true
    }

    /// The stamp that the next packet will have, and where.
    #[inline]
    pub fn awaited(&self) -> (u32, &Cell) {
        let number = Position::load(&self.consumed.0, Ordering::Relaxed).0;
        (number.wrapping_add(1), &self.cells[number as usize % CELLS])
    }

    fn next(&self) -> Option<(u32, &Cell)> {
        let (stamp, cell) = self.awaited();
        (cell.stamp.load(Ordering::Acquire) == stamp).then_some((stamp, cell))
    }

    /// Hands the next packet and its sender to `handle`, if there is one.
    ///
    /// # Safety
    /// Only one thread may be receiving.
    pub unsafe fn pop(&self, handle: impl FnOnce(u32, &[u8])) -> bool {
        let Some((stamp, cell)) = self.next() else { return false };
        // SAFETY: the stamp makes the cell and its bulk bytes ours until `consumed` moves on.
        let bulk_end = cell.contents.with_mut(|contents| unsafe {
            let Contents { sender, len, bulk_end, inline } = &*contents;
            let len = *len as usize;
            let from = if len > INLINE {
                self.bulk_ending_at(*bulk_end, len).cast_const()
            } else {
                inline.as_ptr().cast()
            };
            handle(*sender, std::slice::from_raw_parts(from, len));
            *bulk_end
        });
        self.consumed.0.store(Position(stamp, bulk_end).bits(), Ordering::Release);
        true
    }

    /// Sets the bell, and returns whether the ring is empty. If so, no packet is missed by sleeping.
    pub fn listen(&self, bell: Bell) -> bool {
        self.bell.0.swap(bell as u32, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.next().is_none()
    }

    /// After a push: whether this sender is the one that must wake the receiver.
    pub fn must_wake(&self, urgent: bool) -> bool {
        fence(Ordering::SeqCst);
        let least = if urgent { Bell::Urgent } else { Bell::Any };
        self.bell.0.load(Ordering::Relaxed) >= least as u32
            && self.bell.0.swap(Bell::Attended as u32, Ordering::Relaxed) != 0
    }
}
