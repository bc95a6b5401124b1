//! The agent's side of PMIx: a port for each step, and a host process once a rank has called it.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use farspan_pmi::server::pmix::{SERVER_VARIABLES, caller};

use super::super::Node;
use super::super::keeper::{receive, send};
use super::super::program::Job;
use super::super::rank_environment::Variables;
use super::host::{FromHost, ToHost, is_named, mapped_beneath};
use crate::{Context, Result, os};

struct Host {
    pid: u32,
    socket: UnixStream,
    directory: PathBuf,
    keeper: u32,
}

/// Dropping it ends the host, which first removes the step's files.
pub struct Pmix {
    listener: TcpListener,
    pub port: u16,
    host: Option<Host>,
}

impl Pmix {
    pub fn offer(node: &Node) -> io::Result<Self> {
        loop {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            let port = listener.local_addr()?.port();
            if !node.ports.contains(&port) {
                return listener.set_nonblocking(true).map(|()| Self {
                    listener,
                    port,
                    host: None,
                });
            }
        }
    }

    pub fn listener(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    /// The host's process id and socket, once there is one.
    pub fn host(&self) -> Option<(u32, BorrowedFd<'_>)> {
        self.host.as_ref().map(|host| (host.pid, host.socket.as_fd()))
    }

    /// Passes a caller of this user's to the host. Those of others are dropped.
    pub fn accept(&mut self, job: &Job, keeper: u32, node: &Node) -> Result<()> {
        let stream = match self.listener.accept() {
            Err(error)
                if [ErrorKind::WouldBlock, ErrorKind::ConnectionAborted]
                    .contains(&error.kind()) =>
            {
                return Ok(());
            }
            accepted => accepted.cannot(|| "accept a PMIx client")?.0,
        };
        if caller(&stream).cannot(|| "find whose PMIx client is calling")? != Some(os::user_id()) {
            return Ok(());
        }
        if self.host.is_none() {
            self.host = Some(Host::start(job, keeper, node).cannot(|| "start the PMIx server")?);
        }
        self.send(&ToHost::Caller, &[stream.as_fd()]);
        Ok(())
    }

    /// A host that has died is noticed when its socket is read.
    pub fn send(&self, order: &ToHost, files: &[BorrowedFd]) {
        self.host.iter().for_each(|host| drop(send(&host.socket, order, files)));
    }

    pub fn receive(&mut self) -> Option<FromHost> {
        match receive(&self.host.as_ref()?.socket) {
            Ok(news) => news.map(|(news, _)| news),
            Err(_) => {
                self.host.take()?.clean_up_after();
                Some(FromHost::Failed("the PMIx server was killed, or libpmix crashed".into()))
            }
        }
    }
}

impl Host {
    /// Removes what a host that has died would have, while the ranks are still there to show it.
    fn clean_up_after(self) {
        let _ = std::fs::remove_dir_all(self.directory);
        for file in mapped_beneath(self.keeper) {
            if is_named(&file, "vader_segment.") || is_named(&file, "sm_segment.") {
                let _ = std::fs::remove_file(file);
            }
        }
    }

    fn start(job: &Job, keeper: u32, node: &Node) -> io::Result<Self> {
        let rank = Variables::of_rank(job, 0, &node.facts, -1);
        let finds_library = |(name, _): &(&OsStr, &OsStr)| {
            let settings = ["LD_LIBRARY_PATH", "PMIX_MCA_", "PMIX_INSTALL_PREFIX", "PMIX_PREFIX"];
            settings.iter().any(|start| name.as_bytes().starts_with(start.as_bytes()))
        };
        let temporary = rank
            .get("TMPDIR")
            .map(PathBuf::from)
            .filter(|path| path.is_absolute() && path.is_dir());
        let name = format!("farspan-pmix-{}", hex::encode(os::random::<8>()));
        let directory = temporary.unwrap_or("/tmp".into()).join(name);
        let (socket, theirs) = UnixStream::pair()?;
        // A fork would not do: the loader reads the ranks' LD_LIBRARY_PATH only as a program starts.
        let child = Command::new("/proc/self/exe")
            .arg0("step-pmix")
            .arg("pmix-host")
            .env_clear()
            .envs(rank.iter().filter(finds_library))
            .envs(SERVER_VARIABLES)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let start = ToHost::Start {
            launch: Box::new(job.launch.clone()),
            pool: node.facts.welcome.pool.clone(),
            directory: directory.clone(),
            keeper,
        };
        send(&socket, &start, &[])?;
        Ok(Self { pid: child.id(), socket, directory, keeper })
    }
}
