//! Commands as argument vectors, and the one place that quotes them for a shell.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A program to run, described but not started.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Command {
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// Variables to set, or with `None` to remove, in order.
    pub environment: Vec<(String, Option<String>)>,
    /// Its standard input.
    pub input: Vec<u8>,
    /// Files to write before it starts.
    pub files: Vec<(PathBuf, Vec<u8>)>,
}

impl Command {
    /// A command with no arguments yet.
    pub fn new(program: impl Into<OsString>) -> Self {
        Self::default().arg(program)
    }

    /// Adds an argument.
    pub fn arg(self, arg: impl Into<OsString>) -> Self {
        self.args([arg])
    }

    /// Adds arguments; an `Option` adds one or none.
    pub fn args<S: Into<OsString>>(mut self, args: impl IntoIterator<Item = S>) -> Self {
        self.argv.extend(args.into_iter().map(Into::into));
        self
    }

    /// Adds `--name=value` if there is a value.
    pub fn option(self, name: &str, value: Option<impl fmt::Display>) -> Self {
        self.args(value.map(|value| format!("--{name}={value}")))
    }

    /// Sets a variable.
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.environment.push((name.into(), Some(value.to_string())));
        self
    }

    /// Removes variables.
    pub fn unset<S: Into<String>>(mut self, names: impl IntoIterator<Item = S>) -> Self {
        self.environment.extend(names.into_iter().map(|name| (name.into(), None)));
        self
    }

    /// The program's name, for messages.
    pub fn program(&self) -> String {
        let program = self.argv.first().map(PathBuf::from).unwrap_or_default();
        program.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}

/// Shows the command as a line that a shell would accept, with the variables that it sets.
impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (name, value) in &self.environment {
            if let Some(value) = value {
                write!(f, "{name}={} ", quote([value]).display())?;
            }
        }
        write!(f, "{}", quote(&self.argv).display())
    }
}

/// Joins words into a line from which a POSIX shell gets exactly those words back.
pub fn quote<S: AsRef<OsStr>>(words: impl IntoIterator<Item = S>) -> OsString {
    let word = |word: S| {
        let word = word.as_ref().as_bytes();
        // A flag reads better bare, and its '=' means nothing to a shell.
        let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_=,:./".contains(byte);
        if word.starts_with(b"-") && word.iter().all(plain) {
            return word.to_vec();
        }
        // With NUL allowed, quoting cannot fail.
        shlex::bytes::Quoter::new().allow_nul(true).quote(word).unwrap_or_default().into_owned()
    };
    OsString::from_vec(words.into_iter().map(word).collect::<Vec<_>>().join(&b' '))
}

/// What a finished command said.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reply {
    /// Its exit status, as a shell gives it.
    pub status: i32,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Reply {
    /// Everything it wrote, indented for quoting in a message.
    pub fn words(&self) -> String {
        let lines = self.stderr.lines().chain(self.stdout.lines());
        lines.filter(|line| !line.trim().is_empty()).map(|line| format!("\n  {line}")).collect()
    }

    /// Its standard output, or an error in `program`'s own words.
    pub fn output_of(self, program: &str) -> Result<String> {
        match self.status {
            0 => Ok(self.stdout),
            status => Err(Error(format!("{program} failed with status {status}:{}", self.words()))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_shell_reads_back_what_was_quoted() {
        let mut rng = fastrand::Rng::with_seed(5);
        let alphabet = b"-=a '\"\\$`\n#!*;~{\xff";
        let mut word = |_| (0..rng.usize(..8)).map(|_| *rng.choice(alphabet).unwrap()).collect();
        let words: Vec<Vec<u8>> = (0..1000).map(&mut word).collect();
        let mut script = OsString::from("printf '%s\\0' ");
        script.push(quote(words.iter().map(|word| OsStr::from_bytes(word))));
        let output = std::process::Command::new("sh").arg("-c").arg(script).output().unwrap();
        assert_eq!(output.stdout, [words.join(&0), vec![0]].concat());
    }
}
