//! One reliable, connectionless endpoint: opening it, messages, and its completion queue.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use slab::Slab;

use crate::error::{Error, Result, check};
use crate::library::{Library, text};
use crate::memory::descriptor;
use crate::operation::{Operation, Request};
use crate::survey::{Candidate, Visibility};
use crate::sys::{self, Owned};

/// The most bytes in one message. With its headers it fits the largest TCP segment.
pub const MAX_MESSAGE: usize = 63 << 10;
const RECEIVES: usize = 16;
const SENDS: usize = 16;
/// The most reads, writes and atomics handed to the provider at once.
pub(crate) const OPERATIONS: usize = 128;
/// The bytes that each of them has for operands, or to stand in for a small unregistered buffer.
pub(crate) const SCRATCH: usize = 1024;

/// Everything that the provider is lent. Peers cannot reach it.
#[repr(C, align(4096))]
struct Arena {
    /// `fi_context2`s: receives, then sends, then operations.
    contexts: [[u64; 8]; RECEIVES + SENDS + OPERATIONS],
    /// Receives, then sends.
    messages: [[u8; MAX_MESSAGE]; RECEIVES + SENDS],
    scratch: [[u8; SCRATCH]; OPERATIONS],
}

/// What [`Endpoint::poll`] found.
pub enum Event {
    /// A message, from anyone who can reach the endpoint, in any order.
    Message(Received),
    /// The operation with this token is complete, and visible at its target.
    Done(u64),
    /// Something sent to this peer failed.
    Failed(usize, Error),
}

/// A message's bytes, to be given back to [`Endpoint::recycle`].
pub struct Received {
    index: usize,
    bytes: &'static [u8],
}

impl std::ops::Deref for Received {
    type Target = [u8];
    #[inline]
    fn deref(&self) -> &[u8] {
        self.bytes
    }
}

/// An open endpoint. Nothing moves unless it is polled.
pub struct Endpoint {
    // Objects close in this order.
    pub(crate) ep: Owned<sys::Ep>,
    /// Each with the copy that it is of, if it is of one.
    pub(crate) regions: Slab<(Owned<sys::Mr>, Vec<u8>)>,
    pub(crate) operations: Slab<Operation>,
    pub(crate) arena_region: Option<Owned<sys::Mr>>,
    cq: Owned<sys::Cq>,
    wait_set: Option<Owned<sys::Wait>>,
    av: Owned<sys::Av>,
    pub(crate) domain: Owned<sys::Domain>,
    fabric: Owned<sys::Fabric>,

    /// Never freed, so that a `Received` can outlive the endpoint. Untouched pages cost nothing.
    arena: *mut Arena,
    wait_fd: Option<c_int>,
    pub(crate) peers: Vec<u64>,
    unposted: Vec<usize>,
    idle_sends: Vec<usize>,
    send_peers: [usize; SENDS],
    pub(crate) waiting: VecDeque<Request>,
    /// How many operations each token still has.
    pub(crate) groups: Slab<(u64, usize)>,
    pub(crate) visibility: Visibility,
    pub(crate) has_atomics: bool,
    pub(crate) mr_mode: c_int,
    pub(crate) key_size: usize,
    pub(crate) max_transfer: usize,
    inject_size: usize,
    software: bool,
}

// SAFETY: FI_THREAD_DOMAIN allows any thread to make calls, one at a time, which `&mut` ensures.
unsafe impl Send for Endpoint {}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // ofi_rxm uses freed memory if it is closed with a message unread, even one of its own.
        let mut events = Vec::new();
        for _ in 0..RECEIVES {
            if !self.poll(&mut events).unwrap_or(false) {
                break;
            }
        }
    }
}

/// Runs one of libfabric's constructors.
fn create<T>(doing: &str, constructor: impl FnOnce(*mut *mut T) -> c_int) -> Result<Owned<T>> {
    let mut object = null_mut();
    check(doing, constructor(&mut object))?;
    Ok(Owned(object))
}

/// Whether the provider took an operation (or asked for it to be tried again).
#[inline]
pub(crate) fn accepted(doing: &str, status: isize) -> Result<bool> {
    if status == -(libc::EAGAIN as isize) {
        Ok(false)
    } else {
        check(doing, status as c_int).map(|()| true)
    }
}

