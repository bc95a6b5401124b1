//! Noticing that a locale on another node has ended, under a starter that does not (plain `srun`).
//!
//! Providers report a death only to operations that are under way. So the first locale of each node opens a
//! port that it never serves, and connects to the next node's. The kernel resets that connection when the
//! process ends. No data passes.

use std::io::{ErrorKind, Read};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};

use farspan_pmi::client::Client;

use super::Member;
use super::bootstrap::{exchange, start_error};
use crate::{Result, job};

/// Called by all locales. One that has no `ip` is not watched.
pub(super) fn start(starter: &mut Client, members: &[Member], ip: Option<IpAddr>) -> Result<()> {
    let here = starter.rank();
    let is_first = members[here].node == here;
    let port = ip.filter(|_| is_first).and_then(|ip| TcpListener::bind((ip, 0)).ok());
    let addresses = exchange(starter, &port.as_ref().and_then(|port| port.local_addr().ok()))?;
    std::mem::forget(port);
    let next =
        (here + 1..members.len()).chain(0..here).find_map(|other| Some((other, addresses[other]?)));
    if let Some((other, address)) = next.filter(|_| is_first) {
        let thread = std::thread::Builder::new().name("farspan-lifeline".into());
        thread.spawn(move || watch(other, address)).map_err(start_error)?;
    }
    Ok(())
}

fn watch(locale: usize, address: SocketAddr) {
    // A firewall may keep this out, which proves nothing.
    let mut connection = TcpStream::connect(address);
    while let Ok(mut open) = connection {
        while open.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::Interrupted) {}
        // It may also reset an idle connection. Only a port that has closed means an end.
        std::thread::sleep(std::time::Duration::from_millis(100));
        connection = TcpStream::connect(address);
        if connection.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
            && !super::JOB.wait().engine.lock().closing
        {
            job::lost(locale, &"its process ended before the program did");
        }
    }
}
