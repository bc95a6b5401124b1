//! Where a coordinator listens and the secret that admits to it, and the call back to it.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::{Link, Pulse};
use crate::error::plain;
use crate::os::{self, Waits};
use crate::{Error, Result};

/// The key of one pool.
#[derive(Clone)]
pub struct Secret(pub(super) [u8; 32]);

impl Secret {
    pub fn new() -> Self {
        Self(os::random())
    }
}

#[derive(Clone)]
pub struct Ticket {
    pub secret: Secret,
    pub port: u16,
    pub addresses: Vec<IpAddr>,
}

/// A connection that has passed the handshake.
pub struct Call {
    pub link: Link,
    pub pulse: Option<Pulse>,
    /// This end's address.
    pub source: IpAddr,
}

impl Ticket {
    /// One word, which survives any starter's handling of a variable.
    pub fn encode(&self) -> String {
        let addresses = self.addresses.iter().map(|address| format!("/{address}"));
        format!("{}/{}{}", hex::encode(self.secret.0), self.port, addresses.collect::<String>())
    }

    pub fn decode(text: &str) -> Option<Self> {
        let mut words = text.trim().split('/');
        let secret = Secret(hex::decode(words.next()?).ok()?.try_into().ok()?);
        let port = words.next()?.parse().ok()?;
        Some(Self {
            secret,
            port,
            addresses: words.map(|word| word.parse().ok()).collect::<Option<_>>()?,
        })
    }

    /// Tries every address at once, since one that a firewall drops would hold up the rest.
    pub fn call(&self, patience: Duration) -> Result<Call> {
        let deadline = Instant::now() + patience;
        let (mut attempts, mut failures) = (Vec::new(), Vec::new());
        for &ip in &self.addresses {
            let attempt = os::start_connecting(SocketAddr::new(ip, self.port)).and_then(|stream| {
                Ok((stream.try_clone()?, Link::encrypted(stream, &self.secret, true)?))
            });
            match attempt {
                Ok((stream, link)) => attempts.push((ip, stream, link)),
                Err(error) => failures.push(format!("{ip}: {}", plain(error))),
            }
        }
        while !attempts.is_empty() && Instant::now() < deadline {
            let mut waits = Waits::new();
            for (index, (_, _, link)) in attempts.iter().enumerate() {
                match link.is_backed_up() {
                    true => waits.writable(link.output(), index),
                    false => waits.readable(link.input(), index),
                }
            }
            let Some(&index) = waits.wait(Some(deadline - Instant::now())).first() else {
                continue;
            };
            let (ip, stream, mut link) = attempts.swap_remove(index);
            match link.flush().and_then(|()| link.fill()).and_then(|_| stream.local_addr()) {
                Err(error) => failures.push(format!("{ip}: {}", plain(error))),
                Ok(_) if link.is_shaking_hands() => attempts.push((ip, stream, link)),
                Ok(local) => {
                    return Ok(Call { link, pulse: Pulse::of(&stream), source: local.ip() });
                }
            }
        }
        failures.extend(attempts.iter().map(|(ip, ..)| format!("{ip}: no answer")));
        Err(Error::failure(format!(
            "{} cannot reach the coordinator on port {} ({}); if a firewall is in the way, set `ports` to a range that it admits",
            farspan_host::hostname(),
            self.port,
            failures.join(", ")
        )))
    }
}
