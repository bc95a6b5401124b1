//! Schedulers: who hands out nodes. A new one is one module and one entry in [`ALL`].

mod capacity;
mod lsf;
pub(crate) mod pbs;
pub(crate) mod slots;
mod slurm;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use farspan_plan::{Allocation, Request};

use crate::{Array, Command, Reply, Result, Surroundings};

/// Every scheduler, in the order in which they are looked for.
pub const ALL: &[&dyn Scheduler] = &[&slurm::Slurm, &pbs::Pbs, &lsf::Lsf];

/// The scheduler with this name.
pub fn named(name: &str) -> Option<&'static dyn Scheduler> {
    ALL.iter().copied().find(|scheduler| scheduler.name().eq_ignore_ascii_case(name))
}

/// The scheduler whose job this is, or else the first one that is set up here; and the evidence.
pub fn detect(site: &dyn Surroundings) -> Option<(&'static dyn Scheduler, String)> {
    let inside = |scheduler: &&'static dyn Scheduler| {
        Some((*scheduler, format!("this is inside job {}", scheduler.current_job(site)?.id)))
    };
    let installed =
        |scheduler: &&'static dyn Scheduler| Some((*scheduler, scheduler.installed(site)?));
    ALL.iter().find_map(inside).or_else(|| ALL.iter().find_map(installed))
}

/// The job that this process is part of.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CurrentJob {
    /// Its id; for an element of an array, as [`Scheduler::element_id`] writes it.
    pub id: String,
    /// Its [number](Scheduler::element_number) in an array.
    pub index: Option<u32>,
}

/// A batch job to queue.
#[derive(Debug, Clone)]
pub struct Submission<'a> {
    /// What it needs. What is not set is left to the script's directives and the site's defaults.
    pub request: &'a Request,
    /// The script, which holds no text of the user's except their own directives.
    pub script: &'a [u8],
    /// A private directory that the nodes share, for the script and the scheduler's own output.
    pub directory: &'a Path,
    /// Jobs that must have succeeded first.
    pub after_ok: &'a [String],
    /// Jobs that must have ended first.
    pub after_any: &'a [String],
    /// Its indices, if it is an array.
    pub array: Option<&'a Array>,
    /// Whether it may put itself back in the queue.
    pub requeues: bool,
}

/// The name, in [`Submission::directory`], of the file that takes the scheduler's own output.
pub const SCHEDULER_OUTPUT: &str = "scheduler.out";

/// What a scheduler says of a job.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum JobState {
    /// It is waiting.
    Queued {
        /// Why, in the scheduler's words.
        reason: String,
        /// When the scheduler expects it to start.
        start: Option<String>,
        /// Whether the reason is one that waiting does not cure.
        hopeless: bool,
    },
    /// It has its nodes, and may be suspended.
    Running,
    /// It has ended or is being ended.
    Ended {
        /// How.
        ending: Ending,
        /// The scheduler's own word for that.
        words: String,
    },
    /// The scheduler answered, and does not know the job.
    Forgotten,
}

impl JobState {
    /// An array is as alive as any of its elements. With none, it is forgotten.
    fn liveliest(states: Vec<Self>) -> Self {
        let order = |state: &Self| match state {
            Self::Running => 0,
            Self::Queued { .. } => 1,
            _ => 2,
        };
        states.into_iter().min_by_key(order).unwrap_or(Self::Forgotten)
    }
}

/// How a scheduler says that a job ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Its script ended by itself.
    Finished,
    /// Somebody cancelled it, or another job preempted it.
    Cancelled,
    /// It reached its time limit.
    TimeLimit,
    /// It exceeded its memory.
    OutOfMemory,
    /// A node or the scheduler failed.
    Broken,
}

/// Where one rank stands in its step.
#[derive(Debug, Clone, Copy)]
pub struct RankFacts<'a> {
    /// Its number.
    pub rank: u32,
    /// Its number among the ranks of its node.
    pub local_rank: u32,
    /// Its node's number in the step.
    pub node_rank: u32,
    /// The number of ranks on each node of the step.
    pub ranks_per_node: &'a [u32],
    /// The step's nodes, as a host list.
    pub hosts: &'a str,
    /// Its number of CPUs.
    pub cpus: u32,
}

/// A batch system.
pub trait Scheduler: Sync {
    /// The name that `--scheduler` takes.
    fn name(&self) -> &'static str;

