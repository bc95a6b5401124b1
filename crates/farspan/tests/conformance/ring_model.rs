//! The shared-memory ring under loom, which tries every interleaving that the memory orderings allow.

#[path = "../../src/transport/ring.rs"]
mod ring;

mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
}

use loom::sync::Arc;
use loom::thread;
use ring::{Bell, Ring};

fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

fn take<const CELLS: usize, const BULK: usize>(
    ring: &Ring<CELLS, BULK>,
    into: &mut Vec<(u32, Vec<u8>)>,
) {
    // SAFETY: each test receives on one thread.
    unsafe { ring.pop(|sender, bytes| into.push((sender, bytes.to_vec()))) };
}

#[test]
fn racing_senders_lose_and_mix_nothing() {
    // Three packets in two cells make one reuse a cell, and the long ones wrap the bulk bytes.
    explore(|| {
        let ring = Arc::new(Ring::<2, 512>::default());
        let senders = [(1, vec![130, 200]), (2, vec![190])].map(|(sender, lengths)| {
            let ring = ring.clone();
            thread::spawn(move || {
                let packets = lengths.into_iter().map(|len| vec![len as u8; len]);
                packets
                    .filter(|packet| ring.push(sender, &packet[..3], &packet[3..]))
                    .collect::<Vec<_>>()
            })
        });
        let mut received = Vec::new();
        (0..2).for_each(|_| take(&ring, &mut received));
        let accepted = senders.map(|sender| sender.join().unwrap());
        (0..2).for_each(|_| take(&ring, &mut received));
        assert!(received.len() >= 2, "a ring with room refused a packet");
        for (sender, accepted) in (1..).zip(accepted) {
            assert!(
                received
                    .iter()
                    .filter(|packet| packet.0 == sender)
                    .map(|packet| &packet.1)
                    .eq(&accepted)
            );
        }
    });
}

#[test]
fn a_receiver_that_sleeps_is_always_woken() {
    for (bell, urgent) in [(Bell::Any, false), (Bell::Urgent, true)] {
        explore(move || {
            let ring = Arc::new(Ring::<2, 512>::default());
            let theirs = ring.clone();
            let sender =
                thread::spawn(move || theirs.push(1, &[], &[1]) && theirs.must_wake(urgent));
            let sleeps = ring.listen(bell);
            assert!(sender.join().unwrap() || !sleeps);
        });
    }
}
