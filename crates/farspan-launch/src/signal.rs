//! Signals by name.

use std::str::FromStr;
use std::time::Duration;

use farspan_plan::{BadValue, time};
pub use libc::{SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

/// A signal's name, such as `SIGTERM`.
pub fn name(signal: i32) -> String {
    Signal::try_from(signal).map_or(format!("signal {signal}"), |known| known.as_str().into())
}

/// Reads `USR1`, `sigusr1` or `10`.
pub fn parse(text: &str) -> Result<i32, BadValue> {
    let upper = text.to_ascii_uppercase();
    let signal = match upper.parse::<i32>() {
        Ok(number) => Signal::try_from(number),
        Err(_) => format!("SIG{}", upper.trim_start_matches("SIG")).parse(),
    };
    signal
        .map(|signal| signal as i32)
        .map_err(|_| BadValue::new("signal", text, "write a name such as USR1 or TERM"))
}

/// A signal that ranks get some time before their time limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    /// The signal.
    pub signal: i32,
    /// How long before the limit.
    pub before: Duration,
}

/// Reads `USR1@5m`. As in Slurm, the time is in seconds if bare, and a minute if left out.
impl FromStr for Warning {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let (signal, before) = text.split_once('@').unwrap_or((text, "60"));
        Ok(Self { signal: parse(signal)?, before: time::parse_timeout(before)? })
    }
}
