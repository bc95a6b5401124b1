//! Puts and gets in all their forms.

use std::ptr::null_mut;

use farspan::raw::{
    self, Atomic, AtomicOp, AtomicType, Commit, Completion, Direction, Region, Shape,
};
use farspan::{Activity, AtomicArray, Block, Cyclic, Rows, SharedArray, Signal};

use crate::{everywhere, jobs, on_both_paths};

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..251).map(|i| (i + seed) as u8).collect::<Vec<_>>().repeat(len / 251 + 1)[..len].to_vec()
}

/// Around each size at which the runtime or a provider changes its method.
const SIZES: [usize; 14] =
    [0, 1, 4, 8, 9, 255, 256, 1024, 1025, 4096, 4097, 70_000, 1 << 20, (9 << 20) + 3];

#[test]
fn every_size_arrives_whole_in_every_form() {
    everywhere(3, |team| {
        let part = SIZES[13] + 5;
        let array = SharedArray::<u8>::zeroed(team, Block(3 * part))?;
        let start = (team.rank() + 1) % 3 * part + 3;
        for len in SIZES {
            let mut back = vec![0; len];
            array.write(start, &pattern(len, len));
            array.read(start, &mut back);
            assert!(back == pattern(len, len), "blocking, {len} bytes");

            let sent = array.start_write(start, pattern(len + 1, len)).wait()?;
            assert!(
                pollster::block_on(array.start_read(start, back))? == sent,
                "with handles, {len} bytes"
            );

            let (sent, mut back) = (pattern(len + 2, len), vec![0; len]);
            farspan::scope(|scope| scope.write(&array, start, &sent));
            farspan::scope(|scope| scope.read(&array, start, &mut back));
            assert!(back == sent, "in scopes, {len} bytes");
            assert_eq!(
                [array.get(start - 1), array.get(start + len)],
                [0, 0],
                "around {len} bytes"
            );
        }
        Ok(())
    });
}

#[test]
fn strided_transfers_match_a_plain_vector() {
    everywhere(3, |team| {
        let mut rng = fastrand::Rng::with_seed(5);
        for layout in [Block(500), Cyclic(500), Rows(20, 25)] {
            let array = SharedArray::<[u16; 3]>::zeroed(team, layout)?;
            let mut model = vec![[0; 3]; 500];
            for round in 0..12 {
                let (start, stride) = (rng.usize(..500), rng.usize(1..10));
                let values: Vec<_> = (0..rng.usize(..=(500 - start).div_ceil(stride)))
                    .map(|_| [rng.u16(..); 3])
                    .collect();
                model[start..]
                    .iter_mut()
                    .step_by(stride)
                    .zip(&values)
                    .for_each(|(slot, value)| *slot = *value);
                if team.rank() == round % 3 {
                    array.write_strided(start, stride, &values);
                }
                team.barrier()?;
                let (mut back, mut all) = (vec![[0; 3]; values.len()], vec![[0; 3]; 500]);
                array.read_strided(start, stride, &mut back);
                array.read(0, &mut all);
                assert!(back == values && all == model, "{layout:?} from {start} by {stride}");
                team.barrier()?;
            }
        }
        Ok(())
    });
}

#[test]
fn many_threads_communicate_at_once() {
    everywhere(3, |team| {
        let array = SharedArray::<u64>::zeroed(team, Cyclic(3 * 4 * 3000))?;
        let rank = team.rank();
        std::thread::scope(|threads| {
            for thread in 0..4 {
                let (array, mine) = (&array, (4 * rank + thread) * 3000);
                threads.spawn(move || {
                    (mine..mine + 3000).for_each(|i| array.put_unordered(i, i as u64));
                    farspan::fence();
                    assert!((mine..mine + 20).all(|i| array.get(i) == i as u64));
                    assert_eq!(
                        farspan::on(farspan::locale(thread % 3), mine, |n| n + 1).wait().unwrap(),
                        mine + 1
                    );
                });
            }
        });
        assert!(array.collect(team, 0)?.is_none_or(|all| all.into_iter().eq(0..36_000)));
        Ok(())
    });
}

