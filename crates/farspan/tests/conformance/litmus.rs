//! One test for each numbered clause of docs/memory-model.md. The data lives on locale 2 and the flags on
//! locale 0 wherever that can be chosen, so that the two take different routes.

use farspan::{AtomicArray, Block, DistArray, Result, SharedArray, Signal, Team, locale, on};

use crate::{everywhere, on_both_paths, without_the_runtime};

const ROUNDS: u64 = 60;
/// The words in each locale's part.
const PART: usize = 1024;

/// Locale 0 does `publish` with each round's number, then raises a flag; locale 1 then reads the data.
fn message_passing(
    team: &Team,
    publish: impl Fn(&SharedArray<u64>, &[u64]) -> Result<()>,
) -> Result<()> {
    let (data, flags) =
        (SharedArray::zeroed(team, Block(3 * PART))?, AtomicArray::zeroed(team, Block(3))?);
    for round in 1..=ROUNDS {
        // Short writes are packed, and long ones are not.
        let values = vec![round; if round % 2 == 0 { 1 } else { PART }];
        if team.rank() == 0 {
            publish(&data, &values)?;
            flags.at(1).store(round);
            flags.at(0).wait_until(|seen| seen == round);
        } else if team.rank() == 1 {
            flags.at(1).wait_until(|flag| flag == round);
            assert_eq!(data.get(2 * PART + values.len() - 1), round);
            flags.at(0).store(round);
        }
    }
    team.barrier()
}

#[test]
fn clause_1_a_complete_write_is_visible_to_everyone() {
    on_both_paths(3, |team| {
        message_passing(team, |data, values| {
            data.write(2 * PART, values);
            Ok(())
        })?;
        message_passing(team, |data, values| {
            data.start_write(2 * PART, values.to_vec()).wait().map(drop)
        })
    });
}

#[test]
fn clause_2_blocking_operations_are_sequentially_consistent() {
    on_both_paths(3, |team| {
        // Store buffering: each writes its own word and reads the other's. Both cannot read the old value.
        let rounds =
            if farspan::locales().all(|at| at.shares_memory()) { 5000 } else { ROUNDS as usize };
        let (words, atoms) = (
            SharedArray::<u64>::zeroed(team, Block(3 * rounds))?,
            AtomicArray::<u64>::zeroed(team, Block(3 * rounds))?,
        );
        let (pair, mut saw) = (team.split(team.rank() % 2, 0)?, vec![1; 2 * rounds]);
        let (mine, theirs) = (team.rank() * rounds, (2 - team.rank()) * rounds);
        for round in (0..rounds).filter(|_| team.rank() != 1) {
            if round % 20 == 0 {
                pair.barrier()?;
            }
            words.put(mine + round, 1);
            saw[2 * round] = words.get(theirs + round);
            atoms.at(theirs + round).store(1);
            saw[2 * round + 1] = atoms.at(mine + round).load();
        }
        pair.all_reduce_slice(&mut saw, |a, b| a | b)?;
        assert!(!saw.contains(&0));
        Ok(())
    });
}

#[test]
fn clause_3_a_fence_completes_unordered_operations_of_all_threads() {
    on_both_paths(3, |team| {
        message_passing(team, |data, values| {
            let put_all = || {
                values
                    .iter()
                    .enumerate()
                    .for_each(|(i, &value)| data.put_unordered(2 * PART + i, value))
            };
            std::thread::scope(|threads| threads.spawn(put_all).join().unwrap());
            farspan::fence();
            Ok(())
        })?;
        message_passing(team, |data, values| {
            farspan::scope(|scope| scope.write(data, 2 * PART, values));
            Ok(())
        })
    });
}

