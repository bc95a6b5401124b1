//! Keeps other users out. PMIx runs over loopback TCP, which anyone on the node can reach, and
//! libpmix takes a client's word for who it is.
//!
//! So ranks connect to a port of the agent's, which asks the kernel who is calling, and are relayed
//! to libpmix's own port, where a packet filter drops all but the relay.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, SocketAddrV4, TcpStream};
use std::os::fd::BorrowedFd;

use socket2::{Domain, Protocol, SockFilter, SockRef, Socket, Type};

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

/// The only way to a listener in this process.
///
/// It holds one port on every address, which the kernel lets only the same user share. Each of its
/// connections comes from that port, at a loopback address of its own.
pub struct Gate {
    listener: SocketAddrV4,
    port: u16,
    connections: u32,
    _held: Socket,
}

fn bound(address: SocketAddrV4) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    // Set before binding to port 0, this would let the kernel choose another gate's port.
    socket.set_reuse_port(address.port() != 0)?;
    socket.bind(&address.into())?;
    socket.set_reuse_port(true)?;
    Ok(socket)
}

fn port_of(socket: &Socket) -> Option<u16> {
    Some(socket.local_addr().ok()?.as_socket_ipv4()?.port())
}

/// Visits this process's sockets that are on `port`.
fn each_socket(port: u16, mut visit: impl FnMut(&Socket) -> io::Result<()>) -> io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let Some(number) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) else {
            continue;
        };
        // SAFETY: the number is only asked for its address, unless it is one of the listener's
        // sockets. If that has just been closed, the calls fail.
        let file = unsafe { BorrowedFd::borrow_raw(number) };
        let socket = SockRef::from(&file);
        if port_of(&socket) == Some(port) {
            visit(&socket)?;
        }
    }
    Ok(())
}

impl Gate {
    /// Closes a listener that does not block to everyone else, and to whoever is connected already.
    pub fn guard(listener: SocketAddrV4) -> io::Result<Self> {
        let held = bound(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0))?;
        let port = port_of(&held).ok_or(ErrorKind::AddrNotAvailable)?;
        let step = |code: u32, skip, operand| SockFilter::new(code as u16, 0, skip, operand);
        let only_from_port = [
            step(libc::BPF_LD | libc::BPF_H | libc::BPF_ABS, 0, 0),
            step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, port.into()),
            step(libc::BPF_RET | libc::BPF_K, 0, u32::MAX),
            step(libc::BPF_RET | libc::BPF_K, 0, 0),
        ];
        let mut guarded = None;
        each_socket(listener.port(), |socket| {
            if socket.is_listener().unwrap_or(false) {
                socket.attach_filter(&only_from_port)?;
                while socket.accept().is_ok() {}
                guarded = Some(());
            }
            Ok(())
        })?;
        each_socket(listener.port(), |socket| {
            if socket.peer_addr().is_ok() {
                let _ = socket.shutdown(Shutdown::Both);
            }
            Ok(())
        })?;
        guarded.ok_or(ErrorKind::NotFound)?;
        Ok(Self { listener, port, connections: 0, _held: held })
    }

    pub fn connect(&mut self) -> io::Result<TcpStream> {
        self.connections += 1;
        let source = Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + self.connections);
        let socket = bound(SocketAddrV4::new(source, self.port))?;
        socket.connect(&self.listener.into())?;
        Ok(socket.into())
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::time::Duration;

    use super::*;

    fn listener() -> (TcpListener, SocketAddrV4) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, listener.local_addr().unwrap().port());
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
    fn a_guarded_listener_hears_only_its_gate() {
        let (listener, address) = listener();
        let mut early = TcpStream::connect(address).unwrap();
        let _accepted = listener.accept().unwrap();
        listener.set_nonblocking(true).unwrap();
        let mut gate = Gate::guard(address).unwrap();
        assert_eq!(early.read(&mut [0]).unwrap(), 0);
        let late = TcpStream::connect_timeout(&address.into(), Duration::from_millis(200));
        assert_eq!(late.unwrap_err().kind(), ErrorKind::TimedOut);
        listener.set_nonblocking(false).unwrap();
        for relay in [gate.connect().unwrap(), gate.connect().unwrap()] {
            assert_eq!(listener.accept().unwrap().1, relay.local_addr().unwrap());
        }
    }
}
