//! What libpmix asks of its host. These run on the library's own thread.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::null;
use std::sync::{Mutex, OnceLock};

use super::Event;
use crate::libpmix::{Info, Process, RANK_WILDCARD};

/// The answer for a request that was met at once, and so gets no call back.
pub const DONE: c_int = -157;
const NOT_SUPPORTED: c_int = -47;

type Opaque = *mut c_void;
type Finished = Option<unsafe extern "C" fn(c_int, Opaque)>;
type Gathered = unsafe extern "C" fn(c_int, *const u8, usize, Opaque, Free, Opaque);
type Free = unsafe extern "C" fn(Opaque);

/// The callbacks have no argument for it, and a process has one server.
struct Host {
    tell: Box<dyn Fn(Event) + Send + Sync>,
    size: usize,
    local: Range<u32>,
    /// Fences that wait for the other nodes.
    fences: Mutex<VecDeque<(Gathered, usize)>>,
}

static HOST: OnceLock<Host> = OnceLock::new();

fn host() -> &'static Host {
    HOST.get().expect("libpmix calls only what `module` gave it")
}

/// `pmix_server_module_t`, with room for the entries of later releases.
pub fn module(world: &super::World, tell: Box<dyn Fn(Event) + Send + Sync>) -> [*const (); 64] {
    let (size, local) = (world.size() as usize, world.local.clone());
    HOST.get_or_init(|| Host { tell, size, local, fences: Mutex::default() });
    let mut module = [null(); 64];
    module[0] = connected as _;
    module[1] = finalized as _;
    module[2] = abort as _;
    module[3] = fence as _;
    module[19] = control as _;
    module
}

extern "C" fn connected(process: &Process, _: Opaque, _: Finished, _: Opaque) -> c_int {
    (host().tell)(Event::Joined(process.rank));
    DONE
}

extern "C" fn finalized(process: &Process, _: Opaque, _: Finished, _: Opaque) -> c_int {
    (host().tell)(Event::Finished(process.rank));
    DONE
}

extern "C" fn abort(process: &Process, _: Opaque, code: c_int, message: *const c_char) -> c_int {
    // SAFETY: the message is null or a C string that outlives this call.
    let message = (!message.is_null()).then(|| unsafe { CStr::from_ptr(message) });
    let message = message.unwrap_or_default().to_string_lossy().into_owned();
    (host().tell)(Event::Abort(process.rank, code, message));
    DONE
}

/// Without this, libpmix does not take note of the files that it is to remove after a rank.
extern "C" fn control() -> c_int {
    NOT_SUPPORTED
}

extern "C" fn fence(
    members: *const Process,
    count: usize,
    _: *const Info,
    _: usize,
    data: *const u8,
    length: usize,
    gathered: Gathered,
    request: Opaque,
) -> c_int {
    let bytes = match length {
        0 => Vec::new(),
        // SAFETY: libpmix passes `length` bytes that outlive this call.
        _ => unsafe { std::slice::from_raw_parts(data, length) }.to_vec(),
    };
    let host = host();
    // SAFETY: `members` is the first of `count`.
    let members = unsafe { std::slice::from_raw_parts(members, count) };
    let local = |member: &Process| host.local.contains(&member.rank);
    if host.local.len() == host.size || members.iter().all(local) {
        complete(gathered, request as usize, bytes);
    } else if count == host.size || members[0].rank == RANK_WILDCARD {
        host.fences.lock().expect("no holder panics").push_back((gathered, request as usize));
        (host.tell)(Event::Fence(bytes));
    } else {
        return NOT_SUPPORTED;
    }
    0
}

/// Ends the oldest fence, given every node's bytes.
pub fn release(all: Vec<u8>) {
    let oldest = host().fences.lock().expect("no holder panics").pop_front();
    if let Some((gathered, request)) = oldest {
        complete(gathered, request, all);
    }
}

fn complete(gathered: Gathered, request: usize, bytes: Vec<u8>) {
    unsafe extern "C" fn free(bytes: Opaque) {
        // SAFETY: libpmix hands back, once, the box that `complete` gave it.
        drop(unsafe { Box::from_raw(bytes.cast::<Vec<u8>>()) });
    }
    let (data, length) = (if bytes.is_empty() { null() } else { bytes.as_ptr() }, bytes.len());
    let owner = Box::into_raw(Box::new(bytes)).cast();
    // SAFETY: this is the one answer to `request`, and the bytes live until `free` is called.
    unsafe { gathered(0, data, length, request as Opaque, free, owner) };
}
