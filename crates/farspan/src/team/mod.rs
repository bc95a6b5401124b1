//! Teams: ordered sets of locales that make collective calls together.

pub(crate) mod all_to_all;

mod collectives;
pub(crate) mod courier;
pub(crate) mod exchange;
mod post;
mod round;
mod schedule;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) use post::{Body, Post};
pub(crate) use round::{FIRST_TAG, Round};
use schedule::Schedule;

use crate::engine::{Envelope, Topic};
use crate::error::panic_message;
use crate::job::Doom;
use crate::{Error, Locale, Result, job};

/// Locales that make collective calls together, each with a rank from 0.
///
/// All members must make the same calls in the same order. If they do not, every call returns
/// [`Error::Collective`], which names both call sites. A call that waits for a minute prints who is missing.
///
/// ```
/// farspan::run_spmd(|team| {
///     let half = team.split(team.rank() % 2, team.rank())?;
///     let ranks = half.all_gather(team.rank())?;
///     assert_eq!(ranks[half.rank()], team.rank());
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
///
/// A team belongs to one thread at a time, and cannot be sent to a remote call:
///
/// ```compile_fail,E0277
/// farspan::run_spmd(|team| std::thread::scope(|scope| scope.spawn(|| team.barrier()).join().unwrap()));
/// ```
pub struct Team {
    id: u64,
    /// The id of the team of all locales that it descends from. A failure in one team of a family is a
    /// failure in all, since a member may be waiting in any of them.
    family: u64,
    /// The locale of each rank.
    members: Arc<[usize]>,
    rank: usize,
    schedule: Schedule,
    /// Whether some member takes turns with other locales on its CPUs.
    crowded: bool,
    /// How many collectives it has begun. The engine reads it to answer probes.
    sequence: Arc<AtomicU64>,
    /// The name of the phase that it is in, if other collectives must wait for that to end.
    phase: Cell<Option<&'static str>>,
    /// What messages call its collectives, if they are made on behalf of another language.
    pub(crate) alias: Cell<Option<&'static str>>,
}

/// Combines two numbers into one that looks random.
#[inline]
pub(crate) const fn mix(a: u64, b: u64) -> u64 {
    let x = (a.rotate_left(23) ^ b.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15))
        .wrapping_mul(0xD6E8_FEB8_6659_FD93);
    x ^ x >> 32
}

#[inline]
fn digest(seed: u64, text: &str) -> u64 {
    let (words, rest) = text.as_bytes().as_chunks();
    let last = rest.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
    words.iter().fold(mix(seed, last), |digest, &word| mix(digest, u64::from_ne_bytes(word)))
}

impl Team {
    fn new(id: u64, family: u64, members: Arc<[usize]>) -> Team {
        let job = job::get();
        let rank = members
            .iter()
            .position(|&member| member == job.here)
            .expect("a locale is in its own teams");
        let about = members.iter().map(|&member| &job.members[member]);
        let crowded = about.clone().any(|member| member.crowded_host.is_some());
        let nodes: Vec<_> =
            about.map(|member| member.crowded_host.unwrap_or(member.node)).collect();
        let sequence = Arc::default();
        let teams = &mut job.engine.lock().post.teams;
        teams.retain(|_, team| team.strong_count() > 0);
        teams.insert(id, Arc::downgrade(&sequence));
        Team {
            id,
            family,
            members,
            rank,
            schedule: Schedule::new(&nodes, rank, crowded),
            crowded,
            sequence,
            phase: Cell::new(None),
            alias: Cell::new(None),
        }
    }

    /// A team of all locales, which all must make with the same id.
    pub(crate) fn of_all(id: u64) -> Team {
        Team::new(id, id, (0..job::get().members.len()).collect())
    }

    pub(crate) fn world() -> Team {
        Team::of_all(1)
    }

    /// The team whose one barrier ends the job.
    pub(crate) fn farewell() -> Team {
        Team::of_all(2)
    }

    pub(crate) fn fresh_id() -> u64 {
        static MADE: AtomicU64 = AtomicU64::new(0);
        mix(mix(0, job::get().here as u64), MADE.fetch_add(1, Relaxed))
    }

    /// This locale's place in the team.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The member with this rank. It panics if there is none.
    #[inline]
    #[track_caller]
    pub fn locale(&self, rank: usize) -> Locale {
        assert!(rank < self.size(), "there is no rank {rank}: the team has {}", self.size());
        Locale(self.members[rank])
    }

    pub(crate) fn members(&self) -> &Arc<[usize]> {
        &self.members
    }

    /// The other ranks, from the next one round, so that not all turn to the same one at once.
    pub(crate) fn others(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (self.rank + 1..self.size()).chain(0..self.rank)
    }

    pub(crate) fn is_crowded(&self) -> bool {
        self.crowded
    }

    /// Whether another member shares this locale's memory.
    pub(crate) fn has_neighbour(&self) -> bool {
        self.members.iter().filter(|&&member| job::get().shares_memory_with(member)).count() > 1
    }

