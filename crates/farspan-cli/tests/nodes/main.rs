//! `farspan nodes`, through the binary. `agreement` and `cloud` run against a real Slurm.

mod agreement;
mod check;
mod cloud;
mod fit;
mod parallelcluster;
mod plan;
mod readers;
mod replay;
mod support;
