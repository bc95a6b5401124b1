//! The part of libfabric's binary interface that is used, as of `FABRIC_1.3`. Later versions only add
//! fields at the end, so structures that the library allocates may be cut short here, and those that
//! we allocate are padded.

use std::ffi::{c_char, c_int, c_void};

pub const MSG: u64 = 1 << 1;
pub const RMA: u64 = 1 << 2;
pub const ATOMIC: u64 = 1 << 4;
pub const READ: u64 = 1 << 8;
pub const WRITE: u64 = 1 << 9;
pub const RECV: u64 = 1 << 10;
pub const SEND: u64 = 1 << 11;
pub const REMOTE_READ: u64 = 1 << 12;
pub const REMOTE_WRITE: u64 = 1 << 13;
pub const COMPLETION: u64 = 1 << 24;
pub const DELIVERY_COMPLETE: u64 = 1 << 28;
pub const LOCAL_COMM: u64 = 1 << 51;
pub const REMOTE_COMM: u64 = 1 << 52;
pub const PROV_ATTR_ONLY: u64 = 1 << 54;
pub const SOURCE: u64 = 1 << 57;

pub const MODE_CONTEXT: u64 = 1 << 59;
pub const MODE_RX_CQ_DATA: u64 = 1 << 56;
pub const MODE_CONTEXT2: u64 = 1 << 52;

pub const MR_LOCAL: c_int = 1 << 2;
pub const MR_VIRT_ADDR: c_int = 1 << 4;
pub const MR_ALLOCATED: c_int = 1 << 5;
pub const MR_PROV_KEY: c_int = 1 << 6;
pub const MR_ENDPOINT: c_int = 1 << 9;

pub const EP_RDM: c_int = 3;
pub const THREAD_DOMAIN: c_int = 3;
pub const PROGRESS_MANUAL: c_int = 2;
pub const RM_ENABLED: c_int = 2;
pub const CQ_FORMAT_MSG: c_int = 2;
pub const WAIT_NONE: c_int = 0;
pub const WAIT_SET: c_int = 2;
pub const WAIT_FD: c_int = 3;
pub const GETWAIT: c_int = 5;
pub const ENABLE: c_int = 6;
pub const ADDR_UNSPEC: u64 = u64::MAX;
pub const EAVAIL: c_int = 259;

/// A vtable entry that is never called.
type Unused = *const c_void;
pub type Desc = *mut c_void;
pub type Context = *mut c_void;

#[repr(C)]
pub struct Info {
    pub next: *mut Info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addrlen: usize,
    pub dest_addrlen: usize,
    pub src_addr: *mut c_void,
    pub dest_addr: *mut c_void,
    pub handle: *mut Fid,
    pub tx: *mut TxAttr,
    pub rx: *mut RxAttr,
    pub ep: *mut EpAttr,
    pub domain: *mut DomainAttr,
    pub fabric: *mut FabricAttr,
}

#[repr(C)]
pub struct TxAttr {
    pub caps: u64,
    pub mode: u64,
    pub op_flags: u64,
    pub msg_order: u64,
    pub comp_order: u64,
    pub inject_size: usize,
    pub size: usize,
}

#[repr(C)]
pub struct RxAttr {
    pub caps: u64,
    pub mode: u64,
    pub op_flags: u64,
    pub msg_order: u64,
    pub comp_order: u64,
    pub total_buffered_recv: usize,
    pub size: usize,
}

#[repr(C)]
pub struct EpAttr {
    pub kind: c_int,
    pub protocol: u32,
    pub protocol_version: u32,
    pub max_msg_size: usize,
}

#[repr(C)]
pub struct DomainAttr {
    pub domain: *mut Domain,
    pub name: *mut c_char,
    pub threading: c_int,
    pub control_progress: c_int,
    pub data_progress: c_int,
    pub resource_mgmt: c_int,
    pub av_type: c_int,
    pub mr_mode: c_int,
    pub mr_key_size: usize,
}

#[repr(C)]
pub struct FabricAttr {
    pub fabric: *mut Fabric,
    pub name: *mut c_char,
    pub prov_name: *mut c_char,
}