    /// The evidence that jobs can be submitted from here, if there is any. Runs nothing.
    fn installed(&self, site: &dyn Surroundings) -> Option<String>;

    /// The product and its release, by its own word.
    fn version(&self, site: &dyn Surroundings) -> Option<String>;

    /// The job that this process is in, by its variables.
    fn current_job(&self, site: &dyn Surroundings) -> Option<CurrentJob>;

    /// What the current job has, from its variables and files. It is asked only if they are gone.
    fn allocation(&self, site: &dyn Surroundings) -> Result<Allocation>;

    /// Corrects an allocation's memory, GPUs, tasks and time by asking the scheduler. This may run
    /// while the agents start, so it must not change the nodes. A failed query changes nothing.
    fn refine(&self, _site: &dyn Surroundings, _allocation: &mut Allocation) {}

    /// Whether the starter must wait for [`refine`](Self::refine), instead of running beside it.
    fn starter_needs_refining(&self, _site: &dyn Surroundings) -> bool {
        false
    }

    /// A private file in which to keep what [`refine`](Self::refine) found, for the job's next
    /// launch. `shared` is one that all of the user's jobs on this machine have.
    fn notebook(&self, _site: &dyn Surroundings, _shared: &Path) -> Option<PathBuf> {
        None
    }

    /// The starter to use inside a job, by a name that [`crate::starter::named`] takes.
    fn default_starter(&self, site: &dyn Surroundings) -> String;

    /// Mends the environment of a command that starts processes inside the current job, so that
    /// it gets the whole job whatever an outer step has left in the variables.
    fn mend(
        &self,
        _site: &dyn Surroundings,
        _allocation: &Allocation,
        command: Command,
    ) -> Command {
        command
    }

    /// The scheduler's per-task variables, as they should read in a rank. `None` removes one.
    fn describe_rank(&self, _rank: &RankFacts) -> Vec<(&'static str, Option<String>)> {
        Vec::new()
    }

    /// A command that waits for nodes, runs `holder` here with the job's variables and its own
    /// standard streams, and gives the nodes back when that ends or when it gets SIGTERM or
    /// SIGHUP. Where there is none, nodes are borrowed through a batch job.
    fn allocate(&self, _request: &Request, _holder: &[OsString]) -> Option<Command> {
        None
    }

    /// The job's id, in what the command from [`allocate`](Self::allocate) has said so far.
    fn pending_id(&self, _said: &str) -> Option<String> {
        None
    }

    /// Why the cluster cannot hold a request that was refused, with both numbers, if that is known.
    fn explain_refusal(&self, _site: &dyn Surroundings, _request: &Request) -> Option<String> {
        None
    }

    /// What starts a directive in a batch script, such as `#SBATCH`.
    fn directive(&self) -> &'static str;

    /// The command that queues a batch job. The job must get the caller's environment or none.
    fn submit(&self, site: &dyn Surroundings, submission: &Submission) -> Result<Command>;

    /// The new job's id, or the refusal in the scheduler's own words. Never a guess.
    fn submitted_id(&self, reply: &Reply) -> Result<String>;

    /// The scheduler's own number for an element, where it cannot take the array as it is written.
    fn element_number(&self, _array: &Array, index: u32) -> u32 {
        index
    }

    /// The id of one element of the array `id`, by its [number](Self::element_number).
    fn element_id(&self, id: &str, index: u32) -> String;

    /// Asks after a job. An error means only that the query failed.
    fn state(&self, site: &dyn Surroundings, id: &str) -> Result<JobState>;

    /// Ends a job. One that has already ended is not an error.
    fn cancel(&self, site: &dyn Surroundings, id: &str) -> Result<()>;

    /// Sends a signal, named like `USR1`, to a batch job's script.
    fn signal(&self, site: &dyn Surroundings, id: &str, signal: &str) -> Result<()>;

    /// Puts a running batch job back in the queue or, where its owner may not, queues `again` in
    /// its place. Gives the id that the scheduler now has for it.
    fn requeue(&self, site: &dyn Surroundings, id: &str, again: &Submission) -> Result<String>;

    /// Makes the jobs that wait for `old` wait for `new`, which was queued in its place.
    fn move_dependents(&self, _site: &dyn Surroundings, _old: &str, _new: &str) -> Result<()> {
        Ok(())
    }
}
