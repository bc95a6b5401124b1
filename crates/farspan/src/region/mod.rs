//! Memory that a team can reach: one part on each member, mapped by its neighbours and registered with
//! the network.

mod remote;

use std::num::NonZeroU64;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use farspan_fabric::Window;
use serde::{Deserialize, Serialize};

pub(crate) use remote::Group;
pub use remote::{Completion, Remote, Shape};

use crate::budget::{Reservation, memory_limit};
use crate::engine::{Rest, Target};
use crate::objects::{self, Contents, Lease};
use crate::os::{self, Mapping, SharedFile};
use crate::{Error, Locale, Result, Team, job};

/// A part must have addresses of 48 bits, and its length must survive rounding.
const LARGEST: usize = 1 << 46;
/// How long an allocation that does not fit waits for dropped arrays to be freed.
const WAIT_FOR_FREE: Duration = Duration::from_secs(3);

/// When a region's pages are allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Commit {
    /// At once, as huge pages where the system has them. Random access is then much faster.
    Now,
    /// As they are touched.
    Lazily,
}

/// One member's part, as seen from here.
#[repr(align(64))]
pub(crate) struct Part {
    /// Where it is mapped, or null if operations on it must take the slow path.
    pub direct: *mut u8,
    /// The same for atomic operations.
    pub direct_atomic: *mut u8,
    /// Where it is mapped, or null if it is on another node.
    pub mapped: *mut u8,
    pub target: Target,
    /// The locale whose CPU does deferred atomics on it, and its address there, if they are packed. Beside a
    /// network those on mapped parts are packed too, for this locale: it then overlaps their cache misses,
    /// and the program has no branch to mispredict.
    pub actor: Option<(u32, NonZeroU64)>,
    pub len: usize,
}

/// Untyped memory with a part on each member of a team. Dropping it does not wait for anyone; the memory
/// is freed once all members have.
///
/// ```
/// use farspan::raw::{Commit, Completion, Region};
///
/// farspan::run_spmd(|team| {
///     let region = Region::allocate(team, 4096, Commit::Lazily)?;
///     let next = (team.rank() + 1) % team.size();
///     // SAFETY: the rank and the range are inside the region, and the source has two bytes.
///     unsafe { region.at(next, 100).put(b"hi".as_ptr(), 2, Completion::Remote) };
///     team.barrier()?;
///     // SAFETY: nobody is writing any more.
///     assert_eq!(unsafe { *region.local().add(101) }, b'i');
///     Ok(())
/// })?;
/// # Ok::<(), farspan::Error>(())
/// ```
pub struct Region {
    pub(crate) parts: Box<[Part]>,
    pub(crate) rank: usize,
    pub(crate) lease: Lease,
}

// SAFETY: the pointers lead to memory that is shared by design, and stays mapped while the lease lives.
unsafe impl Send for Region {}
// SAFETY: as above; the fields never change.
unsafe impl Sync for Region {}

/// What a member tells the others of its part.
#[derive(Serialize, Deserialize)]
struct Advert {
    fd: Option<i32>,
    address: u64,
    len: usize,
    window: (u64, u64),
}

#[derive(Clone, Serialize, Deserialize)]
enum Refusal {
    Budget { requested: u64, available: u64, limit: u64 },
    System(String),
}

impl Refusal {
    fn system(error: impl std::fmt::Display) -> Refusal {
        Refusal::System(error.to_string())
    }

    fn of(self, locale: Locale) -> Error {
        match self {
            Refusal::Budget { requested, available, limit } => {
                Error::OutOfMemory { locale, requested, available, limit }
            }
            Refusal::System(why) => {
                Error::Allocation(format!("{}: {why}", job::get().name(locale.index())))
            }
        }
    }
}

/// This member's part, before the others know of it.
struct Own {
    start: *mut u8,
    file: Option<SharedFile>,
    contents: Contents,
}

/// Claims memory, first giving arrays that have been dropped everywhere time to be freed.
fn reserve(len: usize, private: bool) -> Result<Reservation, Refusal> {
    let began = Instant::now();
    loop {
        let lingering = objects::any_lingering();
        match Reservation::new(len as u64, private) {
            Ok(reservation) if len <= LARGEST => return Ok(reservation),
            Ok(_) => return Err(Refusal::System(format!("cannot map {len} bytes"))),
            Err(_)
                if lingering && len as u64 <= memory_limit() && began.elapsed() < WAIT_FOR_FREE =>
            {
                job::engine()
                    .wait_at_most(Duration::from_millis(1), Rest::Watching, &mut |_| false);
            }
            Err(available) => {
                return Err(Refusal::Budget {
                    requested: len as u64,
                    available,
                    limit: memory_limit(),
                });
            }
        }
    }
}

