//! Reductions. Every PE gets the same bits, even from floating-point sums.

use std::ffi::c_int;
use std::ops::{BitAnd, BitOr, BitXor};
use std::slice;

use bytemuck::Pod;
use farspan::raw::Completion;

use crate::call::Call;
use crate::collectives::Buffers;
use crate::rma;
use crate::teams::Group;

/// The bytes of a `long double`, on which only `long_double.c` can do arithmetic.
pub type LongDouble = u128;
/// The real part, then the imaginary.
pub type Complex<F> = [F; 2];

/// Combines each element of the second slice into that of the first.
type Combine<T> = fn(&mut [T], &[T]);

/// A long reduction works on this many bytes at a time, so that they stay in the cache.
const PIECE: usize = 256 << 10;

pub fn count(call: Call, nreduce: c_int) -> usize {
    nreduce
        .try_into()
        .unwrap_or_else(|_| call.fail(format_args!("nreduce is {nreduce}, which is negative")))
}

#[inline(never)]
pub unsafe fn all<T: Pod + Send>(
    call: Call,
    group: &Group,
    dest: *mut T,
    source: *const T,
    count: usize,
    combine: Combine<T>,
) {
    // SAFETY: passed on to the program.
    let buffers = unsafe { Buffers::new(call, group, dest, source, count) };
    buffers.check(buffers.len, buffers.len);
    if buffers.len / group.members.len() >= buffers.long() / 2 {
        return in_shares(&buffers, combine);
    }
    let mut values: &mut [T] = &mut [];
    if count > 0 {
        // SAFETY: both are symmetric memory that the program has lent, and C aligns them.
        values = unsafe {
            dest.copy_from(source, count);
            slice::from_raw_parts_mut(dest, count)
        };
    }
    call.check(group.enter(call).all_reduce_slice(values, |mut lower, higher| {
        combine(slice::from_mut(&mut lower), &[higher]);
        lower
    }));
}

/// Each PE reduces one share of the elements and puts the result to all. No other touches that share, so
/// `dest` may be `source`.
fn in_shares<T: Pod>(buffers: &Buffers<'_>, combine: Combine<T>) {
    let Buffers { call, group, dest, source, len, .. } = *buffers;
    let (memory, size) = (&call.pe().memory, size_of::<T>());
    let share = (len / size).div_ceil(group.members.len()) * size;
    let (start, end) = (len.min(group.rank * share), len.min((group.rank + 1) * share));
    let [mut total, mut next] = [(); 2].map(|()| vec![T::zeroed(); share.min(PIECE) / size]);
    buffers.begin(0);
    for offset in (start..end).step_by(PIECE) {
        let len = PIECE.min(end - offset);
        let (total, next) = (&mut total[..len / size], &mut next[..len / size]);
        let read = |to: &mut [T], rank: usize| {
            let (from, pe) = (source.wrapping_add(offset), group.members[rank]);
            // SAFETY: `to` has `len` bytes, and is filled before this returns.
            unsafe {
                rma::read(call, memory, to.as_mut_ptr().cast(), from, len, pe, Completion::Local)
            }
        };
        read(total, group.rank);
        for rank in buffers.ranks().skip(1) {
            read(next, rank);
            combine(total, next);
        }
        for rank in buffers.ranks() {
            let remote =
                memory.locate(call, "dest", dest.wrapping_add(offset), len, group.members[rank]);
            // SAFETY: the target's bytes are symmetric, and `total` is left alone until the fence.
            unsafe { remote.put(total.as_ptr().cast(), len, Completion::Deferred) };
        }
        farspan::fence();
    }
    buffers.barrier();
}

#[inline(always)]
fn each<T: Copy>(into: &mut [T], from: &[T], combine: impl Fn(T, T) -> T) {
    into.iter_mut().zip(from).for_each(|(into, &from)| *into = combine(*into, from));
}

pub fn and<T: Copy + BitAnd<Output = T>>(into: &mut [T], from: &[T]) {
    each(into, from, T::bitand);
}

pub fn or<T: Copy + BitOr<Output = T>>(into: &mut [T], from: &[T]) {
    each(into, from, T::bitor);
}

pub fn xor<T: Copy + BitXor<Output = T>>(into: &mut [T], from: &[T]) {
    each(into, from, T::bitxor);
}

pub trait Number: Sized {
    fn sum(into: &mut [Self], from: &[Self]);
    fn prod(into: &mut [Self], from: &[Self]);
}

pub trait Real: Sized {
    fn max(into: &mut [Self], from: &[Self]);
    fn min(into: &mut [Self], from: &[Self]);
}

macro_rules! implement {
    ($kind:ident for $($type:ty),+: $methods:tt) => { $(implement!(@ $kind, $type, $methods);)+ };
    (@ $kind:ident, $type:ty, { $($name:ident: $combine:expr),+ }) => {
        impl $kind for $type {
            $(fn $name(into: &mut [Self], from: &[Self]) {
                each(into, from, $combine);
            })+
        }
    };
}

implement!(Number for i8, i16, i32, i64, u8, u16, u32, u64: { sum: Self::wrapping_add, prod: Self::wrapping_mul });
implement!(Number for f32, f64: { sum: |a, b| a + b, prod: |a, b| a * b });
implement!(Number for Complex<f32>, Complex<f64>: {
    sum: |[a, b], [c, d]| [a + c, b + d],
    prod: |[a, b], [c, d]| [a * c - b * d, a * d + b * c]
});
implement!(Real for i8, i16, i32, i64, u8, u16, u32, u64, f32, f64: {
    max: |a, b| if b > a { b } else { a },
    min: |a, b| if b < a { b } else { a }
});

macro_rules! in_c {
    ($name:ident: $function:ident) => {
        fn $name(into: &mut [Self], from: &[Self]) {
            unsafe extern "C" {
                fn $function(into: *mut LongDouble, from: *const LongDouble, count: usize);
            }
            // SAFETY: both have so many elements, with a long double's size and alignment.
            unsafe { $function(into.as_mut_ptr(), from.as_ptr(), into.len().min(from.len())) }
        }
    };
}

impl Number for LongDouble {
    in_c!(sum: farspan_long_double_sum);
    in_c!(prod: farspan_long_double_prod);
}

impl Real for LongDouble {
    in_c!(max: farspan_long_double_max);
    in_c!(min: farspan_long_double_min);
}
