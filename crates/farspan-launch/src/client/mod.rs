//! A connection to a pool, from its own process or any other of the same user's.

mod attach;
mod console;
mod each;
mod sink;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub use attach::{attach, detach};
pub use console::Console;
pub use each::{Each, EachEvent};
use farspan_plan::Node;

use crate::net::{Link, Ticket};
use crate::os::{self, Waits};
use crate::pool::Common;
use crate::protocol::Greeting;
use crate::record::{Slot, Store};
use crate::server::TICKET_FILE;
use crate::{Error, Notice, Order, Outcome, Result, Settings};

struct Shared {
    link: Mutex<Link>,
    /// A copy of the link's socket, to wait on without holding the lock.
    socket: Option<std::os::fd::OwnedFd>,
}

/// Sends orders to a pool. It can be cloned, and used from any thread.
#[derive(Clone)]
pub struct Sender(Arc<Shared>);

impl Sender {
    fn link(&self) -> MutexGuard<'_, Link> {
        self.0.link.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn await_socket(&self, writable: bool, timeout: Option<Duration>) {
        let mut waits = Waits::new();
        for socket in self.0.socket.iter().map(std::os::fd::AsFd::as_fd) {
            if writable { waits.writable(socket, ()) } else { waits.readable(socket, ()) }
        }
        waits.wait(timeout);
    }

    /// Sends an order. A pool that has gone is noticed by [`Client::receive`].
    pub fn send(&self, order: Order) {
        let mut link = self.link();
        link.send(&order);
        while link.flush().is_ok() && link.is_backed_up() {
            drop(link);
            self.await_socket(true, Some(Duration::from_millis(100)));
            link = self.link();
        }
    }
}

/// A connection to a pool. Its attached steps are stopped when it and its senders are gone.
pub struct Client {
    sender: Sender,
    common: Arc<Common>,
}

impl Client {
    pub(crate) fn over(mut link: Link) -> Self {
        link.greet(&Greeting::Client);
        let socket = link.input().try_clone_to_owned().ok();
        Self {
            sender: Sender(Arc::new(Shared { link: Mutex::new(link), socket })),
            common: Arc::default(),
        }
    }

    /// For the client in the pool's own process.
    pub(crate) fn sharing(self, common: &Arc<Common>) -> Self {
        Self { common: Arc::clone(common), ..self }
    }

    /// The pool that this process is in, if it is in one.
    pub fn enclosing(settings: &Settings) -> Result<Option<Self>> {
        let Some(name) = std::env::var("FARSPAN_POOL").ok().filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        let store = Store::at(&settings.state_dir);
        let client = Self::nearby(&name).or_else(|| Self::reach(&store.find(&name)?));
        client.map(Some).ok_or_else(|| {
            let host = farspan_host::hostname();
            Error::failure(format!("pool {name} has ended, or cannot be reached from {host}; unset FARSPAN_POOL to run outside it"))
        })
    }

    /// The pool with this name, if its coordinator or one of its agents is on this machine.
    pub fn nearby(name: &str) -> Option<Self> {
        Link::private(os::connect_locally(name)?, None).ok().map(Self::over)
    }

    /// The pool that keeps its record in `slot`, if it answers here or on the network.
    pub fn reach(slot: &Slot) -> Option<Self> {
        let waiting = || Self::nearby(&crate::loan::waiting_name(slot));
        Self::nearby(&slot.name).or_else(waiting).or_else(|| {
            let ticket = Ticket::decode(str::from_utf8(&slot.get(TICKET_FILE).ok()??).ok()?)?;
            Some(Self::over(ticket.call(Duration::from_secs(3)).ok()?.link))
        })
    }

    /// Closes the connection, whatever senders it still has.
    pub(crate) fn hang_up(&self) {
        let _ = rustix::net::shutdown(self.sender.link().input(), rustix::net::Shutdown::Both);
    }

    /// Something that sends on this connection.
    pub fn sender(&self) -> Sender {
        self.sender.clone()
    }

    /// Sends an order.
    pub fn send(&self, order: Order) {
        self.sender.send(order);
    }

    /// The next notice, or `None` after `timeout`. An error means that the pool has gone.
    pub fn receive(&self, timeout: Option<Duration>) -> Result<Option<Notice>> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let lost = |_| {
            Error::failure("the pool has gone: its coordinator was killed, or cannot be reached")
        };
        loop {
            let mut link = self.sender.link();
            match link.receive().map_err(lost)? {
                Some(Notice::HandedOver) => return Ok(self.common.handed_over().pop_front()),
                Some(notice) => return Ok(Some(notice)),
                None => {}
            }
            if link.fill().map_err(lost)? {
                continue;
            }
            drop(link);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(None);
            }
            self.sender.await_socket(false, left);
        }
    }

    /// Sends an order, and waits for the first notice that `answer` takes. Remarks go to `say`.
    pub fn ask<T>(
        &self,
        order: Order,
        say: &mut dyn FnMut(&str),
        mut answer: impl FnMut(Notice) -> Option<T>,
    ) -> Result<T, Outcome> {
        self.send(order);
        loop {
            match self.receive(None)? {
                Some(Notice::Remark(text)) => say(&text),
                Some(Notice::Refused(error)) => return Err(error.into()),
                Some(Notice::Closing(outcome)) if outcome.status != 0 => return Err(outcome),
                notice => {
                    if let Some(value) = notice.and_then(&mut answer) {
                        return Ok(value);
                    }
                }
            }
        }
    }

    /// The pool's id, as soon as it is ready and has answered all that was asked before.
    pub fn identify(&self) -> Result<String, Outcome> {
        self.ask(Order::Identify, &mut |_| {}, |notice| match notice {
            Notice::Identified(id) => Some(id),
            _ => None,
        })
    }

    /// The pool's id and nodes, as soon as it is ready.
    pub fn describe(&self, say: &mut dyn FnMut(&str)) -> Result<(String, Vec<Node>), Outcome> {
        self.ask(Order::Describe, say, |notice| match notice {
            Notice::Described(id, nodes) => Some((id, nodes)),
            _ => None,
        })
    }
}