impl Candidate {
    /// Opens an endpoint for a job of `peers`.
    pub fn open(&self, peers: usize) -> Result<Endpoint> {
        // Some providers refuse a wait descriptor only when the endpoint is bound or enabled.
        self.open_with(peers, sys::WAIT_FD).or_else(|_| self.open_with(peers, sys::WAIT_NONE))
    }

    fn open_with(&self, peers: usize, wait_obj: c_int) -> Result<Endpoint> {
        let info = self.info.0;
        // SAFETY: each constructor gets objects that are open and attributes that outlive the call. The
        // arena is plain bytes that are never freed.
        unsafe {
            let fabric = create("open the fabric", |out| {
                (Library::loaded().fabric)((*info).fabric, out, null_mut())
            })?;
            let domain = create("open the device", |out| {
                ((*(*fabric.0).ops).domain)(fabric.0, info, out, null_mut())
            })?;
            let ops = &*(*domain.0).ops;
            let mut av =
                sys::AvAttr { kind: (*(*info).domain).av_type, count: peers, ..Default::default() };
            let av = create("open an address vector", |out| {
                (ops.av_open)(domain.0, &mut av, out, null_mut())
            })?;
            // net's `fi_trywait` does nothing, so its descriptor would stay readable. A wait set's `fi_wait` works.
            let open_set = |out| {
                ((*(*fabric.0).ops).wait_open)(
                    fabric.0,
                    &mut sys::WaitAttr { wait_obj, flags: 0 },
                    out,
                )
            };
            let wait_set = (self.provider == "net" && wait_obj == sys::WAIT_FD)
                .then(|| create("open a wait set", open_set))
                .transpose()?;
            let mut cq = sys::CqAttr {
                size: 1024,
                format: sys::CQ_FORMAT_MSG,
                wait_obj: if wait_set.is_some() { sys::WAIT_SET } else { wait_obj },
                wait_set: wait_set.as_ref().map_or(0, |set| set.0 as usize),
                ..Default::default()
            };
            let cq = create("open a completion queue", |out| {
                (ops.cq_open)(domain.0, &mut cq, out, null_mut())
            })?;
            let ep =
                create("open an endpoint", |out| (ops.endpoint)(domain.0, info, out, null_mut()))?;
            check("bind the address vector", ep.bind(&av, 0))?;
            check("bind the completion queue", ep.bind(&cq, sys::SEND | sys::RECV))?;
            check("enable the endpoint", ep.control(sys::ENABLE, null_mut()))?;
            let mut fd: c_int = -1;
            let has_fd = wait_obj == sys::WAIT_FD
                && cq.control(sys::GETWAIT, (&raw mut fd).cast()) == 0
                && fd >= 0;
            let mut endpoint = Endpoint {
                ep,
                regions: Slab::new(),
                operations: Slab::new(),
                arena_region: None,
                cq,
                wait_set,
                av,
                domain,
                fabric,
                arena: Box::into_raw(Box::<Arena>::new_uninit()).cast(),
                wait_fd: has_fd.then_some(fd),
                peers: Vec::new(),
                unposted: (0..RECEIVES).collect(),
                idle_sends: (RECEIVES..RECEIVES + SENDS).collect(),
                send_peers: [0; SENDS],
                waiting: VecDeque::new(),
                groups: Slab::new(),
                visibility: self.visibility,
                has_atomics: self.has_atomics,
                mr_mode: self.mr_mode,
                key_size: self.key_size,
                max_transfer: self.max_transfer.min(1 << 30),
                inject_size: self.inject_size,
                software: self.is_over_ip(),
            };
            let access = sys::SEND | sys::RECV | sys::READ | sys::WRITE;
            endpoint.arena_region =
                endpoint.open_local(endpoint.arena.cast(), size_of::<Arena>(), access)?;
            endpoint.post_receives()?;
            Ok(endpoint)
        }
    }
}

impl Endpoint {
    /// This endpoint's address, for its peers' [`add_peer`](Self::add_peer).
    pub fn address(&self) -> Result<Vec<u8>> {
        let mut address = vec![0; 256];
        let mut len = address.len();
        // SAFETY: the buffer has `len` bytes.
        let status =
            unsafe { ((*(*self.ep.0).cm).getname)(self.ep.fid(), address.as_mut_ptr(), &mut len) };
        check("read the endpoint's address", status)?;
        address.truncate(len);
        Ok(address)
    }

