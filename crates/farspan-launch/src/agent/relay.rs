//! Passes a large barrier from agent to agent, as the coordinator directs.
//!
//! An agent that has one listens until all have it, with a secret that serves for that barrier alone.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use serde_bytes::{ByteBuf, Bytes};

use crate::error::plain;
use crate::net::{Frame, Link, Secret, Ticket};
use crate::protocol::{FromAgent, Relay, Report, Welcome};
use crate::{StepId, os};

/// How long another agent has to answer a call. After that the coordinator stands in for it.
const PATIENCE: Duration = Duration::from_secs(3);
/// One agent calls at a time, so the oldest of this many callers is a stranger.
const CALLERS: usize = 16;

enum State {
    Fetching(Box<Link>, Instant),
    /// The node has the barrier, and passes it on if it could listen.
    Holding(Option<Source>),
}

struct Source {
    listener: TcpListener,
    secret: Secret,
    barrier: Frame,
    callers: VecDeque<Link>,
}

/// All that a barrier gives a step's ranks.
pub struct Arrival {
    pub step: StepId,
    pub bytes: Vec<u8>,
    /// Whether it is to be given to [`Relays::hold`] first.
    pub to_hold: bool,
}

impl Arrival {
    pub fn frame(&self) -> Frame {
        Frame::of(&Bytes::new(&self.bytes))
    }
}

/// The barriers that one agent is getting or passing on. They outlive its part of their step.
#[derive(Default)]
pub struct Relays(HashMap<StepId, State>);

impl Relays {
    pub fn obey(&mut self, step: StepId, order: Relay, link: &mut Link) -> Option<Arrival> {
        let had_it = matches!(self.0.remove(&step), Some(State::Holding(_)));
        match order {
            // The coordinator has given up on a fetch that then succeeded.
            Relay::Release(_) if had_it => {}
            Relay::Release(bytes) => return Some(Arrival { step, bytes, to_hold: false }),
            Relay::Seed(bytes) => return Some(Arrival { step, bytes, to_hold: true }),
            Relay::Fetch(ticket) => match call(&ticket) {
                Ok(call) => drop(self.0.insert(step, State::Fetching(call.into(), Instant::now()))),
                Err(error) => link.send(&FromAgent::Step(step, Report::Unreached(plain(error)))),
            },
            Relay::Forget => {}
        }
        None
    }

    /// Offers a barrier that has arrived to other agents.
    pub fn hold(&mut self, step: StepId, barrier: Frame, welcome: &Welcome, link: &mut Link) {
        let offer = || {
            let address = welcome.address.parse::<std::net::IpAddr>().ok()?;
            let listener = os::listen(welcome.ports.as_ref()?, address.is_ipv6()).ok()?;
            let (secret, port) = (Secret::new(), listener.local_addr().ok()?.port());
            let ticket = Ticket { secret: secret.clone(), port, addresses: vec![address] };
            Some((Source { listener, secret, barrier, callers: VecDeque::new() }, ticket.encode()))
        };
        let (source, ticket) = offer().unzip();
        self.0.insert(step, State::Holding(source));
        link.send(&FromAgent::Step(step, Report::Holds(ticket)));
    }

    /// The files that [`advance`](Self::advance) needs, each with whether it waits to write.
    pub fn files(&self) -> Vec<(BorrowedFd<'_>, bool)> {
        fn of(link: &Link) -> (BorrowedFd<'_>, bool) {
            (link.input(), link.is_backed_up())
        }
        let mut files = Vec::new();
        for state in self.0.values() {
            match state {
                State::Fetching(call, _) => files.push(of(call)),
                State::Holding(Some(source)) => {
                    files.push((source.listener.as_fd(), false));
                    files.extend(source.callers.iter().map(of));
                }
                State::Holding(None) => {}
            }
        }
        files
    }

    /// Does all that can be done without waiting, and gives the barriers that have been fetched.
    pub fn advance(&mut self, link: &mut Link) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        self.0.retain(|&step, state| match state {
            State::Holding(source) => {
                source.take_if(|source| source.serve().is_err());
                true
            }
            State::Fetching(call, since) => match fetch(call, *since) {
                Ok(None) => true,
                Ok(Some(bytes)) => {
                    arrivals.push(Arrival { step, bytes: bytes.into_vec(), to_hold: true });
                    false
                }
                Err(error) => {
                    link.send(&FromAgent::Step(step, Report::Unreached(plain(error))));
                    false
                }
            },
        });
        arrivals
    }
}