#[test]
fn leaked_and_dropped_handles_harm_nothing() {
    everywhere(3, |team| {
        let array = SharedArray::<u8>::from_fn(team, Block(3 * 200_000), |_| 1)?;
        let start = (team.rank() + 1) % 3 * 200_000;
        drop(array.start_read(start, vec![0; 100_000]));
        std::mem::forget(array.start_read(start, vec![0; 100_000]));
        drop(array.start_write(start + 100_000, vec![2; 100_000]));
        // If a buffer had been freed, these would take its place.
        let neighbours = vec![vec![7u8; 100_000]; 4];
        team.barrier()?;
        assert!(neighbours.concat() == vec![7; 400_000]);
        assert!(array.to_local() == [vec![1; 100_000], vec![2; 100_000]].concat());
        Ok(())
    });
}

#[test]
fn a_signal_follows_its_data() {
    on_both_paths(3, |team| {
        let (me, next, part) = (team.rank(), (team.rank() + 1) % 3, 100_000);
        let (data, flags) = (
            SharedArray::<u8>::zeroed(team, Block(3 * part))?,
            AtomicArray::zeroed(team, Block(3))?,
        );
        for (round, len) in (1..).zip([0, 8, 4096, 4097, part]) {
            data.write_with_signal(next * part, &pattern(len, len), flags.at(next), Signal::Add(1));
            flags.at(me).wait_until(|flag| flag == round);
            assert!(data.to_local()[..len] == pattern(len, len));
            team.barrier()?;
        }
        // The data may have other owners than the flag.
        if me == 0 {
            data.write_with_signal(part - 5, &[9; 10], flags.at(2), Signal::Set(99));
        } else if me == 2 {
            flags.at(2).wait_until(|flag| flag == 99);
            assert_eq!([data.get(part - 5), data.get(part + 4)], [9, 9]);
        }
        Ok(())
    });
}

#[test]
fn existing_memory_can_be_exposed_and_reached_raw() {
    #[repr(align(65536))]
    struct Pages([u64; 8192]);
    on_both_paths(3, |team| {
        let pages = &raw mut Box::leak(Box::new(Pages([team.rank() as u64; 8192]))).0;
        let (next, previous) = ((team.rank() + 1) % 3, (team.rank() as u64 + 2) % 3);
        // SAFETY: the pages are whole and leaked, every access is inside them, and buffers outlive fences.
        unsafe {
            let region = Region::expose(team, pages.cast(), 65536)?;
            assert_eq!(region.at(next, 0).pointer().is_null(), !team.locale(next).shares_memory());
            let mut word = 9u64;
            region.at(next, 65528).get((&raw mut word).cast(), 8, Completion::Remote);
            assert_eq!(word, next as u64);

            let values = [1u64, 2, 3].map(|n| 10 * team.rank() as u64 + n);
            let backwards = Shape { size: 8, count: 3, local_stride: 8, remote_stride: -16 };
            region.at(next, 48).transfer(
                Direction::Put,
                values.as_ptr().cast_mut().cast(),
                backwards,
                Completion::Local,
            );
            raw::order();
            let bulk = vec![7u8; 8192];
            let flag =
                Atomic { kind: AtomicType::U64, op: AtomicOp::Swap, operand: 77, comparand: 0 };
            region.at(next, 4096).put_with_signal(
                bulk.as_ptr(),
                8192,
                region.at(next, 0),
                flag,
                Completion::Deferred,
            );
            raw::wait_until(|| pages.cast::<u64>().read_volatile() == 77);
            assert_eq!(
                [6, 4, 2, 1535].map(|i| (*pages)[i]),
                [
                    10 * previous + 1,
                    10 * previous + 2,
                    10 * previous + 3,
                    u64::from_ne_bytes([7; 8])
                ]
            );

            let mut found = 0u64;
            region.at(next, 8).atomic(flag, (&raw mut found).cast(), Completion::Deferred);
            region.at(next, 24).atomic(flag, null_mut(), Completion::Local);
            team.barrier()?;
            assert_eq!((found, (*pages)[1], (*pages)[3]), (next as u64, 77, 77));
        }
        let uneven = Region::allocate(team, 5000 * team.rank(), Commit::Lazily)?;
        assert_eq!([0, 1, 2].map(|rank| uneven.len_at(rank)), [0, 5000, 10_000]);
        Ok(())
    });
}

