//! `shmem_malloc` and its kin. Each checks that all PEs made the same request: if they had not, their heaps
//! would differ, and later puts would land in the wrong objects.

use std::ptr::null_mut;

use crate::allocator::{Allocator, GRAIN};
use crate::call::{Call, lock};

pub struct Heap {
    allocator: Allocator,
    /// From this offset on, it has never been allocated and is still zero.
    untouched: usize,
    has_warned: bool,
}

impl Heap {
    pub fn new(len: usize) -> Heap {
        Heap { allocator: Allocator::new(len), untouched: 0, has_warned: false }
    }

    /// The address of a new block. Few programs check for null, so the first failure is explained.
    fn hand_out(&mut self, call: Call, offset: Option<usize>, size: usize) -> *mut u8 {
        let pe = call.pe();
        if let Some(offset) = offset {
            self.untouched = self.untouched.max(offset + size.next_multiple_of(GRAIN));
            return pe.memory.in_heap(offset);
        }
        if pe.me == 0 && !std::mem::replace(&mut self.has_warned, true) {
            call.say(format_args!(
                "returns NULL for {size} bytes: the heap has {}, and its largest free block {}; \
                 SHMEM_SYMMETRIC_SIZE sets its size",
                pe.memory.heap_len,
                self.allocator.largest_gap()
            ));
        }
        null_mut()
    }
}

/// The barrier of a heap routine.
fn agree(call: Call, block: Option<usize>, size: usize, alignment: usize) {
    let describe = |(block, size, alignment): (Option<usize>, usize, usize)| match block {
        None => format!("asks for {size} bytes aligned to {alignment}"),
        Some(offset) if size == 0 => format!("frees the block at offset {offset}"),
        Some(offset) => format!("resizes the block at offset {offset} to {size} bytes"),
    };
    farspan::fence();
    call.pe().world.agree(call, (block, size, alignment), describe);
}

fn block_at(call: Call, ptr: *mut u8) -> (usize, usize) {
    let pe = call.pe();
    let block = |offset| Some((offset, lock(&pe.heap).allocator.len_of(offset)?));
    pe.memory.heap_offset(ptr, 1).and_then(block).unwrap_or_else(|| {
        call.fail(format_args!("ptr ({ptr:p}) did not come from shmem_malloc, or has been freed"))
    })
}

fn new_block(call: Call, size: usize, alignment: usize, zeroed: bool) -> *mut u8 {
    let pe = call.pe();
    if size == 0 {
        return null_mut();
    }
    let mut heap = lock(&pe.heap);
    let offset = heap.allocator.allocate(size, alignment);
    if let Some(offset) = offset.filter(|_| zeroed) {
        let used = size.min(heap.untouched.saturating_sub(offset));
        // SAFETY: the block is in the heap, and no PE has its address yet.
        unsafe { pe.memory.in_heap(offset).write_bytes(0, used) };
    }
    agree(call, None, size, alignment);
    heap.hand_out(call, offset, size)
}

pub fn allocate(call: Call, size: usize) -> *mut u8 {
    new_block(call, size, GRAIN, false)
}

pub fn allocate_zeroed(call: Call, count: usize, size: usize) -> *mut u8 {
    new_block(call, count.saturating_mul(size), GRAIN, true)
}

pub fn allocate_aligned(call: Call, alignment: usize, size: usize) -> *mut u8 {
    let pe = call.pe();
    if size > 0 && !alignment.is_power_of_two() {
        call.fail(format_args!("alignment is {alignment}, which is not a power of two"));
    }
    let limit = pe.memory.heap_alignment();
    if size > 0 && alignment > limit {
        agree(call, None, size, alignment);
        if pe.me == 0 {
            call.say(format_args!(
                "returns NULL for an alignment of {alignment}: the limit is {limit}"
            ));
        }
        return null_mut();
    }
    new_block(call, size, alignment, false)
}

pub fn free(call: Call, ptr: *mut u8) {
    let pe = call.pe();
    if !ptr.is_null() {
        let (offset, _) = block_at(call, ptr);
        agree(call, Some(offset), 0, GRAIN);
        lock(&pe.heap).allocator.free(offset);
    }
}

pub fn resize(call: Call, ptr: *mut u8, size: usize) -> *mut u8 {
    if ptr.is_null() {
        return allocate(call, size);
    }
    if size == 0 {
        free(call, ptr);
        return null_mut();
    }
    let (pe, (offset, len)) = (call.pe(), block_at(call, ptr));
    agree(call, Some(offset), size, GRAIN);
    let mut heap = lock(&pe.heap);
    let placed = heap.allocator.resize(offset, size);
    let new = heap.hand_out(call, placed, size);
    if !new.is_null() && new != ptr {
        // SAFETY: both blocks are in the heap, and every PE is inside this routine.
        unsafe { new.copy_from(ptr, len.min(size)) };
        crate::collectives::barrier(call, &pe.world);
    }
    new
}
