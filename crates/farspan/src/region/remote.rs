//! Puts, gets and atomics on a region: a load or a store if the target is mapped, else the engine's work.

use std::ptr::null_mut;
use std::sync::atomic::{Ordering, fence};

use farspan_fabric::{Atomic, AtomicOp, Direction};

use super::Part;
use crate::access::Spaced;
use crate::engine::{Engine, Guard, MOST_SPACED, PACK_LIMIT, SlotId, Target, Then};
use crate::{Activity, access, job};

/// How far an operation has come when its call returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// It is complete: visible at the target, with any result in place.
    Remote,
    /// The caller's buffer is free again: a put may still be on its way, until the next
    /// [`fence`](crate::fence). For an operation with a result this is the same as `Remote`.
    Local,
    /// It has started. The caller's buffer stays on loan until the next [`fence`](crate::fence).
    Deferred,
}

/// The layout of a strided transfer. Strides are in bytes, from one element's start to the next.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The bytes in an element.
    pub size: usize,
    /// The number of elements.
    pub count: usize,
    /// The stride in the caller's buffer.
    pub local_stride: isize,
    /// The stride at the target.
    pub remote_stride: isize,
}

impl Shape {
    /// One run of `len` bytes.
    pub const fn contiguous(len: usize) -> Shape {
        Shape { size: len, count: 1, local_stride: 0, remote_stride: 0 }
    }

    /// The same bytes as one element, if they have no gaps.
    fn merged(self) -> Shape {
        let dense =
            self.local_stride == self.size as isize && self.remote_stride == self.size as isize;
        if dense { Shape::contiguous(self.size * self.count) } else { self }
    }
}

/// A byte of a [`Region`](super::Region), on any member.
///
/// # Safety of its operations
/// The bytes that an operation touches must lie inside the member's part. The caller's buffer must be valid
/// for them, and left alone, for as long as the [`Completion`] says.
#[derive(Clone, Copy)]
pub struct Remote<'r> {
    pub(super) part: &'r Part,
    pub(super) offset: usize,
}

#[inline(always)]
fn make_visible(completion: Completion) {
    if completion == Completion::Remote {
        fence(Ordering::SeqCst);
    }
}

