//! Locks, as queues (Mellor-Crummey and Scott's): first come, first served, and a PE that waits watches only
//! its own memory.
//!
//! A lock's `long` is two words. The first, on one PE, names the last PE in the queue. The second, on each
//! PE, is that PE's place in it. PEs are named by their number plus one, so an idle lock is zero everywhere.

use farspan::raw::{self, AtomicOp, Completion, Remote};

use crate::call::Call;
use crate::{atomic, wait};

/// A thread of this PE holds the lock, or is in its queue.
const CLAIMED: u32 = 1 << 31;
/// The PE before has handed the lock on.
const GRANTED: u32 = 1 << 30;
/// The name of the PE after.
const NEXT: u32 = GRANTED - 1;

pub struct Lock {
    call: Call,
    tail: Remote<'static>,
    place: *const u32,
    name: u32,
}

fn apply(word: Remote<'_>, op: AtomicOp, value: u32, cond: u32) -> u32 {
    let mut found = 0u32;
    // SAFETY: the word is half of an aligned symmetric long, and the result is in place when this returns.
    unsafe {
        word.atomic(atomic::describe(op, value, cond), (&raw mut found).cast(), Completion::Remote)
    };
    found
}

impl Lock {
    pub fn new(call: Call, lock: *mut i64) -> Lock {
        let pe = call.pe();
        // An array of locks is spread over the PEs.
        let home = pe.memory.identify(lock.cast()).map_or(pe.me, |number| number / 8 % pe.count);
        let tail = pe.memory.locate_aligned(call, "lock", lock, 1, home);
        Lock { call, tail, place: lock.cast::<u32>().wrapping_add(1), name: pe.me as u32 + 1 }
    }

    fn place_of(&self, name: u32) -> Remote<'static> {
        let pe = self.call.pe();
        if name as usize > pe.count {
            self.call.fail(
                "lock was not zero on every PE before its first use, or has been overwritten",
            );
        }
        pe.memory.locate_aligned(self.call, "lock", self.place, 1, name as usize - 1)
    }

    /// Sets bits in another PE's place, at once.
    fn tell(&self, name: u32, bits: u32) {
        let atomic = atomic::describe(AtomicOp::Or, bits, 0);
        // SAFETY: the word is symmetric and aligned, and there is no result.
        unsafe { self.place_of(name).atomic(atomic, std::ptr::null_mut(), Completion::Local) };
        raw::flush();
    }

    fn own_place(&self) -> u32 {
        // SAFETY: the word is symmetric and aligned.
        unsafe { wait::load(self.place) }
    }

    fn claim(&self) -> bool {
        apply(self.place_of(self.name), AtomicOp::Or, CLAIMED, 0) & CLAIMED == 0
    }

    fn leave(&self) {
        apply(self.place_of(self.name), AtomicOp::Swap, 0, 0);
    }

    pub fn set(&self) {
        while !self.claim() {
            raw::wait_until(|| self.own_place() & CLAIMED == 0);
        }
        let before = apply(self.tail, AtomicOp::Swap, self.name, 0);
        if before != 0 {
            self.tell(before, self.name);
            raw::wait_until(|| self.own_place() & GRANTED != 0);
        }
    }

    pub fn try_set(&self) -> bool {
        if self.claim() {
            if apply(self.tail, AtomicOp::CompareExchange, self.name, 0) == 0 {
                return true;
            }
            self.leave();
        }
        raw::progress();
        false
    }

    pub fn clear(&self) {
        if self.own_place() & CLAIMED == 0 {
            self.call.fail("lock is not held by this PE");
        }
        farspan::fence();
        if self.own_place() & NEXT != 0
            || apply(self.tail, AtomicOp::CompareExchange, 0, self.name) != self.name
        {
            raw::wait_until(|| self.own_place() & NEXT != 0);
            self.tell(self.own_place() & NEXT, GRANTED);
        }
        self.leave();
    }
}
