//! A pool's agents: the commands that start them, and which node each turned out to be on.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use farspan_plan::{Allocation, counted, hostlist};
use farspan_site::starter::{Agents, Delivery, Identity, Start, TICKET_VARIABLE, identity_value};
use farspan_site::{Command, Starter};

use super::TICKET_FILE;
use super::helper::Helper;
use super::hub::{Hub, PeerId};
use crate::agent::AgentOptions;
use crate::net::{Link, Ticket};
use crate::protocol::Hello;
use crate::record::Slot;
use crate::{Context, Environment, Error, PoolOptions, Result, StepId, os};

/// The command that runs an agent under `starter`.
pub(crate) fn agent_argv(
    executable: &Path,
    starter: Option<&dyn Starter>,
    slot: &Slot,
    guest_of: Option<StepId>,
) -> Vec<OsString> {
    let options = match starter.map(Starter::delivery) {
        None => AgentOptions::Local,
        Some(Delivery::Streams) => AgentOptions::Streams,
        Some(Delivery::Variable) => AgentOptions::Call { ticket: None, guest_of },
        Some(Delivery::File) => {
            AgentOptions::Call { ticket: Some(slot.directory.join(TICKET_FILE)), guest_of }
        }
    };
    [executable.into(), "agent".into()].into_iter().chain(options.words()).collect()
}

/// The commands that start an agent on each of `hosts`.
pub(crate) fn starts(
    options: &PoolOptions,
    starter: Option<&dyn Starter>,
    allocation: &Allocation,
    hosts: &[String],
    slot: &Slot,
) -> Result<Vec<Start>> {
    let argv = agent_argv(&options.executable, starter, slot, None);
    match starter {
        Some(starter) => Ok(starter.start(
            &options.site.here,
            &agents(options, allocation, hosts, &argv, &slot.directory),
        )?),
        None if hosts.len() == 1 => {
            Ok(vec![Start { command: Command::default().args(argv), host: Some(hosts[0].clone()) }])
        }
        None => Err(Error::usage(format!("the local starter cannot reach {} nodes", hosts.len()))),
    }
}

pub(crate) fn agents<'a>(
    options: &'a PoolOptions,
    allocation: &'a Allocation,
    hosts: &'a [String],
    argv: &'a [OsString],
    directory: &'a Path,
) -> Agents<'a> {
    Agents {
        scheduler: options.site.scheduler,
        allocation,
        hosts,
        argv,
        extra_args: &options.settings.starter_args,
        directory,
    }
}

/// A run of the starter.
pub struct Started {
    pub helper: Helper,
    /// The node, if it is for one alone.
    pub node: Option<usize>,
    /// Its streams, if they are the agent's connection.
    pub link: Option<PeerId>,
}

/// The agents of a pool's nodes, and what started them.
#[derive(Default)]
pub struct Fleet {
    pub starter: Option<Box<dyn Starter>>,
    pub allocation: Allocation,
    pub hosts: Vec<String>,
    pub runs: Vec<Started>,
    /// For each of `hosts`, its agent's connection and what that said.
    pub agents: Vec<Option<(PeerId, Hello)>>,
    /// The environment that the starter was run with, if agents get it.
    pub forwarded: Option<Arc<Environment>>,
    /// The node that each agent's own host name stands for.
    pub node_named: HashMap<String, usize>,
    pub ticket: Option<Ticket>,
    paused: bool,
}

impl Fleet {
    /// Starts the one agent of a pool that has only this machine.
    pub fn start_here(&mut self, hub: &mut Hub, options: &PoolOptions, slot: &Slot) -> Result<()> {
        let command = Command::default().args(agent_argv(&options.executable, None, slot, None));
        let (helper, link) = self.run(hub, options, &command)?;
        self.runs.push(Started { helper, node: Some(0), link });
        Ok(())
    }

    /// Runs the starter, and gives it with its link if it has one.
    pub fn run(
        &self,
        hub: &mut Hub,
        options: &PoolOptions,
        command: &Command,
    ) -> Result<(Helper, Option<PeerId>)> {
        let mut process = options.site.here.prepare(command)?;
        let is_farspan = || std::env::current_exe().is_ok_and(|this| this == options.executable);
        if options.site.is_this_machine() && is_farspan() {
            let agent = || crate::agent::run(&AgentOptions::Local).is_ok();
            os::run_instead(&mut process, b"farspan\0agent\0local", agent);
        }
        match (self.starter.as_ref().map(|starter| starter.delivery()), &self.ticket) {
            (None | Some(Delivery::Streams), _) => {
                let (ours, theirs) = UnixStream::pair().cannot(|| "make a socket")?;
                let link = Link::private(ours, None)
                    .and_then(|link| hub.add(link))
                    .cannot(|| "make a socket")?;
                return Ok((
                    Helper::start(hub, process, command, Some(theirs.into()), false)?,
                    Some(link),
                ));
            }
            (Some(Delivery::Variable), Some(ticket)) => {
                process.env(TICKET_VARIABLE, ticket.encode());
            }
            _ => {}
        }
        Ok((Helper::start(hub, process, command, None, true)?, None))
    }

