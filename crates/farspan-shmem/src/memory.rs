//! Symmetric memory: the heap and the executable's variables, and what an address here means on another PE.

use std::fmt;
use std::ops::Range;

use farspan::raw::{Commit, Region, Remote};
use farspan::{Error, Team};

use crate::call::Call;
use crate::os::Executable;

/// The heap is a multiple of this, from which size the runtime aligns a region to more than a page.
const HEAP_UNIT: usize = 2 << 20;

pub struct Memory {
    heap: Region,
    heap_start: usize,
    pub heap_len: usize,
    variables: Vec<(Range<usize>, Region)>,
    constants: Vec<Range<usize>>,
    /// Each PE's rank among those that run this executable.
    twins: Box<[Option<usize>]>,
}

/// Elements with a constant distance between them.
#[derive(Clone, Copy)]
pub struct Spaced {
    pub start: *mut u8,
    pub size: usize,
    pub count: usize,
    /// In bytes.
    pub stride: isize,
}

impl Spaced {
    pub fn new<T>(start: *const T, stride: isize, count: usize) -> Spaced {
        let size = size_of::<T>();
        Spaced {
            start: start.cast_mut().cast(),
            size,
            count,
            stride: stride.saturating_mul(size as isize),
        }
    }

    /// The lowest address, and the bytes from there to the end of the highest element.
    pub fn extent(self) -> (*const u8, usize) {
        let Some(gaps) = self.count.checked_sub(1) else { return (self.start, 0) };
        let reach = self.stride.unsigned_abs().saturating_mul(gaps);
        let lowest = if self.stride < 0 { self.start.wrapping_sub(reach) } else { self.start };
        (lowest, reach.saturating_add(self.size))
    }
}

#[inline(always)]
fn offset_within(range: Range<usize>, address: *const u8, len: usize) -> Option<usize> {
    let (offset, room) = (address.addr().wrapping_sub(range.start), range.end - range.start);
    (offset < room && len <= room - offset).then_some(offset)
}

/// Pages are allocated as they are touched, so a program that needs less of the default loses nothing.
fn allocate_heap(world: &Team, wanted: Option<u64>, budget: u64) -> Result<Region, String> {
    let allocate = |bytes: u64| {
        let len = (bytes as usize).max(1).checked_next_multiple_of(HEAP_UNIT);
        Region::allocate(world, len.unwrap_or(usize::MAX), Commit::Lazily)
    };
    let mut bytes = wanted.unwrap_or(budget / 2);
    loop {
        match allocate(bytes) {
            // The program took much of its memory before it called `shmem_init`.
            Err(Error::OutOfMemory { available, .. })
                if wanted.is_none() && available / 2 < bytes =>
            {
                bytes = available / 2;
            }
            outcome => {
                return outcome.map_err(|error| {
                    format!("cannot make a heap of {bytes} bytes (SHMEM_SYMMETRIC_SIZE sets that): {error}")
                });
            }
        }
    }
}

impl Memory {
    /// Collectively sets it up. If PEs want heaps of different sizes, all get the largest.
    pub fn new(world: &Team, wanted: Option<u64>) -> Result<Memory, String> {
        let Executable { variables, constants, identity } = Executable::find();
        let all = world.all_gather((identity, wanted, farspan::memory_limit()));
        let all = all.map_err(|error| error.to_string())?;
        let wanted = all.iter().filter_map(|&(_, wanted, _)| wanted).max();
        let budget = all.iter().map(|&(.., budget)| budget).min().unwrap_or(0);
        let heap = allocate_heap(world, wanted, budget)?;

        let members: Vec<_> = (0..all.len()).filter(|&pe| all[pe].0 == identity).collect();
        let team = world.subset(&members, identity);
        let expose = |pages: Range<usize>| {
            // SAFETY: these are whole pages of the executable, and the manual has the program's other
            // threads leave them alone during `shmem_init`.
            let region = unsafe { Region::expose(&team, pages.start as *mut u8, pages.len()) };
            let failed = |error| format!("cannot share the program's variables: {error}");
            Ok((pages, region.map_err(failed)?))
        };
        Ok(Memory {
            heap_start: heap.local().addr(),
            heap_len: heap.len_at(world.rank()),
            heap,
            variables: variables.into_iter().map(expose).collect::<Result<_, String>>()?,
            constants,
            twins: (0..all.len()).map(|pe| members.binary_search(&pe).ok()).collect(),
        })
    }

