//! Operations in flight. Each has a slot that counts its unfinished parts. A transfer also has a ticket,
//! in order of starting, which is how a fence knows that everything before it is complete.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::task::Waker;

use farspan_fabric::{Atomic, Registration};
use slab::Slab;

use super::record::Kind;
use super::{Afterwards, Engine, Envelope, Target};
use crate::call::Outstanding;

#[derive(Clone, Copy)]
pub(crate) struct SlotId(usize);

impl SlotId {
    pub fn from_word(word: u64) -> SlotId {
        SlotId(word as usize)
    }

    pub fn word(self) -> u64 {
        self.0 as u64
    }
}

/// What follows when a slot's parts have finished.
#[derive(Default)]
pub(crate) enum Then {
    #[default]
    Nothing,
    /// A full packet has been acknowledged.
    OpenWindow,
    /// The data has landed, so its signal may go.
    Signal(Target, Atomic),
    /// A long message has been read from its sender, whose slot must be told.
    Deliver { from: usize, envelope: Envelope, bytes: Vec<u8>, theirs: SlotId },
    /// A long message has been read by its receiver.
    Withdraw(Registration, Vec<u8>),
}

#[derive(Default)]
pub(crate) struct Slot {
    parts: usize,
    ticket: Option<u64>,
    pub waker: Option<Waker>,
    pub then: Then,
    pub call: Option<Outstanding>,
    /// Set when no handle is left, to the buffer that must live until the end.
    orphan: Option<Box<dyn Send>>,
}

#[derive(Default)]
pub(crate) struct Slots {
    slots: Slab<Slot>,
    /// The oldest unfinished ticket, and for it and each later one whether it has finished.
    oldest: u64,
    finished: VecDeque<bool>,
    /// The number of calls that have not returned.
    pub calls: usize,
}

impl Slots {
    /// A slot with one unfinished part, which its creator finishes after adding the others.
    pub fn open(&mut self) -> SlotId {
        SlotId(self.slots.insert(Slot { parts: 1, ..Slot::default() }))
    }

    /// The same, for something that fences wait for.
    pub fn open_transfer(&mut self) -> SlotId {
        let ticket = Some(self.next_ticket());
        self.finished.push_back(false);
        SlotId(self.slots.insert(Slot { parts: 1, ticket, ..Slot::default() }))
    }

    pub fn add_part(&mut self, id: SlotId) {
        self[id].parts += 1;
    }

    pub fn next_ticket(&self) -> u64 {
        self.oldest + self.finished.len() as u64
    }

    pub fn finished_before(&self, ticket: u64) -> bool {
        self.oldest >= ticket
    }

    pub fn is_finished(&self, id: SlotId) -> bool {
        self[id].parts == 0
    }

    /// Frees a slot if it has finished.
    pub fn take(&mut self, id: SlotId) -> Option<Slot> {
        self.is_finished(id).then(|| self.slots.remove(id.0))
    }

    /// Lets an unfinished slot free itself, and keeps `buffer` until it does.
    pub fn detach(&mut self, id: SlotId, buffer: Box<dyn Send>) {
        self[id].orphan = Some(buffer);
    }
}

impl Index<SlotId> for Slots {
    type Output = Slot;
    fn index(&self, id: SlotId) -> &Slot {
        &self.slots[id.0]
    }
}

impl IndexMut<SlotId> for Slots {
    fn index_mut(&mut self, id: SlotId) -> &mut Slot {
        &mut self.slots[id.0]
    }
}

impl Engine {
    /// Runs `start` with a transfer's slot that nobody will wait for, except by a fence.
    pub fn detached(&mut self, then: Then, start: impl FnOnce(&mut Engine, SlotId)) {
        let id = self.slots.open_transfer();
        self.slots[id].then = then;
        self.slots.detach(id, Box::new(()));
        start(self, id);
        self.finish_part(id);
    }

    pub fn finish_part(&mut self, id: SlotId) {
        let slot = &mut self.slots[id];
        slot.parts -= 1;
        if slot.parts > 0 {
            return;
        }
        match std::mem::take(&mut slot.then) {
            Then::Nothing => {}
            Then::OpenWindow => self.outboxes.unacknowledged -= 1,
            Then::Signal(target, atomic) => {
                slot.parts = 1;
                // SAFETY: nothing is fetched, and the slot's ticket keeps the target allocated.
                unsafe { self.atomic(target, atomic, std::ptr::null_mut(), Some(id)) };
                return self.finish_part(id);
            }
            Then::Deliver { from, envelope, bytes, theirs } => {
                self.append_word(from, Kind::Done, theirs.word());
                self.deliver(from, envelope, bytes.into());
            }
            Then::Withdraw(registration, bytes) => {
                self.network().endpoint.deregister(registration);
                self.afterwards.push(Afterwards::Drop(Box::new(bytes)));
            }
        }
        let slots = &mut self.slots;
        if let Some(ticket) = slots[id].ticket {
            slots.finished[(ticket - slots.oldest) as usize] = true;
            while slots.finished.front() == Some(&true) {
                slots.finished.pop_front();
                slots.oldest += 1;
            }
        }
        self.afterwards.extend(slots[id].waker.take().map(Afterwards::Wake));
        if let Some(buffer) = slots[id].orphan.take() {
            if let Some(call) = slots.take(id).and_then(|slot| slot.call) {
                call.abandon();
            }
            if size_of_val(&*buffer) > 0 {
                self.afterwards.push(Afterwards::Drop(buffer));
            }
        }
    }
}
