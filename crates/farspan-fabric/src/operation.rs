//! Reads, writes and atomics: split to the provider's limits, queued until it takes them, and reported
//! once each.

use std::ffi::c_int;
use std::ptr::null_mut;

use crate::endpoint::{Endpoint, Event, OPERATIONS, SCRATCH, accepted};
use crate::error::{Error, Result};
use crate::memory::{Window, descriptor, or_copy};
use crate::survey::Visibility;
use crate::sys::{self, Owned};

/// Which way bytes move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the peer.
    Put,
    /// From the peer.
    Get,
}

/// The types that have atomic operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is named after its type")]
pub enum AtomicType {
    I32,
    U32,
    I64,
    U64,
    F32,
    F64,
}

/// The atomic operations. Each yields the value that it found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    /// Changes nothing.
    Load,
    /// Stores the operand.
    Swap,
    /// Stores the operand if the value has the comparand's bits.
    CompareExchange,
    /// Adds; integers wrap.
    Add,
    /// Stores the operand if it is less.
    Min,
    /// Stores the operand if it is greater.
    Max,
    /// Bitwise and, on integers.
    And,
    /// Bitwise or, on integers.
    Or,
    /// Bitwise exclusive or, on integers.
    Xor,
}

/// One atomic operation. A 32-bit value is in the low half of its word.
#[derive(Clone, Copy, Debug)]
pub struct Atomic {
    /// The type at the target.
    pub kind: AtomicType,
    /// What to do.
    pub op: AtomicOp,
    /// The operand's bits.
    pub operand: u64,
    /// The comparand's bits, for [`AtomicOp::CompareExchange`].
    pub comparand: u64,
}

impl AtomicType {
    /// Every type, in the order of their discriminants.
    pub const ALL: [Self; 6] = [Self::I32, Self::U32, Self::I64, Self::U64, Self::F32, Self::F64];

    /// Its size in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        if matches!(self, Self::I32 | Self::U32 | Self::F32) { 4 } else { 8 }
    }

    /// Whether it is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    /// libfabric's `fi_datatype` and `fi_op`. Floats are exchanged as integers, to compare their bits.
    fn encode(self, op: AtomicOp) -> (c_int, c_int) {
        let kind = match (self, op) {
            (Self::F32, AtomicOp::CompareExchange) => Self::U32,
            (Self::F64, AtomicOp::CompareExchange) => Self::U64,
            _ => self,
        };
        (4 + kind as c_int, [10, 11, 12, 2, 0, 1, 7, 6, 9][op as usize])
    }
}

impl AtomicOp {
    /// Every operation, in the order of their discriminants.
    pub const ALL: [Self; 9] = [
        Self::Load,
        Self::Swap,
        Self::CompareExchange,
        Self::Add,
        Self::Min,
        Self::Max,
        Self::And,
        Self::Or,
        Self::Xor,
    ];
}

#[derive(Clone, Copy)]
enum Action {
    Move(Direction),
    Atomic(Atomic),
}

/// One call's worth of work for the provider. A null `local` discards what is fetched.
pub(crate) struct Request {
    action: Action,
    peer: usize,
    local: *mut u8,
    len: usize,
    remote: Window,
    group: usize,
    /// The registration of `local`, kept between attempts.
    region: Option<Owned<sys::Mr>>,
    /// What `local` points into, if the caller's buffer could not be registered.
    copy: Vec<u8>,
}

/// A request that the provider has.
pub(crate) struct Operation {
    request: Request,
    through_scratch: bool,
}

const OPERAND: usize = 8;
const COMPARAND: usize = 16;

impl Endpoint {
    /// Whether the provider does every operation that makes sense on `kind`.
    pub fn has_every_atomic(&self, kind: AtomicType) -> bool {
        let bitwise = |op| matches!(op, AtomicOp::And | AtomicOp::Or | AtomicOp::Xor);
        self.has_atomics
            && AtomicOp::ALL.into_iter().filter(|&op| !(kind.is_float() && bitwise(op))).all(|op| {
                let (datatype, code) = kind.encode(op);
                // SAFETY: an endpoint with FI_ATOMIC has this table; the call only writes the count.
                unsafe {
                    let ops = &*(*self.ep.0).atomic;
                    let valid = if op == AtomicOp::CompareExchange {
                        ops.compwritevalid
                    } else {
                        ops.readwritevalid
                    };
                    valid(self.ep.0, datatype, code, &mut 0) == 0
                }
            })
    }

    /// Starts moving `len` bytes (at least one). [`Event::Done`] reports `token`.
    ///
    /// # Safety
    /// Until then, `local` must stay valid for that many bytes and be left to the transfer.
    pub unsafe fn start(
        &mut self,
        way: Direction,
        peer: usize,
        local: *mut u8,
        remote: Window,
        len: usize,
        token: u64,
    ) {
        let (group, before) = (self.groups.vacant_key(), self.waiting.len());
        let mut queue = |way, local, offset, len| {
            let (action, remote) = (Action::Move(way), remote.offset(offset));
            self.waiting.push_back(Request {
                action,
                peer,
                local,
                len,
                remote,
                group,
                region: None,
                copy: Vec::new(),
            });
        };
        for offset in (0..len).step_by(self.max_transfer) {
            queue(way, local.wrapping_add(offset), offset, self.max_transfer.min(len - offset));
        }
        if way == Direction::Put && self.visibility == Visibility::FlushingRead {
            queue(Direction::Get, null_mut(), len - 1, 1);
        }
        self.groups.insert((token, self.waiting.len() - before));
    }

