//! Arrays that any locale may read and write at any time.

use std::sync::Arc;

use farspan_fabric::{AtomicOp, Direction};

use super::{AtomicRef, Element, Layout, View, handle};
use crate::region::Completion;
use crate::{Op, Result, Team};

/// An array that any thread of any member may read and write at any time, always by copy. Racing accesses
/// can tear an element, and nothing worse. Reading is done through [`View`].
///
/// Clones are handles to the same array. One can be an argument of a remote call to a member that still has
/// its own.
///
/// ```
/// farspan::run_spmd(|team| {
///     let array = farspan::SharedArray::zeroed(team, farspan::Block(100))?;
///     if team.rank() == 0 {
///         array.put(99, 1.5);
///         array.write(10, &[1.0, 2.0]);
///         array.write_strided(20, 10, &[3.0, 4.0]);
///         array.start_write(50, vec![5.0; 10]).wait()?;
///         array.put_unordered(0, 6.0); // complete at the next fence or barrier
///     }
///     team.barrier()?;
///     assert_eq!([99, 11, 30, 59, 0].map(|i| array.get(i)), [1.5, 2.0, 4.0, 5.0, 6.0]);
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
///
/// Nobody gets a reference to an element:
///
/// ```compile_fail,E0599
/// farspan::run_spmd(|team| Ok(farspan::SharedArray::zeroed(team, farspan::Block(8))?.local_mut()[0] = 1));
/// ```
#[derive(Clone)]
pub struct SharedArray<T>(pub(super) Arc<View<T>>);

/// What [`SharedArray::write_with_signal`], which has an example, does to its flag.
#[derive(Clone, Copy, Debug)]
pub enum Signal {
    /// Stores this.
    Set(u64),
    /// Adds this.
    Add(u64),
}

impl<T: Element> SharedArray<T> {
    /// Collectively allocates an array of zeros.
    #[track_caller]
    pub fn zeroed(team: &Team, layout: Layout) -> Result<Self> {
        handle::share(team, View::zeroed(team, "SharedArray::zeroed", layout)?).map(SharedArray)
    }

    /// Collectively allocates an array in which the owner of each index has put `value(index)`.
    #[track_caller]
    pub fn from_fn(team: &Team, layout: Layout, value: impl FnMut(usize) -> T) -> Result<Self> {
        handle::share(team, View::from_fn(team, "SharedArray::from_fn", layout, value)?)
            .map(SharedArray)
    }

    /// Writes one element. When it returns, every locale can see it.
    #[inline(always)]
    #[track_caller]
    pub fn put(&self, index: usize, value: T) {
        // SAFETY: the element is in range, and the value outlives the put.
        unsafe {
            self.element(index).put((&raw const value).cast(), size_of::<T>(), Completion::Remote)
        }
    }

    /// Starts writing one element, which is complete at the next [`fence`](crate::fence) or barrier. Many
    /// of these share a message.
    #[inline(always)]
    #[track_caller]
    pub fn put_unordered(&self, index: usize, value: T) {
        // SAFETY: the element is in range, and the value has been copied when the put returns.
        unsafe {
            self.element(index).put((&raw const value).cast(), size_of::<T>(), Completion::Local)
        }
    }

    /// Writes `values` from `start` on. When it returns, every locale can see them.
    #[track_caller]
    pub fn write(&self, start: usize, values: &[T]) {
        self.write_strided(start, 1, values);
    }

    /// The same, to every `stride`-th element.
    #[track_caller]
    pub fn write_strided(&self, start: usize, stride: usize, values: &[T]) {
        // SAFETY: a put only reads its buffer.
        unsafe {
            self.transfer_now(Direction::Put, start, stride, std::ptr::from_ref(values).cast_mut())
        }
    }

    /// Starts a [`write`](Self::write). The handle gives the buffer back.
    #[track_caller]
    pub fn start_write(&self, start: usize, values: Vec<T>) -> Op<Vec<T>> {
        self.start_transfer(Direction::Put, start, 1, values)
    }

    /// Writes `values` and then changes `flag`: whoever sees the flag change sees the values. It may return
    /// before either has arrived. If the values and the flag have one owner, they share a message.
    ///
    /// ```
    /// use farspan::{AtomicArray, Block, SharedArray, Signal};
    ///
    /// farspan::run_spmd(|team| {
    ///     let (me, next) = (team.rank(), (team.rank() + 1) % team.size());
    ///     let boxes = SharedArray::zeroed(team, Block(2 * team.size()))?;
    ///     let flags = AtomicArray::zeroed(team, Block(team.size()))?;
    ///     boxes.write_with_signal(2 * next, &[7, 8], flags.at(next), Signal::Set(1));
    ///     flags.at(me).wait_until(|flag| flag == 1);
    ///     assert_eq!(boxes.get(2 * me + 1), 8);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn write_with_signal(
        &self,
        start: usize,
        values: &[T],
        flag: AtomicRef<'_, u64>,
        signal: Signal,
    ) {
        let atomic = match signal {
            Signal::Set(value) => super::atomic::describe(AtomicOp::Swap, value, 0),
            Signal::Add(value) => super::atomic::describe(AtomicOp::Add, value, 0),
        };
        let first = self.placement.pieces(start, 1, values.len()).next();
        let with_flag = first.is_some_and(|piece| {
            piece.count == values.len() && self.members[piece.rank] == flag.remote.target().locale
        });
        // SAFETY: the values are one run of one part, and are not needed after the put returns. The flag is
        // an aligned element.
        unsafe {
            if with_flag {
                let bytes = values.as_ptr().cast();
                return self.element(start).put_with_signal(
                    bytes,
                    size_of_val(values),
                    flag.remote,
                    atomic,
                    Completion::Local,
                );
            }
            self.write(start, values);
            flag.remote.atomic(atomic, std::ptr::null_mut(), Completion::Local);
        }
        crate::raw::flush();
    }
}
