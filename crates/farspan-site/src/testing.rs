//! Surroundings made of strings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::scheduler::Submission;
use crate::{Command, Error, Reply, Result, Surroundings};

#[derive(Default)]
pub struct Scripted {
    variables: BTreeMap<String, String>,
    replies: Vec<(String, Reply)>,
    files: BTreeMap<PathBuf, String>,
    asked: Mutex<Vec<String>>,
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

    /// Has `program` installed, and always answering like this. Its first argument may follow.
    pub fn answering(mut self, program: &str, status: i32, stdout: &str, stderr: &str) -> Self {
        self.replies
            .push((program.into(), Reply { status, stdout: stdout.into(), stderr: stderr.into() }));
        self
    }

    /// Has a file.
    pub fn holding(mut self, path: &str, text: &str) -> Self {
        self.files.insert(path.into(), text.into());
        self
    }

    /// Has a variable, which may have spaces.
    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// The commands that were run.
    pub fn asked(&self) -> Vec<String> {
        self.asked.lock().unwrap().clone()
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
        self.files.get(path).cloned().ok_or(Error(format!("cannot read {}", path.display())))
    }

    fn find(&self, program: &str) -> Option<PathBuf> {
        self.reply(program).map(|_| program.into())
    }

    fn ask(&self, command: &Command) -> Result<Reply> {
        self.asked.lock().unwrap().push(command.to_string());
        let program = command.program();
        let with_flag = command.argv.get(1).map(|flag| format!("{program} {}", flag.display()));
        let reply = with_flag.and_then(|both| self.reply(&both)).or(self.reply(&program));
        reply.cloned().ok_or(Error(format!("{program} was not found")))
    }
}

/// A job that needs `request` and nothing else.
pub fn submission(request: &farspan_plan::Request) -> Submission<'_> {
    Submission {
        request,
        script: b"true",
        directory: Path::new("/d"),
        after_ok: &[],
        after_any: &[],
        array: None,
        requeues: false,
    }
}

/// Seeded variations of `text`: cut short, with a piece missing, or with one repeated.
pub fn mangled(text: &str) -> impl Iterator<Item = String> {
    let mut rng = fastrand::Rng::with_seed(11);
    (0..1500).map(move |_| {
        let end = if rng.u8(..4) == 0 { text.len() } else { rng.usize(..text.len()) };
        format!("{}{}", &text[..rng.usize(..text.len())], &text[end..])
    })
}
