//! Remote calls.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, Mutex};
use std::time::Duration;

use farspan::{AtomicArray, Block, Error, PerLocale, Plain, SharedArray, locale, on, on_fast};

use crate::{everywhere, from_first, own_memory, says, without_the_runtime};

fn generic_twice<T: farspan::Wire + Clone>(value: T) -> (T, T) {
    on(locale(2), value, |value| (value.clone(), value)).wait().unwrap()
}

#[test]
fn every_form_runs_where_it_is_sent() {
    from_first(3, || {
        for at in farspan::locales() {
            assert_eq!(on(at, (), |()| farspan::here()).wait()?, at);
            assert_eq!(
                on_fast(at, 2, |n: usize| n * farspan::here().index()).wait()?,
                2 * at.index()
            );
            assert_eq!(pollster::block_on(async { on(at, -3, i32::abs).await })?, 3);
        }
        assert_eq!(generic_twice(Some('x')), (Some('x'), Some('x')));
        let many: Vec<_> = (0..20_000).map(|n| on_fast(locale(2), n, |n: u32| n + 1)).collect();
        assert!(many.into_iter().map(|op| op.wait().unwrap()).eq(1..20_001));
        assert_eq!(farspan::spmd(5, |team, n: usize| Ok(n * team.rank()))?, [0, 5, 10]);
        Ok(())
    });
}

#[test]
fn arguments_and_results_have_any_size() {
    from_first(3, || {
        for len in (65_450..65_480).chain([131_060, 131_080, 256 << 20]) {
            let text = "0123456789abcdefg".repeat(len / 17) + &"x".repeat(len % 17);
            let back = on(locale(2), text.clone(), |text: String| text + "!").wait()?;
            assert!(back.strip_suffix('!') == Some(&text), "{len} bytes");
        }
        let numbers: Vec<u64> = (0..64).map(|bit| 1 << bit).chain([0, u64::MAX]).collect();
        let both = (1u8, Plain(numbers.clone()), numbers);
        assert_eq!(on(locale(2), both.clone(), |both| both).wait()?, both);
        Ok(())
    });
}

#[test]
fn calls_nest_deeper_than_any_window() {
    fn descend(depth: usize) -> usize {
        if depth == 0 {
            0
        } else {
            1 + on(locale(depth % 2 * 2), depth - 1, descend).wait().unwrap()
        }
    }
    from_first(3, || {
        assert_eq!(descend(600), 600);
        Ok(())
    });
}

#[test]
fn bodies_that_block_do_not_stop_others() {
    static ALL: Barrier = Barrier::new(12);
    from_first(3, || {
        let bodies: Vec<_> =
            (0..12).map(|_| on(locale(2), (), |()| ALL.wait().is_leader())).collect();
        assert_eq!(
            bodies.into_iter().map(|op| op.wait().unwrap()).filter(|&leader| leader).count(),
            1
        );
        Ok(())
    });
}

#[test]
fn a_panic_comes_back_with_its_locale_and_message() {
    from_first(3, || {
        for call in [on::<u8, ()>, on_fast] {
            let error = call(locale(2), 7, |n| panic!("no {n}")).wait().unwrap_err();
            assert!(
                matches!(&error, Error::Panicked { locale, message } if locale.index() == 2 && message == "no 7")
            );
        }
        let chatty = on_fast(locale(1), (), |()| on(locale(0), (), |()| ()).wait().is_ok());
        says(&chatty.wait().unwrap_err().to_string(), &["must not communicate"]);

        let detached = farspan::finish(|| {
            drop(on::<(), ()>(locale(1), (), |()| panic!("unheard")));
            Ok(())
        });
        says(&detached.unwrap_err().to_string(), &["locale 1", "unheard"]);
        let nested =
            on(locale(1), (), |()| drop(on::<(), ()>(locale(2), (), |()| panic!("deep")))).wait();
        says(&nested.unwrap_err().to_string(), &["locale 2", "deep"]);
        assert_eq!(on(locale(2), 1, |n: u8| n).wait()?, 1);
        Ok(())
    });
}

#[test]
fn a_flood_meets_back_pressure() {
    static DONE: AtomicUsize = AtomicUsize::new(0);
    from_first(3, || {
        let peak = || on(locale(2), (), |()| own_memory("VmHWM")).wait();
        let (before, payload) = (peak()?, "x".repeat(100_000));
        farspan::finish(|| {
            for sent in 1..=2000 {
                on(locale(2), payload.clone(), |_| {
                    std::thread::sleep(Duration::from_micros(200));
                    DONE.fetch_add(1, SeqCst);
                });
                if sent % 500 == 0 {
                    assert!(sent - on_fast(locale(2), (), |()| DONE.load(SeqCst)).wait()? <= 256);
                }
            }
            Ok(())
        })?;
        assert_eq!(on(locale(2), (), |()| DONE.load(SeqCst)).wait()?, 2000);
        assert!(
            peak()? - before < 100 << 20,
            "200 MB of arguments grew the target by {}",
            peak()? - before
        );
        Ok(())
    });
}

