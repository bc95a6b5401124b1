//! The flags that say where a job runs, and the pool that they lead to.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgAction, Args};
use farspan_launch::{Choices, Context, Error, PoolOptions, Purpose, Result, Settings, Site};
use farspan_plan::{Grant, Request, hostfile, time};

use crate::request::ResourceArgs;

const LARGEST_FILE: u64 = 64 << 20;

/// The contents of a file that a flag names.
pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
    match read.cannot(|| format!("read {name}")).map_err(Error::usage)? as u64 {
        ..=LARGEST_FILE => Ok(bytes),
        _ => Err(Error::usage(format!("{name} is larger than the limit of 64 MiB"))),
    }
}

// A request, and where to take it.
#[derive(Debug, Clone, Default, Args)]
pub struct SiteArgs {
    #[command(flatten)]
    resources: ResourceArgs,
    /// Hosts to reach without a scheduler, such as a,b or n[1-4]:8; in a pool, the nodes to use
    #[arg(long, value_name = "LIST", help_heading = "Site", conflicts_with = "hostfile")]
    hosts: Option<String>,
    /// A file of hosts, one to a line, each perhaps with slots=N
    #[arg(long, value_name = "FILE", help_heading = "Site")]
    hostfile: Option<PathBuf>,
    /// The scheduler: local, slurm, pbs or lsf [default: detected]
    #[arg(long, value_name = "NAME", help_heading = "Site")]
    scheduler: Option<String>,
    /// What starts the agents, by command or path, such as srun, ssh or mpirun [default: the scheduler's own]
    #[arg(long, value_name = "COMMAND", help_heading = "Site")]
    starter: Option<String>,
    /// Pass a flag to the scheduler; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true, help_heading = "Site")]
    scheduler_arg: Vec<String>,
    /// Pass a flag to the starter; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true, help_heading = "Site")]
    starter_arg: Vec<String>,
    /// Give up after waiting this long in the queue; a bare number is seconds
    #[arg(long, value_name = "TIME", value_parser = time::parse_timeout, help_heading = "Site")]
    queue_timeout: Option<Duration>,
    /// Show the commands and the placement, with reasons, and start nothing
    #[arg(long, help_heading = "Options")]
    pub dry_run: bool,
    /// Say what was chosen; twice for more
    #[arg(short, long, action = ArgAction::Count, help_heading = "Options")]
    pub verbose: u8,
}

impl SiteArgs {
    pub fn request(&self) -> Request {
        Request { scheduler_args: self.scheduler_arg.clone(), ..self.resources.request() }
    }

    /// The settings, with these flags over them.
    pub fn settings(&self) -> Result<Settings> {
        let choices = Choices {
            has_hosts: self.hosts.is_some() || self.hostfile.is_some(),
            scheduler: self.scheduler.clone(),
            starter: self.starter.clone(),
            starter_args: self.starter_arg.clone(),
            queue_timeout: self.queue_timeout,
        };
        choices.settings()
    }

    /// The hosts that were named, if any.
    pub fn hosts(&self) -> Result<Vec<Grant>> {
        if let Some(list) = &self.hosts {
            return hostfile::parse(list)
                .map_err(|(_, error)| Error::usage(format!("--hosts: {error}")));
        }
        let Some(path) = &self.hostfile else { return Ok(Vec::new()) };
        hostfile::parse(&String::from_utf8_lossy(&read_file(path)?)).map_err(|(line, error)| {
            Error::usage(format!("{}, line {line}: {error}", path.display()))
        })
    }

    /// A new pool for this request, held for `command`.
    pub fn pool_options(
        &self,
        purpose: Purpose,
        settings: Settings,
        command: Vec<String>,
    ) -> Result<PoolOptions> {
        let site = Site::choose(&settings, self.hosts()?)?;
        Ok(PoolOptions {
            purpose,
            request: self.request(),
            site,
            settings,
            executable: crate::executable()?,
            command,
            warning: None,
            batch: None,
        })
    }
}
