//! A process's environment, kept byte for byte.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};

/// `NAME=value` entries that each end with NUL. Where a name repeats, the last one counts.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment(#[serde(with = "serde_bytes")] Vec<u8>);

impl Environment {
    /// This process's environment.
    pub fn current() -> Self {
        std::env::vars_os().collect()
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave.
    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }

    /// The entries, as the kernel lays them out.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Sets a variable.
    pub fn set(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) {
        for part in [name.as_ref().as_bytes(), b"=", value.as_ref().as_bytes(), b"\0"] {
            self.0.extend_from_slice(part);
        }
    }

    /// Removes a variable.
    pub fn remove(&mut self, name: impl AsRef<OsStr>) {
        *self = self.iter().filter(|(known, _)| *known != name.as_ref()).collect();
    }

    /// A variable's value.
    pub fn get(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.iter().rfind(|(known, _)| *known == name.as_ref()).map(|(_, value)| value)
    }

    /// Names and values, in the order in which they were set.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&OsStr, &OsStr)> {
        self.0.split(|&byte| byte == 0).filter_map(|entry| {
            let equals = memchr::memchr(b'=', entry.get(1..)?)? + 1;
            Some((OsStr::from_bytes(&entry[..equals]), OsStr::from_bytes(&entry[equals + 1..])))
        })
    }
}

impl<N: AsRef<OsStr>, V: AsRef<OsStr>> FromIterator<(N, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(entries: I) -> Self {
        let mut environment = Self::default();
        entries.into_iter().for_each(|(name, value)| environment.set(name, value));
        environment
    }
}

/// Values may be secret, so only names are shown.
impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(self.iter().map(|(name, _)| name)).finish()
    }
}
