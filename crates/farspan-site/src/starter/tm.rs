//! PBS's task manager, through `pbsdsh` or `pbs_tmrsh`, once per host.
//!
//! Neither passes on the environment or the standard streams, so the ticket is in a file. `pbsdsh`
//! exits with 0 whatever became of its task, and with one run per host that does not matter: a
//! run that ends before its agent has reported has failed.

use std::collections::HashMap;

use super::{Agents, Delivery, SAME_PATH, Start, Starter, advice};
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

    fn start(&self, site: &dyn Surroundings, agents: &Agents) -> Result<Vec<Start>> {
        agents.require("PBS", &self.program)?;
        let lines = match agents.allocation.job {
            Some(_) if !self.by_name => slots::read_file(site, "PBS_NODEFILE")?,
            _ => agents.hosts.to_vec(),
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
        let outside =
            "it works only in a process that PBS started, not after ssh; use --starter ssh";
        let known = [
            ("not executing under PBS", outside),
            ("tm_init", outside),
            ("PBS jobid not in environment", outside),
            ("exit status 254", SAME_PATH),
        ];
        // pbs_tmrsh says nothing, and exits as its task did.
        let silent =
            if self.by_name { format!("; status 254 means that {SAME_PATH}") } else { "".into() };
        advice(said, &known)
            .or(Some(format!("what the agent said is in the PBS job's output file{silent}")))
    }
}