#[test]
fn work_completes_while_both_sides_compute() {
    static REACHED: AtomicBool = AtomicBool::new(false);
    everywhere(3, |team| {
        let (words, counters) = (
            SharedArray::<u8>::zeroed(team, Block(3 << 20))?,
            AtomicArray::<u64>::zeroed(team, Block(3))?,
        );
        if team.rank() == 0 {
            words.write(2 << 20, &[5; 1 << 20]);
            assert_eq!((words.get(2 << 20), counters.at(2).fetch_add(1)), (5, 0));
            // These are not even sent by this thread.
            words.put_unordered((2 << 20) + 1, 6);
            on(locale(2), words.clone(), |words| {
                without_the_runtime(|| words.get((2 << 20) + 1) == 6);
                on_fast(locale(0), (), |()| REACHED.store(true, SeqCst)).wait().unwrap();
                REACHED.store(true, SeqCst);
            });
        }
        if team.rank() != 1 {
            without_the_runtime(|| REACHED.load(SeqCst));
        }
        team.barrier()
    });
}

#[test]
fn an_array_that_its_target_has_dropped_is_an_error() {
    everywhere(3, |team| {
        let array = (team.rank() != 2).then_some(SharedArray::<u64>::zeroed(team, Block(3))?);
        team.barrier()?;
        if let Some(array) = &array {
            says(
                &on(locale(2), array.clone(), drop).wait().unwrap_err().to_string(),
                &["locale 2", "dropped that array"],
            );
            // The memory itself stays for as long as any member has a handle.
            array.put(2, 9);
            assert_eq!(array.get(2), 9);
        }
        team.barrier()
    });
}

#[test]
fn a_value_that_serde_cannot_carry_is_an_error_that_says_why() {
    #[derive(serde::Serialize, serde::Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Number(u8),
    }
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Sparse(#[serde(skip_serializing_if = "Option::is_none")] Option<u8>, ());
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Flat {
        #[serde(flatten)]
        fields: std::collections::BTreeMap<String, u8>,
    }
    fn refusal(value: impl farspan::Wire) -> String {
        on(locale(1), value, drop).wait().unwrap_err().to_string()
    }
    from_first(2, || {
        says(&refusal(Untagged::Number(1)), &["locale 1", "Untagged", "`untagged`"]);
        says(&refusal(Sparse(None, ())), &["Sparse", "`skip_serializing_if`"]);
        says(&refusal(Flat { fields: [].into() }), &["cannot encode", "Flat", "`flatten`"]);
        let borrowed = std::cell::RefCell::new(0);
        std::mem::forget(borrowed.borrow_mut());
        says(&refusal(borrowed), &["RefCell", "already mutably borrowed"]);
        Ok(())
    });
}

#[test]
fn a_per_locale_value_lives_until_every_member_lets_go() {
    static DROPPED_WITH: AtomicUsize = AtomicUsize::new(0);
    struct Tally(Mutex<usize>);
    impl Drop for Tally {
        fn drop(&mut self) {
            DROPPED_WITH.store(*self.0.lock().unwrap(), SeqCst);
        }
    }
    everywhere(3, |team| {
        let tally = PerLocale::new(team, Tally(Mutex::new(0)))?;
        let push_all = |out: &mut farspan::Outbox<'_, String>| {
            for len in [0, 1, 600, 200_000].into_iter().chain(std::iter::repeat_n(3, 30_000)) {
                (0..3).for_each(|rank| out.push(rank, "x".repeat(len)));
            }
        };
        tally.batch(team, |tally, text| *tally.0.lock().unwrap() += text.len(), push_all)?;
        assert_eq!(*tally.0.lock().unwrap(), 3 * 290_601);
        let tally = (team.rank() == 0).then_some(tally);
        team.barrier()?;
        for at in farspan::locales() {
            tally
                .iter()
                .for_each(|tally| drop(tally.on(at, 1, |tally, n| *tally.0.lock().unwrap() += n)));
            tally.iter().for_each(|tally| {
                drop(tally.on_fast(at, 2, |tally, n| *tally.0.lock().unwrap() += n))
            });
        }
        drop(tally);
        without_the_runtime(|| DROPPED_WITH.load(SeqCst) != 0);
        assert_eq!(DROPPED_WITH.load(SeqCst), 3 * 290_601 + 3);
        Ok(())
    });
}
