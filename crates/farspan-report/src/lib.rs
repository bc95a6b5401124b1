//! Jobs, replays and benchmarks as HTML pages. Each page is one file that loads nothing.
//!
//! Text reaches a page only through `maud`, which escapes it, and reaches the script only as data.

mod bench;
mod chart;
mod job;
mod page;
mod replay;
mod steps;

pub use bench::{Figure, bench};
pub use job::{Report, job};
pub use replay::replay;
