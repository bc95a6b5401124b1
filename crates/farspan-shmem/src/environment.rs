//! The specification's environment variables.

/// `SHMEM_<name>`, or else the deprecated `SMA_<name>`, with the name that was found.
fn variable(name: &str) -> Option<(String, String)> {
    ["SHMEM_", "SMA_"].into_iter().find_map(|prefix| {
        let name = format!("{prefix}{name}");
        let value = std::env::var_os(&name)?.to_string_lossy().into_owned();
        Some((name, value))
    })
}

pub fn is_set(name: &str) -> bool {
    variable(name).is_some()
}

pub const HELP: &str = "\
SHMEM_SYMMETRIC_SIZE  the bytes in each PE's heap, such as 512M or 1.5G; by default, half of its memory
SHMEM_VERSION         print the library's version at start-up
SHMEM_INFO            print this text at start-up
SHMEM_DEBUG           have each PE print its host and its symmetric memory at start-up";

/// The size that was asked of the heap, if any.
pub fn symmetric_size() -> Result<Option<u64>, String> {
    let set = variable("SYMMETRIC_SIZE").filter(|(_, value)| !value.trim().is_empty());
    let parse = |(name, value): (String, String)| {
        parse_size(&value).ok_or_else(|| {
            format!(
                "{name} is {value:?}; write a number of bytes, or a number and K, M, G or T, such as 1.5G"
            )
        })
    };
    set.map(parse).transpose()
}

/// The specification has whatever follows the multiplier ignored.
fn parse_size(text: &str) -> Option<u64> {
    let text = text.to_ascii_lowercase();
    let multiplier = |(place, letter)| Some((place, 10 * ("kmgt".find(letter)? + 1)));
    let (end, shift) = text.char_indices().find_map(multiplier).unwrap_or((text.len(), 0));
    let number = text[..end].trim().parse::<f64>().ok()?;
    (number.is_finite() && number >= 0.0).then(|| (number * (1u64 << shift) as f64).ceil() as u64)
}

/// This PE's number before the runtime has started. It is only for messages.
pub fn rank_from_starter() -> usize {
    let number = |name| std::env::var(name).ok()?.parse().ok();
    ["PMI_RANK", "PMIX_RANK", "FARSPAN_RANK", "SLURM_PROCID"]
        .into_iter()
        .find_map(number)
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn reads_the_specifications_forms() {
        for (text, bytes) in [
            ("20m", 20 << 20),
            ("3.1M", 3_250_586),
            ("20kk", 20 << 10),
            (".5m", 1 << 19),
            ("4096", 4096),
            ("0", 0),
            (" 2 GiB\r", 2 << 30),
            ("1e9", 1_000_000_000),
            ("1T", 1 << 40),
        ] {
            assert_eq!(parse_size(text), Some(bytes), "{text}");
        }
    }

    #[test]
    fn refuses_anything_else() {
        for text in ["G", "-1G", "4X", "1.2.3", "1,5G", "inf", "nan", "lots", "0x10", "1e999"] {
            assert_eq!(parse_size(text), None, "{text}");
        }
    }

    #[test]
    fn any_number_of_any_unit_is_exact() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (number, unit) = (rng.u64(..1 << 20), rng.usize(..8));
            let junk: String = (0..rng.usize(..4)).map(|_| rng.char(..)).collect();
            let text = format!("{number}{}{junk}", &"kmgtKMGT"[unit..=unit]);
            assert_eq!(parse_size(&text), Some(number << (10 * (unit % 4 + 1))), "{text}");
        }
    }
}
