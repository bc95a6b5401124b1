//! The process management interfaces that ranks use to find each other.

pub mod client;
mod libpmix;
mod pieces;
pub mod server;
pub mod traffic;
pub mod wire;

/// How the name of a job begins if its server has Farspan's own requests. A program may be started by another
/// release of the launcher, so a new request needs a new beginning.
pub const OWN_NAMES: &str = "farspan-v2-";
