//! Starts one agent on each node, and checks where they landed before anything else runs.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_plan::{Allocation, counted, hostlist, time};
use farspan_site::starter::{Agents, Delivery, Identity, Start, TICKET_VARIABLE, identity_value};
use farspan_site::{Command, Starter};

use super::helper::Helper;
use super::hub::{Hub, Input, PeerId};
use super::{Server, TICKET_FILE};
use crate::agent::AgentOptions;
use crate::net::{Link, Ticket};
use crate::protocol::Hello;
use crate::record::Slot;
use crate::{Context, Environment, Error, PoolOptions, Result, StepId, os};

/// How many per-host starters may be connecting at once. sshd and jump hosts drop more.
const AT_ONCE: usize = 32;
/// Open files for the record and the scheduler's commands, and as many again for clients.
const SPARE_FILES: u64 = 32;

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
    node: Option<usize>,
    /// Its streams, if they are the agent's connection.
    link: Option<PeerId>,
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
    ticket: Option<Ticket>,
    paused: bool,
}

impl Fleet {
    /// Runs the starter, and gives it with its link if it has one.
    pub fn run(
        &self,
        hub: &mut Hub,
        options: &PoolOptions,
        command: &Command,
    ) -> Result<(Helper, Option<PeerId>)> {
        let mut process = options.site.here.prepare(command)?;
        let is_farspan = || std::env::current_exe().is_ok_and(|this| this == options.executable);
        if self.starter.is_none() && options.site.scheduler.is_none() && is_farspan() {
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

    fn missing(&self) -> String {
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
    fn seat(&mut self, mut arrivals: Vec<(PeerId, Hello)>) {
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
    fn check_spread(&mut self) -> Result<()> {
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

impl Server {
    /// Starts the agents and waits until all have reported.
    pub(super) fn start_agents(&mut self) -> Result<()> {
        let fleet = &mut self.fleet;
        fleet.agents = vec![None; fleet.hosts.len()];
        let count = fleet.hosts.len();
        let mut starts = starts(
            &self.options,
            fleet.starter.as_deref(),
            &fleet.allocation,
            &fleet.hosts,
            &self.slot,
        )?
        .into_iter()
        .peekable();
        // Each agent has a connection, and each run of the starter a pipe.
        let others = starts.len() as u64 + SPARE_FILES;
        let needed = count as u64 + others + SPARE_FILES;
        os::allow_open_files(needed).map_err(|limit| {
            Error::failure(format!(
                "a job of {} needs {needed} open files on {}, and the limit is {limit}; raise `ulimit -Hn`",
                counted(count, "node"),
                farspan_host::hostname()
            ))
        })?;
        fleet.forwarded =
            starts.peek().and_then(|start| fleet.forwarded_by(&self.options, &start.command));
        let delivery = fleet.starter.as_ref().map(|starter| starter.delivery());
        // A batch job must be reachable from the login node, whatever its starter.
        if self.options.batch.is_some()
            || matches!(delivery, Some(Delivery::Variable | Delivery::File))
        {
            let ticket = self.hub.listen(&self.options.settings.ports, others)?;
            let written = self.slot.put(TICKET_FILE, ticket.encode().as_bytes());
            written.or_else(
                |error| if delivery == Some(Delivery::File) { Err(error) } else { Ok(()) },
            )?;
            fleet.ticket = Some(ticket);
        }

        let node_of: HashMap<String, usize> = fleet.hosts.iter().cloned().zip(0..).collect();
        let timeout = self.options.settings.start_timeout;
        let (mut arrivals, mut deadline) = (Vec::new(), Instant::now() + timeout);
        let mut arrived = HashSet::new();
        while arrivals.len() < count {
            while self.fleet.runs.len() < arrivals.len() + AT_ONCE
                && let Some(Start { command, host }) = starts.next()
            {
                let (helper, link) = self.fleet.run(&mut self.hub, &self.options, &command)?;
                self.fleet.runs.push(Started {
                    helper,
                    node: host.map(|host| node_of[&host]),
                    link,
                });
                deadline = Instant::now() + timeout;
            }
            let inputs =
                self.wait_starting(deadline.min(Instant::now() + Duration::from_millis(250)))?;
            let spoke: Vec<PeerId> = inputs.iter().map(|(peer, _)| *peer).collect();
            for (peer, input) in inputs {
                match input {
                    Input::Hello(hello) if hello.guest_of.is_none() => {
                        arrived.insert(peer);
                        arrivals.push((peer, *hello));
                    }
                    Input::Unusable(why) => return Err(self.failed_start(arrivals, None, &why)),
                    Input::Closed(why) if arrived.contains(&peer) => {
                        arrivals.retain(|(arrived, _)| *arrived != peer);
                        return Err(self.failed_start(arrivals, None, &why));
                    }
                    _ => {}
                }
            }
            let suspects: Vec<usize> = match spoke.is_empty() {
                true => (0..self.fleet.runs.len()).collect(),
                false => spoke.iter().filter_map(|&voice| self.fleet.run_with(voice)).collect(),
            };
            let ended = |index: usize| Some((index, self.fleet.runs[index].helper.poll()?));
            if let Some((index, status)) = suspects.into_iter().find_map(ended) {
                let why =
                    format!("{} ended with status {status}", self.fleet.runs[index].helper.name);
                return Err(self.failed_start(arrivals, Some(index), &why));
            }
            if arrivals.len() < count && Instant::now() >= deadline {
                let why = format!(
                    "nothing was heard in {} (the `start_timeout` setting)",
                    time::show(timeout)
                );
                return Err(self.failed_start(arrivals, None, &why));
            }
            if let Some(host) = self.unstartable() {
                // What the task wrote travels apart from the news of its end, and may come later.
                std::thread::sleep(Duration::from_millis(500));
                self.fleet.runs[0].helper.poll();
                let testimony = self.fleet.testimony(&self.fleet.runs[0].helper);
                return Err(self.not_started(&host, &format!("it failed there{testimony}")));
            }
        }
        self.fleet.seat(arrivals);
        self.fleet.check_spread()
    }

    /// A starter that outlives its failed tasks only says so.
    fn unstartable(&self) -> Option<String> {
        let starter = self.fleet.starter.as_ref()?;
        starter
            .failed_host(&self.fleet.runs.first().filter(|run| run.node.is_none())?.helper.said())
    }

    fn failed_start(
        &mut self,
        arrivals: Vec<(PeerId, Hello)>,
        run: Option<usize>,
        why: &str,
    ) -> Error {
        let fleet = &mut self.fleet;
        fleet.seat(arrivals);
        let unanswered = |run: &Started| run.node.is_none_or(|node| fleet.agents[node].is_none());
        let index = run.or_else(|| fleet.runs.iter().position(unanswered)).unwrap_or(0);
        fleet.runs[index].helper.poll();
        let hosts = fleet.runs[index]
            .node
            .filter(|_| run.is_some())
            .map_or_else(|| fleet.missing(), |node| fleet.hosts[node].clone());
        let testimony = fleet.testimony(&fleet.runs[index].helper);
        self.not_started(&hosts, &format!("{why}{testimony}"))
    }

    fn not_started(&self, hosts: &str, why: &str) -> Error {
        let program = self.options.executable.display();
        Error::failure(format!("the agent, {program}, did not start on {hosts}: {why}"))
    }
}
