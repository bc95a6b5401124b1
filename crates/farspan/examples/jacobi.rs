//! Jacobi iteration with a five-point stencil on a periodic grid. Arguments: side, steps.

use std::f64::consts::TAU;

use farspan::{Grid, Mesh, Result, Team};

fn jacobi(team: &Team, side: usize, steps: usize) -> Result<()> {
    // Each step only scales this wave, so the answer is known.
    let angle = TAU / side as f64;
    let wave = |[i, j]: [isize; 2]| (angle * i as f64).sin() * (angle * j as f64).cos();
    let mesh = Mesh::new([side, side]).periodic([true, true]);
    let (mut old, mut new) = (Grid::from_fn(team, mesh, wave)?, Grid::from_fn(team, mesh, wave)?);
    let [rows, columns] = old.owned();
    let (left, width) = (columns.start, columns.len());

    team.barrier()?;
    let start = std::time::Instant::now();
    for _ in 0..steps {
        old.exchange_halo(team)?;
        for i in rows.clone() {
            let (north, south) = (old.row([i - 1, left], width), old.row([i + 1, left], width));
            let (west, east) = (old.row([i, left - 1], width), old.row([i, left + 1], width));
            for (j, out) in new.row_mut([i, left], width).iter_mut().enumerate() {
                *out = 0.25 * (north[j] + south[j] + west[j] + east[j]);
            }
        }
        std::mem::swap(&mut old, &mut new);
    }
    team.barrier()?;
    let seconds = start.elapsed().as_secs_f64();

    let scale = angle.cos().powi(steps as i32);
    assert!(old.points().all(|point| (old[point] - scale * wave(point)).abs() < 1e-9));
    if team.rank() == 0 {
        println!("jacobi {:.4} ms", seconds * 1e3 / steps as f64);
    }
    Ok(())
}

fn main() -> Result<()> {
    let argument = |n, default| {
        std::env::args().nth(n).map_or(default, |text| text.parse().expect("a number"))
    };
    farspan::run_spmd(|team| jacobi(team, argument(1, 2000), argument(2, 100)))
}

#[test]
fn on_four_locales() {
    farspan::test(4, |team| jacobi(team, 31, 20));
}
