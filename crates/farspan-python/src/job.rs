//! A job or a step that is known by its id.

use std::path::PathBuf;

use farspan_launch::jobs::{Jobs, Status, Subject};
use farspan_launch::{Console, Settings};
use pyo3::prelude::*;

use crate::convert::raise;

#[pyclass(frozen, module = "farspan._native")]
pub struct Job {
    jobs: Jobs,
    subject: Subject,
}

/// What `JobStatus` shows, and the same of each step.
#[derive(IntoPyObject)]
struct Brief(String, Option<String>, &'static str, Option<u8>, String, String, Option<Vec<Brief>>);

impl From<Status> for Brief {
    fn from(Status { id, name, state, exit_status, detail, hosts, steps, .. }: Status) -> Self {
        let steps = (!steps.is_empty()).then(|| steps.into_iter().map(Self::from).collect());
        Self(id, name, state.name(), exit_status, detail, hosts, steps)
    }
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

    fn status(&self, py: Python, with_steps: bool) -> PyResult<Brief> {
        py.detach(|| self.jobs.status(&self.subject, with_steps).map(Brief::from)).map_err(raise)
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
