//! Slurm's compact lists: hosts such as `rack[0-1]n[01-04],login`, and counts such as `72(x2),36`.

use crate::BadValue;

/// The most hosts that a list may name.
pub const MAX_HOSTS: usize = 100_000;
const MAX_NAME: usize = 255;

/// A run of numbers, each padded with zeros to `width`.
struct Range {
    first: u64,
    last: u64,
    width: usize,
}

enum Piece<'a> {
    Text(&'a str),
    Numbers(Vec<Range>),
}

/// Every host of a list, in order and with repeats. The size is checked before anything is built.
pub fn expand(list: &str) -> Result<Vec<String>, BadValue> {
    let bad = |problem| BadValue::new("host list", list, problem);
    let patterns: Vec<_> = entries(list).map(pieces).collect::<Result<_, _>>().map_err(bad)?;
    let total = patterns.iter().map(|pattern| count(pattern)).fold(0, u64::saturating_add);
    if total > MAX_HOSTS as u64 {
        return Err(bad(format!("it names {total} hosts, and the limit is {MAX_HOSTS}")));
    }
    if total == 0 {
        return Err(bad("it names no host".into()));
    }
    Ok(patterns.iter().flat_map(|pattern| names(pattern)).collect())
}

/// Splits a list at the commas and white space outside brackets.
pub fn entries(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let separator = move |c: char| {
        inside = c == '[' || (inside && c != ']');
        !inside && (c == ',' || c.is_whitespace())
    };
    list.split(separator).filter(|entry| !entry.is_empty())
}

fn pieces(mut entry: &str) -> Result<Vec<Piece<'_>>, String> {
    if entry.starts_with('-') {
        return Err("a host's name cannot start with '-'".into());
    }
    let (mut pieces, mut longest) = (Vec::new(), 0);
    while !entry.is_empty() {
        if let Some(rest) = entry.strip_prefix('[') {
            let (inside, after) = rest.split_once(']').ok_or("a '[' is never closed")?;
            let ranges: Vec<_> = inside.split(',').map(range).collect::<Result<_, _>>()?;
            longest += ranges.iter().map(|range| range.width).max().unwrap_or(0);
            pieces.push(Piece::Numbers(ranges));
            entry = after;
        } else {
            let (text, after) = entry.split_at(entry.find('[').unwrap_or(entry.len()));
            let allowed = |c: &char| c.is_ascii_alphanumeric() || "-_.:@%".contains(*c);
            if let Some(stray) = text.chars().find(|c| !allowed(c)) {
                return Err(format!("a host's name cannot contain {stray:?}"));
            }
            longest += text.len();
            pieces.push(Piece::Text(text));
            entry = after;
        }
    }
    if longest > MAX_NAME {
        return Err(format!("a host's name is limited to {MAX_NAME} characters"));
    }
    Ok(pieces)
}

fn range(text: &str) -> Result<Range, String> {
    let text = text.trim();
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let number = |digits: &str| {
        let plain = digits.bytes().all(|byte| byte.is_ascii_digit());
        let number = digits.parse::<u64>().ok().filter(|_| plain);
        number.ok_or(format!("{text:?} should be a number or a range such as 1-4"))
    };
    let range = Range { first: number(first)?, last: number(last)?, width: first.len() };
    if range.first > range.last {
        return Err(format!("the range {text} runs backwards"));
    }
    Ok(range)
}

fn count(pattern: &[Piece]) -> u64 {
    let choices = pattern.iter().map(|piece| match piece {
        Piece::Text(_) => 1,
        Piece::Numbers(ranges) => ranges
            .iter()
            .map(|range| (range.last - range.first).saturating_add(1))
            .fold(0, u64::saturating_add),
    });
    choices.fold(1, u64::saturating_mul)
}

fn names(pattern: &[Piece]) -> Vec<String> {
    pattern.iter().fold(vec![String::new()], |starts, piece| match piece {
        Piece::Text(text) => starts.into_iter().map(|start| start + text).collect(),
        Piece::Numbers(ranges) => starts
            .iter()
            .flat_map(|start| ranges.iter().map(move |range| (start, range)))
            .flat_map(|(start, &Range { first, last, width })| {
                (first..=last).map(move |number| format!("{start}{number:0width$}"))
            })
            .collect(),
    })
}

/// The shortest plain list that expands to `hosts`, in their order.
pub fn compress<S: AsRef<str>>(hosts: impl IntoIterator<Item = S>) -> String {
    let mut groups: Vec<(String, Vec<Range>)> = Vec::new();
    for host in hosts {
        let host = host.as_ref();
        let stem = host.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &host[stem.len()..];
        let Ok(number) = digits.parse::<u64>() else {
            groups.push((host.into(), Vec::new()));
            continue;
        };
        let single = Range { first: number, last: number, width: digits.len() };
        match groups.last_mut() {
            Some((last, ranges)) if last == stem && !ranges.is_empty() => match ranges.last_mut() {
                Some(open)
                    if open.last.checked_add(1) == Some(number)
                        && format!("{number:0width$}", width = open.width) == digits =>
                {
                    open.last = number;
                }
                _ => ranges.push(single),
            },
            _ => groups.push((stem.into(), vec![single])),
        }
    }
    let group = |(stem, ranges): &(String, Vec<Range>)| {
        let range = |&Range { first, last, width }: &Range| match first == last {
            true => format!("{first:0width$}"),
            false => format!("{first:0width$}-{last:0width$}"),
        };
        let inside = ranges.iter().map(range).collect::<Vec<_>>().join(",");
        match inside.contains([',', '-']) {
            true => format!("{stem}[{inside}]"),
            false => format!("{stem}{inside}"),
        }
    };
    groups.iter().map(group).collect::<Vec<_>>().join(",")
}

