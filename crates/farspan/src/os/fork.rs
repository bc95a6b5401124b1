//! Giving a forked child its own copy of the program's pages that were made shared, so that `fork` means
//! what it did before. Otherwise the child's writes to its variables would change its parent's.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, Once, PoisonError};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::mm::{self, MremapFlags};

use super::Mapping;

static ADOPTED: Mutex<Vec<(Range<usize>, File)>> = Mutex::new(Vec::new());
static OWNER: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// Made before the fork, because the parent may write again before the child has run.
    static COPIES: RefCell<Vec<(Range<usize>, io::Result<Mapping>)>> = const { RefCell::new(Vec::new()) };
}

/// Says that `pages` are now a mapping of `file`, for good.
pub(super) fn keep_from_children(pages: Range<usize>, file: File) {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers are plain functions.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
    OWNER.store(std::process::id(), Relaxed);
    ADOPTED.lock().unwrap_or_else(PoisonError::into_inner).push((pages, file));
}

/// Holes are skipped, so pages that were never touched cost nothing.
fn copy(file: &File, len: usize) -> io::Result<Mapping> {
    let mapping = Mapping::private(len)?;
    // SAFETY: the mapping is new, and as long as this.
    let bytes = unsafe { std::slice::from_raw_parts_mut(mapping.start, len) };
    let mut end = 0;
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(mapping),
            start => start?,
        };
        end = seek(file, SeekFrom::Hole(start))?;
        file.read_exact_at(&mut bytes[start as usize..end as usize], start)?;
    }
}

extern "C" fn before() {
    // A child's pages are its own already.
    if OWNER.load(Relaxed) != std::process::id() {
        return;
    }
    let adopted = ADOPTED.lock().unwrap_or_else(PoisonError::into_inner);
    let copies = adopted.iter().map(|(pages, file)| (pages.clone(), copy(file, pages.len())));
    let copies = copies.collect();
    // A thread that is exiting has no place for them, and its child shares the pages.
    let _ = COPIES.try_with(|place| place.replace(copies));
}

extern "C" fn in_parent() {
    let _ = COPIES.try_with(RefCell::take);
}

extern "C" fn in_child() {
    for (pages, copy) in COPIES.try_with(RefCell::take).unwrap_or_default() {
        let (len, to) = (pages.len(), pages.start as *mut _);
        // SAFETY: the copy has what the pages had at the fork, and the child has no other thread.
        let replace = |copy: Mapping| unsafe {
            Ok(mm::mremap_fixed(copy.start.cast(), len, len, MremapFlags::MAYMOVE, to)?)
        };
        if let Err(error) = copy.and_then(replace) {
            crate::job::say(format_args!(
                "cannot copy the program's variables for a child: {error}"
            ));
            super::exit_now(127);
        }
    }
}
