//! One collective in progress: its letters, and what happens when members disagree or do not come.

use std::borrow::Cow;
use std::cell::Cell;
use std::panic::Location;
use std::time::Duration;

use super::post::{self, Body, Letter};
use super::schedule::{Action, Step};
use super::{Team, mix};
use crate::engine::{Engine, Envelope, Guard, Lent, MAX_INLINE, Rest, Topic};
use crate::{Activity, Error, Result, job};

/// Tags from here on are free for collectives to use. Those before count their sweeps.
pub(crate) const FIRST_TAG: u16 = 16;
/// A letter that describes its sender's collective, because the two differ.
const MISMATCH: u16 = u16::MAX;
/// The collective that follows every body.
pub(super) const END: &str = "the end of its body";
/// How long members have to say that they have arrived.
const PROBE_TIME: Duration = Duration::from_secs(1);

pub(crate) struct Round<'t> {
    pub team: &'t Team,
    pub(super) sequence: u64,
    pub(super) signature: u64,
    /// Its name and its element type.
    pub(super) what: (&'static str, &'static str),
    pub(super) site: &'static Location<'static>,
    pub(super) sweeps: Cell<u16>,
}

/// What a collective puts in the letters of a sweep, and does with those that it gets.
pub(super) trait Cargo {
    /// Bytes that are borrowed may be lent. They must then stay as they are until the sweep ends, or until
    /// `lent` has been cleared.
    fn load(&mut self, step: &Step) -> Result<Cow<'_, [u8]>>;
    /// Clearing `lent` waits for the borrowers. The step's peer may be waiting likewise, for `body`.
    fn unload(&mut self, step: &Step, body: Body, lent: &mut Vec<Lent>) -> Result<()>;
}

struct Empty;

impl Cargo for Empty {
    fn load(&mut self, _: &Step) -> Result<Cow<'_, [u8]>> {
        Ok(Cow::default())
    }

    fn unload(&mut self, _: &Step, _: Body, _: &mut Vec<Lent>) -> Result<()> {
        Ok(())
    }
}

/// Takes letters that arrive during a sweep with a tag of the collective's own.
pub(crate) type Serve<'s> = Option<&'s mut dyn FnMut(Letter) -> Result<()>>;

