//! Teams and active sets. Each is a team of the runtime's, with the world numbers of its PEs.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use farspan::{Team, Wire};

use crate::SHMEM_TEAM_NUM_CONTEXTS;
use crate::call::{Call, lock};

/// A `shmem_team_t`: a number below 2^32. Numbers are not used again soon, so a stale one is caught.
pub type Handle = usize;
pub const INVALID: Handle = 0;
pub const WORLD: Handle = 1;
const SHARED: Handle = 2;

/// A `shmem_team_config_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Config {
    num_contexts: c_int,
}

pub struct Group {
    team: Mutex<Team>,
    /// The world number of each rank.
    pub members: Box<[usize]>,
    pub rank: usize,
    pub is_on_one_node: bool,
    config: Config,
    /// How many teams have been split from it, on which all its members agree.
    children: AtomicU64,
}

/// The first PE, the stride, the size and the work array.
type ActiveSet = (usize, usize, usize, usize);

pub struct Teams {
    by_handle: RwLock<BTreeMap<Handle, Arc<Group>>>,
    last_handle: AtomicU32,
    /// The parent of active sets is not the world, which another thread may be waiting in.
    active_sets: Mutex<(Team, BTreeMap<ActiveSet, &'static Group>)>,
}

impl Group {
    /// The team, for a collective that `call` makes.
    pub fn enter(&self, call: Call) -> MutexGuard<'_, Team> {
        let team = lock(&self.team);
        farspan::raw::name_collectives(&team, call.0);
        team
    }

    fn new(team: Team, config: Config) -> Group {
        Group {
            members: (0..team.size()).map(|rank| team.locale(rank).index()).collect(),
            rank: team.rank(),
            is_on_one_node: (0..team.size()).all(|rank| team.locale(rank).shares_memory()),
            team: Mutex::new(team),
            config,
            children: AtomicU64::new(0),
        }
    }

    /// Waits for every member, and ends the job unless all have the same `arguments`.
    pub fn agree<A: Wire + Ord + Copy>(
        &self,
        call: Call,
        arguments: A,
        describe: impl Fn(A) -> String,
    ) {
        let mine = (arguments, self.members[self.rank]);
        let widen = |a: [(A, usize); 2], b: [(A, usize); 2]| [a[0].min(b[0]), a[1].max(b[1])];
        let [least, greatest] = call.check(self.enter(call).all_reduce([mine; 2], widen));
        if least.0 != greatest.0 {
            let [one, other] =
                [least, greatest].map(|(theirs, pe)| format!("PE {pe} {}", describe(theirs)));
            call.fail(format_args!("{one}, but {other}; all must pass the same arguments"));
        }
    }

    /// Every member calls it. Those among `ranks` get the new team.
    fn split(&self, call: Call, ranks: &[usize], wanted: &Wanted) {
        let label = self.children.fetch_add(1, Relaxed);
        if ranks.contains(&self.rank) {
            let group = Group::new(lock(&self.team).subset(ranks, label), wanted.config);
            wanted.deliver(call.pe().teams.add(group));
        }
    }
}

impl Teams {
    /// Returns the world too.
    pub fn new(world: Team) -> (Group, Teams) {
        let all: Vec<_> = (0..world.size()).collect();
        let near: Vec<_> =
            all.iter().copied().filter(|&pe| world.locale(pe).shares_memory()).collect();
        let shared = Group::new(world.subset(&near, u64::MAX), Config::default());
        let teams = Teams {
            by_handle: RwLock::new([(SHARED, Arc::new(shared))].into()),
            last_handle: AtomicU32::new(SHARED as u32),
            active_sets: Mutex::new((world.subset(&all, u64::MAX - 1), BTreeMap::new())),
        };
        (Group::new(world, Config::default()), teams)
    }

    fn add(&self, group: Group) -> Handle {
        let mut teams = self.by_handle.write().unwrap_or_else(PoisonError::into_inner);
        let mut numbers =
            std::iter::repeat_with(|| self.last_handle.fetch_add(1, Relaxed) as Handle);
        let handle = numbers.find(|handle| *handle > SHARED && !teams.contains_key(handle));
        let handle = handle.expect("the numbers never end");
        teams.insert(handle, Arc::new(group));
        handle
    }
}

/// Runs `work` on a team, unless the handle is `SHMEM_TEAM_INVALID`.
pub fn with<T>(call: Call, handle: Handle, work: impl FnOnce(&Group) -> T) -> Option<T> {
    let found;
    let group = match (call.pe(), handle) {
        (_, INVALID) => return None,
        (pe, WORLD) => &pe.world,
        _ => {
            found = look_up(call, handle);
            &*found
        }
    };
    Some(work(group))
}

fn look_up(call: Call, handle: Handle) -> Arc<Group> {
    let teams = call.pe().teams.by_handle.read().unwrap_or_else(PoisonError::into_inner);
    teams.get(&handle).cloned().unwrap_or_else(|| {
        call.fail(format_args!("team ({handle:#x}) has been destroyed, or was never made"))
    })
}

/// Runs a collective, and returns its status.
#[inline(always)]
pub fn on_team(call: Call, handle: Handle, mut collective: impl FnMut(&Group)) -> c_int {
    fn run(call: Call, handle: Handle, collective: &mut dyn FnMut(&Group)) -> c_int {
        with(call, handle, collective).is_none().into()
    }
    run(call, handle, &mut collective)
}

