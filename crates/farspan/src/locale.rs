//! Locales: the processes of a job.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::job;

/// One process of the job. Locales are numbered from 0.
///
/// ```
/// farspan::run(|| {
///     let last = farspan::locales().next_back().unwrap();
///     println!("{last} is on {}, reached by {}", last.hostname(), last.transport());
///     assert_eq!(farspan::here(), farspan::locale(0));
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Locale(pub(crate) usize);

impl Locale {
    /// Its number.
    pub fn index(self) -> usize {
        self.0
    }

    /// The name of its host.
    pub fn hostname(self) -> &'static str {
        &job::get().members[self.0].host
    }

    /// Whether this locale maps its memory.
    pub fn shares_memory(self) -> bool {
        job::get().shares_memory_with(self.0)
    }

    /// How this locale reaches it: `shared memory`, or the name of a libfabric provider.
    pub fn transport(self) -> &'static str {
        job::get().provider.as_deref().filter(|_| !self.shares_memory()).unwrap_or("shared memory")
    }
}

impl fmt::Display for Locale {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The locale that this code is running on. See [`Locale`] for an example.
#[track_caller]
pub fn here() -> Locale {
    Locale(job::get().here)
}

/// Every locale, in order. See [`Locale`] for an example.
#[track_caller]
pub fn locales() -> impl ExactSizeIterator<Item = Locale> + DoubleEndedIterator + Clone {
    (0..job::get().members.len()).map(Locale)
}

/// The locale with this number. It panics if there is none. See [`Locale`] for an example.
#[track_caller]
pub fn locale(index: usize) -> Locale {
    let count = job::get().members.len();
    assert!(index < count, "there is no locale {index}: the job has {count}");
    Locale(index)
}

/// The name of this locale's host. See [`run`](crate::run) for an example.
#[track_caller]
pub fn hostname() -> String {
    here().hostname().to_owned()
}
