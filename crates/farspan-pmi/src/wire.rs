//! The PMI-1 line format: `cmd=put kvsname=job key=k value=v`, ended by a newline.
//!
//! Servers differ in the order of fields and in whether a reply has `rc`, so fields are found by name.

use std::fmt;

/// The longest key that every server accepts.
pub const MAX_KEY: usize = 64;
/// The longest value that every server accepts. Some MPI libraries crash if told of a larger limit.
pub const MAX_VALUE: usize = 1024;

/// One request or reply. `Display` writes it with its newline.
///
/// ```
/// use farspan_pmi::wire::Line;
///
/// let reply = Line::new("get_result").with("rc", 0).with("value", "a=b");
/// assert_eq!(reply.to_string(), "cmd=get_result rc=0 value=a=b\n");
/// assert_eq!(Line::parse(&reply.to_string()).unwrap().get("value"), Some("a=b"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    command: String,
    fields: Vec<(String, String)>,
}

/// A line that does not start with `cmd=`.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a PMI-1 line: it does not start with cmd=")]
pub struct NotALine(String);

impl Line {
    /// A line with a command and no fields yet.
    pub fn new(command: &str) -> Self {
        Line { command: command.to_owned(), fields: Vec::new() }
    }

    /// Appends a field. The format has no escapes, so a newline in `value` becomes a space.
    pub fn with(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.fields.push((name.to_owned(), value.to_string().replace('\n', " ")));
        self
    }

    /// Reads a line, with or without its newline. A word with no `=` continues the value before it,
    /// which is how messages with spaces travel.
    pub fn parse(text: &str) -> Result<Self, NotALine> {
        let mut words = text.split_ascii_whitespace();
        let Some(command) = words.next().and_then(|word| word.strip_prefix("cmd=")) else {
            return Err(NotALine(text.chars().take(80).collect()));
        };
        let mut line = Line::new(command);
        for word in words {
            match (word.split_once('='), line.fields.last_mut()) {
                (Some((name, value)), _) => line.fields.push((name.to_owned(), value.to_owned())),
                (None, Some((_, value))) => value.extend([" ", word]),
                (None, None) => {}
            }
        }
        Ok(line)
    }

    /// The value of `cmd`.
    pub fn command(&self) -> &str {
        &self.command
    }

    /// The value of the first field with this name.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.fields.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// Whether a reply reports success: its `rc` is absent or zero.
    pub fn succeeded(&self) -> bool {
        self.get("rc").is_none_or(|rc| rc == "0")
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cmd={}", self.command)?;
        for (name, value) in &self.fields {
            write!(f, " {name}={value}")?;
        }
        writeln!(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_replies_in_any_field_order() {
        for text in ["cmd=get_result rc=0 msg=success value=ab\n", "cmd=get_result  value=ab\r\n"] {
            let line = Line::parse(text).unwrap();
            assert_eq!((line.command(), line.get("value")), ("get_result", Some("ab")));
            assert!(line.succeeded());
        }
        assert!(!Line::parse("cmd=get_result rc=-1").unwrap().succeeded());
    }

    #[test]
    fn a_message_keeps_its_spaces_and_stays_on_one_line() {
        let text =
            Line::new("abort").with("exitcode", 3).with("message", "out of\ncheese").to_string();
        assert_eq!(Line::parse(&text).unwrap().get("message"), Some("out of cheese"));
    }

    #[test]
    fn whatever_parses_survives_a_round_trip() {
        let mut rng = fastrand::Rng::with_seed(1);
        let pieces = ["cmd=", "a", "=", " ", "\n", "é", "\0", "rc=0"];
        let mut parsed = 0;
        for _ in 0..5000 {
            let text: String = (0..rng.usize(..10)).map(|_| rng.choice(pieces).unwrap()).collect();
            if let Ok(line) = Line::parse(&text) {
                assert_eq!(Line::parse(&line.to_string()), Ok(line));
                parsed += 1;
            }
        }
        assert!(parsed > 100);
    }
}
