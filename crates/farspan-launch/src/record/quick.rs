//! Parses a line about a step in one pass, which nearly all of a long record's lines are.
//!
//! Serde would copy an [`Entry`] twice before it knew the event.

use farspan_plan::Size;
use serde::Deserialize;

use super::{Entry, Event, Traffic};
use crate::{Outcome, Placed, StepId};

#[derive(Deserialize)]
struct Fields<'a> {
    step: StepId,
    time: u64,
    log: u64,
    event: &'a str,
    command: Option<Vec<String>>,
    name: Option<String>,
    parent: Option<StepId>,
    nodes: Option<Vec<Placed>>,
    outcome: Option<Outcome>,
    peak: Option<Size>,
    #[serde(default)]
    peaks: Vec<Size>,
    traffic: Option<Traffic>,
    #[serde(default)]
    truncated: bool,
}

/// `None` for any other line, and for a damaged one.
pub fn step_entry(line: &[u8]) -> Option<Entry> {
    let line: Fields = serde_json::from_str(str::from_utf8(line).ok()?).ok()?;
    let event = match line.event {
        "queued" => Event::Queued { command: line.command?, name: line.name, parent: line.parent },
        "started" => Event::Started { nodes: line.nodes? },
        "ended" => Event::Ended {
            outcome: line.outcome?,
            peak: line.peak?,
            peaks: line.peaks,
            traffic: line.traffic,
            truncated: line.truncated,
        },
        _ => return None,
    };
    Some(Entry { step: Some(line.step), time: line.time, log: line.log, event })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Process;
    use crate::record::Tally;

    #[test]
    fn each_event_of_a_step_is_read_as_it_was_written() {
        let mut tally = Tally::default();
        tally.add(2, [(0, 1, 3, 4)]);
        let ranks = vec![Process { rank: 1, pid: 2, ports: vec![3] }];
        let node = Placed { host: "h".into(), address: "a".into(), memory: Size(4), ranks };
        let (outcome, traffic) = (Outcome::cancelled(9, "\"x\""), tally.traffic(2));
        for event in [
            Event::Queued { command: vec!["a\n".into()], name: Some("n".into()), parent: Some(1) },
            Event::Queued { command: Vec::new(), name: None, parent: None },
            Event::Started { nodes: vec![node] },
            Event::Ended { outcome, peak: Size(5), peaks: vec![Size(6)], traffic, truncated: true },
        ] {
            let entry = Entry { step: Some(7), time: 8, log: 9, event };
            assert_eq!(step_entry(&serde_json::to_vec(&entry).unwrap()), Some(entry));
        }
    }
}
