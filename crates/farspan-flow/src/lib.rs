//! Services, steps and ensembles on a pool: the engine of `farspan flow` and of the Python package.
//!
//! A [`Flow`] is a list of checked [`Task`]s, each of which refers only to those before it. An
//! [`Engine`] runs one, whether it was read whole from a file or grows a task at a time.

mod directory;
mod engine;
mod files;
mod fill;
pub mod fit;
mod flow;
mod members;
mod request;
mod resume;
mod task;
mod text;
mod value;

pub use engine::{Engine, Event, Policy, Report, Shard, Standing, Tally, Venue};
pub use flow::Flow;
pub use members::{MAX_MEMBERS, Members};
pub use request::pool_options;
pub use task::{Kind, Task};
pub use value::{Data, Place, Value};
