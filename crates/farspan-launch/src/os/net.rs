//! Sockets: addresses, ports, passing files, and asking the kernel about a peer.

use std::collections::HashSet;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::ops::RangeInclusive;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixListener, UnixStream};

use nix::net::if_::InterfaceFlags;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
};

/// The addresses at which other machines might reach this one, IPv4 first.
pub fn addresses() -> Vec<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let address = |interface: nix::ifaddrs::InterfaceAddress| {
        let address =
            interface.address.filter(|_| interface.flags.contains(InterfaceFlags::IFF_UP))?;
        let v6 = || Some(address.as_sockaddr_in6()?.ip()).filter(|ip| !ip.is_unicast_link_local());
        address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip())).or_else(|| v6().map(IpAddr::V6))
    };
    let mut addresses: Vec<IpAddr> =
        interfaces.filter_map(address).filter(|ip| !ip.is_loopback()).collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}

fn tcp_socket(address: IpAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(net::socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?)
}

/// Listens on every address, at the first of `ports` that is free.
pub fn listen(ports: &RangeInclusive<u16>, ipv6: bool) -> io::Result<TcpListener> {
    let taken = |attempt: &io::Result<TcpListener>| {
        attempt.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    let listener = ports.clone().map(|port| listen_at(port, ipv6)).find(|attempt| !taken(attempt));
    listener.unwrap_or(Err(io::ErrorKind::AddrInUse.into()))
}

/// There is room for all of a large job's agents to call at once.
fn listen_at(port: u16, ipv6: bool) -> io::Result<TcpListener> {
    let any =
        if ipv6 { IpAddr::V6(Ipv6Addr::UNSPECIFIED) } else { IpAddr::V4(Ipv4Addr::UNSPECIFIED) };
    let socket = tcp_socket(any)?;
    if ipv6 {
        net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &SocketAddr::new(any, port))?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket.into())
}

/// Starts to connect, and returns without waiting.
pub fn start_connecting(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = tcp_socket(address.ip())?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(rustix::io::Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error.into()),
    }
}

/// A port that nothing on this machine is using.
pub fn free_port() -> io::Result<u16> {
    let socket = tcp_socket(Ipv4Addr::UNSPECIFIED.into())?;
    net::bind(&socket, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)))?;
    Ok(TcpListener::from(socket).local_addr()?.port())
}

/// An abstract name leaves no file behind, and needs no directory that all nodes agree on.
fn pool_socket(pool: &str) -> io::Result<unix::SocketAddr> {
    unix::SocketAddr::from_abstract_name(format!("farspan/{}/{pool}", super::user_id()))
}

pub fn listen_locally(pool: &str) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&pool_socket(pool)?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Anyone can use an abstract name, so both ends check that the other is the same user.
fn is_ours(stream: &UnixStream) -> bool {
    nix::sys::socket::getsockopt(stream, nix::sys::socket::sockopt::PeerCredentials)
        .is_ok_and(|peer| peer.uid() == super::user_id())
}

/// The next waiting client of this user's. Those of others are dropped.
pub fn accept_locally(listener: &UnixListener) -> Option<UnixStream> {
    std::iter::from_fn(|| listener.accept().ok()).map(|(stream, _)| stream).find(is_ours)
}

pub fn connect_locally(pool: &str) -> Option<UnixStream> {
    UnixStream::connect_addr(&pool_socket(pool).ok()?).ok().filter(is_ours)
}

/// The TCP connections whose other end the kernel has tried several times in vain to reach: the
/// local port, and the remote address and port.
pub fn unanswered() -> HashSet<(u16, IpAddr, u16)> {
    let address = |text: &str| {
        let (ip, port) = text.split_once(':')?;
        let words = (0..ip.len() / 8)
            .map(|word| u32::from_str_radix(&ip[word * 8..][..8], 16).unwrap_or(0));
        let bytes: Vec<u8> = words.flat_map(u32::to_ne_bytes).collect();
        let v6 = || <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from);
        let ip = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from).or_else(|_| v6()).ok()?;
        Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
    };
    let connection = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let (retransmissions, probes) =
            (u32::from_str_radix(fields.get(6)?, 16).ok()?, fields.get(8)?.parse().ok()?);
        let (local, remote) = (address(fields[1])?, address(fields[2])?);
        (retransmissions.max(probes) >= 4).then_some((local.1, remote.0, remote.1))
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(std::fs::read_to_string);
    tables.iter().flatten().flat_map(|table| table.lines()).filter_map(connection).collect()
}

const MOST_FILES: usize = 4;

/// Sends a message and up to four files, blocking.
pub fn send_with_files(
    mut socket: &UnixStream,
    message: &[u8],
    files: &[BorrowedFd],
) -> io::Result<()> {
    let framed = [&(message.len() as u32).to_le_bytes(), message].concat();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    let sent =
        net::sendmsg(socket, &[IoSlice::new(&framed)], &mut control, net::SendFlags::NOSIGNAL)?;
    socket.write_all(&framed[sent..])
}

/// Receives what [`send_with_files`] sent. It blocks only for the rest of a message that has begun.
pub fn receive_with_files(mut socket: &UnixStream) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut length = [0; 4];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = net::RecvFlags::CMSG_CLOEXEC | net::RecvFlags::DONTWAIT;
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(&mut length)], &mut control, flags)?;
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            files.extend(passed);
        }
    }
    socket.read_exact(&mut length[received.bytes..])?;
    let mut message = vec![0; u32::from_le_bytes(length) as usize];
    socket.read_exact(&mut message)?;
    Ok((message, files))
}
