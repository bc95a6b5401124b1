//! Batch jobs: queueing one, and being one.
//!
//! The script that a scheduler gets only calls `farspan batch DIRECTORY`. The user's command line
//! and environment wait in that private directory, so no shell or scheduler ever parses them.

mod inside;

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use farspan_plan::{Request, Shape};
use farspan_site::scheduler::{JobState, Submission};
use farspan_site::{Array, Command, Scheduler, Surroundings, quote};
pub use inside::Batch;
use serde::{Deserialize, Serialize};

use crate::record::{self, FORMAT, Slot, Store};
use crate::{Context, Error, Result, Settings, Site, successor};

const SUBMISSION: &str = "submission.json";
/// The scheduler, the directory and then the arguments, each ended with NUL.
const ARGUMENTS: &str = "arguments";
const ENVIRONMENT: &str = "environment";
pub(crate) const SCRIPT: &str = "script";
const ARRAY: &str = "array";

/// A job to queue.
#[derive(Debug, Clone, Default)]
pub struct Job {
    /// What it needs.
    pub request: Request,
    /// The arguments of the `farspan` command that it is to carry out.
    pub arguments: Vec<OsString>,
    /// What it runs, as `status` shows it.
    pub command: Vec<String>,
    /// The user's own script, whose directives count and which is kept as it is now.
    pub script: Option<Vec<u8>>,
    /// Jobs that must have succeeded first.
    pub after_ok: Vec<String>,
    /// Jobs that must have ended first.
    pub after_any: Vec<String>,
    /// Its indices, if it is an array.
    pub array: Option<Array>,
    /// Whether it may put itself back in the queue.
    pub requeues: bool,
}

/// What is recorded of a job when it is queued.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Submitted {
    /// The version of the format.
    pub format: u32,
    /// The scheduler's id for it.
    pub id: String,
    /// The scheduler.
    pub scheduler: String,
    /// Milliseconds since 1970.
    pub time: u64,
    /// Its name.
    pub name: Option<String>,
    /// What it runs.
    pub command: Vec<String>,
    /// Its indices, if it is an array.
    pub array: Option<Array>,
}

impl Submitted {
    /// Reads it from a job's directory, unless that is not a batch job's.
    pub fn read(slot: &Slot) -> Result<Option<Self>> {
        let Some(json) = slot.get(SUBMISSION)? else { return Ok(None) };
        let read = record::check_format(&json)
            .and_then(|()| serde_json::from_slice(&json).map_err(|error| error.to_string()));
        read.cannot(|| format!("read {}", slot.directory.join(SUBMISSION).display()))
    }
}

/// The directives at the top of a script, which is the only place where all schedulers read them.
fn directives<'a>(script: &'a [u8], prefix: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let lines = script.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_end);
    lines
        .take_while(|line| matches!(line.trim_ascii(), [] | [b'#', ..]))
        .filter(move |line| line.starts_with(prefix.as_bytes()))
}

/// What the scheduler runs: the directives of the user's script, `setup`, and a call to Farspan.
pub(crate) fn job_script(
    scheduler: &dyn Scheduler,
    users: &[u8],
    setup: &str,
    executable: &Path,
    slot: &Slot,
) -> Result<Vec<u8>> {
    let call = quote([executable.as_os_str(), "batch".as_ref(), slot.directory.as_os_str()]);
    if call.as_bytes().contains(&b'\n') {
        return Err(Error::usage(format!(
            "{call:?} has a newline, after which a scheduler would look for directives; set `state_dir`"
        )));
    }
    let own = directives(users, scheduler.directive());
    let lines = [b"#!/bin/sh".as_slice()].into_iter().chain(own).map(|line| [line, b"\n"].concat());
    Ok(lines
        .chain([[setup.as_bytes(), b"exec ", call.as_bytes(), b"\n"].concat()])
        .flatten()
        .collect())
}