    /// Collectively divides the team: members that give the same `colour` form a new one, ranked by `key`.
    #[track_caller]
    pub fn split(&self, colour: usize, key: usize) -> Result<Team> {
        let round = self.begin("split", "", 0)?;
        let mut all =
            round.gather((colour, key, self.rank), None)?.expect("every member gets the result");
        all.retain(|&(theirs, ..)| theirs == colour);
        all.sort_unstable();
        let members = all.iter().map(|&(.., rank)| self.members[rank]).collect();
        Ok(Team::new(mix(mix(self.id, round.sequence), colour as u64), self.family, members))
    }

    /// Collectively divides the team into the members that share memory.
    ///
    /// ```
    /// farspan::run_spmd(|team| Ok(assert!(team.split_by_node()?.locale(0).shares_memory())))?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn split_by_node(&self) -> Result<Team> {
        self.split(job::get().members[job::get().here].node, self.rank)
    }

    /// A team of some of this one's members, in the order given, made with no communication. Exactly those
    /// members must call it, with the same arguments. The same ranks need a new `label` each time.
    ///
    /// ```
    /// farspan::run_spmd(|team| match team.rank() {
    ///     0 => team.subset(&[0], 1).barrier(),
    ///     _ => Ok(()),
    /// })?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    pub fn subset(&self, ranks: &[usize], label: u64) -> Team {
        let id = ranks.iter().fold(mix(!self.id, label), |id, &rank| mix(id, rank as u64));
        Team::new(id, self.family, ranks.iter().map(|&rank| self.members[rank]).collect())
    }

    /// Begins the next collective. Members must agree on its name, its element type and `detail`.
    #[inline]
    #[track_caller]
    pub(crate) fn begin(
        &self,
        kind: &'static str,
        item: &'static str,
        detail: u64,
    ) -> Result<Round<'_>> {
        let site = Location::caller();
        if let Some(phase) = self.phase.get() {
            return Err(
                self.blame(&format_args!("{kind} at {site} is inside {phase}, on the same team"))
            );
        }
        let sequence = self.sequence.load(Relaxed) + 1;
        self.sequence.store(sequence, Relaxed);
        let signature = digest(digest(detail, kind), item);
        Ok(Round {
            team: self,
            sequence,
            signature,
            what: (kind, item),
            site,
            sweeps: Cell::new(0),
        })
    }

    /// Begins a collective on something that a team with `members` made.
    #[track_caller]
    pub(crate) fn begin_on(
        &self,
        members: &Arc<[usize]>,
        kind: &'static str,
        item: &'static str,
        detail: u64,
    ) -> Result<Round<'_>> {
        if !Arc::ptr_eq(members, &self.members) && *members != self.members {
            return Err(self.blame(&format_args!(
                "{kind} at {} needs the team that made the object",
                Location::caller()
            )));
        }
        self.begin(kind, item, detail)
    }

    /// Makes every collective of the family fail from now on, on all locales, and returns the first reason.
    fn fail(&self, why: &str) -> Error {
        let (mut engine, family) = (job::engine(), self.family);
        if !engine.post.failures.contains_key(&family) {
            engine.fail_family(family, why);
            for locale in crate::locales().filter(|&locale| locale != crate::here()) {
                engine.send(
                    locale.index(),
                    Envelope(Topic::Failure, [family, 0, 0]),
                    why.as_bytes().into(),
                );
            }
        }
        let first = engine.post.failures[&family].clone();
        engine.dispatch();
        Error::Collective(first)
    }

    /// The same, for a fault of this locale's.
    #[cold]
    pub(crate) fn blame(&self, cause: &dyn std::fmt::Display) -> Error {
        self.fail(&format!("{} failed: {cause}", job::get().name(job::get().here)))
    }

    /// Runs a body that all locales run together. It ends well on all of them or on none.
    pub(crate) fn perform<T>(
        self,
        body: impl FnOnce(&Team) -> Result<T>,
    ) -> std::thread::Result<Result<T>> {
        let mut doom = None;
        let mut give_up = |cause: &dyn std::fmt::Display| {
            let error = self.blame(cause);
            doom.get_or_insert_with(|| Doom::new(error.to_string()));
        };
        // The others must hear of a failure before this locale waits for anything.
        let attempt = || crate::finish(|| body(&self).inspect_err(|error| give_up(error)));
        let mut outcome = catch_unwind(AssertUnwindSafe(attempt));
        if let Ok(Ok(_)) = outcome
            && let Err(error) = self.end()
        {
            outcome = Ok(Err(error));
        }
        match &outcome {
            Ok(Ok(_)) => return outcome,
            Ok(Err(error)) => give_up(error),
            Err(panic) => give_up(&format_args!("it panicked: {}", panic_message(&**panic))),
        }
        // This team is new, so the failure does not reach it.
        let left = Team::of_all(!self.id).barrier();
        job::engine().post.letters.retain(|letter| letter.team != self.id);
        outcome.map(|result| left.and(result))
    }

    fn end(&self) -> Result<()> {
        let round = self.begin(round::END, "", 0)?;
        // A locale that knows of a failure must not help the others to end well.
        round.try_receive(job::engine(), |_| false)?;
        round.meet().map(drop)
    }
}
