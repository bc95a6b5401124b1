//! `farspan._native`, which the package's Python classes wrap.
//!
//! Whatever can block lets go of the GIL, and whatever waits takes a timeout: Python waits in
//! short turns, and runs its signal handlers between them.

mod convert;
mod engine;
mod job;

use pyo3::prelude::*;

#[pymodule]
#[pyo3(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<job::Job>()
}
