//! Tasks: the scopes that remote calls belong to, for waiting, for errors and for back-pressure.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use crate::engine::Rest;
use crate::{Error, Result, job};

#[derive(Default)]
pub(crate) struct Task {
    /// The charges of its outstanding calls. It changes only under the engine's lock.
    load: AtomicUsize,
    /// The first failure of a call whose handle was dropped.
    failure: Mutex<Option<Error>>,
}

thread_local! {
    /// Made when the first call is.
    static CURRENT: RefCell<Option<Arc<Task>>> = const { RefCell::new(None) };
}

impl Task {
    pub fn current() -> Arc<Task> {
        CURRENT.with_borrow_mut(|task| task.get_or_insert_default().clone())
    }

    pub fn load(&self) -> usize {
        self.load.load(Relaxed)
    }

    /// Returns the load before.
    pub fn add_load(&self, charge: usize) -> usize {
        self.load.fetch_add(charge, Relaxed)
    }

    pub fn remove_load(&self, charge: usize) {
        self.load.fetch_sub(charge, Relaxed);
    }

    pub fn fail(&self, error: Error) {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
    }

    fn take_failure(&self) -> Option<Error> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if let Some(error) = self.take_failure() {
            job::say(format_args!("a call that nothing waited for failed: {error}"));
        }
    }
}

/// Runs `work`, then waits for every call that it made on this thread and for all unordered transfers.
/// The first failure of a call whose handle was dropped becomes its error.
///
/// ```
/// farspan::run(|| {
///     let outcome = farspan::finish(|| {
///         for locale in farspan::locales() {
///             farspan::on(locale, (), |()| assert!(farspan::hostname().is_empty()));
///         }
///         Ok(())
///     });
///     assert!(outcome.is_err());
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
pub fn finish<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _outer = std::mem::DropGuard::new(CURRENT.take(), |outer| CURRENT.set(outer));
    let result = work();
    let failure = CURRENT.take().and_then(|task| {
        job::engine().wait(Rest::Watching, |_| (task.load() == 0).then_some(()));
        task.take_failure()
    });
    crate::fence();
    result.and_then(|value| failure.map_or(Ok(value), Err))
}
