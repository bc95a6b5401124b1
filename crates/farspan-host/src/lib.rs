//! What this process really has: memory limits, CPUs, NUMA nodes and GPUs.
