//! What each rank of `farspan hello` and `farspan bench` runs, and what `doctor` says of the network.

mod bench;
mod hello;
mod workload;

use std::process::ExitCode;

pub use bench::BenchArgs;

fn status(outcome: farspan::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("farspan: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Checks each kind of operation against a neighbour, and prints a line for each locale.
pub fn hello() -> ExitCode {
    status(farspan::run_spmd(hello::greet))
}

/// Measures the runtime, and prints the figures on locale 0.
pub fn bench(args: &BenchArgs) -> ExitCode {
    status(farspan::run(|| bench::measure(args)))
}

/// The provider that a job of several nodes would use here, or why there is none.
pub fn describe_fabric(verbosity: u8) -> String {
    farspan::describe_fabric(verbosity).unwrap_or_else(|error| error.to_string())
}
