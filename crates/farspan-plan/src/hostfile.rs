//! Hosts that a user names, with the slot counts that the MPI launchers accept.

use std::collections::HashMap;

use crate::hostlist::{self, MAX_HOSTS};
use crate::{BadValue, Grant};

/// The lines of a file of hosts, however they end, and without their comments.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
    lines.map(|line| line.split('#').next().unwrap_or_default().trim())
}

/// Reads `a,b:4,n[1-3]` or a host file, whose lines may also say `a slots=4` and hold comments.
///
/// A host's slots become its CPUs. A host named several times has that many slots.
pub fn parse(text: &str) -> Result<Vec<Grant>, (usize, BadValue)> {
    let mut named: Vec<(String, Option<u32>)> = Vec::new();
    for (index, line) in lines(text).enumerate() {
        read_line(line, &mut named).map_err(|error| (index + 1, error))?;
    }
    if named.is_empty() {
        return Err((1, BadValue::new("host list", text.trim(), "it names no host")));
    }
    let mut grants: Vec<Grant> = Vec::new();
    let mut positions = HashMap::new();
    for (name, slots) in named {
        let position = *positions.entry(name.to_ascii_lowercase()).or_insert(grants.len());
        match grants.get_mut(position) {
            Some(grant) => {
                grant.cpus = Some(grant.cpus.unwrap_or(1).saturating_add(slots.unwrap_or(1)));
            }
            None => grants.push(Grant { name, cpus: slots, ..Grant::default() }),
        }
    }
    Ok(grants)
}

fn read_line(line: &str, named: &mut Vec<(String, Option<u32>)>) -> Result<(), BadValue> {
    let bad = |problem: String| BadValue::new("host list", line.trim(), problem);
    let slots = |count: &str| {
        let slots = count.parse().ok().filter(|slots| (1..=65_536).contains(slots));
        slots.ok_or_else(|| bad(format!("{count:?} should be a number of slots, from 1 to 65536")))
    };
    let mut latest = named.len()..named.len();
    for entry in hostlist::entries(line) {
        let setting = entry.split_once('=').or(entry.parse::<u32>().ok().map(|_| ("slots", entry)));
        if let Some((key, count)) = setting {
            match key.to_ascii_lowercase().as_str() {
                _ if latest.is_empty() => return Err(bad(format!("{entry} follows no host"))),
                "slots" | "cpu" => {
                    let count = slots(count)?;
                    named[latest.clone()].iter_mut().for_each(|host| host.1 = Some(count));
                }
                "max_slots" | "max-slots" => {}
                _ => return Err(bad(format!("{key:?} is unknown; write HOST slots=N"))),
            }
            continue;
        }
        // More than one colon is an IPv6 address.
        let (hosts, count) = match entry.split_once(':') {
            Some((hosts, count)) if !count.contains(':') => (hosts, Some(slots(count)?)),
            _ => (entry, None),
        };
        let first = named.len();
        named.extend(hostlist::expand(hosts)?.into_iter().map(|host| (host, count)));
        latest = first..named.len();
        if named.len() > MAX_HOSTS {
            return Err(bad(format!("the limit is {MAX_HOSTS} hosts")));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Vec<(String, Option<u32>)> {
        parse(text).unwrap().into_iter().map(|grant| (grant.name, grant.cpus)).collect()
    }

    #[test]
    fn every_way_of_saving_a_file_gives_the_same_hosts() {
        let clean = read("a:2,b");
        assert_eq!(clean, [("a".into(), Some(2)), ("b".into(), None)]);
        for text in [
            "a slots=2\nb\n",
            "\u{feff}a\tSLOTS=2 max_slots=8\r\n\r\n  b  # spare\r\n",
            "# ours\na\nb\nA",
            "a 2\nb",
            "a:2 # first\rb\r",
        ] {
            assert_eq!(read(text), clean, "{text:?}");
        }
    }

    #[test]
    fn an_error_has_its_line() {
        for text in ["a\nb slots=x", "a\nb:0", "a\nslots=2", "a\nb port=22", "a\nn[1-"] {
            assert_eq!(parse(text).unwrap_err().0, 2, "{text:?}");
        }
        assert!(parse("# nothing\n").is_err());
    }
}