    /// The same address, for people.
    pub fn address_text(&self) -> Result<String> {
        let (address, mut buffer) = (self.address()?, [0; 256]);
        let mut len = buffer.len() - 1;
        // SAFETY: the address is this provider's own, and the buffer keeps its last NUL.
        Ok(unsafe {
            text(((*(*self.av.0).ops).straddr)(
                self.av.0,
                address.as_ptr(),
                buffer.as_mut_ptr(),
                &mut len,
            ))
        })
    }

    /// The IP address that it listens on, if its provider uses IP addresses.
    pub fn ip(&self) -> Option<IpAddr> {
        let text = self.address_text().ok()?;
        let (_, address) = text.strip_prefix("fi_sockaddr_in")?.split_once("://")?;
        address.parse().ok().map(|address: SocketAddr| address.ip())
    }

    /// Adds a peer. Peers are numbered from 0 in the order of these calls.
    pub fn add_peer(&mut self, address: &[u8]) -> Result<()> {
        // The provider reads as many bytes as its own addresses have.
        let mut padded = address.to_vec();
        padded.resize(address.len() + 256, 0);
        let mut peer = sys::ADDR_UNSPEC;
        // SAFETY: one address is read and one result written.
        let added = unsafe {
            ((*(*self.av.0).ops).insert)(self.av.0, padded.as_ptr(), 1, &mut peer, 0, null_mut())
        };
        check("add a peer's address", if added == 0 { -libc::EADDRNOTAVAIL } else { added })?;
        self.peers.push(peer);
        Ok(())
    }

    #[inline]
    fn context(&self, index: usize) -> sys::Context {
        // SAFETY: the arena is allocated, and indexing is checked.
        unsafe { (&raw mut (*self.arena).contexts[index]).cast() }
    }

    #[inline]
    fn message(&self, index: usize) -> *mut u8 {
        // SAFETY: as in `context`.
        unsafe { (&raw mut (*self.arena).messages[index]).cast() }
    }

    /// The context and the scratch bytes of an operation.
    pub(crate) fn lent_to(&self, operation: usize) -> (sys::Context, *mut u8) {
        // SAFETY: as in `context`.
        (self.context(RECEIVES + SENDS + operation), unsafe {
            (&raw mut (*self.arena).scratch[operation]).cast()
        })
    }

    fn post_receives(&mut self) -> Result<()> {
        while let Some(&index) = self.unposted.last() {
            let (buffer, desc) = (self.message(index), descriptor(&self.arena_region));
            // SAFETY: the buffer and the context are unused until this receive completes.
            let status = unsafe {
                ((*(*self.ep.0).msg).recv)(
                    self.ep.0,
                    buffer,
                    MAX_MESSAGE,
                    desc,
                    sys::ADDR_UNSPEC,
                    self.context(index),
                )
            };
            if !accepted("post a receive", status)? {
                break;
            }
            self.unposted.pop();
        }
        Ok(())
    }

    /// Sends `head` and `body` as one message, copying them. `false` means poll and try again.
    #[inline]
    pub fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<bool> {
        let len = head.len() + body.len();
        assert!(len <= MAX_MESSAGE, "a message of {len} bytes is too long");
        let Some(&index) = self.idle_sends.last() else { return Ok(false) };
        let (buffer, to) = (self.message(index), self.peers[peer]);
        // SAFETY: the buffer is idle and large enough, and stays reserved until the send completes.
        let status = unsafe {
            buffer.copy_from_nonoverlapping(head.as_ptr(), head.len());
            buffer.add(head.len()).copy_from_nonoverlapping(body.as_ptr(), body.len());
            let ops = &*(*self.ep.0).msg;
            if len <= self.inject_size {
                return accepted("send", (ops.inject)(self.ep.0, buffer, len, to));
            }
            (ops.send)(
                self.ep.0,
                buffer,
                len,
                descriptor(&self.arena_region),
                to,
                self.context(index),
            )
        };
        let sent = accepted("send", status)?;
        if sent {
            self.idle_sends.pop();
            self.send_peers[index - RECEIVES] = peer;
        }
        Ok(sent)
    }

