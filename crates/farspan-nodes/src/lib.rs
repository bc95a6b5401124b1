//! Sizing of cloud Slurm nodes, from the files an administrator already has. Nothing here calls a
//! cloud or a scheduler.
//!
//! [`Facts`] holds what is known of machines, and a [`Cluster`] is a configuration read in their
//! light. [`check`] judges it, [`plan`] writes or mends one, [`fit`] places one job on it and
//! [`replay`] runs a history of jobs through it. Memory is in MiB throughout, as in Slurm.

pub mod check;
mod config;
mod error;
mod facts;
pub mod fit;
mod job;
pub mod plan;
pub mod replay;
mod select;
mod source;
mod table;
mod yaml;

pub use config::Cluster;
pub use error::{Error, Location, Result};
pub use facts::{Facts, RealMemory};
pub use select::SlurmVersion;

/// A PiB. The bound keeps products of sizes, CPU counts and percentages within 64 bits.
const LARGEST_NODE_MIB: u64 = 1 << 30;
