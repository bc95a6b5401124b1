//! Messages over a nonblocking byte stream, encrypted where the stream is not private.
//!
//! A message is a 32-bit length and a postcard value. On TCP that stream is cut into Noise
//! records, each with a 16-bit length, after a handshake that proves the job's secret both ways.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Secret;
use super::buffer::Buffer;
use crate::os;
use crate::protocol::{Greeting, VERSION};

const NOISE: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const TAG: usize = 16;
const RECORD: usize = u16::MAX as usize - TAG;
/// How much of a shared message each link copies at a time.
const PIECE: usize = 32 << 10;
const MAX_MESSAGE: usize = 1 << 30;
/// Starts what a caller sends. Anything before it is a login script's chatter.
const MARKER: &[u8] = b"\0farspan\0";

fn invalid(what: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what.to_string())
}

/// Appends one Noise record, which `write` puts into the room that it is given.
fn push_record(
    wire: &mut Buffer,
    most: usize,
    write: impl FnOnce(&mut [u8]) -> Result<usize, snow::Error>,
) -> io::Result<()> {
    let record = |room: &mut [u8]| {
        let length = write(&mut room[2..]).map_err(invalid)?;
        room[..2].copy_from_slice(&(length as u16).to_be_bytes());
        Ok(2 + length)
    };
    wire.fill(2 + most, record).map(drop)
}

fn push_message(plain: &mut Buffer, message: &impl Serialize) {
    let size = postcard::serialized_size(message).expect("messages can be serialised");
    let pushed = plain.fill(4 + size, |room| {
        room[..4].copy_from_slice(&(size as u32).to_le_bytes());
        postcard::to_slice(message, &mut room[4..]).map(|_| 4 + size)
    });
    pushed.expect("a message fits its own size");
}

/// A message that is held once, however many links it is sent on.
#[derive(Clone)]
pub struct Frame(Arc<Buffer>);

impl Frame {
    pub fn of(message: &impl Serialize) -> Self {
        let mut bytes = Buffer::default();
        push_message(&mut bytes, message);
        Self(Arc::new(bytes))
    }
}

enum Cipher {
    None,
    Handshake(Box<snow::HandshakeState>),
    Noise(Box<snow::TransportState>),
}

/// One end of a connection.
pub struct Link {
    input: OwnedFd,
    /// Only where it is not the same file as `input`.
    output: Option<OwnedFd>,
    cipher: Cipher,
    wire_in: Buffer,
    plain_in: Buffer,
    plain_out: Buffer,
    wire_out: Buffer,
    /// What follows `plain_out`, each with how much of it has been moved there.
    backlog: VecDeque<(Frame, usize)>,
    /// How much to ask for in a read. It starts small, because most links carry little.
    appetite: usize,
    marker_seen: bool,
    version_seen: bool,
}

impl Link {
    /// A link over streams that only this user can reach.
    pub fn private(input: impl Into<OwnedFd>, output: Option<OwnedFd>) -> io::Result<Self> {
        let input = input.into();
        os::set_nonblocking(&input)?;
        output.iter().try_for_each(os::set_nonblocking)?;
        Ok(Self {
            input,
            output,
            cipher: Cipher::None,
            wire_in: Buffer::default(),
            plain_in: Buffer::default(),
            plain_out: Buffer::default(),
            wire_out: Buffer::default(),
            backlog: VecDeque::new(),
            appetite: 4096,
            marker_seen: false,
            version_seen: false,
        })
    }

