//! Where this program's machine code lies, and which build it is.

use std::ffi::{c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::OnceLock;

const GNU_BUILD_ID: u32 = 3;

/// The executable segment of the object that this crate is linked into.
#[derive(Default)]
pub(crate) struct Code {
    pub addresses: Range<usize>,
    /// Equal between processes when an offset into `addresses` means the same function.
    pub build: u64,
}

impl Code {
    pub fn get() -> &'static Code {
        static CODE: OnceLock<Code> = OnceLock::new();
        CODE.get_or_init(|| {
            let mut code = Code::default();
            // SAFETY: `visit` is given the pointer that it expects.
            unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut code).cast()) };
            code
        })
    }
}

fn build_id(mut notes: &[u8]) -> Option<&[u8]> {
    loop {
        let (header, rest) = notes.split_first_chunk::<12>()?;
        let [name, contents, kind]: [u32; 3] = bytemuck::pod_read_unaligned(header);
        let (owner, rest) = rest.split_at_checked((name as usize).next_multiple_of(4))?;
        if kind == GNU_BUILD_ID && owner == b"GNU\0" {
            return rest.get(..contents as usize);
        }
        notes = rest.get((contents as usize).next_multiple_of(4)..)?;
    }
}

unsafe extern "C" fn visit(
    object: *mut libc::dl_phdr_info,
    _size: usize,
    code: *mut c_void,
) -> c_int {
    // SAFETY: the loader describes an object whose segments are mapped, readable and constant; `code`
    // is the one that `Code::get` passed.
    unsafe {
        let headers = std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
        let of_kind = |kind| {
            headers.iter().filter(move |header| header.p_type == kind).map(|header| {
                let start = (*object).dlpi_addr.wrapping_add(header.p_vaddr) as usize;
                start..start + header.p_memsz as usize
            })
        };
        let bytes =
            |range: Range<usize>| std::slice::from_raw_parts(range.start as *const u8, range.len());
        let Some(addresses) =
            of_kind(libc::PT_LOAD).find(|range| range.contains(&(visit as *const () as usize)))
        else {
            return 0;
        };
        let mut hasher = DefaultHasher::new();
        let id = of_kind(libc::PT_NOTE).find_map(|notes| build_id(bytes(notes)));
        id.unwrap_or_else(|| bytes(addresses.clone())).hash(&mut hasher);
        *code.cast() = Code { addresses, build: hasher.finish() };
        1
    }
}
