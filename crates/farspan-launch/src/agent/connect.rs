//! How a new agent reaches its coordinator, and what it says about its node.

use std::ffi::OsString;
use std::net::{IpAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use farspan_site::starter::TICKET_VARIABLE;
use farspan_site::variables::IDENTITY;

use crate::net::{Link, Pulse, Ticket};
use crate::protocol::Hello;
use crate::{Context, Error, Result, StepId, os};

const PATIENCE: Duration = Duration::from_secs(30);

/// An agent's command line, which only a coordinator writes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum AgentOptions {
    /// The coordinator is its parent, on its standard streams.
    Local,
    /// The coordinator is at the other end of its standard streams, through ssh.
    Streams,
    /// It calls the coordinator.
    Call {
        /// The file with the ticket, unless that is in a variable.
        ticket: Option<PathBuf>,
        /// The direct step that it runs one rank of.
        guest_of: Option<StepId>,
    },
    /// It poses as the agents of all of these hosts, to load the coordinator.
    Crowd(String),
}

impl AgentOptions {
    /// The words after `farspan agent`. None starts with a dash, which a starter might take.
    pub(crate) fn words(&self) -> Vec<OsString> {
        match self {
            Self::Local => vec!["local".into()],
            Self::Streams => vec!["streams".into()],
            Self::Crowd(hosts) => vec!["crowd".into(), hosts.into()],
            Self::Call { ticket, guest_of } => {
                let role = guest_of.map_or("node".into(), |step| step.to_string());
                [role.into()].into_iter().chain(ticket.clone().map(OsString::from)).collect()
            }
        }
    }

    /// Reads the words after `farspan agent`.
    pub fn parse(words: &[OsString]) -> Result<Self> {
        let ticket = words.get(1).map(PathBuf::from);
        match words.first().and_then(|word| word.to_str()).unwrap_or_default() {
            "local" => Ok(Self::Local),
            "streams" => Ok(Self::Streams),
            "crowd" => Ok(Self::Crowd(ticket.unwrap_or_default().display().to_string())),
            "node" => Ok(Self::Call { ticket, guest_of: None }),
            step => match step.parse() {
                Ok(step) => Ok(Self::Call { ticket, guest_of: Some(step) }),
                Err(_) => Err(Error::usage("agents are started by `farspan run`, not by hand")),
            },
        }
    }
}

pub(super) fn connect(options: &AgentOptions) -> Result<(Link, Option<Pulse>, Hello)> {
    let set = |name: &&str| Some((name.to_string(), std::env::var(name).ok()?));
    let mut hello = Hello {
        hostname: farspan_host::hostname(),
        identity: IDENTITY.iter().filter_map(set).collect(),
        resources: farspan_host::resources(),
        ..Hello::default()
    };
    let streams = || {
        let (input, output) = (
            std::io::stdin().as_fd().try_clone_to_owned()?,
            std::io::stdout().as_fd().try_clone_to_owned()?,
        );
        Link::private(input, Some(output))
    };
    let (link, pulse) = match options {
        AgentOptions::Local | AgentOptions::Crowd(_) => {
            (streams().cannot(|| "use the standard streams")?, None)
        }
        AgentOptions::Streams => {
            let connection = std::env::var("SSH_CONNECTION").unwrap_or_default();
            let reached_at = connection.split(' ').nth(2).and_then(|address| address.parse().ok());
            hello.address = reached_at
                .filter(|ip: &IpAddr| !ip.is_loopback())
                .or_else(|| own_address(&hello.hostname, None));
            (streams().cannot(|| "use the standard streams")?, Pulse::of_ssh(&connection))
        }
        AgentOptions::Call { ticket, guest_of } => {
            let text = match ticket {
                Some(path) => std::fs::read_to_string(path).cannot(|| {
                    format!(
                        "read {} on {}; set `state_dir` to a shared directory",
                        path.display(),
                        hello.hostname
                    )
                })?,
                None => std::env::var(TICKET_VARIABLE).unwrap_or_default(),
            };
            let lost =
                format!("the starter did not pass {TICKET_VARIABLE} on to {}", hello.hostname);
            let call = Ticket::decode(&text).ok_or(Error::failure(lost))?.call(PATIENCE)?;
            hello.address = own_address(&hello.hostname, Some(call.source));
            hello.guest_of = *guest_of;
            (call.link, call.pulse)
        }
    };
    Ok((link, pulse, hello))
}

/// Of several addresses, the one that the node's name stands for is the one that others can reach.
fn own_address(hostname: &str, source: Option<IpAddr>) -> Option<IpAddr> {
    let own = os::addresses();
    let named = || {
        (hostname, 0).to_socket_addrs().ok()?.map(|named| named.ip()).find(|ip| own.contains(ip))
    };
    let named = if own.len() > 1 { named() } else { None };
    named.or(source.filter(|ip| !ip.is_loopback())).or(own.first().copied())
}
