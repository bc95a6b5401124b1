//! A flow that grows a task at a time.

use std::path::PathBuf;
use std::time::Duration;

use farspan_flow::{Event, Flow, Kind, Place, Policy, Report, Shard, Venue};
use farspan_launch::signal::SIGTERM;
use farspan_launch::{Client, Outcome};
use pyo3::prelude::*;

use crate::convert::{raise, value};

/// The fields of `farspan.Result`, in order.
type Row =
    (String, usize, Vec<(String, String)>, &'static str, u8, String, String, String, u32, f64);
/// The fields of `farspan.Shard`, in order.
type ShardRow = (String, String, u32, Vec<(String, u16)>, Option<String>);

fn row(report: Report) -> Row {
    let parameters = report.task.members.values(report.member);
    (
        report.name(),
        report.member,
        parameters.map(|(name, value)| (name.into(), value.into())).collect(),
        report.standing.name(),
        report.outcome.status,
        report.outcome.message.clone(),
        report.directory().display().to_string(),
        report.log().display().to_string(),
        report.attempts,
        report.elapsed.as_secs_f64(),
    )
}

fn seconds(timeout: f64) -> Duration {
    Duration::try_from_secs_f64(timeout).unwrap_or_default()
}

#[pyclass(frozen, module = "farspan._native")]
pub struct Engine {
    inner: Option<farspan_flow::Engine>,
    /// The process that has its threads.
    owner: u32,
    #[pyo3(get)]
    directory: String,
    #[pyo3(get)]
    secret: String,
}

impl Engine {
    fn detached<T: Send>(
        &self,
        py: Python,
        work: impl Send + FnOnce(&farspan_flow::Engine) -> T,
    ) -> PyResult<T> {
        match self.inner.as_ref().filter(|_| self.owner == std::process::id()) {
            Some(engine) => Ok(py.detach(|| work(engine))),
            None => Err(raise(farspan_launch::Error::usage(
                "a pool cannot be used from a forked process; use threads",
            ))),
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // A forked child shares the connection to the pool, and must not end its parent's steps.
        if self.owner != std::process::id() {
            std::mem::forget(self.inner.take());
        }
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        request: &Bound<PyAny>,
        executable: PathBuf,
        command: Vec<String>,
        directory: PathBuf,
        resume: bool,
    ) -> PyResult<Self> {
        let table = value(request, &Place::new("farspan.Pool"))?;
        let open = || -> farspan_launch::Result<Self> {
            let options = farspan_flow::pool_options(&table, executable, command)?;
            let venue = Client::enclosing(&options.settings)?
                .map_or_else(|| Venue::Own(Box::new(options)), Venue::Joined);
            let flow = Flow::new(".".as_ref(), &directory)?;
            let directory = flow.directory.display().to_string();
            let inner = farspan_flow::Engine::open(
                flow,
                venue,
                Policy { resume, keep_going: true, narrate: false },
            )?;
            Ok(Self {
                secret: inner.secret(),
                inner: Some(inner),
                owner: std::process::id(),
                directory,
            })
        };
        request.py().detach(open).map_err(raise)
    }

    /// The pool's id, its nodes and its number of CPUs.
    fn ready(&self, py: Python, timeout: f64) -> PyResult<Option<(String, Vec<String>, usize)>> {
        let ready = self
            .detached(py, |engine| engine.ready(seconds(timeout)))?
            .transpose()
            .map_err(raise)?;
        Ok(ready.map(|(id, nodes)| {
            let cpus = nodes.iter().map(|node| node.cpus.len()).sum();
            (id, nodes.into_iter().map(|node| node.name).collect(), cpus)
        }))
    }

    fn remarks(&self, py: Python) -> PyResult<Vec<String>> {
        let remark = |event| if let Event::Remark(text) = event { Some(text) } else { None };
        Ok(self.detached(py, |engine| engine.events())?.into_iter().filter_map(remark).collect())
    }

    /// Gives the task's position and its number of members.
    fn add(&self, kind: &str, name: &str, keys: &Bound<PyAny>) -> PyResult<(usize, usize)> {
        let place = Place::new(name);
        let (kind, table) = (Kind::named(kind, &place).map_err(raise)?, value(keys, &place)?);
        let add = |engine: &farspan_flow::Engine| {
            engine.add(kind, name, &table).map(|task| (task, engine.task(task).members.count()))
        };
        self.detached(keys.py(), add)?.map_err(raise)
    }

    /// A service's shards once it is ready; none if it has ended.
    fn shards(&self, py: Python, task: usize, timeout: f64) -> PyResult<Option<Vec<ShardRow>>> {
        let (shards, task) =
            self.detached(py, |engine| (engine.shards(task, seconds(timeout)), engine.task(task)))?;
        let row = |shard: Shard| {
            let endpoint = (!shard.ports.is_empty()).then(|| shard.endpoint(0));
            (
                shard.host,
                shard.address,
                shard.pid,
                task.ports.iter().cloned().zip(shard.ports).collect(),
                endpoint,
            )
        };
        Ok(shards.map(|shards| shards.into_iter().map(row).collect()))
    }

    fn reports(
        &self,
        py: Python,
        task: usize,
        seen: usize,
        wanted: usize,
        timeout: f64,
    ) -> PyResult<Option<Vec<Row>>> {
        self.detached(py, |engine| {
            Some(
                engine
                    .reports(task, seen, wanted, seconds(timeout))?
                    .into_iter()
                    .map(row)
                    .collect(),
            )
        })
    }

    fn stop(&self, py: Python, task: usize) -> PyResult<()> {
        self.detached(py, |engine| engine.stop(task))
    }

    fn seal(&self, py: Python) -> PyResult<()> {
        self.detached(py, |engine| engine.seal())
    }

    fn interrupt(&self, py: Python, reason: &str, at_once: bool) -> PyResult<()> {
        self.detached(py, |engine| engine.interrupt(Outcome::cancelled(SIGTERM, reason), at_once))
    }

    /// Closes the pool, once every task has ended.
    fn finish(&self, py: Python, timeout: f64) -> PyResult<Option<bool>> {
        self.detached(py, |engine| {
            engine.finished(seconds(timeout))?;
            // What a task's failure means is for the program to say.
            engine.close(engine.interruption().unwrap_or_else(Outcome::success));
            Some(true)
        })
    }
}
