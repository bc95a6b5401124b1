//! Commands that a test watches, and that cannot outlive or hang it.

use std::io::{Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use rustix::process::{Pid, Signal};

use crate::{PATIENCE, eventually};

/// Ways to run a [`Command`] in a test.
pub trait Run {
    /// Starts it in its own process group, with its streams connected to the test.
    fn start(&mut self) -> Running;

    /// Runs it to the end with empty input.
    #[track_caller]
    fn finish(&mut self) -> Finished {
        self.start().finish()
    }

    /// Runs it, insists on success and gives its standard output.
    #[track_caller]
    fn succeed(&mut self) -> String {
        self.finish().expect(0).stdout
    }
}

impl Run for Command {
    fn start(&mut self) -> Running {
        let description = format!("{self:?}");
        self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = self.spawn().unwrap_or_else(|error| panic!("{description}: {error}"));
        let stdout = Collector::of(child.stdout.take().unwrap());
        let stderr = Collector::of(child.stderr.take().unwrap());
        Running { description, stdin: child.stdin.take(), child, stdout, stderr }
    }
}

struct Collector {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Collector {
    fn of(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::clone(&bytes);
        let reader = std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(count @ 1..) = pipe.read(&mut buffer) {
                shared.lock().unwrap().extend_from_slice(&buffer[..count]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }
}

/// A started command. Dropping it kills its process group.
pub struct Running {
    description: String,
    child: Child,
    stdin: Option<ChildStdin>,
    stdout: Collector,
    stderr: Collector,
}

impl Running {
    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Writes to its standard input.
    pub fn send(&mut self, bytes: &[u8]) {
        self.stdin.as_mut().unwrap().write_all(bytes).unwrap();
    }

    /// Sends it the signal with this number.
    pub fn signal(&self, signal: i32) {
        let signal = Signal::from_named_raw(signal).unwrap();
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Whether it has not ended yet.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits until `text` has appeared `times` times on its two streams together.
    #[track_caller]
    pub fn await_text(&self, text: &str, times: usize) {
        let start = Instant::now();
        eventually(text, || {
            let closed = self.stdout.reader.is_finished() && self.stderr.reader.is_finished();
            let seen = self.stdout() + &self.stderr();
            let found = seen.matches(text).count() >= times;
            let hopeless = closed || start.elapsed() > PATIENCE * 9 / 10;
            assert!(found || !hopeless, "{} never wrote {text:?}:\n{seen}", self.description);
            found.then_some(())
        });
    }

    /// Closes its input and waits until it has ended and nothing holds its output open.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        self.stdin = None;
        let start = Instant::now();
        let status = eventually("a command to end", || {
            let seen = || self.stdout.text() + &self.stderr.text();
            assert!(start.elapsed() < PATIENCE * 9 / 10, "{} hangs:\n{}", self.description, seen());
            let closed = self.stdout.reader.is_finished() && self.stderr.reader.is_finished();
            self.child.try_wait().unwrap().filter(|_| closed)
        });
        let bytes = self.stdout.bytes.lock().unwrap().clone();
        Finished {
            description: self.description.clone(),
            status: status.code().or(status.signal().map(|signal| 128 + signal)).unwrap(),
            stdout: self.stdout(),
            stderr: self.stderr(),
            bytes,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.is_running() {
            let _ = rustix::process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

/// How a command ended.
#[derive(Debug)]
pub struct Finished {
    description: String,
    /// Its exit status, as a shell gives it.
    pub status: i32,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    /// Its standard output, exactly.
    pub bytes: Vec<u8>,
}

impl Finished {
    /// Insists on this exit status.
    #[track_caller]
    pub fn expect(self, status: i32) -> Self {
        let Self { description, stdout, stderr, .. } = &self;
        let stdout: String = stdout.chars().take(4000).collect();
        assert_eq!(self.status, status, "{description}\nstdout: {stdout}\nstderr: {stderr}");
        self
    }

    /// Insists that standard error contains each of `phrases`.
    #[track_caller]
    pub fn says(self, phrases: &[&str]) -> Self {
        for phrase in phrases {
            assert!(
                self.stderr.contains(phrase),
                "{}\nno {phrase:?} in: {}",
                self.description,
                self.stderr
            );
        }
        self
    }

    /// The lines of standard output, sorted.
    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<&str> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}
