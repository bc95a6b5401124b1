//! Packets between locales that share memory.

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use super::ring::Ring;
use crate::os::{self, Alarm, SharedFile};

#[repr(C)]
pub(crate) struct Inbox {
    pub ring: Ring<1024, { 1 << 20 }>,
    /// Set once its owner may exit without harming the job.
    pub finished: AtomicBool,
}

/// How to reach a locale from its own node.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Address {
    pub process: u32,
    inbox: i32,
    doorbell: i32,
}

struct Neighbour {
    address: Address,
    /// Opened on first use: most pairs of locales never exchange a packet.
    open: Option<(&'static Inbox, File)>,
}

pub(crate) struct Node {
    pub inbox: &'static Inbox,
    file: SharedFile,
    here: u32,
    /// By locale; `None` for those on other nodes.
    neighbours: Vec<Option<Neighbour>>,
}

fn map(file: &SharedFile) -> io::Result<&'static Inbox> {
    let mapping = std::mem::ManuallyDrop::new(file.map(size_of::<Inbox>())?);
    // SAFETY: the mapping is page-aligned and never unmapped. An inbox starts as zeros, and is changed
    // only through its atomics and cells.
    Ok(unsafe { &*mapping.start.cast() })
}

impl Node {
    pub fn new(here: usize) -> io::Result<Node> {
        let file = SharedFile::create(size_of::<Inbox>())?;
        Ok(Node { inbox: map(&file)?, file, here: here as u32, neighbours: Vec::new() })
    }

    pub fn address(&self, alarm: &Alarm) -> Address {
        Address {
            process: std::process::id(),
            inbox: self.file.fd(),
            doorbell: alarm.doorbell_fd(),
        }
    }

    /// Learns every locale's address, where it is on this node.
    pub fn introduce(&mut self, addresses: impl Iterator<Item = Option<Address>>) {
        self.neighbours =
            addresses.map(|address| Some(Neighbour { address: address?, open: None })).collect();
    }

    pub fn reaches(&self, locale: usize) -> bool {
        self.neighbours[locale].is_some()
    }

    #[inline]
    fn open(&mut self, locale: usize) -> io::Result<&mut (&'static Inbox, File)> {
        let Neighbour { address, open } =
            self.neighbours[locale].as_mut().expect("the locale is on this node");
        Ok(match open {
            Some(open) => open,
            None => {
                let inbox = map(&SharedFile::of(address.process, address.inbox)?)?;
                open.insert((inbox, os::open_descriptor_of(address.process, address.doorbell)?))
            }
        })
    }

    /// A test of whether `locale` has finished, which still works after it has exited.
    pub fn finished(&mut self, locale: usize) -> io::Result<impl Fn() -> bool + Send + use<>> {
        let inbox = self.open(locale)?.0;
        Ok(|| inbox.finished.load(Ordering::Acquire))
    }

    /// An `urgent` packet interrupts a locale that is computing; any other waits until it looks.
    #[inline]
    pub fn try_send(
        &mut self,
        to: usize,
        head: &[u8],
        body: &[u8],
        urgent: bool,
    ) -> io::Result<bool> {
        let here = self.here;
        // An answer may be there already, and can be fetched while the fence below holds everything up.
        crate::access::prefetch(self.inbox.ring.awaited().1);
        let (inbox, doorbell) = self.open(to)?;
        let sent = inbox.ring.push(here, head, body);
        if inbox.ring.must_wake(urgent || !sent) {
            // A full pipe is already ringing.
            let _ = doorbell.write(&[0]);
        }
        Ok(sent)
    }
}