    /// Starts an atomic operation. [`Event::Done`] reports `token`. It always fetches, since only a
    /// fetched value proves on every provider that the operation was applied.
    ///
    /// # Safety
    /// `result` must be null, or valid for the type until then. The provider must have the operation.
    pub unsafe fn start_atomic(
        &mut self,
        atomic: Atomic,
        peer: usize,
        result: *mut u8,
        remote: Window,
        token: u64,
    ) {
        let (action, len, group) =
            (Action::Atomic(atomic), atomic.kind.size(), self.groups.insert((token, 1)));
        self.waiting.push_back(Request {
            action,
            peer,
            local: result,
            len,
            remote,
            group,
            region: None,
            copy: Vec::new(),
        });
    }

    /// Hands started operations to the provider, in order, for as long as it takes them.
    pub fn post_waiting(&mut self, events: &mut Vec<Event>) {
        while self.operations.len() < OPERATIONS
            && let Some(mut request) = self.waiting.pop_front()
        {
            let through_scratch = matches!(request.action, Action::Atomic(_))
                || request.local.is_null()
                || (self.arena_region.is_some() && request.len <= SCRATCH);
            // SAFETY: whoever started the request keeps its buffer valid until it is reported.
            match unsafe { self.post(&mut request, through_scratch) } {
                Ok(true) => drop(self.operations.insert(Operation { request, through_scratch })),
                Ok(false) => return self.waiting.push_front(request),
                Err(error) => events.push(Event::Failed(request.peer, error)),
            }
        }
    }

    /// # Safety
    /// The request's buffer must stay valid until the operation completes.
    unsafe fn post(&self, request: &mut Request, through_scratch: bool) -> Result<bool> {
        let (context, scratch) = self.lent_to(self.operations.vacant_key());
        let Request { action, len, remote, .. } = *request;
        // SAFETY: the context and scratch belong to this operation, and the provider copies the
        // descriptions before it returns. The caller vouches for the buffer.
        let status = unsafe {
            if !through_scratch && request.region.is_none() {
                if matches!(action, Action::Move(Direction::Put)) {
                    let register = |start| self.open_local(start, len, sys::WRITE);
                    (request.region, request.copy) = or_copy(request.local, len, register)?;
                    if !request.copy.is_empty() {
                        request.local = request.copy.as_mut_ptr();
                    }
                } else {
                    request.region = self.open_local(request.local, len, sys::READ)?;
                }
            }
            let mut desc =
                descriptor(if through_scratch { &self.arena_region } else { &request.region });
            let desc = &raw mut desc;
            let peer = self.peers[request.peer];
            let spans = |local: &sys::Span, remote: &sys::RemoteSpan| sys::Spans {
                local,
                desc,
                local_count: 1,
                peer,
                remote,
                remote_count: 1,
            };
            let ep = self.ep.0;
            match action {
                Action::Move(way) => {
                    if through_scratch && way == Direction::Put {
                        scratch.copy_from_nonoverlapping(request.local, len);
                    }
                    let local = sys::Span {
                        address: if through_scratch { scratch } else { request.local },
                        len,
                    };
                    let remote = sys::RemoteSpan { address: remote.address, len, key: remote.key };
                    let message = sys::RmaMsg { spans: spans(&local, &remote), context, data: 0 };
                    match way {
                        Direction::Put => ((*(*ep).rma).writemsg)(
                            ep,
                            &message,
                            sys::COMPLETION | sys::DELIVERY_COMPLETE,
                        ),
                        Direction::Get => ((*(*ep).rma).readmsg)(ep, &message, sys::COMPLETION),
                    }
                }
                Action::Atomic(atomic) => {
                    let [result, operand, comparand] = [0, OPERAND, COMPARAND]
                        .map(|offset| sys::Span { address: scratch.add(offset), len: 1 });
                    operand.address.cast::<u64>().write(atomic.operand);
                    comparand.address.cast::<u64>().write(atomic.comparand);
                    let remote =
                        sys::RemoteSpan { address: remote.address, len: 1, key: remote.key };
                    let (datatype, op) = atomic.kind.encode(atomic.op);
                    let message = sys::AtomicMsg {
                        spans: spans(&operand, &remote),
                        datatype,
                        op,
                        context,
                        data: 0,
                    };
                    let ops = &*(*ep).atomic;
                    if atomic.op == AtomicOp::CompareExchange {
                        (ops.compwritemsg)(
                            ep,
                            &message,
                            &comparand,
                            desc,
                            1,
                            &result,
                            desc,
                            1,
                            sys::COMPLETION,
                        )
                    } else {
                        (ops.readwritemsg)(ep, &message, &result, desc, 1, sys::COMPLETION)
                    }
                }
            }
        };
        accepted("start a transfer", status)
    }

    pub(crate) fn finish(&mut self, index: usize, error: Option<c_int>, events: &mut Vec<Event>) {
        // Errors that belong to no operation come from strangers' connections and from injected sends.
        let Some(Operation { request, through_scratch }) = self.operations.try_remove(index) else {
            return;
        };
        if let Some(code) = error {
            return events
                .push(Event::Failed(request.peer, Error::from_code("complete a transfer", code)));
        }
        if through_scratch
            && !request.local.is_null()
            && !matches!(request.action, Action::Move(Direction::Put))
        {
            // SAFETY: the buffer is valid until the token is reported, below.
            unsafe { request.local.copy_from_nonoverlapping(self.lent_to(index).1, request.len) };
        }
        let (_, remaining) = &mut self.groups[request.group];
        *remaining -= 1;
        if *remaining == 0 {
            events.push(Event::Done(self.groups.remove(request.group).0));
        }
    }
}
