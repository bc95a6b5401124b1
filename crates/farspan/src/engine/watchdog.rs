//! The progress thread, and the timer by which it takes over.
//!
//! While some thread polls, it keeps pushing the timer back and nothing else wakes the progress thread.
//! When the timer does fire, the progress thread polls, then *arms*: from then on it is woken by the
//! network and by neighbours, until a thread attends again.

use std::num::Wrapping;
use std::time::{Duration, Instant};

use super::{Engine, Shared};
use crate::job;
use crate::os::{self, Alarm, Source};
use crate::transport::Bell;

/// The delay after a brief visit. Setting a timer is costly, so the delay doubles while polling goes on.
const SHORTEST: Duration = Duration::from_micros(120);
const LONGEST: Duration = Duration::from_millis(1);
/// The delay where locales take turns on a CPU. A thread that has not polled is then seldom computing.
const TURNS: Duration = Duration::from_millis(8);
/// The longest gap between polls of a provider that has no wait descriptor, and of one that has: not all
/// of a provider's own work shows on the descriptor.
const BLIND_TICK: Duration = Duration::from_millis(5);
const IDLE_TICK: Duration = Duration::from_millis(200);

/// Polls that took this much longer than idle ones would have were moving data.
const BUSY_POLL: Duration = Duration::from_micros(40);

pub(crate) struct Watchdog {
    alarm: &'static Alarm,
    /// Whether locales take turns on this one's CPUs.
    pub(super) crowded: bool,
    /// When the timer fires, if that is soon.
    due: Option<Instant>,
    delay: Duration,
    /// The present gap between polls while armed. It grows while nothing happens.
    tick: Duration,
    /// The least that a poll of the network has taken.
    idle_poll: Duration,
    short_waits: Wrapping<u8>,
    armed: bool,
    listening: bool,
    stopped: bool,
}

impl Watchdog {
    pub fn new(alarm: &'static Alarm, crowded: bool) -> Self {
        Watchdog {
            alarm,
            crowded,
            due: None,
            delay: SHORTEST,
            tick: SHORTEST,
            idle_poll: LONGEST,
            short_waits: Wrapping(0),
            armed: true,
            listening: false,
            stopped: false,
        }
    }

    fn set(&mut self, now: Instant, delay: Duration) {
        self.alarm.set(delay);
        self.due = Some(now + delay);
    }

    /// Whether somebody will poll soon.
    #[inline(always)]
    pub(super) fn is_due(&self) -> bool {
        self.due.is_some()
    }

    /// Makes sure that somebody polls soon.
    #[inline(always)]
    pub fn remind(&mut self) {
        if self.due.is_none() {
            self.set(Instant::now(), SHORTEST);
        }
    }

    /// Whether a short wait may leave the timer as it is. Most may; the rest keep it from firing.
    #[inline]
    pub(super) fn can_go_unattended(&mut self) -> bool {
        self.short_waits += 1;
        !self.armed && !self.short_waits.0.is_multiple_of(32)
    }

    pub fn stop(&mut self) {
        self.stopped = true;
        self.alarm.ring();
    }
}

impl Engine {
    fn listen_to_network(&mut self, on: bool) {
        if let Some(fd) = self.network.as_ref().and_then(|network| network.endpoint.wait_fd())
            && std::mem::replace(&mut self.watchdog.listening, on) != on
            && let Err(error) = self.watchdog.alarm.listen(fd, on)
        {
            job::fatal(format_args!("cannot wait on the network: {error}"));
        }
    }

    /// Whether polls that took this long were serving RMA, which raises no event at its target.
    pub(super) fn moved_data(&mut self, polls: u32, taken: Duration, active: bool) -> bool {
        if self.network.is_none() {
            return false;
        }
        let idle = &mut self.watchdog.idle_poll;
        // An active poll may have left the network alone.
        if !active {
            *idle = (taken / polls).min(*idle);
        }
        taken > *idle * 4 * polls + BUSY_POLL
    }

    /// Says that this thread is polling.
    pub(super) fn attend(&mut self, now: Instant) {
        if std::mem::take(&mut self.watchdog.armed) {
            self.node.inbox.ring.listen(Bell::Attended);
            self.listen_to_network(false);
            self.watchdog.tick = SHORTEST;
        }
        self.unblock_pool(now);
        let watchdog = &mut self.watchdog;
        watchdog.delay = match watchdog.due {
            Some(due) if due > now + watchdog.delay / 3 => return,
            _ if watchdog.crowded => TURNS,
            Some(_) => LONGEST.min(2 * watchdog.delay),
            None => SHORTEST,
        };
        watchdog.set(now, watchdog.delay);
    }

    /// Polls once, as a thread that may soon do so again.
    pub fn poll_now(&mut self) {
        self.poll();
        self.attend(Instant::now());
    }

    /// Leaves the polling to the progress thread. Returns false if there is work to do first.
    pub fn arm(&mut self) -> bool {
        self.watchdog.armed = true;
        let empty = self.node.inbox.ring.listen(if self.watchers.is_empty() {
            Bell::Urgent
        } else {
            Bell::Any
        });
        let quiet =
            empty && self.network.as_mut().is_none_or(|network| network.endpoint.may_sleep());
        self.listen_to_network(quiet);
        if !quiet {
            self.watchdog.remind();
        } else if self.watchdog.due.is_none() {
            self.schedule_tick();
        }
        quiet
    }

    /// Sets the timer for work that no descriptor will announce.
    fn schedule_tick(&mut self) {
        let endpoint = self.network.as_ref().map(|network| &network.endpoint);
        let backlog = !self.outboxes.is_empty()
            || self.pool.has_queue()
            || endpoint.is_some_and(|e| e.is_backlogged());
        let longest = match endpoint {
            _ if backlog => LONGEST,
            Some(endpoint) if endpoint.wait_fd().is_none() => BLIND_TICK,
            Some(_) => return self.watchdog.alarm.set(IDLE_TICK),
            None => return,
        };
        self.watchdog.tick = longest.min(self.watchdog.tick * 5 / 4);
        self.watchdog.alarm.set(self.watchdog.tick);
    }
}

impl Shared {
    /// The progress thread's whole life. `neighbour_ended` is called if the watched process ends.
    pub fn keep_progressing(&self, neighbour_ended: impl Fn()) {
        os::prefer_this_thread();
        let alarm = self.lock().watchdog.alarm;
        let mut source = Source::Doorbell;
        while self.take_over(source) {
            source = alarm.sleep();
            if source == Source::Neighbour {
                neighbour_ended();
            }
        }
    }

    /// Polls until all is quiet, unless another thread is attending. Returns false once stopped.
    fn take_over(&self, source: Source) -> bool {
        let mut fruitless = 0;
        loop {
            let mut engine = self.lock();
            let now = Instant::now();
            engine.watchdog.due.take_if(|due| *due <= now);
            if engine.watchdog.stopped || (!engine.watchdog.armed && engine.watchdog.due.is_some())
            {
                return !engine.watchdog.stopped;
            }
            let active = engine.poll();
            let moved_data = engine.moved_data(1, now.elapsed(), active);
            if active || moved_data {
                engine.watchdog.tick = SHORTEST;
            }
            if source == Source::Network || moved_data {
                // RMA raises no event here, yet more may follow, which a polling thread serves sooner.
                engine.wake_watchers();
                engine.wake_idle_server();
            }
            engine.unblock_pool(now);
            fruitless += u32::from(!active);
            if engine.arm() || fruitless > 16 {
                return true;
            }
        }
    }
}
