//! The two ways to move a packet: a ring in shared memory within a node, and libfabric between nodes.
//! Both deliver each sender's packets in order, and refuse a packet when they are full.

pub(crate) mod network;
mod node;
mod ring;

pub(crate) use network::{Network, Token};
pub(crate) use node::{Address as NodeAddress, Node};
pub(crate) use ring::Bell;

/// The most bytes in one packet.
pub(crate) const PACKET: usize = farspan_fabric::MAX_MESSAGE - network::HEADER;

/// What the ring is built from. The model-checking tests supply loom's types under these names.
mod sync {
    pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

    #[derive(Default)]
    #[repr(transparent)]
    pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
            access(self.0.get())
        }
    }
}
