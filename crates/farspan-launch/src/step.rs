//! A step: one start of one or more programs as a set of ranks.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use farspan_plan::{Shape, Sharing};
use serde::{Deserialize, Serialize};

use crate::signal::Warning;
use crate::{Context, Environment, Error, Result, os, template};

/// A step's number in its pool, counted from 0.
pub type StepId = u64;

/// One program of a step.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// How many ranks run it. The last program has all that remain.
    pub ranks: u32,
}

/// Everything about a step that its caller decides.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepSpec {
    /// What to run. Ranks are numbered through the programs in order.
    pub programs: Vec<Program>,
    /// Ranks and their needs.
    pub shape: Shape,
    /// How it relates to other steps.
    pub sharing: Sharing,
    /// The only nodes that it may use, unless empty.
    pub hosts: Vec<String>,
    /// The step whose share it divides.
    pub parent: Option<StepId>,
    /// A name for `status`.
    pub name: Option<String>,
    /// The command as its user typed it, where that is not what is run.
    pub typed: Option<Vec<String>>,
    /// The caller's environment.
    pub environment: Arc<Environment>,
    /// Variables that overrule all others.
    pub overrides: Environment,
    /// Variables whose values are templates, such as `RANK={rank}`.
    pub derived: Vec<(String, String)>,
    /// More placeholders: each one's name, and its value on each host.
    pub node_values: Vec<(String, Vec<(String, String)>)>,
    /// Whether its ranks are meant to run until stopped, so that any exit is a failure.
    pub lasting: bool,
    /// Where ranks start.
    pub directory: PathBuf,
    /// Their file-creation mask.
    pub umask: u32,
    /// Whether arguments and the directory are templates.
    pub expand: bool,
    /// A template for the file that each rank's node writes its output to, in place of the caller.
    pub output: Option<PathBuf>,
    /// The rank that gets the caller's standard input.
    pub input: Option<u32>,
    /// A short cut for its output, which [`crate::attach`] offers.
    pub lane: Option<crate::lane::Address>,
    /// The rank that runs under gdb.
    pub debug: Option<u32>,
    /// Whether it goes on when its caller leaves. Its output then goes to the record.
    pub detached: bool,
    /// Its time limit.
    pub time: Option<Duration>,
    /// A signal for the ranks before the limit.
    pub warning: Option<Warning>,
    /// How many free ports each rank is given, as `FARSPAN_PORT_0` and so on.
    pub ports: u16,
    /// Whether each rank sees only its own GPUs.
    pub mask_gpus: bool,
    /// Whether the starter starts each rank, and so provides the site's own PMI.
    pub direct: bool,
}

impl StepSpec {
    /// A step of a pool that runs `argv` as this process would: same environment, directory and
    /// umask. If this process is a rank, the step divides the share of that rank's step.
    pub fn new(argv: Vec<OsString>) -> Result<Self> {
        Ok(Self {
            programs: vec![Program { argv, ranks: 1 }],
            shape: Shape::default(),
            sharing: Sharing::Disjoint,
            hosts: Vec::new(),
            parent: std::env::var("FARSPAN_STEP")
                .ok()
                .and_then(|id| id.rsplit_once('.')?.1.parse().ok()),
            name: None,
            typed: None,
            environment: Arc::new(Environment::current()),
            overrides: Environment::default(),
            derived: Vec::new(),
            node_values: Vec::new(),
            lasting: false,
            directory: std::env::current_dir().cannot(|| "find the current directory")?,
            umask: os::umask(),
            expand: false,
            output: None,
            input: None,
            debug: None,
            lane: None,
            detached: false,
            time: None,
            warning: None,
            ports: 0,
            mask_gpus: true,
            direct: false,
        })
    }

    /// Finds what is wrong with the step wherever it might run.
    pub fn check(&self) -> Result<()> {
        self.shape.check().map_err(Error::usage)?;
        if self.programs.is_empty() || self.programs.iter().any(|program| program.argv.is_empty()) {
            return Err(Error::usage("there is no program to run"));
        }
        let mut words =
            self.programs.iter().flat_map(|program| &program.argv).map(OsString::as_os_str);
        if words.clone().any(|word| word.as_encoded_bytes().contains(&0)) {
            return Err(Error::usage(
                "an argument contains a NUL byte, which no program can be given",
            ));
        }
        let check = |text| {
            let own = |name: &str| self.node_values.iter().any(|(known, _)| known == name);
            template::check(text, self.ports, own)
        };
        if self.expand {
            words.try_for_each(check)?;
            check(self.directory.as_os_str())?;
        }
        self.output.iter().try_for_each(|output| check(output.as_os_str()))
    }

    /// The program that a rank runs.
    pub fn program_of(&self, mut rank: u32) -> &Program {
        let last = self.programs.len() - 1;
        for program in &self.programs[..last] {
            match rank.checked_sub(program.ranks) {
                Some(later) => rank = later,
                None => return program,
            }
        }
        &self.programs[last]
    }

    /// The command as it would be typed.
    pub fn words(&self) -> Vec<String> {
        let words = |program: &Program| {
            program.argv.iter().map(|word| word.to_string_lossy().into_owned()).collect()
        };
        let run =
            || self.programs.iter().map(words).collect::<Vec<Vec<_>>>().join(&":".to_string());
        self.typed.clone().unwrap_or_else(run)
    }
}
