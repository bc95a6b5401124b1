//! Everything that is particular to Linux and its C library.

use std::ffi::{c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::ptr::null_mut;
use std::slice;

/// Where the program's executable is in memory. Shared libraries are no part of it.
#[derive(Default)]
pub struct Executable {
    /// The whole pages that hold its variables.
    pub variables: Vec<Range<usize>>,
    /// What is read-only.
    pub constants: Vec<Range<usize>>,
    /// Equal for processes that run the same one.
    pub identity: u64,
}

impl Executable {
    pub fn find() -> Executable {
        unsafe extern "C" fn first(
            info: *mut libc::dl_phdr_info,
            _: usize,
            to: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader describes an object, and hands back the pointer that it was given.
            unsafe {
                let headers = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
                *to.cast() = Executable::read((*info).dlpi_addr as usize, headers);
            }
            1
        }
        let mut found = Executable::default();
        // SAFETY: the callback writes an `Executable`. The first object is the program.
        unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut found).cast()) };
        found
    }

    /// # Safety
    /// The headers must describe an object that is loaded at `base`.
    unsafe fn read(base: usize, headers: &[libc::Elf64_Phdr]) -> Executable {
        // SAFETY: sysconf has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let span = |header: &libc::Elf64_Phdr| {
            let start = base + header.p_vaddr as usize;
            start..start + header.p_memsz as usize
        };
        // The loader makes these pages read-only once it has relocated them.
        let sealed = headers.iter().find(|it| it.p_type == libc::PT_GNU_RELRO).map_or(0..0, span);
        let (mut found, mut identity) = (Executable::default(), DefaultHasher::new());
        for header in headers {
            (header.p_type, header.p_vaddr, header.p_memsz).hash(&mut identity);
            let Range { start, end } = span(header);
            match header.p_type {
                libc::PT_LOAD if header.p_flags & libc::PF_W != 0 => {
                    let start = if sealed.contains(&start) { sealed.end } else { start };
                    if start < end {
                        found.variables.push(start / page * page..end.next_multiple_of(page));
                    }
                }
                libc::PT_LOAD | libc::PT_GNU_RELRO => found.constants.push(start..end),
                libc::PT_NOTE => {
                    // SAFETY: notes, of which the build id is one, are loaded and read-only.
                    identity
                        .write(unsafe { slice::from_raw_parts(start as *const u8, end - start) });
                }
                _ => {}
            }
        }
        Executable { identity: identity.finish(), ..found }
    }
}

/// Writes out what the program's C streams have buffered.
pub fn flush_streams() {
    // SAFETY: null means every stream.
    unsafe { libc::fflush(null_mut()) };
}

/// Has `handler` called with the status when the program exits.
pub fn at_exit(handler: extern "C" fn(c_int, *mut c_void)) {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: the library is linked so that it is never unloaded.
    unsafe { on_exit(handler, null_mut()) };
}
