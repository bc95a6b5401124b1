//! What `status`, `wait`, `logs` and `kill` do. They go by Farspan's records, and ask the
//! coordinator or the scheduler only about what those do not say.

mod control;
mod inquiry;
mod logs;
mod status;

use farspan_site::scheduler::{self, Ending};
pub(crate) use inquiry::VERDICT;
pub use status::{State, Status};

use crate::batch::Submitted;
use crate::record::{Slot, Store};
use crate::signal::{SIGKILL, SIGTERM};
use crate::{Cause, Error, Here, Outcome, Result, Settings, StepId};

/// One user's jobs.
pub struct Jobs {
    store: Store,
    here: Here,
}

/// A job, or one of its steps.
#[derive(Debug, Clone)]
pub struct Subject {
    /// The job's directory, which an element of an array has only once it has started.
    pub slot: Slot,
    /// The step, unless it is the whole job.
    pub step: Option<StepId>,
    /// For a batch job, how it was queued. An element of an array has its own id here.
    submitted: Option<Submitted>,
}

impl Jobs {
    /// The jobs that are recorded where `settings` say.
    pub fn new(settings: &Settings) -> Self {
        Self { store: Store::at(&settings.state_dir), here: Here::current().hurried() }
    }

    /// The job or step that has this id.
    pub fn find(&self, id: &str) -> Result<Subject> {
        if let Some(job) = self.find_job(id)? {
            return Ok(job);
        }
        if let Some((job, step)) = id.rsplit_once('.')
            && let (Ok(step), Some(job)) = (step.parse(), self.find_job(job)?)
        {
            return Ok(Subject { step: Some(step), ..job });
        }
        Err(Error::usage(format!(
            "there is no job or step {id:?} in {}; `farspan status` lists them",
            self.store.path().display()
        )))
    }

    /// The pool that this process is in, if it is in one.
    pub fn enclosing(&self) -> Option<Subject> {
        self.find_job(&std::env::var("FARSPAN_POOL").ok()?).ok()?
    }

    /// The latest jobs, oldest first.
    pub fn recent(&self, count: usize) -> Vec<Result<Subject>> {
        self.store.recent(count).into_iter().map(|slot| self.job_in(slot)).collect()
    }

    fn job_in(&self, slot: Slot) -> Result<Subject> {
        let Some((array, index)) =
            slot.name.split_once('_').and_then(|(array, index)| Some((array, index.parse().ok()?)))
        else {
            return Ok(Subject { submitted: Submitted::read(&slot)?, slot, step: None });
        };
        let array = self.job_in(self.store.slot(array))?;
        Ok(self.element(&array, index).unwrap_or(Subject { slot, step: None, submitted: None }))
    }

    fn find_job(&self, id: &str) -> Result<Option<Subject>> {
        if let Some(slot) = self.store.find(id) {
            return self.job_in(slot).map(Some);
        }
        // An element that has not started is known only to its array, whose id starts the same.
        let number = |id: &str| id.chars().take_while(char::is_ascii_digit).collect::<String>();
        if number(id).is_empty() {
            return Ok(None);
        }
        let relatives =
            self.store.linked_ids().into_iter().filter(|known| number(known) == number(id));
        for slot in relatives
            .filter_map(|known| self.store.find(&known))
            .filter(|slot| !slot.name.contains('_'))
        {
            let is_it = |element: &Subject| {
                element.submitted.as_ref().is_some_and(|submitted| submitted.id == id)
            };
            if let Some(element) = self.elements(&self.job_in(slot)?).into_iter().find(is_it) {
                return Ok(Some(element));
            }
        }
        Ok(None)
    }

    fn element(&self, array: &Subject, index: u32) -> Option<Subject> {
        let submitted = array.submitted.as_ref()?;
        let scheduler = scheduler::named(&submitted.scheduler)?;
        let number =
            submitted.array.as_ref().map_or(index, |array| scheduler.element_number(array, index));
        let id = scheduler.element_id(&submitted.id, number);
        let submitted = Submitted { id, array: None, ..submitted.clone() };
        Some(Subject {
            slot: self.store.slot(&format!("{}_{index}", array.slot.name)),
            step: None,
            submitted: Some(submitted),
        })
    }

    /// The elements of an array; none for any other job.
    fn elements(&self, job: &Subject) -> Vec<Subject> {
        let indices = job
            .submitted
            .iter()
            .flat_map(|submitted| &submitted.array)
            .flat_map(|array| array.indices());
        indices.filter_map(|index| self.element(job, index)).collect()
    }
}

/// The outcome of a job that a scheduler has ended.
pub(crate) fn ended_by_scheduler(job: &str, ending: Ending, words: &str) -> Outcome {
    let says = format!("the scheduler says that job {job} is {words}");
    match ending {
        Ending::TimeLimit => Outcome::time_limit(None),
        Ending::Cancelled => Outcome::cancelled(SIGTERM, format!("cancelled: {says}")),
        Ending::OutOfMemory => Outcome::new(
            Cause::OutOfMemory,
            128 + SIGKILL as u8,
            format!("out of memory: {says}; ask for more with --mem"),
        ),
        Ending::Broken => Outcome::new(Cause::NodeLost, Error::FAILURE, says),
        Ending::Finished => Error::failure(format!(
            "{says}, but it did not record how it ended; see `farspan logs {job}`"
        ))
        .into(),
    }
}
