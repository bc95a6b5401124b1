//! Support for Farspan's tests: a real Slurm cluster and commands with deadlines.

mod cluster;
pub mod manual;
mod process;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use cluster::{Cluster, ClusterBuilder};
pub use process::{Finished, Run, Running};

/// How long anything may take before a test calls it a hang.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// The root of the repository.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Polls until `probe` gives a value; panics, naming `what`, if it never does.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(250)),
        );
    }
}

/// Whether tests that need root are to run. They fail rather than pass silently without it,
/// unless `tools/test` has said that it is leaving them out.
pub fn privileged() -> bool {
    if std::env::var_os("FARSPAN_TEST_UNPRIVILEGED").is_some() {
        return false;
    }
    assert!(rustix::process::geteuid().is_root(), "this test needs root: run tools/test");
    true
}
