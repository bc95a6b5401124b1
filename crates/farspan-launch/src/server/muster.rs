//! Starts one agent on each node, and waits until all have reported or one cannot.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use farspan_plan::{counted, time};
use farspan_site::starter::{Delivery, Start};

use super::fleet::{Started, starts};
use super::hub::{Input, PeerId};
use super::{Server, TICKET_FILE};
use crate::protocol::Hello;
use crate::{Error, Result, os};

/// How many per-host starters may be connecting at once. sshd and jump hosts drop more.
const AT_ONCE: usize = 32;
/// Open files for the record and the scheduler's commands, and as many again for clients.
const SPARE_FILES: u64 = 32;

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
        let mut starts = starts.skip(self.fleet.runs.len());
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
