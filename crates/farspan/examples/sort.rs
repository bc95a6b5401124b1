//! Sorts random keys that are spread over all locales. Arguments: keys, repetitions.

use farspan::{Block, DistArray, Result, Team};

fn sort(team: &Team, len: usize, repetitions: usize) -> Result<()> {
    let mut keys = DistArray::<u64>::zeroed(team, Block(len))?;
    let (mut rng, mut seconds) = (fastrand::Rng::with_seed(team.rank() as u64), 0.0);
    for _ in 0..repetitions {
        keys.local_mut().fill_with(|| rng.u64(..));
        let checksum = keys.reduce(team, u64::wrapping_add)?;
        let start = std::time::Instant::now();
        keys.sort(team)?;
        seconds += start.elapsed().as_secs_f64();

        let greatest_before = team.scan(keys.local().last().copied(), Option::max)?.flatten();
        assert!(greatest_before.iter().chain(keys.local()).is_sorted());
        assert_eq!(keys.reduce(team, u64::wrapping_add)?, checksum);
    }
    if team.rank() == 0 {
        println!("sort {:.3} ms", seconds * 1e3 / repetitions as f64);
    }
    Ok(())
}

fn main() -> Result<()> {
    let argument = |n, default| {
        std::env::args().nth(n).map_or(default, |text| text.parse().expect("a number"))
    };
    farspan::run_spmd(|team| sort(team, argument(1, 4_000_000), argument(2, 5)))
}

#[test]
fn on_three_locales() {
    farspan::test(3, |team| sort(team, 10_000, 2));
}
