//! LSF's blaunch.

use super::{Agents, Start, Starter};
use crate::{Command, Result, Surroundings};

pub struct Blaunch {
    pub program: String,
}

/// The longest list of hosts that goes on the command line.
const LISTED: usize = 4000;

impl Starter for Blaunch {
    fn describe(&self) -> String {
        self.program.clone()
    }

    fn start(&self, _site: &dyn Surroundings, agents: &Agents) -> Result<Vec<Start>> {
        agents.require("LSF", &self.program)?;
        // With no hosts named it starts a task for every slot.
        let (hosts, file) = (agents.hosts.join(" "), agents.directory.join("hosts"));
        let mut command =
            Command::new(&self.program).args(["-n", "-no-shell"]).args(agents.extra_args);
        if hosts.len() <= LISTED {
            command = command.args(["-z", &hosts]);
        } else {
            command.files.push((file.clone(), (agents.hosts.join("\n") + "\n").into_bytes()));
            command = command.arg("-u").arg(file);
        }
        Ok(vec![Start { command: command.args(agents.argv), host: None }])
    }
}
