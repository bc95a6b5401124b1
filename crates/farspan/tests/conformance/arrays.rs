//! Distributed arrays, aggregation, sorting and grids.

use farspan::{Block, Cyclic, DistArray, Error, Grid, Mesh, Result, Rows, SharedArray, Team};

use crate::{crowded_or_not, everywhere, job, jobs, own_memory, says};

fn draws(rank: usize, count: usize, len: usize, skewed: bool) -> impl Iterator<Item = usize> {
    let mut rng = fastrand::Rng::with_seed(rank as u64);
    (0..count).map(move |_| if skewed && rng.u8(..10) > 0 { len - 1 } else { rng.usize(..len) })
}

#[test]
fn updates_and_gathers_match_a_plain_vector() {
    crowded_or_not(3, |team| {
        for (layout, skewed) in
            [(Block(10_007), false), (Cyclic(10_007), true), (Rows(5, 7), false), (Block(2), true)]
        {
            let mut table = DistArray::from_fn(team, layout, |i| i as u64)?;
            // Members push very different amounts, and one pushes nothing.
            let (len, count) = (table.len(), |rank| [0, 1000, 120_000][rank]);
            table.update(
                team,
                |slot, weight: u8| *slot += u64::from(weight),
                |updates| {
                    draws(team.rank(), count(team.rank()), len, skewed)
                        .for_each(|i| updates.push(i, i as u8));
                },
            )?;
            let mut model: Vec<_> = (0..len as u64).collect();
            (0..3)
                .flat_map(|rank| draws(rank, count(rank), len, skewed))
                .for_each(|i| model[i] += u64::from(i as u8));
            assert!(
                table.iter().all(|(i, &slot)| slot == model[i] && table.owner(i) == team.rank())
            );
            assert_eq!(table.reduce(team, |a, b| a + b)?, Some(model.iter().sum()));
            assert!(table.collect(team, 1)? == (team.rank() == 1).then(|| model.clone()));

            let wanted = || draws(7, count(team.rank()), len, skewed);
            let mut found = vec![0; count(team.rank())];
            table.read(team, |table| table.gather(wanted(), &mut found))?;
            assert!(wanted().map(|i| model[i]).eq(found));
        }
        assert_eq!(DistArray::<u8>::zeroed(team, Cyclic(0))?.reduce(team, u8::max)?, None);

        let (big, mut two) =
            (SharedArray::from_fn(team, Cyclic(5), |i| [i as u32; 2000])?, [[0; 2000]; 2]);
        big.gather([4, 2], &mut two);
        assert!(two == [[4; 2000], [2; 2000]]);
        Ok(())
    });
}

/// More than eight members are sorted another way, and there is more here than a crowd may hoard.
#[test]
fn a_larger_team_updates_and_gathers() {
    job(9, "mixed").env("FARSPAN_CROWDED", "1").run(|team| {
        let mut table = DistArray::<u64>::zeroed(team, Cyclic(1000))?;
        table.update(
            team,
            |sum, term: [u64; 8]| *sum += term[7],
            |updates| {
                (0..100_000).for_each(|n| updates.push(n % 1000, [n as u64 % 1000; 8]));
            },
        )?;
        let (wanted, mut found) = (|| draws(team.rank(), 5000, 1000, false), [0; 5000]);
        table.read(team, |table| table.gather(wanted(), &mut found))?;
        assert!(wanted().map(|i| 900 * i as u64).eq(found));
        Ok(())
    });
}

/// Values of each size make batches of another shape.
#[test]
fn updates_carry_values_of_any_size() {
    fn check<const WORDS: usize>(team: &Team, count: usize) -> Result<()> {
        let mut sums = DistArray::<u64>::zeroed(team, Cyclic(1000))?;
        let add_up =
            |sum: &mut u64, value: [u16; WORDS]| *sum += value.map(u64::from).iter().sum::<u64>();
        sums.update(team, add_up, |updates| {
            (0..count).for_each(|n| updates.push(n % 1000, [(n % 1000) as u16; WORDS]));
        })?;
        let each = team.size() * count / 1000 * WORDS;
        assert!(sums.iter().all(|(i, &sum)| sum == (i * each) as u64), "{WORDS} words");
        Ok(())
    }
    everywhere(2, |team| {
        check::<1>(team, 200_000)?;
        check::<13>(team, 20_000)?;
        check::<14>(team, 20_000)?;
        check::<2500>(team, 1000)
    });
}

