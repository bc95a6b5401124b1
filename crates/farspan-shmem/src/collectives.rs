//! Collectives that move data. Short ones are the runtime's own. Long ones make use of their buffers being
//! symmetric: between two barriers each PE gets what it needs, with no copy on the way.
//!
//! Either way a PE's `dest` changes only while that PE is in the routine.

use std::ffi::c_int;

use farspan::raw::{Completion, Direction};

use crate::call::Call;
use crate::memory::Spaced;
use crate::rma;
use crate::teams::Group;

pub fn barrier(call: Call, group: &Group) {
    call.check(group.enter(call).barrier());
}

/// The arguments that all collectives with data have.
pub struct Buffers<'g> {
    pub call: Call,
    pub group: &'g Group,
    pub dest: *mut u8,
    pub source: *const u8,
    /// The bytes in an element, and in `nelems` of them.
    size: usize,
    pub len: usize,
}

impl<'g> Buffers<'g> {
    /// The program vouches that nothing else touches the buffers during the collective.
    #[inline(always)]
    pub unsafe fn new<T>(
        call: Call,
        group: &'g Group,
        dest: *mut T,
        source: *const T,
        nelems: usize,
    ) -> Self {
        let size = size_of::<T>();
        Buffers {
            call,
            group,
            dest: dest.cast(),
            source: source.cast(),
            size,
            len: nelems.saturating_mul(size),
        }
    }

    /// Ends the job unless so many bytes of each buffer are symmetric.
    pub fn check(&self, dest_len: usize, source_len: usize) {
        let pe = self.call.pe();
        if dest_len > 0 {
            pe.memory.locate(self.call, "dest", self.dest, dest_len, pe.me);
        }
        if source_len > 0 && !pe.memory.is_constant(self.source, source_len, pe.me) {
            pe.memory.locate(self.call, "source", self.source, source_len, pe.me);
        }
    }

    /// From this many bytes for each PE, gets are worth their barriers.
    pub fn long(&self) -> usize {
        if self.group.is_on_one_node { 1 << 10 } else { 64 << 10 }
    }

    /// Begins a long collective: past this, every PE's source is ready.
    pub fn begin(&self, root: usize) {
        let describe = |(len, root)| format!("has {len} bytes, from root {root}");
        self.group.agree(self.call, (self.len, root), describe);
    }

    pub fn barrier(&self) {
        barrier(self.call, self.group);
    }

