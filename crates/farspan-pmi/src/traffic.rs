//! What a rank has sent to each other one, which it leaves with Farspan's agent for the job's record.
//!
//! It travels as ordinary PMI-1 puts, so a launcher of another version only stores it.

/// The round of puts that carries it. Those of [`crate::client::Client::all_gather`] start at 1.
pub(crate) const ROUND: u32 = 0;
/// What the keys of that round start with.
pub(crate) const KEY: &str = "farspan-0-";

/// What a rank started towards one peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sent {
    /// The peer's rank.
    pub peer: u32,
    /// How many operations.
    pub operations: u64,
    /// How many bytes they moved.
    pub bytes: u64,
}

pub(crate) fn encode(sent: &[Sent]) -> Vec<u8> {
    let words = sent.iter().flat_map(|sent| [sent.peer.into(), sent.operations, sent.bytes]);
    words.flat_map(u64::to_le_bytes).collect()
}

pub(crate) fn decode(bytes: &[u8]) -> Vec<Sent> {
    let sent = |words: &[[u8; 8]; 3]| {
        let [peer, operations, bytes] = words.map(u64::from_le_bytes);
        Some(Sent { peer: peer.try_into().ok()?, operations, bytes })
    };
    bytes.as_chunks().0.as_chunks().0.iter().filter_map(sent).collect()
}
