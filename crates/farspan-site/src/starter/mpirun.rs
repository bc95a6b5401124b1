//! The programs called mpirun and mpiexec. They share no flag for "one per node, unbound", and
//! Hydra accepts Open MPI's and ignores them, so the flavour is read from `--version` first.

use farspan_plan::Plan;

use super::{Agents, Identity, Start, Starter, TICKET_VARIABLE, identity_value};
use crate::{Command, Error, Result, Surroundings};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Flavour {
    OpenMpi4,
    OpenMpi5,
    Spectrum,
    Hydra,
    Intel,
    Pals,
}

pub struct Mpirun {
    program: String,
    flavour: Flavour,
    product: String,
}

/// The flavour, and the product with its version.
fn read_banner(banner: &str) -> Option<(Flavour, String)> {
    let after = |sign: &str| banner.split_once(sign)?.1.split_whitespace().next();
    let (flavour, product, version) = if banner.contains("IBM Spectrum MPI") {
        (Flavour::Spectrum, "Spectrum MPI", after("IBM Spectrum MPI)"))
    } else if banner.contains("Intel(R) MPI") {
        (Flavour::Intel, "Intel MPI", after("Version"))
    } else if banner.contains("HYDRA build details") {
        (Flavour::Hydra, "MPICH Hydra", after("Version:"))
    } else if let Some(version) = after("(Open MPI)").or(after("(OpenRTE)")) {
        let major: u32 = version.split('.').next()?.parse().ok()?;
        (if major < 5 { Flavour::OpenMpi4 } else { Flavour::OpenMpi5 }, "Open MPI", Some(version))
    } else if let Some(version) = after("(PRRTE)") {
        (Flavour::OpenMpi5, "PRRTE", Some(version))
    } else {
        let version = after("mpiexec version").filter(|_| banner.contains(" revision "))?;
        (Flavour::Pals, "Cray PALS", Some(version))
    };
    let update = after(" Update ").map(|update| format!(".{update}")).unwrap_or_default();
    Some((flavour, format!("{product} {}{update}", version.unwrap_or_default()).trim().into()))
}

impl Mpirun {
    pub fn identify(site: &dyn Surroundings, program: String) -> Result<Self> {
        let reply = site.ask(&Command::new(&program).arg("--version"))?;
        let (flavour, product) = read_banner(&format!("{}\n{}", reply.stdout, reply.stderr)).ok_or(Error(format!(
            "{program} is not Open MPI, MPICH, Intel MPI, Spectrum MPI or PALS, so its flags are unknown; \
             use another --starter. `{program} --version` said:{}",
            reply.words()
        )))?;
        Ok(Self { program, flavour, product })
    }

    /// Places `counts[i]` unbound agents on `agents.hosts[i]`, numbered host by host.
    fn command(&self, site: &dyn Surroundings, agents: &Agents, counts: &[usize]) -> Command {
        let total = counts.iter().sum::<usize>().to_string();
        let one_each = counts.iter().all(|&count| count == 1);
        let slots = agents.hosts.iter().zip(counts).map(|(host, count)| format!("{host}:{count}"));
        let slots = slots.collect::<Vec<_>>().join(",");
        let mut command = agents.mend(site, Command::new(&self.program));
        command = match self.flavour {
            Flavour::OpenMpi4 | Flavour::OpenMpi5 | Flavour::Spectrum => {
                let mapping = if one_each { "ppr:1:node" } else { "slot" };
                // Otherwise the agent beside mpirun stays in the caller's step, with its one CPU.
                let own_step =
                    match (self.flavour, agents.scheduler.map(|scheduler| scheduler.name())) {
                        (Flavour::OpenMpi5, Some("slurm")) => {
                            vec!["--prtemca", "ras_base_launch_orted_on_hn", "1"]
                        }
                        (_, Some("slurm")) => vec!["--mca", "ras_base_launch_orted_on_hn", "1"],
                        _ => Vec::new(),
                    };
                command
                    .args([
                        "-np",
                        &total,
                        "--host",
                        &slots,
                        "--map-by",
                        mapping,
                        "--bind-to",
                        "none",
                    ])
                    .args(["-x", TICKET_VARIABLE, "--stdin", "none", "--wdir", "/"])
                    .args(own_step)
                    .set("OMPI_ALLOW_RUN_AS_ROOT", 1)
                    .set("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", 1)
            }
            Flavour::Hydra => {
                command.args(["-n", &total, "-hosts", &slots, "-bind-to", "none", "-wdir", "/"])
            }
            Flavour::Intel => {
                let file = agents.directory.join("machines");
                command.files.push((file.clone(), (slots.replace(',', "\n") + "\n").into_bytes()));
                command
                    .args(["-n", &total, "-wdir", "/", "-machinefile"])
                    .arg(file)
                    .set("I_MPI_PIN", 0)
                    .set("I_MPI_JOB_RESPECT_PROCESS_PLACEMENT", 0)
            }
            Flavour::Pals => {
                command = command.args(["-n", &total, "--cpu-bind", "none"]);
                if counts.iter().all(|&count| count == counts[0]) {
                    command.args([
                        "--ppn",
                        &counts[0].to_string(),
                        "--hosts",
                        &agents.hosts.join(","),
                    ])
                } else {
                    let lines = agents.hosts.iter().zip(counts);
                    let lines: String =
                        lines.map(|(host, &count)| format!("{host}\n").repeat(count)).collect();
                    let file = agents.directory.join("hosts");
                    command.files.push((file.clone(), lines.into_bytes()));
                    command.arg("--hostfile").arg(file)
                }
            }
        };
        command.args(agents.extra_args).args(agents.argv)
    }
}

