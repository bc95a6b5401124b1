//! The launcher, driven as users drive it: on this machine, and on a real Slurm cluster with sshd.

mod bad_input;
mod batch;
mod endings;
mod kernel;
mod load;
mod local;
mod memory;
mod pool;
mod pool_on_cluster;
mod records;
mod reports;
mod slurm;
mod starters;
mod strangers;

use std::path::{Path, PathBuf};
use std::process::Command;

use farspan_testkit::{Cluster, ClusterBuilder, eventually};

const FARSPAN: &str = env!("CARGO_BIN_EXE_farspan");

const SIGINT: i32 = 2;
const SIGKILL: i32 = 9;
const SIGUSR1: i32 = 10;
const SIGUSR2: i32 = 12;
const SIGTERM: i32 = 15;

/// A user on this machine, with an empty home and no scheduler.
struct Desk(tempfile::TempDir);

impl Desk {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A bash script, with `farspan` in its PATH. Further arguments are `$1`...
    fn sh(&self, script: &str) -> Command {
        let path = format!("{}:/usr/bin:/bin", Path::new(FARSPAN).parent().unwrap().display());
        let mut command = Command::new("bash");
        command.args(["-c", script, "bash"]).current_dir(self.0.path()).env_clear();
        command.env("PATH", path).env("HOME", self.0.path()).env("FARSPAN_SCHEDULER", "local");
        command
    }

    /// A bash script inside a pool of four CPUs, however many the machine has.
    fn in_pool(&self, script: &str) -> Command {
        let mut command = self.sh(r#"exec taskset -c "$(awk '/^Cpus_allowed_list/ {print $2+0}' /proc/self/status)" farspan pool -n 4 -- bash -c "$1""#);
        command.arg(script);
        command
    }

    /// Waits until no process has this desk's home in its environment.
    #[track_caller]
    fn assert_clean(&self) {
        let mark = format!("HOME={}\0", self.0.path().display());
        let marked = |entry: &std::fs::DirEntry| {
            String::from_utf8_lossy(
                &std::fs::read(entry.path().join("environ")).unwrap_or_default(),
            )
            .contains(&mark)
        };
        eventually("every process to end", || {
            (!std::fs::read_dir("/proc").unwrap().flatten().any(|entry| marked(&entry)))
                .then_some(())
        });
    }
}

fn with_farspan(builder: ClusterBuilder) -> Option<Cluster> {
    builder.up().inspect(|cluster| drop(cluster.install(FARSPAN)))
}

fn cluster(nodes: u32) -> Option<Cluster> {
    with_farspan(Cluster::of(nodes))
}

fn json(text: &str) -> serde_json::Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"))
}
