//! All of a coordinator's connections, on one thread that never blocks on any of them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use serde::Serialize;

use crate::error::plain;
use crate::net::{Frame, HEARTBEAT, Link, Pulse, Secret, Ticket, Unanswered};
use crate::protocol::{FromAgent, Greeting, Hello, Order, ToAgent};
use crate::{Context, Result, os};

/// A connection, or a file that is only watched. Ids are never reused.
pub type PeerId = usize;

const LOCAL: Token = Token(0);
const REMOTE: Token = Token(1);
/// How long a caller on the network has to prove itself.
const GREETING_TIME: Duration = Duration::from_secs(20);
/// How many callers are taken before others get a turn.
const CALLERS_AT_ONCE: usize = 256;

pub enum Input {
    Hello(Box<Hello>),
    Agent(FromAgent),
    Order(Order),
    /// The connection has ended, for this reason.
    Closed(String),
    /// A caller has the secret but cannot be served, for this reason.
    Unusable(String),
    /// A watched file can be read.
    Readable,
}

#[derive(PartialEq)]
enum Role {
    /// It has not greeted. One that called from the network has a deadline.
    Stranger(Option<Instant>),
    Agent,
    Client,
}

struct Peer {
    link: Link,
    role: Role,
    pulse: Option<Pulse>,
}

pub struct Hub {
    poll: Poll,
    events: Events,
    local: Option<UnixListener>,
    remote: Option<(TcpListener, Secret)>,
    peers: HashMap<PeerId, Peer>,
    next: PeerId,
    /// Peers that may have more to read, and those that have something to write.
    unread: Vec<PeerId>,
    unflushed: HashSet<PeerId>,
    next_beat: Instant,
    /// Whether more callers may be waiting.
    callers: bool,
    /// Callers that have not proved the secret, and how many connections there is room for.
    unproven: BTreeSet<PeerId>,
    room: usize,
}

impl Hub {
    /// Listens for this user's clients on this machine.
    pub fn new(pool: &str) -> io::Result<Self> {
        let (poll, local) = (Poll::new()?, os::listen_locally(pool)?);
        poll.registry().register(&mut SourceFd(&local.as_raw_fd()), LOCAL, Interest::READABLE)?;
        let (peers, unread, unflushed) = Default::default();
        let (events, next_beat) = (Events::with_capacity(256), Instant::now() + HEARTBEAT);
        Ok(Self {
            poll,
            events,
            local: Some(local),
            remote: None,
            peers,
            next: 2,
            unread,
            unflushed,
            next_beat,
            callers: false,
            unproven: BTreeSet::new(),
            room: usize::MAX,
        })
    }

    /// Also listens on the network, for whoever has the ticket. Strangers are kept from taking the
    /// last `spared` open files.
    pub fn listen(&mut self, ports: &RangeInclusive<u16>, spared: u64) -> Result<Ticket> {
        self.room = os::most_open_files().saturating_sub(spared) as usize;
        let mut addresses = os::addresses();
        if addresses.is_empty() {
            addresses.push([127, 0, 0, 1].into());
        }
        let ipv6 = addresses.iter().any(|address| address.is_ipv6());
        let ticket = os::listen(ports, ipv6).and_then(|listener| {
            self.poll.registry().register(
                &mut SourceFd(&listener.as_raw_fd()),
                REMOTE,
                Interest::READABLE,
            )?;
            let ticket =
                Ticket { secret: Secret::new(), port: listener.local_addr()?.port(), addresses };
            self.remote = Some((listener, ticket.secret.clone()));
            Ok(ticket)
        });
        ticket.cannot(|| {
            format!(
                "listen on any port from {} to {} (the `ports` setting)",
                ports.start(),
                ports.end()
            )
        })
    }

    fn register(&mut self, fd: BorrowedFd, interest: Interest) -> io::Result<PeerId> {
        self.poll.registry().register(
            &mut SourceFd(&fd.as_raw_fd()),
            Token(self.next),
            interest,
        )?;
        self.next += 1;
        Ok(self.next - 1)
    }