impl Job {
    fn scheduler(site: &Site) -> Result<&'static dyn Scheduler> {
        site.scheduler.ok_or(Error::usage(format!(
            "there is no queue to submit to (the scheduler is local: {}); use `farspan run`, or `farspan pool`",
            site.reason
        )))
    }

    fn command_in(
        &self,
        slot: &Slot,
        site: &Site,
        settings: &Settings,
        executable: &Path,
    ) -> Result<Command> {
        let scheduler = Self::scheduler(site)?;
        self.request.shape.check().map_err(Error::usage)?;
        let own = self.script.as_deref().unwrap_or_default();
        let script = job_script(scheduler, own, "", executable, slot)?;
        let submission = Submission {
            request: &settings.complete(&self.request),
            script: &script,
            directory: &slot.directory,
            after_ok: &self.after_ok,
            after_any: &self.after_any,
            array: self.array.as_ref(),
            requeues: self.requeues,
        };
        Ok(scheduler.submit(&site.here, &submission)?)
    }

    /// The command that would queue the job.
    pub fn preview(&self, site: &Site, settings: &Settings, executable: &Path) -> Result<Command> {
        self.command_in(&Store::at(&settings.state_dir).slot("NEW"), site, settings, executable)
    }

    /// Queues the job, and gives the scheduler's id for it.
    pub fn submit(mut self, site: &Site, settings: &Settings, executable: &Path) -> Result<String> {
        let scheduler = Self::scheduler(site)?;
        crate::jobs::Jobs::new(settings).prune_dependencies(
            scheduler,
            &mut self.after_ok,
            &mut self.after_any,
        )?;
        let store = Store::at(&settings.state_dir);
        let slot = store.vacant();
        let command = self.stow(&slot, site, settings, executable)?;
        // If the scheduler does not answer, the job may exist, and will need its directory.
        let reply = site.here.ask(&command)?;
        let id = scheduler.submitted_id(&reply).map_err(|refusal| {
            if reply.status != 0 {
                let _ = std::fs::remove_dir_all(&slot.directory);
            }
            match scheduler.explain_refusal(&site.here.hurried(), &settings.complete(&self.request))
            {
                Some(shortfall) => Error::usage(format!("{shortfall}; {refusal}")),
                None => refusal.into(),
            }
        })?;
        // Slurm and PBS accept a request that can never be met, and keep it queued for ever.
        // Any node can hold one that gives no size.
        let here = site.here.hurried();
        if self.request.shape != Shape::default()
            && let Ok(JobState::Queued { reason, hopeless: true, .. }) = scheduler.state(&here, &id)
            && let Some(shortfall) =
                scheduler.explain_refusal(&here, &settings.complete(&self.request))
            && scheduler.cancel(&here, &id).is_ok()
        {
            let _ = std::fs::remove_dir_all(&slot.directory);
            return Err(Error::usage(format!(
                "{shortfall}; job {id} could never start ({reason}), so it was cancelled"
            )));
        }
        let Self { request, command, array, .. } = self;
        let submitted = Submitted {
            format: FORMAT,
            id,
            scheduler: scheduler.name().into(),
            time: record::now(),
            name: request.name,
            command,
            array,
        };
        let json = serde_json::to_vec(&submitted).cannot(|| "describe the job")?;
        let recorded = slot.put(SUBMISSION, &json).and_then(|()| store.link(&submitted.id, &slot));
        recorded.map_err(|error| {
            Error::failure(format!("job {} is queued, but {error}", submitted.id))
        })?;
        Ok(submitted.id)
    }

    /// Leaves in `slot` what the job will need, and gives the command that queues it.
    pub(crate) fn stow(
        &self,
        slot: &Slot,
        site: &Site,
        settings: &Settings,
        executable: &Path,
    ) -> Result<Command> {
        let (scheduler, command) =
            (Self::scheduler(site)?, self.command_in(slot, site, settings, executable)?);
        slot.create().cannot(|| format!("make {}", slot.directory.display()))?;
        let directory = std::env::current_dir().cannot(|| "find the current directory")?;
        let words =
            [scheduler.name().into(), directory.into()].into_iter().chain(self.arguments.clone());
        slot.put(
            ARGUMENTS,
            &words
                .flat_map(|word: OsString| [word.into_vec(), vec![0]].concat())
                .collect::<Vec<u8>>(),
        )?;
        slot.put(ENVIRONMENT, site.here.environment().as_bytes())?;
        self.array.iter().try_for_each(|array| slot.put(ARRAY, array.to_string().as_bytes()))?;
        if self.requeues {
            let request = serde_json::to_vec(&settings.complete(&self.request));
            slot.put(successor::REQUEST, &request.cannot(|| "describe the job")?)?;
        }
        let Some(script) = &self.script else { return Ok(command) };
        slot.put(SCRIPT, script)?;
        let runnable = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        std::fs::set_permissions(slot.directory.join(SCRIPT), runnable)
            .cannot(|| "keep a copy of the script")?;
        Ok(command)
    }
}
