//! Connections between coordinator, agents and clients.

mod buffer;
mod link;
mod pulse;
mod ticket;

pub use link::{Frame, Link};
pub use pulse::{HEARTBEAT, Pulse, Unanswered};
pub use ticket::{Secret, Ticket};
