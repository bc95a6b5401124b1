//! What to send to and expect from schedulers and starters.
//!
//! A [`Scheduler`] hands out nodes and a [`Starter`] starts processes on them. Both only turn
//! values into [`Command`]s and output into values; they reach the machine through
//! [`Surroundings`], so that tests can drive them with strings.

mod array;
mod command;
pub mod scheduler;
pub mod starter;
#[cfg(test)]
mod testing;
pub mod variables;

use std::path::{Path, PathBuf};

pub use array::Array;
pub use command::{Command, Reply, quote};
pub use scheduler::Scheduler;
pub use starter::Starter;

/// What was seen, where, and what to do about it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// The result of reading or asking a site.
pub type Result<T> = std::result::Result<T, Error>;

/// The machine that Farspan was started on.
pub trait Surroundings: Sync {
    /// The value of an environment variable, unless it is unset or empty.
    fn var(&self, name: &str) -> Option<String>;

    /// The names of all environment variables.
    fn variable_names(&self) -> Vec<String>;

    /// The text of a file.
    fn read(&self, path: &Path) -> Result<String>;

    /// Where a program is, by `PATH` unless it is named by a path.
    fn find(&self, program: &str) -> Option<PathBuf>;

    /// Runs a short command. An error means that it could not be run or did not answer in time.
    fn ask(&self, command: &Command) -> Result<Reply>;
}
