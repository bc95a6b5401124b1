//! A rank's environment: the caller's, then what the starter set for the node, then Farspan's.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ffi::{CString, OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use farspan_host::Gpus;
use farspan_plan::{RankPlan, Size, hostlist};
use farspan_site::scheduler::{self, RankFacts};
use farspan_site::starter::TICKET_VARIABLE;
use farspan_site::variables::{
    describes_node, is_inherited_wire_up, is_schedulers_default, is_starters_wire_up, names_job,
};
use rustix::process::{Resource, Rlimit};

use super::program::Job;
use super::wire_up;
use crate::protocol::{Hello, Welcome};
use crate::{Environment, template};

/// Lists the variables that Farspan gave a rank as defaults, so that a step started from that
/// rank does not take them for the user's own.
const DEFAULTED: &str = "FARSPAN_DEFAULTED";

/// What is the same for every step on a node.
pub struct NodeFacts {
    pub welcome: Welcome,
    /// The limit that ranks get, whatever the agent has raised its own to.
    pub open_files: Rlimit,
    gpus: Gpus,
    guest: bool,
    from_starter: Environment,
}

impl NodeFacts {
    pub fn new(hello: &Hello) -> Self {
        Self {
            welcome: Welcome::default(),
            open_files: rustix::process::getrlimit(Resource::Nofile),
            gpus: hello.resources.gpus.clone(),
            guest: hello.guest_of.is_some(),
            from_starter: Environment::default(),
        }
    }

    /// Whether srun has started this agent for one rank, and has given it no PMI of any kind.
    pub fn is_isolated_guest(&self) -> bool {
        let wired = |(name, _): (&OsStr, _)| is_inherited_wire_up(name.as_bytes());
        self.guest
            && self.welcome.scheduler.as_deref() == Some("slurm")
            && !self.from_starter.iter().any(wired)
    }

    /// Whether ranks get Farspan's PMI, and not their starter's.
    pub fn serves_pmi(&self) -> bool {
        !self.guest || self.is_isolated_guest()
    }

    pub fn learn(&mut self, mut welcome: Welcome) {
        let forwarded = welcome.starter_environment.take();
        let forwarded: Option<HashMap<_, _>> =
            forwarded.as_ref().map(|environment| environment.iter().collect());
        let from_starter = |(name, value): &(OsString, OsString)| {
            let bytes = name.as_bytes();
            // These say how the agents' own step was asked for.
            let agents_own = [
                "SLURM_MEM_PER_NODE",
                "SLURM_CPU_BIND",
                "SLURM_JOB_NAME",
                "SLURM_DISTRIBUTION",
                "SLURM_OOM_KILL_STEP",
            ];
            let changed = forwarded
                .as_ref()
                .map(|forwarded| forwarded.get(name.as_os_str()) != Some(&value.as_os_str()));
            match is_starters_wire_up(bytes) {
                true => self.guest,
                false if name == TICKET_VARIABLE || name == "_" || name == "SHLVL" => false,
                false if name == "OMP_NUM_THREADS" => false,
                false if agents_own.iter().any(|own| bytes.starts_with(own.as_bytes())) => false,
                false => changed.unwrap_or(describes_node(bytes)) || names_job(bytes),
            }
        };
        self.from_starter = std::env::vars_os().filter(from_starter).collect();
        self.welcome = welcome;
    }
}