    /// Every rank, from this PE's on, so that not all turn to the same one at once.
    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        (self.group.rank..self.group.members.len()).chain(0..self.group.rank)
    }

    /// Starts a get into `dest`, which has been checked. The next barrier completes it.
    fn pull(&self, offset: usize, from: *const u8, len: usize, rank: usize) {
        let (call, to, pe) = (self.call, self.dest.wrapping_add(offset), self.group.members[rank]);
        // SAFETY: `dest` is symmetric memory that the program has lent.
        unsafe { rma::read(call, &call.pe().memory, to, from, len, pe, Completion::Deferred) }
    }

    /// The start of `source`, which has been checked.
    fn source(&self, len: usize) -> &[u8] {
        // SAFETY: the program has lent it.
        if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.source, len) } }
    }

    /// Fills `dest`, which has been checked, with one part after another.
    fn store(&self, parts: &[Vec<u8>]) {
        let mut to = self.dest;
        for part in parts.iter().filter(|part| !part.is_empty()) {
            // SAFETY: the program has lent it.
            unsafe { to.copy_from(part.as_ptr(), part.len()) };
            to = to.wrapping_add(part.len());
        }
    }

    /// On an active set the root's `dest` is left alone.
    pub fn broadcast(&self, root: c_int, to_root_too: bool) {
        let (call, len, members) = (self.call, self.len, self.group.members.len());
        if root as usize >= members {
            call.fail(format_args!(
                "PE_root is {root}, but the members are numbered 0 to {}",
                members - 1
            ));
        }
        let root = root as usize;
        let distance = (self.group.rank + members - root) % members;
        let receives = distance > 0 || to_root_too;
        self.check(if receives { len } else { 0 }, if distance == 0 { len } else { 0 });
        if len < self.long() {
            let mut bytes = if distance == 0 { self.source(len).to_vec() } else { vec![0; len] };
            call.check(self.group.enter(self.call).broadcast_slice(root, &mut bytes));
            return if receives {
                self.store(&[bytes])
            };
        }
        self.begin(root);
        if distance == 0 && to_root_too {
            self.pull(0, self.source, len, root);
        }
        // The number of PEs that have the data doubles in each step.
        for have in (0..members.next_power_of_two().ilog2()).map(|step| 1 << step) {
            if (have..2 * have).contains(&distance) {
                let from = if distance == have { self.source } else { self.dest };
                self.pull(0, from, len, (root + distance - have) % members);
            }
            self.barrier();
        }
    }

    fn pull_parts(&self, lens: &[usize]) {
        let mut offsets = vec![0usize];
        lens.iter().for_each(|&len| offsets.push(offsets[offsets.len() - 1].saturating_add(len)));
        self.check(offsets[lens.len()], 0);
        self.ranks().for_each(|rank| self.pull(offsets[rank], self.source, lens[rank], rank));
        self.barrier();
    }

    fn gather_parts(&self) -> Vec<Vec<u8>> {
        self.call.check(self.group.enter(self.call).all_gather_slices(self.source(self.len)))
    }

    pub fn collect(&self) {
        self.check(0, self.len);
        let lens = self.call.check(self.group.enter(self.call).all_gather(self.len));
        if lens.iter().any(|&len| len >= self.long()) {
            return self.pull_parts(&lens);
        }
        self.check(lens.iter().sum(), 0);
        self.store(&self.gather_parts());
    }

    pub fn fcollect(&self) {
        let members = self.group.members.len();
        self.check(self.len.saturating_mul(members), self.len);
        if self.len < self.long() {
            return self.store_equal(&self.gather_parts());
        }
        self.begin(0);
        self.pull_parts(&vec![self.len; members]);
    }

    fn store_equal(&self, parts: &[Vec<u8>]) {
        if let Some(rank) = parts.iter().position(|part| part.len() != self.len) {
            let (pe, theirs) = (self.group.members[rank], parts[rank].len() / self.size);
            self.call.fail(format_args!(
                "nelems is {} here, but {theirs} on PE {pe}",
                self.len / self.size
            ));
        }
        self.store(parts);
    }

    /// The strides are in elements.
    pub fn all_to_all(&self, dst: isize, sst: isize) {
        let (call, len, size, members) = (self.call, self.len, self.size, self.group.members.len());
        if dst < 1 || sst < 1 {
            call.fail(format_args!("dst is {dst} and sst is {sst}, but both must be at least 1"));
        }
        let whole = |start: *const u8, stride: isize| Spaced {
            start: start.cast_mut(),
            size,
            count: (len / size).saturating_mul(members),
            stride: stride.saturating_mul(size as isize),
        };
        let (dest, source) = (whole(self.dest, dst), whole(self.source, sst));
        let pe = call.pe();
        // Programs written for libraries that sit on MPI pass private memory here, and messages can carry it.
        let is_private = |start: *const u8| {
            !start.is_null()
                && pe.memory.identify(start).is_none()
                && !pe.memory.is_constant(start, 1, pe.me)
        };
        let both_private = (dst, sst) == (1, 1) && is_private(self.dest) && is_private(self.source);
        if !both_private {
            self.check(dest.extent().1, source.extent().1);
        }
        if both_private || (len < self.long() && (dst, sst) == (1, 1)) {
            let source = self.source(len * members);
            let parts: Vec<_> = (0..members).map(|rank| &source[rank * len..][..len]).collect();
            return self.store_equal(&call.check(self.group.enter(self.call).all_to_all(&parts)));
        }
        let block = |whole: Spaced, rank: usize| {
            let start = whole.start.wrapping_add(rank * (len / size) * whole.stride as usize);
            Spaced { start, count: len / size, ..whole }
        };
        self.begin(0);
        for rank in self.ranks() {
            let (to, from) = (block(dest, rank), block(source, self.group.rank));
            // SAFETY: `dest` is symmetric memory that the program has lent.
            unsafe {
                rma::transfer(
                    call,
                    Direction::Get,
                    to,
                    from,
                    self.group.members[rank],
                    Completion::Deferred,
                )
            };
        }
        self.barrier();
    }
}
