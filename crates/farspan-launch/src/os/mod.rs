//! The operating-system calls of this crate, and all of its `unsafe`.

mod net;
mod processes;
mod signals;
mod spawn;

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use net::*;
pub use processes::*;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Resource, Rlimit};
pub use signals::*;
pub use spawn::*;

pub fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Read from /proc, because the system call can only tell by changing it, under other threads.
pub fn umask() -> u32 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    mask.and_then(|mask| u32::from_str_radix(mask.trim(), 8).ok()).unwrap_or(0o022)
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

/// Raises the limit on open files if `needed` is past it. An error gives the limit that remains.
pub fn allow_open_files(needed: u64) -> Result<(), u64> {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < needed) {
        let _ = rustix::process::setrlimit(
            Resource::Nofile,
            Rlimit { current: limit.maximum, ..limit },
        );
    }
    limit.maximum.filter(|&most| most < needed).map_or(Ok(()), Err)
}

/// The most open files that this process could be allowed.
pub fn most_open_files() -> u64 {
    rustix::process::getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX)
}

/// For bulk output: stops the allocator from handing each piece's pages back to the kernel, only to
/// fault them in again for the next, which was a quarter of the cost.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    {
        static ONCE: std::sync::Once = std::sync::Once::new();
        // SAFETY: these only set thresholds, under the allocator's own lock.
        ONCE.call_once(|| unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
        });
    }
}

/// Hands the pages back after all, once a burst is over.
pub fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this touches only free memory, under the allocator's own lock.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Where a shell would look for `program`, given the value of `PATH`.
pub fn places_of<'a>(program: &'a OsStr, path: Option<&'a OsStr>) -> impl Iterator<Item = PathBuf> {
    let path = path.unwrap_or("/usr/local/bin:/usr/bin:/bin".as_ref());
    let path = if program.as_encoded_bytes().contains(&b'/') { "".as_ref() } else { path };
    std::env::split_paths(path).map(move |directory| directory.join(program))
}

pub fn is_runnable(file: &Path) -> bool {
    rustix::fs::access(file, rustix::fs::Access::EXEC_OK).is_ok() && file.is_file()
}

pub fn set_nonblocking(fd: impl AsFd) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(fd, true)?)
}

/// Files to wait on, each with a token that says what it is.
pub struct Waits<'a, T> {
    fds: Vec<PollFd<'a>>,
    tokens: Vec<T>,
}

impl<'a, T> Waits<'a, T> {
    pub fn new() -> Self {
        Self { fds: Vec::new(), tokens: Vec::new() }
    }

    pub fn readable(&mut self, fd: BorrowedFd<'a>, token: T) {
        self.fds.push(PollFd::from_borrowed_fd(fd, PollFlags::IN));
        self.tokens.push(token);
    }

    pub fn writable(&mut self, fd: BorrowedFd<'a>, token: T) {
        self.fds.push(PollFd::from_borrowed_fd(fd, PollFlags::OUT));
        self.tokens.push(token);
    }

    /// The tokens of the files that are ready or closed; none after a timeout or a signal.
    pub fn wait(mut self, timeout: Option<Duration>) -> Vec<T> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let _ = rustix::event::poll(&mut self.fds, timeout.as_ref());
        let ready = self.fds.iter().zip(self.tokens).filter(|(fd, _)| !fd.revents().is_empty());
        ready.map(|(_, token)| token).collect()
    }
}

/// Whether standard input is /dev/null.
pub fn has_no_input() -> bool {
    let (input, null) = (rustix::fs::fstat(rustix::stdio::stdin()), rustix::fs::stat("/dev/null"));
    input
        .ok()
        .zip(null.ok())
        .is_some_and(|(input, null)| (input.st_dev, input.st_ino) == (null.st_dev, null.st_ino))
}

/// Whether reading standard input would stop this process, as a background job of its terminal.
pub fn in_background() -> bool {
    rustix::termios::tcgetpgrp(rustix::stdio::stdin())
        .is_ok_and(|group| group != rustix::process::getpgrp())
}
