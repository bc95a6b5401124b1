//! Keeps other users out. PMIx runs over loopback TCP, which anyone on the node can reach, and
//! libpmix takes a client's word for who it is.
//!
//! So ranks connect to a port of the agent's, which asks the kernel who is calling, and are relayed
//! to libpmix, whose own port is swapped for a Unix socket in a private directory.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use socket2::{Protocol, Socket, Type};

/// The user whose process is at the other end of a loopback connection, if it is still there.
pub fn caller(stream: &TcpStream) -> io::Result<Option<u32>> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const ESTABLISHED: u8 = 1;
    let (Ok(SocketAddr::V4(theirs)), SocketAddr::V4(ours)) =
        (stream.peer_addr(), stream.local_addr()?)
    else {
        return Ok(None);
    };
    // An nlmsghdr and an inet_diag_req_v2 for one socket, as in sock_diag(7).
    let mut request = [0; 72];
    request[..4].copy_from_slice(&72u32.to_ne_bytes());
    request[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    request[16..18].copy_from_slice(&[libc::AF_INET as u8, libc::IPPROTO_TCP as u8]);
    request[24..26].copy_from_slice(&theirs.port().to_be_bytes());
    request[26..28].copy_from_slice(&ours.port().to_be_bytes());
    request[28..32].copy_from_slice(&theirs.ip().octets());
    request[44..48].copy_from_slice(&ours.ip().octets());
    request[64..].fill(0xff);
    let protocol = Protocol::from(libc::NETLINK_SOCK_DIAG);
    let mut kernel = Socket::new(libc::AF_NETLINK.into(), Type::DGRAM, Some(protocol))?;
    kernel.write_all(&request)?;
    let mut reply = [0; 1024];
    let length = kernel.read(&mut reply)?;
    // A socket that has been closed is said to be root's.
    let found = length >= 84 && reply[4..6] == request[4..6] && reply[17] == ESTABLISHED;
    Ok(found.then(|| u32::from_ne_bytes([reply[80], reply[81], reply[82], reply[83]])))
}

/// Copies of the TCP sockets that this process has opened itself, with their numbers and ports.
fn own_sockets() -> io::Result<Vec<(RawFd, Socket, u16)>> {
    let number =
        |entry: io::Result<std::fs::DirEntry>| entry.ok()?.file_name().to_str()?.parse().ok();
    let numbers: Vec<RawFd> = std::fs::read_dir("/proc/self/fd")?.filter_map(number).collect();
    let copy = |number| {
        // SAFETY: the number is only copied, which fails if it has just been closed.
        let socket =
            Socket::from(unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok()?);
        let port = socket.local_addr().ok()?.as_socket()?.port();
        Some((number, socket, port))
    };
    Ok(numbers.into_iter().filter_map(copy).collect())
}

/// The only way to a listener that a library has opened in this process.
pub struct Gate(File);

impl Gate {
    /// Puts a socket in `directory` in place of the listener on `port`, and cuts off whoever has
    /// connected already. The library must wait with `poll` or `select`, which go by a file's number.
    pub fn replace(port: u16, directory: &Path) -> io::Result<Self> {
        let gate = Self(File::open(directory)?);
        let private = UnixListener::bind(gate.path())?;
        private.set_nonblocking(true)?;
        let listens = |(_, socket, on): &(RawFd, Socket, u16)| {
            *on == port && socket.is_listener().unwrap_or(false)
        };
        let (number, public, _) =
            own_sockets()?.into_iter().find(listens).ok_or(ErrorKind::NotFound)?;
        // A thread that is waiting already wakes as the port closes, and must find a caller here.
        drop(gate.connect()?);
        // SAFETY: both files are open, and the number goes on standing for a listener.
        if unsafe { libc::dup3(private.as_raw_fd(), number, libc::O_CLOEXEC) } < 0 {
            return Err(io::Error::last_os_error());
        }
        public.shutdown(Shutdown::Both)?;
        for (_, early, _) in own_sockets()?.iter().filter(|(.., on)| *on == port) {
            let _ = early.shutdown(Shutdown::Both);
        }
        Ok(gate)
    }

    /// The directory's real path may be too long for a socket.
    fn path(&self) -> String {
        format!("/proc/self/fd/{}/server", self.0.as_raw_fd())
    }

    pub fn connect(&self) -> io::Result<UnixStream> {
        UnixStream::connect(self.path())
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    fn listener() -> (TcpListener, SocketAddr) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    #[test]
    fn a_caller_is_known_only_while_it_is_there() {
        let (listener, address) = listener();
        let client = TcpStream::connect(address).unwrap();
        let (mut accepted, _) = listener.accept().unwrap();
        let me = std::os::unix::fs::MetadataExt::uid(&std::fs::metadata("/proc/self").unwrap());
        assert_eq!(caller(&accepted).unwrap(), Some(me));
        drop(client);
        assert_eq!(accepted.read(&mut [0]).unwrap(), 0);
        assert_eq!(caller(&accepted).unwrap(), None);
    }

    #[test]
    fn a_replaced_listener_hears_only_its_gate() {
        let (listener, address) = listener();
        let mut early = TcpStream::connect(address).unwrap();
        let _accepted = listener.accept().unwrap();
        let directory = std::env::temp_dir().join(format!("farspan-gate-{}", std::process::id()));
        std::fs::create_dir(&directory).unwrap();
        let gate = Gate::replace(address.port(), &directory).unwrap();
        gate.connect().unwrap().write_all(b"hello").unwrap();
        std::fs::remove_dir_all(directory).unwrap();

        assert_eq!(early.read(&mut [0]).unwrap(), 0);
        assert_eq!(TcpStream::connect(address).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        let listener = Socket::from(listener);
        let heard = || io::read_to_string(listener.accept().unwrap().0).unwrap();
        assert_eq!([heard(), heard()], ["", "hello"]);
    }
}