    /// Gives a message's buffer back, to be used again from the next poll.
    #[inline]
    pub fn recycle(&mut self, message: Received) {
        assert_eq!(
            message.bytes.as_ptr(),
            self.message(message.index),
            "the message came from another endpoint"
        );
        self.unposted.push(message.index);
    }

    /// Drives the provider and appends what has happened to `events`. Returns whether anything has.
    #[inline(always)]
    pub fn poll(&mut self, events: &mut Vec<Event>) -> Result<bool> {
        if !self.unposted.is_empty() {
            self.post_receives()?;
        }
        let mut entries = [MaybeUninit::<sys::CqEntry>::uninit(); 32];
        // SAFETY: the queue is open.
        let ops = unsafe { &*(*self.cq.0).ops };
        // SAFETY: there is room for that many entries of the queue's format.
        let count = unsafe { (ops.read)(self.cq.0, entries.as_mut_ptr().cast(), entries.len()) };
        let failed = count == -(sys::EAVAIL as isize);
        if failed {
            let mut entry = sys::CqError::default();
            // SAFETY: the entry is zeroed and padded for later versions.
            if unsafe { (ops.readerr)(self.cq.0, &mut entry, 0) } > 0 {
                self.complete(entry.context, Err(entry.err.abs()), events);
            }
        } else if accepted("read completions", count)? {
            for entry in &entries[..count as usize] {
                // SAFETY: the provider filled the first `count`.
                let entry = unsafe { entry.assume_init() };
                self.complete(entry.context, Ok(entry.len), events);
            }
        }
        if self.is_backlogged() {
            self.post_waiting(events);
        }
        Ok(failed || count > 0)
    }

    #[inline]
    fn complete(
        &mut self,
        context: usize,
        outcome: std::result::Result<usize, c_int>,
        events: &mut Vec<Event>,
    ) {
        let index = context.wrapping_sub(self.context(0) as usize) / size_of::<[u64; 8]>();
        match (index, outcome) {
            (..RECEIVES, Ok(len)) => {
                // SAFETY: the provider wrote these bytes, and leaves them alone until they are recycled.
                let bytes = unsafe {
                    std::slice::from_raw_parts(self.message(index), len.min(MAX_MESSAGE))
                };
                events.push(Event::Message(Received { index, bytes }));
            }
            // A stranger can make a receive fail, by sending too much.
            (..RECEIVES, Err(_)) => self.unposted.push(index),
            _ if index < RECEIVES + SENDS => {
                self.idle_sends.push(index);
                if let Err(code) = outcome {
                    events.push(Event::Failed(
                        self.send_peers[index - RECEIVES],
                        Error::from_code("send", code),
                    ));
                }
            }
            _ => self.finish(index - RECEIVES - SENDS, outcome.err(), events),
        }
    }

    /// Whether some operation waits for the provider to accept it, which no descriptor signals.
    #[inline]
    pub fn is_backlogged(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether reads and writes are messages that the peer's CPU handles.
    pub fn is_software(&self) -> bool {
        self.software
    }

    /// Whether every send and operation has completed.
    pub fn is_idle(&self) -> bool {
        self.idle_sends.len() == SENDS && self.groups.is_empty()
    }

    /// A descriptor that becomes readable when there is work, after [`may_sleep`](Self::may_sleep) has
    /// returned true. Some providers have none and must be polled at intervals.
    pub fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor is open for as long as the queue.
        self.wait_fd.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    /// Whether the provider has nothing to do until the wait descriptor says so.
    pub fn may_sleep(&mut self) -> bool {
        // A message for which no buffer is posted does not show on the descriptor.
        if self.post_receives().is_err() {
            return false;
        }
        let mut queue = self.cq.fid();
        // SAFETY: the queue is open and has a wait object.
        unsafe {
            match &self.wait_set {
                Some(set) => ((*(*set.0).ops).wait)(set.0, 0) == -libc::ETIMEDOUT,
                None if self.wait_fd.is_none() => true,
                None => ((*(*self.fabric.0).ops).trywait)(self.fabric.0, &mut queue, 1) == 0,
            }
        }
    }
}
