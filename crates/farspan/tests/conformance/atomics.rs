//! Atomic operations, by the CPU and by the network.

use farspan::{AtomicArray, Block};

use crate::on_both_paths;

#[test]
fn a_store_does_not_overtake_an_atomic_that_was_ordered_before_it() {
    on_both_paths(3, |team| {
        let array = AtomicArray::<u64>::zeroed(team, Block(9))?;
        for owner in 0..3 {
            let cell = array.at(3 * owner + team.rank());
            cell.unordered().add(1);
            farspan::raw::order();
            cell.store(10);
        }
        team.barrier()?;
        assert_eq!(array.to_local(), [10; 3]);
        Ok(())
    });
}

#[test]
fn every_operation_on_every_type() {
    on_both_paths(3, |team| {
        let next = (team.rank() + 1) % 3;
        macro_rules! numbers {
            ($($type:ty, $low:expr;)*) => {$({
                let array = AtomicArray::<$type>::zeroed(team, Block(9))?;
                let (cell, n, low) = (array.at(3 * next + 1), |n: u8| n as $type, $low);
                cell.store(n(5));
                assert_eq!([cell.swap(n(6)), cell.fetch_add(n(3)), cell.load()], [n(5), n(6), n(9)]);
                assert_eq!([cell.compare_exchange(n(1), n(2)), cell.compare_exchange(n(9), n(4))], [Err(n(9)), Ok(n(9))]);
                assert_eq!([cell.fetch_min(low), cell.fetch_max(n(2)), cell.fetch_max(<$type>::MAX)], [n(4), low, n(2)]);
                assert_eq!([cell.fetch_min(n(8)), cell.load()], [<$type>::MAX, n(8)]);
                cell.add(n(2));
                cell.max(n(3));
                cell.min(n(20));
                (0..100).for_each(|_| cell.unordered().add(n(1)));
                farspan::fence();
                cell.unordered().min(n(111));
                cell.unordered().max(n(109));
                team.barrier()?;
                assert_eq!(array.to_local(), [n(0), n(110), n(0)], "{}", stringify!($type));
            })*};
        }
        numbers! { i32, -7; u32, 1; i64, -7; u64, 1; f32, -0.5; f64, -0.5; }
        macro_rules! bits {
            ($($type:ty),*) => {$({
                let array = AtomicArray::<$type>::from_fn(team, Block(3), |_| <$type>::MAX)?;
                let cell = array.at(next);
                assert_eq!([cell.fetch_add(1), cell.fetch_and(0), cell.fetch_or(12)], [<$type>::MAX, <$type>::MIN, 0]);
                assert_eq!([cell.fetch_xor(5), cell.fetch_and(3), cell.load()], [12, 9, 1]);
                cell.or(6);
                cell.xor(8);
                cell.and(14);
                cell.unordered().xor(2);
                cell.unordered().or(16);
                cell.unordered().and(30);
                team.barrier()?;
                assert_eq!(array.to_local(), [28]);
            })*};
        }
        bits!(i32, u32, i64, u64);

        let floats = AtomicArray::from_fn(team, Block(3), |_| f64::NAN)?;
        assert!(
            floats.at(next).compare_exchange(f64::NAN, -0.0).is_ok(),
            "floats are compared by their bits"
        );
        assert!(floats.at(next).compare_exchange(0.0, 1.0).is_err());
        Ok(())
    });
}

#[test]
fn eight_locales_mix_every_kind_on_one_counter() {
    const ROUNDS: u64 = 25;
    on_both_paths(8, |team| {
        let array = AtomicArray::<u64>::zeroed(team, Block(1))?;
        // Each locale has a flag of its own in the top byte. Swaps move it about, so they wait their turn.
        let (counter, flag) = (array.at(0), 1 << (56 + team.rank()));
        for _ in 0..ROUNDS {
            counter.fetch_add(1);
            counter.add(1);
            (0..40).for_each(|_| counter.unordered().add(1));
            let mut seen = counter.load();
            while let Err(found) = counter.compare_exchange(seen, seen + 1) {
                seen = found;
            }
            assert_eq!(counter.fetch_or(flag) & flag, 0);
            counter.fetch_max(0);
            assert_eq!(counter.fetch_xor(flag) & flag, flag);
            counter.unordered().min(u64::MAX);
            counter.xor(flag);
            assert_eq!(counter.fetch_and(!flag) & flag, flag);
        }
        team.barrier()?;
        for _ in 0..ROUNDS {
            counter.add(counter.swap(0) + 1);
            counter.unordered().add(1);
        }
        team.barrier()?;
        assert_eq!(counter.load(), 8 * ROUNDS * 45);
        Ok(())
    });
}
