//! Arrays spread over a team. They differ in who may touch an element when, and share a [`View`] for
//! everything that only reads.

mod atomic;
mod bins;
mod dist;
mod gather;
mod grid;
mod handle;
mod layout;
mod scope;
mod shared;
mod sort;
mod update;
mod view;

pub use atomic::{Atom, AtomicArray, AtomicRef, Bits, Unordered};
pub use dist::DistArray;
pub use grid::{Grid, Mesh};
pub use layout::Layout;
pub use scope::{Scope, fence, scope};
pub use shared::{SharedArray, Signal};
pub use update::Updates;
pub use view::View;

/// What an array can hold: plain data, for which any bits are a value. Derive it with `bytemuck`.
///
/// A race can tear a value, so types with invalid bit patterns are refused:
///
/// ```compile_fail,E0277
/// farspan::run_spmd(|team| farspan::SharedArray::<bool>::zeroed(team, farspan::Block(8)).map(drop));
/// ```
pub trait Element: bytemuck::Pod + Send + Sync {}

impl<T: bytemuck::Pod + Send + Sync> Element for T {}
