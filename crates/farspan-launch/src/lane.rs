//! A short cut for bulk output between an agent and a client on the same machine.
//!
//! The client offers a pipe. The agent moves whole lines into it straight from a rank's pipe, and
//! sends only their length through the coordinator; the client moves them on to its own output.
//! The bytes are never copied, and order and flow control stay with the messages.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice, tee};
use serde::{Deserialize, Serialize};

use crate::Stream;

/// The most that a lane holds, which is the most that Linux allows a user's pipe by default.
pub const CAPACITY: usize = 1 << 20;
/// Less than this is cheaper to copy.
const WORTHWHILE: u64 = 16 << 10;
/// How far from the end a newline is looked for.
const TAIL: usize = 4096;

/// Where an agent finds a client's pipe.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    host: String,
    path: String,
    inode: u64,
}

/// Says that output is waiting in the lane.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub(crate) rank: u32,
    pub(crate) stream: Stream,
    pub(crate) bytes: usize,
    pub(crate) ends_line: bool,
}

/// The client's end, and its address.
pub fn offer() -> io::Result<(PipeReader, Address)> {
    let (exit, _) = io::pipe()?;
    let path = format!("/proc/{}/fd/{}", std::process::id(), exit.as_raw_fd());
    let inode = rustix::fs::fstat(&exit)?.st_ino;
    Ok((exit, Address { host: farspan_host::hostname(), path, inode }))
}

/// The agent's end.
pub struct Entrance {
    lane: File,
    /// Takes a second reference to what is in a rank's pipe, of which only the end is read.
    peek: (PipeReader, PipeWriter),
    null: File,
}

impl Entrance {
    /// Opens a client's lane, if that is on this machine.
    pub fn open(address: &Address) -> Option<Self> {
        let found = std::fs::metadata(&address.path).ok()?;
        if address.host != farspan_host::hostname()
            || !found.file_type().is_fifo()
            || found.ino() != address.inode
        {
            return None;
        }
        let open = |path: &str| File::options().write(true).open(path).ok();
        let entrance =
            Self { lane: open(&address.path)?, peek: io::pipe().ok()?, null: open("/dev/null")? };
        fcntl_setpipe_size(&entrance.lane, CAPACITY).ok()?;
        fcntl_setpipe_size(&entrance.peek.1, CAPACITY / 4).ok()?;
        Some(entrance)
    }

    /// How many bytes of `pipe` are whole lines, if there are enough to be worth the lane.
    pub fn whole_lines(&mut self, pipe: impl AsFd) -> io::Result<Option<usize>> {
        if rustix::io::ioctl_fionread(&pipe)? < WORTHWHILE {
            return Ok(None);
        }
        let seen = tee(&pipe, &self.peek.1, CAPACITY, SpliceFlags::NONBLOCK)?;
        let (skipped, mut tail) = (seen.saturating_sub(TAIL), [0; TAIL]);
        if splice(&self.peek.0, None, &self.null, None, skipped, SpliceFlags::NONBLOCK)? < skipped {
            return Err(io::ErrorKind::WriteZero.into());
        }
        let tail = &mut tail[..seen - skipped];
        self.peek.0.read_exact(tail)?;
        Ok(memchr::memrchr(b'\n', tail).map(|at| skipped + at + 1))
    }

    /// Moves up to `bytes` from `pipe` into the lane, and gives how many it had room for.
    pub fn load(&self, pipe: impl AsFd, bytes: usize) -> usize {
        splice(pipe, None, &self.lane, None, bytes, SpliceFlags::NONBLOCK).unwrap_or(0)
    }
}
