//! OpenSHMEM 1.5 on the Farspan runtime. `api.table` lists every routine, and the function here that does
//! its work. docs/openshmem.md is the manual.
//!
//! # Safety
//! Every `unsafe fn` in this crate has the same contract, which is the specification's: a pointer to the
//! program's private memory is valid for what the routine does with it. PE numbers, handles and symmetric
//! addresses are checked, and a bad one ends the job.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("api.table takes a C long to have 64 bits");

mod allocator;
mod atomic;
mod call;
mod collectives;
mod context;
mod environment;
mod heap;
mod lock;
mod memory;
mod os;
mod reduce;
mod rma;
mod setup;
mod teams;
mod wait;

include!(concat!(env!("OUT_DIR"), "/constants.rs"));

#[expect(non_snake_case, unused_variables, reason = "the specification fixes the parameters")]
#[expect(unsafe_op_in_unsafe_fn, reason = "each entry point passes its caller's promises on")]
mod entry {
    use std::ffi::{c_char, c_int};

    use crate::atomic::{ADD, AND, COMPARE_SWAP, LOAD, OR, SWAP, XOR};
    use crate::call::Call;
    use crate::collectives::Buffers;
    use crate::context::Context;
    use crate::lock::Lock;
    use crate::memory::Spaced;
    use crate::reduce::{Complex, LongDouble, Number, Real};
    use crate::rma::{BLOCKING, NBI};
    use crate::teams::{Config, Handle, WORLD, Wanted, active_set, on_team};
    use crate::wait::Against::{Each, Same};
    use crate::wait::Watch;
    use crate::{
        SHMEM_CMP_NE, atomic, collectives, context, heap, reduce, rma, setup, teams, wait,
    };

    include!(concat!(env!("OUT_DIR"), "/entry.rs"));
}
