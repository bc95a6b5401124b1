//! Lending bytes to another locale, which fetches them straight to where it wants them.

use farspan_fabric::{Direction, Registration, Window};

use super::outbound::ROOM;
use super::record::{Kind, WORD, header};
use super::{Engine, SlotId};
use crate::job;

/// The lender's side. Dropping it waits until the borrower is done.
pub(crate) struct Lent {
    slot: SlotId,
    registration: Option<Registration>,
}

/// The borrower's side. Dropping it ends the loan. Neither side may be dropped under the engine's lock.
pub(crate) struct Loan {
    lender: usize,
    /// The lender's slot, and the bytes' address, length and window.
    terms: [u64; 5],
}

impl Engine {
    /// Returns the terms, of which `to` must make a [`Loan`].
    ///
    /// # Safety
    /// The bytes must stay as they are until the result has been dropped.
    pub unsafe fn lend(&mut self, to: usize, bytes: &[u8]) -> (Lent, [u64; 5]) {
        let (start, len) = (bytes.as_ptr().cast_mut(), bytes.len());
        // SAFETY: the registration only allows reading, and is withdrawn with the loan.
        let registration = (!self.node.reaches(to))
            .then(|| unsafe { self.network().endpoint.register(start, len, false) });
        let registration = registration.transpose().unwrap_or_else(|error| job::fatal(error));
        let (slot, window) =
            (self.slots.open(), registration.as_ref().map(|it| it.window).unwrap_or_default());
        (
            Lent { slot, registration },
            [slot.word(), start as u64, len as u64, window.address, window.key],
        )
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        job::engine().wait_for(self.slot);
        if let Some(registration) = self.registration.take() {
            job::engine().network().endpoint.deregister(registration);
        }
    }
}

impl Loan {
    pub fn new(lender: usize, terms: [u64; 5]) -> Loan {
        Loan { lender, terms }
    }

    pub fn len(&self) -> usize {
        self.terms[2] as usize
    }

    /// # Safety
    /// `to` must be valid for all the bytes.
    pub unsafe fn fetch(self, to: *mut u8) {
        let ([_, start, _, address, key], len) = (self.terms, self.len());
        job::engine().complete(|engine, slot| {
            if !engine.node.reaches(self.lender) {
                // SAFETY: the transfer is complete before this function returns.
                return unsafe {
                    engine.native(
                        Direction::Get,
                        self.lender,
                        to,
                        Window { address, key },
                        len,
                        slot,
                    )
                };
            }
            let record = [header(Kind::Fetch, 0, start), (len as u64).to_ne_bytes()];
            engine.reserve_urgent(self.lender, 2 * WORD).extend_from_slice(record.as_flattened());
            let answers = &mut engine.outboxes.peers[self.lender].answers;
            answers.extend((0..len).step_by(ROOM).map(|offset| to.wrapping_add(offset)));
            engine.confirm(self.lender, slot);
        });
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut engine = job::engine();
        engine.append_word(self.lender, Kind::Done, self.terms[0]);
        engine.dispatch();
    }
}
