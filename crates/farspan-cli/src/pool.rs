//! `farspan pool`: keeps a pool up while a command runs.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::process::Command;
use std::sync::Arc;

use clap::Args;
use farspan_launch::signal::{SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, Warning};
use farspan_launch::{
    Client, Error, Order, Outcome, Pool, PoolOptions, Preview, Purpose, Target, Tenant,
};
use farspan_plan::{counted, hostlist};

use crate::site::SiteArgs;
use crate::words::{self, say};
use crate::{Done, preview, signals};

#[derive(Args)]
pub struct PoolArgs {
    #[command(flatten)]
    site: SiteArgs,
    /// Send every step's ranks a signal before the time limit, such as USR1@5m
    #[arg(long, value_name = "SIGNAL@TIME", help_heading = "Options")]
    signal: Option<Warning>,
    /// With --dry-run, give the plan as JSON
    #[arg(long, help_heading = "Options")]
    json: bool,
    /// The command to run inside the pool [default: a shell]
    #[arg(trailing_var_arg = true, help_heading = "Arguments")]
    command: Vec<OsString>,
}

pub fn pool(args: PoolArgs) -> Done {
    let shell = || {
        vec![
            std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into()),
        ]
    };
    let argv = if args.command.is_empty() { shell() } else { args.command.clone() };
    let settings = args.site.settings()?;
    if Client::enclosing(&settings).is_ok_and(|client| client.is_some()) {
        let advice = "run the command as it is, or as a step with `farspan run`; unset FARSPAN_POOL for a separate pool";
        return Err(Error::usage(format!("this is inside a pool already: {advice}")).into());
    }
    let mut options = args.site.pool_options(
        Purpose::Pool,
        settings,
        argv.iter().map(|word| word.display().to_string()).collect(),
    )?;
    options.warning = args.signal;
    if args.site.dry_run {
        return preview::print(&Preview::of(&options, false)?, None, args.json);
    }
    if args.site.verbose > 0 {
        preview::explain(&options);
    }
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]);
    hold(
        options,
        command,
        args.site.verbose > 0 || (args.command.is_empty() && std::io::stderr().is_terminal()),
    )
}

/// Runs `command` inside a new pool. With `greet`, says what the pool has.
pub fn hold(options: PoolOptions, command: Command, greet: bool) -> Done {
    let tenant = Arc::new(Tenant::new(options.settings.grace));
    let pool = Pool::open(options)?;
    let (sender, target) = (pool.client().sender(), Arc::clone(&tenant));
    signals::on_signals(move |signal, from_terminal| match signal {
        SIGUSR1 | SIGUSR2 => sender.send(Order::Signal(Target::All, signal)),
        _ if !target.has_started() => sender.send(Order::Close(Error::interrupted(signal).into())),
        // The command has had it too, and a shell goes on.
        SIGINT | SIGQUIT if from_terminal => {}
        SIGINT | SIGQUIT | SIGHUP => sender.send(Order::Close(Error::interrupted(signal).into())),
        _ => {
            sender.send(Order::Stop(Target::All, signal, None));
            target.stop(signal);
        }
    })?;
    let outcome = match pool.ready(&mut say) {
        Ok((id, nodes)) => {
            if greet {
                let cpus = counted(nodes.iter().map(|node| node.cpus.len()).sum::<usize>(), "CPU");
                let hosts = hostlist::compress(nodes.iter().map(|node| &node.name));
                say(&format!(
                    "pool {id} has {cpus} on {hosts}; `farspan run` starts steps in it until the command exits"
                ));
            }
            tenant.run(&pool, command, &mut say)
        }
        Err(outcome) => outcome,
    };
    pool.finish(outcome.clone());
    // A command that fails by itself has said all that there is to say.
    words::done(if outcome.cause == farspan_launch::Cause::Exited {
        Outcome { message: String::new(), ..outcome }
    } else {
        outcome
    })
}
