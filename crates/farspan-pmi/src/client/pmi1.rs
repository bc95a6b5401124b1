//! PMI-1 over the socket in `PMI_FD`: Farspan's agent, MPICH's Hydra and `srun --mpi=pmi2`.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Client, Error, Store};
use crate::pieces::{self, GET_MANY, LAST, MORE, Place};
use crate::wire::{Line, MAX_VALUE};

/// Bytes per value once in hexadecimal, with room for the marks and for Slurm's 1,024-byte line buffer.
const PIECE: usize = MAX_VALUE / 2 - 112;

pub(super) struct Connection {
    socket: BufReader<UnixStream>,
    space: String,
    rank: usize,
}

fn variable<T: FromStr>(name: &str) -> Result<T, Error> {
    let text = std::env::var(name).unwrap_or_default();
    text.parse().map_err(|_| Error::Pmi1(format!("{name} is {text:?}, not a number")))
}

pub(super) fn join() -> Result<Client, Error> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    let (fd, rank, size): (RawFd, _, _) =
        (variable("PMI_FD")?, variable("PMI_RANK")?, variable("PMI_SIZE")?);
    if rank >= size {
        return Err(Error::Pmi1(format!("PMI_RANK is {rank}, but PMI_SIZE is {size}")));
    }
    // SAFETY: `stat` is plain data that fstat fills; both calls accept any descriptor number.
    let is_socket = unsafe {
        let mut stat: libc::stat = std::mem::zeroed();
        libc::fstat(fd, &mut stat) == 0
            && stat.st_mode & libc::S_IFMT == libc::S_IFSOCK
            && libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) == 0
    };
    if !is_socket || TAKEN.swap(true, Ordering::Relaxed) {
        return Err(Error::Pmi1(format!(
            "PMI_FD is {fd}, which is not an open socket; if a rank started this program, remove the \
             PMI_ and FARSPAN_ variables from its environment"
        )));
    }
    // SAFETY: the starter opened this socket for the PMI client alone, and `TAKEN` gives it one owner.
    Client::over(unsafe { UnixStream::from_raw_fd(fd) }, rank, size)
}

impl Connection {
    pub(super) fn open(socket: UnixStream, rank: usize) -> Result<Self, Error> {
        let mut this = Connection { socket: BufReader::new(socket), space: String::new(), rank };
        this.ask(Line::new("init").with("pmi_version", 1).with("pmi_subversion", 1))?;
        this.space =
            this.ask(Line::new("get_my_kvsname"))?.get("kvsname").unwrap_or_default().to_owned();
        Ok(this)
    }

    fn ask(&mut self, request: Line) -> Result<Line, Error> {
        let failed =
            |cause: &dyn std::fmt::Display| Error::Pmi1(format!("{}: {cause}", request.command()));
        self.socket.get_mut().write_all(request.to_string().as_bytes()).map_err(|e| failed(&e))?;
        let mut text = String::new();
        if self.socket.read_line(&mut text).map_err(|e| failed(&e))? == 0 {
            return Err(failed(&"the starter closed the connection"));
        }
        let reply = Line::parse(&text).map_err(|e| failed(&e))?;
        if reply.succeeded() { Ok(reply) } else { Err(failed(&text.trim_end())) }
    }

    fn about(&self, command: &str, round: u32, place: Place) -> Line {
        Line::new(command).with("kvsname", &self.space).with("key", place.key(round))
    }
}

impl Store for Connection {
    fn put(&mut self, round: u32, mut value: &[u8]) -> Result<(), Error> {
        for piece in 0.. {
            let (head, rest) = value.split_at(value.len().min(PIECE));
            let mark = if rest.is_empty() { LAST } else { MORE };
            let text = format!("{mark}{}", hex::encode(head));
            self.ask(
                self.about("put", round, Place { rank: self.rank, piece }).with("value", text),
            )?;
            value = rest;
            if mark == LAST {
                break;
            }
        }
        Ok(())
    }

    fn is_farspans(&self) -> bool {
        self.space.starts_with(crate::OWN_NAMES)
    }

    fn fence(&mut self) -> Result<(), Error> {
        self.ask(Line::new("barrier_in")).map(drop)
    }

    fn get_all(&mut self, round: u32, size: usize) -> Result<Vec<Vec<u8>>, Error> {
        let (mut values, mut place) = (vec![Vec::new(); size], Place::default());
        while place.rank < size {
            let Place { rank, piece } = place;
            let reply = self.ask(match self.is_farspans() {
                true => {
                    Line::new(GET_MANY).with("round", round).with("rank", rank).with("piece", piece)
                }
                false => self.about("get", round, place),
            })?;
            let joined = reply.get("value").unwrap_or_default();
            let unreadable = |rank, text| Error::Pmi1(format!("rank {rank} published {text:?}"));
            if joined.is_empty() {
                return Err(unreadable(rank, joined));
            }
            for text in pieces::split(joined) {
                let bytes =
                    text.strip_prefix([MORE, LAST]).and_then(|digits| hex::decode(digits).ok());
                let found = values.get_mut(place.rank).zip(bytes);
                let (value, bytes) = found.ok_or_else(|| unreadable(place.rank, text))?;
                value.extend(bytes);
                place = place.after(text);
            }
        }
        Ok(values)
    }

    fn abort(&mut self, status: i32, _message: &str) {
        // Hydra rejects a message with spaces. A starter that is gone needs no telling.
        let _ = self
            .socket
            .get_mut()
            .write_all(Line::new("abort").with("exitcode", status).to_string().as_bytes());
    }

    fn finalize(&mut self) -> Result<(), Error> {
        self.ask(Line::new("finalize")).map(drop)
    }
}
