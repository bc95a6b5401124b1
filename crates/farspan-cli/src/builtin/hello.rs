//! `farspan hello`: does the runtime work here?

use std::io::Write;

use farspan::SharedArray;
use farspan::{AtomicArray, Block, Error, Result, Team};
use farspan_plan::Size;

fn expect(what: &str, neighbour: usize, found: u64, expected: u64) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    Err(Error::other(format!("{what} with locale {neighbour} gave {found}, not {expected}")))
}

/// The transports by which this locale reaches the others.
fn transports() -> String {
    let others = farspan::locales().filter(|&locale| locale != farspan::here());
    let mut names: Vec<_> = others.map(farspan::Locale::transport).collect();
    names.sort_unstable();
    names.dedup();
    if names.is_empty() { "alone".into() } else { names.join(" and ") }
}

pub(super) fn greet(team: &Team) -> Result<()> {
    let (me, next) = (team.rank(), (team.rank() + 1) % team.size());
    let words = SharedArray::<u64>::zeroed(team, Block(team.size()))?;
    let counters = AtomicArray::from_fn(team, Block(team.size()), |rank| 100 * rank as u64)?;
    let (mark, theirs) = (1000 + next as u64, counters.at(next));
    words.put(next, mark);
    expect("a get", next, words.get(next), mark)?;
    expect("an atomic add", next, theirs.fetch_add(1), 100 * next as u64)?;
    expect("an atomic load", next, theirs.load(), 100 * next as u64 + 1)?;
    let seen = farspan::on(team.locale(next), words.clone(), |words| words.to_local()[0]).wait()?;
    expect("a put and a remote call", next, seen, mark)?;

    let granted = std::env::var("FARSPAN_CPUS").ok().and_then(|count| count.parse().ok());
    let cpus: usize = granted.unwrap_or_else(|| farspan_host::affinity().len());
    let line = format!(
        "locale {me} of {} on {}: {cpus} CPU{}, {} of memory, {}\n",
        team.size(),
        farspan::hostname(),
        if cpus == 1 { "" } else { "s" },
        Size(farspan::memory_limit()),
        transports(),
    );
    if let Some(lines) = team.gather(0, line)? {
        std::io::stdout().write_all(lines.concat().as_bytes())?;
    }
    Ok(())
}
