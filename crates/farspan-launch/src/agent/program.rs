//! Starts one rank: finds its program as a shell would, and says exactly why if it cannot.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::rank_environment::{NodeFacts, Variables};
use crate::error::plain;
use crate::os::{self, Spawn};
use crate::protocol::Launch;
use crate::{Context, Error, Result};

/// A launch, with what the agent has chosen for it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub launch: Launch,
    pub head_port: u16,
    pub pmix_port: u16,
    /// The free ports of each rank.
    pub ports: Vec<Vec<u16>>,
}

/// Starts the job's rank number `index` on this node. Gives its process id, and the agent's ends
/// of its standard output, standard error, PMI socket and perhaps standard input.
pub fn start(job: &Job, index: usize, facts: &NodeFacts) -> Result<(u32, Vec<OwnedFd>)> {
    let (spec, plan) = (&job.launch.spec, &job.launch.ranks[index]);
    let channels = || -> io::Result<_> {
        let (input, feed) = match spec.input == Some(plan.rank) {
            true => {
                io::pipe().map(|(input, feed)| (OwnedFd::from(input), Some(OwnedFd::from(feed))))?
            }
            false => (File::open("/dev/null")?.into(), None),
        };
        let (pmi, service) = UnixStream::pair()?;
        // Scripts use the numbers below 10 for their own redirections.
        Ok((
            input,
            feed,
            io::pipe()?,
            io::pipe()?,
            rustix::io::fcntl_dupfd_cloexec(pmi, 10)?,
            service,
        ))
    };
    let (input, feed, out, err, pmi, service) = channels().cannot(|| "make its pipes")?;

    let variables = Variables::of_rank(job, index, facts, pmi.as_raw_fd());
    let expand = |text: &OsStr| if spec.expand { variables.fill(text) } else { text.into() };
    let mut argv: Vec<OsString> =
        spec.program_of(plan.rank).argv.iter().map(|word| expand(word)).collect();
    if spec.debug == Some(plan.rank) {
        argv.splice(..0, ["gdb", "-quiet", "-return-child-result", "--args"].map(OsString::from));
    }
    let directory = PathBuf::from(expand(spec.directory.as_os_str()));
    std::env::set_current_dir(&directory).map_err(|error| {
        let (directory, error) = (directory.display(), plain(error));
        Error::failure(format!("cannot enter the directory {directory}: {error}; use --chdir with one that every node has"))
    })?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(spec.umask));

    let path = find(&argv[0], variables.get("PATH"))?;
    let environment = variables.entries(&directory);
    let spawn = |path: &Path, argv: &[OsString]| {
        let text = |word: &OsStr| CString::new(word.as_bytes()).map_err(io::Error::other);
        os::spawn(&Spawn {
            path: &text(path.as_os_str())?,
            argv: &argv.iter().map(|word| text(word)).collect::<io::Result<Vec<_>>>()?,
            environment: &environment,
            streams: [input.as_fd(), out.1.as_fd(), err.1.as_fd()],
            inherited: facts.serves_pmi().then(|| pmi.as_fd()),
            cpus: if job.launch.bound { &plan.cpus } else { &[] },
        })
    };
    let mut started = spawn(&path, &argv);
    if started.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOEXEC))
        && !first_line(&path).contains('\0')
    {
        argv.splice(..1, ["sh".into(), path.clone().into()]);
        started = spawn(Path::new("/bin/sh"), &argv);
    }
    let pid = started.map_err(|error| explain(&path, &error))?;
    Ok((pid, [out.0.into(), err.0.into(), service.into()].into_iter().chain(feed).collect()))
}

fn find(program: &OsStr, path: Option<&OsStr>) -> Result<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Ok(program.into());
    }
    let places = || os::places_of(program, path);
    // One that cannot be run is better named than said to be missing.
    places()
        .find(|file| os::is_runnable(file))
        .or_else(|| places().find(|file| file.is_file()))
        .ok_or_else(|| {
            let name = program.display();
            let advice = match Path::new(program).is_file() {
                true => format!("write ./{name} for the one in the current directory"),
                false => "is it installed on that node?".into(),
            };
            Error { status: 127, message: format!("{name} was not found in PATH; {advice}") }
        })
}

fn first_line(path: &Path) -> String {
    let mut line = Vec::new();
    let _ = File::open(path)
        .and_then(|file| BufReader::new(file.take(256)).read_until(b'\n', &mut line));
    String::from_utf8_lossy(&line).trim_end_matches('\n').into()
}

fn explain(path: &Path, error: &io::Error) -> Error {
    let name = path.display();
    let (status, message) = match error.kind() {
        ErrorKind::NotFound if path.exists() => match first_line(path).strip_prefix("#!") {
            Some(line) if line.ends_with('\r') => {
                (127, format!("{name} has Windows line endings; convert it with dos2unix"))
            }
            Some(line) => {
                (127, format!("the interpreter of {name}, {}, was not found", line.trim()))
            }
            None => (127, format!("the dynamic loader that {name} was linked for was not found")),
        },
        ErrorKind::NotFound => {
            (127, format!("{name} was not found; is it on a file system that this node has?"))
        }
        ErrorKind::PermissionDenied if path.is_dir() => (126, format!("{name} is a directory")),
        ErrorKind::PermissionDenied => {
            (126, format!("{name} is not executable: permission denied; try chmod +x"))
        }
        ErrorKind::WouldBlock => {
            (Error::FAILURE, "the limit on processes was reached; see `ulimit -u`".into())
        }
        _ => (126, format!("{name} cannot be run: {}", plain(error))),
    };
    Error { status, message }
}
