//! Everything that is particular to Linux.

mod alarm;
mod code;
mod fork;
mod memory;

pub(crate) use alarm::{Alarm, Source, prefer_this_thread};
pub(crate) use code::Code;
pub(crate) use memory::{
    Mapping, SharedFile, buffer_for, keep_freed_buffers, page_size, private_resident_bytes,
    release_freed_buffers,
};

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;

/// Equal for two processes exactly when each can open the other's descriptors through `/proc`.
pub(crate) fn sharing_domain() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace =
        |kind| fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |found| found.ino());
    format!(
        "{} {} {} {}",
        boot.trim(),
        namespace("pid"),
        namespace("user"),
        rustix::process::geteuid().as_raw()
    )
}

/// Opens what another process of the same [`sharing_domain`] has open. A pipe gets both ends, so
/// writing to it never raises SIGPIPE.
pub(crate) fn open_descriptor_of(process: u32, fd: i32) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(format!("/proc/{process}/fd/{fd}"))
}

/// Whether a process of the same [`sharing_domain`] is gone, or so nearly that its memory is.
pub(crate) fn has_ended(process: u32) -> bool {
    !fs::read(format!("/proc/{process}/cmdline")).is_ok_and(|arguments| !arguments.is_empty())
}

/// The number of CPUs that this thread may run on.
pub(crate) fn cpus() -> usize {
    rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count() as usize)
}

/// Ends the process without running exit handlers, which other threads' state could hang.
pub(crate) fn exit_now(status: i32) -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Has this process killed when the thread that started it ends.
pub(crate) fn die_with_parent() {
    // Without it the process still ends, when its starter's socket closes.
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
}

/// Equal for processes that may use the same CPUs.
pub(crate) fn cpu_digest() -> u64 {
    let mut hasher = std::hash::DefaultHasher::new();
    std::hash::Hash::hash(&rustix::thread::sched_getaffinity(None).ok(), &mut hasher);
    std::hash::Hasher::finish(&hasher)
}
