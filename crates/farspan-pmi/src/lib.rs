//! The process management interfaces that ranks use to find each other.

pub mod client;
mod libpmix;
mod pieces;
pub mod server;
pub mod traffic;
pub mod wire;
