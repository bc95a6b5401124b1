//! Starting the runtime, running the program, and ending in step with the other locales.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{PoisonError, mpsc};
use std::time::Duration;

use farspan_pmi::client::Client;

use super::bootstrap::{self, start_error};
use super::{JOB, stats};
use crate::engine::{Envelope, Rest, Topic};
use crate::error::panic_message;
use crate::{Error, Result, Team, call, job, os};

/// How long the other locales have to notice a failure and stop.
const GRACE: Duration = Duration::from_secs(10);

/// Ends the job with a message unless it is dropped in time. After a failure, locales that are busy or
/// waiting for the failed one must not keep the job alive.
pub(crate) struct Doom(#[expect(dead_code, reason = "dropping it is the signal")] mpsc::Sender<()>);

impl Doom {
    pub fn new(message: String) -> Doom {
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || {
            if receiver.recv_timeout(GRACE) == Err(mpsc::RecvTimeoutError::Timeout) {
                job::fatal(format_args!(
                    "{message} (ending the job, as other locales are still at work)"
                ));
            }
        });
        Doom(sender)
    }
}

pub(crate) fn init() -> Result<()> {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if STARTED.swap(true, Ordering::Relaxed) {
        return Err(start_error(
            "Farspan runs only once in a process; in tests, use farspan::test",
        ));
    }
    os::keep_freed_buffers();
    let (job, alarm) = bootstrap::join(Client::join().map_err(start_error)?)?;
    let job = JOB.get_or_init(|| job);

    // Each locale watches the next on its node, so that a death is noticed under any starter.
    let locales = job.members.len();
    let neighbour = (1..=locales)
        .map(|step| (job.here + step) % locales)
        .find(|&other| job.shares_memory_with(other));
    let neighbour = neighbour.expect("a locale shares memory with itself");
    let (process, ended) =
        (job.members[neighbour].process, "its process ended before the program did");
    // Watching comes first, so that an end at any moment is noticed by the one or the other.
    alarm.watch_process(process).map_err(start_error)?;
    let opened = job.engine.lock().node.finished(neighbour);
    let finished = opened.map_err(|error| {
        if os::has_ended(process) {
            job::lost(neighbour, &ended);
        }
        let name = job.name(neighbour);
        start_error(format!(
            "cannot map the memory of {name}: {error}; FARSPAN_TRANSPORT=fabric does without"
        ))
    })?;
    let progress = move || {
        let on_exit = || (!finished()).then(|| job::lost(neighbour, &ended));
        if catch_unwind(AssertUnwindSafe(|| job.engine.keep_progressing(|| _ = on_exit()))).is_err()
        {
            job::fatal("the progress thread panicked");
        }
    };
    let thread = std::thread::Builder::new()
        .name("farspan-progress".into())
        .spawn(progress)
        .map_err(start_error)?;
    *job.progress_thread.lock().unwrap_or_else(PoisonError::into_inner) = Some(thread);
    Ok(())
}

/// Waits for the calls and transfers that any thread of this locale has started.
fn drain() {
    job::engine().wait(Rest::Watching, |engine| (engine.slots.calls == 0).then_some(()));
    crate::fence();
}

pub(crate) fn finalize() -> Result<()> {
    let job = job::get();
    drain();
    stats::report();
    job.engine.lock().objects.abandoned = true;
    Team::farewell().barrier()?;
    let mut engine = job.engine.lock();
    engine.closing = true;
    engine.close_pool();
    engine.wait(Rest::WatchingMemory, |engine| engine.has_sent_everything().then_some(()));
    let mut starter = job.starter.lock().unwrap_or_else(PoisonError::into_inner);
    if job.provider.is_some() {
        // A provider may hold what it has accepted, so all keep polling until all are through.
        starter.barrier().map_err(Error::other)?;
    }
    job.engine.lock().watchdog.stop();
    if let Some(thread) = job.progress_thread.lock().unwrap_or_else(PoisonError::into_inner).take()
    {
        thread.join().expect("a panic there ends the job");
    }
    if job.provider.is_some() {
        // Polling makes a provider send messages of its own, which must not meet a closing endpoint.
        starter.barrier().map_err(Error::other)?;
    }
    job.engine.lock().close();
    starter.finalize().map_err(Error::other)
}

/// Runs `program` on locale 0 while the other locales serve its calls. It returns on all of them when
/// the program and everything that it started have ended. Only locale 0 gets the program's error.
///
/// A process runs Farspan once. Started with no launcher, it is a job of one locale.
///
/// ```
/// fn main() -> farspan::Result<()> {
///     farspan::run(|| {
///         for locale in farspan::locales() {
///             let host = farspan::on(locale, (), |()| farspan::hostname()).wait()?;
///             println!("locale {locale} is {host}");
///         }
///         Ok(())
///     })
/// }
/// ```
pub fn run(program: impl FnOnce() -> Result<()>) -> Result<()> {
    init()?;
    if job::get().here != 0 {
        call::serve();
        return finalize();
    }
    let mut doom = None;
    let outcome = crate::finish(|| {
        let outcome = catch_unwind(AssertUnwindSafe(program));
        doom = match &outcome {
            Ok(Ok(())) => None,
            Ok(Err(error)) => Some(Doom::new(error.to_string())),
            Err(panic) => Some(Doom::new(panic_message(&**panic))),
        };
        Ok(outcome)
    });
    drain();
    let mut engine = job::engine();
    for locale in 1..job::get().members.len() {
        engine.send(locale, Envelope(Topic::Shutdown, [0; 3]), [][..].into());
    }
    engine.leave();
    let ended = finalize();
    outcome?.unwrap_or_else(|panic| resume_unwind(panic)).and(ended)
}

/// Runs `program` on every locale at once, as MPI does. The locales may be different binaries. If it fails
/// on one, the others' collectives return that failure, and so does this.
///
/// ```
/// fn main() -> farspan::Result<()> {
///     farspan::run_spmd(|team| {
///         let total = team.all_reduce(team.rank() + 1, |a, b| a + b)?;
///         assert_eq!(total, team.size() * (team.size() + 1) / 2);
///         Ok(())
///     })
/// }
/// ```
pub fn run_spmd(program: impl FnOnce(&Team) -> Result<()>) -> Result<()> {
    init()?;
    let outcome = Team::world().perform(program);
    let ended = finalize();
    outcome.unwrap_or_else(|panic| resume_unwind(panic)).and(ended)
}
