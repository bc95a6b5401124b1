//! libfabric, loaded at run time, behind a safe endpoint.
//!
//! [`survey`] asks the library what can do the job and ranks the answers. A [`Candidate`] opens into an
//! [`Endpoint`], which hides the providers' differences: mode bits, registration modes, size limits
//! and what a completion means.

mod endpoint;
mod error;
mod library;
mod memory;
mod operation;
mod survey;
mod sys;

pub use endpoint::{Endpoint, Event, MAX_MESSAGE, Received};
pub use error::{Error, Result};
pub use library::Version;
pub use memory::{Registration, Window};
pub use operation::{Atomic, AtomicOp, AtomicType, Direction};
pub use survey::{Candidate, Query, Survey, Visibility, survey};
