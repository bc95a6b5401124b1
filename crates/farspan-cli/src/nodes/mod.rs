//! `farspan nodes`: its arguments, and the way from each subcommand to its output.

mod render;
mod replayed;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum, value_parser};
use farspan_nodes::plan::{self, FileChange, Fleet, Policy, Sizing};
use farspan_nodes::replay::{self, Settings, Trace};
use farspan_nodes::{Cluster, Facts, Result, SlurmVersion, check, fit};
use farspan_plan::{Size, time};
use serde::Serialize;

use crate::request::ResourceArgs;

#[derive(Debug, Args)]
pub struct NodesArgs {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Find what will drain nodes, kill jobs or waste money; exit 1 if any of it is serious
    Check(CheckArgs),
    /// Show the change that mends a configuration, or with --types write new node definitions
    Plan(PlanArgs),
    /// Show which node a request gets, how many fit on it and what is stranded; exit 1 if none
    Fit(FitArgs),
    /// Compare node-hours, cost and waiting for the same jobs under several configurations
    Replay(ReplayArgs),
}

#[derive(Debug, Args)]
struct CheckArgs {
    /// ParallelCluster YAML, or slurm.conf with its cgroup.conf beside it
    config: PathBuf,
    /// Print the lines that Slurm would read, instead of the findings
    #[arg(long, conflicts_with = "json")]
    print_conf: bool,
    #[command(flatten)]
    inputs: Inputs,
}

#[derive(Debug, Args)]
struct PlanArgs {
    /// The configuration to mend; with --types, the slurm.conf that will include the new nodes
    #[arg(required_unless_present = "types")]
    config: Option<PathBuf>,
    /// Machine types to define nodes for
    #[arg(long, value_name = "A,B", value_delimiter = ',', requires_all = ["out", "catalog"])]
    types: Vec<String>,
    /// The most nodes of each type
    #[arg(long, value_name = "N", default_value_t = 10, requires = "types", value_parser = value_parser!(u32).range(1..))]
    count: u32,
    /// Where to write nodes.conf, cgroup.conf and gres.conf
    #[arg(long, value_name = "DIR", requires = "types")]
    out: Option<PathBuf>,
    /// What precedes each node's number
    #[arg(long, value_name = "PREFIX", default_value = "od-{type}-", requires = "types")]
    node_name: String,
    /// How RealMemory is chosen [default: nominal]
    #[arg(long)]
    policy: Option<PolicyName>,
    /// The share of nominal memory, for the percent policy [default: 95]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(10..=100))]
    percent: Option<u32>,
    /// Memory kept from jobs on each node, for the system
    #[arg(long, value_name = "SIZE", default_value_t = Size::mib(plan::DEFAULT_RESERVE_MIB))]
    reserve: Size,
    /// Where ParallelCluster's nodes will fetch farspan-ram-guard.sh
    #[arg(long, value_name = "URL", conflicts_with = "types")]
    script_url: Option<String>,
    /// Change existing files
    #[arg(long)]
    write: bool,
    #[command(flatten)]
    inputs: Inputs,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum PolicyName {
    /// What the cloud advertises, so that round requests fit
    Nominal,
    /// A percentage of that
    Percent,
    /// What the machine really has, less the reserve
    Measured,
}

#[derive(Debug, Args)]
struct FitArgs {
    /// ParallelCluster YAML, or slurm.conf with its cgroup.conf beside it
    config: PathBuf,
    #[command(flatten)]
    release: Release,
    #[command(flatten)]
    request: ResourceArgs,
    #[command(flatten)]
    inputs: Inputs,
}

#[derive(Debug, Args)]
struct ReplayArgs {
    /// Output of `sacct --parsable2`, or a Standard Workload Format file
    trace: PathBuf,
    /// The configurations; the others are compared with the first
    #[arg(value_name = "CONFIG", required = true)]
    configs: Vec<PathBuf>,
    /// How long a node takes to start
    #[arg(long, value_name = "TIME", default_value = "3m", value_parser = time::parse_timeout)]
    boot: Duration,
    /// How long a node idles before it stops [default: the configuration's, else 10m]
    #[arg(long, value_name = "TIME", value_parser = time::parse_timeout)]
    idle: Option<Duration>,
    /// Send each job to the partition with the smallest nodes that hold it, instead of its own
    #[arg(long)]
    smallest_partition: bool,
    /// Also write the comparison as a page, with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Add each job's nodes and start to the JSON
    #[arg(long, requires = "json")]
    jobs: bool,
    #[command(flatten)]
    release: Release,
    #[command(flatten)]
    inputs: Inputs,
}

#[derive(Debug, Args)]
struct Release {
    /// The Slurm release whose choice of nodes to follow
    #[arg(long, value_name = "VERSION", default_value = "25.11")]
    slurm: SlurmVersion,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Machines and output")]
struct Inputs {
    /// JSON from `aws ec2 describe-instance-types`, `gcloud compute machine-types list` or `az vm list-skus`
    #[arg(long, value_name = "FILE")]
    catalog: Vec<PathBuf>,
    /// A table with the columns type and price, per hour
    #[arg(long, value_name = "FILE")]
    prices: Vec<PathBuf>,
    /// Output of `slurmd -C`, "Low RealMemory" messages, or a table with type and reported_mib
    #[arg(long, value_name = "[TYPE=]FILE")]
    real_memory: Vec<String>,
    /// The type of nodes whose features and names do not say
    #[arg(long, value_name = "NODES=TYPE", value_parser = nodes_and_type)]
    node_type: Vec<(String, String)>,
    /// A local copy of ParallelCluster's CustomSlurmSettingsIncludeFile
    #[arg(long, value_name = "FILE")]
    include_file: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn nodes_and_type(text: &str) -> Result<(String, String), &'static str> {
    let (nodes, name) =
        text.split_once('=').ok_or("expected NODES=TYPE, such as 'cpu-[1-8]=m5.large'")?;
    Ok((nodes.to_owned(), name.to_owned()))
}

/// What a subcommand has to say.
struct Answer {
    stdout: String,
    /// Words about the output, where the output itself is for a program.
    stderr: String,
    good: bool,
}

/// Runs a subcommand. The status is 1 for a bad verdict and 2 for input that cannot be used.
pub fn run(args: NodesArgs) -> ExitCode {
    let answer = match args.command {
        Command::Check(args) => args.run(),
        Command::Plan(args) => args.run(),
        Command::Fit(args) => args.run(),
        Command::Replay(args) => args.run(),
    };
    let printed = answer.and_then(|answer| {
        match std::io::stdout().write_all(answer.stdout.as_bytes()) {
            Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
                return Err(cause.into());
            }
            _ => eprint!("{}", answer.stderr),
        }
        Ok(answer.good)
    });
    match printed {
        Ok(good) => ExitCode::from(u8::from(!good)),
        Err(error) => {
            crate::words::complain(&error.to_string());
            ExitCode::from(2)
        }
    }
}

type Outcome = Result<Answer, Box<dyn std::error::Error>>;

impl Inputs {
    fn facts(&self) -> Result<Facts> {
        let mut facts = Facts::default();
        self.catalog.iter().try_for_each(|path| facts.read_catalog(path))?;
        self.prices.iter().try_for_each(|path| facts.read_prices(path))?;
        for argument in &self.real_memory {
            match argument.split_once('=').filter(|_| !Path::new(argument).exists()) {
                Some((name, path)) => facts.read_memory(Path::new(path), Some(name))?,
                None => facts.read_memory(Path::new(argument), None)?,
            }
        }
        self.node_type.iter().try_for_each(|(nodes, name)| facts.set_node_type(nodes, name))?;
        Ok(facts)
    }

