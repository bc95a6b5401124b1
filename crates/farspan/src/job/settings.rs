//! The environment variables that the runtime obeys. docs/runtime.md describes them.

use std::str::FromStr;
use std::time::Duration;

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Transport {
    /// Shared memory wherever possible.
    Auto,
    /// Shared memory only between locales 0 and 1, 2 and 3, and so on.
    Mixed,
    /// No shared memory.
    Fabric,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Atomics {
    Auto,
    Cpu,
    Network,
}

pub(crate) struct Settings {
    pub transport: Transport,
    pub provider: Option<String>,
    pub interface: Option<String>,
    pub atomics: Atomics,
    /// Whether locales take turns on their CPUs, if that is not to be worked out.
    pub crowded: Option<bool>,
    pub verbosity: u8,
    pub stats: bool,
    pub memory: Option<u64>,
    /// How long a collective waits before it names those that have not arrived.
    pub stall: Duration,
}

fn text(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn number<T: FromStr>(name: &str, unit: &str) -> Result<Option<T>> {
    let parse = |value: String| {
        value.parse().map_err(|_| Error::Start(format!("{name} is {value:?}; it must be {unit}")))
    };
    text(name).map(parse).transpose()
}

/// The first choice is the default.
fn choice<T: Copy>(name: &str, choices: &[(&str, T)]) -> Result<T> {
    let Some(value) = text(name) else { return Ok(choices[0].1) };
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(&value));
    found.map(|&(_, meaning)| meaning).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|&(word, _)| word).collect();
        Error::Start(format!("{name} is {value:?}; it must be one of {}", words.join(", ")))
    })
}

impl Settings {
    pub fn from_environment() -> Result<Settings> {
        let transports =
            [("auto", Transport::Auto), ("mixed", Transport::Mixed), ("fabric", Transport::Fabric)];
        let atomics =
            [("auto", Atomics::Auto), ("cpu", Atomics::Cpu), ("network", Atomics::Network)];
        let stall: Option<std::num::NonZeroU32> =
            number("FARSPAN_STALL_SECONDS", "a whole number of seconds, from 1")?;
        Ok(Settings {
            transport: choice("FARSPAN_TRANSPORT", &transports)?,
            provider: text("FARSPAN_PROVIDER"),
            interface: text("FARSPAN_INTERFACE"),
            atomics: choice("FARSPAN_ATOMICS", &atomics)?,
            crowded: choice(
                "FARSPAN_CROWDED",
                &[("auto", None), ("0", Some(false)), ("1", Some(true))],
            )?,
            verbosity: number("FARSPAN_VERBOSE", "0, 1 or 2")?.unwrap_or(0),
            stats: choice("FARSPAN_STATS", &[("0", false), ("1", true)])?,
            memory: number("FARSPAN_MEMORY", "a number of bytes")?,
            stall: Duration::from_secs(stall.map_or(60, |seconds| seconds.get().into())),
        })
    }
}
