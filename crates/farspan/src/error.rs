//! The errors that a program can handle. A lost locale or a broken network is not one: it ends the job.

use std::fmt;

use crate::Locale;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. `Debug` prints the same words as `Display`, so `main` can return it.
///
/// ```
/// farspan::run(|| {
///     let outcome = farspan::on(farspan::here(), 0, |n: u32| 1 / n).wait();
///     assert!(matches!(outcome, Err(farspan::Error::Panicked { .. })));
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The locales could not find or reach each other.
    #[error("{0}")]
    Start(String),
    /// An allocation would take a locale past the memory that it can safely use.
    #[error(
        "out of memory: locale {locale} on {} needs {requested} bytes more, but only {available} of its \
         {limit} are free; ask for more memory (--mem) or more nodes{}", locale.hostname(),
        farspan_host::process_budget().map_or("", |_| ", or raise `ulimit -v` and `ulimit -d`")
    )]
    OutOfMemory {
        /// The first locale that had too little.
        locale: Locale,
        /// The bytes that it needed.
        requested: u64,
        /// The bytes that it had left.
        available: u64,
        /// Its whole budget.
        limit: u64,
    },
    /// The operating system or the network refused memory.
    #[error("{0}")]
    Allocation(String),
    /// The body of a remote call panicked.
    #[error("a call on locale {locale} panicked: {message}")]
    Panicked {
        /// Where it ran.
        locale: Locale,
        /// The panic's message.
        message: String,
    },
    /// A remote call could not be sent or decoded, or a call that it left running failed.
    #[error("{0}")]
    Call(String),
    /// Members of a team called different collectives, or one of them failed and will call no more.
    #[error("{0}")]
    Collective(String),
    /// The program's own error.
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Wraps an error or a message of the program's own.
    ///
    /// ```
    /// let error = "x".parse::<u32>().map_err(farspan::Error::other).unwrap_err();
    /// assert_eq!(error.to_string(), "invalid digit found in string");
    /// ```
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Error::Other(error.into())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Error::other(error)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The text that `panic!` was given.
pub(crate) fn panic_message(payload: &(dyn std::any::Any + Send)) -> String {
    let text = payload
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(payload.downcast_ref::<&str>().copied());
    text.unwrap_or("(no message)").to_owned()
}
