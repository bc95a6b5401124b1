//! One suite for every transport. `FARSPAN_TEST_TRANSPORTS` replaces the list: `shared`, `mixed` and
//! libfabric providers, separated by commas.

mod arrays;
mod atomics;
mod calls;
mod collectives;
mod failures;
mod litmus;
mod network;
mod ring_model;
mod transfers;

use std::time::{Duration, Instant};

use farspan::{Report, Result, Team, Test};

fn transports() -> Vec<String> {
    let list = std::env::var("FARSPAN_TEST_TRANSPORTS")
        .unwrap_or("shared,tcp,tcp;ofi_rxm,udp;ofi_rxd,mixed".into());
    list.split(',').map(str::to_owned).collect()
}

fn job(locales: usize, transport: &str) -> Test {
    match transport {
        "shared" => Test::new(locales).env("FARSPAN_TRANSPORT", "auto"),
        "mixed" => {
            Test::new(locales).env("FARSPAN_TRANSPORT", "mixed").env("FARSPAN_PROVIDER", "tcp")
        }
        provider => {
            Test::new(locales).env("FARSPAN_TRANSPORT", "fabric").env("FARSPAN_PROVIDER", provider)
        }
    }
}

/// A job on each transport. `mixed` needs three locales to be so.
fn jobs(locales: usize) -> impl Iterator<Item = Test> {
    transports().into_iter().map(move |transport| job(locales, &transport))
}

fn everywhere(locales: usize, program: impl Fn(&Team) -> Result<()>) {
    jobs(locales).for_each(|job| job.run(&program));
}

/// The same, both as if each locale had a CPU and as if they took turns, whichever is so here.
fn crowded_or_not(locales: usize, program: impl Fn(&Team) -> Result<()>) {
    for crowded in ["0", "1"] {
        jobs(locales).for_each(|job| job.env("FARSPAN_CROWDED", crowded).run(&program));
    }
}

/// The same for a program that runs on locale 0.
fn from_first(locales: usize, program: impl Fn() -> Result<()>) {
    jobs(locales).for_each(|job| job.run_main(|| farspan::run(&program)));
}

/// The same, with atomics done by the CPU and, where it has usable ones, by the network. tcp has
/// them only through `ofi_rxm`.
fn on_both_paths(locales: usize, program: impl Fn(&Team) -> Result<()>) {
    everywhere(locales, &program);
    for transport in transports()
        .iter()
        .filter(|&name| !["shared", "tcp"].contains(&name.as_str()) && !name.ends_with("ofi_rxd"))
    {
        job(locales, transport).env("FARSPAN_ATOMICS", "network").run(&program);
    }
}

#[track_caller]
fn says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

fn fails_saying(phrases: &[&str]) -> impl FnOnce(Report) {
    move |report| {
        assert!(report.failure.is_some(), "the job succeeded:\n{}", report.output);
        says(&report.output, phrases);
    }
}

/// Waits with no call to the runtime, as a program that computes would.
#[track_caller]
fn without_the_runtime(mut ready: impl FnMut() -> bool) {
    let start = Instant::now();
    while !ready() {
        assert!(
            start.elapsed() < Duration::from_secs(200),
            "nothing moved while this thread was away"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A field of `/proc/self/status`, in bytes.
fn own_memory(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}
