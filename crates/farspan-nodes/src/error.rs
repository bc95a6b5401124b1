//! What went wrong, and where.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

/// A line of one of the user's files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Location {
    /// The file, as the user or an `Include` named it.
    pub file: PathBuf,
    /// The line, counted from 1.
    pub line: usize,
}

impl Location {
    pub(crate) fn error(&self, cause: impl fmt::Display) -> Error {
        Error(format!("{self}: {cause}"))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}

/// Input that cannot be used. The message is complete: place, cause and remedy.
#[derive(Debug)]
pub struct Error(pub(crate) String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// The result of anything that reads the user's input.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The candidate most like `name`, and how alike they are, from 0 to 1.
pub(crate) fn nearest<'a>(
    name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<(&'a str, f64)> {
    let name = excerpt(name).to_lowercase();
    let likeness =
        |other: &str| strsim::normalized_damerau_levenshtein(&name, &other.to_lowercase());
    candidates
        .into_iter()
        .map(|candidate| (candidate, likeness(candidate)))
        .reduce(|best, next| if next.1 > best.1 { next } else { best })
}

/// As much of a user's text as belongs in a message.
pub(crate) fn excerpt(text: &str) -> String {
    const LONGEST: usize = 60;
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    let mut short: String = text.chars().take(LONGEST).map(printable).collect();
    if text.chars().nth(LONGEST).is_some() {
        short.push_str("...");
    }
    short
}