#[test]
fn aggregation_stays_bounded_when_the_owner_is_slow() {
    crowded_or_not(3, |team| {
        let mut table = DistArray::<u64>::zeroed(team, Block(3))?;
        team.all_to_all(&[[0u8; 70_000]; 3])?;
        let before = own_memory("VmHWM");
        table.update(
            team,
            |slot, _: [u64; 128]| *slot += 1,
            |updates| {
                if team.rank() == 2 {
                    std::thread::sleep(std::time::Duration::from_millis(300));
                } else {
                    (0..50_000).for_each(|_| updates.push(2, [0; 128]));
                }
            },
        )?;
        let growth = own_memory("VmHWM") - before;
        assert!(growth < 40 << 20, "100 MB of updates grew this locale by {growth}");
        assert_eq!(table.reduce(team, |a, b| a + b)?, Some(100_000));
        Ok(())
    });
}

#[test]
fn sorting_handles_any_input_and_layout() {
    everywhere(3, |team| {
        let inputs: [fn(usize) -> u32; 4] = [
            |i| fastrand::Rng::with_seed(i as u64).u32(..),
            |_| 7,
            |i| !i as u32,
            |i| i as u32 % 3,
        ];
        for layout in [Block(20_001), Cyclic(1000), Block(2), Block(0)] {
            for input in inputs {
                let mut array = DistArray::from_fn(team, layout, input)?;
                let mut model: Vec<_> = (0..array.len()).map(input).collect();
                model.sort_unstable();
                array.sort(team)?;
                assert!(array.iter().all(|(i, &value)| value == model[i]), "{layout:?}");
            }
        }
        Ok(())
    });
}

/// Checks every stored point, corners included, against its coordinates.
fn check_halo<const D: usize>(
    team: &Team,
    extent: [usize; D],
    halo: usize,
    periodic: [bool; D],
) -> Result<()> {
    let value = |point: [isize; D]| {
        let inside =
            (0..D).all(|axis| periodic[axis] || (0..extent[axis] as isize).contains(&point[axis]));
        if inside {
            (0..D).fold(1, |code, axis| 100 * code + point[axis].rem_euclid(extent[axis] as isize))
        } else {
            0
        }
    };
    let mut grid = Grid::from_fn(team, Mesh::new(extent).halo(halo).periodic(periodic), value)?;
    assert_eq!(
        team.all_reduce(grid.points().count(), |a, b| a + b)?,
        extent.iter().product::<usize>()
    );
    for _ in 0..2 {
        grid.exchange_halo(team)?;
        for (point, corner) in
            grid.points().flat_map(|point| (0..1 << D).map(move |corner| (point, corner)))
        {
            let far = std::array::from_fn(|axis| {
                point[axis] + [-1, 1][corner >> axis & 1] * halo as isize
            });
            assert_eq!(grid[far], value(far), "{far:?} in {extent:?}");
        }
    }
    Ok(())
}

#[test]
fn halos_have_their_edges_and_corners() {
    everywhere(8, |team| {
        for team in
            [&team.split(0, 0)?, &team.split(team.rank() / 6, 0)?, &team.split(team.rank() / 7, 0)?]
        {
            check_halo(team, [23, 17], 2, [false, true])?;
            check_halo(team, [9, 8], 1, [true, true])?;
            check_halo(team, [7, 8, 9], 1, [true, false, true])?;
        }
        let thin = Grid::from_fn(team, Mesh::new([4, 4]).halo(2), |_| 0u8).map(drop);
        says(&thin.unwrap_err().to_string(), &["[4, 4]", "halo of 2"]);
        Ok(())
    });
}

#[test]
fn too_much_memory_is_an_error_and_dropped_memory_comes_back() {
    for job in jobs(3) {
        job.env("FARSPAN_MEMORY", (400 << 20).to_string()).run(|team| {
            for len in [3 * (401 << 20), usize::MAX] {
                let error = DistArray::<u8>::zeroed(team, Block(len)).map(drop).unwrap_err();
                assert!(matches!(error, Error::OutOfMemory { limit: 419_430_400, .. }), "{error}");
            }
            assert!(Grid::from_fn(team, Mesh::new([1 << 30, 1 << 30]), |_| 0u64).is_err());
            for _ in 0..4 {
                farspan::raw::Region::allocate(
                    team,
                    if team.rank() == 2 { 210 << 20 } else { 8 },
                    farspan::raw::Commit::Lazily,
                )?;
            }
            Ok(())
        });
    }
}

#[test]
fn the_programs_own_heap_counts_against_the_budget() {
    job(2, "shared").env("FARSPAN_MEMORY", (100 << 20).to_string()).run(|team| {
        let heap = vec![1u8; team.rank() * (60 << 20)];
        let error = DistArray::<u8>::zeroed(team, Block(2 * (60 << 20))).map(drop).unwrap_err();
        says(&error.to_string(), &["out of memory", "locale 1", "--mem"]);
        drop(std::hint::black_box(heap));
        DistArray::<u8>::zeroed(team, Block(2 * (60 << 20))).map(drop)
    });
}
