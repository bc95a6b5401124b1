//! Contexts. All share the PE's one engine, so a context is only a way of numbering PEs and holds nothing.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::call::{Call, Pe};
use crate::teams::{self, Handle, INVALID, WORLD};

/// A `shmem_ctx_t`: its team's handle, below a serial number that makes it differ from other contexts.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Context(usize);

impl Context {
    pub const DEFAULT: Context = Context(WORLD);

    #[inline(always)]
    fn team(self) -> Handle {
        self.0 as u32 as Handle
    }

    /// This PE's state, and the world number of the PE that the context calls `pe`.
    #[inline(always)]
    pub fn resolve(self, call: Call, pe: c_int) -> (&'static Pe, usize) {
        let here = call.pe();
        let is_plain = self.team() == WORLD && (pe as usize) < here.count;
        (here, if is_plain { pe as usize } else { self.translate(call, pe) })
    }

    #[cold]
    fn translate(self, call: Call, pe: c_int) -> usize {
        let member = |group: &teams::Group| {
            group.members.get(pe as usize).copied().unwrap_or_else(|| {
                let whose = if self.team() == WORLD { "the job" } else { "the context's team" };
                call.fail(format_args!(
                    "pe is {pe}, but {whose} has PEs 0 to {}",
                    group.members.len() - 1
                ))
            })
        };
        teams::with(call, self.team(), member)
            .unwrap_or_else(|| call.fail("ctx is SHMEM_CTX_INVALID"))
    }
}

pub unsafe fn create(call: Call, team: Handle, ctx: *mut Context) -> c_int {
    static SERIAL: AtomicUsize = AtomicUsize::new(1);
    let made =
        teams::with(call, team, |_| Context(SERIAL.fetch_add(1, Ordering::Relaxed) << 32 | team));
    // SAFETY: the program vouches for its pointer.
    unsafe { call.give("ctx", ctx, made.unwrap_or(Context(INVALID))) };
    made.is_none().into()
}

pub unsafe fn get_team(call: Call, ctx: Context, team: *mut Handle) -> c_int {
    let found = teams::with(call, ctx.team(), |_| ());
    // SAFETY: the program vouches for its pointer.
    unsafe { call.give("team", team, ctx.team()) };
    found.is_none().into()
}

#[inline(always)]
pub fn fence(call: Call, ctx: Context) {
    call.pe();
    if ctx.team() != INVALID {
        farspan::raw::order();
    }
}

#[inline(always)]
pub fn quiet(call: Call, ctx: Context) {
    call.pe();
    if ctx.team() != INVALID {
        farspan::fence();
    }
}
