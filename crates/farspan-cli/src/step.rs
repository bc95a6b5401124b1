//! The flags that say how ranks are started, and the programs that follow them.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use farspan_launch::signal::Warning;
use farspan_launch::{Console, Error, Mpi, Program, Result, StepSpec, template};

use crate::Invocation;
use crate::site::SiteArgs;
use crate::words::say;

// How ranks are started, and where their output goes.
#[derive(Debug, Clone, Default, Args)]
#[command(next_help_heading = "Ranks")]
pub struct StepArgs {
    /// Set a variable for the ranks; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    pub env: Vec<OsString>,
    /// Start the ranks in this directory
    #[arg(long, value_name = "DIR")]
    pub chdir: Option<PathBuf>,
    /// Put the rank's number before each line
    #[arg(long)]
    pub label: bool,
    /// Write output to files, such as out/{rank}.log
    #[arg(long, value_name = "PATTERN")]
    pub output: Option<PathBuf>,
    /// Fill in {rank}, {memory}, {head_addr} and the like in arguments and --env values
    #[arg(long)]
    expand: bool,
    /// Set what a framework reads
    #[arg(long, value_name = "NAME")]
    preset: Option<Preset>,
    /// Send the ranks a signal before the time limit, such as USR1@5m
    #[arg(long, value_name = "SIGNAL@TIME")]
    pub signal: Option<Warning>,
    /// Who connects the ranks of an MPI program [default: by the library that it is linked to]
    #[arg(long, value_name = "auto|builtin|direct", conflicts_with = "direct")]
    mpi: Option<Mpi>,
    /// The same as --mpi direct: the starter starts each rank, and gives it the site's own PMI
    #[arg(long)]
    direct: bool,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Preset {
    /// The variables of torch.distributed, with every GPU left visible
    Torch,
}

/// What torchrun sets. Scripts choose their GPU by `LOCAL_RANK`, so they must see all of them.
const TORCH: &[(&str, &str)] = &[
    ("RANK", "{rank}"),
    ("WORLD_SIZE", "{size}"),
    ("LOCAL_RANK", "{local_rank}"),
    ("LOCAL_WORLD_SIZE", "{local_size}"),
    ("GROUP_RANK", "{node_rank}"),
    ("GROUP_WORLD_SIZE", "{nodes}"),
    ("MASTER_ADDR", "{head_addr}"),
    ("MASTER_PORT", "{head_port}"),
];

/// The name and the value of an `--env`.
pub fn variable(assignment: &OsStr) -> Result<(&OsStr, &OsStr)> {
    let bytes = assignment.as_bytes();
    match bytes.iter().position(|&byte| byte == b'=') {
        Some(equals @ 1..) => {
            Ok((OsStr::from_bytes(&bytes[..equals]), OsStr::from_bytes(&bytes[equals + 1..])))
        }
        _ => Err(Error::usage(format!(
            "--env {assignment:?} should be NAME=VALUE; the rest of the environment is passed on anyway"
        ))),
    }
}

impl StepArgs {
    /// The step that runs `programs`, whose counts of ranks are as [`programs`] gives them.
    pub fn spec(
        &self,
        site: &SiteArgs,
        programs: Vec<(Option<u32>, Vec<OsString>)>,
    ) -> Result<StepSpec> {
        let (mut spec, request) = (StepSpec::new(Vec::new())?, site.request());
        spec.shape = request.shape;
        let counts = programs
            .iter()
            .enumerate()
            .map(|(index, (count, _))| if index == 0 { spec.shape.ranks } else { *count });
        let counts: Vec<u32> = counts.map(|count| count.unwrap_or(1)).collect();
        if programs.len() > 1 {
            spec.shape.ranks =
                Some(counts.iter().fold(0, |total, &count| count.saturating_add(total)));
        }
        spec.programs = programs
            .into_iter()
            .zip(counts)
            .map(|((_, argv), ranks)| Program { argv, ranks })
            .collect();
        (spec.name, spec.time, spec.warning) = (request.name, request.time, self.signal);
        (spec.expand, spec.output) = (self.expand, self.output.clone());
        if self.expand {
            spec.directory = template::escape(spec.directory.as_os_str()).into();
        }
        spec.directory.extend(&self.chdir);
        if let Some(Preset::Torch) = self.preset {
            spec.derived.extend(TORCH.iter().map(|&(name, value)| (name.into(), value.into())));
            spec.mask_gpus = false;
        }
        if site.verbose > 0 {
            spec.overrides.set("FARSPAN_VERBOSE", site.verbose.to_string());
        }
        for assignment in &self.env {
            let (name, value) = variable(assignment)?;
            match name.to_str().zip(value.to_str()).filter(|_| self.expand) {
                Some((name, value)) => spec.derived.push((name.into(), value.into())),
                None => spec.overrides.set(name, value),
            }
        }
        if self.expand && !self.env.is_empty() {
            // Their placeholders are checked as a program's arguments are.
            let programs = vec![Program { argv: self.env.clone(), ranks: 1 }];
            StepSpec { programs, ..spec.clone() }.check()?;
        }
        let mpi = if self.direct { Mpi::Direct } else { self.mpi.unwrap_or_default() };
        if let Some(reason) = spec.choose_mpi(mpi).filter(|_| site.verbose > 0 || site.dry_run) {
            say(&reason);
        }
        spec.check().map(|()| spec)
    }

    /// Where an attached step's output goes. One file for all ranks is written here, by one writer.
    pub fn console(&self, spec: &mut StepSpec, append: bool) -> Result<Console> {
        match spec.output.take_if(|pattern| template::used(pattern.as_os_str()).is_empty()) {
            Some(file) => Console::file(
                &self
                    .chdir
                    .clone()
                    .unwrap_or_default()
                    .join(template::fill(file.as_os_str(), |_| None)),
                append,
            ),
            None => Console::standard(),
        }
    }
}

/// Splits `a : -n 2 b` into programs, each with its own `-n`. After `--`, a `:` is the program's.
pub fn programs(
    command: &[OsString],
    invocation: &Invocation,
) -> Result<Vec<(Option<u32>, Vec<OsString>)>> {
    let before = invocation.arguments.len().checked_sub(command.len() + 1);
    if before.is_some_and(|before| invocation.arguments[before] == "--") {
        return Ok(vec![(None, command.to_vec())]);
    }
    let part = |(index, words): (usize, &[OsString])| {
        let flag = words
            .first()
            .and_then(|word| word.to_str())
            .filter(|word| index > 0 && word.starts_with('-'));
        let (count, argv) = match flag {
            None => (None, words),
            Some("-n" | "--ranks") => (
                Some(words.get(1).map(|count| count.to_string_lossy()).unwrap_or_default()),
                words.get(2..).unwrap_or_default(),
            ),
            Some(flag) => match flag.strip_prefix("--ranks=").or(flag.strip_prefix("-n")) {
                Some(count) => (Some(count.into()), &words[1..]),
                None => {
                    return Err(Error::usage(format!(
                        "only -n may follow ':', not {flag}; put -- before the program to pass it a ':'"
                    )));
                }
            },
        };
        let number = |count: &str| {
            count
                .parse()
                .ok()
                .filter(|&count| count > 0)
                .ok_or(Error::usage(format!("{count:?} after ':' is not a number of ranks")))
        };
        let count = count.as_deref().map(number).transpose()?;
        match argv.is_empty() {
            true => Err(Error::usage(
                "a ':' needs a program on each side; put -- before the program to pass it a ':'",
            )),
            false => Ok((count, argv.to_vec())),
        }
    };
    command.split(|word| word == ":").enumerate().map(part).collect()
}