#[test]
fn clause_4_a_barrier_completes_every_members_operations() {
    on_both_paths(3, |team| {
        let (data, counts) =
            (SharedArray::zeroed(team, Block(3 * PART))?, AtomicArray::zeroed(team, Block(3))?);
        let next = (team.rank() + 1) % 3;
        for round in 1..=ROUNDS {
            drop(data.start_write(next * PART, vec![round; PART - 1]));
            data.put_unordered(next * PART + PART - 1, round);
            counts.at(next).unordered().add(1);
            team.barrier()?;
            assert!(data.to_local() == [round; PART] && counts.to_local() == [round]);
            team.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn clause_5_a_call_sees_its_caller_and_is_seen_by_it() {
    everywhere(3, |team| {
        let data = SharedArray::zeroed(team, Block(3 * PART))?;
        for round in (1..=ROUNDS).filter(|_| team.rank() == 0) {
            data.put(2 * PART, round);
            let body = |(data, round): (SharedArray<u64>, u64)| {
                data.put_unordered(2 * PART + 1, round);
                on(locale(2), (data.clone(), round), |(data, round)| data.put_unordered(0, round));
                data.get(2 * PART)
            };
            assert_eq!(on(locale(1), (data.clone(), round), body).wait()?, round);
            assert_eq!([data.get(0), data.get(2 * PART + 1)], [round; 2]);
        }
        team.barrier()
    });
}

#[test]
fn clause_6_a_signal_is_never_seen_before_its_data() {
    on_both_paths(3, |team| {
        let (data, flags) =
            (SharedArray::zeroed(team, Block(3 * PART))?, AtomicArray::zeroed(team, Block(3))?);
        for round in 1..=ROUNDS {
            let len = if round % 2 == 0 { 1 } else { PART };
            if team.rank() == 0 {
                data.write_with_signal(
                    2 * PART,
                    &vec![round; len],
                    flags.at(2),
                    Signal::Set(round),
                );
                flags.at(0).wait_until(|seen| seen == round);
            } else if team.rank() == 2 {
                flags.at(2).wait_until(|flag| flag == round);
                assert!(data.to_local()[..len] == vec![round; len]);
                flags.at(0).store(round);
            }
        }
        Ok(())
    });
}

#[test]
fn clause_7_atomics_on_an_element_have_one_order() {
    on_both_paths(3, |team| {
        let counter = AtomicArray::<u64>::zeroed(team, Block(3))?;
        let mine: Vec<_> = (0..ROUNDS).map(|_| counter.at(0).fetch_add(1)).collect();
        let mut all = team.all_gather_slices(&mine)?.concat();
        all.sort_unstable();
        assert!(mine.is_sorted() && all.into_iter().eq(0..3 * ROUNDS));
        Ok(())
    });
}

#[test]
fn clause_8_a_phase_sees_all_before_it_and_nothing_after() {
    everywhere(3, |team| {
        let mut array = DistArray::zeroed(team, Block(3 * PART))?;
        let (next, mut part) = ((team.rank() + 1) % 3, [0; PART]);
        for round in 1..=ROUNDS {
            array.local_mut().fill(round);
            array.update(team, |slot, ()| *slot *= 2, |updates| updates.push(next * PART, ()))?;
            assert_eq!(array.local()[..2], [2 * round, round]);
            array.local_mut()[0] = round;
            array.read(team, |array| array.read(next * PART, &mut part))?;
            assert!(part == [round; PART]);
        }
        Ok(())
    });
}

#[test]
fn clause_9_a_started_operation_completes_unattended() {
    on_both_paths(3, |team| {
        let (data, counts) = (
            SharedArray::<u64>::zeroed(team, Block(3 * PART))?,
            AtomicArray::<u64>::zeroed(team, Block(3))?,
        );
        let next = (team.rank() + 1) % 3;
        data.put_unordered(next * PART, 1);
        drop(data.start_write(next * PART + 1, vec![1; PART - 1]));
        counts.at(next).unordered().add(1);
        without_the_runtime(|| data.to_local() == [1; PART] && counts.to_local() == [1]);
        Ok(())
    });
}