/// Threads may run collectives on the same PEs at once if their work arrays differ, so each array has a
/// group of its own.
pub fn active_set(
    call: Call,
    start: c_int,
    log_stride: c_int,
    size: c_int,
    sync: *mut i64,
) -> &'static Group {
    let pe = call.pe();
    let refuse = |why: std::fmt::Arguments| -> ! {
        call.fail(format_args!(
            "PE_start {start}, logPE_stride {log_stride} and PE_size {size} {why}"
        ))
    };
    let stride = 1 << log_stride.clamp(0, 31);
    let last = i64::from(start) + (i64::from(size) - 1) * stride;
    if start < 0 || log_stride < 0 || size < 1 || last >= pe.count as i64 {
        refuse(format_args!("are not a set of the job's PEs, 0 to {}", pe.count - 1));
    }
    let array = pe.memory.identify(sync.cast());
    let array = array.unwrap_or_else(|| pe.memory.refuse(call, "pSync", sync.cast(), 1, pe.me));
    let (parent, groups) = &mut *lock(&pe.teams.active_sets);
    groups.entry((start as usize, stride as usize, size as usize, array)).or_insert_with(|| {
        let members: Vec<_> = (start as usize..=last as usize).step_by(stride as usize).collect();
        if !members.contains(&pe.me) {
            refuse(format_args!("leave this PE out; only those in the set may call"));
        }
        let team = parent.subset(&members, (array as u64) << 5 | u64::from(stride.ilog2()));
        Box::leak(Box::new(Group::new(team, Config::default())))
    })
}

/// A team that the program asks for.
pub struct Wanted {
    config: Config,
    handle: *mut Handle,
}

impl Wanted {
    /// The program's handle is `SHMEM_TEAM_INVALID` until a team is delivered.
    pub unsafe fn new(call: Call, config: *const Config, mask: i64, handle: *mut Handle) -> Wanted {
        let mut wanted = Wanted { config: Config::default(), handle };
        // SAFETY: the program vouches for its pointers.
        unsafe {
            if mask & i64::from(SHMEM_TEAM_NUM_CONTEXTS) != 0 {
                call.require("config", config);
                wanted.config = *config;
            }
            call.give("new_team", handle, INVALID);
        }
        wanted
    }

    fn deliver(&self, handle: Handle) {
        // SAFETY: `new` wrote there too.
        unsafe { self.handle.write(handle) }
    }
}

pub fn split_strided(
    call: Call,
    parent: Handle,
    start: c_int,
    stride: c_int,
    size: c_int,
    wanted: Wanted,
) -> c_int {
    let split = |parent: &Group| {
        let describe =
            |(start, stride, size)| format!("has start {start}, stride {stride} and size {size}");
        parent.agree(call, (start, stride, size), describe);
        let rank =
            |index: c_int| (i64::from(start) + i64::from(index) * i64::from(stride)) as usize;
        let is_valid = (size == 1 || (size > 1 && stride != 0))
            && rank(0).max(rank(size - 1)) < parent.members.len();
        is_valid.then(|| parent.split(call, &(0..size).map(rank).collect::<Vec<_>>(), &wanted))
    };
    with(call, parent, split).flatten().is_none().into()
}

pub fn split_2d(call: Call, parent: Handle, xrange: c_int, row: Wanted, column: Wanted) -> c_int {
    let split = |parent: &Group| {
        parent.agree(call, xrange, |xrange| format!("has xrange {xrange}"));
        let width = usize::try_from(xrange).ok().filter(|&width| width > 0)?;
        let (size, x) = (parent.members.len(), parent.rank % width);
        let first = parent.rank - x;
        parent.split(call, &(first..size.min(first + width)).collect::<Vec<_>>(), &row);
        parent.split(call, &(x..size).step_by(width).collect::<Vec<_>>(), &column);
        Some(())
    };
    with(call, parent, split).flatten().is_none().into()
}

pub fn destroy(call: Call, handle: Handle) {
    if handle == WORLD || handle == SHARED {
        call.fail("team is predefined, and cannot be destroyed");
    }
    // Its contexts go with it, which completes their operations.
    if with(call, handle, |_| farspan::fence()).is_some() {
        call.pe().teams.by_handle.write().unwrap_or_else(PoisonError::into_inner).remove(&handle);
    }
}

pub fn size(call: Call, handle: Handle) -> c_int {
    with(call, handle, |group| group.members.len() as c_int).unwrap_or(-1)
}

pub fn translate(call: Call, from: Handle, pe: c_int, to: Handle) -> c_int {
    let in_world = with(call, from, |group| group.members.get(pe as usize).copied()).flatten();
    let find = |group: &Group| match in_world? {
        pe if to == WORLD => Some(pe),
        pe if pe == group.members[group.rank] => Some(group.rank),
        pe => group.members.iter().position(|&member| member == pe),
    };
    with(call, to, find).flatten().map_or(-1, |rank| rank as c_int)
}

pub unsafe fn get_config(call: Call, handle: Handle, mask: i64, config: *mut Config) -> c_int {
    let Some(found) = with(call, handle, |group| group.config) else { return 1 };
    if mask & i64::from(SHMEM_TEAM_NUM_CONTEXTS) != 0 {
        // SAFETY: the program vouches for its pointer.
        unsafe { call.give("config", config, found) };
    }
    0
}
