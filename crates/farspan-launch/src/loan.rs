//! A pool in a batch job, for a caller whose scheduler lends nodes in no other way.
//!
//! Three processes take part. The caller queues the job through a [`guard`], waits for the pool's
//! ticket and then owns the pool as a client. The job is a [`Loan`], which ends unless it is claimed.

use std::io::{BufRead, Read, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use farspan_plan::Request;
use farspan_site::{Command, Reply, Scheduler, Surroundings, scheduler};
use serde::{Deserialize, Serialize};

use crate::batch::{Batch, Job};
use crate::record::{Attempt, Slot, Steps};
use crate::signal::Warning;
use crate::{
    Client, Context, Error, Here, Outcome, Pool, PoolOptions, Purpose, Result, Sender, Settings,
    Site,
};

/// The `farspan` command that the job carries out.
pub(crate) const LEND: &str = "lend";
/// The file, in the job's directory, that takes what [`Loan`] says.
pub(crate) const OUTPUT: &str = "loan.out";
const TERMS: &str = "loan.json";
/// What a guard is told when the job has ended by itself.
pub(crate) const RETURNED: &[u8] = b"returned";

/// What the job must know of the caller's [`PoolOptions`].
#[derive(Serialize, Deserialize)]
struct Terms {
    purpose: Purpose,
    request: Request,
    command: Vec<String>,
    warning: Option<Warning>,
    settings: Settings,
}

/// Where the caller answers for the pool while the job is queued. The job may start on the same
/// machine, and will then need the pool's own name.
pub(crate) fn waiting_name(slot: &Slot) -> String {
    format!("{}-waiting", slot.name)
}

fn job(options: &PoolOptions, request: &Request) -> (Job, Settings) {
    let name = request.name.clone().or(Some("farspan".into()));
    let request = Request { name, ..request.clone() };
    // The request has had its defaults already.
    let settings = Settings { request: Request::default(), ..options.settings.clone() };
    (Job { request, arguments: vec![LEND.into()], ..Job::default() }, settings)
}

/// The command that would queue the job.
pub(crate) fn preview(options: &PoolOptions, request: &Request) -> Result<Command> {
    let (job, settings) = job(options, request);
    job.preview(&options.site, &settings, &options.executable)
}

/// Leaves in `slot` all that the job will need, and gives the command that queues it.
pub(crate) fn prepare(options: &PoolOptions, slot: &Slot) -> Result<Command> {
    let (job, settings) = job(options, &options.request);
    let PoolOptions { purpose, request, command, warning, .. } = options.clone();
    let terms = Terms { purpose, request, command, warning, settings: settings.clone() };
    let command = job.stow(slot, &options.site, &settings, &options.executable)?;
    slot.put(TERMS, &serde_json::to_vec(&terms).cannot(|| "describe the pool")?)?;
    Ok(command)
}

/// The pool that a batch job holds for a caller elsewhere.
pub struct Loan {
    pool: Pool,
    client: Client,
    claim_by: Instant,
}

impl Loan {
    /// Starts the pool that `batch` was queued for, and waits until it is ready.
    pub fn open(batch: &Batch, executable: PathBuf) -> Result<Self, Outcome> {
        let slot = &batch.slot;
        let json = slot.get(TERMS)?.unwrap_or_default();
        let Terms { purpose, request, command, warning, settings } =
            serde_json::from_slice(&json).cannot(|| format!("read {TERMS} of job {}", batch.id))?;
        let spent = |first: Attempt| first.closed.is_some() || first.opening.job.is_some();
        if Attempt::latest(slot, Steps::None)?.is_some_and(spent) {
            return Err(Error::failure("the command that queued this job is over").into());
        }
        // The caller's record of the wait gives way, so that this one has a single writer.
        slot.forget_attempt(0);
        let Settings { state_dir, scheduler, .. } = Settings::load()?;
        let start_timeout = settings.start_timeout;
        let settings = Settings { state_dir, scheduler, ..settings };
        let mut batch = batch.clone();
        (batch.id, batch.attempt) = (slot.name.clone(), 0);
        let (site, batch) = (Site::choose(&settings, Vec::new())?, Some(batch));
        let options =
            PoolOptions { purpose, request, site, settings, executable, command, warning, batch };
        let pool = Pool::open(options)?;
        pool.ready(&mut |remark| eprintln!("farspan: {remark}"))?;
        let client = Client::nearby(&slot.name).ok_or(Error::failure("the pool has ended"))?;
        Ok(Self { pool, client, claim_by: Instant::now() + start_timeout })
    }

    /// Something that sends orders to the pool.
    pub fn sender(&self) -> Sender {
        self.client.sender()
    }

    /// Returns when the pool has ended.
    pub fn serve(self) {
        self.pool.hand_over(self.claim_by);
    }
}

/// What a guard answers: the scheduler's reply, or why there was none.
pub(crate) type Answer = Result<Reply>;

/// What `farspan guard` does: queues the job that its input describes, and cancels it when that
/// input closes. As a process of its own it does so even if the caller is killed.
pub fn guard() -> Result<()> {
    let (mut input, mut line) = (std::io::stdin().lock(), String::new());
    input.read_line(&mut line).cannot(|| "read the job")?;
    let by_hand = || Error::usage("guards are started by `farspan run`, not by hand");
    let (name, command): (String, Command) = serde_json::from_str(&line).map_err(|_| by_hand())?;
    let (scheduler, here) = (scheduler::named(&name).ok_or_else(by_hand)?, Here::current());
    let answer: Answer = here.ask(&command).map_err(Error::from);
    // A caller that has gone is noticed below.
    let _ = writeln!(std::io::stdout(), "{}", serde_json::to_string(&answer).unwrap_or_default());
    let Some(job) = answer.ok().and_then(|reply| scheduler.submitted_id(&reply).ok()) else {
        return Ok(());
    };
    let mut last_word = Vec::new();
    let _ = input.read_to_end(&mut last_word);
    if last_word == RETURNED { Ok(()) } else { cancel(scheduler, &here, &job) }
}

/// Tries for some minutes, as a busy server may refuse at first.
fn cancel(scheduler: &dyn Scheduler, here: &Here, job: &str) -> Result<()> {
    for pause in 0..8 {
        if scheduler.cancel(here, job).is_ok() {
            return Ok(());
        }
        std::thread::sleep(Duration::from_secs(1 << pause));
    }
    Ok(scheduler.cancel(here, job)?)
}
