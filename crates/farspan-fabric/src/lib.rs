//! libfabric, loaded at run time, behind a safe endpoint.