impl Starter for Mpirun {
    fn describe(&self) -> String {
        format!("{} ({})", self.program, self.product)
    }

    fn forwards_environment(&self) -> bool {
        // Open MPI's does so under a scheduler, but not over ssh.
        matches!(self.flavour, Flavour::Hydra | Flavour::Intel | Flavour::Pals)
    }

    fn start(&self, site: &dyn Surroundings, agents: &Agents) -> Result<Vec<Start>> {
        Ok(vec![Start {
            command: self.command(site, agents, &vec![1; agents.hosts.len()]),
            host: None,
        }])
    }

    fn start_ranks(
        &self,
        site: &dyn Surroundings,
        agents: &Agents,
        plan: &Plan,
    ) -> Result<Command> {
        let counts: Vec<usize> = plan.nodes.iter().map(|node| node.ranks.len()).collect();
        Ok(self.command(site, agents, &counts))
    }

    fn rank_of(&self, identity: &Identity) -> Option<u32> {
        let variable = match self.flavour {
            Flavour::OpenMpi4 | Flavour::OpenMpi5 | Flavour::Spectrum => "OMPI_COMM_WORLD_RANK",
            Flavour::Hydra | Flavour::Intel => "PMI_RANK",
            Flavour::Pals => "PALS_RANKID",
        };
        identity_value(identity, variable)?.parse().ok()
    }

    fn failed_host(&self, said: &str) -> Option<String> {
        // PALS names the first to fail first; the rest are those that it then stopped.
        let host = |line: &str| {
            let (host, news) = line.split_once(": rank ")?;
            (news.contains(" exited with code ") || news.contains(" died from signal "))
                .then(|| host.into())
        };
        said.lines().find_map(host).filter(|_| self.flavour == Flavour::Pals)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_flavour_is_known_by_its_banner() {
        for (banner, flavour, product) in [
            ("mpirun.openmpi (OpenRTE) 4.0.3\n", Flavour::OpenMpi4, "Open MPI 4.0.3"),
            ("mpirun (Open MPI) 5.0.1\n", Flavour::OpenMpi5, "Open MPI 5.0.1"),
            ("mpirun (IBM Spectrum MPI) 10.3\n", Flavour::Spectrum, "Spectrum MPI 10.3"),
            ("HYDRA build details:\n    Version:   4.2.0\n", Flavour::Hydra, "MPICH Hydra 4.2.0"),
            (
                "Intel(R) MPI Library for Linux* OS, Version 2021.9 Build 1",
                Flavour::Intel,
                "Intel MPI 2021.9",
            ),
            ("mpiexec version 1.4.0 revision abc built today", Flavour::Pals, "Cray PALS 1.4.0"),
        ] {
            assert_eq!(read_banner(banner), Some((flavour, product.into())));
        }
        assert_eq!(read_banner("Usage: mpiexec.slurm args executable"), None);
    }
}
