//! All-to-all and all-gather of slices. Short parts ride along the team's schedule, in a logarithmic number of letters of which one
//! member of each node sends those between nodes. Long parts go straight to their member.

use std::any::type_name;
use std::borrow::Cow;

use bytemuck::Pod;

use super::round::{Cargo, FIRST_TAG, Round};
use super::schedule::{Action, Step};
use super::{Body, Team};
use crate::engine::Lent;
use crate::{Result, os, wire};

/// The longest part that rides along, and the most that all of a member's may then be.
const LONGEST_RIDER: usize = 1 << 10;
const ALL_RIDERS: usize = 256 << 10;
/// The longest that does so when the same one is for all.
const LONGEST_SHARED_RIDER: usize = 16 << 10;
/// The bytes of a parcel before its contents.
const LABEL: usize = 12;
/// In place of a length: the part comes in a letter of its own.
const SENT_APART: u32 = u32::MAX;

/// Parcels back to back. Each is its sender's rank, its receiver's, a length, and the bytes.
struct Parcels<'t> {
    team: &'t Team,
    bytes: Vec<u8>,
}

fn write(parcels: &mut Vec<u8>, from: usize, to: usize, contents: Option<&[u8]>) {
    let len = contents.map_or(SENT_APART, |contents| contents.len() as u32);
    parcels.reserve(LABEL + contents.map_or(0, <[u8]>::len));
    parcels.extend_from_slice(bytemuck::bytes_of(&[from as u32, to as u32, len]));
    parcels.extend_from_slice(contents.unwrap_or_default());
}

pub(crate) fn read(mut parcels: &[u8]) -> impl Iterator<Item = (usize, usize, Option<&[u8]>)> {
    std::iter::from_fn(move || {
        let [from, to, len]: [u32; 3] = bytemuck::pod_read_unaligned(parcels.split_off(..LABEL)?);
        let contents =
            if len == SENT_APART { None } else { Some(parcels.split_off(..len as usize)?) };
        Some((from as usize, to as usize, contents))
    })
}

impl Cargo for Parcels<'_> {
    fn load(&mut self, step: &Step) -> Result<Cow<'_, [u8]>> {
        let mut leaving = Vec::with_capacity(self.bytes.len());
        let held = std::mem::take(&mut self.bytes);
        for (from, to, contents) in read(&held) {
            let leaves = to != self.team.rank && self.team.schedule.leads_to(step, to);
            write(if leaves { &mut leaving } else { &mut self.bytes }, from, to, contents);
        }
        Ok(leaving.into())
    }

    fn unload(&mut self, _: &Step, body: Body, _: &mut Vec<Lent>) -> Result<()> {
        let theirs = body.into_bytes();
        if self.bytes.is_empty() {
            self.bytes = theirs;
        } else {
            self.bytes.extend_from_slice(&theirs);
        }
        Ok(())
    }
}

/// Parcels that are for every member.
struct Circulars(Vec<u8>);

impl Cargo for Circulars {
    fn load(&mut self, _: &Step) -> Result<Cow<'_, [u8]>> {
        Ok(self.0[..].into())
    }

    fn unload(&mut self, step: &Step, body: Body, lent: &mut Vec<Lent>) -> Result<()> {
        let theirs = body.into_bytes();
        lent.clear();
        if step.action == Action::FromParent {
            self.0 = theirs;
        } else {
            self.0.extend_from_slice(&theirs);
        }
        Ok(())
    }
}

impl Round<'_> {
    /// What each member has for this one, by rank, given the parcels that have come and this one's own.
    fn unpack<T: Pod>(&self, parcels: &[u8], own: &[T]) -> Result<Vec<Vec<T>>> {
        let (here, mut apart) = (self.team.rank, Vec::new());
        let mut received = vec![Vec::new(); self.team.size()];
        for (from, _, contents) in read(parcels).filter(|&(from, ..)| from != here) {
            match contents {
                Some(bytes) => received[from] = wire::values_in(bytes),
                None => apart.push(from),
            }
        }
        // Starting from the next rank keeps all from turning to the same one at once.
        apart.sort_by_key(|&rank| (rank < here, rank));
        for rank in apart {
            received[rank] = self.receive_apart(FIRST_TAG, rank)?.into_values();
        }
        received[here] = os::buffer_for(own.len());
        received[here].extend_from_slice(own);
        Ok(received)
    }

    pub fn gather_slices<T: Pod>(&self, values: &[T]) -> Result<Vec<Vec<T>>> {
        let (team, bytes) = (self.team, bytemuck::cast_slice(values));
        let rider = (bytes.len() <= LONGEST_SHARED_RIDER).then_some(bytes);
        let mut circulars =
            Circulars(Vec::with_capacity(team.size() * (LABEL + rider.map_or(0, <[u8]>::len))));
        write(&mut circulars.0, team.rank, team.rank, rider);
        let apart = team.others().filter(|_| rider.is_none()).map(|rank| (rank, bytes));
        self.send_apart(FIRST_TAG, apart, || {
            self.sweep(&mut circulars, None)?;
            self.unpack(&circulars.0, values)
        })
    }
}

impl Team {
    /// [`all_gather`](Self::all_gather) for slices of plain data, which may differ in length.
    ///
    /// ```
    /// farspan::run_spmd(|team| Ok(assert_eq!(team.all_gather_slices(b"hi")?[0], b"hi")))?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn all_gather_slices<T: Pod + Send>(&self, values: &[T]) -> Result<Vec<Vec<T>>> {
        self.begin("all_gather_slices", type_name::<T>(), 0)?.gather_slices(values)
    }

    /// Sends `parts[rank]` to each member, and returns what each sent here. Lengths may differ.
    ///
    /// ```
    /// farspan::run_spmd(|team| {
    ///     let parts: Vec<_> = (0..team.size()).map(|to| vec![team.rank(); to + 1]).collect();
    ///     assert_eq!(team.all_to_all(&parts)?[0], vec![0; team.rank() + 1]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    #[track_caller]
    pub fn all_to_all<T: Pod>(&self, parts: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        assert_eq!(parts.len(), self.size(), "all_to_all takes one part for each member");
        let round = self.begin("all_to_all", type_name::<T>(), 0)?;
        let rides = |part: &[u8]| part.len() <= LONGEST_RIDER.min(ALL_RIDERS / self.size());
        let others = self.others().map(|to| (to, bytemuck::cast_slice(parts[to].as_ref())));
        let mut parcels = Parcels { team: self, bytes: Vec::new() };
        for (to, part) in others.clone().filter(|(_, part)| !part.is_empty()) {
            write(&mut parcels.bytes, self.rank, to, rides(part).then_some(part));
        }
        round.send_apart(FIRST_TAG, others.filter(|(_, part)| !rides(part)), || {
            round.sweep(&mut parcels, None)?;
            round.unpack(&parcels.bytes, parts[self.rank].as_ref())
        })
    }
}
