//! Times the calls that `farspan bench` leaves out, for `bench/compare calls`. `bench/peers/calls.c` does the
//! same work with MPI. Argument: the words on each locale. Prints a name and microseconds on each line.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use farspan::{Block, DistArray, PerLocale, Result, SharedArray, Team};

/// The median of nine runs of 8 ms or more. `call` says whether its result was right.
fn time(team: &Team, name: &str, mut call: impl FnMut() -> Result<bool>) -> Result<()> {
    let mut run = |count: u32| {
        team.barrier()?;
        let start = Instant::now();
        for _ in 0..count {
            assert!(call()?, "{name} gave a wrong result");
        }
        team.all_reduce(start.elapsed().as_secs_f64(), f64::max)
    };
    let mut count = 1;
    while run(count)? < 0.008 || run(count)? < 0.008 {
        count *= 2;
    }
    let mut samples = (0..9).map(|_| run(count)).collect::<Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    if team.rank() == 0 {
        println!("{name} {:.4}", samples[4] * 1e6 / f64::from(count));
    }
    Ok(())
}

fn collectives(team: &Team, words: usize) -> Result<()> {
    let (me, size) = (team.rank() as u64, team.size());
    let (mine, last) = (vec![me; words], size as u64 - 1);
    let mut values = mine.clone();
    time(team, "broadcast", || {
        values[words - 1] = me;
        team.broadcast_slice(0, &mut values).map(|()| values[words - 1] == 0)
    })?;
    time(team, "all_reduce", || {
        values[words - 1] = me;
        team.all_reduce_slice(&mut values, u64::wrapping_add)
            .map(|()| values[words - 1] == last * (last + 1) / 2)
    })?;
    time(team, "all_gather", || Ok(team.all_gather_slices(&mine)?[size - 1][words - 1] == last))?;
    let parts = vec![&mine[..words / size]; size];
    time(team, "all_to_all", || Ok(team.all_to_all(&parts)?[size - 1][0] == last))?;
    time(team, "exchange", || {
        let mut count = 0;
        team.exchange(
            |_: u64| count += 1,
            |out| (0..words).for_each(|i| out.push(i % size, i as u64)),
        )?;
        Ok(count == size * (team.rank()..words).step_by(size).len())
    })?;
    time(team, "scan", || Ok(team.scan(1, |a, b| a + b)?.unwrap_or(0) == me))?;
    time(team, "gather", || Ok(team.gather(0, me)?.is_none_or(|all| all[size - 1] == last)))?;
    time(team, "split", || Ok(team.split(0, team.rank())?.size() == size))
}

fn arrays(team: &Team, words: usize) -> Result<()> {
    let (layout, next) = (Block(words * team.size()), (team.rank() + 1) % team.size());
    time(team, "allocate", || {
        let mut array = DistArray::<u64>::zeroed(team, layout)?;
        array.local_mut().fill(1);
        Ok(array.local().len() == words)
    })?;
    let (array, mut buffer) = (SharedArray::from_fn(team, layout, |_| 1u64)?, vec![1; words]);
    time(team, "reduce_array", || {
        Ok(array.reduce(team, |a, b| a + b)? == Some(array.len() as u64))
    })?;
    time(team, "collect", || {
        Ok(array.collect(team, 0)?.is_none_or(|all| all[all.len() - 1] == 1))
    })?;
    for (write, read, stride) in [("write", "read", 1), ("write_strided", "read_strided", 2)] {
        let run = &mut buffer[..words / stride];
        time(team, write, || {
            array.write_strided(next * words, stride, run);
            Ok(true)
        })?;
        time(team, read, || {
            run[run.len() - 1] = 0;
            array.read_strided(next * words, stride, run);
            Ok(run[run.len() - 1] == 1)
        })?;
    }
    Ok(())
}

fn remote_calls(team: &Team, words: usize) -> Result<()> {
    let (next, sum) =
        (team.locale((team.rank() + 1) % team.size()), PerLocale::new(team, AtomicU64::new(0))?);
    let add_up = |sum: &AtomicU64, words: Vec<u64>| {
        sum.store(words.iter().sum(), Relaxed);
        sum.load(Relaxed)
    };
    time(team, "call", || {
        Ok(sum.on(next, vec![1 << 40; words], add_up).wait()? == (words as u64) << 40)
    })?;
    let add_up = |_: &AtomicU64, (words,): (Vec<u64>,)| words.iter().sum::<u64>();
    time(team, "call_nested", || {
        Ok(sum.on(next, (vec![1 << 40; words],), add_up).wait()? == (words as u64) << 40)
    })?;
    team.barrier()
}

fn main() -> Result<()> {
    let words = std::env::args().nth(1).map_or(100, |text| text.parse().expect("a number"));
    farspan::run_spmd(|team| {
        collectives(team, words)?;
        arrays(team, words)?;
        remote_calls(team, words)
    })
}
