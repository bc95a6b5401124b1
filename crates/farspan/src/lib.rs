//! One address space for a Rust program that runs on many nodes.
