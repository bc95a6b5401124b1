//! Starting processes at the lowest cost that the kernel allows.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A process to start.
pub struct Spawn<'a> {
    pub path: &'a CStr,
    pub argv: &'a [CString],
    pub environment: &'a [CString],
    /// Its standard input, output and error.
    pub streams: [BorrowedFd<'a>; 3],
    /// One more file, which keeps its number.
    pub inherited: Option<BorrowedFd<'a>>,
    /// The CPUs to bind it to, if any.
    pub cpus: &'a [u32],
}

/// What the child needs, ready made: it shares the parent's memory, so it must not allocate.
struct Prepared {
    path: *const c_char,
    argv: *const *const c_char,
    environment: *const *const c_char,
    streams: [RawFd; 3],
    inherited: Option<RawFd>,
    mask: Vec<u64>,
    error: c_int,
}

extern "C" fn child(prepared: *mut c_void) -> c_int {
    // SAFETY: the parent is suspended until exec or exit, so its `Prepared`, and all that points
    // to, is alive and not in use. Only system calls are made.
    unsafe {
        let prepared = &mut *prepared.cast::<Prepared>();
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        libc::setpgid(0, 0);
        for (target, fd) in (0..).zip(prepared.streams) {
            libc::dup2(fd, target);
        }
        if let Some(fd) = prepared.inherited {
            libc::fcntl(fd, libc::F_SETFD, 0);
        }
        if !prepared.mask.is_empty() {
            libc::sched_setaffinity(
                0,
                size_of_val(&prepared.mask[..]),
                prepared.mask.as_ptr().cast(),
            );
        }
        let none: libc::sigset_t = std::mem::zeroed();
        libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
        libc::execve(prepared.path, prepared.argv, prepared.environment);
        prepared.error = *libc::__errno_location();
        libc::_exit(127)
    }
}

/// Starts a process in its own group that dies with this one, and gives its id.
///
/// The standard library falls back to `fork` for that, which doubles the cost of a short step.
/// The caller must have called [`super::Signals::take_over`], so that no handler can run in the child.
pub fn spawn(spawn: &Spawn) -> io::Result<u32> {
    let pointers = |strings: &[CString]| -> Vec<*const c_char> {
        strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
    };
    let (argv, environment) = (pointers(spawn.argv), pointers(spawn.environment));
    let mut mask = vec![0u64; spawn.cpus.iter().max().map_or(0, |&cpu| cpu as usize / 64 + 1)];
    spawn.cpus.iter().for_each(|&cpu| mask[cpu as usize / 64] |= 1 << (cpu % 64));
    let mut prepared = Prepared {
        path: spawn.path.as_ptr(),
        argv: argv.as_ptr(),
        environment: environment.as_ptr(),
        streams: spawn.streams.map(|fd| fd.as_raw_fd()),
        inherited: spawn.inherited.map(|fd| fd.as_raw_fd()),
        mask,
        error: 0,
    };
    let mut stack = Vec::<u128>::with_capacity(4096);
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: the stack is 64 KiB, aligned, and outlives the child's use of it, as does `prepared`:
    // CLONE_VFORK suspends this thread until the child has called exec or exited.
    let pid = unsafe {
        libc::clone(child, stack.as_mut_ptr().add(4096).cast(), flags, (&raw mut prepared).cast())
    };
    match (pid, prepared.error) {
        (..0, _) => Err(io::Error::last_os_error()),
        (_, 0) => Ok(pid as u32),
        (_, error) => Err(io::Error::from_raw_os_error(error)),
    }
}

/// Runs `body` in a copy of this process that has no terminal, no standard streams, and none
/// of this one's close-on-exec files but `kept`. This process must have only one thread.
pub fn fork(kept: RawFd, body: impl FnOnce()) -> io::Result<u32> {
    // SAFETY: with one thread no lock is held at the fork, so the child may run any code.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        0 => {
            let finished = catch_unwind(AssertUnwindSafe(|| {
                detach(kept);
                body();
            }));
            // SAFETY: leaving here keeps the parent's destructors from running twice.
            unsafe { libc::_exit(i32::from(finished.is_err())) }
        }
        pid => Ok(pid as u32),
    }
}

/// Makes `command` run `body` in a copy of this process instead of loading a program, under the
/// command line `title`. That spares a local run a sixth of its time. Start it before any thread.
///
/// A process that has other threads loads the program after all: a copy would inherit their locks,
/// such as the one under which the standard library sets up `stdin`, and wait for ever.
pub fn run_instead(command: &mut std::process::Command, title: &'static [u8], body: fn() -> bool) {
    if !std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        return;
    }
    let run = move || {
        close_own_files(-1);
        retitle(title);
        // SAFETY: leaving here keeps the parent's destructors from running twice.
        unsafe { libc::_exit(i32::from(!body())) }
    };
    // SAFETY: with one thread no lock is held at the fork, so the child may run any code. It never
    // returns to the parent's frames.
    unsafe { command.pre_exec(run) };
}

/// Overwrites this process's arguments, so that `ps` and `pkill -f` tell it from its parent.
fn retitle(title: &[u8]) -> Option<()> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let mut bounds = stat.rsplit_once(") ")?.1.split(' ').skip(45).map(str::parse::<u64>);
    let (start, end) = (bounds.next()?.ok()?, bounds.next()?.ok()?);
    let mut arguments = title.to_vec();
    arguments.resize(end.checked_sub(start + 1)? as usize, 0);
    std::fs::File::options()
        .write(true)
        .open("/proc/self/mem")
        .ok()?
        .write_all_at(&arguments, start)
        .ok()
}

/// Closes what `exec` would, except `kept`. Only for a forked child that will never return.
fn close_own_files(kept: RawFd) {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > 2 && fd != kept) {
        // SAFETY: the values that own these files are in frames that the child never returns to.
        unsafe {
            if libc::fcntl(fd, libc::F_GETFD) == libc::FD_CLOEXEC {
                libc::close(fd);
            }
        }
    }
}

fn detach(kept: RawFd) {
    // Without cgroups PBS knows a job's processes by their session, so that is left only to be rid
    // of a terminal.
    let _ = match std::fs::File::open("/dev/tty") {
        Ok(_) => rustix::process::setsid().map(drop),
        Err(_) => rustix::process::setpgid(None, None),
    };
    close_own_files(kept);
    // SAFETY: the standard streams have no owner, and the path is a C string.
    unsafe {
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        for stream in 0..3 {
            libc::dup2(null, stream);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_process_with_threads_is_not_copied() {
        let (_stay, until) = std::sync::mpsc::channel::<()>();
        std::thread::spawn(move || until.recv());
        let mut command = std::process::Command::new("true");
        super::run_instead(&mut command, b"copy", || false);
        assert!(command.status().unwrap().success());
    }
}
