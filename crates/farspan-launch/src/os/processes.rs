//! Finding, signalling and reaping processes.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use farspan_plan::Size;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use rustix::process::{WaitId, WaitIdOptions};

/// Sends a signal to one process. One that is gone already needs none.
pub fn kill(pid: u32, signal: i32) {
    let _ = nix::sys::signal::kill(Pid::from_raw(pid as i32), Signal::try_from(signal).ok());
}

/// Makes orphans beneath this process its children, so that no daemon slips away.
pub fn adopt_orphans() {
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
}

/// Every process beneath this one, except those in `spared` and beneath them.
pub fn descendants(spared: &[u32]) -> Vec<u32> {
    let mut children: HashMap<u32, Vec<u32>> = HashMap::new();
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else {
            continue;
        };
        let stat = std::fs::read(entry.path().join("stat")).unwrap_or_default();
        // The name, in brackets, may hold anything.
        let after_name = &stat[memchr::memrchr(b')', &stat).unwrap_or(0)..];
        let parent =
            String::from_utf8_lossy(after_name).split(' ').nth(2).and_then(|pid| pid.parse().ok());
        children.entry(parent.unwrap_or(0)).or_default().push(pid);
    }
    let (mut found, mut next) = (vec![std::process::id()], 0);
    while let Some(parent) = found.get(next) {
        let below = children.remove(parent).unwrap_or_default();
        found.extend(below.into_iter().filter(|pid| !spared.contains(pid)));
        next += 1;
    }
    found.split_off(1)
}

pub enum Reaped {
    /// A child has ended: its id, its status, and the most memory that it held.
    Child(u32, ExitStatus, Size),
    AllRunning,
    NoChildren,
}

/// Collects one child that has ended, without waiting.
pub fn reap() -> Reaped {
    let mut status = 0;
    // SAFETY: all zeros is a valid rusage, and both pointers are to live locals.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL, &mut usage), usage)
    };
    match pid {
        0 => Reaped::AllRunning,
        ..0 => Reaped::NoChildren,
        _ => Reaped::Child(
            pid as u32,
            ExitStatus::from_raw(status),
            Size((usage.ru_maxrss as u64) << 10),
        ),
    }
}

/// Waits for a child to end but leaves it unreaped, so that its id is not given to another.
pub fn await_exit(pid: u32) {
    if let Some(pid) = rustix::process::Pid::from_raw(pid as i32) {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let _ = rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(pid), options));
    }
}

/// An exit status as a shell gives it.
pub fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
