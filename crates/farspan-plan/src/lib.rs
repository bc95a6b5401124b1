//! Requests, allocations, placement and memory budgets, without I/O.
