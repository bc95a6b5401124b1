//! PBS's task manager, through `pbsdsh` or `pbs_tmrsh`, once per host.
//!
//! Neither passes on the environment or the standard streams, so the ticket is in a file. `pbsdsh`
//! exits with 0 whatever became of its task, and with one run per host that does not matter: a
//! run that ends before its agent has reported has failed.

use std::collections::HashMap;

use super::{Agents, Delivery, Start, Starter};
use crate::scheduler::slots;
use crate::{Command, Result, Surroundings};

pub struct TaskManager {
    pub program: String,
    /// Whether it takes a host's name, as `pbs_tmrsh` does, or a line of the node file.
    pub by_name: bool,
}

impl Starter for TaskManager {
    fn describe(&self) -> String {
        self.program.clone()
    }

    fn delivery(&self) -> Delivery {
        Delivery::File
    }

    fn forwards_environment(&self) -> bool {
        false
    }

    fn start(&self, site: &dyn Surroundings, agents: &Agents) -> Result<Vec<Start>> {
        agents.require("pbs", &self.program)?;
        let lines = match agents.allocation.job {
            Some(_) => slots::read_file(site, "PBS_NODEFILE")?,
            None => agents.hosts.to_vec(),
        };
        let first_line: HashMap<&String, usize> =
            lines.iter().enumerate().rev().map(|(line, host)| (host, line)).collect();
        let start = |host: &String| {
            let command = Command::new(&self.program).args(agents.extra_args);
            let command = match self.by_name {
                true => command.arg(host),
                false => command.args(["-n", &first_line[host].to_string(), "--"]),
            };
            Start { command: command.args(agents.argv), host: Some(host.clone()) }
        };
        Ok(agents.hosts.iter().map(start).collect())
    }

    fn explain(&self, said: &str) -> Option<String> {
        let outside = ["not executing under PBS", "tm_init", "PBS jobid not in environment"];
        Some(
            match said {
                _ if outside.iter().any(|sign| said.contains(sign)) => {
                    "it works only in a process that PBS started, not after ssh; use --starter ssh"
                }
                _ if said.contains("exit status 254") => {
                    "the farspan program must be at the same path on every node"
                }
                _ => "what the agent said is in the PBS job's output file",
            }
            .into(),
        )
    }
}
