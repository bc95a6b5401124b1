//! A starter or an allocating command, which runs beside the coordinator for as long as it is needed.

use std::io::{ErrorKind, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use farspan_site::{Command, Reply};

use super::hub::{Hub, PeerId};
use crate::{Context, Result, os};

/// How much of what a helper says is kept. The end explains a failure.
const KEPT: usize = 8192;

pub struct Helper {
    pub name: String,
    /// The id under which the hub reports that it has said something.
    pub voice: PeerId,
    child: Child,
    pipe: Option<PipeReader>,
    said: Vec<u8>,
    status: Option<u8>,
}

impl Helper {
    /// With `streams` as its standard input and output, it is expected to end when those close.
    /// With `tied`, it gets SIGTERM if this thread ends.
    pub fn start(
        hub: &mut Hub,
        mut process: std::process::Command,
        command: &Command,
        streams: Option<OwnedFd>,
        tied: bool,
    ) -> Result<Self> {
        let name = command.program();
        let start = || {
            let (pipe, writer) = std::io::pipe()?;
            os::set_nonblocking(&pipe)?;
            match streams {
                Some(streams) => process.stdin(streams.try_clone()?).stdout(streams),
                None => process.stdin(Stdio::null()).stdout(writer.try_clone()?),
            };
            if tied {
                os::tie_to_this_thread(&mut process);
            }
            let child = process.stderr(writer).spawn()?;
            drop(process);
            std::io::Result::Ok((hub.watch(&pipe)?, child, pipe))
        };
        let (voice, child, pipe) = start().cannot(|| format!("run {name}"))?;
        Ok(Self { name, voice, child, pipe: Some(pipe), said: Vec::new(), status: None })
    }

    /// Takes what it has said, and gives its exit status if it has ended.
    pub fn poll(&mut self) -> Option<u8> {
        if self.status.is_none() {
            self.status =
                self.child.try_wait().map_or(Some(1), |status| status.map(os::shell_status));
        }
        let Some(pipe) = &mut self.pipe else { return self.status };
        let closed = !pipe
            .read_to_end(&mut self.said)
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.said.drain(..self.said.len().saturating_sub(KEPT));
        if closed {
            self.pipe = None;
            // Its streams close a moment before it can be reaped, and nothing else would wake us.
            let deadline = Instant::now() + Duration::from_millis(100);
            while self.poll().is_none() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_micros(20));
            }
        }
        self.status
    }

    pub fn said(&self) -> String {
        String::from_utf8_lossy(&self.said).into_owned()
    }

    /// Its last lines, indented for quoting in a message.
    pub fn words(&self) -> String {
        let said = self.said();
        let lines: Vec<&str> = said.lines().collect();
        Reply { stderr: lines[lines.len().saturating_sub(15)..].join("\n"), ..Reply::default() }
            .words()
    }

    /// Keeps it from acting until it is dismissed. Should this process be killed first, the kernel
    /// wakes it, as it does any stopped process group that is orphaned.
    pub fn pause(&mut self) {
        if self.poll().is_none() {
            os::kill(self.child.id(), libc::SIGSTOP);
        }
    }

    pub fn signal(&mut self, signal: i32) {
        if self.poll().is_none() {
            os::kill(self.child.id(), signal);
            os::kill(self.child.id(), libc::SIGCONT);
        }
    }
}

/// Waits `patience` for helpers to end, then sends SIGTERM and at last SIGKILL.
/// Gives whether all ended by themselves.
pub fn dismiss(helpers: &mut [&mut Helper], hub: &mut Hub, patience: Duration) -> bool {
    let stages = [
        (None, patience),
        (Some(libc::SIGTERM), Duration::from_secs(3)),
        (Some(libc::SIGKILL), Duration::from_secs(3)),
    ];
    for (signal, patience) in stages {
        signal
            .into_iter()
            .for_each(|signal| helpers.iter_mut().for_each(|helper| helper.signal(signal)));
        let deadline = Instant::now() + patience;
        let mut ended = 0;
        loop {
            ended += helpers[ended..].iter_mut().map_while(|helper| helper.poll()).count();
            if ended == helpers.len() {
                return signal.is_none();
            }
            if Instant::now() >= deadline {
                break;
            }
            hub.wait(Some(deadline.min(Instant::now() + Duration::from_millis(50))));
        }
    }
    false
}
