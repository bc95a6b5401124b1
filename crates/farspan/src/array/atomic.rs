//! Arrays whose elements are changed by atomic operations.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use farspan_fabric::{Atomic, AtomicOp, AtomicType};

use super::{Element, Layout, View, handle};
use crate::region::{Completion, Remote};
use crate::{Result, Team};

mod sealed {
    pub trait Sealed {
        const KIND: farspan_fabric::AtomicType;
        fn bits(self) -> u64;
    }
}

/// The types that have atomic operations: 32- and 64-bit integers and floats.
pub trait Atom: Element + sealed::Sealed {}

/// Those of them that have bitwise operations: the integers.
///
/// ```compile_fail,E0599
/// # fn f(floats: farspan::AtomicArray<f64>) {
/// floats.at(0).fetch_xor(1.0);
/// # }
/// ```
pub trait Bits: Atom {}

macro_rules! atoms {
    ($($atom:ty: $kind:ident as $bits:ty $(, $integer:ident)?;)*) => {$(
        impl sealed::Sealed for $atom {
            const KIND: AtomicType = AtomicType::$kind;
            #[inline(always)]
            fn bits(self) -> u64 {
                bytemuck::cast::<_, $bits>(self).into()
            }
        }
        impl Atom for $atom {}
        $(impl $integer for $atom {})?
    )*};
}

atoms! {
    i32: I32 as u32, Bits;
    u32: U32 as u32, Bits;
    i64: I64 as u64, Bits;
    u64: U64 as u64, Bits;
    f32: F32 as u32;
    f64: F64 as u64;
}

#[inline(always)]
pub(super) fn describe<T: Atom>(op: AtomicOp, operand: T, comparand: T) -> Atomic {
    Atomic { kind: T::KIND, op, operand: operand.bits(), comparand: comparand.bits() }
}

/// An array on which any thread of any member may do atomic operations at any time.
///
/// It dereferences to a [`View`], for reading in bulk while no operation is under way. Clones are handles
/// to the same array. One can be an argument of a remote call to a member that still has its own.
///
/// ```
/// farspan::run_spmd(|team| {
///     let counters = farspan::AtomicArray::<u64>::zeroed(team, farspan::Cyclic(10))?;
///     let ticket = counters.at(0).fetch_add(1);
///     assert!(ticket < team.size() as u64);
///     let _only_one_wins = counters.at(1).compare_exchange(0, 1).is_ok();
///     counters.at(2).max(team.rank() as u64);
///     for _ in 0..1000 {
///         counters.at(9).unordered().add(1); // many share a message
///     }
///     team.barrier()?;
///     assert_eq!(counters.at(9).load(), 1000 * team.size() as u64);
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
#[derive(Clone)]
pub struct AtomicArray<T>(pub(super) Arc<View<T>>);

impl<T: Atom> AtomicArray<T> {
    /// Collectively allocates an array of zeros.
    #[track_caller]
    pub fn zeroed(team: &Team, layout: Layout) -> Result<Self> {
        handle::share(team, View::zeroed(team, "AtomicArray::zeroed", layout)?).map(AtomicArray)
    }

    /// Collectively allocates an array in which the owner of each index has put `value(index)`.
    #[track_caller]
    pub fn from_fn(team: &Team, layout: Layout, value: impl FnMut(usize) -> T) -> Result<Self> {
        handle::share(team, View::from_fn(team, "AtomicArray::from_fn", layout, value)?)
            .map(AtomicArray)
    }

    /// One element. An index outside the array panics.
    #[inline(always)]
    #[track_caller]
    pub fn at(&self, index: usize) -> AtomicRef<'_, T> {
        AtomicRef { remote: self.element(index), atom: PhantomData }
    }
}

/// An element of an [`AtomicArray`], which has an example. Each operation is complete when it returns.
/// Integers wrap.
#[derive(Clone, Copy)]
pub struct AtomicRef<'a, T> {
    pub(super) remote: Remote<'a>,
    atom: PhantomData<T>,
}