#[test]
fn operations_are_counted_by_kind_and_peer() {
    let program = |team: &farspan::Team| {
        let (words, counters) = (
            SharedArray::<u64>::zeroed(team, Block(30))?,
            AtomicArray::<u32>::zeroed(team, Block(3))?,
        );
        if team.rank() == 0 {
            words.put(10, 1);
            words.put_unordered(11, 1);
            words.read(18, &mut [0; 5]);
            counters.at(2).fetch_add(1);
            farspan::on(team.locale(2), [0u8; 7], drop).wait()?;
            let counts =
                farspan::stats().into_iter().filter(|count| count.activity != Activity::Collective);
            let counts: Vec<_> =
                counts.map(|it| (it.peer.index(), it.activity, it.operations, it.bytes)).collect();
            use Activity::*;
            assert_eq!(
                counts,
                [
                    (1, Put, 2, 16),
                    (1, Get, 1, 16),
                    (2, Get, 1, 24),
                    (2, Atomic, 1, 4),
                    (2, Call, 1, 7)
                ]
            );
        }
        team.barrier()
    };
    for job in jobs(3) {
        job.env("FARSPAN_STATS", "1").check(
            || farspan::run_spmd(program),
            |report| {
                assert_eq!(report.failure, None, "{}", report.output);
                crate::says(
                    &report.output,
                    &["Put to locale 1: 2 operations, 16 bytes", "Collective to locale"],
                );
            },
        );
    }
}

#[test]
fn runs_of_unordered_operations_of_every_length_can_be_mixed() {
    const LEN: usize = 3000;
    let script = |rank: usize| {
        let mut rng = fastrand::Rng::with_seed(rank as u64);
        let mut steps = Vec::new();
        while steps.len() < 30_000 {
            let (kind, count) = (rng.u8(..6), rng.choice([1, 2, 63, 64, 65, 700, 9000]).unwrap());
            steps.extend((0..count).map(|_| (kind, rng.usize(..LEN), rng.u32(..1000))));
        }
        steps
    };
    crate::crowded_or_not(3, |team| {
        let words = SharedArray::from_fn(team, Cyclic(LEN), |index| 7 * index as u64)?;
        let halves = SharedArray::from_fn(team, Cyclic(LEN), |index| 5 * index as u32)?;
        let sums = AtomicArray::<i64>::zeroed(team, Cyclic(LEN))?;
        let narrow = AtomicArray::<u32>::zeroed(team, Cyclic(LEN))?;
        let floats = AtomicArray::<f64>::zeroed(team, Cyclic(LEN))?;
        let highest = AtomicArray::<i64>::zeroed(team, Cyclic(LEN))?;
        let steps = script(team.rank());
        let mut got = vec![(0, 0); steps.len()];
        farspan::scope(|scope| {
            for (&(kind, at, value), (word, half)) in steps.iter().zip(&mut got) {
                match kind {
                    0 => scope.get(&words, at, word),
                    1 => scope.get(&halves, at, half),
                    2 => sums.at(at).unordered().add(-i64::from(value)),
                    3 => narrow.at(at).unordered().add(value),
                    4 => floats.at(at).unordered().add(value.into()),
                    _ => highest.at(at).unordered().max(value.into()),
                }
            }
        });
        for (&(kind, at, _), got) in steps.iter().zip(got) {
            assert_eq!(
                got,
                (u64::from(kind == 0) * 7 * at as u64, u32::from(kind == 1) * 5 * at as u32)
            );
        }
        team.barrier()?;
        let mut expected = vec![(0, 0, 0.0, 0); LEN];
        for (kind, at, value) in (0..team.size()).flat_map(script) {
            let (sum, narrow, float, highest) = &mut expected[at];
            match kind {
                2 => *sum -= i64::from(value),
                3 => *narrow += value,
                4 => *float += f64::from(value),
                5 => *highest = i64::from(value).max(*highest),
                _ => {}
            }
        }
        for at in sums.local_indices() {
            let found = (sums.get(at), narrow.get(at), floats.get(at), highest.get(at));
            assert_eq!(found, expected[at], "element {at}");
        }
        Ok(())
    });
}
