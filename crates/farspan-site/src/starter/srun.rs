//! Slurm's srun.

use farspan_plan::{Plan, hostlist};

use super::{Agents, Identity, SAME_PATH, Start, Starter, advice, identity_value};
use crate::{Command, Result, Surroundings};

pub struct Srun {
    pub program: String,
}

impl Srun {
    /// A step that waits for no other, and has all of the job's CPUs and memory on its nodes.
    /// `-c` is left out because it fails on an uneven allocation.
    fn step(&self, site: &dyn Surroundings, agents: &Agents, tasks: usize) -> Result<Command> {
        agents.require("Slurm", &self.program)?;
        Ok(agents
            .mend(site, Command::new(&self.program))
            .option("ntasks", Some(tasks))
            .args(["--overlap", "--whole", "--mem=0", "--export=ALL", "--input=none"])
            // The caller's directory may be missing on a node, which is for its agent to say.
            .args(["--chdir=/", "--job-name=farspan"]))
    }
}

impl Starter for Srun {
    fn describe(&self) -> String {
        self.program.clone()
    }

    fn start(&self, site: &dyn Surroundings, agents: &Agents) -> Result<Vec<Start>> {
        let some = agents.hosts.len() < agents.allocation.nodes.len();
        let command = self
            .step(site, agents, agents.hosts.len())?
            .option("nodes", Some(agents.hosts.len()))
            .option("nodelist", some.then(|| hostlist::compress(agents.hosts)))
            .args(["--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none"])
            // A pool outlives the loss of a node or an agent.
            .args(["--no-kill", "--kill-on-bad-exit=0", "--wait=0"])
            .args(agents.extra_args)
            .args(agents.argv);
        Ok(vec![Start { command, host: None }])
    }

    fn start_ranks(
        &self,
        site: &dyn Surroundings,
        agents: &Agents,
        plan: &Plan,
    ) -> Result<Command> {
        let hosts = plan
            .nodes
            .iter()
            .flat_map(|node| node.ranks.iter().map(|_| format!("{}\n", node.share.name)));
        let file = agents.directory.join("hosts");
        let mut command = self
            .step(site, agents, plan.size() as usize)?
            .set("SLURM_HOSTFILE", file.display())
            .args(["--distribution=arbitrary", "--overcommit", "--cpu-bind=none"])
            .args(agents.extra_args)
            .args(agents.argv);
        command.files.push((file, hosts.collect::<String>().into_bytes()));
        Ok(command)
    }

    fn rank_of(&self, identity: &Identity) -> Option<u32> {
        identity_value(identity, "SLURM_PROCID")?.parse().ok()
    }

    fn failed_host(&self, said: &str) -> Option<String> {
        let host = |line: &str| {
            Some(line.strip_prefix("srun: error: ")?.split_once(": task")?.0.to_string())
        };
        // When a launch fails on one node, the tasks of the others are killed.
        let launch = |line: &str| {
            Some(line.split_once(" failed on node ")?.1.split_once(':')?.0.to_string())
        };
        said.lines().find_map(launch).or_else(|| said.lines().find_map(host))
    }

    fn explain(&self, said: &str) -> Option<String> {
        let clash = "a flag or a variable from the site conflicts with the job; look at `starter_args`, and at any wrapper of srun";
        let known = [
            ("Unable to satisfy cpu bind request", clash),
            ("are mutually exclusive", clash),
            ("set by two different environment variables", clash),
            (
                "step creation",
                "Slurm has not let the step start; `squeue --steps` shows what holds the nodes",
            ),
            ("has expired", "the job has ended; leave its shell and ask for a new one"),
            ("Invalid job id", "the job has ended; leave its shell, or unset SLURM_JOB_ID"),
            // A task that cannot be run exits with the error's number, and 2 is "no such file".
            ("Exited with exit code 2\n", SAME_PATH),
            ("unrecognized option '--overlap'", "Farspan needs Slurm 20.11 or later"),
            ("execve()", SAME_PATH),
        ];
        advice(said, &known)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_to_blame_is_the_one_whose_launch_failed() {
        let srun = Srun { program: "srun".into() };
        let killed = "srun: error: a1: task 0: Killed\n";
        let refused = "srun: error: Task launch for StepId=3.0 failed on node a2: Unable to bind\n";
        assert_eq!(srun.failed_host(killed).unwrap(), "a1");
        assert_eq!(srun.failed_host(&[killed, refused].concat()).unwrap(), "a2");
        assert_eq!(srun.failed_host("srun: Job 3 step creation temporarily disabled\n"), None);
    }
}
