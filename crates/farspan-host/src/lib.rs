//! What this process really has: memory limits, CPUs, NUMA nodes and GPUs.
//!
//! Everything is read from `/proc`, `/sys` and `/dev` beneath a [`System`]'s root, so tests can
//! describe machines that they do not run on.

mod cgroup;
mod cpus;
mod gpus;
mod os;

use std::path::{Path, PathBuf};

use farspan_plan::budget::Limits;
use farspan_plan::{Cpu, Size};
use serde::{Deserialize, Serialize};

pub use cgroup::MemoryCgroup;
pub use gpus::Gpus;
pub use os::{affinity, hostname, process_budget};

/// A machine's `/proc`, `/sys` and `/dev`.
#[derive(Debug, Clone)]
pub struct System {
    root: PathBuf,
}

/// What a process has where it runs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// The CPUs of its affinity mask, sorted.
    pub cpus: Vec<Cpu>,
    /// How many of them it can keep busy, which a CPU quota may make fewer.
    pub parallelism: u32,
    /// Its GPUs.
    pub gpus: Gpus,
    /// The cgroup limit and the physical memory; nothing from a scheduler.
    pub memory: Limits,
    /// Memory that nobody is using.
    pub available_memory: Option<Size>,
    /// What [`process_budget`] gives.
    pub process_budget: Option<Size>,
}

impl System {
    /// This machine.
    pub fn here() -> Self {
        Self::at("/")
    }

    /// The machine described by the tree at `root`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path.as_ref().trim_prefix("/"))
    }

    fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        read(&self.path(path))
    }

    /// The names in a directory, sorted.
    fn list(&self, path: impl AsRef<Path>) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(path)).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    /// How many processes the kernel has killed for memory on the whole machine.
    pub fn oom_kills(&self) -> Option<u64> {
        field(&self.read("/proc/vmstat")?, "oom_kill")
    }

    /// This process's memory limits, and the memory that nobody is using.
    pub fn memory(&self) -> (Limits, Option<Size>) {
        let info = self.read("/proc/meminfo").unwrap_or_default();
        let kib = |key| field(&info, key).map(|kib| Size(kib << 10));
        let cgroup = self.memory_cgroup();
        // In a container the outermost cgroup that can be seen is all the machine there is.
        let outermost = cgroup.as_ref().and_then(MemoryCgroup::outermost_limit);
        let physical = kib("MemTotal:").into_iter().chain(outermost).min().unwrap_or_default();
        let cgroup = cgroup.and_then(|cgroup| cgroup.limit());
        (Limits { cgroup, physical, ..Limits::default() }, kib("MemAvailable:"))
    }
}

/// Everything that this process has here.
pub fn resources() -> Resources {
    let system = System::here();
    let (memory, available_memory) = system.memory();
    let cpus = system.cpus(&affinity());
    let parallelism = std::thread::available_parallelism().map_or(cpus.len(), usize::from) as u32;
    let gpus = system.gpus(&|name| std::env::var(name).ok());
    Resources {
        cpus,
        parallelism,
        gpus,
        memory,
        available_memory,
        process_budget: process_budget().map(Size),
    }
}

/// The bytes that all of this job's ranks on this node can safely use together.
///
/// This is for a process that no agent has told: it goes by cgroups and Slurm's variables.
pub fn memory_budget() -> u64 {
    let number = |name| std::env::var(name).ok()?.parse::<u64>().ok().filter(|&number| number > 0);
    let per_cpu =
        || Some(number("SLURM_MEM_PER_CPU")?.saturating_mul(number("SLURM_CPUS_ON_NODE")?));
    let (limits, available) = System::here().memory();
    let grant = number("SLURM_MEM_PER_NODE").or_else(per_cpu).map(Size::mib).or(available);
    Limits { grant, ..limits }.budget().0
}

fn read(path: &Path) -> Option<String> {
    use std::io::Read;
    // These files report no size, and growing into one takes a system call per doubling.
    let mut text = String::with_capacity(8192);
    std::fs::File::open(path).ok()?.take(1 << 24).read_to_string(&mut text).ok()?;
    Some(text)
}

/// The number that follows `key` at the start of a line.
fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next() == Some(key)).then(|| words.next())??.parse().ok())
}
