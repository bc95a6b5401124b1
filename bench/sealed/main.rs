//! Runs four copies of a command, and carries their output through AES-GCM and TCP to its own.
//!
//! That is all: the cipher works in place, and nothing looks for lines or keeps them whole.

use std::io::{Read, Result, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{ChildStdout, Command, Stdio};

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use rustix::pipe::fcntl_setpipe_size;

const PIECE: usize = 128 << 10;
const TAG: usize = 16;

/// Nothing here is secret, so one key and one nonce serve.
fn key() -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &[0; 32]).expect("the length is right"))
}

fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}

fn send(mut pipe: ChildStdout, mut socket: TcpStream) -> Result<()> {
    let (key, mut record) = (key(), vec![0; 4 + PIECE + TAG]);
    fcntl_setpipe_size(&pipe, 2 * PIECE)?;
    while let count @ 1.. = pipe.read(&mut record[4..4 + PIECE])? {
        let tag = key.seal_in_place_separate_tag(nonce(), Aad::empty(), &mut record[4..4 + count]);
        record[4 + count..][..TAG].copy_from_slice(tag.expect("a piece is short").as_ref());
        record[..4].copy_from_slice(&((count + TAG) as u32).to_le_bytes());
        socket.write_all(&record[..4 + count + TAG])?;
    }
    Ok(())
}

fn receive(mut socket: TcpStream) -> Result<()> {
    let (key, mut length, mut record) = (key(), [0; 4], vec![0; PIECE + TAG]);
    while socket.read_exact(&mut length).is_ok() {
        let record = &mut record[..u32::from_le_bytes(length) as usize];
        socket.read_exact(record)?;
        let mut plain = &*key.open_in_place(nonce(), Aad::empty(), record).expect("it is ours");
        while !plain.is_empty() {
            plain = &plain[rustix::io::write(rustix::stdio::stdout(), plain)?..];
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let listener = TcpListener::bind("127.0.0.1:0")?;
    // The output need not be a pipe.
    let _ = fcntl_setpipe_size(rustix::stdio::stdout(), 1 << 20);
    let (mut ends, mut children) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        let mut child = Command::new(&words[0]).args(&words[1..]).stdout(Stdio::piped()).spawn()?;
        let pipe = child.stdout.take().expect("it is piped");
        let (near, far) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
        ends.push(std::thread::spawn(move || send(pipe, near)));
        ends.push(std::thread::spawn(move || receive(far)));
        children.push(child);
    }
    ends.into_iter().try_for_each(|end| end.join().expect("no end panics"))?;
    children.iter_mut().try_for_each(|child| child.wait().map(drop))
}
