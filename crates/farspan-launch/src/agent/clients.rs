//! Relays between the coordinator and clients on the agent's node, which then need no secret.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;

use crate::net::Link;
use crate::os::{self, Waits};
use crate::protocol::{FromAgent, Notice};

#[derive(Default)]
pub struct Clients {
    listener: Option<UnixListener>,
    /// Each with whether it has greeted.
    links: HashMap<u64, (Link, bool)>,
    next: u64,
}

#[derive(Clone, Copy)]
pub enum Ready {
    Listener,
    Client(u64),
}

impl Clients {
    /// The name is taken where the coordinator, or another agent, already serves this node.
    pub fn listen(&mut self, pool: &str) {
        self.listener = os::listen_locally(pool).ok();
    }

    pub fn count(&self) -> usize {
        self.links.len()
    }

    pub fn watch<'a>(&'a self, waits: &mut Waits<'a, super::Ready>) {
        if let Some(listener) = &self.listener {
            waits.readable(listener.as_fd(), super::Ready::Clients(Ready::Listener));
        }
        for (&id, (link, _)) in &self.links {
            waits.readable(link.input(), super::Ready::Clients(Ready::Client(id)));
            if link.is_backed_up() {
                waits.writable(link.output(), super::Ready::Wake);
            }
        }
    }

    pub fn serve(&mut self, ready: Ready, coordinator: &mut Link) {
        match ready {
            Ready::Listener => {
                let _ = os::allow_open_files(u64::MAX);
                let stream = self.listener.as_ref().and_then(os::accept_locally);
                if let Some(link) = stream.and_then(|stream| Link::private(stream, None).ok()) {
                    self.links.insert(self.next, (link, false));
                    self.next += 1;
                }
            }
            Ready::Client(id) => {
                if self.relay(id, coordinator).is_err() {
                    self.links.remove(&id);
                    coordinator.send(&FromAgent::Client(id, None));
                }
            }
        }
    }

    fn relay(&mut self, id: u64, coordinator: &mut Link) -> io::Result<()> {
        let Some((link, greeted)) = self.links.get_mut(&id) else { return Ok(()) };
        link.fill()?;
        *greeted = *greeted || link.greeting()?.is_some();
        while *greeted && let Some(order) = link.receive()? {
            coordinator.send(&FromAgent::Client(id, Some(order)));
        }
        Ok(())
    }

    pub fn tell(&mut self, id: u64, notice: &Notice) {
        if let Some((link, _)) = self.links.get_mut(&id) {
            link.send(notice);
        }
    }

    /// A client that has gone is noticed when its link is read.
    pub fn flush(&mut self) {
        self.links.values_mut().for_each(|(link, _)| drop(link.flush()));
    }
}
