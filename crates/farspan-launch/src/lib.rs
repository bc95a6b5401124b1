//! Farspan's coordinator, agents, pools and job records.
//!
//! A [`Pool`] is a coordinator, on a thread of the calling process, with one agent on each node.
//! Everything is asked of it through a [`Client`], whether in that process or on any of its nodes.
//! `farspan run` is a pool with one step.

pub mod agent;
pub mod batch;
mod choices;
mod client;
mod coordinator;
mod environment;
mod error;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
pub mod jobs;
mod lane;
mod linkage;
mod loan;
mod net;
mod os;
mod outcome;
mod pool;
mod preview;
mod protocol;
pub mod record;
mod refine;
mod server;
pub mod settings;
pub mod signal;
mod site;
mod step;
mod successor;
mod surroundings;
pub mod template;
mod tenant;

pub use choices::Choices;
pub use client::{Client, Console, Each, EachEvent, Sender, attach, detach};
pub use environment::Environment;
pub use error::{Context, Error, Result};
pub use linkage::Mpi;
pub use loan::{Loan, guard};
pub use os::is_ignored;
pub use outcome::{Cause, Outcome};
pub use pool::{Pool, PoolOptions, Purpose};
pub use preview::Preview;
pub use protocol::{Chunk, Notice, Order, Placed, Process, Receipt, Stream, Target};
pub use server::hold;
pub use settings::Settings;
pub use site::Site;
pub use step::{Program, StepId, StepSpec};
pub use surroundings::Here;
pub use tenant::Tenant;
