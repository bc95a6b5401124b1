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

/// The children of `parent`, as the kernel lists them for each of its threads.
fn children(parent: u32) -> Vec<u32> {
    let threads = std::fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists = threads.flat_map(|thread| std::fs::read_to_string(thread.path().join("children")));
    lists
        .flat_map(|list| list.split_whitespace().flat_map(str::parse).collect::<Vec<_>>())
        .collect()
}

/// The children of every process, for a kernel that was built without those lists.
fn all_children() -> HashMap<u32, Vec<u32>> {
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
    children
}

/// The processes beneath `root`, parents first, except those in `spared` and beneath them.
fn walk(root: u32, spared: &[u32], mut children: impl FnMut(u32) -> Vec<u32>) -> Vec<u32> {
    let (mut found, mut next) = (vec![root], 0);
    while let Some(&parent) = found.get(next) {
        found.extend(children(parent).into_iter().filter(|pid| !spared.contains(pid)));
        next += 1;
    }
    found.split_off(1)
}

/// Every process beneath `root`, except those in `spared` and beneath them.
pub fn descendants(root: u32, spared: &[u32]) -> Vec<u32> {
    if std::fs::exists("/proc/thread-self/children").is_ok_and(|listed| listed) {
        // The lists cost nothing for the node's other processes, but can miss some while others end.
        let (first, second) = (walk(root, spared, children), walk(root, spared, children));
        if first == second {
            return first;
        }
    }
    let mut all = all_children();
    walk(root, spared, |parent| all.remove(&parent).unwrap_or_default())
}

pub enum Reaped {
    /// A child has ended: its id, its status, the most memory that it held, and the limit on CPU
    /// seconds at which it was killed.
    Child(u32, ExitStatus, Size, Option<u64>),
    AllRunning,
    NoChildren,
}

/// The hard limit on CPU seconds of an unreaped process, if it has reached that.
fn spent_cpu_limit(pid: i32) -> Option<u64> {
    // The kernel enforces it by this clock, which counts ticks. Under load rusage is far behind.
    let clock = !pid << 3;
    // SAFETY: all zeros is valid for both structures, and the pointers are to live locals.
    let (limit, used) = unsafe {
        let (mut limit, mut used): (libc::rlimit, libc::timespec) = std::mem::zeroed();
        let read = libc::prlimit(pid, libc::RLIMIT_CPU, std::ptr::null(), &mut limit) == 0
            && libc::clock_gettime(clock, &mut used) == 0;
        read.then_some((limit.rlim_max, used.tv_sec as u64))?
    };
    (used >= limit).then_some(limit)
}

/// Collects one child that has ended, without waiting.
pub fn reap() -> Reaped {
    let peek = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: all zeros is a valid siginfo, and waitid fills in these fields or leaves them zero.
    let (pid, killed) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        if libc::waitid(libc::P_ALL, 0, &mut info, peek) < 0 {
            return Reaped::NoChildren;
        }
        (info.si_pid(), info.si_code == libc::CLD_KILLED && info.si_status() == libc::SIGKILL)
    };
    if pid == 0 {
        return Reaped::AllRunning;
    }
    let (cpu_limit, mut status) = (killed.then(|| spent_cpu_limit(pid)).flatten(), 0);
    // SAFETY: all zeros is a valid rusage, and both pointers are to live locals.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::wait4(pid, &mut status, libc::WNOHANG | libc::__WALL, &mut usage);
        usage
    };
    let peak = Size((usage.ru_maxrss as u64) << 10);
    Reaped::Child(pid as u32, ExitStatus::from_raw(status), peak, cpu_limit)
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

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn both_ways_of_finding_descendants_agree() {
        let mut shell = Command::new("sh");
        shell.args(["-c", "exec 3<&0; (cat <&3 & echo; wait) & cat <&3 & echo; wait"]);
        let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        shell.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
        let all = all_children();
        let scanned = walk(shell.id(), &[], |pid| all.get(&pid).cloned().unwrap_or_default());
        let mut found = [scanned, descendants(shell.id(), &[])];
        found.iter_mut().for_each(|pids| pids.sort_unstable());
        assert_eq!((found[0].len(), &found[0]), (3, &found[1]));
        shell.wait().unwrap();
    }
}