#[repr(C)]
pub struct Fid {
    pub class: usize,
    pub context: Context,
    pub ops: *const FidOps,
}

#[repr(C)]
pub struct FidOps {
    size: usize,
    pub close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(*mut Fid, c_int, *mut c_void) -> c_int,
}

#[repr(C)]
pub struct Fabric {
    fid: Fid,
    pub ops: *const FabricOps,
}

#[repr(C)]
pub struct FabricOps {
    size: usize,
    pub domain: unsafe extern "C" fn(*mut Fabric, *mut Info, *mut *mut Domain, Context) -> c_int,
    unused: [Unused; 2],
    pub wait_open: unsafe extern "C" fn(*mut Fabric, *mut WaitAttr, *mut *mut Wait) -> c_int,
    pub trywait: unsafe extern "C" fn(*mut Fabric, *mut *mut Fid, c_int) -> c_int,
}

#[repr(C)]
pub struct Domain {
    fid: Fid,
    pub ops: *const DomainOps,
    pub mr: *const MrOps,
}

#[repr(C)]
pub struct DomainOps {
    size: usize,
    pub av_open: unsafe extern "C" fn(*mut Domain, *mut AvAttr, *mut *mut Av, Context) -> c_int,
    pub cq_open: unsafe extern "C" fn(*mut Domain, *mut CqAttr, *mut *mut Cq, Context) -> c_int,
    pub endpoint: unsafe extern "C" fn(*mut Domain, *mut Info, *mut *mut Ep, Context) -> c_int,
}

#[repr(C)]
pub struct MrOps {
    size: usize,
    /// Domain, buffer, length, access, offset, requested key, flags, result, context.
    pub reg: unsafe extern "C" fn(
        *mut Fid,
        *const u8,
        usize,
        u64,
        u64,
        u64,
        u64,
        *mut *mut Mr,
        Context,
    ) -> c_int,
}

#[repr(C)]
pub struct Mr {
    fid: Fid,
    pub desc: Desc,
    pub key: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct AvAttr {
    pub kind: c_int,
    pub rx_ctx_bits: c_int,
    pub count: usize,
    pub zeros: [usize; 8],
}

#[repr(C)]
pub struct Av {
    fid: Fid,
    pub ops: *const AvOps,
}

#[repr(C)]
pub struct AvOps {
    size: usize,
    pub insert: unsafe extern "C" fn(*mut Av, *const u8, usize, *mut u64, u64, Context) -> c_int,
    unused: [Unused; 4],
    pub straddr: unsafe extern "C" fn(*mut Av, *const u8, *mut c_char, *mut usize) -> *const c_char,
}

#[repr(C)]
#[derive(Default)]
pub struct CqAttr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub wait_obj: c_int,
    pub signalling: [c_int; 2],
    /// The address of a [`Wait`].
    pub wait_set: usize,
    pub zeros: [usize; 4],
}

#[repr(C)]
pub struct WaitAttr {
    pub wait_obj: c_int,
    pub flags: u64,
}

#[repr(C)]
pub struct Wait {
    fid: Fid,
    pub ops: *const WaitOps,
}

#[repr(C)]
pub struct WaitOps {
    size: usize,
    pub wait: unsafe extern "C" fn(*mut Wait, c_int) -> c_int,
}

#[repr(C)]
pub struct Cq {
    fid: Fid,
    pub ops: *const CqOps,
}