#[expect(clippy::missing_safety_doc, reason = "the type's documentation has the one rule")]
impl Remote<'_> {
    /// Its address in this process, or null if it is on another node.
    #[inline]
    pub fn pointer(self) -> *mut u8 {
        if self.part.mapped.is_null() {
            null_mut()
        } else {
            self.part.mapped.wrapping_add(self.offset)
        }
    }

    /// The same, if operations on it may skip the slow path.
    #[inline(always)]
    pub(crate) fn direct(self) -> Option<*mut u8> {
        (!self.part.direct.is_null()).then(|| self.part.direct.wrapping_add(self.offset))
    }

    #[inline(always)]
    pub(crate) fn target(self) -> Target {
        let Target { locale, address, window } = self.part.target;
        Target { locale, address: address + self.offset as u64, window: window.offset(self.offset) }
    }

    /// Writes `len` bytes.
    #[inline(always)]
    pub unsafe fn put(self, from: *const u8, len: usize, completion: Completion) {
        // SAFETY: passed on to the caller.
        unsafe {
            if !self.part.direct.is_null() {
                access::write(self.part.direct.add(self.offset), from, len);
                make_visible(completion);
            } else if len == 8 && completion != Completion::Remote {
                self.put_word(from.cast::<[u8; 8]>().read());
            } else {
                self.move_run(Direction::Put, from.cast_mut(), len, completion);
            }
        }
    }

    /// Reads `len` bytes.
    #[inline(always)]
    pub unsafe fn get(self, to: *mut u8, len: usize, completion: Completion) {
        // SAFETY: passed on to the caller.
        unsafe {
            if !self.part.direct.is_null() {
                access::read(to, self.part.direct.add(self.offset), len);
            } else if len == 8 && completion == Completion::Deferred {
                self.get_word(to);
            } else {
                self.move_run(Direction::Get, to, len, completion);
            }
        }
    }

    /// The commonest packed operations skip the general path.
    #[inline(never)]
    unsafe fn put_word(self, word: [u8; 8]) {
        let job = job::get();
        job.count(Activity::Put, self.part.target.locale, 8);
        if !self.part.mapped.is_null() {
            // SAFETY: passed on to the caller.
            return unsafe { access::write(self.pointer(), word.as_ptr(), 8) };
        }
        job.engine.put_word(self.target(), word);
    }

    #[inline(never)]
    unsafe fn get_word(self, to: *mut u8) {
        let job = job::get();
        job.count(Activity::Get, self.part.target.locale, 8);
        if !self.part.mapped.is_null() {
            // SAFETY: passed on to the caller.
            return unsafe { access::read(to, self.pointer(), 8) };
        }
        // SAFETY: passed on to the caller.
        unsafe { job.engine.get_word(self.target(), to) };
    }

    #[inline(never)]
    unsafe fn move_run(self, way: Direction, local: *mut u8, len: usize, completion: Completion) {
        // SAFETY: passed on to the caller.
        unsafe { self.transfer(way, local, Shape::contiguous(len), completion) }
    }

    /// Writes or reads elements with gaps between them.
    #[inline(always)]
    pub unsafe fn transfer(
        self,
        way: Direction,
        local: *mut u8,
        shape: Shape,
        completion: Completion,
    ) {
        let shape = shape.merged();
        let copied = way == Direction::Put && shape.size <= PACK_LIMIT;
        let waits =
            completion == Completion::Remote || (completion == Completion::Local && !copied);
        let mut group = if waits { Group::blocking() } else { Group::unwatched() };
        // SAFETY: passed on to the caller.
        unsafe { group.add(self, way, local, shape) };
        group.wait();
    }

    /// Writes `len` bytes and then does `atomic` at `signal`, on the same member. Whoever sees the signal's
    /// effect sees the bytes.
    pub unsafe fn put_with_signal(
        self,
        from: *const u8,
        len: usize,
        signal: Remote<'_>,
        atomic: Atomic,
        completion: Completion,
    ) {
        let (job, to) = (job::get(), self.part.target.locale);
        assert_eq!(
            to, signal.part.target.locale,
            "a signal must be on the same locale as its data"
        );
        let in_order = len <= PACK_LIMIT && job.network_atomics >> atomic.kind as u8 & 1 == 0;
        // SAFETY: passed on to the caller. Packed operations to one locale take effect in order.
        unsafe {
            if !self.part.mapped.is_null() || in_order || len == 0 {
                self.put(from, len, Completion::Local);
                signal.atomic(atomic, null_mut(), completion);
                return crate::raw::flush();
            }
            job.count(Activity::Put, to, len);
            job.count(Activity::Atomic, to, atomic.kind.size());
            let write = |engine: &mut Engine, slot| {
                engine.slots[slot].then = Then::Signal(signal.target(), atomic);
                engine.native(Direction::Put, to, from.cast_mut(), self.target().window, len, slot);
            };
            let mut engine = job.engine.lock().ready_for_native();
            if completion != Completion::Deferred {
                return engine.complete(write);
            }
            engine.detached(Then::Nothing, write);
            engine.leave();
        }
    }

    /// Does an atomic operation, and unless `result` is null writes the value that it found there. The
    /// target must also be aligned for the type.
    #[inline(always)]
    pub unsafe fn atomic(self, atomic: Atomic, result: *mut u8, completion: Completion) {
        // SAFETY: passed on to the caller.
        unsafe {
            if completion == Completion::Deferred
                && result.is_null()
                && atomic.op != AtomicOp::CompareExchange
                && let Some((actor, start)) = self.part.actor
            {
                return job::get().engine.apply_later(
                    actor as usize,
                    start.get() + self.offset as u64,
                    atomic,
                );
            }
            if self.part.direct_atomic.is_null() {
                return self.atomic_indirectly(atomic, result, completion);
            }
            let found = access::apply(self.part.direct_atomic.add(self.offset), atomic);
            if !result.is_null() {
                access::store_bits(result, atomic.kind, found);
            }
        }
    }

    #[inline(never)]
    unsafe fn atomic_indirectly(self, atomic: Atomic, result: *mut u8, completion: Completion) {
        let (job, target) = (job::get(), self.target());
        job.count(Activity::Atomic, target.locale, atomic.kind.size());
        let on_network = job.network_atomics >> atomic.kind as u8 & 1 != 0;
        // SAFETY: passed on to the caller.
        unsafe {
            if !on_network && !self.part.mapped.is_null() {
                let found = access::apply(self.pointer(), atomic);
                return if result.is_null() {
                } else {
                    access::store_bits(result, atomic.kind, found)
                };
            }
            let engine = job.engine.lock();
            let mut engine = if on_network { engine.ready_for_native() } else { engine };
            if completion == Completion::Remote
                || (completion == Completion::Local && !result.is_null())
            {
                return engine
                    .complete(|engine, slot| engine.atomic(target, atomic, result, Some(slot)));
            }
            engine.atomic(target, atomic, result, None);
            engine.leave();
        }
    }
}

