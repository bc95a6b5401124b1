//! The runtime under real starters: Farspan's own, Slurm's two PMIs, and both mpiruns.

mod cluster;
mod local;

const FARSPAN: &str = env!("CARGO_BIN_EXE_farspan");

/// The host and the transports in each line that `hello` printed, checking that all locales are there.
#[track_caller]
fn greetings(output: &str) -> Vec<(&str, &str)> {
    let count = output.lines().count();
    let greeting = |(locale, line)| {
        let rest = str::strip_prefix(line, &format!("locale {locale} of {count} on "));
        let (host, rest) =
            rest.and_then(|rest| rest.split_once(": ")).unwrap_or_else(|| panic!("{output}"));
        (host, rest.split_once(" of memory, ").unwrap().1)
    };
    output.lines().enumerate().map(greeting).collect()
}
