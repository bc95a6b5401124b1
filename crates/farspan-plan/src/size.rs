//! Amounts of memory, read as Slurm reads them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::BadValue;

/// A number of bytes. As text, units are binary and a bare number is MiB.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Size(pub u64);

impl Size {
    /// So many MiB.
    pub const fn mib(mib: u64) -> Self {
        Self(mib.saturating_mul(1 << 20))
    }

    /// Whole MiB, rounded down.
    pub const fn floor_mib(self) -> u64 {
        self.0 >> 20
    }

    /// Whole MiB, rounded up.
    pub const fn ceil_mib(self) -> u64 {
        self.0.div_ceil(1 << 20)
    }

    /// This size times `part / whole`, rounded down.
    pub fn share(self, part: u64, whole: u64) -> Self {
        let exact = u128::from(self.0) * u128::from(part) / u128::from(whole.max(1));
        Self(exact.try_into().unwrap_or(u64::MAX))
    }
}

impl FromStr for Size {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let bad = |problem| BadValue::new("size", text, problem);
        let form = "write a number and K, M, G or T, such as 512M or 1.5G (a bare number is MiB)";
        let trimmed = text.trim();
        let digits = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, unit) = trimmed.split_at(digits.unwrap_or(trimmed.len()));
        let shift = match unit.trim_start().to_ascii_lowercase().as_str() {
            "b" => 0,
            "k" | "kb" | "kib" => 10,
            "" | "m" | "mb" | "mib" => 20,
            "g" | "gb" | "gib" => 30,
            "t" | "tb" | "tib" => 40,
            _ => return Err(bad(form)),
        };
        let bytes = number.parse::<f64>().map_err(|_| bad(form))? * (1u64 << shift) as f64;
        if bytes > (1u64 << 53) as f64 {
            return Err(bad("the limit is 8192T"));
        }
        Ok(Self(bytes.ceil() as u64))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (shift, unit) = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")]
            .into_iter()
            .find(|(shift, _)| self.0 >> shift > 0)
            .unwrap_or((0, "B"));
        let value = self.0 as f64 / (1u64 << shift) as f64;
        let decimals = if value < 100.0 { 100.0 } else { 1.0 };
        f.pad(&format!("{} {unit}", (value * decimals).floor() / decimals))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_forms_people_write() {
        for (text, bytes) in [
            ("512", 512 << 20),
            ("4G", 4 << 30),
            ("4gb", 4 << 30),
            (" 1.5 GiB ", 3 << 29),
            ("100k", 100 << 10),
            ("0", 0),
        ] {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
    }

    #[test]
    fn names_a_bad_value() {
        for text in ["", "G", "-1G", "4X", "1.2.3", "1e9", "1,5G", "99999999999T"] {
            let message = text.parse::<Size>().unwrap_err().to_string();
            assert!(message.contains(&format!("{text:?}")), "{message}");
        }
    }

    #[test]
    fn what_is_shown_reads_back_within_one_percent() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let size = Size(rng.u64(..1 << 52) >> rng.u32(..50));
            let back: Size = size.to_string().parse().unwrap();
            assert!(back.0.abs_diff(size.0) <= size.0 / 100 + 1, "{size:?} became {back:?}");
        }
    }
}
