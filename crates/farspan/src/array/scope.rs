//! Transfers on borrowed buffers, and the fence that completes everything unordered.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::{self, Ordering};

use farspan_fabric::Direction;

use super::{Element, SharedArray, View};
use crate::region::{Completion, Group};
use crate::{access, job};

/// Waits until every put, get and atomic that this locale has started, on any thread, is complete.
///
/// ```
/// farspan::run_spmd(|team| {
///     let array = farspan::SharedArray::zeroed(team, farspan::Cyclic(team.size()))?;
///     array.put_unordered(team.rank(), 5);
///     farspan::fence();
///     assert_eq!(array.get(team.rank()), 5);
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
#[inline]
#[track_caller]
pub fn fence() {
    atomic::fence(Ordering::SeqCst);
    let job = job::get();
    if job.provider.is_some() {
        job.engine.lock().fence();
    }
}

/// Starts transfers whose buffers are borrowed until the [`scope`], which has an example, ends.
pub struct Scope<'buffers> {
    /// Gets of mapped words, as source and destination. They are prefetched now and done later, so that
    /// their cache misses overlap.
    loads: [Cell<MaybeUninit<(*mut u8, *mut u8)>>; 128],
    pending: Cell<usize>,
    buffers: PhantomData<&'buffers mut &'buffers ()>,
}

impl Drop for Scope<'_> {
    #[inline]
    fn drop(&mut self) {
        self.do_loads();
        fence();
    }
}

/// Runs `work`, which starts transfers in no particular order, and returns when all are complete, even if
/// it panics. Small ones share messages.
///
/// ```
/// farspan::run_spmd(|team| {
///     let squares = farspan::SharedArray::from_fn(team, farspan::Block(100), |i| i * i)?;
///     let (mut one, mut two) = (0, [0; 2]);
///     farspan::scope(|scope| {
///         scope.get(&squares, 50, &mut one);
///         scope.read(&squares, 3, &mut two);
///         scope.write(&squares, 0, &[0, 1]);
///     });
///     assert_eq!((one, two), (2500, [9, 16]));
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
///
/// A buffer cannot be used, or freed, before the scope ends:
///
/// ```compile_fail,E0597
/// # fn f(array: farspan::SharedArray<u64>) {
/// farspan::scope(|scope| {
///     let mut brief = 0;
///     scope.get(&array, 0, &mut brief);
/// });
/// # }
/// ```
#[inline]
pub fn scope<'buffers, R>(work: impl FnOnce(&Scope<'buffers>) -> R) -> R {
    work(&Scope {
        loads: [const { Cell::new(MaybeUninit::uninit()) }; _],
        pending: Cell::new(0),
        buffers: PhantomData,
    })
}

impl<'buffers> Scope<'buffers> {
    #[inline]
    fn do_loads(&self) {
        for load in &self.loads[..self.pending.take()] {
            // SAFETY: `get` noted a mapped word and a buffer, both borrowed for the scope.
            unsafe {
                let (from, to) = load.get().assume_init();
                access::read(to, from, 8);
            }
        }
    }

    /// Starts reading one element.
    #[inline(always)]
    #[track_caller]
    pub fn get<T: Element>(&self, array: &'buffers View<T>, index: usize, to: &'buffers mut T) {
        let (element, to) = (array.element(index), std::ptr::from_mut(to).cast());
        let Some(from) = element.direct().filter(|_| size_of::<T>() == 8) else {
            // SAFETY: the element is in range, and `to` is borrowed until the scope's fence.
            return unsafe { element.get(to, size_of::<T>(), Completion::Deferred) };
        };
        let pending = self.pending.get();
        access::prefetch(from);
        self.loads[pending].set(MaybeUninit::new((from, to)));
        self.pending.set(pending + 1);
        if pending + 1 == self.loads.len() {
            self.do_loads();
        }
    }

    /// Starts filling `buffer` with the elements from `start` on.
    #[track_caller]
    pub fn read<T: Element>(&self, array: &View<T>, start: usize, buffer: &'buffers mut [T]) {
        let mut group = Group::unwatched();
        // SAFETY: the buffer is borrowed until the scope's fence.
        unsafe { array.transfer(&mut group, Direction::Get, start, 1, buffer) };
        group.wait();
    }

    /// Starts writing `values` from `start` on.
    #[track_caller]
    pub fn write<T: Element>(&self, array: &SharedArray<T>, start: usize, values: &'buffers [T]) {
        let mut group = Group::unwatched();
        // SAFETY: the values are borrowed until the scope's fence, and a put only reads them.
        unsafe {
            array.transfer(
                &mut group,
                Direction::Put,
                start,
                1,
                std::ptr::from_ref(values).cast_mut(),
            )
        };
        group.wait();
    }
}
