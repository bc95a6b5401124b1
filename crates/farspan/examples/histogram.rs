//! Counts random draws in bins that are spread over all locales. Arguments: bins, draws per locale.

use farspan::{Cyclic, DistArray, Result, Team};

fn histogram(team: &Team, bins: usize, draws: usize) -> Result<()> {
    let mut counts = DistArray::<u64>::zeroed(team, Cyclic(bins))?;
    let mut rng = fastrand::Rng::with_seed(team.rank() as u64);
    let mut checksum = 0;
    counts.update(
        team,
        |count, ()| *count += 1,
        |updates| {
            for _ in 0..draws {
                let bin = rng.usize(..bins);
                updates.push(bin, ());
                checksum += bin as u64;
            }
        },
    )?;

    let counted: u64 = counts.iter().map(|(bin, count)| bin as u64 * count).sum();
    assert_eq!(team.all_reduce(counted, |a, b| a + b)?, team.all_reduce(checksum, |a, b| a + b)?);
    if let (Some(total), 0) = (counts.reduce(team, |a, b| a + b)?, team.rank()) {
        assert_eq!(total, (draws * team.size()) as u64);
        println!("{total} draws in {bins} bins");
    }
    Ok(())
}

fn main() -> Result<()> {
    let argument = |n, default| {
        std::env::args().nth(n).map_or(default, |text| text.parse().expect("a number"))
    };
    farspan::run_spmd(|team| histogram(team, argument(1, 1 << 20), argument(2, 10_000_000)))
}

#[test]
fn on_three_locales() {
    farspan::test(3, |team| histogram(team, 1000, 50_000));
}
