//! Mistakes and deaths end in a message that says who and where, never in a hang.

use std::time::Duration;

use farspan::{AtomicArray, Block, DistArray, Error, Grid, Mesh, Result, SharedArray, Team, Test};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{fails_saying, from_first, job, jobs, says};

const SITES: [&str; 2] = ["failures.rs:16:", "failures.rs:17:"];

fn mistake(team: &Team, which: usize) -> Result<()> {
    let odd = team.rank() == 2;
    match which {
        0 if !odd => team.barrier(),
        0 => team.all_reduce(1u8, u8::max).map(drop),
        1 => team.broadcast(team.rank(), || 1).map(drop),
        2 if odd => Ok(()),
        2 => team.all_to_all(&[[1]; 3]).map(drop),
        3 => DistArray::<u8>::zeroed(team, Block(10 + usize::from(odd))).map(drop),
        4 => {
            let mut arrays =
                [DistArray::<u8>::zeroed(team, Block(9))?, DistArray::zeroed(team, Block(9))?];
            arrays[usize::from(odd)].update(
                team,
                |slot, ()| *slot += 1,
                |updates| updates.push(0, ()),
            )
        }
        5 => {
            let mut grid = Grid::from_fn(team, Mesh::new([9, 9]), |_| 0)?;
            if odd { team.barrier() } else { grid.exchange_halo(team) }
        }
        6 => team.exchange(|(): ()| (), |_| team.barrier())?,
        7 if odd => Err(Error::other("out of cheese")),
        8 if odd => panic!("on fire"),
        9 if odd => SharedArray::<u8>::zeroed(team, Block(3)).map(|array| array.put(3, 0)),
        9 => SharedArray::<u8>::zeroed(team, Block(3)).and_then(|_| team.barrier()),
        _ => team.split(0, 0)?.barrier().and_then(|()| team.barrier()),
    }
}

#[test]
fn a_team_that_disagrees_or_fails_gets_an_error_and_the_job_goes_on() {
    let expected: [&[&str]; 10] = [
        &["mismatched", "barrier at", "all_reduce of u8 at", "locale 2", SITES[0], SITES[1]],
        &["mismatched", "broadcast", "same root"],
        &["mismatched", "all_to_all", "the end of its body"],
        &["mismatched", "DistArray::zeroed"],
        &["mismatched", "DistArray::update", "same objects"],
        &["mismatched", "Grid::exchange_halo", "barrier"],
        &["barrier at", "is inside exchange"],
        &["locale 2", "out of cheese"],
        &["locale 2", "on fire"],
        &["locale 2", "index 3 is outside an array of 3"],
    ];
    from_first(3, || {
        for (which, phrases) in expected.into_iter().enumerate() {
            says(&farspan::spmd(which, mistake).unwrap_err().to_string(), phrases);
        }
        farspan::spmd(10, mistake).map(drop)
    });
}

#[test]
fn a_long_wait_names_who_has_not_arrived() {
    let program = |team: &Team| {
        if team.rank() == 3 {
            std::thread::sleep(Duration::from_secs(6));
        }
        team.barrier()
    };
    job(4, "mixed").env("FARSPAN_STALL_SECONDS", "1").check(
        || farspan::run_spmd(program),
        |report| {
            assert_eq!(report.failure, None);
            let named_alone = |line: &str| {
                line.contains("in barrier at") && line.contains("not arrived: locale 3 on")
            };
            assert!(report.output.lines().any(named_alone), "{}", report.output);
        },
    );
}

#[test]
fn a_failure_ends_locales_that_would_wait_for_ever() {
    let program = |team: &Team| {
        let flags = AtomicArray::<u64>::zeroed(team, Block(2))?;
        flags.at(1).add(1);
        flags.at(1).wait_until(|arrived| arrived == 2);
        assert_eq!(team.rank(), 0, "the flag is never raised");
        flags.at(0).wait_until(|flag| flag == 1);
        Ok(())
    };
    job(2, "shared").check(
        || farspan::run_spmd(program),
        fails_saying(&["locale 1", "never raised", "ending the job"]),
    );
}

#[test]
fn the_programs_error_or_a_detached_panic_fails_the_job() {
    for job in jobs(2) {
        job.check(|| farspan::run(|| Err(Error::other("no luck"))), fails_saying(&["no luck"]));
    }
    let detached = || {
        drop(farspan::on::<(), ()>(farspan::locale(1), (), |()| panic!("unheard")));
        Ok(())
    };
    job(2, "shared")
        .check(|| farspan::run(detached), fails_saying(&["a call on locale 1 panicked: unheard"]));
}

#[test]
fn a_test_fails_when_any_locale_does() {
    let program =
        |team: &Team| if team.rank() == 1 { std::process::exit(3) } else { team.barrier() };
    Test::new(2).check(
        || farspan::run_spmd(program),
        |report| says(&report.failure.unwrap(), &["locale 1 ended early", "3"]),
    );
    let forever = || {
        farspan::run(|| {
            std::thread::sleep(Duration::MAX);
            Ok(())
        })
    };
    Test::new(2)
        .time_limit(Duration::from_millis(200))
        .check(forever, |report| says(&report.failure.unwrap(), &["longer than"]));
}

#[test]
fn a_locale_that_ends_while_its_neighbour_is_still_starting_is_the_one_blamed() {
    let main = || {
        if std::env::var("PMI_RANK").is_ok_and(|rank| rank == "0") {
            // On one CPU with the lowest priority, this locale comes out of start-up last.
            rustix::process::nice(19).unwrap();
        }
        let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        one.set((0..).find(|&cpu| allowed.is_set(cpu)).unwrap());
        sched_setaffinity(None, &one).unwrap();
        farspan::run_spmd(
            |team| if team.rank() == 1 { std::process::exit(3) } else { team.barrier() },
        )
    };
    for _ in 0..10 {
        Test::new(2).check(main, |report| {
            assert!(!report.output.contains("cannot map"), "{}", report.output)
        });
    }
}

#[test]
fn bad_settings_are_named() {
    let cases: [(&str, &str, &[&str]); 5] = [
        (
            "FARSPAN_TRANSPORT",
            "pigeon",
            &["FARSPAN_TRANSPORT is \"pigeon\"", "auto, mixed, fabric"],
        ),
        ("FARSPAN_MEMORY", "lots", &["FARSPAN_MEMORY is \"lots\"", "bytes"]),
        ("FARSPAN_PROVIDER", "pigeon", &["no provider", "tcp", "FARSPAN_PROVIDER is pigeon"]),
        ("FARSPAN_INTERFACE", "pigeon0", &["no provider", "FARSPAN_INTERFACE is pigeon0"]),
        ("FI_PROVIDER", "pigeon", &["no provider", "FI_PROVIDER is pigeon"]),
    ];
    for (name, value, phrases) in cases {
        job(2, "tcp").env(name, value).check(|| farspan::run(|| Ok(())), fails_saying(phrases));
    }
}
