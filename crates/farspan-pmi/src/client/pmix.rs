//! PMIx through the site's `libpmix.so.2`, loaded at run time: Open MPI's mpirun, `srun --mpi=pmix`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use super::{Client, Error, Store};
use crate::libpmix::{
    Data, Handle, Info, Process, RANK_WILDCARD, SONAME, TYPE_BOOL, TYPE_UINT32, Value,
};

const TYPE_BYTES: u16 = 27;
const SCOPE_GLOBAL: u8 = 3;

struct Library {
    me: Process,
    put: unsafe extern "C" fn(u8, *const c_char, *const Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    abort: unsafe extern "C" fn(c_int, *const c_char, *const Process, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    handle: Handle,
}

pub(super) fn join() -> Result<Client, Error> {
    // SAFETY: the signatures are those of pmix.h, unchanged since version 2. The library stays loaded.
    unsafe {
        let handle = Handle::open(SONAME).map_err(|cause| {
            Error::Pmix(format!(
                "{cause}; install libpmix2 (Debian) or pmix (Fedora), add its directory to \
                 LD_LIBRARY_PATH, or use `srun --mpi=pmi2`"
            ))
        })?;
        let init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int =
            handle.symbol(c"PMIx_Init").map_err(Error::Pmix)?;
        let mut library = Library {
            me: Process { namespace: [0; 256], rank: 0 },
            put: handle.symbol(c"PMIx_Put").map_err(Error::Pmix)?,
            commit: handle.symbol(c"PMIx_Commit").map_err(Error::Pmix)?,
            fence: handle.symbol(c"PMIx_Fence").map_err(Error::Pmix)?,
            get: handle.symbol(c"PMIx_Get").map_err(Error::Pmix)?,
            abort: handle.symbol(c"PMIx_Abort").map_err(Error::Pmix)?,
            finalize: handle.symbol(c"PMIx_Finalize").map_err(Error::Pmix)?,
            handle,
        };
        let status = init(&mut library.me, null(), 0);
        library.check("PMIx_Init", status)?;
        let size = library.fetch(RANK_WILDCARD, c"pmix.job.size", TYPE_UINT32)?.number as usize;
        let rank = library.me.rank as usize;
        Ok(Client { rank, size, protocol: "PMIx", round: 0, store: Some(Box::new(library)) })
    }
}

fn key(round: u32) -> CString {
    CString::new(format!("farspan.{round}")).expect("digits are not NUL")
}

impl Library {
    fn check(&self, call: &str, status: c_int) -> Result<(), Error> {
        self.handle.check(call, status).map_err(Error::Pmix)
    }

    fn value_of(&self, round: u32, rank: usize) -> Result<Vec<u8>, Error> {
        let data = self.fetch(rank as u32, &key(round), TYPE_BYTES)?;
        // SAFETY: a byte object is a pointer from malloc and a length, which `put` made at least 1.
        unsafe {
            let [address, length, _] = data.bytes;
            let value = std::slice::from_raw_parts(address as *const u8, length - 1).to_vec();
            libc::free(address as *mut c_void);
            Ok(value)
        }
    }

    /// The contents of a value of the given type. The caller frees whatever they point to.
    fn fetch(&self, rank: u32, key: &CStr, kind: u16) -> Result<Data, Error> {
        let mut pointer = null_mut();
        // SAFETY: on success PMIx_Get hands over one value from malloc.
        let value = unsafe {
            let status =
                (self.get)(&Process { rank, ..self.me }, key.as_ptr(), null(), 0, &mut pointer);
            self.check("PMIx_Get", status)?;
            let value = pointer.read();
            libc::free(pointer.cast());
            value
        };
        if value.kind != kind {
            return Err(Error::Pmix(format!("{key:?} has type {}, not {kind}", value.kind)));
        }
        Ok(value.data)
    }
}

impl Store for Library {
    fn put(&mut self, round: u32, value: &[u8]) -> Result<(), Error> {
        // PMIx drops an empty value, so each carries one byte more.
        let padded = [value, &[0]].concat();
        let value = Value {
            kind: TYPE_BYTES,
            data: Data { bytes: [padded.as_ptr() as usize, padded.len(), 0] },
        };
        // SAFETY: PMIx_Put copies the key and the bytes, which outlive the call.
        unsafe {
            self.check("PMIx_Put", (self.put)(SCOPE_GLOBAL, key(round).as_ptr(), &value))?;
            self.check("PMIx_Commit", (self.commit)())
        }
    }

    fn fence(&mut self) -> Result<(), Error> {
        let collect = Info::new("pmix.collect", TYPE_BOOL, Data { flag: true });
        // SAFETY: no processes means the whole job; `collect` is one valid pmix_info_t.
        self.check("PMIx_Fence", unsafe { (self.fence)(null(), 0, &collect, 1) })
    }

    fn get_all(&mut self, round: u32, size: usize) -> Result<Vec<Vec<u8>>, Error> {
        (0..size).map(|rank| self.value_of(round, rank)).collect()
    }

    fn abort(&mut self, status: i32, message: &str) {
        let message = CString::new(message).unwrap_or_default();
        // SAFETY: the message outlives the call; no processes means the whole job.
        unsafe { (self.abort)(status, message.as_ptr(), null(), 0) };
    }

    fn finalize(&mut self) -> Result<(), Error> {
        // SAFETY: the library was initialised, and `Client` finalises it once.
        self.check("PMIx_Finalize", unsafe { (self.finalize)(null(), 0) })
    }
}
