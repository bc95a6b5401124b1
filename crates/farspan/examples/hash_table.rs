//! A hash table spread over all locales: batched inserts, then lookups by remote call. Argument: words per
//! locale.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Mutex;

use farspan::{PerLocale, Result, Team};

fn count_words(team: &Team, words: usize) -> Result<()> {
    let owner = |word: &str| {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(word) as usize % team.size()
    };
    let table = PerLocale::new(team, Mutex::new(HashMap::<String, usize>::new()))?;
    table.batch(
        team,
        |table, word| *table.lock().unwrap().entry(word).or_default() += 1,
        |out| {
            for word in (0..words).map(|n| format!("word{}", n / 2)) {
                out.push(owner(&word), word);
            }
        },
    )?;

    let look_up = |word: String| {
        table.on_fast(team.locale(owner(&word)), word, |table, word| {
            table.lock().unwrap().get(&word).copied()
        })
    };
    assert_eq!(look_up(format!("word{}", team.rank())).wait()?, Some(2 * team.size()));
    assert_eq!(look_up("absent".into()).wait()?, None);
    let here = table.lock().unwrap().len();
    if let Some(distinct) = team.reduce(0, here, |a, b| a + b)? {
        assert_eq!(distinct, words.div_ceil(2));
        println!("{distinct} distinct words");
    }
    Ok(())
}

fn main() -> Result<()> {
    let words = std::env::args().nth(1).map_or(1_000_000, |text| text.parse().expect("a number"));
    farspan::run_spmd(|team| count_words(team, words))
}

#[test]
fn on_three_locales() {
    farspan::test(3, |team| count_words(team, 10_000));
}
