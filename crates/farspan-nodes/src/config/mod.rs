//! A cluster as Slurm would see it, whether written as `slurm.conf` or as ParallelCluster YAML.
//!
//! YAML is first turned into the lines that ParallelCluster would generate, so that Slurm's rules
//! are written once, in `meaning`.

pub(crate) mod lines;
pub(crate) mod meaning;
pub(crate) mod pcluster;

use std::path::{Path, PathBuf};

use lines::{Conf, Pair};

use crate::error::{Location, Result};
use crate::facts::{Facts, RealMemory};
use crate::source::Source;

/// The nodes of one `NodeName` line.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    /// The host list, as written.
    pub names: String,
    /// Index into the configuration's lines.
    pub line: usize,
    pub at: Location,
    /// Where `RealMemory` was set.
    pub memory_at: Location,
    pub weight_at: Location,
    /// Those that jobs can have.
    pub cpus: u32,
    /// CPUs are handed out in multiples of this.
    pub cpu_unit: u32,
    pub gpus: u32,
    /// `RealMemory`.
    pub configured_mib: u64,
    /// `MemSpecLimit`.
    pub withheld_mib: u64,
    pub weight: u32,
    pub features: Vec<String>,
    pub cloud: bool,
    /// False for `State=FUTURE` and the like.
    pub in_service: bool,
    /// Whether any of the nodes is started on demand.
    pub elastic: bool,
    /// `AllowedRAMSpace`, if jobs are confined at all.
    pub allowed_percent: Option<f64>,
    /// Several, where the cloud may launch any of them.
    pub types: Vec<String>,
    pub nominal_mib: Option<u64>,
    pub real: Option<RealMemory>,
    pub price: Option<f64>,
}

impl Group {
    /// The memory that Slurm hands out.
    pub fn schedulable_mib(&self) -> u64 {
        self.configured_mib - self.withheld_mib
    }

    /// The cgroup limit on a grant of `mib`, or the grant itself where nothing enforces it.
    pub fn limit_mib(&self, mib: u64) -> u64 {
        (mib as f64 * self.allowed_percent.unwrap_or(100.0) / 100.0) as u64
    }
}

#[derive(Debug)]
pub(crate) struct Node {
    pub name: String,
    pub group: usize,
    pub always_on: bool,
}

/// The memory that a job gets on each of its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    All,
    PerNode(u64),
    PerCpu(u64),
}

#[derive(Debug)]
pub(crate) struct Partition {
    pub name: String,
    /// Index into the configuration's lines.
    pub line: usize,
    pub at: Location,
    /// Ascending indices of its nodes that are in service.
    pub nodes: Vec<usize>,
    /// Ascending indices of their groups.
    pub groups: Vec<usize>,
    pub default: bool,
    /// Whether each job gets whole nodes.
    pub exclusive: bool,
    /// Whether the least loaded node is preferred.
    pub least_loaded: bool,
    /// What a job gets that does not ask, and the setting that says so.
    pub default_memory: Option<(Memory, Pair)>,
    /// `SuspendTime`, in seconds; negative for never.
    pub idle_seconds: Option<i64>,
}

/// A configuration, joined with what is known of its machines.
#[derive(Debug)]
pub struct Cluster {
    pub(crate) path: PathBuf,
    pub(crate) conf: Conf,
    pub(crate) cgroup: Conf,
    /// Present if the configuration is ParallelCluster's.
    pub(crate) pcluster: Option<pcluster::Layout>,
    pub(crate) groups: Vec<Group>,
    /// In Slurm's order: by name, with numbers compared as numbers.
    pub(crate) nodes: Vec<Node>,
    pub(crate) partitions: Vec<Partition>,
    /// Whether Slurm subtracts each job's memory from its node's.
    pub(crate) counts_memory: bool,
    /// Whether a job is charged memory for all threads of its cores, or only for those it asked for.
    pub(crate) counts_cores: bool,
    /// `node_reg_mem_percent`, if set.
    pub(crate) register_percent: Option<f64>,
    /// `config_overrides`: nodes register whatever they report.
    pub(crate) trusts_configuration: bool,
    /// `SuspendTimeout`: how long a stopping node is unavailable.
    pub(crate) stop_seconds: i64,
}

impl Cluster {
    /// Reads ParallelCluster YAML, or a `slurm.conf` with its includes and the `cgroup.conf` beside
    /// it. `include_file` is a local copy of the YAML's `CustomSlurmSettingsIncludeFile`.
    pub fn read(path: &Path, include_file: Option<&Path>, facts: &Facts) -> Result<Self> {
        let cluster = Self::read_with(path, include_file, facts, &[])?;
        if cluster.groups.is_empty() {
            let at = cluster.conf.sources[0].at(1);
            return Err(
                at.error("no NodeName line here or in any included file, so no nodes to judge")
            );
        }
        Ok(cluster)
    }

    /// Reads as if the files in `edited` had been saved.
    pub(crate) fn read_with(
        path: &Path,
        include_file: Option<&Path>,
        facts: &Facts,
        edited: &[Source],
    ) -> Result<Self> {
        let unsaved = |path: &Path| {
            edited.iter().find(|source| lines::identity(&source.path) == lines::identity(path))
        };
        let open = |path: &Path| unsaved(path).cloned().map_or_else(|| Source::read(path), Ok);
        let source = open(path)?;
        let (mut conf, mut cgroup, mut layout) = (Conf::default(), Conf::default(), None);
        if pcluster::is_yaml(&source) {
            let (rendered, mut found) = pcluster::render(source, &facts.catalog)?;
            conf = rendered;
            if let Some(file) = include_file.filter(|_| found.unread_include.is_some()) {
                conf.append(open(file)?, &open)?;
                found.unread_include = None;
            }
            found.include_file = include_file.map(Path::to_owned);
            layout = Some(found);
        } else {
            conf.append(source, &open)?;
            let beside = path.with_file_name("cgroup.conf");
            if unsaved(&beside).is_some() || beside.exists() {
                cgroup.append(open(&beside)?, &open)?;
            }
        }
        Self::from_conf(path, conf, cgroup, layout, facts)
    }

    pub(crate) fn from_conf(
        path: &Path,
        conf: Conf,
        cgroup: Conf,
        layout: Option<pcluster::Layout>,
        facts: &Facts,
    ) -> Result<Self> {
        let mut cluster = meaning::interpret(path, conf, cgroup)?;
        if let Some(layout) = &layout {
            layout.describe(&mut cluster.groups);
        }
        cluster.pcluster = layout;
        facts.describe(&mut cluster.groups, &cluster.nodes)?;
        Ok(cluster)
    }

    /// The lines that Slurm would read, includes resolved; for YAML, those derived from it.
    pub fn slurm_lines(&self) -> impl Iterator<Item = String> {
        self.conf.lines.iter().map(ToString::to_string)
    }

    /// The least share of `RealMemory` that a node of `group` must report, in percent.
    pub(crate) fn register_percent_of(&self, group: &Group) -> f64 {
        let default = if group.cloud { 90.0 } else { 100.0 };
        if self.trusts_configuration { 0.0 } else { self.register_percent.unwrap_or(default) }
    }

    /// Where to point when a setting is absent.
    pub(crate) fn top(&self) -> Location {
        Location { file: self.path.clone(), line: 1 }
    }
}