fn call(ticket: &str) -> io::Result<Link> {
    let ticket = Ticket::decode(ticket).ok_or(ErrorKind::InvalidData)?;
    let address = *ticket.addresses.first().ok_or(ErrorKind::InvalidData)?;
    let stream = os::start_connecting(SocketAddr::new(address, ticket.port))?;
    Link::encrypted(stream, &ticket.secret, true)
}

fn fetch(call: &mut Link, since: Instant) -> io::Result<Option<ByteBuf>> {
    call.flush()?;
    while call.fill()? {
        if let Some(bytes) = call.receive()? {
            return Ok(Some(bytes));
        }
    }
    if call.is_shaking_hands() && since.elapsed() > PATIENCE {
        return Err(io::Error::new(ErrorKind::TimedOut, "no answer"));
    }
    Ok(None)
}

impl Source {
    /// After an error, closing the port sends its callers to the coordinator.
    fn serve(&mut self) -> io::Result<()> {
        let answer = |caller: &mut Link| {
            while caller.is_shaking_hands() && caller.fill()? {}
            caller.fill().and_then(|_| caller.flush())
        };
        self.callers.retain_mut(|caller| answer(caller).is_ok());
        for _ in 0..CALLERS {
            let stream = match self.listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                accepted => accepted?.0,
            };
            let Ok(mut caller) = Link::encrypted(stream, &self.secret, false) else { continue };
            // It stays queued until the caller has proved the secret.
            caller.send_frame(self.barrier.clone());
            if answer(&mut caller).is_ok() {
                self.callers.push_back(caller);
            }
            if self.callers.len() > CALLERS {
                let stranger = self.callers.iter().position(Link::is_shaking_hands);
                self.callers.remove(stranger.unwrap_or(0));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;
    use std::os::unix::net::UnixStream;

    use super::*;

    /// An agent's relays and link, and the coordinator's end of that.
    struct Side(Relays, Link, Link);

    impl Side {
        fn new() -> Self {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let [ours, theirs] = [ours, theirs].map(|end| Link::private(end, None).unwrap());
            Self(Relays::default(), ours, theirs)
        }

        fn report(&mut self) -> Option<Report> {
            self.1.flush().and_then(|()| self.2.fill()).unwrap();
            let Some(FromAgent::Step(7, report)) = self.2.receive().unwrap() else { return None };
            Some(report)
        }

        fn holding(bytes: Vec<u8>) -> (Self, Ticket) {
            let mut side = Self::new();
            let (address, ports) = ("127.0.0.1".into(), Some(0..=0));
            let seed = side.0.obey(7, Relay::Seed(bytes), &mut side.1).unwrap();
            side.0.hold(
                7,
                seed.frame(),
                &Welcome { address, ports, ..Default::default() },
                &mut side.1,
            );
            let Some(Report::Holds(Some(ticket))) = side.report() else { panic!("no ticket") };
            (side, Ticket::decode(&ticket).unwrap())
        }

        fn fetch(&mut self, ticket: &Ticket) -> Result<Vec<u8>, String> {
            let mut caller = Self::new();
            assert!(caller.0.obey(7, Relay::Fetch(ticket.encode()), &mut caller.1).is_none());
            loop {
                if let Some(arrival) = caller.0.advance(&mut caller.1).pop() {
                    return Ok(arrival.bytes);
                }
                if let Some(Report::Unreached(why)) = caller.report() {
                    return Err(why);
                }
                self.0.advance(&mut self.1);
            }
        }
    }

    #[test]
    fn a_barrier_goes_only_to_whoever_has_its_secret_however_many_others_call() {
        let bytes: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(3 << 20).collect();
        let (mut holder, ticket) = Side::holding(bytes.clone());
        let silent = || TcpStream::connect(("127.0.0.1", ticket.port)).unwrap();
        let _silent: Vec<TcpStream> = std::iter::repeat_with(silent).take(50).collect();
        assert!(holder.fetch(&Ticket { secret: Secret::new(), ..ticket.clone() }).is_err());
        assert!(holder.fetch(&ticket) == Ok(bytes));
        assert!(holder.0.files().len() <= 1 + CALLERS);
    }

    #[test]
    fn a_call_that_is_not_answered_is_given_up() {
        let (_never_served, ticket) = Side::holding(vec![1]);
        let mut call = call(&ticket.encode()).unwrap();
        let error = fetch(&mut call, Instant::now() - 2 * PATIENCE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    }

    #[test]
    fn a_barrier_that_comes_both_ways_is_given_to_the_ranks_once() {
        let (mut holder, _) = Side::holding(vec![1]);
        assert!(holder.0.obey(7, Relay::Release(vec![1]), &mut holder.1).is_none());
        assert!(holder.0.files().is_empty());
        assert!(holder.0.obey(7, Relay::Release(vec![2]), &mut holder.1).is_some());
    }
}
