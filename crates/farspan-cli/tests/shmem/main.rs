//! OpenSHMEM programs, built with `farspan-cc` and started with `farspan run`.

mod conformance;
mod endings;
mod wrapper;

use std::path::{Path, PathBuf};
use std::process::Command;

use farspan_testkit::Run;

const FARSPAN: &str = env!("CARGO_BIN_EXE_farspan");
const STRICT: [&str; 4] = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"];

fn scratch() -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("shmem");
    std::fs::create_dir_all(&directory).unwrap();
    directory
}

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/shmem/c").join(name)
}

fn farspan_cc() -> Command {
    let wrapper = Path::new(FARSPAN).with_file_name("farspan-cc");
    assert!(wrapper.exists(), "{} is missing: run `cargo build --workspace`", wrapper.display());
    Command::new(wrapper)
}

/// Builds a program with no warnings.
fn build(name: &str, sources: &[&str], flags: &[&str]) -> PathBuf {
    let program = scratch().join(name);
    let sources = sources.iter().map(|name| source(name));
    farspan_cc().args(STRICT).args(flags).args(sources).arg("-o").arg(&program).succeed();
    program
}

/// `farspan run`, with nothing to reach but its own loopback if it uses the network.
fn run(transport: &str, pes: usize, program: &Path) -> Command {
    let mut command = Command::new(FARSPAN);
    if transport != "auto" {
        command = Command::new("unshare");
        command.args([
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            "ip link set lo up && exec \"$@\"",
            "-",
        ]);
        command.arg(FARSPAN);
    }
    command.args(["run", "-n", &pes.to_string()]).arg(program);
    command.env("FARSPAN_SCHEDULER", "local").env("FARSPAN_STATE_DIR", scratch().join("state"));
    // Cargo's search path would hide a program's failure to find the library by itself.
    command.env("FARSPAN_TRANSPORT", transport).env_remove("LD_LIBRARY_PATH");
    command
}
