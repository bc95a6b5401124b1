//! Packets between nodes. Each carries the job's token, without which it is dropped unread, and a
//! number, since providers need not keep messages in order.

use std::collections::HashMap;
use std::num::Wrapping;

use farspan_fabric::Endpoint;

/// The job's secret.
pub(crate) type Token = u128;

/// The token, the sender and the packet's number.
pub(super) const HEADER: usize = 24;

/// The sender, number and contents of a message that has the token.
pub(crate) fn open(token: Token, message: &[u8]) -> Option<(usize, Wrapping<u32>, &[u8])> {
    let (theirs, rest) = message.split_first_chunk()?;
    let (from, rest) = rest.split_first_chunk()?;
    let (number, packet) = rest.split_first_chunk()?;
    let (from, number) =
        (u32::from_le_bytes(*from) as usize, Wrapping(u32::from_le_bytes(*number)));
    (Token::from_le_bytes(*theirs) == token).then_some((from, number, packet))
}

pub(crate) struct Network {
    pub endpoint: Endpoint,
    token: Token,
    here: u32,
    /// By locale.
    sent: Vec<Wrapping<u32>>,
    received: Vec<Wrapping<u32>>,
    early: HashMap<(usize, Wrapping<u32>), Vec<u8>>,
}

impl Network {
    pub fn new(endpoint: Endpoint, token: Token, here: usize, locales: usize) -> Network {
        let counts = vec![Wrapping(0); locales];
        Network {
            endpoint,
            token,
            here: here as u32,
            sent: counts.clone(),
            received: counts,
            early: HashMap::new(),
        }
    }

    /// `head` has at most 32 bytes.
    #[inline]
    pub fn try_send(
        &mut self,
        to: usize,
        head: &[u8],
        body: &[u8],
    ) -> farspan_fabric::Result<bool> {
        let mut start = [0; HEADER + 32];
        start[..16].copy_from_slice(&self.token.to_le_bytes());
        start[16..20].copy_from_slice(&self.here.to_le_bytes());
        start[20..24].copy_from_slice(&self.sent[to].0.to_le_bytes());
        start[HEADER..][..head.len()].copy_from_slice(head);
        let sent = self.endpoint.try_send(to, &start[..HEADER + head.len()], body)?;
        self.sent[to] += u32::from(sent);
        Ok(sent)
    }

    /// The sender and contents of `message`, if it is this job's and the next from its sender.
    #[inline]
    pub fn admit<'m>(&mut self, message: &'m [u8]) -> Option<(usize, &'m [u8])> {
        let (from, number, packet) = open(self.token, message)?;
        let expected = self.received.get_mut(from)?;
        if number != *expected {
            self.early.insert((from, number), packet.to_vec());
            return None;
        }
        *expected += 1;
        Some((from, packet))
    }

    /// The next packet from `from`, if it had arrived early.
    #[inline]
    pub fn next_early(&mut self, from: usize) -> Option<Vec<u8>> {
        if self.early.is_empty() {
            return None;
        }
        self.early.remove(&(from, self.received[from])).inspect(|_| self.received[from] += 1)
    }
}
