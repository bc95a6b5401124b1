//! Puts and gets. Their parameters come in the C routines' order, so that an entry point is little more
//! than a jump.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use farspan::raw::{Atomic, AtomicOp, AtomicType, Completion, Direction, Shape};

use crate::call::Call;
use crate::context::Context;
use crate::memory::{Memory, Spaced};
use crate::{SHMEM_SIGNAL_ADD, SHMEM_SIGNAL_SET};

pub const BLOCKING: bool = true;
pub const NBI: bool = false;

const fn completion(blocks: bool) -> Completion {
    if blocks { Completion::Local } else { Completion::Deferred }
}

#[inline(never)]
pub unsafe fn put<T, const BLOCKS: bool>(
    dest: *mut T,
    source: *const T,
    nelems: usize,
    pe: c_int,
    ctx: Context,
    call: Call,
) {
    let ((here, pe), len) = (ctx.resolve(call, pe), nelems.saturating_mul(size_of::<T>()));
    if len > 0 {
        call.require("source", source);
        let remote = here.memory.locate(call, "dest", dest.cast(), len, pe);
        // SAFETY: the target's bytes are symmetric, and the program vouches for its own.
        unsafe { remote.put(source.cast(), len, completion(BLOCKS)) }
    }
}

#[inline(never)]
pub unsafe fn put_one<T>(dest: *mut T, value: T, pe: c_int, ctx: Context, call: Call) {
    let (here, pe) = ctx.resolve(call, pe);
    let remote = here.memory.locate(call, "dest", dest.cast(), size_of::<T>(), pe);
    // SAFETY: the target's bytes are symmetric, and the value is copied before this returns.
    unsafe { remote.put((&raw const value).cast(), size_of::<T>(), Completion::Local) }
}

#[inline(never)]
pub unsafe fn put_signal<T, const BLOCKS: bool>(
    dest: *mut T,
    source: *const T,
    nelems: usize,
    (sig_addr, operand, sig_op): (*mut u64, u64, c_int),
    pe: c_int,
    ctx: Context,
    call: Call,
) {
    let ((here, pe), len) = (ctx.resolve(call, pe), nelems.saturating_mul(size_of::<T>()));
    let op = match sig_op {
        SHMEM_SIGNAL_SET => AtomicOp::Swap,
        SHMEM_SIGNAL_ADD => AtomicOp::Add,
        _ => {
            call.fail(format_args!("sig_op is {sig_op}, not SHMEM_SIGNAL_SET or SHMEM_SIGNAL_ADD"))
        }
    };
    let atomic = Atomic { kind: AtomicType::U64, op, operand, comparand: 0 };
    let signal = here.memory.locate_aligned(call, "sig_addr", sig_addr, 1, pe);
    let (remote, source) = if len == 0 {
        (signal, std::ptr::dangling())
    } else {
        call.require("source", source);
        (here.memory.locate(call, "dest", dest.cast(), len, pe), source)
    };
    // SAFETY: the target's bytes are symmetric, and the program vouches for its own.
    unsafe { remote.put_with_signal(source.cast(), len, signal, atomic, completion(BLOCKS)) }
}

/// Reads symmetric bytes from the PE with this world number.
#[inline(always)]
pub unsafe fn read(
    call: Call,
    memory: &Memory,
    to: *mut u8,
    source: *const u8,
    len: usize,
    pe: usize,
    completion: Completion,
) {
    // SAFETY: the source is symmetric, and the caller vouches for `to`.
    unsafe {
        match memory.find(source, len, pe) {
            Some(remote) => remote.get(to, len, completion),
            None => read_constant(call, to, source, len, pe),
        }
    }
}

/// The same, for bytes that are symmetric only if they are `const`.
#[cold]
pub unsafe fn read_constant(call: Call, to: *mut u8, source: *const u8, len: usize, pe: usize) {
    let memory = &call.pe().memory;
    if len == 0 {
        return;
    }
    if !memory.is_constant(source, len, pe) {
        memory.refuse(call, "source", source, len, pe);
    }
    // SAFETY: the source is part of the executable, and the caller vouches for `to`.
    unsafe { to.copy_from(source, len) }
}

#[inline(never)]
pub unsafe fn get<T, const BLOCKS: bool>(
    dest: *mut T,
    source: *const T,
    nelems: usize,
    pe: c_int,
    ctx: Context,
    call: Call,
) {
    let ((here, pe), len) = (ctx.resolve(call, pe), nelems.saturating_mul(size_of::<T>()));
    if len > 0 {
        call.require("dest", dest);
        // SAFETY: the program vouches for its buffer.
        unsafe { read(call, &here.memory, dest.cast(), source.cast(), len, pe, completion(BLOCKS)) }
    }
}

#[inline(never)]
pub unsafe fn get_one<T>(source: *const T, pe: c_int, ctx: Context, call: Call) -> T {
    let ((here, pe), mut value) = (ctx.resolve(call, pe), MaybeUninit::<T>::uninit());
    let to = value.as_mut_ptr().cast();
    // SAFETY: the value is filled before the read returns, and any bits make a C number.
    unsafe {
        read(call, &here.memory, to, source.cast(), size_of::<T>(), pe, Completion::Local);
        value.assume_init()
    }
}

/// Moves spaced elements to or from the PE with this world number.
pub unsafe fn transfer(
    call: Call,
    way: Direction,
    local: Spaced,
    remote: Spaced,
    pe: usize,
    completion: Completion,
) {
    let (memory, (lowest, len)) = (&call.pe().memory, remote.extent());
    let Spaced { size, count, stride: local_stride, .. } = local;
    let (theirs, ours) =
        if way == Direction::Put { ("dest", "source") } else { ("source", "dest") };
    if count == 0 {
        return;
    }
    call.require(ours, local.start);
    // SAFETY: every remote element is symmetric, and the program vouches for the local ones.
    unsafe {
        if way == Direction::Get && memory.is_constant(lowest, len, pe) {
            return (0..count as isize).for_each(|index| {
                let from = remote.start.offset(index * remote.stride);
                local.start.offset(index * local_stride).copy_from(from, size);
            });
        }
        memory.locate(call, theirs, lowest, len, pe);
        let shape = Shape { size, count, local_stride, remote_stride: remote.stride };
        memory.locate(call, theirs, remote.start, size, pe).transfer(
            way,
            local.start,
            shape,
            completion,
        );
    }
}

#[inline(never)]
pub unsafe fn put_strided(dest: Spaced, source: Spaced, pe: c_int, ctx: Context, call: Call) {
    // SAFETY: passed on to the program.
    unsafe {
        transfer(call, Direction::Put, source, dest, ctx.resolve(call, pe).1, Completion::Local)
    }
}

#[inline(never)]
pub unsafe fn get_strided(dest: Spaced, source: Spaced, pe: c_int, ctx: Context, call: Call) {
    // SAFETY: passed on to the program.
    unsafe {
        transfer(call, Direction::Get, dest, source, ctx.resolve(call, pe).1, Completion::Local)
    }
}

pub fn is_accessible(call: Call, address: *const u8, pe: c_int) -> bool {
    let memory = &call.pe().memory;
    memory.find(address, 1, pe as usize).is_some() || memory.is_constant(address, 1, pe as usize)
}

pub fn pointer(call: Call, address: *const u8, pe: c_int) -> *mut u8 {
    let (memory, pe) = (&call.pe().memory, pe as usize);
    match memory.find(address, 1, pe) {
        Some(remote) => remote.pointer(),
        None if memory.is_constant(address, 1, pe) => address.cast_mut(),
        None => null_mut(),
    }
}
