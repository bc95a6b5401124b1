//! Tells a cut link from a suspended peer.
//!
//! Both ends send heartbeats, but silence proves nothing: a suspended job is silent too. Its
//! kernel still acknowledges what it is sent, so after a silence the kernel here is asked.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use crate::os;

pub const HEARTBEAT: Duration = Duration::from_secs(2);
const SILENCE: Duration = Duration::from_secs(11);

/// The kernel's answer about every connection, which is asked for at most once.
#[derive(Default)]
pub struct Unanswered(OnceCell<HashSet<(u16, IpAddr, u16)>>);

/// When the other end of a TCP connection was last heard from.
pub struct Pulse {
    local_port: u16,
    remote: SocketAddr,
    heard: Instant,
}

impl Pulse {
    pub fn of(stream: &TcpStream) -> Option<Self> {
        Some(Self {
            local_port: stream.local_addr().ok()?.port(),
            remote: stream.peer_addr().ok()?,
            heard: Instant::now(),
        })
    }

    /// Watches sshd's connection, given the value of `SSH_CONNECTION`.
    pub fn of_ssh(connection: &str) -> Option<Self> {
        let [client, port, _, local_port] = connection.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let remote = SocketAddr::new(client.split('%').next()?.parse().ok()?, port.parse().ok()?);
        Some(Self { local_port: local_port.parse().ok()?, remote, heard: Instant::now() })
    }

    pub fn heard(&mut self) {
        self.heard = Instant::now();
    }

    pub fn is_cut(&self, unanswered: &Unanswered) -> bool {
        let connection = (self.local_port, self.remote.ip().to_canonical(), self.remote.port());
        self.heard.elapsed() > SILENCE
            && unanswered.0.get_or_init(os::unanswered).contains(&connection)
    }
}
