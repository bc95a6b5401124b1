//! `farspan flow`: runs a flow, queues it, or says what it would do.

mod display;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use farspan_flow::{Engine, Flow, Kind, Policy, Task, Venue, fit};
use farspan_launch::batch::Job;
use farspan_launch::signal::{SIGINT, SIGQUIT, SIGUSR1, SIGUSR2};
use farspan_launch::{Client, Error, Outcome, Preview, Purpose};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use self::display::{SHOWN, as_json, closing_table, line, progress};
use crate::site::SiteArgs;
use crate::words::{self, say, table};
use crate::{Done, Invocation, preview, signals, submit};

const REFRESH: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct FlowArgs {
    #[command(flatten)]
    site: SiteArgs,
    /// Where tasks get their directories [default: for a.toml, a.run beside it]
    #[arg(short, long, value_name = "DIR", help_heading = "Options")]
    directory: Option<PathBuf>,
    /// Skip what an earlier run finished, unless it has changed
    #[arg(long, help_heading = "Options")]
    resume: bool,
    /// After a failure, go on with all that does not depend on it
    #[arg(short, long, help_heading = "Options")]
    keep_going: bool,
    /// Queue the flow as a batch job, and print its id
    #[arg(long, help_heading = "Options")]
    submit: bool,
    /// Give the closing table, or the job's id, as JSON
    #[arg(long, help_heading = "Options")]
    json: bool,
    /// A TOML file of [service.NAME], [step.NAME] and [ensemble.NAME] tables
    #[arg(help_heading = "Arguments")]
    file: PathBuf,
}

pub fn flow(args: FlowArgs, invocation: &Invocation) -> Done {
    let flow = Flow::load(&args.file, args.directory.as_deref())?;
    let batch = invocation.batch.as_ref();
    // A job that the scheduler has started again goes on from where it was.
    let resume = args.resume || batch.is_some_and(|batch| batch.attempt > 0);
    let (settings, submit) = (args.site.settings()?, args.submit && batch.is_none());
    let enclosing = if submit { None } else { Client::enclosing(&settings)? };
    let venue = match enclosing {
        Some(client) if args.site.dry_run => {
            fit::check(&flow, client.describe(&mut say)?.1)?;
            return outline(&args, &flow);
        }
        Some(client) => Venue::Joined(client),
        None => {
            let command = vec!["flow".into(), args.file.display().to_string()];
            let mut options = args.site.pool_options(Purpose::Pool, settings, command)?;
            options.batch = batch.cloned();
            options.request.shape.check().map_err(Error::usage)?;
            fit::prepare(&flow, &mut options, submit)?.iter().for_each(|remark| say(remark));
            if args.site.dry_run {
                outline(&args, &flow)?;
                if args.json {
                    return Ok(());
                }
            }
            if submit {
                flow.check_directory()?;
                let (request, command) = (options.request, options.command);
                let job = Job {
                    request,
                    command,
                    arguments: invocation.arguments.clone(),
                    ..Job::default()
                };
                return submit::send(job, &args.site, args.json);
            }
            if args.site.dry_run {
                return describe_pool(&Preview::of(&options, false)?);
            }
            if args.site.verbose > 0 {
                preview::explain(&options);
            }
            Venue::Own(Box::new(options))
        }
    };
    let policy = Policy { resume, keep_going: args.keep_going, narrate: true };
    run(flow, venue, policy, args.json)
}

fn describe_pool(preview: &Preview) -> Done {
    // Where ranks go is each task's own matter.
    let decisions = preview.decisions.iter().filter(|(what, ..)| *what != "layout");
    let rows = decisions.map(|(what, choice, why)| [what.to_string(), format!("{choice}: {why}")]);
    let commands = preview.commands.iter().map(|command| ["command".into(), command.to_string()]);
    words::print(&table(rows.chain(commands)))
}

