//! Memory registration, in all five modes.

use std::ptr::null_mut;

use crate::endpoint::Endpoint;
use crate::error::{Result, check};
use crate::sys::{self, Owned};

/// How a peer names a byte of registered memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    /// A virtual address or an offset, as the provider wants.
    pub address: u64,
    /// The region's key: random, unless the provider chooses keys.
    pub key: u64,
}

impl Window {
    /// The byte `bytes` further on.
    pub fn offset(self, bytes: usize) -> Window {
        Window { address: self.address + bytes as u64, ..self }
    }
}

/// Memory that peers may reach until it is given back to [`Endpoint::deregister`].
#[derive(Debug)]
pub struct Registration {
    index: usize,
    /// Its first byte.
    pub window: Window,
}

impl Endpoint {
    /// Lets peers read, and if `writable` write, `len` bytes at `start`. Otherwise they may be given a
    /// copy, so the bytes must not change.
    ///
    /// # Safety
    /// The memory must stay mapped until it is deregistered, and must tolerate those accesses at any time.
    pub unsafe fn register(
        &mut self,
        start: *mut u8,
        len: usize,
        writable: bool,
    ) -> Result<Registration> {
        // SAFETY: passed on to the caller. A copy lives as long as its region.
        let (region, mut copy) = unsafe {
            match writable {
                true => (
                    self.open_region(start, len, sys::REMOTE_READ | sys::REMOTE_WRITE)?,
                    Vec::new(),
                ),
                false => {
                    or_copy(start, len, |start| self.open_region(start, len, sys::REMOTE_READ))?
                }
            }
        };
        let start = if copy.is_empty() { start } else { copy.as_mut_ptr() };
        let address = if self.mr_mode & sys::MR_VIRT_ADDR != 0 { start as u64 } else { 0 };
        // SAFETY: the region is open.
        let key = unsafe { (*region.0).key };
        let index = self.regions.insert((region, copy));
        Ok(Registration { index, window: Window { address, key } })
    }

    /// Withdraws a registration.
    pub fn deregister(&mut self, registration: Registration) {
        self.regions.try_remove(registration.index);
    }

    /// Registers a buffer for this endpoint's own use, if the provider requires that.
    ///
    /// # Safety
    /// The memory must stay mapped while the result lives.
    pub(crate) unsafe fn open_local(
        &self,
        start: *mut u8,
        len: usize,
        access: u64,
    ) -> Result<Option<Owned<sys::Mr>>> {
        // SAFETY: passed on to the caller.
        (self.mr_mode & sys::MR_LOCAL != 0)
            .then(|| unsafe { self.open_region(start, len, access) })
            .transpose()
    }

    /// # Safety
    /// The memory must stay mapped while the result lives.
    unsafe fn open_region(
        &self,
        start: *mut u8,
        len: usize,
        access: u64,
    ) -> Result<Owned<sys::Mr>> {
        let doing = format!("register {len} bytes with the network");
        let mut key = 0;
        if self.mr_mode & sys::MR_PROV_KEY == 0 {
            // The top bit stays clear: all ones means "no key".
            let random = getrandom::u64()
                .map_err(|error| crate::Error(format!("cannot {doing}: {error}")))?;
            key = random >> (65 - 8 * self.key_size.clamp(1, 8));
        }
        let mut region = null_mut();
        // SAFETY: the domain is open, and the caller keeps the memory mapped.
        let region = unsafe {
            let register = (*(*self.domain.0).mr).reg;
            check(
                &doing,
                register(self.domain.fid(), start, len, access, 0, key, 0, &mut region, null_mut()),
            )?;
            Owned(region)
        };
        if self.mr_mode & sys::MR_ENDPOINT != 0 {
            check(&doing, region.bind(&self.ep, 0))?;
            // SAFETY: enabling takes no argument.
            check(&doing, unsafe { region.control(sys::ENABLE, null_mut()) })?;
        }
        Ok(region)
    }
}

/// Registers bytes that will only be read, or else a copy, which is returned too: verbs takes only writable
/// memory, and these may be a constant.
///
/// # Safety
/// `start` must be valid for `len` bytes.
pub(crate) unsafe fn or_copy<T>(
    start: *mut u8,
    len: usize,
    register: impl Fn(*mut u8) -> Result<T>,
) -> Result<(T, Vec<u8>)> {
    register(start).map(|region| (region, Vec::new())).or_else(|_| {
        // SAFETY: passed on to the caller.
        let mut copy = unsafe { std::slice::from_raw_parts(start, len) }.to_vec();
        Ok((register(copy.as_mut_ptr())?, copy))
    })
}

/// The descriptor to pass with a buffer.
pub(crate) fn descriptor(region: &Option<Owned<sys::Mr>>) -> sys::Desc {
    // SAFETY: the region is open.
    region.as_ref().map_or(null_mut(), |region| unsafe { (*region.0).desc })
}