    /// The alignment that the start of the heap has on every PE.
    pub fn heap_alignment(&self) -> usize {
        1 << self.heap_len.min(1 << 30).ilog2()
    }

    pub fn in_heap(&self, offset: usize) -> *mut u8 {
        self.heap.local().wrapping_add(offset)
    }

    #[inline(always)]
    pub fn heap_offset(&self, address: *const u8, len: usize) -> Option<usize> {
        offset_within(self.heap_start..self.heap_start + self.heap_len, address, len)
    }

    /// A number for a symmetric address that is the same on every PE.
    pub fn identify(&self, address: *const u8) -> Option<usize> {
        self.heap_offset(address, 1).or_else(|| {
            let (first, _) = self.variables.first()?;
            self.variable(address, 1).map(|_| self.heap_len + (address.addr() - first.start))
        })
    }

    #[inline(always)]
    fn variable(&self, address: *const u8, len: usize) -> Option<(&Region, usize)> {
        self.variables.iter().find_map(|(pages, region)| {
            offset_within(pages.clone(), address, len).map(|offset| (region, offset))
        })
    }

    /// Where these bytes are on a PE, if they are symmetric and may be written.
    #[inline(always)]
    pub fn find(&self, address: *const u8, len: usize, pe: usize) -> Option<Remote<'_>> {
        let twin = self.twins.get(pe)?;
        let (region, rank, offset) = match self.heap_offset(address, len) {
            Some(offset) => (&self.heap, pe, offset),
            None => {
                let (region, offset) = self.variable(address, len)?;
                (region, (*twin)?, offset)
            }
        };
        // SAFETY: the rank is in the region's team, and every part of a region is as long as this PE's.
        Some(unsafe { region.at(rank, offset) })
    }

    /// Whether these bytes are `const` data, which a PE with the same executable has too.
    pub fn is_constant(&self, address: *const u8, len: usize, pe: usize) -> bool {
        self.twins.get(pe).is_some_and(Option::is_some)
            && self
                .constants
                .iter()
                .any(|range| offset_within(range.clone(), address, len).is_some())
    }

    /// The same as [`find`](Self::find), but it ends the job rather than fail.
    #[inline(always)]
    pub fn locate(
        &self,
        call: Call,
        argument: &'static str,
        address: *const u8,
        len: usize,
        pe: usize,
    ) -> Remote<'_> {
        self.find(address, len, pe).unwrap_or_else(|| self.refuse(call, argument, address, len, pe))
    }

    /// The same, for objects that are accessed atomically.
    #[inline(always)]
    pub fn locate_aligned<T>(
        &self,
        call: Call,
        argument: &'static str,
        address: *const T,
        count: usize,
        pe: usize,
    ) -> Remote<'_> {
        if !address.is_aligned() {
            misaligned(call, argument, address.cast(), align_of::<T>());
        }
        self.locate(call, argument, address.cast(), count.saturating_mul(size_of::<T>()), pe)
    }

    /// Ends the job, saying why these bytes are not symmetric.
    #[cold]
    #[inline(never)]
    pub fn refuse(
        &self,
        call: Call,
        argument: &str,
        address: *const u8,
        len: usize,
        pe: usize,
    ) -> ! {
        let why = if self.variable(address, len).is_some() {
            format!("is a variable of this executable, but PE {pe} runs another; use shmem_malloc")
        } else if self.identify(address).is_some() {
            format!("has fewer than the {len} bytes of symmetric memory that this call needs")
        } else if self.is_constant(address, len, pe) {
            "is read-only".to_owned()
        } else {
            "is not symmetric; use shmem_malloc, or a global or static variable of the executable"
                .to_owned()
        };
        call.fail(format_args!("{argument} ({address:p}, on PE {pe}) {why}"))
    }
}

#[cold]
fn misaligned(call: Call, argument: &str, address: *const u8, alignment: usize) -> ! {
    call.fail(format_args!("{argument} ({address:p}) is not aligned to {alignment} bytes"))
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a heap of {} bytes at {:#x}", self.heap_len, self.heap_start)?;
        self.variables.iter().try_for_each(|(pages, _)| {
            write!(f, " and {} bytes of variables at {:#x}", pages.len(), pages.start)
        })
    }
}
