//! `farspan run`, and the built-in programs that are started the same way.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use farspan_launch::batch::Batch;
use farspan_launch::{
    Client, Context, Error, Notice, Outcome, Pool, Preview, Purpose, Settings, StepSpec, attach,
    detach,
};
use farspan_plan::{Sharing, hostlist};

use crate::site::SiteArgs;
use crate::step::{self, StepArgs};
use crate::words::{self, say};
use crate::{Done, Invocation, builtin, each, preview, signals};

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    site: SiteArgs,
    #[command(flatten)]
    step: StepArgs,
    /// Run this rank under gdb, with the standard input
    #[arg(long, value_name = "RANK", conflicts_with_all = ["detach", "each", "output"])]
    debug: Option<u32>,
    /// Print the step's id and return; its output goes to `farspan logs`
    #[arg(long, help_heading = "In a pool", conflicts_with = "each")]
    detach: bool,
    /// Start at once, on CPUs that other steps may be using
    #[arg(long, help_heading = "In a pool")]
    overlap: bool,
    /// Run one step for each line of a file, or of standard input with -
    #[arg(long, value_name = "FILE", help_heading = "In a pool", conflicts_with = "command")]
    each: Option<PathBuf>,
    /// Give the plan, the id or (on standard error) the outcome as JSON
    #[arg(long, help_heading = "Options")]
    json: bool,
    /// The program and its arguments. A lone ':' starts another program, unless -- comes first
    #[arg(
        value_name = "PROGRAM",
        trailing_var_arg = true,
        required_unless_present = "each",
        help_heading = "Arguments"
    )]
    command: Vec<OsString>,
}

#[derive(Args)]
pub struct HelloArgs {
    #[command(flatten)]
    site: SiteArgs,
    #[command(flatten)]
    step: StepArgs,
    /// Start at once, on CPUs that other steps may be using
    #[arg(long, help_heading = "In a pool")]
    overlap: bool,
}

pub const BENCH_ABOUT: &str = "Measure how fast locales communicate here";

#[derive(Args)]
#[command(about = BENCH_ABOUT)]
pub struct BenchArgs {
    #[command(flatten)]
    bench: builtin::BenchArgs,
    #[command(flatten)]
    launch: HelloArgs,
}

/// One step to run from this process.
pub struct Launch<'a> {
    pub site: &'a SiteArgs,
    pub step: &'a StepArgs,
    pub spec: StepSpec,
    pub json: bool,
    pub batch: Option<&'a Batch>,
}

pub fn run(args: RunArgs, invocation: &Invocation) -> Done {
    let programs = match args.each {
        Some(_) => vec![(None, vec!["sh".into()])],
        None => step::programs(&args.command, invocation)?,
    };
    let mut spec = args.step.spec(&args.site, programs)?;
    spec.sharing = if args.overlap { Sharing::Overlap } else { Sharing::Disjoint };
    (spec.detached, spec.debug) = (args.detach, args.debug);
    spec.input = (!args.detach && args.each.is_none()).then_some(args.debug.unwrap_or(0));
    let launch = Launch { site: &args.site, step: &args.step, spec, json: args.json, batch: None };
    let done = match &args.each {
        Some(list) => each::run(launch, list),
        None => launch.run(),
    };
    if !args.json || args.site.dry_run || (args.detach && done.is_ok()) {
        return done;
    }
    let outcome = done.err().unwrap_or_else(Outcome::success);
    eprintln!("{}", serde_json::to_string(&outcome).cannot(|| "write JSON")?);
    words::done(Outcome { message: String::new(), ..outcome })
}

impl HelloArgs {
    fn launch(&self, name: &str, args: Vec<OsString>, adjust: impl FnOnce(&mut StepSpec)) -> Done {
        let argv =
            [vec![crate::executable()?.into(), format!("rank-{name}").into()], args].concat();
        let mut spec = self.step.spec(&self.site, vec![(None, argv)])?;
        spec.typed = Some(vec!["farspan".into(), name.into()]);
        spec.sharing = if self.overlap { Sharing::Overlap } else { Sharing::Disjoint };
        adjust(&mut spec);
        Launch { site: &self.site, step: &self.step, spec, json: false, batch: None }.run()
    }
}

