//! The state of a locale's communication, behind one lock. Whichever thread holds the lock moves
//! everything along: a thread that waits polls for itself, and the progress thread steps in when none has
//! for a moment.

mod inbound;
mod loan;
mod outbound;
pub(crate) mod record;
mod slots;
mod transfer;
mod wait;
mod watchdog;

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};

use std::task::Waker;
use std::thread::Thread;

use farspan_fabric::Event;
use spin::mutex::{SpinMutex, SpinMutexGuard};

pub(crate) use loan::{Lent, Loan};
pub(crate) use outbound::{Envelope, MAX_INLINE};
pub(crate) use record::Topic;
pub(crate) use slots::{SlotId, Then};
pub(crate) use transfer::{MOST_SPACED, PACK_LIMIT, Target};
pub(crate) use wait::Rest;
pub(crate) use watchdog::Watchdog;

use crate::call::Pool;
use crate::job;
use crate::objects::{Backing, Objects};

use crate::team::Post;
use crate::transport::{Network, Node};

pub(crate) struct Engine {
    pub node: Node,
    pub network: Option<Network>,
    /// Whether peers may already be closing their endpoints.
    pub closing: bool,
    /// The atomic types that the network handles, one bit each.
    network_atomics: u8,
    events: Vec<Event>,
    /// Polls in a row that left the network alone.
    network_skips: u32,
    outboxes: outbound::Outboxes,
    pub slots: slots::Slots,
    transfers: transfer::Transfers,
    pub watchdog: Watchdog,
    /// Threads asleep until anything happens.
    watchers: Vec<Thread>,
    pub pool: Pool,
    pub post: Post,
    pub objects: Objects,
    /// Work for the thread that next lets go of the lock.
    pub afterwards: Vec<Afterwards>,
}

// SAFETY: the raw pointers inside are buffers lent by operations, which any thread may fill.
unsafe impl Send for Engine {}

/// Something slow, or that runs the program's code, and so must not be done under the lock.
pub(crate) enum Afterwards {
    Wake(Waker),
    Unpark(Thread),
    StartWorker,
    Unmap(Backing),
    Drop(Box<dyn Send>),
}

impl Engine {
    pub fn new(
        node: Node,
        network: Option<Network>,
        watchdog: Watchdog,
        locales: usize,
        network_atomics: u8,
    ) -> Self {
        Engine {
            node,
            network,
            closing: false,
            network_atomics,
            events: Vec::new(),
            network_skips: 0,
            outboxes: outbound::Outboxes::new(locales),
            slots: Default::default(),
            transfers: Default::default(),
            watchdog,
            watchers: Vec::new(),
            pool: Pool::new(),
            post: Default::default(),
            objects: Default::default(),
            afterwards: Vec::new(),
        }
    }

