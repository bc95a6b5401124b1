//! Counting operations and bytes by kind and by peer.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use farspan_pmi::traffic::Sent;

use crate::{Locale, job};

/// A kind of communication.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// A write to a locale's memory.
    Put,
    /// A read of it.
    Get,
    /// An atomic operation on it.
    Atomic,
    /// A remote call; the bytes are its arguments.
    Call,
    /// A message of a collective, a batch of updates or a halo.
    Collective,
}

const ACTIVITIES: [Activity; 5] =
    [Activity::Put, Activity::Get, Activity::Atomic, Activity::Call, Activity::Collective];

/// What this locale has started, of one kind and towards one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    /// The target, which may be this locale.
    pub peer: Locale,
    /// The kind.
    pub activity: Activity,
    /// How many operations.
    pub operations: u64,
    /// How many of the program's bytes they moved.
    pub bytes: u64,
}

pub(crate) struct Counters(Vec<[[AtomicU64; 2]; ACTIVITIES.len()]>);

impl Counters {
    pub fn new(locales: usize) -> Counters {
        Counters((0..locales).map(|_| Default::default()).collect())
    }

    #[inline(never)]
    pub fn add(&self, activity: Activity, peer: usize, len: usize) {
        let [operations, bytes] = &self.0[peer][activity as usize];
        operations.fetch_add(1, Relaxed);
        bytes.fetch_add(len as u64, Relaxed);
    }
}

/// This locale's counts so far, leaving out zeros. Nothing is counted unless `FARSPAN_STATS=1`, which also
/// prints them when the program ends, and keeps them for `farspan report`.
///
/// ```
/// farspan::run(|| {
///     for count in farspan::stats() {
///         println!("{:?} to {}: {} bytes", count.activity, count.peer, count.bytes);
///     }
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
pub fn stats() -> Vec<Count> {
    let by_peer = job::get().counters.iter().flat_map(|counters| crate::locales().zip(&counters.0));
    let counts = by_peer.flat_map(|(peer, row)| {
        ACTIVITIES.into_iter().zip(row).map(move |(activity, [operations, bytes])| Count {
            peer,
            activity,
            operations: operations.load(Relaxed),
            bytes: bytes.load(Relaxed),
        })
    });
    counts.filter(|count| count.operations > 0).collect()
}

/// Prints the counts, and leaves them with the launcher for `farspan report`.
pub(super) fn report() {
    let counts = stats();
    let sent = counts.chunk_by(|a, b| a.peer == b.peer).map(|counts| Sent {
        peer: counts[0].peer.index() as u32,
        operations: counts.iter().map(|count| count.operations).sum(),
        bytes: counts.iter().map(|count| count.bytes).sum(),
    });
    if let Ok(mut starter) = job::get().starter.lock() {
        // A launcher that has gone is noticed on finalising.
        let _ = starter.report_traffic(&sent.collect::<Vec<_>>());
    }
    for Count { peer, activity, operations, bytes } in counts {
        job::say(format_args!(
            "{activity:?} to locale {peer}: {operations} operations, {bytes} bytes"
        ));
    }
}