impl Round<'_> {
    fn describe(&self) -> String {
        if let Some(alias) = self.team.alias.get() {
            return alias.to_owned();
        }
        match self.what {
            (END, _) => END.to_owned(),
            (kind, "") => format!("{kind} at {}", self.site),
            (kind, item) => format!("{kind} of {item} at {}", self.site),
        }
    }

    fn whereabouts(&self) -> String {
        format!("{} reached {}", job::get().name(job::get().here), self.describe())
    }

    /// Counts a letter for the member with this rank, and gives its locale and envelope.
    #[inline]
    pub fn address(&self, rank: usize, tag: u16, len: usize) -> (usize, Envelope) {
        let to = self.team.members[rank];
        job::get().count(Activity::Collective, to, len);
        (to, post::envelope(self.team.id, self.sequence, tag, self.signature))
    }

    /// Sends a letter to the member with this rank, by the next flush or wait.
    #[inline]
    pub fn post(&self, engine: &mut Engine, rank: usize, tag: u16, bytes: Cow<'_, [u8]>) {
        let (to, envelope) = self.address(rank, tag, bytes.len());
        engine.send(to, envelope, bytes);
    }

    /// The same, but long bytes that are borrowed are lent, and so never copied here.
    ///
    /// # Safety
    /// They must stay as they are until `lent` has been cleared or dropped.
    #[inline]
    pub unsafe fn post_or_lend(
        &self,
        engine: &mut Engine,
        rank: usize,
        tag: u16,
        bytes: Cow<'_, [u8]>,
        lent: &mut Vec<Lent>,
    ) {
        if bytes.len() <= MAX_INLINE || matches!(bytes, Cow::Owned(_)) {
            return self.post(engine, rank, tag, bytes);
        }
        let (to, Envelope(_, words)) = self.address(rank, tag, bytes.len());
        // SAFETY: passed on to the caller.
        let (loan, terms) = unsafe { engine.lend(to, &bytes) };
        lent.push(loan);
        let contents = [&[self.team.family][..], &terms].concat();
        engine.send(to, Envelope(Topic::Loan, words), bytemuck::cast_slice(&contents).into());
    }

    /// Sends a part to each of some members, outside the schedule, while `meanwhile` runs.
    pub fn send_apart<'p, R>(
        &self,
        tag: u16,
        parts: impl Iterator<Item = (usize, &'p [u8])>,
        meanwhile: impl FnOnce() -> R,
    ) -> R {
        let mut lent = Vec::new();
        for (rank, part) in parts {
            // SAFETY: the parts are borrowed for longer than `lent` lives.
            unsafe { self.post_or_lend(&mut job::engine(), rank, tag, part.into(), &mut lent) };
        }
        meanwhile()
    }

    /// Waits for what the member with this rank sends apart.
    pub fn receive_apart(&self, tag: u16, rank: usize) -> Result<Body> {
        let wanted = |letter: &Letter| letter.tag == tag && letter.from == self.team.members[rank];
        Ok(self.receive(job::engine(), wanted)?.body)
    }

    /// Whether something has come: a letter of this collective that is `wanted` or that disagrees, which is
    /// then put in `found`, or word of a failure.
    #[inline(always)]
    fn find(
        &self,
        engine: &mut Engine,
        wanted: &impl Fn(&Letter) -> bool,
        found: &mut Option<Letter>,
    ) -> bool {
        let post = &mut engine.post;
        if !post.failures.is_empty() && post.failures.contains_key(&self.team.family) {
            return true;
        }
        let matters = |it: &Letter| {
            it.team == self.team.id
                && it.sequence == self.sequence
                && (it.signature != self.signature || wanted(it))
        };
        match post.letters.iter().position(matters) {
            None => return false,
            Some(0) => *found = post.letters.pop_front(),
            Some(place) => *found = post.letters.remove(place),
        }
        true
    }

    #[inline(always)]
    fn accept(&self, found: Option<Letter>) -> Result<Letter> {
        match found {
            Some(letter) if letter.signature == self.signature && letter.tag != MISMATCH => {
                Ok(letter)
            }
            trouble => Err(self.explain(trouble)),
        }
    }

    #[cold]
    fn explain(&self, trouble: Option<Letter>) -> Error {
        match trouble {
            Some(theirs) if theirs.tag == MISMATCH => {
                let mut both =
                    [self.whereabouts(), String::from_utf8_lossy_owned(theirs.body.into_bytes())];
                if theirs.from < job::get().here {
                    both.reverse();
                }
                let [first, second] = both;
                let why = format!("mismatched collectives: {first}, but {second}");
                self.team.fail(&format!("{why}; all members must make the same calls, on the same objects, with the same root"))
            }
            // The sender cannot finish without us, so it is still there to put the two sides together.
            Some(Letter { from: with, body, .. }) => {
                drop(body);
                let (mut engine, mut found) = (job::engine(), None);
                let envelope =
                    post::envelope(self.team.id, self.sequence, MISMATCH, self.signature);
                engine.send(with, envelope, self.whereabouts().into_bytes().into());
                engine.wait(Rest::Watching, |engine| {
                    self.find(engine, &|_| false, &mut found).then_some(())
                });
                self.explain(found)
            }
            None => Error::Collective(job::engine().post.failures[&self.team.family].clone()),
        }
    }

    /// A letter of this collective that is `wanted`, if one has arrived.
    pub fn try_receive(
        &self,
        mut engine: Guard<'_>,
        wanted: impl Fn(&Letter) -> bool,
    ) -> Result<Option<Letter>> {
        let mut found = None;
        let arrived = self.find(&mut engine, &wanted, &mut found);
        drop(engine);
        arrived.then(|| self.accept(found)).transpose()
    }

    /// Waits for a letter of this collective that is `wanted`.
    #[inline(always)]
    pub fn receive(&self, engine: Guard<'_>, wanted: impl Fn(&Letter) -> bool) -> Result<Letter> {
        let mut found = None;
        self.await_arrival(engine, &mut |engine| self.find(engine, &wanted, &mut found));
        self.accept(found)
    }

    #[inline(always)]
    fn await_arrival(&self, engine: Guard<'_>, arrived: &mut dyn FnMut(&mut Engine) -> bool) {
        // Members' times differ so that the first to ask can report for all.
        let patience =
            job::get().settings.stall + Duration::from_millis(20 * self.team.rank.min(500) as u64);
        if !engine.wait_at_most(patience, Rest::Watching, arrived) {
            self.await_overdue(patience, arrived);
        }
    }

    #[cold]
    fn await_overdue(&self, mut waited: Duration, arrived: &mut dyn FnMut(&mut Engine) -> bool) {
        let mut wait = |limit| job::engine().wait_at_most(limit, Rest::Watching, arrived);
        loop {
            if self.probe() {
                if wait(PROBE_TIME) {
                    return;
                }
                self.report_absentees(waited);
            }
            if wait(waited) {
                return;
            }
            waited *= 2;
        }
    }

    /// Asks who has arrived, unless another member has just asked.
    fn probe(&self) -> bool {
        let (mut engine, this) = (job::engine(), (self.team.id, self.sequence));
        if engine.post.probed.take() == Some(this) {
            return false;
        }
        engine.post.arrivals = Some((this, vec![job::get().here]));
        for &member in self.team.members.iter().filter(|&&member| member != job::get().here) {
            engine.send(member, Envelope(Topic::Probe, [this.0, this.1, 0]), [][..].into());
        }
        true
    }

    fn report_absentees(&self, waited: Duration) {
        let Some((_, mut arrived)) = job::engine().post.arrivals.take() else { return };
        arrived.sort_unstable();
        let absent: Vec<_> = self
            .team
            .members
            .iter()
            .filter(|member| arrived.binary_search(member).is_err())
            .collect();
        let mut names: Vec<_> =
            absent.iter().take(8).map(|&&member| job::get().name(member)).collect();
        if absent.len() > names.len() {
            names.push(format!("{} more", absent.len() - names.len()));
        }
        if !absent.is_empty() {
            let (place, seconds) = (self.describe(), waited.as_secs());
            job::say(format_args!(
                "has waited {seconds} s in {place}; not arrived: {}",
                names.join(", ")
            ));
        }
    }

    /// Sends letters along the team's schedule. No member finishes before all have begun.
    pub(super) fn sweep(&self, cargo: &mut impl Cargo, mut serve: Serve<'_>) -> Result<()> {
        let tag = self.sweeps.replace(self.sweeps.get() + 1);
        let mut lent = Vec::new();
        for step in &self.team.schedule.steps {
            let sends = !matches!(step.action, Action::FromChild | Action::FromParent);
            let bytes = sends
                .then(|| cargo.load(step))
                .transpose()
                .map_err(|error| self.team.blame(&error))?;
            let mut engine = job::engine();
            if let Some(bytes) = bytes {
                // SAFETY: a cargo leaves its bytes alone for as long as that takes.
                unsafe { self.post_or_lend(&mut engine, step.peer, tag, bytes, &mut lent) };
            }
            if matches!(step.action, Action::ToChild | Action::ToParent) {
                engine.dispatch();
                continue;
            }
            let (from, serving) = (self.team.members[step.peer], serve.is_some());
            let wanted = |letter: &Letter| {
                (letter.tag == tag && letter.from == from) || (serving && letter.tag >= FIRST_TAG)
            };
            let mut letter = self.receive(engine, wanted)?;
            while let Some(serve) = serve.as_mut().filter(|_| letter.tag >= FIRST_TAG) {
                serve(letter)?;
                letter = self.receive(job::engine(), wanted)?;
            }
            cargo.unload(step, letter.body, &mut lent).map_err(|error| self.team.blame(&error))?;
        }
        Ok(())
    }

    /// Waits until every member has come this far, handing the collective's own letters to `serve`.
    pub fn meet_serving(&self, serve: Serve<'_>) -> Result<()> {
        self.sweep(&mut Empty, serve)
    }

    /// Waits until every member has come this far. Returns an id that is this collective's alone.
    pub fn meet(&self) -> Result<u64> {
        self.meet_serving(None).map(|()| mix(self.team.id, self.sequence) | 1)
    }
}
