//! Being a batch job: finding what was queued, and taking up where its submitter left off.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use farspan_site::variables::{FIRST_JOB, belongs_to_job, describes_node};
use farspan_site::{Array, Surroundings, scheduler};

use super::{ARGUMENTS, ARRAY, ENVIRONMENT, SCRIPT};
use crate::record::{Slot, Store};
use crate::{Context, Environment, Error, Here, Result, loan, successor};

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
