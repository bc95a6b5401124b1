//! A job or a step that is known by its id.

use std::path::PathBuf;

use farspan_launch::jobs::{Jobs, State, Status, Subject};
use farspan_launch::{Console, Context, Result, Settings};
use pyo3::prelude::*;
use serde::Serialize;

use crate::convert::raise;

#[pyclass(frozen, module = "farspan._native")]
pub struct Job {
    jobs: Jobs,
    subject: Subject,
}

/// What `JobStatus` shows. The rest would take Python longer to parse than the record takes to read.
#[derive(Serialize)]
struct Brief {
    id: String,
    name: Option<String>,
    state: State,
    exit_status: Option<u8>,
    detail: String,
    hosts: String,
    steps: Vec<Brief>,
}

impl From<Status> for Brief {
    fn from(Status { id, name, state, exit_status, detail, hosts, steps, .. }: Status) -> Self {
        let steps = steps.into_iter().map(Self::from).collect();
        Self { id, name, state, exit_status, detail, hosts, steps }
    }
}

fn json(status: Result<Status>) -> PyResult<String> {
    let write = |status| serde_json::to_string(&Brief::from(status)).cannot(|| "write JSON");
    status.and_then(write).map_err(raise)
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

    /// Part of what `farspan status --json` gives.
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
