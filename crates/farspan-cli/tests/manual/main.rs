//! What a new user meets first: the manual, completions, man pages and the terminal.

mod examples;
mod generated;
mod pages;
mod terminal;

use std::path::Path;
use std::process::Command;

const FARSPAN: &str = env!("CARGO_BIN_EXE_farspan");

/// A bash script on this machine, with `home` as its home and `farspan` on its `PATH`.
fn sh(home: &Path, script: &str) -> Command {
    let path = format!("{}:/usr/bin:/bin", Path::new(FARSPAN).parent().unwrap().display());
    let mut command = Command::new("bash");
    command.env_clear().env("PATH", path).env("HOME", home).env("FARSPAN_SCHEDULER", "local");
    command.current_dir(home).args(["-ec", script, "bash"]);
    command
}
