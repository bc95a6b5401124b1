//! The process management interfaces that ranks use to find each other.
