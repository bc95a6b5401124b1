//! Connections between coordinator, agents and clients.

mod link;
mod pulse;
mod ticket;

pub use link::Link;
pub use pulse::{HEARTBEAT, Pulse};
pub use ticket::{Secret, Ticket};
