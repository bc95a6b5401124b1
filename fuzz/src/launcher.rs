//! What ranks say to their agent, and records that something has damaged.

use farspan_launch::record::{Attempt, OutputReader, Slot, Steps};
use farspan_pmi::server::{Action, Service, World};

use crate::{file, parts};

pub fn pmi(bytes: &[u8]) {
    let mut service = Service::new(World {
        name: "w".into(),
        ranks_per_node: vec![1, 2],
        local: 1..3,
        ranks_per_program: vec![1, 2],
    });
    for (said, rank) in bytes.split(|&byte| byte == 0xff).zip([1, 2].into_iter().cycle()) {
        for action in service.receive(rank, said) {
            if let Action::Fence(all) = action {
                service.release(&all);
            }
        }
    }
}

pub fn records(bytes: &[u8]) {
    let [events, output] = parts(bytes);
    file("0.out", output);
    let slot =
        Slot { name: "fuzzed".into(), directory: file("0.jsonl", events).with_file_name("") };
    for (steps, only) in [(Steps::All, None), (Steps::One(1), Some(1))] {
        let Ok(Some(attempt)) = Attempt::latest(&slot, steps) else { continue };
        for (start, end) in attempt.steps.values().map(|step| step.log).chain([(0, None)]) {
            let _ = OutputReader::new(&slot, 0, start).read(only, end, |_, _| Ok(()));
        }
    }
}
