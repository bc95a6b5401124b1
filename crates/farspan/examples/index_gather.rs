//! Looks up random entries of a table that is spread over all locales. Arguments: entries, lookups per locale.

use farspan::{Block, DistArray, Result, Team};

fn index_gather(team: &Team, entries: usize, lookups: usize) -> Result<()> {
    let table = DistArray::from_fn(team, Block(entries), |index| 3 * index + 1)?;
    let mut rng = fastrand::Rng::with_seed(team.rank() as u64);
    let indices: Vec<_> = (0..lookups).map(|_| rng.usize(..entries)).collect();
    let mut found = vec![0; lookups];
    table.read(team, |table| table.gather(indices.iter().copied(), &mut found))?;

    assert!(indices.iter().map(|index| 3 * index + 1).eq(found));
    if team.rank() == 0 {
        println!("{} lookups in {entries} entries", lookups * team.size());
    }
    Ok(())
}

fn main() -> Result<()> {
    let argument = |n, default| {
        std::env::args().nth(n).map_or(default, |text| text.parse().expect("a number"))
    };
    farspan::run_spmd(|team| index_gather(team, argument(1, 1 << 20), argument(2, 10_000_000)))
}

#[test]
fn on_three_locales() {
    farspan::test(3, |team| index_gather(team, 1000, 50_000));
}
