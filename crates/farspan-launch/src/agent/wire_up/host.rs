//! The process that hosts libpmix for one step, since the library's threads cannot live in an agent
//! that forks. It ends when its socket to the agent closes, however that comes about.

use std::fs::DirBuilder;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use farspan_plan::hostlist;
use farspan_pmi::server::pmix::{Event, Server, Setup};
use serde::{Deserialize, Serialize};

use super::super::keeper::{ORPHAN_GRACE, receive, send};
use crate::os::{Signals, Waits};
use crate::protocol::Launch;
use crate::{Context, Error, Result};

#[derive(Serialize, Deserialize)]
pub enum ToHost {
    Start {
        launch: Box<Launch>,
        pool: String,
        directory: PathBuf,
        keeper: u32,
    },
    /// Comes with a rank's connection.
    Caller,
    Release(#[serde(with = "serde_bytes")] Vec<u8>),
}

#[derive(Serialize, Deserialize)]
pub enum FromHost {
    Joined(u32),
    Finished(u32),
    Fence(#[serde(with = "serde_bytes")] Vec<u8>),
    Abort(u32, i32, String),
    Failed(String),
}

/// Serves PMIx for the agent that is at the other end of standard input.
pub fn host_pmix() -> Result<()> {
    // A signal to the whole job, or `pkill -9 farspan`, must leave this process to clean up.
    Signals::take_over().cannot(|| "take over signals")?;
    let _ = rustix::thread::set_name(c"step-pmix");
    let agent = || std::io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
    let (orders, reports) =
        agent().and_then(|orders| Ok((orders, agent()?))).cannot(|| "reach the agent")?;
    let reports = Arc::new(Mutex::new(reports));
    let tell =
        move |news: FromHost| reports.lock().iter().for_each(|agent| drop(send(agent, &news, &[])));
    let mut orders = std::iter::from_fn(|| {
        loop {
            let mut waits = Waits::new();
            waits.readable(orders.as_fd(), ());
            waits.wait(None);
            if let Some(order) = receive(&orders).ok()? {
                return Some(order);
            }
        }
    });
    let Some((ToHost::Start { launch, pool, directory, keeper }, _)) = orders.next() else {
        return Err(Error::usage("PMIx servers are started by `farspan run`, not by hand"));
    };
    let hosts = hostlist::expand(&launch.hosts).cannot(|| "read the step's hosts")?;
    let host = hosts[launch.node_rank as usize].clone();
    let setup = Setup { world: super::world(&launch, &pool), hosts, host, directory };
    match start(&setup, keeper, tell.clone()) {
        Ok(server) => {
            for (order, files) in orders {
                match (order, files.into_iter().next()) {
                    (ToHost::Release(all), _) => server.release(all),
                    (_, caller) => {
                        let caller = caller.ok_or(std::io::Error::from_raw_os_error(libc::EMFILE));
                        let admitted = caller.and_then(|caller| server.admit(caller.into()));
                        if let Err(error) = admitted.cannot(|| "relay a PMIx client") {
                            tell(FromHost::Failed(error.message));
                        }
                    }
                }
            }
            server.finish(ORPHAN_GRACE * 3 / 2);
        }
        Err(error) => {
            tell(FromHost::Failed(error.message));
            // Hung up on, a rank would go on as a world of one, so the callers wait to be stopped.
            drop(orders.collect::<Vec<_>>());
        }
    }
    std::fs::remove_dir_all(&setup.directory).cannot(|| "remove the step's temporary files")
}

fn start(
    setup: &Setup,
    keeper: u32,
    tell: impl Fn(FromHost) + Send + Sync + 'static,
) -> Result<Server> {
    let _ = crate::os::allow_open_files(setup.world.local.len() as u64 * 3 + 64);
    DirBuilder::new()
        .mode(0o700)
        .create(&setup.directory)
        .cannot(|| format!("make {} (see TMPDIR)", setup.directory.display()))?;
    let tell = move |event| {
        tell(match event {
            Event::Joined(rank) => FromHost::Joined(rank),
            Event::Finished(rank) => FromHost::Finished(rank),
            Event::Fence(bytes) => FromHost::Fence(bytes),
            Event::Abort(rank, code, message) => FromHost::Abort(rank, code, message),
        })
    };
    // The ranks' own library is sure to suit them, and may be one that only they know the way to.
    let theirs = mapped_beneath(keeper).into_iter().find(|file| is_named(file, "libpmix.so"));
    Server::start(theirs.as_deref(), setup, tell).cannot(|| "serve the ranks PMIx")
}

/// The files that processes beneath `parent` have mapped.
pub fn mapped_beneath(parent: u32) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for pid in crate::os::descendants(parent, &[]) {
        let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
        files.extend(maps.lines().filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..]))));
    }
    files
}

pub fn is_named(path: &Path, start: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
}
