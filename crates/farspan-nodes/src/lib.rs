//! Sizing of cloud Slurm nodes.