    /// Sends what is waiting and handles what has arrived. Returns whether anything happened.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        let (sent, received) = (self.flush(), self.receive());
        if received {
            self.flush();
        } else if sent {
            self.note_activity();
        }
        sent || received
    }

    /// Handles what has arrived. Answers stay in the outboxes until the next flush.
    #[inline(always)]
    fn receive(&mut self) -> bool {
        let mut active = false;
        let inbox = self.node.inbox;
        let mut packets = 0;
        while packets < 64 {
            // SAFETY: `&mut self` makes this thread the only receiver.
            if !unsafe { inbox.ring.pop(|from, packet| self.handle(from as usize, packet)) } {
                break;
            }
            packets += 1;
        }
        // Polling the network can take a system call, which a neighbour should not have to wait for.
        if packets > 0 && self.network_skips < 8 {
            self.network_skips += 1;
        } else if self.network.is_some() {
            self.network_skips = 0;
            active |= self.poll_network();
        }
        active |= packets > 0;
        if active {
            self.note_activity();
        }
        active
    }

    #[inline(always)]
    fn note_activity(&mut self) {
        self.release_dropped();
        self.wake_watchers();
    }

    #[inline(always)]
    fn poll_network(&mut self) -> bool {
        let mut events = std::mem::take(&mut self.events);
        let active =
            self.network().endpoint.poll(&mut events).unwrap_or_else(|error| job::fatal(error));
        let active = active || !events.is_empty();
        for event in events.drain(..) {
            match event {
                Event::Message(message) => {
                    if let Some((from, packet)) = self.network().admit(&message) {
                        self.handle(from, packet);
                        while let Some(packet) = self.network().next_early(from) {
                            self.handle(from, &packet);
                        }
                    }
                    self.network().endpoint.recycle(message);
                }
                Event::Done(slot) => self.finish_native(SlotId::from_word(slot)),
                Event::Failed(peer, error) => self.lose(peer, &error),
            }
        }
        // Handling may have started operations that failed at once.
        events.append(&mut self.events);
        self.events = events;
        active
    }

    #[track_caller]
    pub fn network(&mut self) -> &mut Network {
        self.network
            .as_mut()
            .expect("other locales cannot be reached after farspan::run has returned")
    }

    fn lose(&self, peer: usize, cause: &dyn std::fmt::Display) {
        if !self.closing {
            job::lost(peer, cause);
        }
    }

    pub fn has_sent_everything(&self) -> bool {
        self.outboxes.is_empty()
    }

    /// Leaves the job, once no locale will send anything more.
    pub fn close(&mut self) {
        self.network = None;
        self.afterwards.push(Afterwards::Drop(Box::new(self.objects.take_values())));
        self.node.inbox.finished.store(true, Ordering::Release);
    }

    pub fn wake_watchers(&mut self) {
        self.afterwards.extend(self.watchers.drain(..).map(Afterwards::Unpark));
    }
}

thread_local! {
    /// Set while this thread runs a fast call's body, and so holds the lock.
    pub(crate) static IN_FAST_BODY: Cell<bool> = const { Cell::new(false) };
}

/// The engine and its lock.
pub(crate) struct Shared {
    /// Every packed operation takes it, so letting go must be a plain store. Contenders yield, then nap.
    engine: SpinMutex<Engine>,
    /// Threads that want the lock. Those that are merely polling stand back for them.
    contenders: AtomicUsize,
}

pub(crate) struct Guard<'s> {
    engine: ManuallyDrop<SpinMutexGuard<'s, Engine>>,
    shared: &'s Shared,
}

impl Shared {
    pub fn new(engine: Engine) -> Shared {
        Shared { engine: SpinMutex::new(engine), contenders: AtomicUsize::new(0) }
    }

    #[inline]
    fn try_lock(&self) -> Option<Guard<'_>> {
        let engine = self.engine.try_lock()?;
        Some(Guard { engine: ManuallyDrop::new(engine), shared: self })
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_> {
        self.try_lock().unwrap_or_else(|| self.contend())
    }

    #[cold]
    fn contend(&self) -> Guard<'_> {
        assert!(
            !IN_FAST_BODY.get(),
            "the body of a fast call must not communicate; use `on` instead"
        );
        self.contenders.fetch_add(1, Ordering::Relaxed);
        let mut attempts = 0u32;
        let guard = loop {
            match attempts {
                0..64 => std::hint::spin_loop(),
                64..68 => std::thread::yield_now(),
                _ => std::thread::sleep(std::time::Duration::from_micros(
                    (attempts / 4).min(1000).into(),
                )),
            }
            attempts = attempts.saturating_add(1);
            if !self.engine.is_locked()
                && let Some(guard) = self.try_lock()
            {
                break guard;
            }
        };
        self.contenders.fetch_sub(1, Ordering::Relaxed);
        guard
    }
}

impl Deref for Guard<'_> {
    type Target = Engine;
    #[inline]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for Guard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        let work = (!self.afterwards.is_empty()).then(|| std::mem::take(&mut self.afterwards));
        // SAFETY: the guard is not used again.
        unsafe { ManuallyDrop::drop(&mut self.engine) };
        if let Some(work) = work {
            run_afterwards(work);
        }
    }
}

#[cold]
fn run_afterwards(work: Vec<Afterwards>) {
    for item in work {
        match item {
            Afterwards::Wake(waker) => waker.wake(),
            Afterwards::Unpark(thread) => thread.unpark(),
            Afterwards::StartWorker => crate::call::start_worker(),
            Afterwards::Unmap(backing) => backing.unmap(),
            Afterwards::Drop(value) => drop(value),
        }
    }
}
