//! Runs the commands that `farspan-site` describes.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_plan::time;
use farspan_site::{Command, Error, Reply, Surroundings};

use crate::Environment;
use crate::error::plain;
use crate::os::{self, Waits};

/// This machine, seen with some environment.
#[derive(Debug, Clone)]
pub struct Here {
    environment: Arc<Environment>,
    patience: Duration,
}

impl Here {
    /// This machine with this process's environment.
    pub fn current() -> Self {
        Self::with(Environment::current())
    }

    /// This machine with another environment, such as that of a job.
    pub fn with(environment: Environment) -> Self {
        Self { environment: Arc::new(environment), patience: Duration::from_secs(120) }
    }

    /// The same, for queries that are not worth a long wait.
    pub fn hurried(&self) -> Self {
        Self { patience: Duration::from_secs(10), ..self.clone() }
    }

    /// The environment.
    pub fn environment(&self) -> &Environment {
        &self.environment
    }

    /// The environment that `command` runs with.
    pub(crate) fn environment_for(&self, command: &Command) -> Environment {
        let untouched = |(name, _): &(&OsStr, &OsStr)| {
            command.environment.iter().all(|(changed, _)| changed.as_str() != *name)
        };
        let mut environment: Environment = self.environment.iter().filter(untouched).collect();
        for (name, value) in &command.environment {
            match value {
                Some(value) => environment.set(name, value),
                None if environment.get(name).is_some() => environment.remove(name),
                None => {}
            }
        }
        environment
    }

    /// Writes a command's files, and readies it to run in its own process group, out of Ctrl-C's reach.
    pub(crate) fn prepare(&self, command: &Command) -> Result<std::process::Command, Error> {
        for (path, bytes) in &command.files {
            let write = || {
                path.parent()
                    .map_or(Ok(()), std::fs::create_dir_all)
                    .and_then(|()| std::fs::write(path, bytes))
            };
            write().map_err(|error| {
                Error(format!("cannot write {}: {}", path.display(), plain(error)))
            })?;
        }
        let name = command.argv[0].to_string_lossy();
        let program = self.find(&name).ok_or_else(|| {
            Error(format!("{name} was not found on {}", farspan_host::hostname()))
        })?;
        let mut process = std::process::Command::new(program);
        process
            .args(&command.argv[1..])
            .env_clear()
            .envs(self.environment_for(command).iter())
            .process_group(0);
        Ok(process)
    }
}

impl Surroundings for Here {
    fn var(&self, name: &str) -> Option<String> {
        self.environment
            .get(name)
            .filter(|value| !value.is_empty())
            .map(|value| value.to_string_lossy().into_owned())
    }

    fn variable_names(&self) -> Vec<String> {
        self.environment.iter().filter_map(|(name, _)| name.to_str().map(String::from)).collect()
    }

    fn read(&self, path: &Path) -> Result<String, Error> {
        let bytes = std::fs::read(path)
            .map_err(|error| Error(format!("cannot read {}: {}", path.display(), plain(error))))?;
        Ok(String::from_utf8_lossy_owned(bytes))
    }

    fn find(&self, program: &str) -> Option<PathBuf> {
        os::places_of(program.as_ref(), self.environment.get("PATH"))
            .find(|file| os::is_runnable(file))
    }

    fn ask(&self, command: &Command) -> Result<Reply, Error> {
        let failed = |error: io::Error| match error.kind() {
            ErrorKind::TimedOut => Error(format!(
                "{} did not answer in {}",
                command.program(),
                time::show(self.patience)
            )),
            _ => Error(format!("cannot run {}: {}", command.program(), plain(error))),
        };
        let mut process = self.prepare(command)?;
        let mut child = process
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(failed)?;
        let said = converse(&mut child, &command.input, Instant::now() + self.patience);
        if said.is_err() {
            // A site's wrapper has children, which are in its group.
            let group = rustix::process::Pid::from_child(&child);
            let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
        }
        let status = os::shell_status(child.wait().map_err(failed)?).into();
        let [stdout, stderr] = said.map_err(failed)?.map(String::from_utf8_lossy_owned);
        Ok(Reply { status, stdout, stderr })
    }
}

/// Feeds a child and collects both of its streams, until they close or the deadline passes.
fn converse(child: &mut Child, mut input: &[u8], deadline: Instant) -> io::Result<[Vec<u8>; 2]> {
    let pipes = [child.stdout.take().map(Into::into), child.stderr.take().map(Into::into)];
    let mut pipes = pipes.map(|pipe: Option<std::os::fd::OwnedFd>| pipe.map(std::fs::File::from));
    let (mut said, mut feed) = ([Vec::new(), Vec::new()], child.stdin.take());
    feed.iter().try_for_each(os::set_nonblocking)?;
    while pipes.iter().any(Option::is_some) {
        feed.take_if(|_| input.is_empty());
        let mut waits = Waits::new();
        pipes.iter().enumerate().for_each(|(index, pipe)| {
            pipe.iter().for_each(|pipe| waits.readable(pipe.as_fd(), Some(index)))
        });
        feed.iter().for_each(|feed| waits.writable(feed.as_fd(), None));
        for ready in waits
            .wait(Some(deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?))
        {
            let mut bytes = [0; 1 << 14];
            match ready {
                None => {
                    input = feed
                        .as_mut()
                        .and_then(|feed| feed.write(input).ok())
                        .map_or(&[], |taken| &input[taken..])
                }
                Some(index) => {
                    match pipes[index].as_mut().map_or(Ok(0), |pipe| pipe.read(&mut bytes))? {
                        0 => pipes[index] = None,
                        count => said[index].extend_from_slice(&bytes[..count]),
                    }
                }
            }
        }
    }
    Ok(said)
}