/// Numbers as ranges, such as `0-3,8`.
pub fn compress_numbers(numbers: impl IntoIterator<Item = u32>) -> String {
    compress(numbers.into_iter().map(|number| number.to_string())).replace(['[', ']'], "")
}

/// The numbers of a list such as `0-3,8`, as Linux and Slurm write sets of CPUs.
pub fn expand_numbers(list: &str) -> Result<Vec<u32>, BadValue> {
    let bad = || BadValue::new("list of numbers", list, "write it like 0-3,8");
    let numbers = expand(&format!("[{}]", list.trim())).map_err(|_| bad())?;
    numbers.iter().map(|number| number.parse().map_err(|_| bad())).collect()
}

/// One count per node, from a list such as `72(x2),36`.
pub fn expand_counts(list: &str) -> Result<Vec<u32>, BadValue> {
    let bad = |problem: String| BadValue::new("list of counts", list, problem);
    let mut counts = Vec::new();
    for entry in list.trim().split(',') {
        let repeated = entry.strip_suffix(')').and_then(|entry| entry.split_once("(x"));
        let (count, times) = repeated.unwrap_or((entry, "1"));
        let (Ok(count), Ok(times)) = (count.parse::<u32>(), times.parse::<usize>()) else {
            return Err(bad(format!("{entry:?} should look like 8 or 8(x2)")));
        };
        if times > MAX_HOSTS - counts.len() {
            return Err(bad(format!("it covers more than the limit of {MAX_HOSTS} hosts")));
        }
        counts.extend(std::iter::repeat_n(count, times));
    }
    Ok(counts)
}

/// Counts in the form that [`expand_counts`] reads.
pub fn compress_counts(counts: &[u32]) -> String {
    let run = |run: &[u32]| match run.len() {
        1 => run[0].to_string(),
        times => format!("{}(x{times})", run[0]),
    };
    counts.chunk_by(|a, b| a == b).map(run).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expands_every_form() {
        for (list, hosts) in [
            ("a,b", "a b"),
            ("n[1-3,5]", "n1 n2 n3 n5"),
            ("n[08-10]", "n08 n09 n10"),
            ("n[9-10]", "n9 n10"),
            ("r[0-1]_b[0-1]", "r0_b0 r0_b1 r1_b0 r1_b1"),
            ("u[1-2]rack, gpu-a-[3,7].site", "u1rack u2rack gpu-a-3.site gpu-a-7.site"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), hosts);
        }
    }

    #[test]
    fn names_a_bad_list() {
        for list in ["", "n[1-", "n]", "n[]", "n[3-1]", "n[a]", "-oProxy", "a;b", "n[[1]]"] {
            let message = expand(list).unwrap_err().to_string();
            assert!(message.contains(&format!("{list:?}")), "{message}");
        }
    }

    #[test]
    fn refuses_a_huge_list_without_building_it() {
        for list in ["n[0-18446744073709551615]", "a[1-99999]b[1-99999]c[1-99999]", "n[0-100000]"] {
            assert!(expand(list).unwrap_err().to_string().contains("limit is 100000"));
        }
        assert!(expand_counts("8(x999999999999)").is_err());
    }

    #[test]
    fn compressing_and_expanding_are_inverse() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let mut host = |_| {
                let stem = ["n", "n", "gpu-", "a1b"][rng.usize(..4)];
                match rng.usize(..4) {
                    0 => stem.to_string(),
                    width => format!("{stem}{:0width$}", rng.u32(7..12)),
                }
            };
            let hosts: Vec<String> = (0..12).map(&mut host).collect();
            assert_eq!(expand(&compress(&hosts)).unwrap(), hosts);
            let numbers: Vec<u32> = (0..12).map(|_| rng.u32(8..11)).collect();
            assert_eq!(expand_counts(&compress_counts(&numbers)).unwrap(), numbers);
            assert_eq!(expand_numbers(&compress_numbers(numbers.clone())).unwrap(), numbers);
        }
    }

    #[test]
    fn any_text_gives_hosts_or_an_error() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..9))
                .map(|_| rng.choice("n[]-,019 é".chars().collect::<Vec<_>>()).unwrap())
                .collect();
            if let Ok(hosts) = expand(&text) {
                assert!(
                    hosts.iter().all(|host| !host.is_empty() && !host.contains(['[', ']', ',']))
                );
            }
        }
    }
}
