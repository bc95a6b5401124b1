//! Farspan's own words, which go to standard error, and the things asked for, which do not.

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anstream::{AutoStream, ColorChoice};
use clap::builder::styling::{AnsiColor, Style};
use farspan_launch::signal::SIGPIPE;
use farspan_launch::{Context, Outcome};

use crate::Done;

/// Writes one message, in one piece. With standard error gone there is nobody to tell.
fn say_in(style: Style, text: &str) {
    let mut stderr = std::io::stderr();
    let plain = AutoStream::choice(&stderr) == ColorChoice::Never;
    let style = if plain { Style::new() } else { style };
    let _ = stderr.write_all(format!("{style}farspan:{style:#} {text}\n").as_bytes());
}

/// Makes a remark, which on a terminal stands out from the program's output.
pub fn say(text: &str) {
    say_in(Style::new().bold(), text);
}

/// Says what went wrong.
pub fn complain(text: &str) {
    say_in(AnsiColor::Red.on_default().bold(), text);
}

/// Explains a failure, and gives the exit status.
pub fn conclude(done: Done) -> ExitCode {
    let Err(outcome) = done else { return ExitCode::SUCCESS };
    if !outcome.message.is_empty() {
        complain(&outcome.message);
    }
    outcome.status.into()
}

/// Success, or the outcome as an error.
pub fn done(outcome: Outcome) -> Done {
    if outcome.status == 0 && outcome.message.is_empty() { Ok(()) } else { Err(outcome) }
}

/// Writes what was asked for to standard output.
pub fn print(text: &str) -> Done {
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(Outcome::cancelled(SIGPIPE, "")),
        written => Ok(written.cannot(|| "write to standard output")?),
    }
}

/// Writes a value to standard output as one line of JSON.
pub fn print_json(value: &impl serde::Serialize) -> Done {
    print(&(serde_json::to_string(value).cannot(|| "write JSON")? + "\n"))
}

/// Aligns rows in columns. A cell is shown on one line, without control characters.
pub fn table<Row: IntoIterator<Item = String>>(rows: impl IntoIterator<Item = Row>) -> String {
    let mut table = tabwriter::TabWriter::new(Vec::new());
    for row in rows {
        let cells: Vec<String> =
            row.into_iter().map(|cell| cell.replace(char::is_control, " ")).collect();
        let _ = writeln!(table, "{}", cells.join("\t"));
    }
    let aligned = String::from_utf8(table.into_inner().unwrap_or_default()).unwrap_or_default();
    aligned.lines().flat_map(|line| [line.trim_end(), "\n"]).collect()
}

/// At most `most` characters of `text`.
pub fn shorten(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some(_) => text.chars().take(most - 3).chain("...".chars()).collect(),
        None => text.into(),
    }
}