/// The variables that keep GASNet and Chapel within a node's budget, given also the `least` of any
/// node. Left alone, they size themselves from the whole node, whatever the job has of it.
pub fn segment_sizes(budget: Size, least: Size) -> [(&'static str, String); 3] {
    // A segment is only part of a program, and they must match across nodes. The network's own
    // buffers take about 240 MiB, however small the job.
    let rest = (least.floor_mib() - least.share(85, 100).floor_mib()).max(256);
    // Chapel reads "1.5G" as one byte, so sizes are whole MiB.
    let segment = (least.floor_mib() - rest.min(least.floor_mib() * 3 / 4)).max(1);
    [
        ("GASNET_PHYSMEM_MAX", format!("{}M", budget.floor_mib().max(1))),
        ("GASNET_MAX_SEGSIZE", format!("{segment}MB/H")),
        ("CHPL_RT_MAX_HEAP_SIZE", format!("{segment}M")),
    ]
}

type Text<'a> = Cow<'a, OsStr>;

/// The variables of one rank.
#[derive(Default)]
pub struct Variables<'a>(BTreeMap<Text<'a>, Text<'a>>);

impl<'a> Variables<'a> {
    /// Only the variables that placeholders stand for, of the job's rank number `index` here.
    pub fn placeholders(job: &Job, index: usize, facts: &NodeFacts) -> Self {
        let mut variables = Self::default();
        variables.describe_rank(job, index, facts);
        variables
    }

    /// The whole environment of the job's rank number `index` on this node.
    pub fn of_rank(job: &'a Job, index: usize, facts: &'a NodeFacts, pmi: RawFd) -> Self {
        let (spec, plan) = (&job.launch.spec, &job.launch.ranks[index]);
        let defaulted = spec.environment.get(DEFAULTED).unwrap_or_default().as_bytes();
        let ncpus = spec.environment.get("NCPUS").map(OsStr::as_bytes);
        let stale = |entry: (&OsStr, &OsStr)| {
            let (name, value) = (entry.0.as_bytes(), entry.1.as_bytes());
            let is_default = |listed: &[u8]| {
                listed.strip_prefix(name).and_then(|rest| rest.strip_prefix(b"=")) == Some(value)
            };
            is_inherited_wire_up(name)
                || is_schedulers_default(name, value, ncpus)
                || name.starts_with(b"SLURM_CPU_BIND")
                || defaulted.split(|&byte| byte == b' ').any(is_default)
        };
        let mut variables = Self::default();
        variables.extend(
            spec.environment.iter().filter(|&entry| !stale(entry)).chain(facts.from_starter.iter()),
        );
        variables.describe_rank(job, index, facts);
        variables.set(DEFAULTED, "");
        variables.default_sizes(job, plan);
        if facts.serves_pmi() {
            wire_up::describe(&mut variables, job, index, facts, pmi);
        }
        if spec.mask_gpus
            && spec.shape.bind != farspan_plan::Bind::None
            && !facts.gpus.devices.is_empty()
        {
            variables.mask_gpus(&facts.gpus, plan);
        }
        for (name, value) in &spec.derived {
            let value = variables.fill(value.as_ref());
            variables.0.insert(Cow::Borrowed(name.as_ref()), value.into());
        }
        variables.extend(spec.overrides.iter());
        variables
    }

    fn extend(&mut self, entries: impl Iterator<Item = (&'a OsStr, &'a OsStr)>) {
        self.0.extend(entries.map(|(name, value)| (name.into(), value.into())));
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.0.insert(OsString::from(name).into(), OsString::from(value.to_string()).into());
    }

    /// Sets a variable that other programs also read, and that a step started from this rank drops.
    pub fn set_for_step(&mut self, name: &str, value: &str) {
        self.set(name, value);
        let listed = self.0.get_mut(OsStr::new(DEFAULTED));
        listed.into_iter().for_each(|listed| listed.to_mut().push(format!("{name}={value} ")));
    }

    /// The same, unless the user has set it.
    pub fn set_default(&mut self, name: &str, value: &str) {
        if self.get(name).is_none() {
            self.set_for_step(name, value);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.0.iter().map(|(name, value)| (name.as_ref(), value.as_ref()))
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(AsRef::as_ref)
    }

    /// Fills in the placeholders of a template.
    pub fn fill(&self, text: &OsStr) -> OsString {
        template::fill(text, |name| {
            self.get(&format!("FARSPAN_{}", name.to_ascii_uppercase())).map(OsString::from)
        })
    }

    /// The environment in the form that `execve` takes, for a rank that starts in `directory`.
    pub fn entries(&self, directory: &Path) -> Vec<CString> {
        // The caller's PWD may spell the same directory with the links that the user knows it by.
        let same = |known: &OsStr| {
            known == directory
                || Path::new(known).canonicalize().is_ok_and(|known| known == directory)
        };
        let entry = |(name, value): (&Text, &Text)| {
            let value = if name.as_bytes() == b"PWD" && !same(value) {
                directory.as_os_str()
            } else {
                value
            };
            CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()).ok()
        };
        self.0.iter().filter_map(entry).collect()
    }

    fn describe_rank(&mut self, job: &Job, index: usize, facts: &NodeFacts) {
        let (launch, welcome, plan) = (&job.launch, &facts.welcome, &job.launch.ranks[index]);
        let counts = hostlist::expand_counts(&launch.counts).unwrap_or_default();
        let local_rank = plan.rank - counts[..launch.node_rank as usize].iter().sum::<u32>();
        self.set("FARSPAN_RANK", plan.rank);
        self.set("FARSPAN_SIZE", counts.iter().sum::<u32>());
        self.set("FARSPAN_LOCAL_RANK", local_rank);
        self.set("FARSPAN_LOCAL_SIZE", counts[launch.node_rank as usize]);
        self.set("FARSPAN_NODE_RANK", launch.node_rank);
        self.set("FARSPAN_NODES", counts.len());
        for (name, values) in &launch.spec.node_values {
            if let Some((_, value)) = values.iter().find(|(host, _)| *host == welcome.host) {
                self.set(&format!("FARSPAN_{}", name.to_ascii_uppercase()), value);
            }
        }
        self.set("FARSPAN_HOST", &welcome.host);
        self.set("FARSPAN_ADDR", &welcome.address);
        self.set("FARSPAN_HEAD_ADDR", &launch.head_address);
        self.set("FARSPAN_HEAD_PORT", job.head_port);
        self.set("FARSPAN_CPUS", plan.cpus.len());
        self.set("FARSPAN_MEMORY", plan.memory.0);
        self.set("FARSPAN_POOL", &welcome.pool);
        self.set("FARSPAN_STEP", format!("{}.{}", welcome.id, launch.step));
        self.set("FARSPAN_RESTARTS", welcome.restarts);
        for (number, port) in job.ports[index].iter().enumerate() {
            self.set(&format!("FARSPAN_PORT_{number}"), port);
        }
        // In direct mode the starter's own per-task variables are the rank's already.
        let Some(scheduler) =
            welcome.scheduler.as_deref().and_then(scheduler::named).filter(|_| !facts.guest)
        else {
            return;
        };
        let (rank, node_rank, cpus) = (plan.rank, launch.node_rank, plan.cpus.len() as u32);
        let rank = RankFacts {
            rank,
            local_rank,
            node_rank,
            ranks_per_node: &counts,
            hosts: &launch.hosts,
            cpus,
        };
        for (name, value) in scheduler.describe_rank(&rank) {
            match value {
                Some(value) => self.set(name, value),
                None => drop(self.0.remove(OsStr::new(name))),
            }
        }
    }

    fn default_sizes(&mut self, job: &Job, plan: &RankPlan) {
        self.set_default("OMP_NUM_THREADS", &plan.cpus.len().to_string());
        for (name, value) in segment_sizes(job.launch.node_memory, job.launch.least_node_memory) {
            self.set_default(name, &value);
        }
    }

    fn mask_gpus(&mut self, gpus: &Gpus, plan: &RankPlan) {
        self.set(&gpus.variable, plan.gpus.join(","));
        if gpus.variable == "CUDA_VISIBLE_DEVICES" {
            // The numbers are in bus order, and CUDA's own is fastest first.
            if self.get("CUDA_DEVICE_ORDER").is_none() {
                self.set("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
            }
        } else {
            // HIP would apply these on top of the mask, to numbers that have changed.
            for layered in ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"] {
                self.0.remove(OsStr::new(layered));
            }
        }
    }
}
