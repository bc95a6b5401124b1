//! Surroundings made of strings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::{Command, Error, Reply, Result, Surroundings};

#[derive(Default)]
pub struct Scripted {
    variables: BTreeMap<String, String>,
    replies: Vec<(String, Reply)>,
}

impl Scripted {
    /// Has these `NAME=value` words as its environment.
    pub fn with(variables: &str) -> Self {
        let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        Self {
            variables: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
            ..Self::default()
        }
    }

    /// Has `program` installed, and always answering like this.
    pub fn answering(mut self, program: &str, status: i32, stdout: &str, stderr: &str) -> Self {
        self.replies
            .push((program.into(), Reply { status, stdout: stdout.into(), stderr: stderr.into() }));
        self
    }

    fn reply(&self, program: &str) -> Option<&Reply> {
        self.replies.iter().find(|(name, _)| name == program).map(|(_, reply)| reply)
    }
}

impl Surroundings for Scripted {
    fn var(&self, name: &str) -> Option<String> {
        self.variables.get(name).cloned()
    }

    fn variable_names(&self) -> Vec<String> {
        self.variables.keys().cloned().collect()
    }

    fn read(&self, path: &Path) -> Result<String> {
        Err(Error(format!("cannot read {}", path.display())))
    }

    fn find(&self, program: &str) -> Option<PathBuf> {
        self.reply(program).map(|_| program.into())
    }

    fn ask(&self, command: &Command) -> Result<Reply> {
        let program = command.program();
        self.reply(&program).cloned().ok_or(Error(format!("{program} was not found")))
    }
}
