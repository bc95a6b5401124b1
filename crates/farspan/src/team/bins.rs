//! Buffers that sort small items by the member that they are for.
//!
//! Where there are few members, one item after another goes to the same bin, and each would wait for the
//! one before to move the bin's cursor. So a bin is then cut into stripes, and neighbouring items use
//! different ones.

use std::ptr::null_mut;

/// The items that are placed together, and the stripes of a bin that has several.
pub(crate) const ABREAST: usize = 16;
/// A bin is striped if each stripe then holds this many items.
const FEWEST_IN_STRIPE: usize = 128;

/// Where a stripe's next item goes. The stripe is full once `next` is past `last`.
#[derive(Clone, Copy)]
struct Cursor {
    next: *mut u8,
    last: *mut u8,
}

#[derive(Default)]
pub(crate) struct Bins {
    /// By bin, then by stripe.
    cursors: Vec<Cursor>,
    /// Only its spare capacity is used.
    storage: Vec<u8>,
    stripes: usize,
    stripe_len: usize,
}

// SAFETY: the pointers lead into `storage`.
unsafe impl Send for Bins {}

impl Bins {
    /// Empties it, and makes `count` bins of about `len` bytes, for pushes of up to `reach` bytes.
    pub fn reset(&mut self, count: usize, len: usize, reach: usize) {
        self.lay_out(count, 1, len.max(reach), reach);
    }

    /// The same for up to [`ABREAST`] items of `size` bytes at a time. Each lies a multiple of its size from
    /// [`start`](Self::start).
    pub fn reset_for_items(&mut self, count: usize, len: usize, size: usize) {
        match len / size / ABREAST {
            // An odd number of cache lines keeps the stripes from evicting each other.
            items @ FEWEST_IN_STRIPE.. => {
                self.lay_out(count, ABREAST, ((items / 16 - 1) | 1) * 16 * size, size);
            }
            _ => self.lay_out(count, 1, (len / size).max(ABREAST) * size, ABREAST * size),
        }
    }

    fn lay_out(&mut self, count: usize, stripes: usize, stripe_len: usize, reach: usize) {
        (self.stripes, self.stripe_len) = (stripes, stripe_len);
        self.storage.reserve(count * stripes * stripe_len);
        let start = self.storage.as_mut_ptr();
        self.cursors.clear();
        self.cursors.extend((0..count * stripes).map(|stripe| {
            let next = start.wrapping_add(stripe * stripe_len);
            Cursor { next, last: next.wrapping_add(stripe_len - reach) }
        }));
    }

    /// The first byte of all bins.
    pub fn start(&self) -> *const u8 {
        self.storage.as_ptr()
    }

    /// The bytes of all bins.
    pub fn capacity(&self) -> usize {
        self.cursors.len() * self.stripe_len
    }

    /// For each `k` below `N`, `item(k)` gives a bin and a value, and `write` fills that bin's next `len`
    /// bytes. Returns whether a bin has become full.
    ///
    /// # Safety
    /// The bins must exist and not be full. `N` is at most [`ABREAST`], and `N` and `len` within what the
    /// bins were made for. `write` must fill the bytes.
    #[inline(always)]
    pub unsafe fn push<const N: usize, T: Copy + Default>(
        &mut self,
        len: usize,
        item: impl FnMut(usize) -> (usize, T),
        write: impl FnMut(usize, T, *mut u8),
    ) -> bool {
        // SAFETY: passed on to the caller. Each case gets code of its own.
        unsafe {
            if self.stripes == 1 {
                self.push_striped::<N, 1, T>(len, item, write)
            } else {
                self.push_striped::<N, ABREAST, T>(len, item, write)
            }
        }
    }

    #[inline(always)]
    unsafe fn push_striped<const N: usize, const STRIPES: usize, T: Copy + Default>(
        &mut self,
        len: usize,
        mut item: impl FnMut(usize) -> (usize, T),
        mut write: impl FnMut(usize, T, *mut u8),
    ) -> bool {
        // A load that may depend on an earlier store waits until the addresses of all of them are known. So
        // loads are bunched ahead of stores, and `black_box` keeps the compiler from mingling them again.
        let (cursors, mut overrun) = (self.cursors.as_mut_ptr(), 0);
        let (mut stripes, mut values) = ([cursors; N], [T::default(); N]);
        for k in 0..N {
            let bin;
            (bin, values[k]) = item(k);
            stripes[k] = cursors.wrapping_add(bin * STRIPES + k % STRIPES);
        }
        if N > 1 {
            std::hint::black_box((&mut stripes, &mut values));
        }
        for first in (0..N).step_by(4) {
            let bunch = 4.min(N - first);
            let (mut these, mut places, mut mine) =
                ([cursors; 4], [null_mut(); 4], [T::default(); 4]);
            for k in 0..bunch {
                (these[k], mine[k]) = (stripes[first + k], values[first + k]);
            }
            for k in 0..bunch {
                // SAFETY: the caller vouches for the bin.
                let cursor = unsafe { &mut *these[k] };
                (places[k], cursor.next) = (cursor.next, cursor.next.wrapping_add(len));
                overrun |= cursor.last.addr().wrapping_sub(cursor.next.addr()).cast_signed();
            }
            for k in 0..bunch {
                write(first + k, mine[k], places[k]);
            }
        }
        overrun < 0
    }

    pub fn is_full(&self, bin: usize) -> bool {
        self.cursors[bin * self.stripes..][..self.stripes].iter().any(|it| it.next > it.last)
    }

    /// What has been pushed into a bin, in pieces.
    pub fn pieces(&self, bin: usize) -> impl Iterator<Item = &[u8]> + Clone {
        (bin * self.stripes..(bin + 1) * self.stripes).map(|stripe| {
            // SAFETY: a stripe's bytes before its cursor have been written.
            unsafe {
                let start = self.start().add(stripe * self.stripe_len);
                std::slice::from_raw_parts(start, self.cursors[stripe].next.addr() - start.addr())
            }
        })
    }

    /// Empties a bin, and returns what was in it.
    pub fn take(&mut self, bin: usize) -> Vec<u8> {
        let mut batch = Vec::with_capacity(self.pieces(bin).map(<[u8]>::len).sum());
        self.pieces(bin).for_each(|piece| batch.extend_from_slice(piece));
        for stripe in bin * self.stripes..(bin + 1) * self.stripes {
            self.cursors[stripe].next =
                self.storage.as_mut_ptr().wrapping_add(stripe * self.stripe_len);
        }
        batch
    }
}
