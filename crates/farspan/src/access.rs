//! The loads, stores and atomics by which this process touches memory that others may be touching.
//!
//! An aligned word is moved as one relaxed atomic. Anything else is a plain copy, which is never turned
//! into a reference: a race can tear the bytes, and every user of this module tolerates any bytes.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicI64, AtomicU32, AtomicU64, fence};

use farspan_fabric::{Atomic, AtomicOp, AtomicType, Direction};

/// Copies from private memory to shared memory, after this thread's earlier accesses.
///
/// # Safety
/// Both must be valid for `len` bytes.
#[inline(always)]
pub(crate) unsafe fn write(shared: *mut u8, from: *const u8, len: usize) {
    fence(Release);
    // SAFETY: the caller vouches for the ranges, and the alignment is checked.
    unsafe {
        match len {
            8 if shared.cast::<u64>().is_aligned() => {
                AtomicU64::from_ptr(shared.cast())
                    .store(from.cast::<u64>().read_unaligned(), Relaxed);
            }
            4 if shared.cast::<u32>().is_aligned() => {
                AtomicU32::from_ptr(shared.cast())
                    .store(from.cast::<u32>().read_unaligned(), Relaxed);
            }
            _ => shared.copy_from(from, len),
        }
    }
}

/// Copies from shared memory to private memory, with no ordering.
///
/// # Safety
/// Both must be valid for `len` bytes.
#[inline(always)]
pub(crate) unsafe fn read_unordered(to: *mut u8, shared: *mut u8, len: usize) {
    // SAFETY: the caller vouches for the ranges, and the alignment is checked.
    unsafe {
        match len {
            8 if shared.cast::<u64>().is_aligned() => {
                to.cast::<u64>().write_unaligned(AtomicU64::from_ptr(shared.cast()).load(Relaxed));
            }
            4 if shared.cast::<u32>().is_aligned() => {
                to.cast::<u32>().write_unaligned(AtomicU32::from_ptr(shared.cast()).load(Relaxed));
            }
            _ => to.copy_from(shared, len),
        }
    }
}

/// The same for an element of an array, which is aligned.
///
/// # Safety
/// `shared` must be valid and aligned for the type, of which any bytes must be a value.
#[inline(always)]
pub(crate) unsafe fn read_element<T>(to: &mut T, shared: *mut u8) {
    // SAFETY: passed on to the caller.
    unsafe {
        std::hint::assert_unchecked(shared.cast::<T>().is_aligned());
        read_unordered(std::ptr::from_mut(to).cast(), shared, size_of::<T>());
    }
}

/// The same, before this thread's later accesses.
///
/// # Safety
/// Both must be valid for `len` bytes.
#[inline(always)]
pub(crate) unsafe fn read(to: *mut u8, shared: *mut u8, len: usize) {
    // SAFETY: passed on to the caller.
    unsafe { read_unordered(to, shared, len) };
    fence(Acquire);
}

/// Elements of `size` bytes, each `stride` bytes after the one before.
#[derive(Clone, Copy)]
pub(crate) struct Spaced {
    pub start: *mut u8,
    pub size: usize,
    pub count: usize,
    pub stride: isize,
}

impl Spaced {
    /// The bytes in all elements.
    pub fn len(self) -> usize {
        self.size * self.count
    }

    /// As many elements, with no gaps.
    pub fn dense_at(self, start: *const u8) -> Spaced {
        Spaced { start: start.cast_mut(), stride: self.size as isize, ..self }
    }

    #[inline(always)]
    pub fn element(self, index: usize) -> *mut u8 {
        self.start.wrapping_offset(index as isize * self.stride)
    }

    /// Cuts it into runs of up to `most` elements.
    pub fn runs(self, most: usize) -> impl Iterator<Item = Spaced> {
        let run = move |first| Spaced {
            start: self.element(first),
            count: most.min(self.count - first),
            ..self
        };
        (0..self.count).step_by(most).map(run)
    }

    /// Writes `private` to these elements, which are shared, or reads them into it.
    ///
    /// # Safety
    /// Both must be valid, with the same size and count.
    pub unsafe fn copy(self, way: Direction, private: Spaced) {
        #[inline(always)]
        unsafe fn each(shared: Spaced, way: Direction, private: Spaced, size: usize) {
            let pairs =
                (0..shared.count).map(|index| (shared.element(index), private.element(index)));
            // SAFETY: passed on to the caller.
            unsafe {
                match way {
                    Direction::Put => {
                        pairs.for_each(|(shared, private)| write(shared, private, size))
                    }
                    Direction::Get => {
                        pairs.for_each(|(shared, private)| read(private, shared, size))
                    }
                }
            }
        }
        // SAFETY: passed on to the caller. Words get loops of their own.
        unsafe {
            match self.size {
                8 => each(self, way, private, 8),
                4 => each(self, way, private, 4),
                size => each(self, way, private, size),
            }
        }
    }
}

/// Copies `size` bytes of shared memory from the `address` of each item, one after another.
///
/// # Safety
/// Every address must be valid, and `to` must have room for them all.
#[inline(always)]
pub(crate) unsafe fn read_each<I>(
    mut to: *mut u8,
    size: usize,
    items: &[I],
    address: impl Fn(&I) -> *mut u8,
) {
    prefetching(items, &address, |item| {
        // SAFETY: passed on to the caller.
        unsafe { read_unordered(to, address(item), size) };
        to = to.wrapping_add(size);
    });
    fence(Acquire);
}

