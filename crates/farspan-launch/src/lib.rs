//! Farspan's coordinator, agents, pools and job records.
