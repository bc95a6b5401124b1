//! The signals that this process and its children get.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// Signals as a readable file, for a process with one thread.
pub struct Signals(SignalFd);

impl Signals {
    /// From now on only SIGKILL and SIGSTOP act on this process by themselves.
    pub fn take_over() -> io::Result<Self> {
        // Left ignored by a caller, a signal would stay so in the ranks, and children go unreported.
        for signal in
            Signal::iterator().filter(|signal| ![Signal::SIGKILL, Signal::SIGSTOP].contains(signal))
        {
            // SAFETY: the default disposition runs no code of ours.
            unsafe { libc::signal(signal as i32, libc::SIG_DFL) };
        }
        Self::watch()
    }

    /// For a process that was forked from one that had taken over its signals.
    pub fn watch() -> io::Result<Self> {
        SigSet::all().thread_block()?;
        Ok(Self(SignalFd::with_flags(
            &SigSet::all(),
            SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC,
        )?))
    }

    pub fn next(&self) -> Option<i32> {
        Some(self.0.read_signal().ok()??.ssi_signo as i32)
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Makes a command get SIGTERM when the thread that starts it ends, even by SIGKILL.
pub fn tie_to_this_thread(command: &mut std::process::Command) {
    tie_with(command, rustix::process::Signal::TERM);
}

/// The same, with another signal.
pub fn tie_with(command: &mut std::process::Command, signal: rustix::process::Signal) {
    let tie = move || Ok(rustix::process::set_parent_process_death_signal(Some(signal))?);
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(tie) };
}

/// Whether this process was started with `signal` ignored, as under nohup.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid sigaction, and with a null new action the call only reads.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
