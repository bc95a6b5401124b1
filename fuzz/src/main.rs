//! Feeds libFuzzer's inputs to the target that `FUZZ_TARGET` names. A target must end soon, in
//! little memory and without a panic, whatever it is given. Run them with `tools/fuzz`.

#![no_main]

mod flows;
mod launcher;
mod nodes;
mod schedulers;
mod values;

use std::path::PathBuf;
use std::sync::LazyLock;

type Target = fn(&[u8]);

/// `tools/fuzz` reads the names from here.
const TARGETS: &[(&str, Target)] = &[
    ("values", values::values),
    ("schedulers", schedulers::replies),
    ("pmi", launcher::pmi),
    ("protocol", farspan_launch::fuzzing::protocol),
    ("messages", farspan::fuzzing::messages),
    ("records", launcher::records),
    ("configurations", nodes::configurations),
    ("tables", nodes::tables),
    ("flows", flows::flows),
];

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET should be set");
    TARGETS.iter().find(|(known, _)| *known == name).expect("FUZZ_TARGET should name a target").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));

/// An input is several files or streams, with NUL between them.
fn parts<const N: usize>(bytes: &[u8]) -> [&[u8]; N] {
    let mut parts = bytes.splitn(N, |&byte| byte == 0);
    std::array::from_fn(|_| parts.next().unwrap_or_default())
}

/// Writes a file in the directory that `tools/fuzz` makes for this run.
fn file(name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
    let directory = std::env::var_os("FUZZ_FILES").expect("FUZZ_FILES should be set");
    let path = PathBuf::from(directory).join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&path, bytes).unwrap();
    path
}