/// An element of an [`AtomicArray`], which has an example. Each operation is complete at the next
/// [`fence`](crate::fence) or barrier, in no particular order.
#[derive(Clone, Copy)]
pub struct Unordered<'a, T>(AtomicRef<'a, T>);

impl<'a, T: Atom> AtomicRef<'a, T> {
    #[inline(always)]
    fn fetch(self, op: AtomicOp, operand: T, comparand: T) -> T {
        let mut found = T::zeroed();
        // SAFETY: the element is aligned and of this type, and the result is in place on return.
        unsafe {
            self.remote.atomic(
                describe(op, operand, comparand),
                (&raw mut found).cast(),
                Completion::Remote,
            )
        };
        found
    }

    #[inline(always)]
    fn apply(self, op: AtomicOp, operand: T, completion: Completion) {
        // SAFETY: the element is aligned and of this type, and nothing is fetched.
        unsafe { self.remote.atomic(describe(op, operand, T::zeroed()), null_mut(), completion) }
    }

    /// The same element, for operations that need not be complete at once.
    #[inline(always)]
    pub fn unordered(self) -> Unordered<'a, T> {
        Unordered(self)
    }

    /// The value.
    #[inline(always)]
    pub fn load(self) -> T {
        self.fetch(AtomicOp::Load, T::zeroed(), T::zeroed())
    }

    /// Stores `new` if the value has the bits of `current`. Either way it returns the value that it found.
    #[inline(always)]
    pub fn compare_exchange(self, current: T, new: T) -> Result<T, T> {
        let found = self.fetch(AtomicOp::CompareExchange, new, current);
        if found.bits() == current.bits() { Ok(found) } else { Err(found) }
    }

    /// Waits until the value satisfies `ready`, and returns it. It is meant for this locale's own elements;
    /// another node's is fetched again and again.
    pub fn wait_until(self, mut ready: impl FnMut(T) -> bool) -> T {
        let pointer = self.remote.pointer();
        // Only a hint: with the network as the actor, a value counts once the network has loaded it.
        // SAFETY: the element is mapped, aligned and of this type.
        let peek = || unsafe {
            crate::access::apply(pointer, describe(AtomicOp::Load, T::zeroed(), T::zeroed()))
        };
        loop {
            let value = self.load();
            if ready(value) {
                return value;
            }
            if !pointer.is_null() {
                crate::raw::wait_until(|| peek() != value.bits());
            }
        }
    }
}

/// Gives each operation its fetching, non-fetching and unordered form.
macro_rules! operations {
    ($bound:ident: $($op:ident $fetching:ident $plain:ident $does:literal;)*) => {
        #[allow(clippy::should_implement_trait, reason = "these change an element; they are not operators")]
        impl<T: $bound> AtomicRef<'_, T> {$(
            #[doc = concat!($does, ", and returns the value before.")]
            #[inline(always)]
            pub fn $fetching(self, operand: T) -> T {
                self.fetch(AtomicOp::$op, operand, T::zeroed())
            }

            #[doc = concat!($does, ".")]
            #[inline(always)]
            pub fn $plain(self, operand: T) {
                self.apply(AtomicOp::$op, operand, Completion::Remote);
            }
        )*}

        #[allow(clippy::should_implement_trait, reason = "these change an element; they are not operators")]
        impl<T: $bound> Unordered<'_, T> {$(
            #[doc = concat!($does, ".")]
            #[inline(always)]
            pub fn $plain(self, operand: T) {
                self.0.apply(AtomicOp::$op, operand, Completion::Deferred);
            }
        )*}
    };
}

operations! { Atom:
    Swap swap store "Stores the operand";
    Add fetch_add add "Adds the operand";
    Min fetch_min min "Stores the operand if it is less than the value";
    Max fetch_max max "Stores the operand if it is greater than the value";
}

operations! { Bits:
    And fetch_and and "Clears the bits that the operand lacks";
    Or fetch_or or "Sets the bits that the operand has";
    Xor fetch_xor xor "Flips the bits that the operand has";
}
