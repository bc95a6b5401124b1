//! Placeholders such as `{rank}`, which stand for a rank's `FARSPAN_` variables.
//!
//! Only a lower-case word in braces is a placeholder, so JSON, `${HOME}` and `{}` pass untouched.
//! `{{rank}}` gives the text `{rank}`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use crate::{Error, Result};

/// The placeholders, besides `port_0` and so on.
pub const NAMES: &[&str] = &[
    "rank",
    "size",
    "local_rank",
    "local_size",
    "node_rank",
    "nodes",
    "host",
    "addr",
    "head_addr",
    "head_port",
    "cpus",
    "memory",
    "step",
];

/// The word in `text` if that starts with one in `depth` pairs of braces.
fn braced(text: &[u8], depth: usize) -> Option<&str> {
    let inner = text.strip_prefix(&b"{{"[..depth])?;
    let in_word = |byte: &&u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || **byte == b'_';
    let (word, rest) = inner.split_at(inner.iter().take_while(in_word).count());
    let closed = rest.starts_with(&b"}}"[..depth]) && word.first()?.is_ascii_lowercase();
    str::from_utf8(word).ok().filter(|_| closed)
}

/// Replaces each placeholder that `value` knows, and leaves the rest.
pub fn fill(text: &OsStr, mut value: impl FnMut(&str) -> Option<OsString>) -> OsString {
    let (mut rest, mut filled) = (text.as_bytes(), Vec::new());
    while let Some(&byte) = rest.first() {
        let shell_variable = filled.last() == Some(&b'$');
        if let Some(word) = braced(rest, 2) {
            filled.extend_from_slice(&rest[1..word.len() + 3]);
            rest = &rest[word.len() + 4..];
        } else if let Some(word) = braced(rest, 1).filter(|_| !shell_variable)
            && let Some(value) = value(word)
        {
            filled.extend_from_slice(value.as_bytes());
            rest = &rest[word.len() + 2..];
        } else {
            filled.push(byte);
            rest = &rest[1..];
        }
    }
    OsString::from_vec(filled)
}

/// A template that fills in to exactly `text`.
pub fn escape(text: &OsStr) -> OsString {
    let (mut rest, mut escaped) = (text.as_bytes(), Vec::new());
    while !rest.is_empty() {
        let (taken, after) = rest.split_at(braced(rest, 1).map_or(1, |word| word.len() + 2));
        match taken.len() {
            1 => escaped.extend_from_slice(taken),
            _ => escaped.extend([b"{", taken, b"}"].concat()),
        }
        rest = after;
    }
    OsString::from_vec(escaped)
}

/// The placeholders that `text` uses.
pub fn used(text: &OsStr) -> Vec<String> {
    let mut names = Vec::new();
    fill(text, |name| {
        names.push(name.to_string());
        None
    });
    names
}

/// Whether a file name comes out differently on every node.
pub fn differs_by_node(text: &OsStr) -> bool {
    used(text).iter().any(|name| ["rank", "node_rank", "host", "addr"].contains(&name.as_str()))
}

pub(crate) fn check(text: &OsStr, ports: u16, own: impl Fn(&str) -> bool) -> Result<()> {
    let port = |name: &str| name.strip_prefix("port_").and_then(|index| index.parse::<u16>().ok());
    let known = |name: &String| {
        NAMES.contains(&name.as_str()) || port(name).is_some_and(|index| index < ports) || own(name)
    };
    match used(text).into_iter().find(|name| !known(name)) {
        None => Ok(()),
        Some(name) => Err(Error::usage(format!(
            "{{{name}}} in {text:?} is not a placeholder; write {{{{{name}}}}} for the text itself, or use one of {}",
            NAMES.join(", ")
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(text: &OsStr) -> OsString {
        fill(text, |name| (name == "rank").then(|| "3".into()))
    }

    #[test]
    fn only_placeholders_change() {
        let text = r#"{rank}-{{rank}}-${rank}-{}-{"a":{"b":1}}"#;
        assert_eq!(filled(text.as_ref()), r#"3-{rank}-${rank}-{}-{"a":{"b":1}}"#);
        assert!(check(text.as_ref(), 0, |_| false).is_ok());
        assert!(check("{rnak}".as_ref(), 0, |_| false).unwrap_err().message.contains("{rnak}"));
    }

    #[test]
    fn escaped_text_stays_text() {
        let mut rng = fastrand::Rng::with_seed(8);
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..9))
                .map(|_| rng.choice(["{", "}", "rank", "$", " "]).unwrap())
                .collect();
            assert_eq!(filled(&escape(text.as_ref())), *text);
        }
    }
}