/// Even an empty part has a page, so that its address is aligned and can be registered.
fn mapped_len(len: usize) -> usize {
    len.max(1).next_multiple_of(os::page_size())
}

impl Own {
    fn allocate(len: usize, shared: bool, commit: Commit) -> Result<Own, Refusal> {
        let mut contents = Contents::default();
        contents.backing.reservation = Some(reserve(len, !shared)?);
        let failed = |error| Refusal::System(format!("cannot map {len} bytes: {error}"));
        let file =
            shared.then(|| SharedFile::create(mapped_len(len))).transpose().map_err(failed)?;
        let mapping = file
            .as_ref()
            .map_or_else(|| Mapping::private(mapped_len(len)), |file| file.map(mapped_len(len)));
        let mut mapping = mapping.map_err(failed)?;
        if commit == Commit::Now {
            if shared {
                mapping.commit_huge_pages();
            }
            mapping.commit_tail();
        }
        let start = mapping.start;
        contents.backing.mappings.push(mapping);
        Ok(Own { start, file, contents })
    }

    fn advertise(&mut self, len: usize, on_network: bool) -> Result<Advert, Refusal> {
        if on_network {
            // SAFETY: the object keeps its memory until it has deregistered it.
            let registration = unsafe {
                job::engine().network().endpoint.register(self.start, mapped_len(len), true)
            };
            self.contents.registration = Some(registration.map_err(Refusal::system)?);
        }
        let Window { address, key } =
            self.contents.registration.as_ref().map(|done| done.window).unwrap_or_default();
        Ok(Advert {
            fd: self.file.as_ref().map(SharedFile::fd),
            address: self.start as u64,
            len,
            window: (address, key),
        })
    }

    /// A part as seen from here, mapping it if it is a neighbour's.
    fn view(&mut self, locale: usize, advert: &Advert) -> Result<Part, Refusal> {
        let job = job::get();
        let mapped = match advert.fd {
            _ if locale == job.here => self.start,
            Some(fd) if job.shares_memory_with(locale) => {
                let mapping = SharedFile::of(job.members[locale].process, fd)
                    .and_then(|file| file.map(mapped_len(advert.len)));
                let mapping = mapping.map_err(|error| {
                    Refusal::System(format!("cannot map locale {locale}'s part: {error}"))
                })?;
                let start = mapping.start;
                self.contents.backing.mappings.push(mapping);
                start
            }
            _ => null_mut(),
        };
        // Counting costs nothing when it is off, because it is done on the slow path.
        let direct = if job.counters.is_none() { mapped } else { null_mut() };
        let window = Window { address: advert.window.0, key: advert.window.1 };
        let (actor, address) =
            if mapped.is_null() { (locale, advert.address) } else { (job.here, mapped as u64) };
        let packs = job.provider.is_some() && job.network_atomics == 0 && job.counters.is_none();
        Ok(Part {
            direct,
            actor: NonZeroU64::new(address)
                .filter(|_| packs)
                .map(|address| (actor as u32, address)),
            direct_atomic: if job.network_atomics == 0 { direct } else { null_mut() },
            mapped,
            target: Target { locale, address: advert.address, window },
            len: advert.len,
        })
    }
}

/// Tells the whole team if any member was refused.
#[track_caller]
fn agree<T>(team: &Team, mine: Result<T, Refusal>) -> Result<T> {
    let refused = mine.as_ref().err().map(|why| (team.rank(), why.clone()));
    match (team.all_reduce(refused, Option::or)?, mine) {
        (Some((rank, why)), _) => Err(why.of(team.locale(rank))),
        (None, mine) => mine.map_err(|why| why.of(crate::here())),
    }
}

/// Collectively allocates `len` zeroed bytes that only this locale can reach, within its budget.
#[track_caller]
pub(crate) fn allocate_private(team: &Team, len: usize) -> Result<(Mapping, Reservation)> {
    let allocate = |reservation| {
        Ok((Mapping::private(mapped_len(len)).map_err(Refusal::system)?, reservation))
    };
    agree(team, reserve(len, true).and_then(allocate))
}

