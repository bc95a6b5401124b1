//! Runs one step for each line of a list of commands.

use std::collections::{HashMap, VecDeque};
use std::ffi::{OsStr, OsString};
use std::io::BufRead;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::time::Duration;

use super::{Client, Console};
use crate::error::plain;
use crate::signal::SIGTERM;
use crate::{Error, Notice, Order, Outcome, Program, Result, StepId, StepSpec, Target};

/// The longest argument that Linux passes to a program.
const LONGEST_LINE: usize = (128 << 10) - 1;

/// One command, and its line number.
type Line = (usize, OsString);

/// A list of commands.
pub struct Each {
    /// How many there are, unless they are still being read.
    pub total: Option<usize>,
    lines: mpsc::Receiver<Result<Line>>,
}

/// What [`Each::run`] tells its caller.
pub enum EachEvent<'a> {
    /// Something that a person should be told.
    Remark(&'a str),
    /// There is output, which the caller must write by calling this, once it has made room.
    Output(&'a mut dyn FnMut()),
    /// A command has ended.
    Ended {
        /// Its line number.
        line: usize,
        /// The line.
        command: &'a OsStr,
        /// How it ended.
        outcome: &'a Outcome,
    },
}

/// The commands of a file, without blank lines and comments.
fn commands(input: impl BufRead, name: String) -> impl Iterator<Item = Result<Line>> {
    (1..).zip(input.split(b'\n')).filter_map(move |(number, line)| {
        let bad =
            |problem: String| Some(Err(Error::usage(format!("{name}, line {number}: {problem}"))));
        let line = match line {
            Ok(line) => line,
            Err(error) => return bad(plain(error)),
        };
        match line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii() {
            [] | [b'#', ..] => None,
            text if text.contains(&0) => {
                bad("it has NUL bytes; if the file is UTF-16, save it as UTF-8".into())
            }
            text if text.contains(&b'\r') => bad(
                "it has a bare carriage return; save the file with Unix or Windows line endings"
                    .into(),
            ),
            text if text.len() > LONGEST_LINE => {
                bad(format!("it has {} bytes, and the limit is {LONGEST_LINE}", text.len()))
            }
            text => Some(Ok((number, OsStr::from_bytes(text).into()))),
        }
    })
}

/// A line is a shell's, but one that needs nothing of a shell is spared the cost of starting one.
fn argv(line: &OsStr) -> Vec<OsString> {
    let built_in = ". : alias break case cd command continue do done echo elif else esac eval exec exit export fi for \
                    getopts hash if kill read readonly return set shift then times trap type ulimit umask unset until wait while";
    let words: Vec<&[u8]> =
        line.as_bytes().split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect();
    let plain = |word: &&[u8]| {
        word.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_./,:@%+=".contains(byte))
    };
    if words.iter().all(plain)
        && !words[0].contains(&b'=')
        && !built_in.split(' ').any(|name| name.as_bytes() == words[0])
    {
        return words.into_iter().map(|word| OsStr::from_bytes(word).into()).collect();
    }
    vec!["/bin/sh".into(), "-c".into(), line.into()]
}

impl Each {
    /// Reads a whole file, so that a bad line is found before anything runs.
    pub fn from_file(path: &std::path::Path) -> Result<Self> {
        let file = std::fs::File::open(path).map_err(|error| {
            Error::usage(format!("cannot read {}: {}", path.display(), plain(error)))
        })?;
        let all: Vec<Line> = commands(std::io::BufReader::new(file), path.display().to_string())
            .collect::<Result<_>>()?;
        let (total, (sender, lines)) = (Some(all.len()), mpsc::channel());
        all.into_iter().for_each(|line| sender.send(Ok(line)).unwrap_or_default());
        Ok(Self { total, lines })
    }

    /// Takes commands from standard input as they come.
    pub fn from_standard_input() -> Self {
        let (sender, lines) = mpsc::sync_channel(1024);
        std::thread::spawn(move || {
            commands(std::io::stdin().lock(), "standard input".into())
                .try_for_each(|line| sender.send(line))
        });
        Self { total: None, lines }
    }

    /// Runs every command as a step like `template`, until `stopped` is set. With `label`, output
    /// comes after its command's line number. An error is why the rest were not run.
    pub fn run(
        self,
        client: &Client,
        template: &StepSpec,
        console: &mut Console,
        label: bool,
        stopped: &AtomicBool,
        tell: &mut dyn FnMut(EachEvent),
    ) -> Result<(), Outcome> {
        let (_, nodes) = client.describe(&mut |text| tell(EachEvent::Remark(text)))?;
        // Enough to keep the pool full, and few enough that other clients' steps get their turn.
        let window = 2 * nodes.iter().map(|node| node.cpus.len()).sum::<usize>() + 32;
        let (mut asked, mut accepted) = (VecDeque::<Line>::new(), HashMap::<StepId, Line>::new());
        let (mut more, mut failure) = (true, None::<Outcome>);
        loop {
            more &= failure.is_none() && !stopped.load(Ordering::Relaxed);
            let mut starved = false;
            // Topping up in batches saves the pool a wake-up per step.
            let low = asked.len() + accepted.len() + 16 <= window;
            while more && low && !starved && asked.len() + accepted.len() < window {
                let next = match asked.is_empty() && accepted.is_empty() {
                    true => self
                        .lines
                        .recv_timeout(Duration::from_millis(100))
                        .map_err(|error| error == RecvTimeoutError::Timeout),
                    false => self.lines.try_recv().map_err(|error| error == TryRecvError::Empty),
                };
                match next {
                    Ok(Ok(line)) => {
                        let programs = vec![Program { argv: argv(&line.1), ranks: 1 }];
                        client.send(Order::Start(Box::new(StepSpec {
                            programs,
                            ..template.clone()
                        })));
                        asked.push_back(line);
                    }
                    Ok(Err(error)) => (more, failure) = (false, Some(error.into())),
                    Err(later) => (more, starved) = (later, later),
                }
            }
            if !more && asked.is_empty() && accepted.is_empty() {
                return failure.map_or(Ok(()), Err);
            }
            let written = match client.receive(if starved {
                Some(Duration::from_millis(5))
            } else {
                console.timeout()
            })? {
                None => console.tick(),
                Some(Notice::Output(step, chunk, receipt)) => {
                    let label =
                        accepted.get(&step).filter(|_| label).map(|(line, _)| format!("[{line}] "));
                    receipt.into_iter().for_each(|receipt| client.send(Order::Consumed(receipt)));
                    let (label, mut written) = (label.unwrap_or_default(), Ok(()));
                    tell(EachEvent::Output(&mut || written = console.show(step, &label, &chunk)));
                    written
                }
                Some(Notice::Ended(step, outcome)) => {
                    let written = console.end_step(step);
                    accepted.remove(&step).into_iter().for_each(|(line, command)| {
                        tell(EachEvent::Ended { line, command: &command, outcome: &outcome })
                    });
                    written
                }
                Some(other) => {
                    match other {
                        Notice::Accepted(step) => {
                            accepted.extend(asked.pop_front().map(|line| (step, line)));
                            // The stop may have overtaken this step on its way to the pool.
                            if stopped.load(Ordering::Relaxed) {
                                client.send(Order::Stop(Target::Step(step), SIGTERM, None));
                            }
                        }
                        Notice::Refused(error) => {
                            drop((asked.pop_front(), failure.get_or_insert(error.into())))
                        }
                        Notice::Closing(outcome) => drop(failure.get_or_insert(outcome)),
                        Notice::Remark(text) => tell(EachEvent::Remark(&text)),
                        _ => {}
                    }
                    Ok(())
                }
            };
            if let Err(outcome) = written {
                client.send(Order::Stop(Target::Mine, SIGTERM, Some(outcome.clone())));
                failure = Some(outcome);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Vec<Line>> {
        commands(bytes, "list".into()).collect()
    }

    #[test]
    fn a_list_saved_on_windows_reads_the_same() {
        assert_eq!(
            read(b"\xef\xbb\xbfa 1\r\n\r\n # note\r\n b \r\n"),
            Ok(vec![(1, "a 1".into()), (4, "b".into())])
        );
        assert!(read(b"\xff\xfea\0\n\0").unwrap_err().message.contains("line 1: it has NUL bytes"));
    }

    #[test]
    fn only_plain_commands_skip_the_shell() {
        assert_eq!(argv("./sim  --t=1.5 a,b".as_ref()), ["./sim", "--t=1.5", "a,b"]);
        for line in
            ["exit 3", "A=1 ./sim", "ls *", "a | b", "ls ~", "a #b", "a 'b'", "a $B", "a > b"]
        {
            assert_eq!(argv(line.as_ref()), ["/bin/sh", "-c", line]);
        }
    }
}