    /// Gives [`Input::Readable`] when `fd` has something new.
    pub fn watch(&mut self, fd: impl AsFd) -> io::Result<PeerId> {
        self.register(fd.as_fd(), Interest::READABLE)
    }

    /// Serves a private link whose other end will greet.
    pub fn add(&mut self, link: Link) -> io::Result<PeerId> {
        self.admit(Peer { link, role: Role::Stranger(None), pulse: None })
    }

    fn admit(&mut self, peer: Peer) -> io::Result<PeerId> {
        let id = self.register(peer.link.input(), Interest::READABLE | Interest::WRITABLE)?;
        self.peers.insert(id, peer);
        Ok(id)
    }

    pub fn send(&mut self, id: PeerId, message: &impl Serialize) {
        if let Some(peer) = self.peers.get_mut(&id) {
            peer.link.send(message);
            self.unflushed.insert(id);
        }
    }

    /// Sends one message to many peers, and holds it only once.
    pub fn broadcast(&mut self, ids: impl IntoIterator<Item = PeerId>, message: &impl Serialize) {
        let frame = Frame::of(message);
        for id in ids {
            self.peers
                .get_mut(&id)
                .into_iter()
                .for_each(|peer| peer.link.send_frame(frame.clone()));
            self.unflushed.insert(id);
        }
    }

    /// A peer that has gone is noticed when it is read.
    pub fn flush(&mut self) {
        for id in self.unflushed.drain() {
            self.peers.get_mut(&id).into_iter().for_each(|peer| drop(peer.link.flush()));
        }
    }

    /// Whether any peer has yet to be sent all that it was told.
    pub fn is_backed_up(&self) -> bool {
        self.peers.values().any(|peer| peer.link.is_backed_up())
    }

    pub fn close(&mut self, id: PeerId) {
        self.unproven.remove(&id);
        if let Some(mut peer) = self.peers.remove(&id) {
            let _ = peer.link.flush();
            // A child that is being started may hold a copy, which would keep it registered.
            let _ = self.poll.registry().deregister(&mut SourceFd(&peer.link.input().as_raw_fd()));
        }
    }

    /// Closes every other connection, which is what tells agents to end, and takes no new one.
    pub fn close_all_but(&mut self, kept: PeerId) {
        let others: Vec<PeerId> = self.peers.keys().copied().filter(|&id| id != kept).collect();
        others.into_iter().for_each(|id| self.close(id));
        (self.local, self.remote) = (None, None);
    }

    /// Sends what is queued, then waits for input until `deadline` or the next heartbeat.
    pub fn wait(&mut self, deadline: Option<Instant>) -> Vec<(PeerId, Input)> {
        self.flush();
        let wake = deadline.map_or(self.next_beat, |deadline| deadline.min(self.next_beat));
        let timeout = if self.unread.is_empty() && !self.callers {
            wake.saturating_duration_since(Instant::now())
        } else {
            Duration::ZERO
        };
        let _ = self.poll.poll(&mut self.events, Some(timeout));
        let mut inputs = Vec::new();
        for event in &self.events {
            match event.token() {
                LOCAL | REMOTE => self.callers = true,
                Token(id) if !self.peers.contains_key(&id) => inputs.push((id, Input::Readable)),
                Token(id) => {
                    self.unread.extend(
                        (event.is_readable() || event.is_error() || event.is_read_closed())
                            .then_some(id),
                    );
                    self.unflushed.insert(id);
                }
            }
        }
        let mut unread = std::mem::take(&mut self.unread);
        unread.sort_unstable();
        unread.dedup();
        unread.into_iter().for_each(|id| self.read(id, &mut inputs));
        let beat = Instant::now() >= self.next_beat;
        if beat {
            self.beat(&mut inputs);
        }
        // Callers that could not be taken for want of files raise no second event.
        if self.callers || beat {
            self.accept(&mut inputs);
        }
        inputs
    }

