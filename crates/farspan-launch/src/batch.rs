//! Batch jobs: queueing one, and being one.
//!
//! The script that a scheduler gets only calls `farspan batch DIRECTORY`. The user's command line
//! and environment wait in that private directory, so no shell or scheduler ever parses them.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use farspan_plan::Request;
use farspan_site::scheduler::{JobState, Submission};
use farspan_site::variables::{FIRST_JOB, belongs_to_job, describes_node};
use farspan_site::{Array, Command, Scheduler, Surroundings, quote, scheduler};
use serde::{Deserialize, Serialize};

use crate::record::{self, FORMAT, Slot, Store};
use crate::{Context, Environment, Error, Here, Result, Settings, Site, loan, successor};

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
        let here = site.here.hurried();
        if let Ok(JobState::Queued { reason, hopeless: true, .. }) = scheduler.state(&here, &id)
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

/// The batch job that this process is the script of.
#[derive(Debug, Clone)]
pub struct Batch {
    /// The scheduler's id for it, or for its element of an array.
    pub id: String,
    /// Where its record goes.
    pub slot: Slot,
    /// How many times it has started before.
    pub attempt: u32,
    /// The file that takes its output.
    pub output: PathBuf,
    /// The copy of the user's script, if it has one.
    pub script: PathBuf,
    /// The arguments of the `farspan` command that it is to carry out.
    pub arguments: Vec<OsString>,
    /// Where it was queued from, which for an element is the array's directory.
    queued: Slot,
    scheduler: String,
    directory: PathBuf,
}

impl Batch {
    /// Reads the job that was queued from `directory`.
    pub fn read(directory: &Path) -> Result<Self> {
        let store = Store::at(directory.ancestors().nth(2).unwrap_or(directory));
        let queued = store.slot(&directory.file_name().unwrap_or_default().to_string_lossy());
        let host = farspan_host::hostname();
        let missing = format!(
            "{} is not there on {host}; set `state_dir` to a directory that all nodes share",
            directory.display()
        );
        let bytes = queued.get(ARGUMENTS)?.ok_or(Error::failure(&missing))?;
        let mut words = bytes
            .split_inclusive(|&byte| byte == 0)
            .map(|word| OsStr::from_bytes(&word[..word.len() - 1]).to_owned());
        let (scheduler, work) = words.next().zip(words.next()).ok_or(Error::failure(missing))?;
        let (scheduler, work) = (scheduler.to_string_lossy().into_owned(), PathBuf::from(work));
        let found = scheduler::named(&scheduler)
            .and_then(|found| Some((found, found.current_job(&Here::current())?)));
        let (found, job) = found.ok_or(Error::usage(
            "`farspan batch` is only for the scripts that `farspan submit` queues",
        ))?;
        let array: Option<Array> =
            queued.get(ARRAY)?.and_then(|text| str::from_utf8(&text).ok()?.parse().ok());
        let index_of = |number| {
            let array = array.as_ref()?;
            array.indices().find(|&index| found.element_number(array, index) == number)
        };
        let index = job.index.map(|number| index_of(number).unwrap_or(number));
        let slot =
            index.map_or(queued.clone(), |index| store.slot(&format!("{}_{index}", queued.name)));
        let first = Here::current().var(FIRST_JOB).and_then(|id| Some((store.find(&id)?, id)));
        let (slot, id) = first.unwrap_or((slot, job.id));
        let arguments: Vec<OsString> = words.collect();
        // A loan's steps bring their own directories, and their output goes to their callers.
        let (output, work) = match arguments == [loan::LEND] {
            true => (slot.directory.join(loan::OUTPUT), slot.directory.clone()),
            false => (work.join(format!("farspan-{}.out", id.replace('/', "_"))), work),
        };
        let (attempt, script) = (slot.attempts(), queued.directory.join(SCRIPT));
        Ok(Self {
            id,
            slot,
            attempt,
            output,
            script,
            arguments,
            queued,
            scheduler,
            directory: work,
        })
    }

    /// Whether it only holds a pool for a caller elsewhere.
    pub(crate) fn is_loan(&self) -> bool {
        self.arguments == [loan::LEND]
    }

    /// Moves to the directory that the job was submitted from and sends output to its file. Gives
    /// the environment to go on with: the submitter's, with this job's variables for any other's.
    pub fn enter(&self) -> Result<Environment> {
        let queued = &self.queued.directory;
        let state_dir = queued.ancestors().nth(2).unwrap_or(queued);
        self.slot.create().cannot(|| format!("make {}", self.slot.directory.display()))?;
        Store::at(state_dir).link(&self.id, &self.slot)?;
        let host = farspan_host::hostname();
        std::env::set_current_dir(&self.directory)
            .cannot(|| format!("enter {} on {host}", self.directory.display()))?;
        let redirect = |file: File| {
            Ok(rustix::stdio::dup2_stdout(&file)
                .and_then(|()| rustix::stdio::dup2_stderr(&file))?)
        };
        let file = File::options().create(true).append(true).open(&self.output);
        file.and_then(redirect).cannot(|| format!("write {} on {host}", self.output.display()))?;

        let path = queued.join(ENVIRONMENT);
        let submitted = Environment::from_bytes(
            std::fs::read(&path).cannot(|| format!("read {}", path.display()))?,
        );
        let current = Environment::current();
        let of_job = |name: &OsStr| belongs_to_job(name.as_bytes());
        let of_pool = |name: &OsStr| {
            name == "FARSPAN_POOL" || name == "FARSPAN_STEP" || name == "FARSPAN_ARRAY_INDEX"
        };
        let kept = submitted.iter().filter(|(name, _)| !of_job(name) && !of_pool(name));
        let fresh = |(name, _): &(&OsStr, &OsStr)| {
            of_job(name) || describes_node(name.as_bytes()) || submitted.get(name).is_none()
        };
        let mut environment: Environment = kept.chain(current.iter().filter(fresh)).collect();
        environment.set("FARSPAN_STATE_DIR", state_dir);
        environment.set("FARSPAN_SCHEDULER", &self.scheduler);
        environment.set("FARSPAN_RESTARTS", self.attempt.to_string());
        if let Some((_, index)) = self.slot.name.split_once('_') {
            environment.set("FARSPAN_ARRAY_INDEX", index);
        }
        Ok(environment)
    }

    /// Puts the job back in the queue. Gives the scheduler's new id for it, if it has one.
    pub fn requeue(&self) -> Result<Option<String>> {
        let scheduler = scheduler::named(&self.scheduler);
        scheduler.map_or(Ok(None), |scheduler| successor::requeue(self, &self.queued, scheduler))
    }
}
