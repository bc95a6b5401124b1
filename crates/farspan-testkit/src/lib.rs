//! Support for Farspan's tests: a real Slurm cluster and commands with deadlines.
