//! How a thread waits: it polls, then polls and yields, then sleeps and leaves the polling to the progress
//! thread. It learns from its yields whether the CPU is wanted, and if so skips the earlier stages.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::slots::Slot;
use super::{Engine, Guard, Shared, SlotId};

/// Polls between readings of the clock.
const POLLS: u32 = 16;
/// In a crowd, the polls for which answers are held back.
const HELD_POLLS: u32 = 32;
const SPIN: Duration = Duration::from_micros(40);
/// The time without events after which a thread sleeps. It doubles while sleeps turn out to be brief.
const PATIENCE: Duration = Duration::from_millis(1);
const MOST_PATIENCE: Duration = Duration::from_millis(16);
const BRIEF_SLEEP: Duration = Duration::from_micros(200);
/// A yield that took this long let another thread run.
const SHARED_YIELD: Duration = Duration::from_micros(2);
/// A yield that took this long gave a whole time slice away. A sleeper would have been woken sooner.
const COSTLY_YIELD: Duration = Duration::from_micros(900);

/// What a sleeping waiter is woken by.
#[derive(Clone, Copy)]
pub(crate) enum Rest {
    /// Any event.
    Watching,
    /// Any event, or a short time: other processes write memory without raising one.
    WatchingMemory,
    /// The end of this slot.
    Until(SlotId),
    /// Work for the pool.
    Idle,
}

/// What a thread has learned of its CPU.
#[derive(Clone, Copy, Default)]
struct Habits {
    /// Above zero while the CPU is taken to be shared. One quick yield proves little, so it counts down.
    sharing: u32,
    /// The number of waits in which to sleep without yielding, and how many it will be next time.
    sleepy_waits: u32,
    penalty: u32,
}

thread_local! {
    static HABITS: Cell<Habits> = Cell::default();
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The state of a wait that did not end at once.
struct Pace {
    began: Instant,
    last_event: Instant,
    patience: Duration,
    /// A long yield then goes to another locale, which may be the one that is awaited.
    crowded: bool,
    habits: Habits,
    /// Whether this thread was counted as running a call.
    left_pool: bool,
}

impl Pace {
    fn begin(engine: &mut Engine) -> Pace {
        let (now, mut habits) = (Instant::now(), HABITS.get());
        habits.sleepy_waits = habits.sleepy_waits.saturating_sub(1);
        let crowded = engine.watchdog.crowded;
        Pace {
            began: now,
            last_event: now,
            crowded,
            patience: if crowded { MOST_PATIENCE } else { PATIENCE },
            habits,
            left_pool: engine.block_worker(),
        }
    }

    /// Returns the time afterwards.
    fn give_way(&mut self) -> Instant {
        let before = Instant::now();
        thread::yield_now();
        let (taken, habits) = (before.elapsed(), &mut self.habits);

        habits.sharing = if taken > SHARED_YIELD { 64 } else { habits.sharing.saturating_sub(1) };
        if taken > COSTLY_YIELD && !self.crowded {
            habits.penalty = (2 * habits.penalty + 2).min(256);
            habits.sleepy_waits = habits.penalty;
        } else {
            habits.penalty = habits.penalty.saturating_sub(1);
        }
        before + taken
    }
}

impl Shared {
    /// The lock, for a thread that only wants to poll.
    fn lock_politely(&self) -> Guard<'_> {
        if self.contenders.load(Ordering::Relaxed) == 0 {
            return self.lock();
        }
        thread::yield_now();
        self.contend()
    }
}

