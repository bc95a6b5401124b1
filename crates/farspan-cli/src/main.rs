//! The `farspan` command: arguments in, words and tables out.

fn main() {}
