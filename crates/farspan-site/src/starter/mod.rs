//! Starters: who starts Farspan's agents on the nodes. A new one is one module and one arm in
//! [`named`].

mod blaunch;
mod jsrun;
mod mpirun;
mod srun;
mod ssh;
#[cfg(test)]
mod tests;
mod tm;

use std::ffi::OsString;
use std::path::Path;

use farspan_plan::{Allocation, Plan};

use crate::{Command, Error, Result, Scheduler, Surroundings};

/// The variable that carries the ticket under [`Delivery::Variable`]. Its value is secret, so a
/// command may name it but never hold it.
pub const TICKET_VARIABLE: &str = "FARSPAN_TICKET";

const SAME_PATH: &str = "the farspan program must be at the same path on every node";

/// The advice that goes with the first of the `known` signs that is in what a starter has `said`.
fn advice(said: &str, known: &[(&str, &str)]) -> Option<String> {
    known.iter().find(|(sign, _)| said.contains(sign)).map(|(_, advice)| advice.to_string())
}

/// The starter that is run as `program`, which is a command or a path.
pub fn named(site: &dyn Surroundings, program: &str) -> Result<Box<dyn Starter>> {
    let file = program.rsplit('/').next().unwrap_or(program);
    let program = program.to_string();
    match file.split('.').next().unwrap_or(file) {
        "srun" => Ok(Box::new(srun::Srun { program })),
        "ssh" => Ok(Box::new(ssh::Ssh { program })),
        name @ ("pbsdsh" | "pbs_tmrsh") => Ok(Box::new(tm::TaskManager {
            by_name: name == "pbs_tmrsh",
            program: crate::scheduler::pbs::program(site, &program),
        })),
        "blaunch" => Ok(Box::new(blaunch::Blaunch { program })),
        "jsrun" => Ok(Box::new(jsrun::Jsrun { program })),
        "mpirun" | "mpiexec" | "orterun" | "prterun" => {
            Ok(Box::new(mpirun::Mpirun::identify(site, program)?))
        }
        _ => Err(Error(format!(
            "{program:?} is not a starter that Farspan knows: use srun, pbsdsh, pbs_tmrsh, \
             blaunch, jsrun, mpirun, mpiexec or ssh"
        ))),
    }
}

/// How an agent learns where its coordinator is, and the secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// It needs neither: its standard streams are a private connection to the coordinator.
    Streams,
    /// From [`TICKET_VARIABLE`], which is set for the starter.
    Variable,
    /// From a private file on the shared file system, which its arguments name.
    File,
}

/// The agents to start.
#[derive(Clone, Copy)]
pub struct Agents<'a> {
    /// The scheduler whose job this is, if any.
    pub scheduler: Option<&'a dyn Scheduler>,
    /// All that the job has.
    pub allocation: &'a Allocation,
    /// The nodes of the allocation to use, in its order.
    pub hosts: &'a [String],
    /// An agent's command, with an absolute path.
    pub argv: &'a [OsString],
    /// The site's own flags for the starter.
    pub extra_args: &'a [String],
    /// A private directory that the nodes share, for [`Command::files`].
    pub directory: &'a Path,
}

impl Agents<'_> {
    /// Insists on the scheduler that a starter belongs to.
    fn require(&self, scheduler: &str, starter: &str) -> Result<()> {
        if self.scheduler.is_some_and(|ours| ours.name().eq_ignore_ascii_case(scheduler)) {
            return Ok(());
        }
        Err(Error(format!(
            "{starter} starts processes only under {scheduler}; use --starter ssh or mpirun"
        )))
    }

    /// Applies [`Scheduler::mend`].
    fn mend(&self, site: &dyn Surroundings, command: Command) -> Command {
        match self.scheduler {
            Some(scheduler) => scheduler.mend(site, self.allocation, command),
            None => command,
        }
    }
}

/// One run of a starter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Start {
    /// What to run.
    pub command: Command,
    /// The host, if the command starts the agent of that host alone.
    pub host: Option<String>,
}

/// The values of [`crate::variables::IDENTITY`] that an agent found set.
pub type Identity = Vec<(String, String)>;

/// The value of one variable of an [`Identity`].
pub fn identity_value<'a>(identity: &'a Identity, name: &str) -> Option<&'a str> {
    identity.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
}

/// A site's way of starting processes on nodes.
pub trait Starter: Send + Sync {
    /// What it is, such as `mpirun (Open MPI 4.1.4)`.
    fn describe(&self) -> String;

    /// How its agents get their ticket.
    fn delivery(&self) -> Delivery {
        Delivery::Variable
    }

    /// Whether agents get the environment that the starter was run with.
    fn forwards_environment(&self) -> bool {
        self.delivery() == Delivery::Variable
    }

    /// Starts one unbound agent on each host, with all that the job has there.
    fn start(&self, site: &dyn Surroundings, agents: &Agents) -> Result<Vec<Start>>;

    /// For direct mode: starts and binds one agent per rank of `plan`, under the site's own
    /// process manager, while the agents from [`start`](Self::start) go on running.
    fn start_ranks(
        &self,
        _site: &dyn Surroundings,
        _agents: &Agents,
        _plan: &Plan,
    ) -> Result<Command> {
        Err(Error(format!(
            "direct mode needs a starter that numbers ranks, which {} does not; use --starter mpirun",
            self.describe()
        )))
    }

    /// Flags that let [`start_ranks`](Self::start_ranks) use what the `standing` agents hold.
    fn beside(&self, _standing: &[Identity]) -> Vec<String> {
        Vec::new()
    }

    /// The rank that [`start_ranks`](Self::start_ranks) gave an agent.
    fn rank_of(&self, _identity: &Identity) -> Option<u32> {
        None
    }

    /// What its output says about a start that did not happen, and what to do.
    fn explain(&self, said: &str) -> Option<String> {
        advice(said, &[("No such file", SAME_PATH)])
    }

    /// The host on which, by its output, an agent has failed while the starter itself goes on.
    fn failed_host(&self, _said: &str) -> Option<String> {
        None
    }

    /// Ends what killing the starter's process does not. `agents` are those that had reported.
    fn clean_up(&self, _site: &dyn Surroundings, _agents: &[Identity]) {}
}
