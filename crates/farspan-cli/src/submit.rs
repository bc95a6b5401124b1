//! `farspan submit`. The same command line is read twice: to queue the job, and as the job.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::Args;
use farspan_launch::batch::{Batch, Job};
use farspan_launch::signal::{SIGTERM, SIGUSR1, SIGUSR2};
use farspan_launch::{Context, Error, Loan, Order, Purpose, Result, Site, Target};
use farspan_plan::counted;
use farspan_site::Array;

use crate::run::Launch;
use crate::site::SiteArgs;
use crate::step::{self, StepArgs};
use crate::words::{self, say};
use crate::{Done, Invocation, pool, signals};

#[derive(Args)]
pub struct SubmitArgs {
    #[command(flatten)]
    site: SiteArgs,
    #[command(flatten)]
    step: StepArgs,
    /// Run this script once, inside a pool, in place of a program; what follows is its arguments
    #[arg(long, value_name = "FILE", help_heading = "Queue", conflicts_with_all = ["label", "expand", "preset", "direct"])]
    script: Option<PathBuf>,
    /// Start only once these jobs have succeeded
    #[arg(long, value_name = "ID", value_delimiter = ',', help_heading = "Queue")]
    after_ok: Vec<String>,
    /// Start only once these jobs have ended
    #[arg(long, value_name = "ID", value_delimiter = ',', help_heading = "Queue")]
    after_any: Vec<String>,
    /// Queue one job for each index, such as 0-99%10; each gets FARSPAN_ARRAY_INDEX
    #[arg(long, value_name = "INDICES", help_heading = "Queue")]
    array: Option<Array>,
    /// Go back in the queue on this exit status; FARSPAN_RESTARTS counts the times
    #[arg(long, value_name = "CODE", value_delimiter = ',', value_parser = clap::value_parser!(u8).range(1..), help_heading = "Queue")]
    requeue_on: Vec<u8>,
    /// The most times to go back in the queue
    #[arg(
        long,
        value_name = "N",
        default_value_t = 10,
        requires = "requeue_on",
        help_heading = "Queue"
    )]
    max_requeues: u32,
    /// Give the id as JSON
    #[arg(long, help_heading = "Options")]
    json: bool,
    /// The program and its arguments. A lone ':' starts another program, unless -- comes first
    #[arg(
        value_name = "PROGRAM",
        trailing_var_arg = true,
        required_unless_present = "script",
        help_heading = "Arguments"
    )]
    command: Vec<OsString>,
}

pub fn submit(args: SubmitArgs, invocation: &Invocation) -> Done {
    let Some(batch) = &invocation.batch else { return queue(args, invocation) };
    let done = carry_out(&args, invocation, batch);
    let Some(outcome) =
        done.as_ref().err().filter(|outcome| args.requeue_on.contains(&outcome.status))
    else {
        return done;
    };
    if batch.attempt >= args.max_requeues {
        say(&format!(
            "not going back in the queue: the job has had {} (--max-requeues)",
            counted(batch.attempt, "restart")
        ));
    } else if outcome.cause != farspan_launch::Cause::Cancelled {
        say(&format!(
            "going back in the queue on status {}, for restart {} of {}",
            outcome.status,
            batch.attempt + 1,
            args.max_requeues
        ));
        match batch.requeue() {
            Ok(Some(id)) => {
                say(&format!("the scheduler now knows job {} as {id}", batch.id));
                // PBS deletes what has ever waited for a job that fails. What waits for an array
                // cannot be moved to one element's successor, and is better deleted than started.
                if std::env::var_os("FARSPAN_ARRAY_INDEX").is_none() {
                    return Ok(());
                }
            }
            Ok(None) => {}
            Err(error) => say(&error.message),
        }
    }
    done
}

fn queue(args: SubmitArgs, invocation: &Invocation) -> Done {
    let mut job = Job {
        request: args.site.request(),
        arguments: invocation.arguments.clone(),
        ..Job::default()
    };
    if let Some(path) = &args.script {
        args.step.env.iter().try_for_each(|assignment| step::variable(assignment).map(drop))?;
        job.script = Some(read_script(path)?);
        job.command = script_words(&args);
    } else {
        let spec = args.step.spec(&args.site, step::programs(&args.command, invocation)?)?;
        (job.command, job.request.shape) = (spec.words(), spec.shape);
    }
    (job.after_ok, job.after_any, job.array) = (args.after_ok, args.after_any, args.array);
    job.requeues = !args.requeue_on.is_empty();
    send(job, &args.site, args.json)
}

