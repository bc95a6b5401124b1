//! Anonymous memory, private or shared. Nothing here has a name, so a crash leaves nothing behind.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use rustix::fs::MemfdFlags;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
pub(crate) use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

const HUGE_PAGE: usize = 2 << 20;

/// Shorter blocks than this are reused once they have been freed.
const KEPT: usize = 16 << 20;

const MADV_COLLAPSE: i32 = 25;

/// Zeroed memory that processes on this node can map.
pub(crate) struct SharedFile(File);

impl SharedFile {
    pub fn create(len: usize) -> io::Result<Self> {
        // The kernel would refuse with a fatal signal.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
            return Err(io::Error::other("shared memory counts as a file; raise `ulimit -f`"));
        }
        let file = File::from(rustix::fs::memfd_create("farspan", MemfdFlags::CLOEXEC)?);
        file.set_len(len as u64)?;
        Ok(SharedFile(file))
    }

    /// The file that `process` holds as `fd`.
    pub fn of(process: u32, fd: RawFd) -> io::Result<Self> {
        super::open_descriptor_of(process, fd).map(SharedFile)
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn map(&self, len: usize) -> io::Result<Mapping> {
        let mapping = Mapping::reserve(len)?;
        // SAFETY: the range was just reserved, and nothing refers to it.
        unsafe { self.map_over(mapping.start, len)? };
        Ok(mapping)
    }

    /// Moves whole pages of this process into the file, keeping their address and contents.
    ///
    /// # Safety
    /// The pages must be mapped, and nothing may write to them during the call.
    pub unsafe fn adopt(&self, start: *mut u8, len: usize) -> io::Result<()> {
        for offset in (0..len).step_by(page_size()) {
            // SAFETY: the caller vouches for the pages.
            let page = unsafe {
                std::slice::from_raw_parts(start.add(offset).cast::<u64>(), page_size() / 8)
            };
            // Untouched pages stay unallocated.
            if page.iter().any(|&word| word != 0) {
                self.0.write_all_at(bytemuck::cast_slice(page), offset as u64)?;
            }
        }
        // SAFETY: the file now has the same contents as what it replaces.
        unsafe { self.map_over(start, len)? };
        super::fork::keep_from_children(start.addr()..start.addr() + len, self.0.try_clone()?);
        Ok(())
    }

    /// # Safety
    /// Whatever is at `start` is replaced.
    unsafe fn map_over(&self, start: *mut u8, len: usize) -> io::Result<()> {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: passed on to the caller. It goes through the C library for the reason that unmapping does.
        let mapped = unsafe { libc::mmap(start.cast(), len, access, flags, self.fd(), 0) };
        if mapped == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

/// Mapped memory. From the size of a huge page up, it is aligned to the largest power of two in its length,
/// or to 1 GiB.
pub(crate) struct Mapping {
    pub start: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and this type never reads or writes its contents itself.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn reserve(len: usize) -> io::Result<Mapping> {
        let slack = if len >= HUGE_PAGE { 1 << len.min(1 << 30).ilog2() } else { 0 };
        let (total, flags) = (len.saturating_add(slack), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel picks an unused range.
        let base = unsafe { mm::mmap_anonymous(null_mut(), total, ProtFlags::empty(), flags)? }
            .cast::<u8>();
        let before = base.align_offset(slack.max(1));
        let end = (before + len).next_multiple_of(page_size());
        // The slack would count against `ulimit -v`.
        for unused in [0..before, end..total].into_iter().filter(|range| !range.is_empty()) {
            // SAFETY: it is part of the range just reserved, and nothing refers to it.
            unsafe { mm::munmap(base.add(unused.start).cast(), unused.len())? };
        }
        Ok(Mapping { start: base.wrapping_add(before), len })
    }

    /// Zeroed memory for this process alone, in huge pages where the system allows.
    pub fn private(len: usize) -> io::Result<Mapping> {
        let mapping = Mapping::reserve(len)?;
        // SAFETY: the range was just reserved, and nothing refers to it.
        unsafe {
            mm::mprotect(
                mapping.start.cast(),
                len,
                mm::MprotectFlags::READ | mm::MprotectFlags::WRITE,
            )?;
            // Small pages work too, only more slowly.
            let _ = mm::madvise(mapping.start.cast(), len, Advice::LinuxHugepage);
        }
        Ok(mapping)
    }

    /// Commits the part that is too short for a huge page, which costs less at once than fault by fault.
    pub fn commit_tail(&mut self) {
        let len = self.len % HUGE_PAGE;
        // SAFETY: the range is inside the mapping, and the advice does not change its contents.
        unsafe {
            libc::madvise(self.start.add(self.len - len).cast(), len, libc::MADV_POPULATE_WRITE)
        };
    }

    /// Commits a fresh shared mapping as huge pages, which shared memory seldom gets by default. Linux
    /// before 6.1 refuses, and the pages stay small.
    pub fn commit_huge_pages(&mut self) {
        for index in 0..self.len / HUGE_PAGE {
            // SAFETY: the range is inside the mapping, and neither advice changes its contents. A range
            // must have one page to be collapsed.
            unsafe {
                let page = self.start.add(index * HUGE_PAGE).cast();
                libc::madvise(page, 1, libc::MADV_POPULATE_WRITE);
                if libc::madvise(page, HUGE_PAGE, MADV_COLLAPSE) != 0 && index == 0 {
                    return;
                }
            }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // This must go through the C library, where libfabric watches for it. Otherwise its cache of
        // registrations would serve the old pages to the next region at this address.
        // SAFETY: the range is this mapping's own, and whoever borrowed it is done.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

/// The memory that this process has touched and does not share or read from a file.
pub(crate) fn private_resident_bytes() -> u64 {
    let text = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let pages = |field| {
        text.split(' ').nth(field).and_then(|number| number.parse::<u64>().ok()).unwrap_or(0)
    };
    pages(1).saturating_sub(pages(2)) * page_size() as u64
}

/// Makes glibc keep up to 32 MiB of freed memory, as it does in any program once that has freed a block of
/// half the size. Otherwise it returns each long message's buffer to the system, and the page faults of the
/// next one cost many times its copying. A program's own `mallopt` settings prevail.
pub(crate) fn keep_freed_buffers() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(KEPT)));
}

/// Returns freed memory to the system.
pub(crate) fn release_freed_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// An empty vector with room for `count` values. A long one is fresh from the system, and is given huge pages,
/// since its page faults would cost more than filling it.
pub(crate) fn buffer_for<T>(count: usize) -> Vec<T> {
    let mut buffer = Vec::<T>::with_capacity(count);
    let (start, len) = (buffer.as_mut_ptr().cast::<u8>(), count * size_of::<T>());
    if len >= KEPT {
        let skip = start.align_offset(HUGE_PAGE);
        // SAFETY: the range is inside the buffer, and the advice does not change its contents.
        let _ = unsafe {
            mm::madvise(
                start.add(skip).cast(),
                (len - skip) / HUGE_PAGE * HUGE_PAGE,
                Advice::LinuxHugepage,
            )
        };
    }
    buffer
}
