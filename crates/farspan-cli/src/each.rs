//! `farspan run --each`: a progress bar while commands run, and a summary of those that failed.

use std::path::Path;
use std::sync::atomic::Ordering;

use farspan_launch::signal::SIGINT;
use farspan_launch::{Cause, Client, Each, EachEvent, Outcome, Pool, Preview, Purpose, Settings};
use farspan_plan::{Shape, counted};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::run::Launch;
use crate::words::{self, say, shorten};
use crate::{Done, preview, signals};

/// How many failures the summary lists.
const LISTED: usize = 20;

pub fn run(mut launch: Launch, list: &Path) -> Done {
    let commands =
        if list == Path::new("-") { Each::from_standard_input() } else { Each::from_file(list)? };
    let settings = launch.site.settings()?;
    if let Some(client) = Client::enclosing(&settings)? {
        launch.confine_to_hosts()?;
        let shape = &mut launch.spec.shape;
        if shape.nodes.or(shape.ranks_per_node).is_none() {
            shape.ranks.get_or_insert(1);
        }
        return match launch.site.dry_run {
            true => preview::print(&Preview::in_pool(&client, &launch.spec)?, None, launch.json),
            false => run_all(launch, commands, &client, &settings),
        };
    }
    // With no pool to be in, the request is the new pool's, and each command is one of its ranks.
    let command = vec!["--each".into(), list.display().to_string()];
    let options = launch.site.pool_options(Purpose::Pool, settings.clone(), command)?;
    if launch.site.dry_run {
        return preview::print(&Preview::of(&options, false)?, None, launch.json);
    }
    launch.spec.shape =
        Shape { nodes: None, ranks: Some(1), ranks_per_node: None, mem: None, ..launch.spec.shape };
    (launch.spec.time, launch.spec.parent) = (None, None);
    let pool = Pool::open(options)?;
    let done = run_all(launch, commands, pool.client(), &settings);
    pool.finish(done.clone().err().unwrap_or_else(Outcome::success));
    done
}

fn run_all(mut launch: Launch, commands: Each, client: &Client, settings: &Settings) -> Done {
    let mut console = launch.step.console(&mut launch.spec, false)?;
    let stopped = signals::forward(client.sender(), settings, false)?;
    let template = if commands.total.is_some() {
        "{wide_bar} {pos}/{len} {msg} {elapsed}, {eta} left"
    } else {
        "{pos} done {msg} {elapsed}"
    };
    let bar = ProgressBar::with_draw_target(
        commands.total.map(|total| total as u64),
        ProgressDrawTarget::stderr_with_hz(10),
    );
    bar.set_style(
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()),
    );
    let (mut failures, mut failed) = (Vec::new(), 0);
    let mut first = None::<Outcome>;
    let cut_short = commands.run(
        client,
        &launch.spec,
        &mut console,
        launch.step.label,
        &stopped,
        &mut |event| match event {
            EachEvent::Remark(text) => bar.suspend(|| say(text)),
            EachEvent::Output(write) => bar.suspend(write),
            EachEvent::Ended { line, command, outcome } => {
                if outcome.status != 0 {
                    failed += 1;
                    bar.set_message(format!("({failed} failed)"));
                    first.get_or_insert_with(|| outcome.clone());
                    if failures.len() < LISTED
                        && !(outcome.cause == Cause::Cancelled && stopped.load(Ordering::Relaxed))
                    {
                        failures.push((
                            line,
                            format!(
                                "{}: {}",
                                shorten(&command.to_string_lossy(), 60),
                                outcome.message
                            ),
                        ));
                    }
                }
                bar.inc(1);
            }
        },
    );
    let ended = bar.position();
    bar.finish_and_clear();
    console.make_way();
    failures.sort();
    let mut summary = format!("{failed} of {} failed", counted(ended, "command"));
    summary.extend(failures.iter().map(|(line, what)| format!("\n  line {line}: {what}")));
    if failed > failures.len() && failures.len() == LISTED {
        summary += &format!("\n  and {} more, which `farspan status` shows", failed - LISTED);
    }
    let interrupted = stopped.load(Ordering::Relaxed).then(|| {
        let status = first
            .as_ref()
            .filter(|first| first.cause == Cause::Cancelled)
            .map_or(128 + SIGINT as u8, |first| first.status);
        Outcome::new(Cause::Cancelled, status, "interrupted; the remaining commands were not run")
    });
    match (cut_short.err().or(interrupted), first) {
        (Some(reason), _) if !failures.is_empty() && !reason.message.is_empty() => {
            words::done(Outcome { message: format!("{summary}\n{}", reason.message), ..reason })
        }
        (Some(reason), _) => Err(reason),
        (None, Some(first)) => Err(Outcome { message: summary, ..first }),
        (None, None) => Ok(()),
    }
}