pub fn hello(args: HelloArgs) -> Done {
    args.launch("hello", Vec::new(), |_| {})
}

pub fn bench(args: BenchArgs) -> Done {
    args.launch.launch("bench", args.bench.to_args(), |spec| {
        // There is nothing to measure with fewer than two locales.
        if spec.shape.ranks_per_node.is_none() && spec.shape.nodes.is_none_or(|nodes| nodes == 1) {
            spec.shape.ranks.get_or_insert(2);
        }
    })
}

impl Launch<'_> {
    /// Runs it as a step of the pool that this process is in, or else in a pool of its own.
    pub fn run(mut self) -> Done {
        let settings = self.site.settings()?;
        match Client::enclosing(&settings)? {
            Some(client) => {
                self.confine_to_hosts()?;
                self.run_in(&client, &settings)
            }
            None if self.spec.detached => Err(Error::usage(
                "--detach works inside `farspan pool`; to queue a job, use `farspan submit`",
            )
            .into()),
            None => self.run_alone(settings),
        }
    }

    /// In a pool, named hosts choose among its nodes.
    pub fn confine_to_hosts(&mut self) -> Done {
        self.spec.hosts = self.site.hosts()?.into_iter().map(|host| host.name).collect();
        Ok(())
    }

    fn run_in(self, client: &Client, settings: &Settings) -> Done {
        if self.site.dry_run {
            return preview::print(
                &Preview::in_pool(client, &self.spec)?,
                Some(&self.spec),
                self.json,
            );
        }
        if self.spec.detached {
            let id = detach(client, self.spec)?;
            return if self.json {
                words::print_json(&serde_json::json!({ "id": id }))
            } else {
                words::print(&(id + "\n"))
            };
        }
        self.attach(client, settings)
    }

    fn run_alone(mut self, settings: Settings) -> Done {
        let mut options =
            self.site.pool_options(Purpose::Run, settings.clone(), self.spec.words())?;
        (options.request.shape, options.batch) = (self.spec.shape.clone(), self.batch.cloned());
        (self.spec.sharing, self.spec.parent, self.spec.time) =
            (Sharing::Whole, None, options.own_time_limit());
        if self.site.dry_run {
            return preview::print(
                &Preview::of(&options, self.spec.direct)?,
                Some(&self.spec),
                self.json,
            );
        }
        if self.site.verbose > 0 {
            preview::explain(&options);
        }
        let pool = Pool::open(options)?;
        let done = self.attach(pool.client(), &settings);
        // The explanation should not wait for a starter that is slow to notice a lost node.
        let outcome = done.err().unwrap_or_else(Outcome::success);
        let unsaid = self.json || outcome.message.is_empty();
        if !unsaid {
            say(&outcome.message);
        }
        pool.finish(outcome.clone());
        words::done(if unsaid { outcome } else { Outcome { message: String::new(), ..outcome } })
    }

    fn attach(&self, client: &Client, settings: &Settings) -> Done {
        let mut spec = self.spec.clone();
        let mut console =
            self.step.console(&mut spec, self.batch.is_some_and(|batch| batch.attempt > 0))?;
        signals::forward(client.sender(), settings, spec.debug.is_some())?;
        let mut announce = |notice: &Notice| {
            let (Notice::Started(_, nodes), 1..) = (notice, self.site.verbose) else { return };
            for node in nodes {
                let ranks =
                    hostlist::compress_numbers(node.ranks.iter().map(|process| process.rank));
                say(&format!(
                    "{} ({}) runs rank {ranks}, with {} of memory",
                    node.host, node.address, node.memory
                ));
            }
        };
        let outcome = attach(client, spec, &mut console, self.step.label, &mut say, &mut announce);
        if self.json || !outcome.message.is_empty() {
            console.make_way();
        }
        words::done(outcome)
    }
}