    fn cluster(&self, path: &Path, facts: &Facts) -> Result<Cluster> {
        Cluster::read(path, self.include_file.as_deref(), facts)
    }

    /// `value` as JSON or in `words`, whichever was asked for.
    fn answer<T: Serialize>(&self, value: &T, words: fn(&T) -> String, good: bool) -> Outcome {
        let stdout = if self.json { serde_json::to_string(value)? + "\n" } else { words(value) };
        Ok(Answer { stdout, stderr: String::new(), good })
    }
}

impl CheckArgs {
    fn run(self) -> Outcome {
        let cluster = self.inputs.cluster(&self.config, &self.inputs.facts()?)?;
        if self.print_conf {
            let stdout = cluster.slurm_lines().map(|line| line + "\n").collect();
            return Ok(Answer { stdout, stderr: String::new(), good: true });
        }
        let report = check::check(&cluster);
        self.inputs.answer(&report, render::check, !report.is_serious())
    }
}

impl PlanArgs {
    fn run(self) -> Outcome {
        let policy = match (self.policy, self.percent) {
            (None | Some(PolicyName::Nominal), None) => Policy::Nominal,
            (Some(PolicyName::Measured), None) => Policy::Measured,
            (None | Some(PolicyName::Percent), percent) => Policy::Percent(percent.unwrap_or(95)),
            (Some(_), Some(_)) => return Err("--percent belongs to --policy percent".into()),
        };
        let sizing = Sizing { policy, reserve_mib: self.reserve.ceil_mib() };
        let facts = self.inputs.facts()?;
        let plan = match (&self.out, self.config.as_deref()) {
            (Some(directory), base) => {
                let fleet = Fleet {
                    types: &self.types,
                    count: self.count,
                    name: &self.node_name,
                    base,
                    directory,
                };
                plan::plan_fleet(&fleet, &facts, sizing)?
            }
            (None, path) => {
                let cluster = self
                    .inputs
                    .cluster(path.ok_or("name a configuration, or pass --types")?, &facts)?;
                plan::plan_change(&cluster, &facts, sizing, self.script_url.as_deref())?
            }
        };
        let saves = self.write || self.out.is_some();
        if saves {
            plan::save(&plan.changes, self.write)?;
        }
        let mut answer = self.inputs.answer(&plan, render::plan, true)?;
        if !self.inputs.json {
            answer.stdout.push_str(&render::files(&plan.changes, saves));
            if self.out.is_none() {
                answer.stderr = std::mem::replace(
                    &mut answer.stdout,
                    plan.changes.iter().map(FileChange::diff).collect(),
                );
            }
        }
        Ok(answer)
    }
}

impl FitArgs {
    fn run(self) -> Outcome {
        let cluster = self.inputs.cluster(&self.config, &self.inputs.facts()?)?;
        let fit = fit::fit(&cluster, &self.request.request(), self.release.slurm)?;
        self.inputs.answer(&fit, render::fit, fit.nodes.is_some())
    }
}

impl ReplayArgs {
    fn run(self) -> Outcome {
        let facts = self.inputs.facts()?;
        let clusters = self
            .configs
            .iter()
            .map(|path| self.inputs.cluster(path, &facts))
            .collect::<Result<Vec<_>>>()?;
        let seconds = |time: Duration| time.as_secs().min(u32::MAX.into()) as i64;
        let settings = Settings {
            boot_seconds: seconds(self.boot),
            idle_seconds: self.idle.map(seconds),
            version: self.release.slurm,
            smallest_partition: self.smallest_partition,
            placements: self.jobs,
        };
        let comparison = replay::replay(&Trace::read(&self.trace)?, &clusters, &settings)?;
        if let Some(path) = &self.html {
            crate::report::save(path, &replayed::page(&comparison))?;
        }
        self.inputs.answer(&comparison, replayed::words, true)
    }
}
