//! The process management interfaces that ranks use to find each other.

pub mod client;
pub mod server;
pub mod wire;
