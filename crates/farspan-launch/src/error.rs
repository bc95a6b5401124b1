//! Failures of Farspan itself, each with the exit status that it stands for.

use serde::{Deserialize, Serialize};

/// Something that kept a job from running.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// The exit status to give.
    pub status: u8,
    /// What was seen, where, and what to do.
    pub message: String,
}

/// The result of asking Farspan for something.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// The status for a request that is wrong or impossible.
    pub const USAGE: u8 = 2;
    /// The status for a failure of Farspan, the scheduler or a node.
    pub const FAILURE: u8 = 125;

    /// The request is wrong or impossible.
    pub fn usage(message: impl ToString) -> Self {
        Self { status: Self::USAGE, message: message.to_string() }
    }

    /// Farspan, the scheduler or a node failed.
    pub fn failure(message: impl ToString) -> Self {
        Self { status: Self::FAILURE, message: message.to_string() }
    }

    /// A signal arrived before the job had started.
    pub fn interrupted(signal: i32) -> Self {
        Self {
            status: 128 + signal as u8,
            message: format!("interrupted by {}", crate::signal::name(signal)),
        }
    }
}

impl From<farspan_site::Error> for Error {
    fn from(error: farspan_site::Error) -> Self {
        Self::failure(error)
    }
}

/// Turns a low-level error into an [`Error`] that says what was being done.
pub trait Context<T> {
    /// The message becomes "cannot ACTION: CAUSE".
    fn cannot<S: std::fmt::Display>(self, action: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: std::fmt::Display> Context<T> for Result<T, E> {
    fn cannot<S: std::fmt::Display>(self, action: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|error| Error::failure(format!("cannot {}: {}", action(), plain(error))))
    }
}

/// An error's text, without the number that the standard library appends.
pub(crate) fn plain(error: impl std::fmt::Display) -> String {
    let text = error.to_string();
    text.split(" (os error ").next().unwrap_or_default().into()
}
