//! Waiting for, and testing, variables of this PE that others update.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{Ordering, fence};

use farspan::raw;

use crate::call::Call;
use crate::{SHMEM_CMP_EQ, SHMEM_CMP_GE, SHMEM_CMP_GT, SHMEM_CMP_LT};

/// What the variables are compared with.
#[derive(Clone, Copy)]
pub enum Against<T> {
    Same(T),
    Each(*const T),
}

/// Variables, and a condition on each.
pub struct Watch<T> {
    call: Call,
    ivars: *const T,
    count: usize,
    /// Null, or nonzero for each variable that is left out.
    status: *const c_int,
    cmp: c_int,
    against: Against<T>,
}

fn check<T>(call: Call, argument: &'static str, ivars: *const T, count: usize, cmp: c_int) {
    let pe = call.pe();
    if !(SHMEM_CMP_LT..=SHMEM_CMP_GE).contains(&cmp) {
        call.fail(format_args!("cmp is {cmp}, which is no SHMEM_CMP_ constant"));
    }
    if count > 0 {
        pe.memory.locate_aligned(call, argument, ivars, count, pe.me);
    }
}

/// # Safety
/// It must have passed [`check`].
#[inline(always)]
pub unsafe fn load<T: Copy>(ivar: *const T) -> T {
    // SAFETY: symmetric memory stays mapped, and an aligned word is read whole.
    let value = unsafe { ivar.read_volatile() };
    fence(Ordering::Acquire);
    value
}

#[inline(always)]
fn holds<T: Ord>(value: T, cmp: c_int, other: T) -> bool {
    cmp & [SHMEM_CMP_LT, SHMEM_CMP_EQ, SHMEM_CMP_GT][(value.cmp(&other) as i8 + 1) as usize] != 0
}

/// A test that fails is likely to be repeated, so it moves communication along.
fn tested(passed: bool) -> bool {
    if !passed {
        raw::progress();
    }
    passed
}

/// Returns the value that met the condition.
#[inline(never)]
pub fn until<T: Copy + Ord>(
    call: Call,
    argument: &'static str,
    ivar: *const T,
    cmp: c_int,
    other: T,
) -> T {
    check(call, argument, ivar, 1, cmp);
    let mut value = other;
    raw::wait_until(|| {
        // SAFETY: it has been checked.
        value = unsafe { load(ivar) };
        holds(value, cmp, other)
    });
    value
}

#[inline(never)]
pub fn test<T: Copy + Ord>(call: Call, ivar: *const T, cmp: c_int, other: T) -> c_int {
    check(call, "ivar", ivar, 1, cmp);
    // SAFETY: it has been checked.
    tested(holds(unsafe { load(ivar) }, cmp, other)).into()
}

pub fn fetch_signal(call: Call, sig_addr: *const u64) -> u64 {
    check(call, "sig_addr", sig_addr, 1, SHMEM_CMP_EQ);
    raw::progress();
    // SAFETY: it has been checked.
    unsafe { load(sig_addr) }
}

/// Where a search starts. Repeated calls must in time return every index that qualifies, however they are
/// interleaved with calls on other arrays.
fn scattered(count: usize) -> usize {
    thread_local!(static STATE: Cell<u64> = const { Cell::new(0) });
    let state =
        STATE.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
    STATE.set(state);
    ((u128::from(state) * count as u128) >> 64) as usize
}

impl<T: Copy + Ord> Watch<T> {
    #[inline(never)]
    pub unsafe fn new(
        call: Call,
        ivars: *const T,
        count: usize,
        status: *const c_int,
        cmp: c_int,
        against: Against<T>,
    ) -> Self {
        check(call, "ivars", ivars, count, cmp);
        if let (Against::Each(values), 1..) = (against, count) {
            call.require("cmp_values", values);
        }
        Watch { call, ivars, count, status, cmp, against }
    }

    /// The indices that are not left out, going round from `first`.
    fn included(&self, first: usize) -> impl Iterator<Item = usize> {
        // SAFETY: the program vouches for an element of `status` for each variable.
        let is_included =
            |&index: &usize| self.status.is_null() || unsafe { *self.status.add(index) } == 0;
        (first..self.count).chain(0..first).filter(is_included)
    }

    fn is_met(&self, index: usize) -> bool {
        // SAFETY: the variables have been checked, and the program vouches for a value for each.
        unsafe {
            let other = match self.against {
                Against::Same(value) => value,
                Against::Each(values) => *values.add(index),
            };
            holds(load(self.ivars.add(index)), self.cmp, other)
        }
    }

    fn any(&self) -> Option<usize> {
        self.included(scattered(self.count)).find(|&index| self.is_met(index))
    }

    unsafe fn some(&self, indices: *mut usize) -> Option<usize> {
        let mut found = 0;
        for index in self.included(0).filter(|&index| self.is_met(index)) {
            // SAFETY: the program vouches for room for every index.
            unsafe { self.call.give("indices", indices.wrapping_add(found), index) };
            found += 1;
        }
        (found > 0).then_some(found)
    }

    /// Gives nothing, at once, if every variable is left out.
    fn wait_for(&self, search: impl Fn() -> Option<usize>) -> Option<usize> {
        self.included(0).next()?;
        let mut found = None;
        raw::wait_until(|| {
            found = search();
            found.is_some()
        });
        found
    }

    #[inline(never)]
    pub fn wait_until_all(&self) {
        let mut pending = self.included(0).peekable();
        raw::wait_until(|| {
            while pending.next_if(|&index| self.is_met(index)).is_some() {}
            pending.peek().is_none()
        });
    }

    #[inline(never)]
    pub fn wait_until_any(&self) -> usize {
        self.wait_for(|| self.any()).unwrap_or(usize::MAX)
    }

    #[inline(never)]
    pub unsafe fn wait_until_some(&self, indices: *mut usize) -> usize {
        // SAFETY: passed on to the program.
        self.wait_for(|| unsafe { self.some(indices) }).unwrap_or(0)
    }

    #[inline(never)]
    pub fn test_all(&self) -> c_int {
        tested(self.included(0).all(|index| self.is_met(index))).into()
    }

    #[inline(never)]
    pub fn test_any(&self) -> usize {
        let found = self.any();
        tested(found.is_some());
        found.unwrap_or(usize::MAX)
    }

    #[inline(never)]
    pub unsafe fn test_some(&self, indices: *mut usize) -> usize {
        // SAFETY: passed on to the program.
        let found = unsafe { self.some(indices) };
        tested(found.is_some());
        found.unwrap_or(0)
    }
}
