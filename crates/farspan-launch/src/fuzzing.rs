//! The way in for the fuzzer, to what is otherwise private.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;

use crate::net::{Link, Ticket};
use crate::protocol::{FromAgent, Notice, Order, ToAgent};

/// Takes `bytes` as all that a peer has sent, in each of the roles that a peer can have.
pub fn protocol(bytes: &[u8]) {
    fn messages<T: DeserializeOwned>(link: &mut Link) -> io::Result<bool> {
        Ok(link.receive::<T>()?.is_some())
    }
    let roles = [
        |link: &mut Link| Ok(link.greeting()?.is_some()),
        messages::<FromAgent>,
        messages::<ToAgent>,
        messages::<Order>,
        messages::<Notice>,
    ];
    for take in roles {
        let (mut peer, ours) = UnixStream::pair().expect("there should be sockets to spare");
        let mut link = Link::private(ours, None).expect("a socket can be made nonblocking");
        peer.write_all(&bytes[..bytes.len().min(1 << 16)]).expect("a socket holds this much");
        while link.fill().unwrap_or(false) {}
        while take(&mut link).unwrap_or(false) {}
    }
    Ticket::decode(&String::from_utf8_lossy(bytes));
}
