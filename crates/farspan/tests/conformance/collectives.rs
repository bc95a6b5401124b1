//! Teams and their collectives.

use farspan::{Error, Result, Team};

use crate::{crowded_or_not, job, jobs, says};

/// Joining text is not commutative, so it shows any mistake in order.
fn check_all(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    let name = |rank: usize| format!("<{rank}>");
    let names = |count: usize| (0..count).map(name).collect::<String>();
    let join = |a: String, b: String| a + &b;
    team.barrier()?;
    assert_eq!(team.all_reduce(name(me), join)?, names(size));
    assert_eq!(team.scan(name(me), join)?, (me > 0).then(|| names(me)));
    assert!(team.all_gather(me)?.into_iter().eq(0..size));
    assert_eq!(team.all_gather(())?.len(), size);
    for root in 0..size {
        assert_eq!(team.broadcast(root, || name(me))?, name(root));
        assert_eq!(team.reduce(root, name(me), join)?, (me == root).then(|| names(size)));
        assert_eq!(team.gather(root, me)?, (me == root).then(|| (0..size).collect()));
    }
    // Composing maps of the form `a * x + b` is not commutative either. There are enough to be cut into shares.
    let compose =
        |[a, b]: [u32; 2], [c, d]: [u32; 2]| [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)];
    let map = |rank: usize, at: usize| [2 * rank as u32 + 3, at as u32];
    let mut maps: Vec<_> = (0..4097 * size + 1).map(|at| map(me, at)).collect();
    team.all_reduce_slice(&mut maps, compose)?;
    let whole = |at| (0..size).map(|rank| map(rank, at)).reduce(compose);
    assert!(maps.iter().enumerate().all(|(at, &found)| Some(found) == whole(at)));
    // At 200, some parts of the all-to-all ride along and some go apart.
    for len in [0, 3, 200, 9000, 20_000] {
        let mut values = vec![me as u64 + 1; len];
        team.all_reduce_slice(&mut values, |a, b| a + b)?;
        assert!(values == vec![(size * (size + 1) / 2) as u64; len]);
        values.fill(me as u64);
        team.broadcast_slice(size - 1, &mut values)?;
        assert!(values == vec![size as u64 - 1; len]);
        let part =
            |from: usize, to: usize| vec![(100 * from + to) as u32; len * ((from + 2 * to) % 3)];
        let parts: Vec<_> = (0..size).map(|to| part(me, to)).collect();
        assert!(team.all_to_all(&parts)?.into_iter().eq((0..size).map(|from| part(from, me))));
        assert!(
            team.all_gather_slices(&part(me, 0))?
                .into_iter()
                .eq((0..size).map(|from| part(from, 0)))
        );
    }
    Ok(())
}

#[test]
fn collectives_work_on_teams_of_every_size() {
    crowded_or_not(7, |team| {
        check_all(team)?;
        for cut in 1..=3 {
            let side = team.split(usize::from(team.rank() < cut), 100 - team.rank())?;
            assert_eq!(side.locale(0).index(), if team.rank() < cut { cut - 1 } else { 6 });
            check_all(&side)?;
        }
        let node = team.split_by_node()?;
        assert_eq!(node.size(), farspan::locales().filter(|locale| locale.shares_memory()).count());
        if [5, 0, 2].contains(&team.rank()) {
            assert_eq!(team.subset(&[5, 0, 2], 1).all_gather(team.rank())?, [5, 0, 2]);
        }
        Ok(())
    });
}

#[test]
fn a_crowd_needs_more_than_one_level_of_a_wide_tree() {
    job(19, "shared").env("FARSPAN_CROWDED", "1").run(check_all);
}

#[test]
fn one_locale_is_a_whole_job() {
    job(1, "shared").run(check_all);
}

#[test]
fn a_member_that_has_lent_its_slice_is_let_go_when_the_collective_fails() {
    let long = || vec![1u64; 50_000];
    type Program<'p> = &'p dyn Fn(&Team) -> Result<()>;
    let programs: [Program<'_>; 3] = [
        &|team| {
            if team.rank() == 1 { team.barrier() } else { team.broadcast_slice(0, &mut long()) }
        },
        &|team| {
            if team.rank() == 1 {
                Err(Error::other("gave up"))
            } else {
                team.all_gather_slices(&long()).map(drop)
            }
        },
        &|team| {
            team.all_reduce_slice(&mut long(), |a, b| {
                if team.rank() == 0 { panic!("gave up") } else { a + b }
            })
            .and(team.barrier())
        },
    ];
    for (program, cause) in programs.into_iter().zip(["mismatched", "gave up", "gave up"]) {
        for job in jobs(3) {
            job.check(
                || farspan::run_spmd(program),
                |report| {
                    says(&report.output, &[cause]);
                    assert!(
                        report.failure.is_some() && !report.output.contains("still at work"),
                        "{}",
                        report.output
                    );
                },
            );
        }
    }
}
