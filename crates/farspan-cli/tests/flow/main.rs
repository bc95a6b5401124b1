//! `farspan flow`, on this machine and on a real Slurm cluster with real Redis.

mod bad_input;
mod ensembles;
mod on_cluster;
mod resume;
mod services;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use farspan_testkit::{Finished, Run, eventually};

const FARSPAN: &str = env!("CARGO_BIN_EXE_farspan");

const SIGINT: i32 = 2;
const SIGKILL: i32 = 9;

/// A directory with a `flow.toml`, which is also the home of a user who has no scheduler.
struct Project(tempfile::TempDir);

impl Project {
    fn new(flow: &str) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        project.write("flow.toml", flow);
        project
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    #[track_caller]
    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// The sorted lines that steps have added to the file `ran` since the last call.
    fn ran(&self) -> Vec<String> {
        let text = fs::read_to_string(self.path("ran")).unwrap_or_default();
        self.write("ran", "");
        let mut lines: Vec<String> = text.lines().map(String::from).collect();
        lines.sort();
        lines
    }

    /// A bash script, with `farspan` in its PATH.
    fn sh(&self, script: &str) -> Command {
        let path = format!("{}:/usr/bin:/bin", Path::new(FARSPAN).parent().unwrap().display());
        let mut command = Command::new("bash");
        command.args(["-c", script]).current_dir(self.0.path()).env_clear();
        command.env("PATH", path).env("HOME", self.0.path()).env("FARSPAN_SCHEDULER", "local");
        command
    }

    fn flow(&self, flags: &str) -> Command {
        self.sh(&format!("exec farspan flow {flags} flow.toml"))
    }

    /// The same with exactly so many CPUs, however many the machine has.
    fn flow_on(&self, cpus: u32, flags: &str) -> Command {
        let first = r#""$(awk '/^Cpus_allowed_list/ {print $2+0}' /proc/self/status)""#;
        self.sh(&format!("exec taskset -c {first} farspan flow -n {cpus} {flags} flow.toml"))
    }

    /// Waits until no process has this project's home in its environment.
    #[track_caller]
    fn assert_clean(&self) {
        let mark = format!("HOME={}\0", self.0.path().display());
        let marked = |entry: fs::DirEntry| {
            let environment = fs::read(entry.path().join("environ")).unwrap_or_default();
            String::from_utf8_lossy(&environment).contains(&mark)
        };
        eventually("every process to end", || {
            (!fs::read_dir("/proc").unwrap().flatten().any(marked)).then_some(())
        });
    }
}

/// The counts of succeeded, skipped, failed and cancelled in a task's row of the closing table.
#[track_caller]
fn counts(finished: &Finished, task: &str) -> [usize; 4] {
    let row = finished.stdout.lines().find(|line| line.starts_with(&format!("{task} ")));
    let row = row.unwrap_or_else(|| panic!("no {task} in {finished:?}"));
    let cells: Vec<usize> =
        row.split_whitespace().skip(2).take(4).map(|cell| cell.parse().unwrap()).collect();
    cells.try_into().unwrap()
}

/// What `--json` says of each member.
#[track_caller]
fn reports(command: &mut Command, status: i32) -> Vec<serde_json::Value> {
    serde_json::from_str(&command.finish().expect(status).stdout).unwrap()
}
