//! The lifetime of things that a team creates together: regions and per-locale values.
//!
//! Dropping a handle never waits. Once the transfers started before the drop are complete, the locale
//! tells the object's home (its first member) that it has released it. When all have, the home tells them
//! to free it. So nothing is freed while an operation can still reach it.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use farspan_fabric::Registration;

use crate::budget::Reservation;
use crate::engine::{Afterwards, Engine, Envelope, IN_FAST_BODY, Topic};
use crate::job;
use crate::os::Mapping;

pub(crate) type Value = Arc<dyn Any + Send + Sync>;

/// A region's memory: this locale's part and its neighbours'.
#[derive(Default)]
pub(crate) struct Backing {
    pub mappings: Vec<Mapping>,
    pub reservation: Option<Reservation>,
}

#[derive(Default)]
pub(crate) struct Contents {
    pub backing: Backing,
    pub registration: Option<Registration>,
    pub value: Option<Value>,
}

struct Object {
    contents: Contents,
    members: Arc<[usize]>,
    /// At its home: how many members have released it.
    releases: usize,
}

#[derive(Default)]
pub(crate) struct Objects {
    live: BTreeMap<u64, Object>,
    /// Objects to release, each once the transfers before a ticket are complete.
    releasing: VecDeque<(u64, u64)>,
    /// Set once other locales may have left the job, and so cannot be told anything.
    pub abandoned: bool,
}

/// Objects whose handle was dropped. A fast call's body can do that while the engine is locked.
static DROPPED: Mutex<Vec<u64>> = Mutex::new(Vec::new());
static ANY_DROPPED: AtomicBool = AtomicBool::new(false);
/// How many objects have been dropped here but not yet freed.
static LINGERING: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn any_lingering() -> bool {
    LINGERING.load(Ordering::Relaxed) > 0
}

/// This locale's hold on an object.
pub(crate) struct Lease {
    pub id: u64,
}

impl Lease {
    /// Every member must do this, and then meet the others, before any drops its lease.
    pub fn new(id: u64, members: Arc<[usize]>, contents: Contents) -> Lease {
        job::engine().objects.live.insert(id, Object { contents, members, releases: 0 });
        Lease { id }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        LINGERING.fetch_add(1, Ordering::Relaxed);
        DROPPED.lock().unwrap_or_else(PoisonError::into_inner).push(self.id);
        ANY_DROPPED.store(true, Ordering::Release);
        if !IN_FAST_BODY.get() {
            let mut engine = job::engine();
            if engine.objects.abandoned {
                return;
            }
            engine.release_dropped();
            engine.flush();
            engine.watchdog.remind();
        }
    }
}

impl Objects {
    /// The per-locale values that are left when the job ends.
    pub fn take_values(&mut self) -> Vec<Value> {
        self.live.values_mut().filter_map(|object| object.contents.value.take()).collect()
    }

    pub fn value(&self, id: u64) -> Option<Value> {
        self.live.get(&id)?.contents.value.clone()
    }
}

impl Engine {
    #[inline]
    pub fn release_dropped(&mut self) {
        if ANY_DROPPED.load(Ordering::Acquire) || !self.objects.releasing.is_empty() {
            self.release_what_is_unused();
        }
    }

    fn release_what_is_unused(&mut self) {
        ANY_DROPPED.store(false, Ordering::Relaxed);
        let dropped = std::mem::take(&mut *DROPPED.lock().unwrap_or_else(PoisonError::into_inner));
        if self.objects.abandoned {
            return;
        }
        for id in dropped {
            let ticket = self.start_fence();
            self.objects.releasing.push_back((ticket, id));
        }
        while let Some(&(ticket, id)) = self.objects.releasing.front()
            && self.slots.finished_before(ticket)
        {
            self.objects.releasing.pop_front();
            self.send(
                self.objects.live[&id].members[0],
                Envelope(Topic::Release, [id, 0, 0]),
                [][..].into(),
            );
        }
    }

    /// A member has released the object with this id.
    pub fn count_release(&mut self, id: u64) {
        // A creation that failed part-way can leave the home without the object.
        let Some(object) = self.objects.live.get_mut(&id) else { return };
        object.releases += 1;
        if object.releases == object.members.len() && !self.objects.abandoned {
            for &member in object.members.clone().iter() {
                self.send(member, Envelope(Topic::Free, [id, 0, 0]), [][..].into());
            }
        }
    }

    /// All members have.
    pub fn free(&mut self, id: u64) {
        let Contents { backing, registration, value } =
            self.objects.live.remove(&id).expect("it was released").contents;
        if let Some(registration) = registration {
            self.network().endpoint.deregister(registration);
        }
        self.afterwards.push(Afterwards::Unmap(backing));
        if let Some(value) = value {
            self.dispose(value);
        }
    }
}

impl Backing {
    /// Gives the memory of a freed object back.
    pub fn unmap(self) {
        drop(self);
        LINGERING.fetch_sub(1, Ordering::Relaxed);
    }
}
