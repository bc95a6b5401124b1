//! Starting and ending the job.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use farspan::raw;

use crate::call::{Call, Pe, say};
use crate::heap::Heap;
use crate::memory::Memory;
use crate::teams::Teams;
use crate::{SHMEM_MAJOR_VERSION, SHMEM_MINOR_VERSION, SHMEM_THREAD_MULTIPLE, SHMEM_THREAD_SINGLE};
use crate::{environment, os};

const VENDOR: &str = concat!("Farspan ", env!("CARGO_PKG_VERSION"));
/// How long `shmem_global_exit` gives the other PEs to write out their streams.
const TIME_TO_FLUSH: Duration = Duration::from_secs(2);

fn start(call: Call) -> Result<(), String> {
    if Pe::running().is_some() {
        return Ok(());
    }
    if Pe::has_started() {
        call.fail_outside_job();
    }
    std::panic::set_hook(Box::new(|panic| {
        say(format_args!("a fault in Farspan itself: {panic}"));
        raw::abort(1)
    }));
    let wanted = environment::symmetric_size()?;
    let team = raw::init().map_err(|error| error.to_string())?;
    let memory = Memory::new(&team, wanted)?;
    let (me, count, heap) = (team.rank(), team.size(), Mutex::new(Heap::new(memory.heap_len)));
    let (world, teams) = Teams::new(team);
    Pe { me, count, memory, heap, world, teams, process: std::process::id() }.start();
    os::at_exit(finalize_at_exit);
    announce(call.pe());
    Ok(())
}

fn announce(pe: &Pe) {
    if pe.me == 0 && environment::is_set("VERSION") {
        say(format_args!("{VENDOR}, OpenSHMEM {SHMEM_MAJOR_VERSION}.{SHMEM_MINOR_VERSION}"));
    }
    if pe.me == 0 && environment::is_set("INFO") {
        environment::HELP.lines().for_each(say);
    }
    if environment::is_set("DEBUG") {
        say(format_args!("on {}, with {}", farspan::hostname(), pe.memory));
    }
}

pub fn init(call: Call) {
    start(call).unwrap_or_else(|why| call.fail(why));
}

pub unsafe fn init_thread(call: Call, requested: c_int, provided: *mut c_int) -> c_int {
    if !(SHMEM_THREAD_SINGLE..=SHMEM_THREAD_MULTIPLE).contains(&requested) {
        call.fail(format_args!("requested is {requested}, which is no SHMEM_THREAD_ level"));
    }
    if let Err(why) = start(call) {
        call.say(why);
        return 1;
    }
    // SAFETY: the program vouches for its pointer.
    unsafe { query_thread(call, provided) };
    0
}

pub unsafe fn query_thread(call: Call, provided: *mut c_int) {
    call.pe();
    // SAFETY: the program vouches for its pointer.
    unsafe { call.give("provided", provided, SHMEM_THREAD_MULTIPLE) }
}

pub fn finalize(call: Call) {
    if Pe::has_started() && Pe::running().is_none() {
        return;
    }
    let pe = call.pe();
    // No other routine reduces nothing, so a PE that is in another collective is found out, not awaited.
    call.check(pe.world.enter(call).all_reduce((), |(), ()| ()));
    pe.stop();
    call.check(raw::finalize());
}

/// A PE that fails must not wait for the others: its status ends the job.
extern "C" fn finalize_at_exit(status: c_int, _: *mut c_void) {
    if status == 0 && Pe::running().is_some_and(|pe| pe.process == std::process::id()) {
        os::flush_streams();
        finalize(Call(&"exit without shmem_finalize"));
    }
}

pub fn global_exit(call: Call, status: c_int) -> ! {
    call.pe();
    os::flush_streams();
    let others = farspan::locales().filter(|&locale| locale != farspan::here());
    let mut flushes: Vec<_> =
        others.map(|locale| farspan::on(locale, (), |()| os::flush_streams())).collect();
    let began = Instant::now();
    while !flushes.iter_mut().all(|flush| flush.test()) && began.elapsed() < TIME_TO_FLUSH {
        std::thread::sleep(Duration::from_micros(200));
    }
    raw::abort(status)
}

pub unsafe fn version(call: Call, major: *mut c_int, minor: *mut c_int) {
    // SAFETY: the program vouches for its pointers.
    unsafe {
        call.give("major", major, SHMEM_MAJOR_VERSION);
        call.give("minor", minor, SHMEM_MINOR_VERSION);
    }
}

pub unsafe fn name(call: Call, name: *mut c_char) {
    const { assert!(VENDOR.len() < crate::SHMEM_MAX_NAME_LEN as usize) };
    call.require("name", name);
    // SAFETY: the program's buffer has SHMEM_MAX_NAME_LEN bytes.
    unsafe {
        name.copy_from(VENDOR.as_ptr().cast(), VENDOR.len());
        name.add(VENDOR.len()).write(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_ends_the_job_before_it_can_unwind() {
        let main = || {
            init(Call(&"shmem_init"));
            let _ = std::panic::catch_unwind(|| panic!("on purpose"));
            panic!("it unwound");
        };
        farspan::Test::new(2).check(main, |farspan::Report { failure, output }| {
            let named =
                output.contains("a fault in Farspan itself") && output.contains("on purpose");
            assert!(failure.is_some() && named && !output.contains("it unwound"), "{output}");
        });
    }
}