/// What `--dry-run` shows of the tasks.
fn outline(args: &FlowArgs, flow: &Flow) -> Done {
    flow.check_directory()?;
    let skipped = if args.resume { flow.skippable()? } else { vec![0; flow.tasks.len()] };
    let names = |tasks: &[usize]| {
        tasks.iter().map(|&task| flow.tasks[task].name.as_str()).collect::<Vec<_>>()
    };
    if args.json {
        let task = |(task, skipped): (&Arc<Task>, usize)| {
            serde_json::json!({
                "name": task.name, "kind": task.kind.name(), "command": task.words,
                "members": task.members.count(), "skipped": skipped,
                "needs": names(&task.needs), "after": names(&task.after),
            })
        };
        return words::print_json(&flow.tasks.iter().zip(skipped).map(task).collect::<Vec<_>>());
    }
    let row = |(task, skipped): (&Arc<Task>, usize)| {
        let or_dash =
            |names: Vec<&str>| if names.is_empty() { "-".into() } else { names.join(",") };
        let each = || format!("{} a node", task.shape.ranks_per_node.unwrap_or(1));
        [
            task.name.clone(),
            task.kind.name().into(),
            (task.members.count() - skipped).to_string(),
            skipped.to_string(),
            task.shape.ranks.map_or_else(each, |ranks| ranks.to_string()),
            or_dash(names(&task.needs)),
            or_dash(names(&task.after)),
            farspan_site::quote(&task.words).display().to_string(),
        ]
    };
    let heading = ["NAME", "KIND", "TO RUN", "SKIPPED", "RANKS", "NEEDS", "AFTER", "COMMAND"];
    let rows = flow.tasks.iter().zip(skipped).map(row);
    let mut text = table(std::iter::once(heading.map(String::from)).chain(rows));
    text += &format!("\ndirectories in {}:\n", flow.directory.display());
    for task in &flow.tasks {
        let count = task.members.count();
        text.extend(
            (0..count.min(SHOWN)).map(|member| format!("  {}\n", task.member_name(member))),
        );
        text.extend((count > SHOWN).then(|| format!("  and {} more\n", count - SHOWN)));
    }
    words::print(&(text + "\n"))
}

fn run(flow: Flow, venue: Venue, policy: Policy, json: bool) -> Done {
    let (tasks, directory) = (flow.tasks.clone(), flow.directory.clone());
    let engine = Arc::new(Engine::open(flow, venue, policy)?);
    let target = Arc::clone(&engine);
    signals::on_signals(move |signal, _| match signal {
        SIGUSR1 | SIGUSR2 => target.signal(signal),
        _ => {
            let at_once =
                signal == SIGQUIT || (signal == SIGINT && target.interruption().is_some());
            target.interrupt(Error::interrupted(signal).into(), at_once);
        }
    })?;
    // A flow of services alone runs until it is stopped.
    if tasks.iter().any(|task| task.kind != Kind::Service) {
        engine.seal();
    }
    let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr());
    let live = !bar.is_hidden();
    bar.set_style(
        ProgressStyle::with_template("{msg}").unwrap_or_else(|_| ProgressStyle::default_bar()),
    );
    let outcome = loop {
        let outcome = engine.finished(REFRESH);
        let lines: Vec<String> =
            engine.events().iter().filter_map(|event| line(event, live)).collect();
        if !lines.is_empty() {
            bar.suspend(|| lines.iter().for_each(|line| say(line)));
        }
        if let Some(outcome) = outcome {
            break outcome;
        }
        if live {
            bar.set_message(progress(&tasks, &engine.tallies()));
        }
    };
    bar.finish_and_clear();
    let tallies = engine.tallies();
    let printed = match json {
        true => words::print_json(&as_json(&engine, &tasks[..tallies.len()])),
        false if tallies.is_empty() => Ok(()),
        false => words::print(&format!(
            "{}\nresults are in {}\n",
            closing_table(&tasks, &tallies),
            directory.display()
        )),
    };
    if !outcome.message.is_empty() {
        words::complain(&outcome.message);
        if tallies.iter().any(|tally| tally.succeeded + tally.skipped > 0) {
            say("--resume runs only what has not finished");
        }
    }
    engine.close(outcome.clone());
    words::done(Outcome { message: String::new(), ..outcome }).and(printed)
}
