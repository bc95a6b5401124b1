//! Letters: the messages of collectives. They wait here until the member that they are for asks for them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Weak;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::engine::{Engine, Envelope, Topic};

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
    pub bytes: Vec<u8>,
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
    pub fn receive(&mut self, from: usize, [team, place, signature]: [u64; 3], bytes: Vec<u8>) {
        self.letters.push_back(Letter {
            from,
            team,
            sequence: place >> 16,
            tag: place as u16,
            signature,
            bytes,
        });
    }

    pub fn fail(&mut self, family: u64, why: &str) {
        self.failures.entry(family).or_insert_with(|| why.to_owned());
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
