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
    /// Lets peers read, and if `writable` write, `len` bytes at `start`.
    ///
    /// # Safety
    /// The memory must stay mapped until it is deregistered, and must tolerate those accesses at any time.
    pub unsafe fn register(
        &mut self,
        start: *mut u8,
        len: usize,
        writable: bool,
    ) -> Result<Registration> {
        let access = sys::REMOTE_READ | if writable { sys::REMOTE_WRITE } else { 0 };
        // SAFETY: passed on to the caller.
        let region = unsafe { self.open_region(start, len, access)? };
        let address = if self.mr_mode & sys::MR_VIRT_ADDR != 0 { start as u64 } else { 0 };
        // SAFETY: the region is open.
        let key = unsafe { (*region.0).key };
        Ok(Registration { index: self.regions.insert(region), window: Window { address, key } })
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

/// The descriptor to pass with a buffer.
pub(crate) fn descriptor(region: &Option<Owned<sys::Mr>>) -> sys::Desc {
    // SAFETY: the region is open.
    region.as_ref().map_or(null_mut(), |region| unsafe { (*region.0).desc })
}