    pub fn forwarded_by(
        &self,
        options: &PoolOptions,
        command: &Command,
    ) -> Option<Arc<Environment>> {
        let forwards = self.starter.as_ref().is_none_or(|starter| starter.forwards_environment());
        forwards.then(|| Arc::new(options.site.here.environment_for(command)))
    }

    /// The position of the run that speaks as `voice`.
    pub fn run_with(&self, voice: PeerId) -> Option<usize> {
        self.runs.binary_search_by_key(&voice, |run| run.helper.voice).ok()
    }

    pub fn identities(&self) -> Vec<Identity> {
        self.agents.iter().flatten().map(|(_, hello)| hello.identity.clone()).collect()
    }

    /// What the starter said, and what to do about it.
    pub fn testimony(&self, helper: &Helper) -> String {
        let words = Some(helper.words()).filter(|words| !words.is_empty());
        let advice = self.starter.as_ref().and_then(|starter| starter.explain(&helper.said()));
        let words = words.map(|words| format!("\n{} said:{words}", helper.name));
        advice.map(|advice| format!("; {advice}")).into_iter().chain(words).collect()
    }

    /// When a lost node comes back without its task, srun kills all the others, whatever it was
    /// told. Agents need nothing more of their starter, so one that they share is paused.
    pub fn outlive_loss(&mut self) {
        if let Some(run) = self.runs.first_mut().filter(|run| run.node.is_none()) {
            run.helper.pause();
            self.paused = true;
        }
    }

    pub fn wake_starter(&mut self) {
        if self.paused {
            self.runs[0].helper.signal(libc::SIGCONT);
        }
    }

    /// Adds what the starter of a node's lost agent has to say, where it has one of its own.
    pub fn explain_loss(&mut self, node: usize, why: String) -> String {
        let Some(run) = self.runs.iter_mut().find(|run| run.node == Some(node)) else { return why };
        run.helper.poll();
        match run.helper.said().lines().last() {
            Some(line) if line.contains("not responding") => {
                format!("it has stopped answering: the node is down, or its link is cut ({line})")
            }
            Some(line) => format!("{why} ({}: {line})", run.helper.name),
            None => why,
        }
    }

    pub fn missing(&self) -> String {
        hostlist::compress(
            self.hosts
                .iter()
                .zip(&self.agents)
                .filter(|(_, agent)| agent.is_none())
                .map(|(host, _)| host),
        )
    }

    /// Matches agents to nodes by name. Where a scheduler's names are not the hosts' own, the
    /// agents that are left take the nodes that are left, in the starter's order.
    pub fn seat(&mut self, mut arrivals: Vec<(PeerId, Hello)>) {
        let short = |name: &str| name.split('.').next().unwrap_or_default().to_ascii_lowercase();
        let mut node_of: HashMap<String, usize> =
            self.hosts.iter().enumerate().map(|(node, host)| (short(host), node)).collect();
        node_of.extend(self.hosts.iter().enumerate().map(|(node, host)| (host.clone(), node)));
        let node_on: HashMap<PeerId, usize> =
            self.runs.iter().filter_map(|run| run.link.zip(run.node)).collect();
        arrivals.sort_by_key(|(_, hello)| {
            self.starter.as_ref().and_then(|starter| starter.rank_of(&hello.identity))
        });
        let mut unnamed = Vec::new();
        for (peer, hello) in arrivals {
            let name = identity_value(&hello.identity, "SLURMD_NODENAME")
                .filter(|name| node_of.contains_key(*name))
                .unwrap_or(&hello.hostname);
            let node =
                node_on.get(&peer).or(node_of.get(name)).or(node_of.get(&short(name))).copied();
            match node.map(|node| &mut self.agents[node]) {
                Some(seat @ None) => *seat = Some((peer, hello)),
                _ => unnamed.push((peer, hello)),
            }
        }
        self.agents
            .iter_mut()
            .filter(|seat| seat.is_none())
            .zip(unnamed)
            .for_each(|(seat, agent)| *seat = Some(agent));
    }

    /// The fault that users otherwise find only from their timings.
    pub fn check_spread(&mut self) -> Result<()> {
        let names = self.agents.iter().flatten().map(|(_, hello)| hello.hostname.clone());
        self.node_named = names.zip(0..).collect();
        if self.node_named.len() == self.hosts.len() {
            return Ok(());
        }
        let mut landed: Vec<&String> = self.node_named.keys().collect();
        landed.sort_unstable();
        Err(Error::failure(format!(
            "{} was to start one agent on each of {} ({}), but they landed on {} ({}), so the program was not started; \
             check the hosts' names and the starter's flags, or choose another --starter",
            self.runs[0].helper.name,
            counted(self.hosts.len(), "host"),
            hostlist::compress(&self.hosts),
            counted(landed.len(), "host"),
            hostlist::compress(landed),
        )))
    }
}
