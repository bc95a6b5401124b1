//! IBM's jsrun. Its tasks outlive it, and `jslist` does not say whose a step is.

use std::collections::HashMap;
use std::fmt::Write;

use farspan_plan::Plan;

use super::{Agents, Identity, Start, Starter, TICKET_VARIABLE, identity_value};
use crate::{Command, Result, Surroundings};

pub struct Jsrun {
    pub program: String,
}

/// JSM gives each task the id of its step as its PMIx namespace.
const STEP: &str = "PMIX_NAMESPACE";
const RANK: &str = "JSM_NAMESPACE_RANK";

/// The ranks of one host, and the GPUs that they may use.
struct Share {
    ranks: usize,
    gpus: Vec<String>,
}

/// The step that these agents are in, by their own word. Agents that disagree prove nothing.
fn own_step(agents: &[Identity]) -> Option<u32> {
    let step = |identity| identity_value(identity, RANK).and(identity_value(identity, STEP));
    let first = step(agents.first()?)?;
    agents.iter().all(|identity| step(identity) == Some(first)).then(|| first.parse().ok())?
}

/// The steps in a listing that have not ended. The exit status of these means nothing.
fn live_steps(listing: &str) -> Vec<u32> {
    let rows = listing.lines().skip_while(|line| !line.trim_start().starts_with("==="));
    let live = |row: &str| match row.split_whitespace().collect::<Vec<_>>()[..] {
        [id, _, _, _, _, _, "Running" | "Queued"] => id.parse().ok(),
        _ => None,
    };
    rows.filter_map(live).collect()
}

/// An explicit resource file. Every rank has its id, because some sites refuse counts. There is no
/// `app` line: all ranks run the agent, so no host has two programs and nothing needs quoting.
fn resource_file(agents: &Agents, shares: &[Share]) -> String {
    let names = agents.allocation.nodes.iter().map(|node| &node.name);
    let number: HashMap<&String, usize> = names.zip(1..).collect();
    let mut text =
        String::from("overlapping_rs: allow\noversubscribe_cpu: allow\noversubscribe_gpu: allow\n");
    let ranks = agents.hosts.iter().zip(shares).flat_map(|on| std::iter::repeat_n(on, on.1.ranks));
    for (rank, (host, Share { gpus, .. })) in ranks.enumerate() {
        let gpus =
            if gpus.is_empty() { String::new() } else { format!("; gpu: {{{}}}", gpus.join(",")) };
        let _ = writeln!(text, "rank: {rank}: {{ host: {}; cpu: *{gpus} }}", number[host]);
    }
    text
}

impl Jsrun {
    /// Gives ranks all of their host, unbound; the agent narrows that. Left alone, jsrun gives
    /// each task one core and no GPU.
    fn command(&self, agents: &Agents, shares: &[Share]) -> Result<Command> {
        agents.require("LSF", &self.program)?;
        // An outer step's id, forwarded, would pass for this one's.
        let mut command = Command::new(&self.program).unset([STEP, RANK]);
        let in_order = agents
            .hosts
            .iter()
            .zip(&agents.allocation.nodes)
            .all(|(host, node)| *host == node.name);
        if in_order && shares.iter().all(|share| share.ranks == shares[0].ranks) {
            command = command
                .args([
                    "-n",
                    &shares.len().to_string(),
                    "-r",
                    "1",
                    "-a",
                    &shares[0].ranks.to_string(),
                ])
                .args(["-c", "ALL_CPUS", "-g", "ALL_GPUS", "-b", "none", "-d", "packed"]);
        } else {
            let file = agents.directory.join("ranks.erf");
            command.files.push((file.clone(), resource_file(agents, shares).into_bytes()));
            command = command.arg("--erf_input").arg(file);
        }
        // Two words: in one, all that follows the name would become its value.
        Ok(command.args(["-E", TICKET_VARIABLE]).args(agents.extra_args).args(agents.argv))
    }

    /// Another of JSM's commands, from the same place.
    fn sibling(&self, name: &str) -> Command {
        Command::new(std::path::Path::new(&self.program).with_file_name(name))
    }
}

impl Starter for Jsrun {
    fn describe(&self) -> String {
        self.program.clone()
    }

    fn start(&self, _site: &dyn Surroundings, agents: &Agents) -> Result<Vec<Start>> {
        let shares: Vec<Share> =
            agents.hosts.iter().map(|_| Share { ranks: 1, gpus: Vec::new() }).collect();
        Ok(vec![Start { command: self.command(agents, &shares)?, host: None }])
    }

    fn start_ranks(
        &self,
        _site: &dyn Surroundings,
        agents: &Agents,
        plan: &Plan,
    ) -> Result<Command> {
        let share = |node: &farspan_plan::NodePlan| Share {
            ranks: node.ranks.len(),
            gpus: node.share.gpus.iter().map(|gpu| gpu.index.to_string()).collect(),
        };
        self.command(agents, &plan.nodes.iter().map(share).collect::<Vec<_>>())
    }

    fn beside(&self, standing: &[Identity]) -> Vec<String> {
        // Their step holds every core, so one that asked for its own would wait for ever.
        let step = own_step(standing).into_iter();
        step.flat_map(|step| ["--use_reservation".into(), step.to_string()]).collect()
    }

    fn rank_of(&self, identity: &Identity) -> Option<u32> {
        identity_value(identity, RANK)?.parse().ok()
    }

    fn clean_up(&self, site: &dyn Surroundings, agents: &[Identity]) {
        let Some(step) = own_step(agents) else { return };
        let listing = site.ask(&self.sibling("jslist")).and_then(|reply| reply.output_of("jslist"));
        // The id is proved, so a listing that fails is no reason to leave the step running.
        if listing.map_or(true, |listing| live_steps(&listing).contains(&step)) {
            let _ = site.ask(&self.sibling("jskill").arg(step.to_string()));
        }
    }
}