impl Region {
    /// Collectively allocates zeroed, page-aligned memory. Members may ask for different lengths. If any
    /// cannot have its part, all get the error. A part of 2 MiB or more is aligned to the largest power of two
    /// in its length, up to 1 GiB.
    #[track_caller]
    pub fn allocate(team: &Team, len: usize, commit: Commit) -> Result<Region> {
        Region::allocate_as(team, "Region::allocate", "", 0, len, commit)
    }

    /// The same, for a collective that members must agree on: its name, element type and arguments.
    #[track_caller]
    pub(crate) fn allocate_as(
        team: &Team,
        kind: &'static str,
        item: &'static str,
        detail: u64,
        len: usize,
        commit: Commit,
    ) -> Result<Region> {
        // Past this, every member has dropped what it was going to.
        let id = team.begin(kind, item, detail)?.meet()?;
        Region::publish(team, id, len, Own::allocate(len, team.has_neighbour(), commit))
    }

    /// Collectively makes a region of memory that already exists, such as a program's `.data` and `.bss`.
    /// Within a node the pages are replaced by shared ones with the same address and contents. They stay so
    /// after the region is dropped, but a child made by `fork` gets a copy of its own.
    ///
    /// # Safety
    /// `start` and `len` must be whole pages, readable and writable, that are never unmapped. No other
    /// thread of the program may write to them during the call.
    #[track_caller]
    pub unsafe fn expose(team: &Team, start: *mut u8, len: usize) -> Result<Region> {
        let page = os::page_size();
        assert!(
            start.addr().is_multiple_of(page) && len.is_multiple_of(page) && len > 0,
            "expose takes whole pages"
        );
        let id = team.begin("Region::expose", "", 0)?.meet()?;
        let adopt = || {
            let file = SharedFile::create(len)?;
            // The pages may hold this crate's statics. The lock keeps its other threads from writing them.
            let _engine = job::engine();
            // SAFETY: the caller vouches for the pages and for the program's threads.
            unsafe { file.adopt(start, len) }.map(|()| file)
        };
        let file = team.has_neighbour().then(adopt).transpose().map_err(Refusal::system);
        Region::publish(
            team,
            id,
            len,
            file.map(|file| Own { start, file, contents: Contents::default() }),
        )
    }

    #[track_caller]
    fn publish(team: &Team, id: u64, len: usize, mut own: Result<Own, Refusal>) -> Result<Region> {
        let job = job::get();
        let on_network = job.network_atomics != 0
            || team.members().iter().any(|&other| !job.shares_memory_with(other));
        let adverts = team.all_gather(
            own.as_mut().map_err(|why| why.clone()).and_then(|own| own.advertise(len, on_network)),
        );
        let parts = adverts.and_then(|adverts| {
            let advert = |(rank, advert): (usize, Result<Advert, Refusal>)| {
                advert.map_err(|why| why.of(team.locale(rank)))
            };
            let adverts =
                adverts.into_iter().enumerate().map(advert).collect::<Result<Vec<_>>>()?;
            let own = own.as_mut().map_err(|why| why.clone().of(crate::here()))?;
            Ok(team
                .members()
                .iter()
                .zip(&adverts)
                .map(|(&locale, advert)| own.view(locale, advert))
                .collect())
        });
        // Even a failed region is leased, so that it is freed in the usual way.
        let (_file, contents) = own.map(|own| (own.file, own.contents)).unwrap_or_default();
        let lease = Lease::new(id, team.members().clone(), contents);
        let parts = agree(team, parts.or_else(|error| team.barrier().and(Err(error)))?)?;
        Ok(Region { parts, rank: team.rank(), lease })
    }

    /// The start of this locale's part.
    #[inline]
    pub fn local(&self) -> *mut u8 {
        self.parts[self.rank].mapped
    }

    /// The length of a member's part.
    #[inline]
    pub fn len_at(&self, rank: usize) -> usize {
        self.parts[rank].len
    }

    /// A byte of the part of the member with this rank in the creating team.
    ///
    /// # Safety
    /// The rank must be in the team, and the offset no more than the part's length.
    #[inline(always)]
    pub unsafe fn at(&self, rank: usize, offset: usize) -> Remote<'_> {
        debug_assert!(offset <= self.parts[rank].len);
        // SAFETY: the caller vouches for the rank.
        Remote { part: unsafe { self.parts.get_unchecked(rank) }, offset }
    }
}
