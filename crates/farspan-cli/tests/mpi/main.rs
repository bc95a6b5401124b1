//! Programs that people already have, built with Debian's Open MPI and MPICH and run for real.

mod checkpoints;
mod direct;
mod endings;
mod env;
mod frameworks;
mod strangers;
mod worlds;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use farspan_testkit::{Cluster, Run, privileged};

const FARSPAN: &str = env!("CARGO_BIN_EXE_farspan");
const MPIS: [&str; 2] = ["openmpi", "mpich"];

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/mpi").join(name)
}

/// `world-openmpi`, `world-mpich` and `pmi2`.
fn programs() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mpi");
        std::fs::create_dir_all(&directory).unwrap();
        for mpi in MPIS {
            let mut compiler = Command::new(format!("mpicc.{mpi}"));
            compiler
                .arg(source("world.c"))
                .arg("-o")
                .arg(directory.join(format!("world-{mpi}")))
                .succeed();
        }
        Command::new("cc")
            .arg(source("pmi2.c"))
            .args(["-lpmi2", "-o"])
            .arg(directory.join("pmi2"))
            .succeed();
        directory
    })
}

/// What `world` prints, given each rank's program and the number of ranks on its node.
fn world(ranks: &[(u32, u32)]) -> Vec<String> {
    let (size, sum) = (ranks.len(), (0..ranks.len()).sum::<usize>());
    let line = |(rank, (program, local))| {
        format!("{rank}/{size} sum {sum} program {program} local {local}")
    };
    ranks.iter().copied().enumerate().map(line).collect()
}

/// A user on this machine, with no scheduler.
struct Desk(tempfile::TempDir);

impl Desk {
    /// An MPI listens on every interface, so scripts get namespaces of their own, which needs root.
    fn new() -> Option<Self> {
        privileged().then(|| Self(tempfile::tempdir().unwrap()))
    }

    /// A bash script with only loopback, an empty `/dev/shm` and an empty `TMPDIR`.
    fn sh(&self, script: &str) -> Command {
        let (home, farspan) = (self.0.path(), Path::new(FARSPAN).parent().unwrap());
        let path =
            format!("{}:{}:/usr/sbin:/usr/bin:/sbin:/bin", farspan.display(), programs().display());
        let isolate = "ip link set lo up; mount -t tmpfs none /dev/shm; mkdir -p $TMPDIR";
        let mut command = Command::new("unshare");
        command.args(["--net", "--mount", "bash", "-c", &format!("{isolate}\n{script}")]);
        command.current_dir(home).env_clear().env("PATH", path).env("HOME", home);
        command.env("TMPDIR", home.join("tmp")).env("FARSPAN_SCHEDULER", "local");
        command
    }
}

/// A turn on two nodes. Tests that are waiting for one share the cluster.
fn on_cluster(test: impl FnOnce(&Cluster)) {
    static SHARED: Mutex<Weak<Mutex<Cluster>>> = Mutex::new(Weak::new());
    let mut shared = SHARED.lock().unwrap();
    let boot = || {
        let cluster = Cluster::of(2).up()?;
        cluster.install(FARSPAN);
        std::fs::read_dir(programs())
            .unwrap()
            .for_each(|file| drop(cluster.install(file.unwrap().path())));
        Some(Arc::new(Mutex::new(cluster)))
    };
    let Some(cluster) = shared.upgrade().or_else(boot) else { return };
    *shared = Arc::downgrade(&cluster);
    drop(shared);
    let cluster = cluster.lock().unwrap_or_else(|failed| failed.into_inner());
    test(&cluster);
    cluster.assert_clean();
}
