//! `farspan status`, `wait`, `logs` and `kill`.

use std::time::{Duration, Instant};

use clap::Args;
use farspan_launch::jobs::{Jobs, State, Status, Subject};
use farspan_launch::{Cause, Console, Error, Outcome, Result, Settings, signal};
use farspan_plan::time;

use crate::Done;
use crate::words::{self, say, shorten, table};

/// How many jobs `status` lists when it is given none.
const RECENT: usize = 20;
/// The status of a `wait` that gave up, as from timeout(1).
const TIMED_OUT: u8 = 124;

#[derive(Args)]
pub struct StatusArgs {
    /// Jobs or steps [default: in a pool, its steps; else the latest jobs]
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// List each rank, with its host and process id
    #[arg(long)]
    ranks: bool,
    /// Print a JSON array, with an object for each job or step
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct WaitArgs {
    /// Jobs or steps [default: in a pool, the steps that it has now]
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Give up after this long, with status 124; a bare number is seconds
    #[arg(long, value_name = "TIME", value_parser = time::parse_timeout)]
    timeout: Option<Duration>,
    /// Print what `status --json` would
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct LogsArgs {
    /// Jobs or steps
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    /// Go on showing output until it ends
    #[arg(short, long)]
    follow: bool,
    /// Put the rank's number before each line of a step
    #[arg(long)]
    label: bool,
}

#[derive(Args)]
pub struct KillArgs {
    /// Jobs or steps
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    /// Only send each rank this signal, such as USR1; KILL stops without a grace period
    #[arg(short, long, value_parser = signal::parse)]
    signal: Option<i32>,
}

fn find_all(jobs: &Jobs, ids: &[String]) -> Result<Vec<Subject>> {
    ids.iter().map(|id| jobs.find(id)).collect()
}

pub fn status(args: &StatusArgs) -> Done {
    let jobs = Jobs::new(&Settings::load()?);
    let of = |subject: &Subject| -> Result<Status> {
        let mut status = jobs.status(subject, true)?;
        if status.state == State::Queued && subject.step.is_some() {
            status.detail = jobs.why_waiting(subject).unwrap_or_default();
        }
        Ok(status)
    };
    let statuses: Vec<Status> = match jobs.enclosing().filter(|_| args.ids.is_empty()) {
        Some(pool) => of(&pool)?.steps,
        None if args.ids.is_empty() => {
            // One damaged record should not hide the others.
            let statuses =
                jobs.recent(RECENT).into_iter().map(|subject| jobs.status(&subject?, args.ranks));
            statuses
                .filter_map(|status| status.inspect_err(|error| say(&error.message)).ok())
                .collect()
        }
        None => find_all(&jobs, &args.ids)?.iter().map(of).collect::<Result<_>>()?,
    };
    if args.json {
        return words::print_json(&statuses);
    }
    let all = statuses.iter().flat_map(|status| std::iter::once(status).chain(&status.steps));
    words::print(&if args.ranks { rank_table(all) } else { status_table(all) })
}

fn status_table<'a>(statuses: impl Iterator<Item = &'a Status>) -> String {
    let row = |status: &Status| {
        let (elapsed, what) = (status.elapsed().map(time::show), status.title());
        let or_dash =
            |cell: Option<String>| cell.filter(|cell| !cell.is_empty()).unwrap_or("-".into());
        let (exit, hosts) =
            (status.exit_status.map(|exit| exit.to_string()), Some(shorten(&status.hosts, 30)));
        [
            status.id.clone(),
            status.state.name().into(),
            or_dash(exit),
            or_dash(elapsed),
            or_dash(hosts),
            shorten(&what, 40),
            status.detail.clone(),
        ]
    };
    let heading = ["ID", "STATE", "EXIT", "TIME", "HOSTS", "COMMAND", "DETAIL"].map(String::from);
    table(std::iter::once(heading).chain(statuses.map(row)))
}

fn rank_table<'a>(statuses: impl Iterator<Item = &'a Status>) -> String {
    let mut rows = vec![["STEP", "STATE", "RANK", "HOST", "PID"].map(String::from)];
    for status in statuses {
        for node in &status.nodes {
            let row = |rank: &farspan_launch::Process| {
                [
                    status.id.clone(),
                    status.state.name().into(),
                    rank.rank.to_string(),
                    node.host.clone(),
                    rank.pid.to_string(),
                ]
            };
            rows.extend(node.ranks.iter().map(row));
        }
    }
    table(rows)
}

pub fn wait(args: &WaitArgs) -> Done {
    let (jobs, began) = (Jobs::new(&Settings::load()?), Instant::now());
    let wait_for = |subject: &Subject| {
        let left = args.timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
        jobs.wait(subject, left, &mut say)?.map_or_else(|| jobs.status(subject, false), Ok)
    };
    let statuses: Vec<Status> = match jobs.enclosing().filter(|_| args.ids.is_empty()) {
        Some(pool) => jobs.wait_for_steps(&pool, args.timeout, &mut say)?,
        None if args.ids.is_empty() => {
            return Err(Error::usage(
                "say which job or step to wait for; `farspan status` lists them",
            )
            .into());
        }
        None => find_all(&jobs, &args.ids)?.iter().map(wait_for).collect::<Result<_>>()?,
    };
    if args.json {
        words::print_json(&statuses)?;
    }
    let failures =
        || statuses.iter().filter(|status| status.exit_status.is_some_and(|exit| exit != 0));
    for status in failures() {
        let detail = if status.detail.is_empty() { "its reader went away" } else { &status.detail };
        say(&format!("{}: {detail}", status.id));
    }
    if let Some(status) = statuses.iter().find(|status| status.outcome.is_none()) {
        let message = format!("gave up waiting: {} is still {}", status.id, status.state.name());
        return Err(Outcome::new(Cause::Failed, TIMED_OUT, message));
    }
    let first = failures().find_map(|status| status.outcome.clone());
    first.map_or(Ok(()), |outcome| Err(Outcome { message: String::new(), ..outcome }))
}

pub fn logs(args: &LogsArgs) -> Done {
    let (jobs, mut console) = (Jobs::new(&Settings::load()?), Console::standard()?);
    Ok(find_all(&jobs, &args.ids)?.iter().try_for_each(|subject| {
        jobs.logs(subject, args.follow, args.label, &mut console, &mut say)
    })?)
}

pub fn kill(args: &KillArgs) -> Done {
    let jobs = Jobs::new(&Settings::load()?);
    let subjects = find_all(&jobs, &args.ids)?;
    let act = |subject| match args.signal {
        None | Some(signal::SIGKILL) => jobs.kill(subject, args.signal.is_some()),
        Some(signal) => jobs.signal(subject, signal),
    };
    // Together, so that each does not wait out another's grace period; and all, whichever fails.
    let mut failures = Vec::new();
    for batch in subjects.chunks(64) {
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                batch.iter().map(|subject| scope.spawn(|| act(subject))).collect();
            failures.extend(threads.into_iter().filter_map(|thread| thread.join().ok()?.err()));
        });
    }
    let last = failures.pop();
    failures.iter().for_each(|error| say(&error.message));
    last.map_or(Ok(()), |error| Err(error.into()))
}