impl Guard<'_> {
    /// Drives communication until `ready` gives a value.
    #[inline(always)]
    pub fn wait<T>(self, rest: Rest, mut ready: impl FnMut(&mut Engine) -> Option<T>) -> T {
        let mut found = None;
        self.wait_at_most(Duration::MAX, rest, &mut |engine| {
            found = ready(engine);
            found.is_some()
        });
        found.expect("the wait has no limit")
    }

    /// Waits for a slot and frees it.
    #[inline(always)]
    pub fn wait_for(self, slot: SlotId) -> Slot {
        self.wait(Rest::Until(slot), |engine| engine.slots.take(slot))
    }

    /// Drives communication until `ready` says so or the time is up, and returns which.
    pub fn wait_at_most(
        mut self,
        limit: Duration,
        rest: Rest,
        ready: &mut dyn FnMut(&mut Engine) -> bool,
    ) -> bool {
        let (shared, watches_memory) = (self.shared, matches!(rest, Rest::WatchingMemory));
        let sent = self.flush();
        if ready(&mut self) {
            self.depart();
            return true;
        }
        // A neighbour's answer often comes in less time than it takes to read the clock twice.
        let brisk = self.network.is_none()
            && self.watchdog.can_go_unattended()
            && HABITS.get().sharing == 0;
        for _ in 0..if brisk { 4 * POLLS } else { 0 } {
            if (self.poll() || watches_memory) && ready(&mut self) {
                self.depart();
                return true;
            }
        }
        let mut pace = Pace::begin(&mut self);
        let mut now = pace.began;
        self.attend(now);
        let mut engine = self;
        // Those who must answer need a turn first.
        if pace.crowded && sent {
            drop(engine);
            now = pace.give_way();
            engine = shared.lock_politely();
        }
        let mut held = 0;
        loop {
            // Reading the clock costs as much as a poll, or more.
            let mut active = false;
            let most = if pace.habits.sharing > 0 { 1 } else { POLLS };
            let (mut polls, mut done) = (0, false);
            // Just after an answer has gone to the network, the clock and the timer delay nobody.
            while !done && polls < most && !(active && engine.network.is_some()) {
                // In a crowd every message takes time from all, so if the wait ends here, answers leave
                // with whatever the program sends next.
                let happened = if pace.crowded { engine.receive() } else { engine.poll() };
                active |= happened;
                done = (happened || polls == 0 || watches_memory) && ready(&mut engine);
                polls += 1;
            }
            if !done {
                // It may be about to end: those that it waits for are running on the other CPUs.
                if pace.crowded && held < HELD_POLLS && engine.answer_awaited() {
                    held += polls;
                    continue;
                }
                held = 0;
                active |= engine.flush();
                let before = std::mem::replace(&mut now, Instant::now());
                active |= engine.moved_data(polls, now - before, active);
            }
            if done || now - pace.began > limit {
                HABITS.set(pace.habits);
                engine.resume_worker(pace.left_pool);
                engine.depart();
                return done;
            }
            if active {
                pace.last_event = now;
            }
            let quiet_for = now - pace.last_event;
            let spin = quiet_for < SPIN && pace.habits.sharing == 0;
            let surplus = matches!(rest, Rest::Idle) && engine.pool.others_are_looking();
            if surplus
                || (!spin && !active && (pace.habits.sleepy_waits > 0 || quiet_for > pace.patience))
            {
                engine =
                    engine.sleep(rest, limit.saturating_sub(now - pace.began), now - pace.began);
                let woke = Instant::now();
                // Only a wake that came at once suggests traffic that polling would serve better.
                if woke - now < BRIEF_SLEEP && !watches_memory {
                    (pace.last_event, pace.patience) = (woke, MOST_PATIENCE.min(2 * pace.patience));
                } else {
                    pace.patience = PATIENCE;
                }
                engine.attend(woke);
                now = woke;
                continue;
            }
            engine.attend(now);
            drop(engine);
            if !spin {
                now = pace.give_way();
            }
            engine = shared.lock_politely();
            if engine.network.is_some() {
                // Time spent waiting for the lock must not pass for moving data.
                now = Instant::now();
            }
        }
    }

    /// Sends what is waiting, and lets go.
    pub fn dispatch(mut self) {
        self.flush();
        self.depart();
    }

    /// Leaves nothing unsent without somebody to send it.
    fn depart(mut self) {
        if !self.outboxes.is_empty() {
            self.watchdog.remind();
        }
    }

    fn sleep(mut self, rest: Rest, remaining: Duration, waited: Duration) -> Self {
        let (shared, me) = (self.shared, thread::current());
        match rest {
            Rest::Watching | Rest::WatchingMemory => self.watchers.push(me.clone()),
            Rest::Until(slot) => {
                self.slots[slot].waker = Some(Waker::from(Arc::new(Unparker(me.clone()))))
            }
            Rest::Idle => self.pool.park(me.clone()),
        }
        let nap = (waited / 8).clamp(Duration::from_micros(50), Duration::from_millis(2));
        let limit =
            if matches!(rest, Rest::WatchingMemory) { remaining.min(nap) } else { remaining };
        // If there is work after all, it is done now, or by the progress thread when this one cannot.
        let busy = !self.arm() && self.poll();
        drop(self);
        if !busy {
            thread::park_timeout(limit);
        }
        let mut engine = shared.lock();
        engine.watchers.retain(|watcher| watcher.id() != me.id());
        engine.pool.unpark(&me);
        engine
    }
}
