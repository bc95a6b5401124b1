//! The `farspan` command: arguments in, words and tables out.

mod builtin;
mod doctor;
mod each;
mod env;
mod flow;
mod habits;
mod jobs;
mod manual;
mod nodes;
mod pool;
mod preview;
mod report;
mod request;
mod run;
mod signals;
mod site;
mod step;
mod submit;
mod words;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use farspan_launch::agent::{self, AgentOptions};
use farspan_launch::batch::Batch;
use farspan_launch::{Context, Outcome};

/// Starts a program across the nodes of any cluster, right the first time.
#[derive(Parser)]
#[command(name = "farspan", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// Building the parser of every command would be a tenth of a short step. Built later, the
// documentation of a struct of arguments would replace its command's, so those have plain comments.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a program now, and stream its output
    #[command(
        override_usage = "farspan run [OPTIONS] PROGRAM [ARGS]... [: [-n N] PROGRAM [ARGS]...]..."
    )]
    Run(Box<run::RunArgs>),
    /// Queue a batch job, and print its id
    Submit(Box<submit::SubmitArgs>),
    /// Keep agents up while a command runs, so that each `farspan run` in it is a quick step
    Pool(Box<pool::PoolArgs>),
    /// Run the services, steps and ensembles in a TOML file
    Flow(Box<flow::FlowArgs>),
    /// Show jobs and steps
    Status(jobs::StatusArgs),
    /// Wait for jobs or steps, and exit as the first that failed
    Wait(jobs::WaitArgs),
    /// Show the output of jobs or steps
    Logs(jobs::LogsArgs),
    /// Stop jobs or steps, or send their ranks a signal
    Kill(jobs::KillArgs),
    /// Write a page that shows a job: its steps, nodes, memory, traffic and first failure
    Report(report::ReportArgs),
    /// Check that locales start and reach each other here
    Hello(Box<run::HelloArgs>),
    #[command(about = run::BENCH_ABOUT)]
    Bench(Box<run::BenchArgs>),
    /// Show what Farspan sees here, and what it would choose
    Doctor(Box<doctor::DoctorArgs>),
    /// Print exports that make Chapel's, GASNet's and MPI's own launchers behave in this job
    Env(env::EnvArgs),
    /// Size cloud Slurm nodes so that round requests fit, safely. Works offline, on files
    Nodes(Box<nodes::NodesArgs>),
    /// Print a script that lets a shell complete farspan's commands and flags
    Completions(manual::CompletionsArgs),
    /// Write a man page for each command
    Man(manual::ManArgs),
}

/// Commands that only Farspan runs, whose own parser keeps them out of help and completions.
#[derive(Parser)]
#[command(args_override_self = true)]
enum Internal {
    RankBench(builtin::BenchArgs),
    Lend,
    Batch {
        directory: PathBuf,
        #[arg(long)]
        entered: bool,
    },
}

/// How this process was asked to do what it is doing.
pub struct Invocation {
    /// The arguments after the program's name.
    pub arguments: Vec<OsString>,
    /// The batch job that they were queued for.
    pub batch: Option<Batch>,
}

/// A command's error is the outcome to report; success needs no words.
pub type Done = Result<(), Outcome>;

/// This program, at the path that every node is expected to have it.
pub fn executable() -> farspan_launch::Result<PathBuf> {
    std::env::current_exe().cannot(|| "find the farspan program")
}

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    // These are started once per node or rank, and have no use for the parser.
    let done = match arguments.first().and_then(|word| word.to_str()) {
        Some("agent") => {
            AgentOptions::parse(&arguments[1..]).and_then(|options| agent::run(&options))
        }
        Some("pmix-host") => agent::host_pmix(),
        Some("hold") => farspan_launch::hold(),
        Some("guard") => farspan_launch::guard(),
        Some("rank-hello") => return builtin::hello(),
        _ => return dispatch(Invocation { arguments, batch: None }),
    };
    words::conclude(done.map_err(Outcome::from))
}

fn dispatch(invocation: Invocation) -> ExitCode {
    let words = || std::iter::once("farspan".into()).chain(invocation.arguments.clone());
    let is_internal =
        |word: &OsString| ["rank-bench", "lend", "batch"].iter().any(|name| word == name);
    let internal = invocation.arguments.first().filter(|word| is_internal(word));
    words::conclude(match internal.and_then(|_| Internal::try_parse_from(words()).ok()) {
        None => match Cli::try_parse_from(words()) {
            Ok(cli) => return carry_out(cli.command, &invocation),
            Err(error) => habits::explain(error, &invocation.arguments).exit(),
        },
        Some(Internal::RankBench(args)) => return builtin::bench(&args),
        Some(Internal::Lend) => submit::lend(&invocation),
        Some(Internal::Batch { directory, entered }) => match submit::enter(&directory, entered) {
            Ok(batch) => {
                return dispatch(Invocation {
                    arguments: batch.arguments.clone(),
                    batch: Some(batch),
                });
            }
            Err(error) => Err(error.into()),
        },
    })
}

fn carry_out(command: Command, invocation: &Invocation) -> ExitCode {
    words::conclude(match command {
        Command::Run(args) => run::run(*args, invocation),
        Command::Submit(args) => submit::submit(*args, invocation),
        Command::Pool(args) => pool::pool(*args),
        Command::Flow(args) => flow::flow(*args, invocation),
        Command::Status(args) => jobs::status(&args),
        Command::Wait(args) => jobs::wait(&args),
        Command::Logs(args) => jobs::logs(&args),
        Command::Kill(args) => jobs::kill(&args),
        Command::Report(args) => report::report(&args),
        Command::Hello(args) => run::hello(*args),
        Command::Bench(args) => run::bench(*args),
        Command::Doctor(args) => doctor::doctor(&args),
        Command::Env(args) => env::env(&args),
        Command::Nodes(args) => return nodes::run(*args),
        Command::Completions(args) => manual::completions(&args),
        Command::Man(args) => manual::man(&args),
    })
}
