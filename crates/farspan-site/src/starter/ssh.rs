//! OpenSSH, once per host. Its streams are the agent's connection, so no port need be open.

use super::{Agents, Delivery, SAME_PATH, Start, Starter, advice};
use crate::{Command, Result, Surroundings, quote};

pub struct Ssh {
    pub program: String,
}

/// sshd answers these probes itself, so a cut link is noticed in 15 s and a suspended job is not
/// mistaken for one. Nobody can answer a prompt, and a shared connection would not be probed.
const OPTIONS: &[&str] = &[
    "BatchMode=yes",
    "ServerAliveInterval=3",
    "ServerAliveCountMax=4",
    "ConnectTimeout=20",
    "ControlPath=none",
];

impl Starter for Ssh {
    fn describe(&self) -> String {
        self.program.clone()
    }

    fn delivery(&self) -> Delivery {
        Delivery::Streams
    }

    fn start(&self, _site: &dyn Surroundings, agents: &Agents) -> Result<Vec<Start>> {
        let start = |host: &String| {
            // For each option ssh keeps the first value, so the site's come first.
            let command = Command::new(&self.program)
                .args(agents.extra_args)
                .args(OPTIONS.iter().flat_map(|option| ["-o", option]))
                .args(["-T", "-x", host, "exec"])
                .arg(quote(agents.argv));
            Start { command, host: Some(host.clone()) }
        };
        Ok(agents.hosts.iter().map(start).collect())
    }

    fn explain(&self, said: &str) -> Option<String> {
        let known = [
            (
                "Host key verification failed",
                "run ssh to that host once by hand, to check and accept its key",
            ),
            (
                "Permission denied (",
                "ssh must work without a prompt: install a key with ssh-copy-id",
            ),
            ("Could not resolve hostname", "check the host's name"),
            ("No such file", SAME_PATH),
            ("not found", SAME_PATH),
        ];
        advice(said, &known)
    }
}
