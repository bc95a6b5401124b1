//! The server side of the protocols.
