//! Running a `#[test]` on several locales with no launcher: the test starts copies of its own binary, each
//! told to run only that test, and serves them PMI.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Child, Command};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use farspan_pmi::server::{Action, Service, Standing, World};

use crate::{Result, Team, job, os};

/// In a copy: which of the test's jobs it belongs to, counted from 0.
const JOB_NUMBER: &str = "FARSPAN_TEST_JOB";

/// Runs `program` on this many locales of this machine, as [`run_spmd`](crate::run_spmd) would, and panics
/// if it fails on any. It works under plain `cargo test`, with nothing installed.
///
/// Each locale is a new process that runs the same test function up to this call.
///
/// ```test_harness
/// #[test]
/// fn ranks_add_up() {
///     farspan::test(4, |team| {
///         assert_eq!(team.all_reduce(team.rank(), |a, b| a + b)?, 6);
///         Ok(())
///     });
/// }
/// ```
#[track_caller]
pub fn test(locales: usize, program: impl FnOnce(&Team) -> Result<()>) {
    Test::new(locales).run(program);
}

/// [`test()`] with more control. A test function may run several jobs, one after another.
///
/// ```test_harness
/// #[test]
/// fn a_failure_names_its_locale() {
///     let main = || farspan::run(|| farspan::on(farspan::locale(1), (), |()| panic!("ouch")).wait());
///     farspan::Test::new(2).env("FARSPAN_STATS", "1").check(main, |report| {
///         assert!(report.failure.is_some() && report.output.contains("locale 1 panicked: ouch"));
///     });
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Test {
    locales: usize,
    environment: Vec<(OsString, OsString)>,
    time_limit: Duration,
}

/// How a [`Test`]'s job ended.
#[derive(Debug)]
pub struct Report {
    /// What went wrong first, if anything did.
    pub failure: Option<String>,
    /// All that the locales printed.
    pub output: String,
}

enum Heard {
    Bytes(usize, Vec<u8>),
    End(usize),
}

impl Test {
    /// A job of this many locales, which may take five minutes.
    #[track_caller]
    pub fn new(locales: usize) -> Test {
        assert!(locales > 0, "a job needs at least one locale");
        Test { locales, environment: Vec::new(), time_limit: Duration::from_secs(300) }
    }

    /// Sets a variable for every locale, such as `FARSPAN_TRANSPORT`.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Test {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Sets how long the job may take.
    pub fn time_limit(self, time_limit: Duration) -> Test {
        Test { time_limit, ..self }
    }

    /// Runs `program` on every locale, and panics if it fails on any.
    #[track_caller]
    pub fn run(&self, program: impl FnOnce(&Team) -> Result<()>) {
        self.run_main(|| crate::run_spmd(program));
    }

    /// The same for a whole `main`, such as one that calls [`run`](crate::run).
    #[track_caller]
    pub fn run_main(&self, main: impl FnOnce() -> Result<()>) {
        let mut failure = None;
        self.check(main, |report| {
            print!("{}", report.output);
            failure = report.failure;
        });
        if let Some(failure) = failure {
            panic!("{failure}, in a job of {} locales with {:?}", self.locales, self.environment);
        }
    }

    /// Runs `main` on every locale, and hands the outcome, good or bad, to `judge`.
    #[track_caller]
    pub fn check(&self, main: impl FnOnce() -> Result<()>, judge: impl FnOnce(Report)) {
        thread_local!(static JOBS: Cell<usize> = const { Cell::new(0) });
        let number = JOBS.replace(JOBS.get() + 1).to_string();
        match std::env::var(JOB_NUMBER) {
            Ok(wanted) if wanted == number => be_a_locale(main),
            Ok(_) => {}
            Err(_) => {
                let thread = std::thread::current();
                let name = thread.name().filter(|&name| name != "main");
                let name =
                    name.expect("farspan::test must be called on the thread of a #[test] function");
                judge(
                    self.launch(name, &number)
                        .unwrap_or_else(|error| panic!("cannot start the locales: {error}")),
                );
            }
        }
    }

