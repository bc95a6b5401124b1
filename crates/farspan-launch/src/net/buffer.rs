//! Bytes that are added at one end and used from the other.

/// The most room that is kept while there is nothing to hold.
const KEPT: usize = 16 << 10;

#[derive(Default)]
pub struct Buffer {
    /// Kept at its length, so that room need not be zeroed again.
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Buffer {
    pub fn data(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// Drops the first `count` bytes of the data.
    pub fn consume(&mut self, count: usize) {
        self.start += count;
    }

    /// Adds as many bytes as `write` says that it has put into room for `most`.
    pub fn fill<E>(
        &mut self,
        most: usize,
        write: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let length = self.end - self.start;
        if length == 0 || (self.bytes.len() - self.end < most && self.start >= length) {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, length);
        }
        if self.bytes.len() - self.end < most {
            self.bytes.resize(self.end + most, 0);
        }
        write(&mut self.bytes[self.end..][..most]).inspect(|count| self.end += count)
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let Ok(_) = self.fill(bytes.len(), |room| {
            room.copy_from_slice(bytes);
            Ok::<_, !>(bytes.len())
        });
    }

    /// Gives back the room that a burst took, and says whether there was any.
    pub fn trim(&mut self) -> bool {
        let spare = self.is_empty() && self.bytes.len() > KEPT;
        if spare {
            *self = Self::default();
        }
        spare
    }
}