    /// A link that carries nothing until the other end has proved that it has `secret`.
    pub fn encrypted(stream: TcpStream, secret: &Secret, calling: bool) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        // A client sends no heartbeat, and one that owns a pool must not hold it from a dead node.
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, Duration::from_secs(10))?;
        sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(2))?;
        let mut link = Self::private(stream, None)?;
        let builder = snow::Builder::new(NOISE.parse().map_err(invalid)?)
            .psk(0, &secret.0)
            .map_err(invalid)?;
        let mut handshake =
            if calling { builder.build_initiator() } else { builder.build_responder() }
                .map_err(invalid)?;
        if calling {
            push_record(&mut link.wire_out, 128, |room| handshake.write_message(&[], room))?;
        }
        link.cipher = Cipher::Handshake(Box::new(handshake));
        Ok(link)
    }

    pub fn input(&self) -> BorrowedFd<'_> {
        self.input.as_fd()
    }

    pub fn output(&self) -> BorrowedFd<'_> {
        self.output.as_ref().unwrap_or(&self.input).as_fd()
    }

    pub fn is_shaking_hands(&self) -> bool {
        matches!(self.cipher, Cipher::Handshake(_))
    }

    /// Whether bytes are waiting for the stream to take them.
    pub fn is_backed_up(&self) -> bool {
        let unsealed = !self.plain_out.is_empty() || !self.backlog.is_empty();
        !self.wire_out.is_empty() || (unsealed && !self.is_shaking_hands())
    }

    /// Gives back the memory that a burst took, and says whether there was any.
    pub fn trim(&mut self) -> bool {
        self.appetite = 4096;
        let Self { wire_in, plain_in, plain_out, wire_out, .. } = self;
        [wire_in, plain_in, plain_out, wire_out].map(Buffer::trim).contains(&true)
    }

    /// Queues what the calling end says first.
    pub fn greet(&mut self, greeting: &Greeting) {
        self.plain_out.push(MARKER);
        self.send(&VERSION);
        self.send(greeting);
    }

    /// What the calling end said first, once all of it has come.
    pub fn greeting(&mut self) -> io::Result<Option<Greeting>> {
        if !self.marker_seen {
            let data = self.plain_in.data();
            let found = memchr::memmem::find(data, MARKER);
            let chatter = data.len().saturating_sub(MARKER.len());
            self.plain_in.consume(found.map_or(chatter, |at| at + MARKER.len()));
            self.marker_seen = found.is_some();
        }
        if self.marker_seen && !self.version_seen {
            match self.receive::<String>()? {
                Some(version) if version != VERSION => {
                    let mismatch = format!(
                        "farspan is version {version} there and {VERSION} here; install the same one on every node"
                    );
                    return Err(io::Error::new(ErrorKind::Unsupported, mismatch));
                }
                version => self.version_seen = version.is_some(),
            }
        }
        if self.version_seen { self.receive() } else { Ok(None) }
    }

    /// Queues a message for [`flush`](Self::flush).
    pub fn send(&mut self, message: &impl Serialize) {
        match self.backlog.is_empty() {
            true => push_message(&mut self.plain_out, message),
            false => self.send_frame(Frame::of(message)),
        }
    }

    /// The same, for a message that other links are sending too.
    pub fn send_frame(&mut self, frame: Frame) {
        self.backlog.push_back((frame, 0));
    }

    /// The next message among those that [`fill`](Self::fill) has read.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((length, rest)) = self.plain_in.data().split_first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_MESSAGE {
            return Err(invalid(format!(
                "a message claims {length} bytes, and the limit is {MAX_MESSAGE}"
            )));
        }
        let Some(bytes) = rest.get(..length) else { return Ok(None) };
        if length >= PIECE {
            os::keep_freed_memory();
        }
        let message = postcard::from_bytes(bytes).map_err(|_| {
            invalid("a message could not be read; is farspan the same build on every node?")
        })?;
        self.plain_in.consume(4 + length);
        Ok(Some(message))
    }

    /// Writes as much as the stream will take.
    pub fn flush(&mut self) -> io::Result<()> {
        let fd = self.output.as_ref().unwrap_or(&self.input);
        loop {
            if self.plain_out.is_empty()
                && self.wire_out.is_empty()
                && let Some((frame, moved)) = self.backlog.pop_front()
            {
                let rest = &frame.0.data()[moved..];
                self.plain_out.push(&rest[..rest.len().min(PIECE)]);
                if rest.len() > PIECE {
                    self.backlog.push_front((frame, moved + PIECE));
                }
            }
            if let Cipher::Noise(noise) = &mut self.cipher {
                // Two records at a time stay in the cache between the cipher and the socket.
                while !self.plain_out.is_empty() && self.wire_out.data().len() < 2 * RECORD {
                    let plain = self.plain_out.data();
                    let plain = &plain[..plain.len().min(RECORD)];
                    let seal = |room: &mut [u8]| noise.write_message(plain, room);
                    push_record(&mut self.wire_out, plain.len() + TAG, seal)?;
                    self.plain_out.consume(plain.len());
                }
            }
            let out = if matches!(self.cipher, Cipher::None) {
                &mut self.plain_out
            } else {
                &mut self.wire_out
            };
            if out.is_empty() {
                return Ok(());
            }
            match rustix::io::write(fd, out.data()) {
                Ok(written) => out.consume(written),
                Err(rustix::io::Errno::AGAIN) => return Ok(()),
                Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Reads once, and says whether there was anything. The end of the stream is an error.
    pub fn fill(&mut self) -> io::Result<bool> {
        let into = if matches!(self.cipher, Cipher::None) {
            &mut self.plain_in
        } else {
            &mut self.wire_in
        };
        let read = |room: &mut [u8]| {
            rustix::io::retry_on_intr(|| rustix::io::read(&self.input, &mut *room))
        };
        match into.fill(self.appetite, read) {
            Ok(0) => {
                return Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed"));
            }
            Ok(count) if count == self.appetite => self.appetite = (count * 4).min(1 << 17),
            Ok(_) => {}
            Err(rustix::io::Errno::AGAIN) => return Ok(false),
            Err(error) => return Err(error.into()),
        }
        self.open_records().map(|()| true)
    }

    fn open_records(&mut self) -> io::Result<()> {
        while let Some((length, rest)) = self.wire_in.data().split_first_chunk()
            && let Some(record) = rest.get(..usize::from(u16::from_be_bytes(*length)))
        {
            let forged = |_| invalid("the other end does not have this job's secret");
            match &mut self.cipher {
                Cipher::Noise(noise) => {
                    let open = |room: &mut [u8]| noise.read_message(record, room);
                    self.plain_in.fill(record.len(), open).map_err(forged)?;
                }
                Cipher::Handshake(handshake) => {
                    handshake.read_message(record, &mut [0; 128]).map_err(forged)?;
                    if !handshake.is_initiator() {
                        push_record(&mut self.wire_out, 128, |room| {
                            handshake.write_message(&[], room)
                        })?;
                    }
                    if let Cipher::Handshake(done) =
                        std::mem::replace(&mut self.cipher, Cipher::None)
                    {
                        let noise = done
                            .into_transport_mode()
                            .expect("both handshake messages have passed");
                        self.cipher = Cipher::Noise(Box::new(noise));
                    }
                }
                Cipher::None => break,
            }
            self.wire_in.consume(2 + record.len());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn tcp_pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
    }

    fn pump<T>(
        from: &mut Link,
        to: &mut Link,
        mut take: impl FnMut(&mut Link) -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        loop {
            if let Some(value) = take(to)? {
                return Ok(value);
            }
            from.flush()?;
            to.fill()?;
            to.flush()?;
            from.fill()?;
        }
    }

    #[test]
    fn messages_of_any_size_arrive_whole_and_in_order() {
        let ((a, b), secret) = (tcp_pair(), Secret::new());
        let mut caller = Link::encrypted(a, &secret, true).unwrap();
        let mut callee = Link::encrypted(b, &secret, false).unwrap();
        let mut rng = fastrand::Rng::with_seed(9);
        let messages: Vec<String> = (0..60)
            .map(|_| rng.alphabetic().to_string().repeat(rng.usize(..400_000) >> rng.u32(..16)))
            .collect();
        for message in &messages {
            if rng.u8(..8) == 0 {
                caller.send_frame(Frame::of(message))
            } else {
                caller.send(message)
            }
        }
        for message in &messages {
            assert_eq!(&pump(&mut caller, &mut callee, Link::receive::<String>).unwrap(), message);
            caller.trim();
            callee.trim();
        }
    }

    #[test]
    fn the_wrong_secret_gets_nothing_through_and_nothing_is_sent_in_the_clear() {
        let ((a, mut tap), (mut onward, b)) = (tcp_pair(), tcp_pair());
        let mut caller = Link::encrypted(a, &Secret::new(), true).unwrap();
        let mut callee = Link::encrypted(b, &Secret::new(), false).unwrap();
        caller.greet(&Greeting::Client);
        caller.flush().unwrap();
        let mut seen = [0; 1000];
        let count = tap.read(&mut seen).unwrap();
        assert!(memchr::memmem::find(&seen[..count], b"farspan").is_none());
        onward.write_all(&seen[..count]).unwrap();
        assert!(
            pump(&mut caller, &mut callee, Link::greeting)
                .unwrap_err()
                .to_string()
                .contains("secret")
        );
    }

    #[test]
    fn chatter_before_the_greeting_is_skipped_and_another_version_is_named() {
        for (version, accepted) in [(VERSION, true), ("0.0.1", false)] {
            let (mut a, b) = UnixStream::pair().unwrap();
            a.write_all(b"Welcome to the cluster!\n").unwrap();
            let (mut caller, mut callee) =
                (Link::private(a, None).unwrap(), Link::private(b, None).unwrap());
            caller.plain_out.push(MARKER);
            caller.send(&version);
            caller.send(&Greeting::Client);
            match pump(&mut caller, &mut callee, Link::greeting) {
                Ok(_) => assert!(accepted),
                Err(error) => assert!(!accepted && error.to_string().contains("0.0.1")),
            }
        }
    }
}