    fn accept(&mut self, inputs: &mut Vec<(PeerId, Input)>) {
        let _ = os::allow_open_files((2 * self.peers.len() + CALLERS_AT_ONCE + 128) as u64);
        self.callers = false;
        for _ in 0..CALLERS_AT_ONCE {
            let local = || {
                Some(Peer {
                    link: Link::private(os::accept_locally(self.local.as_ref()?)?, None).ok()?,
                    role: Role::Stranger(None),
                    pulse: None,
                })
            };
            let remote = || {
                let (listener, secret) = self.remote.as_ref()?;
                let (stream, _) = listener.accept().ok()?;
                let (role, pulse) =
                    (Role::Stranger(Some(Instant::now() + GREETING_TIME)), Pulse::of(&stream));
                Some(Link::encrypted(stream, secret, false).map(|link| Peer { link, role, pulse }))
            };
            let Some(peer) = local().map(Ok).or_else(remote) else { return };
            let Ok(id) = peer.and_then(|peer| self.admit(peer)) else { continue };
            // An honest caller's first words are there already, and prove it.
            self.unproven.extend(self.peers[&id].link.is_shaking_hands().then_some(id));
            self.read(id, inputs);
            self.unflushed.insert(id);
            if let Some(&oldest) = self.unproven.first().filter(|_| self.peers.len() > self.room) {
                self.close(oldest);
            }
        }
        self.callers = true;
    }

    /// Reads a little of each peer in turn, so that a flood from one holds up no other.
    fn read(&mut self, id: PeerId, inputs: &mut Vec<(PeerId, Input)>) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        let mut read = || {
            for _ in 0..2 {
                if !peer.link.fill()? {
                    return Ok(false);
                }
                peer.pulse.iter_mut().for_each(Pulse::heard);
                if !peer.link.is_shaking_hands() {
                    self.unproven.remove(&id);
                }
                while let Some(input) = peer.next_input()? {
                    inputs.push((id, input));
                }
            }
            io::Result::Ok(true)
        };
        match read() {
            Ok(more) => self.unread.extend(more.then_some(id)),
            Err(error) => {
                inputs.extend(
                    (error.kind() == ErrorKind::Unsupported)
                        .then(|| (id, Input::Unusable(error.to_string()))),
                );
                let why = match error.kind() {
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
                        "its agent was killed, or the node went down".into()
                    }
                    _ => plain(error),
                };
                inputs.push((id, Input::Closed(why)));
                self.close(id);
            }
        }
    }

    fn beat(&mut self, inputs: &mut Vec<(PeerId, Input)>) {
        let now = Instant::now();
        self.next_beat = now + HEARTBEAT;
        let (mut gone, unanswered, mut trimmed) = (Vec::new(), Unanswered::default(), false);
        for (&id, peer) in &mut self.peers {
            trimmed |= peer.link.trim();
            match peer.role {
                Role::Stranger(Some(deadline)) if deadline < now => gone.push(id),
                _ if peer.pulse.as_ref().is_some_and(|pulse| pulse.is_cut(&unanswered)) => {
                    gone.push(id)
                }
                Role::Agent if !peer.link.is_backed_up() => {
                    peer.link.send(&ToAgent::Heartbeat);
                    self.unflushed.insert(id);
                }
                _ => {}
            }
        }
        if trimmed {
            os::release_freed_memory();
        }
        for id in gone {
            inputs.push((
                id,
                Input::Closed(
                    "it has stopped answering: the node is down, or its link is cut".into(),
                ),
            ));
            self.close(id);
        }
    }
}

impl Peer {
    fn next_input(&mut self) -> io::Result<Option<Input>> {
        match self.role {
            Role::Agent => Ok(self.link.receive()?.map(Input::Agent)),
            Role::Client => Ok(self.link.receive()?.map(Input::Order)),
            Role::Stranger(_) => match self.link.greeting()? {
                None => Ok(None),
                Some(Greeting::Agent(hello)) => {
                    self.role = Role::Agent;
                    Ok(Some(Input::Hello(hello)))
                }
                Some(Greeting::Client) => {
                    self.role = Role::Client;
                    self.next_input()
                }
            },
        }
    }
}