/// The same for the elements at `indices` from `shared`.
///
/// # Safety
/// As for [`read_each`].
pub(crate) unsafe fn gather(to: *mut u8, shared: *mut u8, size: usize, indices: &[[u8; 4]]) {
    let element = |size: usize| {
        move |index: &[u8; 4]| shared.wrapping_add(u32::from_ne_bytes(*index) as usize * size)
    };
    // SAFETY: passed on to the caller. Words get a loop of their own.
    unsafe {
        if size == 8 && shared.cast::<u64>().is_aligned() {
            read_each(to, 8, indices, element(8));
        } else {
            read_each(to, size, indices, element(size));
        }
    }
}

/// How many items ahead their memory is prefetched.
const LOOKAHEAD: usize = 64;

/// Calls `visit` with each item, some time after prefetching its `address`.
#[inline(always)]
pub(crate) fn prefetching<I>(
    items: &[I],
    address: impl Fn(&I) -> *mut u8,
    mut visit: impl FnMut(&I),
) {
    let (first, later) = items.split_at(LOOKAHEAD.min(items.len()));
    first.iter().for_each(|item| prefetch(address(item)));
    for (item, later) in items.iter().zip(later) {
        prefetch(address(later));
        visit(item);
    }
    for item in &items[later.len()..] {
        visit(item);
    }
}

/// Starts loading a cache line. Any address will do.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// A copy between private buffers that avoids a call for one word.
///
/// # Safety
/// `to` must be valid for as many bytes, and not overlap them.
#[inline(always)]
pub(crate) unsafe fn copy_private(to: *mut u8, bytes: &[u8]) {
    // SAFETY: passed on to the caller.
    unsafe {
        match bytes.as_chunks::<8>() {
            (&[word], []) => to.cast::<[u8; 8]>().write(word),
            _ => to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()),
        }
    }
}

/// Writes what [`apply`] returned as a value of its type.
///
/// # Safety
/// `to` must be valid for the type; it need not be aligned.
#[inline(always)]
pub(crate) unsafe fn store_bits(to: *mut u8, kind: AtomicType, bits: u64) {
    // SAFETY: passed on to the caller.
    unsafe {
        if kind.size() == 4 {
            to.cast::<u32>().write_unaligned(bits as u32)
        } else {
            to.cast::<u64>().write_unaligned(bits)
        }
    }
}

/// Does an atomic operation with this CPU, and returns the bits that it found.
///
/// # Safety
/// `shared` must be valid and aligned for the type.
#[inline(always)]
pub(crate) unsafe fn apply(
    shared: *mut u8,
    Atomic { kind, op, operand, comparand }: Atomic,
) -> u64 {
    macro_rules! of_width {
        ($bits:ty, $unsigned:ty, $signed:ty, $float:ty) => {{
            // SAFETY: passed on to the caller.
            let (cell, signed) = unsafe {
                (<$unsigned>::from_ptr(shared.cast()), <$signed>::from_ptr(shared.cast()))
            };
            let (operand, is_signed) =
                (operand as $bits, matches!(kind, AtomicType::I32 | AtomicType::I64));
            let either = |outcome: Result<$bits, $bits>| outcome.unwrap_or_else(|found| found);
            let as_float = |change: fn($float, $float) -> $float| {
                let next = |bits| {
                    Some(change(<$float>::from_bits(bits), <$float>::from_bits(operand)).to_bits())
                };
                either(cell.try_update(SeqCst, SeqCst, next))
            };
            u64::from(match op {
                AtomicOp::Load => cell.load(SeqCst),
                AtomicOp::Swap => cell.swap(operand, SeqCst),
                AtomicOp::CompareExchange => {
                    either(cell.compare_exchange(comparand as $bits, operand, SeqCst, SeqCst))
                }
                AtomicOp::Add if kind.is_float() => as_float(|old, new| old + new),
                AtomicOp::Min if kind.is_float() => {
                    as_float(|old, new| if new < old { new } else { old })
                }
                AtomicOp::Max if kind.is_float() => {
                    as_float(|old, new| if new > old { new } else { old })
                }
                AtomicOp::Min if is_signed => {
                    signed.fetch_min(operand.cast_signed(), SeqCst).cast_unsigned()
                }
                AtomicOp::Max if is_signed => {
                    signed.fetch_max(operand.cast_signed(), SeqCst).cast_unsigned()
                }
                AtomicOp::Add => cell.fetch_add(operand, SeqCst),
                AtomicOp::Min => cell.fetch_min(operand, SeqCst),
                AtomicOp::Max => cell.fetch_max(operand, SeqCst),
                AtomicOp::And => cell.fetch_and(operand, SeqCst),
                AtomicOp::Or => cell.fetch_or(operand, SeqCst),
                AtomicOp::Xor => cell.fetch_xor(operand, SeqCst),
            })
        }};
    }
    if kind.size() == 4 {
        of_width!(u32, AtomicU32, AtomicI32, f32)
    } else {
        of_width!(u64, AtomicU64, AtomicI64, f64)
    }
}