    fn launch(&self, name: &str, number: &str) -> io::Result<Report> {
        let ((mut printed, printer), (tell, heard)) = (io::pipe()?, mpsc::channel());
        let mut locales = Vec::new();
        for rank in 0..self.locales {
            let (ours, theirs) = UnixStream::pair()?;
            let child = Command::new(std::env::current_exe()?)
                .args([name, "--exact", "--include-ignored", "--nocapture", "--quiet"])
                .envs([(JOB_NUMBER, number), ("PMI_FD", "0")])
                .envs([("PMI_RANK", rank.to_string()), ("PMI_SIZE", self.locales.to_string())])
                .envs(self.environment.iter().cloned())
                .stdin(OwnedFd::from(theirs))
                .stdout(printer.try_clone()?)
                .stderr(printer.try_clone()?)
                .spawn()?;
            let (mut socket, tell) = (ours.try_clone()?, tell.clone());
            std::thread::spawn(move || {
                let mut buffer = [0; 2048];
                while let Ok(len @ 1..) = socket.read(&mut buffer) {
                    let _ = tell.send(Heard::Bytes(rank, buffer[..len].to_vec()));
                }
                tell.send(Heard::End(rank))
            });
            locales.push((child, ours));
        }
        drop(printer);
        let output = std::thread::spawn(move || {
            let mut bytes = Vec::new();
            printed
                .read_to_end(&mut bytes)
                .map(|_| String::from_utf8_lossy(&bytes).replace("\nrunning 1 test\n", ""))
        });
        let mut failure = self.serve(&mut locales, &heard);
        for (rank, (child, _)) in locales.iter_mut().enumerate() {
            if failure.is_some() {
                child.kill()?;
            }
            let status = child.wait()?;
            failure = failure
                .or((!status.success()).then(|| format!("locale {rank} ended with {status}")));
        }
        Ok(Report { failure, output: output.join().expect("reading does not panic")? })
    }

    /// Serves the locales until all have finalised. Returns why not, if they must be stopped.
    fn serve(
        &self,
        locales: &mut [(Child, UnixStream)],
        heard: &mpsc::Receiver<Heard>,
    ) -> Option<String> {
        let (count, began) = (self.locales as u32, Instant::now());
        let world = World {
            name: "test".into(),
            ranks_per_node: vec![count],
            local: 0..count,
            ranks_per_program: vec![count],
        };
        let mut service = Service::new(world);
        while (0..count).any(|rank| service.standing(rank) != Standing::Finished) {
            let mut actions = match heard
                .recv_timeout(self.time_limit.saturating_sub(began.elapsed()))
            {
                Ok(Heard::Bytes(rank, bytes)) => service.receive(rank as u32, &bytes),
                Ok(Heard::End(rank)) if service.standing(rank as u32) == Standing::Finished => {
                    continue;
                }
                Ok(Heard::End(rank)) => {
                    let status = locales[rank]
                        .0
                        .wait()
                        .map_or_else(|error| error.to_string(), |status| status.to_string());
                    return Some(format!("locale {rank} ended early, with {status}"));
                }
                Err(_) => return Some(format!("the job took longer than {:?}", self.time_limit)),
            };
            while let Some(action) = actions.pop() {
                match action {
                    // A locale that has gone is noticed by its reader.
                    Action::Reply(rank, bytes) => drop(locales[rank as usize].1.write_all(&bytes)),
                    Action::Fence(values) => actions.extend(service.release(&values)),
                    Action::Abort(rank, ..) | Action::Violation(rank, _) => {
                        return Some(format!("locale {rank} ended the job"));
                    }
                    Action::Joined => {}
                }
            }
        }
        None
    }
}

fn be_a_locale(main: impl FnOnce() -> Result<()>) -> ! {
    os::die_with_parent();
    // The starter's socket came as standard input. A copy keeps it open until this process has ended.
    let _socket = std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned();
    std::process::exit(match catch_unwind(AssertUnwindSafe(main)) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => {
            job::say(error);
            1
        }
        Err(_) => 101,
    })
}