/// Transfers that complete together. It takes a slot only if one of them leaves the node.
pub(crate) struct Group {
    slot: Option<SlotId>,
    /// Whether anyone will wait for the group itself. If not, only a fence completes it.
    watched: bool,
    /// Whether that wait comes at once, so that packing would gain nothing.
    blocking: bool,
}

impl Group {
    pub fn blocking() -> Group {
        Group { slot: None, watched: true, blocking: true }
    }

    pub fn watched() -> Group {
        Group { slot: None, watched: true, blocking: false }
    }

    pub fn unwatched() -> Group {
        Group { slot: None, watched: false, blocking: false }
    }

    fn slot(&mut self, engine: &mut Engine) -> SlotId {
        *self.slot.get_or_insert_with(|| engine.slots.open_transfer())
    }

    /// # Safety
    /// As for [`Remote`]; the buffer is on loan until the group is complete.
    pub unsafe fn add(&mut self, remote: Remote<'_>, way: Direction, local: *mut u8, shape: Shape) {
        let (job, to) = (job::get(), remote.part.target.locale);
        let Shape { size, count, local_stride, remote_stride } = shape.merged();
        if size == 0 || count == 0 {
            return;
        }
        job.count(
            if way == Direction::Put { Activity::Put } else { Activity::Get },
            to,
            size * count,
        );
        let local = Spaced { start: local, size, count, stride: local_stride };
        let remote_at = |start| Spaced { start, size, count, stride: remote_stride };
        // SAFETY: passed on to the caller.
        unsafe {
            if !remote.part.mapped.is_null() {
                remote_at(remote.pointer()).copy(way, local);
                return make_visible(if self.watched {
                    Completion::Remote
                } else {
                    Completion::Deferred
                });
            }
            let mut engine = job.engine.lock();
            let packed = engine.should_pack(size, self.blocking && count == 1);
            if !packed && self.slot.is_none() {
                engine = engine.ready_for_native();
            }
            if packed && count > 1 {
                let (most, remote) =
                    (MOST_SPACED / size, remote_at(remote.target().address as *mut u8));
                for (local, remote) in local.runs(most).zip(remote.runs(most)) {
                    engine = engine.after_any_crowding();
                    engine.pack_spaced(way, to, local, remote);
                }
                return self.added(engine, Some(to));
            }
            for index in 0..count {
                engine = engine.after_any_crowding();
                let offset = remote.offset.wrapping_add_signed(index as isize * remote_stride);
                let (local, target) = (local.element(index), Remote { offset, ..remote }.target());
                match way {
                    Direction::Put if packed => {
                        engine.pack_put(target, std::slice::from_raw_parts(local, size))
                    }
                    Direction::Get if packed => engine.pack_get(target, local, size),
                    _ => {
                        let slot = self.slot(&mut engine);
                        engine.native(way, to, local, target.window, size, slot);
                    }
                }
            }
            self.added(engine, packed.then_some(to));
        }
    }

    /// Gets elements of `size` bytes (at most [`PACK_LIMIT`]) from a part on another node.
    ///
    /// # Safety
    /// As for [`add`](Self::add).
    pub unsafe fn add_gather(
        &mut self,
        start: Remote<'_>,
        size: usize,
        indices: &[[u8; 4]],
        to: *mut u8,
    ) {
        let (job, target) = (job::get(), start.target());
        job.count(Activity::Get, target.locale, size * indices.len());
        let mut engine = job.engine.lock();
        // SAFETY: passed on to the caller.
        unsafe { engine.pack_gather(target, size, indices, to) };
        self.added(engine, Some(target.locale));
    }

    fn added(&mut self, mut engine: Guard<'_>, packed_for: Option<usize>) {
        if let Some(to) = packed_for.filter(|_| self.watched) {
            let slot = self.slot(&mut engine);
            engine.confirm(to, slot);
        }
        // A wait follows a blocking group, and sends everything.
        if !self.blocking {
            engine.leave();
        }
    }

    /// The slot to wait for, unless everything is complete already.
    pub fn close(self) -> Option<SlotId> {
        self.slot.inspect(|&slot| job::engine().finish_part(slot))
    }

    /// Waits for the group, if it is watched.
    #[inline(always)]
    pub fn wait(self) {
        let Some(slot) = self.slot else { return };
        let mut engine = job::engine();
        if !self.watched {
            engine.slots.detach(slot, Box::new(()));
        }
        engine.finish_part(slot);
        if self.watched {
            engine.wait_for(slot);
        }
    }
}
