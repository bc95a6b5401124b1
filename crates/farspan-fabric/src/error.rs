//! libfabric's error codes, put into words that say what to do.

use std::fmt;

use crate::library::Library;

/// A failure, with what was being done and, where one is known, the remedy.
#[derive(Clone, Debug)]
pub struct Error(pub(crate) String);

/// The result of anything that asks libfabric.
pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

impl Error {
    /// `code` is a positive libfabric error number; `doing` completes "cannot ...".
    pub(crate) fn from_code(doing: &str, code: i32) -> Self {
        let cause = Library::loaded().describe(code);
        Error(format!("cannot {doing}: {cause}; {}", remedy(code, soft_limit)))
    }
}

#[derive(Clone, Copy)]
enum Limit {
    LockedMemory,
    OpenFiles,
}

fn soft_limit(which: Limit) -> Option<u64> {
    let resource = match which {
        Limit::LockedMemory => libc::RLIMIT_MEMLOCK,
        Limit::OpenFiles => libc::RLIMIT_NOFILE,
    };
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: getrlimit only writes to `limit`.
    unsafe { libc::getrlimit(resource, &mut limit) };
    Some(limit.rlim_cur).filter(|&value| value != libc::RLIM_INFINITY)
}

fn remedy(code: i32, limit: impl Fn(Limit) -> Option<u64>) -> String {
    match (code, limit(Limit::LockedMemory), limit(Limit::OpenFiles)) {
        (libc::ENOMEM | libc::EPERM, Some(bytes), _) => format!(
            "the network locks memory, and this process may lock only {} KiB. Raise the memlock limit with \
             `ulimit -l unlimited` (under Slurm, also PropagateResourceLimitsExcept=MEMLOCK)",
            bytes / 1024
        ),
        (libc::ENOMEM, ..) => "ask for more memory, or run fewer locales on each node".into(),
        (libc::EMFILE, _, Some(files)) => {
            format!("this process may open {files} files; raise that with `ulimit -n`")
        }
        (
            libc::ECONNREFUSED
            | libc::ECONNRESET
            | libc::ECONNABORTED
            | libc::ENOTCONN
            | libc::ECANCELED,
            ..,
        )
        | (libc::EPIPE | libc::ESHUTDOWN | libc::EIO, ..) => {
            "the other process has probably ended".into()
        }
        (libc::EHOSTUNREACH | libc::ENETUNREACH | libc::ETIMEDOUT | libc::EADDRNOTAVAIL, ..) => {
            "check the firewall, or name an interface that joins the nodes in FARSPAN_INTERFACE"
                .into()
        }
        _ => "FI_LOG_LEVEL=warn shows the provider's reason, and FARSPAN_PROVIDER chooses another"
            .into(),
    }
}

/// Turns a libfabric return value into a result.
pub(crate) fn check(doing: &str, status: i32) -> Result<()> {
    if status < 0 { Err(Error::from_code(doing, -status)) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memlock_is_blamed_only_when_it_is_limited() {
        let limited = remedy(libc::ENOMEM, |_| Some(65536));
        assert!(limited.contains("64 KiB") && limited.contains("ulimit -l unlimited"), "{limited}");
        assert!(!remedy(libc::ENOMEM, |_| None).contains("ulimit"));
    }
}
