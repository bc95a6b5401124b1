//! Atomic operations. None depends on a sign or does floating-point arithmetic, so all act on unsigned words.

use std::ffi::c_int;
use std::ptr::null_mut;

use bytemuck::Pod;
use farspan::raw::{Atomic, AtomicOp, AtomicType, Completion};

use crate::call::Call;
use crate::context::Context;

// An operation is a const parameter so that each compiles to its own instruction.
pub const LOAD: usize = AtomicOp::Load as usize;
pub const SWAP: usize = AtomicOp::Swap as usize;
pub const COMPARE_SWAP: usize = AtomicOp::CompareExchange as usize;
pub const ADD: usize = AtomicOp::Add as usize;
pub const AND: usize = AtomicOp::And as usize;
pub const OR: usize = AtomicOp::Or as usize;
pub const XOR: usize = AtomicOp::Xor as usize;

#[inline(always)]
pub fn describe<T: Pod>(op: AtomicOp, value: T, cond: T) -> Atomic {
    let is_narrow = size_of::<T>() == 4;
    let bits =
        |it| if is_narrow { bytemuck::cast::<T, u32>(it).into() } else { bytemuck::cast(it) };
    let kind = if is_narrow { AtomicType::U32 } else { AtomicType::U64 };
    Atomic { kind, op, operand: bits(value), comparand: bits(cond) }
}

#[inline(always)]
unsafe fn apply<T>(
    call: Call,
    ctx: Context,
    pe: c_int,
    target: *const T,
    atomic: Atomic,
    result: *mut T,
    completion: Completion,
) {
    let (here, pe) = ctx.resolve(call, pe);
    let is_load = atomic.op == AtomicOp::Load;
    // SAFETY: the target is symmetric and aligned, and the caller vouches for the result.
    unsafe {
        if is_load && here.memory.find(target.cast(), size_of::<T>(), pe).is_none() {
            return crate::rma::read_constant(
                call,
                result.cast(),
                target.cast(),
                size_of::<T>(),
                pe,
            );
        }
        let remote = here.memory.locate_aligned(
            call,
            if is_load { "source" } else { "dest" },
            target,
            1,
            pe,
        );
        remote.atomic(atomic, result.cast(), completion);
    }
}

#[inline(never)]
pub fn update<T: Pod, const OP: usize>(
    dest: *mut T,
    value: T,
    pe: c_int,
    ctx: Context,
    call: Call,
) {
    let atomic = describe(AtomicOp::ALL[OP], value, T::zeroed());
    // SAFETY: there is no result.
    unsafe { apply(call, ctx, pe, dest, atomic, null_mut(), Completion::Local) }
}

#[inline(never)]
pub fn fetch<T: Pod, const OP: usize>(
    target: *const T,
    value: T,
    cond: T,
    pe: c_int,
    ctx: Context,
    call: Call,
) -> T {
    let (atomic, mut found) = (describe(AtomicOp::ALL[OP], value, cond), T::zeroed());
    // SAFETY: the result is in place when this returns.
    unsafe { apply(call, ctx, pe, target, atomic, &raw mut found, Completion::Local) };
    found
}

#[inline(never)]
pub unsafe fn fetch_later<T: Pod, const OP: usize>(
    fetch: *mut T,
    target: *const T,
    value: T,
    cond: T,
    pe: c_int,
    ctx: Context,
    call: Call,
) {
    call.require("fetch", fetch);
    let atomic = describe(AtomicOp::ALL[OP], value, cond);
    // SAFETY: the program lends `fetch` until its next quiet.
    unsafe { apply(call, ctx, pe, target, atomic, fetch, Completion::Deferred) }
}
