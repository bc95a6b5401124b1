//! A job or a step that is known by its id.

use std::path::PathBuf;

use farspan_launch::jobs::{Jobs, Status, Subject};
use farspan_launch::{Console, Context, Result, Settings};
use pyo3::prelude::*;

use crate::convert::raise;

#[pyclass(frozen, module = "farspan._native")]
pub struct Job {
    jobs: Jobs,
    subject: Subject,
}

fn json(status: Result<Status>) -> PyResult<String> {
    status.and_then(|status| serde_json::to_string(&status).cannot(|| "write JSON")).map_err(raise)
}

#[pymethods]
impl Job {
    #[new]
    fn new(py: Python, id: &str) -> PyResult<Self> {
        let find = || {
            let jobs = Jobs::new(&Settings::load()?);
            jobs.find(id).map(|subject| Self { jobs, subject })
        };
        py.detach(find).map_err(raise)
    }

    /// What `farspan status --json` gives.
    fn status(&self, py: Python, with_steps: bool) -> PyResult<String> {
        py.detach(|| json(self.jobs.status(&self.subject, with_steps)))
    }

    fn write_logs(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let write = || {
            self.jobs.logs(
                &self.subject,
                false,
                false,
                &mut Console::file(&path, false)?,
                &mut |_| {},
            )
        };
        py.detach(write).map_err(raise)
    }

    fn signal(&self, py: Python, signal: i32) -> PyResult<()> {
        py.detach(|| self.jobs.signal(&self.subject, signal)).map_err(raise)
    }

    fn kill(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.jobs.kill(&self.subject, false)).map_err(raise)
    }
}