/// Queues a job and prints its id, or with `--dry-run` shows how it would be queued.
pub fn send(job: Job, site_args: &SiteArgs, json: bool) -> Done {
    let (settings, executable) = (site_args.settings()?, crate::executable()?);
    let site = Site::choose(&settings, site_args.hosts()?)?;
    if site_args.dry_run {
        let command = job.preview(&site, &settings, &executable)?;
        let script = command.files.first().map_or(&command.input, |(_, script)| script);
        let script = String::from_utf8_lossy(script);
        return match json {
            true => words::print_json(
                &serde_json::json!({ "scheduler": site.scheduler_name(), "command": command.to_string(), "script": script }),
            ),
            false => words::print(&format!(
                "scheduler  {}: {}\n\ncommand:\n  {command}\n\nscript:\n{script}",
                site.scheduler_name(),
                site.reason
            )),
        };
    }
    let id = job.submit(&site, &settings, &executable)?;
    if json {
        words::print_json(&serde_json::json!({ "id": id }))
    } else {
        words::print(&(id + "\n"))
    }
}

fn script_words(args: &SubmitArgs) -> Vec<String> {
    let script = args.script.iter().map(|path| path.display().to_string());
    script.chain(args.command.iter().map(|word| word.display().to_string())).collect()
}

/// Finds now what would otherwise be found after hours in the queue.
fn read_script(path: &Path) -> Result<Vec<u8>> {
    let bytes = crate::site::read_file(path)?;
    let script = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let first_line = script.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let problem = match first_line {
        _ if script.trim_ascii().is_empty() => "is empty",
        line if line.contains(&0) => {
            "is not a script in UTF-8; to submit a program, leave out --script"
        }
        line if line.contains(&b'\r') => "has Windows line endings; convert it with dos2unix",
        [b'#', b'!', ..] => return Ok(script.into()),
        _ => return Ok([b"#!/bin/sh\n", script].concat()),
    };
    Err(Error::usage(format!("{} {problem}", path.display())))
}

fn carry_out(args: &SubmitArgs, invocation: &Invocation, batch: &Batch) -> Done {
    if args.script.is_none() {
        let spec = args.step.spec(&args.site, step::programs(&args.command, invocation)?)?;
        return Launch {
            site: &args.site,
            step: &args.step,
            spec,
            json: false,
            batch: Some(batch),
        }
        .run();
    }
    let mut options =
        args.site.pool_options(Purpose::Pool, args.site.settings()?, script_words(args))?;
    (options.warning, options.batch) = (args.step.signal, Some(batch.clone()));
    let directory = args.step.chdir.clone().unwrap_or(".".into());
    let mut command = Command::new(&batch.script);
    command.args(&args.command).current_dir(&directory);
    for assignment in &args.step.env {
        let (name, value) = step::variable(assignment)?;
        command.env(name, value);
    }
    if let Some(path) = args.step.output.as_ref().map(|output| directory.join(output)) {
        let file = std::fs::File::options()
            .create(true)
            .write(true)
            .append(batch.attempt > 0)
            .truncate(batch.attempt == 0)
            .open(&path);
        let (out, err) = file
            .and_then(|file| Ok((file.try_clone()?, file)))
            .cannot(|| format!("write {}", path.display()))?;
        command.stdout(out).stderr(err);
    }
    pool::hold(options, command, false)
}

/// Holds a pool for the `run` or `pool` that queued this job from a login node.
pub fn lend(invocation: &Invocation) -> Done {
    let by_hand = Error::usage("`farspan lend` is only for the jobs that `farspan run` queues");
    let loan = Loan::open(invocation.batch.as_ref().ok_or(by_hand)?, crate::executable()?)?;
    let sender = loan.sender();
    signals::on_signals(move |signal, _| match signal {
        SIGUSR1 | SIGUSR2 => sender.send(Order::Signal(Target::All, signal)),
        _ => sender.send(Order::Stop(Target::All, SIGTERM, None)),
    })?;
    loan.serve();
    Ok(())
}

/// Becomes the batch job that was queued from `directory`, by starting again in its environment.
pub fn enter(directory: &Path, entered: bool) -> Result<Batch> {
    let batch = Batch::read(directory)?;
    if entered {
        return Ok(batch);
    }
    let mut again = Command::new(crate::executable()?);
    again
        .args(["batch".as_ref(), "--entered".as_ref(), directory.as_os_str()])
        .env_clear()
        .envs(batch.enter()?.iter());
    Err(again.exec()).cannot(|| "start the job")
}
