//! Runs the starter for direct steps, and introduces the agents that it starts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_plan::Plan;
use farspan_site::starter::{Agents, Identity};

use super::fleet::{agent_argv, agents};
use super::helper::Helper;
use super::hub::PeerId;
use super::serve::Serving;
use crate::protocol::{Hello, ToAgent, Welcome};
use crate::{Environment, Error, Result, StepId};

/// How long a starter has to end after its last rank, and again after SIGTERM.
const PATIENCE: Duration = Duration::from_secs(5);

/// The starter and the agents of one direct step.
pub struct Guests {
    helper: Helper,
    forwarded: Option<Arc<Environment>>,
    peers: Vec<PeerId>,
    identities: Vec<Identity>,
    dismissed: Option<Instant>,
    signalled: bool,
}

impl Serving<'_> {
    pub(super) fn start_ranks(&mut self, step: StepId, plan: &Plan) -> Result<()> {
        let server = &mut *self.server;
        let starter = server
            .fleet
            .starter
            .as_deref()
            .ok_or(Error::usage("direct mode needs a starter: name one with --starter"))?;
        let argv = agent_argv(&server.options.executable, Some(starter), &server.slot, Some(step));
        let hosts: Vec<String> = plan.nodes.iter().map(|node| node.share.name.clone()).collect();
        let directory = server.slot.directory.join(format!("step-{step}"));
        let agents = agents(&server.options, &server.fleet.allocation, &hosts, &argv, &directory);
        let extra_args = [&starter.beside(&server.fleet.identities()), agents.extra_args].concat();
        let agents = Agents { extra_args: &extra_args, ..agents };
        let command = starter.start_ranks(&server.options.site.here, &agents, plan)?;
        let (helper, _) = server.fleet.run(&mut server.hub, &server.options, &command)?;
        let forwarded = server.fleet.forwarded_by(&server.options, &command);
        let guests = Guests {
            helper,
            forwarded,
            peers: Vec::new(),
            identities: Vec::new(),
            dismissed: None,
            signalled: false,
        };
        self.guests.insert(step, guests);
        Ok(())
    }

    pub(super) fn guest_arrived(&mut self, peer: PeerId, hello: Hello) {
        let Some((step, guests)) =
            hello.guest_of.and_then(|step| Some((step, self.guests.get_mut(&step)?)))
        else {
            return self.server.hub.close(peer);
        };
        let fleet = &self.server.fleet;
        let node = fleet.node_named.get(&hello.hostname).copied();
        let rank = fleet.starter.as_ref().and_then(|starter| starter.rank_of(&hello.identity));
        let host = node.map_or(&hello.hostname, |node| &fleet.hosts[node]);
        guests.identities.push(hello.identity);
        let agent = fleet.hosts.len() + peer;
        let wanted = self.coordinator.guest_arrived(step, rank, host, agent);
        let Some(node) = node.filter(|_| wanted) else { return self.server.hub.close(peer) };
        let welcome =
            Welcome { starter_environment: guests.forwarded.clone(), ..self.server.welcome(node) };
        guests.peers.push(peer);
        self.server.hub.send(peer, &ToAgent::Welcome(Box::new(welcome)));
        self.agent_on.insert(peer, agent);
    }

    pub(super) fn end_ranks(&mut self, step: StepId) {
        let Some(guests) = self.guests.get_mut(&step) else { return };
        guests.dismissed.get_or_insert_with(Instant::now);
        for peer in guests.peers.drain(..) {
            self.agent_on.remove(&peer);
            self.server.hub.close(peer);
        }
    }

    /// Notices starters that have ended, and ends those that should have.
    pub(super) fn tend_guests(&mut self) {
        for (step, mut guests) in std::mem::take(&mut self.guests) {
            let Some(status) = guests.helper.poll() else {
                let waited = guests.dismissed.map(|since| since.elapsed()).unwrap_or_default();
                if waited > PATIENCE * 2 {
                    guests.helper.signal(libc::SIGKILL);
                } else if waited > PATIENCE && !std::mem::replace(&mut guests.signalled, true) {
                    guests.helper.signal(libc::SIGTERM);
                }
                self.guests.insert(step, guests);
                continue;
            };
            let fleet = &self.server.fleet;
            if let (true, Some(starter)) = (guests.signalled || status != 0, &fleet.starter) {
                starter.clean_up(&self.server.options.site.here.hurried(), &guests.identities);
            }
            let message = format!(
                "{} ended with status {status}{}",
                guests.helper.name,
                fleet.testimony(&guests.helper)
            );
            self.coordinator.starter_ended(
                step,
                (status != 0 && !guests.signalled).then_some(Error { status, message }),
            );
            let _ =
                std::fs::remove_dir_all(self.server.slot.directory.join(format!("step-{step}")));
        }
    }
}