#[repr(C)]
pub struct CqOps {
    size: usize,
    pub read: unsafe extern "C" fn(*mut Cq, *mut CqEntry, usize) -> isize,
    readfrom: Unused,
    pub readerr: unsafe extern "C" fn(*mut Cq, *mut CqError, u64) -> isize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CqEntry {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct CqError {
    pub context: usize,
    unused: [u64; 6],
    pub err: c_int,
    prov_errno: c_int,
    zeros: [usize; 8],
}

#[repr(C)]
pub struct Ep {
    fid: Fid,
    ops: Unused,
    pub cm: *const CmOps,
    pub msg: *const MsgOps,
    pub rma: *const RmaOps,
    tagged: Unused,
    pub atomic: *const AtomicOps,
}

#[repr(C)]
pub struct CmOps {
    size: usize,
    setname: Unused,
    pub getname: unsafe extern "C" fn(*mut Fid, *mut u8, *mut usize) -> c_int,
}

#[repr(C)]
pub struct MsgOps {
    size: usize,
    pub recv: unsafe extern "C" fn(*mut Ep, *mut u8, usize, Desc, u64, Context) -> isize,
    vector_and_message_recv: [Unused; 2],
    pub send: unsafe extern "C" fn(*mut Ep, *const u8, usize, Desc, u64, Context) -> isize,
    vector_and_message_send: [Unused; 2],
    pub inject: unsafe extern "C" fn(*mut Ep, *const u8, usize, u64) -> isize,
}

/// `iovec` (a length in bytes) and `fi_ioc` (a count of elements).
#[repr(C)]
pub struct Span {
    pub address: *mut u8,
    pub len: usize,
}

/// `fi_rma_iov` and `fi_rma_ioc`.
#[repr(C)]
pub struct RemoteSpan {
    pub address: u64,
    pub len: usize,
    pub key: u64,
}

/// The fields with which `fi_msg_rma` and `fi_msg_atomic` both begin.
#[repr(C)]
pub struct Spans {
    pub local: *const Span,
    pub desc: *mut Desc,
    pub local_count: usize,
    pub peer: u64,
    pub remote: *const RemoteSpan,
    pub remote_count: usize,
}

#[repr(C)]
pub struct RmaMsg {
    pub spans: Spans,
    pub context: Context,
    pub data: u64,
}

#[repr(C)]
pub struct RmaOps {
    size: usize,
    plain_and_vector_read: [Unused; 2],
    pub readmsg: unsafe extern "C" fn(*mut Ep, *const RmaMsg, u64) -> isize,
    plain_and_vector_write: [Unused; 2],
    pub writemsg: unsafe extern "C" fn(*mut Ep, *const RmaMsg, u64) -> isize,
}

#[repr(C)]
pub struct AtomicMsg {
    pub spans: Spans,
    pub datatype: c_int,
    pub op: c_int,
    pub context: Context,
    pub data: u64,
}

type Valid = unsafe extern "C" fn(*mut Ep, c_int, c_int, *mut usize) -> c_int;

#[repr(C)]
pub struct AtomicOps {
    size: usize,
    unused: [Unused; 6],
    pub readwritemsg: unsafe extern "C" fn(
        *mut Ep,
        *const AtomicMsg,
        *const Span,
        *mut Desc,
        usize,
        u64,
    ) -> isize,
    plain_and_vector_compwrite: [Unused; 2],
    /// The comparand's span, descriptor and count come before the result's.
    pub compwritemsg: unsafe extern "C" fn(
        *mut Ep,
        *const AtomicMsg,
        *const Span,
        *mut Desc,
        usize,
        *const Span,
        *mut Desc,
        usize,
        u64,
    ) -> isize,
    writevalid: Unused,
    pub readwritevalid: Valid,
    pub compwritevalid: Valid,
}

/// An open libfabric object of any class, closed on drop.
pub struct Owned<T>(pub *mut T);

impl<T> Owned<T> {
    /// Every object begins with its `fid`.
    pub fn fid(&self) -> *mut Fid {
        self.0.cast()
    }

    /// # Safety
    /// `argument` must be what `command` expects.
    pub unsafe fn control(&self, command: c_int, argument: *mut c_void) -> c_int {
        // SAFETY: the object is open, and the caller vouches for the argument.
        unsafe { ((*(*self.fid()).ops).control)(self.fid(), command, argument) }
    }

    pub fn bind<U>(&self, other: &Owned<U>, flags: u64) -> c_int {
        // SAFETY: both objects are open; the library rejects a pairing that makes no sense.
        unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other.fid(), flags) }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open and is not used again.
        unsafe { ((*(*self.fid()).ops).close)(self.fid()) };
    }
}
