//! Letters: the messages of collectives. They wait here until the member that they are for asks for them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Weak;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Pod;

use crate::engine::{Afterwards, Engine, Envelope, Loan, Topic};

pub(crate) struct Letter {
    /// A locale.
    pub from: usize,
    pub team: u64,
    /// Which of the team's collectives it is part of.
    pub sequence: u64,
    /// Which of that collective's messages it is.
    pub tag: u16,
    /// A digest of what the sender takes that collective to be.
    pub signature: u64,
    pub body: Body,
}

pub(crate) enum Body {
    Bytes(Vec<u8>),
    /// Long contents that are still with the sender, and the family of its team.
    Loan(Box<(Loan, u64)>),
}

impl Body {
    #[inline]
    fn len(&self) -> usize {
        match self {
            Body::Bytes(bytes) => bytes.len(),
            Body::Loan(loan) => loan.0.len(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// # Safety
    /// `to` must be valid for all the bytes.
    unsafe fn write_to(self, to: *mut u8) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                Body::Bytes(bytes) => to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()),
                Body::Loan(loan) => loan.0.fetch(to),
            }
        }
    }

    pub fn copy_to(self, to: &mut [u8]) {
        assert_eq!(self.len(), to.len(), "members agree on the length");
        // SAFETY: the length was checked.
        unsafe { self.write_to(to.as_mut_ptr()) }
    }

    pub fn into_values<T: Pod>(self) -> Vec<T> {
        let count = self.len().div_ceil(size_of::<T>().max(1));
        assert_eq!(self.len(), count * size_of::<T>(), "members agree on the type");
        let mut values = crate::os::buffer_for::<T>(count);
        // SAFETY: the bytes fill that many values, of which any bytes are one.
        unsafe {
            self.write_to(values.as_mut_ptr().cast());
            values.set_len(count);
        }
        values
    }

    #[inline]
    pub fn into_bytes(self) -> Vec<u8> {
        match self {
            Body::Bytes(bytes) => bytes,
            loan => loan.into_values(),
        }
    }
}

pub(super) fn envelope(team: u64, sequence: u64, tag: u16, signature: u64) -> Envelope {
    Envelope(Topic::Letter, [team, sequence << 16 | u64::from(tag), signature])
}

#[derive(Default)]
pub(crate) struct Post {
    pub(super) letters: VecDeque<Letter>,
    /// Why no collective of a family of teams can complete any more.
    pub(super) failures: BTreeMap<u64, String>,
    /// How many collectives each live team has begun here.
    pub(super) teams: BTreeMap<u64, Weak<AtomicU64>>,
    /// The last collective (team and sequence) that another locale asked about, and so is reporting on.
    pub(super) probed: Option<(u64, u64)>,
    /// The collective that this locale asked about, and the locales that have reached it.
    pub(super) arrivals: Option<((u64, u64), Vec<usize>)>,
}

impl Post {
    #[inline(always)]
    pub fn receive(&mut self, from: usize, [team, place, signature]: [u64; 3], body: Body) {
        self.letters.push_back(Letter {
            from,
            team,
            sequence: place >> 16,
            tag: place as u16,
            signature,
            body,
        });
    }

    /// `from` has reached the collective with this team and sequence.
    pub fn note_whereabouts(&mut self, from: usize, [team, sequence, _]: [u64; 3]) {
        if let Some((_, arrived)) =
            self.arrivals.as_mut().filter(|(asked, _)| *asked == (team, sequence))
        {
            arrived.push(from);
        }
    }
}

impl Engine {
    /// The bytes are the family of the sender's team, and the terms.
    pub fn receive_loan(&mut self, from: usize, words: [u64; 3], bytes: &[u8]) {
        let [family, terms @ ..]: [u64; 6] = bytemuck::pod_read_unaligned(bytes);
        self.post.receive(from, words, Body::Loan(Box::new((Loan::new(from, terms), family))));
        self.refuse_loans();
    }

    pub fn fail_family(&mut self, family: u64, why: &str) {
        self.post.failures.entry(family).or_insert_with(|| why.to_owned());
        self.refuse_loans();
    }

    /// Ends the loans that nobody will ask for, since their lenders wait.
    fn refuse_loans(&mut self) {
        let Post { letters, failures, .. } = &mut self.post;
        let is_useless = |letter: &Letter| matches!(&letter.body, Body::Loan(loan) if failures.contains_key(&loan.1));
        while let Some(letter) =
            letters.iter().position(is_useless).and_then(|at| letters.remove(at))
        {
            self.afterwards.push(Afterwards::Drop(Box::new(letter)));
        }
    }

    /// `from` asks who has reached the collective with this team and sequence. Only those that have answer.
    pub fn answer_probe(&mut self, from: usize, words @ [team, sequence, _]: [u64; 3]) {
        let begun = self
            .post
            .teams
            .get(&team)
            .and_then(Weak::upgrade)
            .map_or(0, |count| count.load(Ordering::Relaxed));
        if begun >= sequence {
            self.post.probed = Some((team, sequence));
            self.send(from, Envelope(Topic::Whereabouts, words), [][..].into());
        }
    }
}
