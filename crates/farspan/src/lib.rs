//! One address space for a Rust program that runs on many nodes.
//!
//! A job is a set of [`Locale`]s, one process each. Those on one node map each other's memory; between nodes
//! they use libfabric, which is loaded only then. Start a program with `farspan run`, `srun --mpi=pmi2`,
//! `srun --mpi=pmix` or mpirun. On its own it is one locale.
//!
//! ```
//! use farspan::{Cyclic, DistArray};
//!
//! fn main() -> farspan::Result<()> {
//!     farspan::run_spmd(|team| {
//!         let mut histogram = DistArray::<u64>::zeroed(team, Cyclic(100))?;
//!         histogram.update(team, |count, ()| *count += 1, |updates| {
//!             (0..10_000).for_each(|n| updates.push(n * n % 100, ()));
//!         })?;
//!         assert_eq!(histogram.reduce(team, |a, b| a + b)?, Some(10_000 * team.size() as u64));
//!         Ok(())
//!     })
//! }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | run on locale 0, or on all | [`run`], [`run_spmd`], [`spmd`] |
//! | run code elsewhere | [`on`], [`on_fast`], [`PerLocale`], [`finish`] |
//! | work on your own part, and reach the rest in bulk | [`DistArray`], [`Grid`] |
//! | read and write anywhere at any time | [`SharedArray`], [`AtomicArray`], [`scope`], [`fence`] |
//! | synchronise and combine | [`Team`] |
//! | test on several locales | [`test()`] |
//! | bind another language | [`raw`] |

mod access;
mod array;
mod budget;
mod call;
mod engine;
mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod job;
mod locale;
mod objects;
mod op;
mod os;
mod per_locale;
pub mod raw;
mod region;
mod team;
mod testing;
mod transport;
mod wire;

pub use array::Layout::{self, Block, Cyclic, Rows};
pub use array::{Atom, AtomicArray, AtomicRef, Bits, Unordered};
pub use array::{
    DistArray, Element, Grid, Mesh, Scope, SharedArray, Signal, Updates, View, fence, scope,
};
pub use budget::memory_limit;
pub use call::{finish, on, on_fast, spmd};
pub use error::{Error, Result};
pub use job::{Activity, Count, describe_fabric, run, run_spmd, stats};
pub use locale::{Locale, here, hostname, locale, locales};
pub use op::Op;
pub use per_locale::PerLocale;
pub use team::Team;
pub use team::exchange::Outbox;
pub use testing::{Report, Test, test};
pub use wire::{Plain, Wire};

/// The tutorial's program is built and run with the other examples.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/tutorial.md")]
struct Tutorial;
