//! Transposes a matrix repeatedly: `B += transpose(A)`, then `A += 1`. Arguments: order, iterations.

use farspan::{DistArray, Result, Rows, Team};

/// The rows of A that are fetched at a time. They stay in cache while their columns are added to B.
const STRIP: usize = 64;

fn transpose(team: &Team, order: usize, iterations: usize) -> Result<()> {
    let mut a = DistArray::from_fn(team, Rows(order, order), |index| index as f64)?;
    let mut b = DistArray::from_fn(team, Rows(order, order), |_| 0.0)?;
    let (first, width) = (b.local_indices().next().unwrap_or(0) / order, b.local().len() / order);
    let mut strip = vec![0.0; STRIP * width.max(1)];
    // Each strip has one owner. Starting at its own keeps the locales from all asking the same one.
    let (share, mut strips) = (order.div_ceil(team.size()), Vec::new());
    for owner in (team.rank()..team.size()).chain(0..team.rank()) {
        let end = order.min((owner + 1) * share);
        strips.extend((owner * share..end).step_by(STRIP).map(|top| top..end.min(top + STRIP)));
    }

    let start = std::time::Instant::now();
    for _ in 0..iterations {
        a.read(team, |a| {
            for rows in &strips {
                farspan::scope(|scope| {
                    for (row, buffer) in rows.clone().zip(strip.chunks_mut(width.max(1))) {
                        scope.read(a, row * order + first, &mut buffer[..width]);
                    }
                });
                for (column, b_row) in b.local_mut().chunks_mut(order).enumerate() {
                    for (element, a_row) in
                        b_row[rows.clone()].iter_mut().zip(strip.chunks_exact(width))
                    {
                        *element += a_row[column];
                    }
                }
            }
        })?;
        a.local_mut().iter_mut().for_each(|element| *element += 1.0);
    }
    team.barrier()?;
    let seconds = start.elapsed().as_secs_f64();

    let expected = |index: usize| {
        (index % order * order + index / order) * iterations + iterations * (iterations - 1) / 2
    };
    assert!(b.iter().all(|(index, &element)| element == expected(index) as f64));
    if team.rank() == 0 {
        println!("transpose {:.3} ms", seconds * 1e3 / iterations as f64);
    }
    Ok(())
}

fn main() -> Result<()> {
    let argument = |n, default| {
        std::env::args().nth(n).map_or(default, |text| text.parse().expect("a number"))
    };
    farspan::run_spmd(|team| transpose(team, argument(1, 2000), argument(2, 20)))
}

#[test]
fn on_three_locales() {
    farspan::test(3, |team| transpose(team, 101, 3).and(transpose(team, 2, 1)));
}
