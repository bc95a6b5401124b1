//! What to send to and expect from schedulers and starters.
