//! Lengths of time, in Slurm's clock forms or with units.

use std::time::Duration;

use crate::BadValue;

const LONGEST: u64 = 3650 * 86400;

/// Reads a time limit. A bare number is minutes, as in Slurm's `--time`.
pub fn parse_limit(text: &str) -> Result<Duration, BadValue> {
    parse(text, 60, "minutes")
}

/// Reads a timeout or a warning period. A bare number is seconds.
pub fn parse_timeout(text: &str) -> Result<Duration, BadValue> {
    parse(text, 1, "seconds")
}

fn parse(text: &str, bare: u64, bare_name: &str) -> Result<Duration, BadValue> {
    let lower = text.trim().to_ascii_lowercase();
    let seconds = if lower.contains(char::is_alphabetic) {
        with_units(&lower)
    } else {
        clock(&lower, bare).map(|seconds| seconds as f64)
    };
    match seconds {
        Some(seconds) if seconds <= LONGEST as f64 => Ok(Duration::from_secs_f64(seconds)),
        Some(_) => Err(BadValue::new("time", text, "the limit is 3650 days")),
        None => Err(BadValue::new(
            "time",
            text,
            format!(
                "write 90s, 5m, 1h30m, MM:SS, HH:MM:SS or D-HH:MM (a bare number is {bare_name})"
            ),
        )),
    }
}

fn clock(text: &str, bare: u64) -> Option<u64> {
    let number =
        |field: &str| field.parse::<u32>().ok().filter(|_| !field.starts_with('+')).map(u64::from);
    let (days, rest) = match text.split_once('-') {
        Some((days, rest)) => (Some(number(days)?), rest),
        None => (None, text),
    };
    let fields: Vec<u64> = rest.split(':').map(number).collect::<Option<_>>()?;
    let units: &[u64] = match (days, fields.len()) {
        (None, 1) => &[bare],
        (None, 2) => &[60, 1],
        (_, 1..=3) => &[3600, 60, 1],
        _ => return None,
    };
    let seconds: u64 = fields.iter().zip(units).map(|(field, unit)| field * unit).sum();
    Some(days.unwrap_or(0) * 86400 + seconds)
}

fn with_units(mut text: &str) -> Option<f64> {
    let mut seconds = 0.0;
    while !text.is_empty() {
        let (number, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let (unit, rest) = rest.split_at(rest.find(char::is_numeric).unwrap_or(rest.len()));
        let unit = match unit.trim() {
            "ms" => 0.001,
            "s" | "sec" => 1.0,
            "m" | "min" => 60.0,
            "h" => 3600.0,
            "d" => 86400.0,
            _ => return None,
        };
        seconds += number.parse::<f64>().ok()? * unit;
        text = rest;
    }
    Some(seconds)
}

/// Writes a length of time with units, such as `1h30m` or `0.25s`.
pub fn show(time: Duration) -> String {
    let mut seconds = time.as_secs();
    if seconds < 10 {
        return format!("{}s", (time.as_millis() / 10) as f64 / 100.0);
    }
    let mut text = String::new();
    for (length, unit) in [(86400, 'd'), (3600, 'h'), (60, 'm'), (1, 's')] {
        if seconds >= length {
            text += &format!("{}{unit}", seconds / length);
            seconds %= length;
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_slurm_form_and_units() {
        for (text, seconds) in [
            ("5", 300),
            ("5:30", 330),
            ("1:00:01", 3601),
            ("2-3", 183_600),
            ("1-0:30", 88_200),
            ("1-00:00:05", 86_405),
            ("90s", 90),
            ("1H 30m", 5400),
            ("1.5h", 5400),
        ] {
            assert_eq!(parse_limit(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        assert_eq!(parse_timeout("5"), Ok(Duration::from_secs(5)));
    }

    #[test]
    fn names_a_bad_value() {
        for text in ["", "soon", "-5", "1:2:3:4", "5x", "1h30", "99999d", "1::2", "5٣s"] {
            let message = parse_limit(text).unwrap_err().to_string();
            assert!(message.contains(&format!("{text:?}")), "{message}");
        }
    }

    #[test]
    fn what_is_shown_reads_back() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let time = Duration::from_secs(rng.u64(..LONGEST) >> rng.u32(..28));
            assert_eq!(parse_limit(&show(time)), Ok(time));
        }
    }
}
