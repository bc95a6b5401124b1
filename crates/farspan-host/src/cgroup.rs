//! Memory limits, peaks, throttling and out-of-memory kills, from cgroup v1 and v2.

use std::path::{Path, PathBuf};

use farspan_plan::Size;

use crate::{System, field, read};

/// What the two versions call the same things.
#[derive(Debug)]
struct Files {
    limit: &'static str,
    peak: &'static str,
    events: &'static str,
}

const V1: Files = Files {
    limit: "memory.limit_in_bytes",
    peak: "memory.max_usage_in_bytes",
    events: "memory.oom_control",
};
const V2: Files = Files { limit: "memory.max", peak: "memory.peak", events: "memory.events" };

/// Past this, version 2 kills nothing: it makes each allocation sleep, for up to seconds.
const THROTTLE: &str = "memory.high";

/// Version 1 writes "unlimited" as a number near 2^63.
const UNLIMITED: u64 = 1 << 60;

/// The memory cgroup of this process, with those around it.
#[derive(Debug)]
pub struct MemoryCgroup {
    mount: PathBuf,
    leaf: PathBuf,
    files: &'static Files,
}

impl System {
    /// This process's memory cgroup, if one is mounted.
    pub fn memory_cgroup(&self) -> Option<MemoryCgroup> {
        let groups = self.read("/proc/self/cgroup")?;
        let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
        let groups = || groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (path, files, kind) = match groups().find(|(controllers, _)| has_memory(controllers)) {
            Some((_, path)) => (path, &V1, "cgroup"),
            None => (groups().find(|(controllers, _)| controllers.is_empty())?.1, &V2, "cgroup2"),
        };
        // A later mount hides an earlier one.
        self.read("/proc/self/mountinfo")?.lines().rev().find_map(|line| {
            let (mount, source) = line.split_once(" - ")?;
            let (mut mount, mut source) = (mount.split(' ').skip(3), source.split(' '));
            if source.next()? != kind || (kind == "cgroup" && !has_memory(source.nth(1)?)) {
                return None;
            }
            let inside = Path::new(path).strip_prefix(mount.next()?).ok()?;
            let mount = self.path(mount.next()?);
            Some(MemoryCgroup { leaf: mount.join(inside), mount, files })
        })
    }
}

impl MemoryCgroup {
    fn outwards(&self) -> impl Iterator<Item = &Path> {
        self.leaf.ancestors().take_while(|group| group.starts_with(&self.mount))
    }

    fn size(group: &Path, file: &str) -> Option<Size> {
        read(&group.join(file))?.trim().parse().ok().filter(|&bytes| bytes < UNLIMITED).map(Size)
    }

    /// Schedulers leave the leaf unlimited, so the limit is found by walking outwards.
    fn tightest(&self) -> Option<(Size, &Path)> {
        let files =
            self.outwards().flat_map(|group| [(group, self.files.limit), (group, THROTTLE)]);
        files.filter_map(|(group, file)| Some((Self::size(group, file)?, group))).min()
    }

    /// The tightest limit on this process.
    pub fn limit(&self) -> Option<Size> {
        self.tightest().map(|(limit, _)| limit)
    }

    pub(crate) fn outermost_limit(&self) -> Option<Size> {
        Self::size(&self.mount, self.files.limit)
    }

    /// The most that was ever in use under the tightest limit.
    pub fn peak(&self) -> Option<Size> {
        Self::size(self.tightest()?.1, self.files.peak)
    }

    /// What is in use and the limit that it has passed, if the kernel is throttling this process.
    pub fn throttled(&self) -> Option<(Size, Size)> {
        self.outwards().find_map(|group| {
            let limit = Self::size(group, THROTTLE)?;
            let used = Self::size(group, "memory.current")?;
            // Files' pages pass it by a little, and are reclaimed at once.
            (used > limit.share(101, 100)).then_some((used, limit))
        })
    }

    /// How many processes of this cgroup the kernel has killed for memory.
    pub fn oom_kills(&self) -> Option<u64> {
        self.outwards().find_map(|group| field(&read(&group.join(self.files.events))?, "oom_kill"))
    }
}
