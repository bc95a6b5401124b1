//! The threads that run ordinary calls. An idle one polls, so a call to an idle locale is run by the thread
//! that found it. Another is started whenever calls would otherwise wait behind ones that are blocked.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::Incoming;
use crate::engine::{Afterwards, Engine, Rest, Topic};
use crate::objects::Value;
use crate::{job, os};

/// As much as a main thread has. Only what is touched costs memory.
const STACK: usize = 8 << 20;
/// Idle threads beyond this many end.
const SPARE: usize = 16;
/// If no call starts for this long while some wait, those running are taken to be blocked.
const STUCK: Duration = Duration::from_micros(500);

enum Work {
    /// `counted` is false for a team's body, which runs for long and must not hold up calls.
    Call { call: Incoming, args: Vec<u8>, counted: bool },
    /// A per-locale value to drop.
    Dispose(Value),
}

pub(crate) struct Pool {
    queue: VecDeque<Work>,
    /// Idle threads that are awake, or about to be.
    looking: usize,
    parked: Vec<Thread>,
    /// Threads running calls and not waiting in the runtime, and how many there should be.
    running: usize,
    most_running: usize,
    /// Threads that have work, whether or not they wait.
    busy: usize,
    /// Since when nothing has been taken from a queue with work in it.
    stuck_since: Option<Instant>,
    /// Whether this locale has no program of its own to compute.
    serving: bool,
    closed: bool,
}

thread_local! {
    static COUNTED: Cell<bool> = const { Cell::new(false) };
}

impl Pool {
    pub fn new() -> Pool {
        Pool {
            queue: VecDeque::new(),
            looking: 0,
            parked: Vec::new(),
            running: 0,
            most_running: os::cpus().max(2),
            busy: 0,
            stuck_since: None,
            serving: false,
            closed: false,
        }
    }

    pub fn has_queue(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn others_are_looking(&self) -> bool {
        self.looking > 1
    }

    pub fn park(&mut self, thread: Thread) {
        self.looking -= 1;
        self.parked.push(thread);
    }

    /// A thread has woken, perhaps without being hired.
    pub fn unpark(&mut self, thread: &Thread) {
        if let Some(place) = self.parked.iter().position(|parked| parked.id() == thread.id()) {
            self.parked.remove(place);
            self.looking += 1;
        }
    }
}

impl Engine {
    fn hire(&mut self) {
        self.pool.looking += 1;
        self.afterwards
            .push(self.pool.parked.pop().map_or(Afterwards::StartWorker, Afterwards::Unpark));
    }

    fn staff(&mut self) {
        if self.pool.has_queue() && self.pool.looking == 0 {
            if self.pool.running < self.pool.most_running {
                self.hire()
            } else {
                self.watchdog.remind()
            }
        }
    }

    pub fn queue_call(&mut self, from: usize, topic: Topic, words: [u64; 3], args: Vec<u8>) {
        let call = self.incoming(from, words);
        self.pool.queue.push_back(Work::Call { call, args, counted: topic == Topic::Call });
        self.staff();
    }

    pub fn dispose(&mut self, value: Value) {
        self.pool.queue.push_back(Work::Dispose(value));
        self.staff();
    }

    /// Adds a thread if the running ones seem to be blocked outside the runtime.
    pub fn unblock_pool(&mut self, now: Instant) {
        if self.pool.has_queue()
            && self.pool.looking == 0
            && now - *self.pool.stuck_since.get_or_insert(now) >= STUCK
        {
            self.hire();
        }
    }

    /// Has an idle locale's thread resume polling.
    pub fn wake_idle_server(&mut self) {
        let Pool { serving, busy, looking, .. } = self.pool;
        if serving && busy == 0 && looking == 0 && !self.pool.parked.is_empty() {
            self.hire();
        }
    }

    /// This thread is about to wait. Returns what [`Self::resume_worker`] needs.
    pub fn block_worker(&mut self) -> bool {
        let counted = COUNTED.replace(false);
        if counted {
            self.pool.running -= 1;
            self.staff();
        }
        counted
    }

    pub fn resume_worker(&mut self, counted: bool) {
        COUNTED.set(counted);
        self.pool.running += usize::from(counted);
    }

    pub fn close_pool(&mut self) {
        self.pool.closed = true;
        while !self.pool.parked.is_empty() {
            self.hire();
        }
    }

    /// For a thread that is looking: work to do, or `Some(None)` if it should end.
    fn next_work(&mut self, may_retire: bool) -> Option<Option<Work>> {
        let pool = &mut self.pool;
        let work = pool.queue.pop_front();
        if work.is_none() && !pool.closed && !(may_retire && pool.parked.len() >= SPARE) {
            return None;
        }
        pool.looking -= 1;
        pool.busy += usize::from(work.is_some());
        pool.running += usize::from(matches!(work, Some(Work::Call { counted: true, .. })));
        pool.stuck_since = None;
        self.staff();
        Some(work)
    }
}

fn work(may_retire: bool) {
    let mut engine = job::engine();
    while let Some(work) = engine.wait(Rest::Idle, |engine| engine.next_work(may_retire)) {
        match work {
            Work::Call { mut call, args, counted } => {
                COUNTED.set(counted);
                let (status, reply) = call.run(&args, |body| crate::finish(body));
                COUNTED.set(false);
                call.object = None;
                engine = job::engine();
                engine.pool.running -= usize::from(counted);
                engine.send(call.from, call.answer(status), reply.into());
            }
            Work::Dispose(value) => {
                // The panic has been printed, and there is nobody to return it to.
                let _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
                engine = job::engine();
            }
        }
        engine.pool.busy -= 1;
        engine.pool.looking += 1;
    }
}

/// Runs calls on this thread until the program ends.
pub(crate) fn serve() {
    let mut engine = job::engine();
    engine.pool.serving = true;
    engine.pool.looking += 1;
    drop(engine);
    work(false);
}

pub(crate) fn start_worker() {
    let builder = std::thread::Builder::new().name("farspan-call".into()).stack_size(STACK);
    if let Err(error) = builder.spawn(|| work(true)) {
        job::fatal(format_args!(
            "cannot start a thread for a remote call: {error}; see `ulimit -u`"
        ));
    }
}
