//! What client and server both need of the site's libpmix: loading it, and the types of pmix.h.

use std::ffi::{CStr, c_char, c_int, c_void};

pub const SONAME: &CStr = c"libpmix.so.2";
pub const RANK_WILDCARD: u32 = u32::MAX - 1;
pub const TYPE_BOOL: u16 = 1;
pub const TYPE_UINT32: u16 = 14;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Process {
    pub namespace: [c_char; 256],
    pub rank: u32,
}

/// `pmix_value_t`, whose union is three words wide.
#[repr(C)]
pub struct Value {
    pub kind: u16,
    pub data: Data,
}

#[repr(C)]
pub union Data {
    pub flag: bool,
    pub short: u16,
    pub number: u32,
    pub bytes: [usize; 3],
}

#[repr(C)]
pub struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    pub fn new(key: &str, kind: u16, data: Data) -> Self {
        let mut info = Self { key: [0; 512], flags: 0, value: Value { kind, data } };
        info.key[..key.len()].copy_from_slice(key.as_bytes());
        info
    }
}

/// The library, which stays loaded.
#[derive(Clone, Copy)]
pub struct Handle(usize);

impl Handle {
    /// An error is in the loader's words.
    pub fn open(name: &CStr) -> Result<Self, String> {
        // SAFETY: `name` is a C string, and dlerror gives one after dlopen has failed.
        unsafe {
            match libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) as usize {
                0 => Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned()),
                address => Ok(Self(address)),
            }
        }
    }

    /// # Safety
    /// `F` must be the function pointer type that `name` has in the library.
    pub unsafe fn symbol<F>(self, name: &CStr) -> Result<F, String> {
        // SAFETY: the handle came from dlopen, and the caller vouches for the type.
        unsafe {
            let address = libc::dlsym(self.0 as *mut c_void, name.as_ptr());
            if address.is_null() {
                return Err(format!("libpmix.so.2 has no {}", name.to_string_lossy()));
            }
            Ok(std::mem::transmute_copy(&address))
        }
    }

    /// Puts the failure of `call`, if `status` is one, in the library's words.
    pub fn check(self, call: &str, status: c_int) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: this is its signature in pmix.h, and it returns a static string for any status.
        let cause = unsafe {
            let describe: unsafe extern "C" fn(c_int) -> *const c_char =
                self.symbol(c"PMIx_Error_string")?;
            CStr::from_ptr(describe(status))
        };
        Err(format!("{call}: {}", cause.to_string_lossy()))
    }
}
