//! Loading `libfabric.so.1`, and the few functions that are not reached through vtables.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use crate::error::{Error, Result};
use crate::sys;

/// The oldest interface with everything used here.
const OLDEST: Version = Version::new(1, 9);
/// The newest interface asked for. From 1.18 on, EFA uses the device's RDMA by default.
const NEWEST: Version = Version(1 << 16 | 18);

/// A libfabric release, such as 1.17.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(u32);

impl Version {
    pub(crate) const fn new(major: u32, minor: u32) -> Version {
        Version(major << 16 | minor)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 >> 16, self.0 & 0xffff)
    }
}

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const sys::Info,
    *mut *mut sys::Info,
) -> c_int;

pub(crate) struct Library {
    pub version: Version,
    getinfo: GetInfo,
    dupinfo: unsafe extern "C" fn(*const sys::Info) -> *mut sys::Info,
    freeinfo: unsafe extern "C" fn(*mut sys::Info),
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    pub fabric:
        unsafe extern "C" fn(*mut sys::FabricAttr, *mut *mut sys::Fabric, sys::Context) -> c_int,
}

static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();

/// Runs `action` and then undoes the signal handlers that it installed. Some of libfabric's
/// dependencies turn SIGTERM into exit 1 and leave backtrace files behind.
fn keeping_signal_handlers<T>(action: impl FnOnce() -> T) -> T {
    let signals =
        [libc::SIGINT, libc::SIGILL, libc::SIGABRT, libc::SIGBUS, libc::SIGSEGV, libc::SIGTERM];
    // SAFETY: each disposition is read into plain data and later put back unchanged.
    unsafe {
        let saved = signals.map(|signal| {
            let mut old = std::mem::zeroed();
            libc::sigaction(signal, null(), &mut old);
            (signal, old)
        });
        let result = action();
        for (signal, old) in saved {
            libc::sigaction(signal, &old, null_mut());
        }
        result
    }
}

/// # Safety
/// `F` must be the function pointer type of that version of the symbol.
unsafe fn symbol<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F> {
    // SAFETY: `handle` came from dlopen, and the caller vouches for the type.
    unsafe {
        let address = libc::dlvsym(handle, name.as_ptr(), version.as_ptr());
        if address.is_null() {
            return Err(Error(format!(
                "libfabric.so.1 has no {name:?} of {version:?}; install {OLDEST} or later"
            )));
        }
        Ok(std::mem::transmute_copy(&address))
    }
}

impl Library {
    /// Loads the library once. Providers take `defaults` from the environment; the user's values stay.
    pub fn load(defaults: &[(&str, String)]) -> Result<&'static Library> {
        let open = || {
            for (name, value) in
                defaults.iter().filter(|(name, _)| std::env::var_os(name).is_none())
            {
                // SAFETY: this runs once, as the program starts its runtime. Rust's own readers take the
                // same lock; libfabric has no other way to be configured.
                unsafe { std::env::set_var(name, value) };
            }
            keeping_signal_handlers(Self::open)
        };
        LIBRARY.get_or_init(open).as_ref().map_err(Error::clone)
    }

    pub fn loaded() -> &'static Library {
        LIBRARY
            .get()
            .and_then(|library| library.as_ref().ok())
            .expect("a survey has loaded libfabric")
    }

    fn open() -> Result<Library> {
        // SAFETY: the types are those of rdma/fabric.h at the pinned symbol versions. The library is
        // never unloaded.
        unsafe {
            let handle = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW);
            if handle.is_null() {
                return Err(Error(format!(
                    "locales on different nodes need libfabric ({}). Install the package libfabric1 (Debian, \
                     Ubuntu) or libfabric (Fedora, RHEL, conda-forge), or add its directory to LD_LIBRARY_PATH",
                    text(libc::dlerror())
                )));
            }
            let version = Version(symbol::<unsafe extern "C" fn() -> u32>(
                handle,
                c"fi_version",
                c"FABRIC_1.0",
            )?());
            if version < OLDEST {
                return Err(Error(format!(
                    "libfabric {version} is too old; install {OLDEST} or later"
                )));
            }
            Ok(Library {
                version,
                getinfo: symbol(handle, c"fi_getinfo", c"FABRIC_1.3")?,
                dupinfo: symbol(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
                freeinfo: symbol(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                strerror: symbol(handle, c"fi_strerror", c"FABRIC_1.0")?,
                fabric: symbol(handle, c"fi_fabric", c"FABRIC_1.1")?,
            })
        }
    }

    pub fn describe(&self, code: c_int) -> String {
        // SAFETY: fi_strerror returns a static string for any code.
        unsafe { text((self.strerror)(code)) }
    }

    /// Empty hints, which only the library may allocate.
    pub fn hints(&self) -> Info {
        // SAFETY: duplicating null allocates a zeroed fi_info with all its parts.
        Info::new(unsafe { (self.dupinfo)(null()) })
    }

    /// The answers to `hints`, in the library's order. `source` restricts them to one local address.
    pub fn ask(&self, hints: Option<&Info>, source: Option<&CStr>, flags: u64) -> Vec<Info> {
        let (node, flags) =
            source.map_or((null(), flags), |source| (source.as_ptr(), flags | sys::SOURCE));
        let hints = hints.map_or(null(), |hints| hints.0.cast_const());
        let (mut head, mut answers) = (null_mut(), Vec::new());
        // SAFETY: the arguments outlive the call. The list is ours, and is cut into entries that are
        // each freed once.
        keeping_signal_handlers(|| unsafe {
            if (self.getinfo)(self.version.min(NEWEST).0, node, null(), flags, hints, &mut head)
                == 0
            {
                while !head.is_null() {
                    let next = std::mem::replace(&mut (*head).next, null_mut());
                    answers.push(Info::new(std::mem::replace(&mut head, next)));
                }
            }
        });
        answers
    }
}

/// # Safety
/// `pointer` must be null or point to a C string.
pub(crate) unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: passed on to the caller.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

/// One `fi_info`, with all of its attribute structures.
pub(crate) struct Info(pub *mut sys::Info);

impl Info {
    fn new(pointer: *mut sys::Info) -> Self {
        assert!(!pointer.is_null(), "libfabric is out of memory");
        Info(pointer)
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the library allocated it, and it is not used again.
        unsafe { (Library::loaded().freeinfo)(self.0) }
    }
}
