//! The indices of a job array.

use std::fmt;
use std::str::FromStr;

use farspan_plan::BadValue;
use serde::{Deserialize, Serialize};

const MAX_ELEMENTS: u64 = 1_000_000;

/// Indices such as `0-9`, `1,3,5` or `0-99:10%4`, written as in Slurm.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Array {
    /// Each is first, last and stride.
    pub ranges: Vec<(u32, u32, u32)>,
    /// The most elements that may run at once.
    pub throttle: Option<u32>,
}

impl Array {
    /// Every index.
    pub fn indices(&self) -> impl Iterator<Item = u32> + '_ {
        self.ranges
            .iter()
            .flat_map(|&(first, last, stride)| (first..=last).step_by(stride as usize))
    }

    /// How many indices there are.
    pub fn count(&self) -> u32 {
        self.ranges.iter().map(|(first, last, stride)| (last - first) / stride + 1).sum()
    }

    /// Where one of its indices comes among them, counting from 1.
    pub fn ordinal(&self, index: u32) -> u32 {
        let mut before = 0;
        for &(first, last, stride) in &self.ranges {
            if (first..=last).contains(&index) && (index - first).is_multiple_of(stride) {
                return before + (index - first) / stride + 1;
            }
            before += (last - first) / stride + 1;
        }
        before
    }
}

impl FromStr for Array {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let bad = || BadValue::new("array", text, "write it like 0-9, 1,3,5 or 0-99:10%4");
        let positive = |number: &str| number.parse::<u32>().ok().filter(|&number| number > 0);
        let range = |range: &str| {
            let (range, stride) = range.split_once(':').unwrap_or((range, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range = (first.parse().ok()?, last.parse().ok()?, positive(stride)?);
            Some(range).filter(|(first, last, _)| first <= last)
        };
        let (ranges, throttle) = match text.split_once('%') {
            Some((ranges, throttle)) => (ranges, Some(positive(throttle).ok_or_else(bad)?)),
            None => (text, None),
        };
        let ranges: Vec<(u32, u32, u32)> =
            ranges.split(',').map(range).collect::<Option<_>>().ok_or_else(bad)?;
        let count: u64 =
            ranges.iter().map(|(first, last, stride)| u64::from((last - first) / stride) + 1).sum();
        if count > MAX_ELEMENTS {
            let problem = format!("it has {count} elements, and the limit is {MAX_ELEMENTS}");
            return Err(BadValue::new("array", text, problem));
        }
        let (array, mut seen) = (Self { ranges, throttle }, std::collections::HashSet::new());
        let repeated = array.indices().find(|&index| !seen.insert(index));
        match repeated {
            Some(index) => Err(BadValue::new("array", text, format!("it has {index} twice"))),
            None => Ok(array),
        }
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let range = |&(first, last, stride): &(u32, u32, u32)| match stride {
            _ if first == last => first.to_string(),
            1 => format!("{first}-{last}"),
            _ => format!("{first}-{last}:{stride}"),
        };
        f.write_str(&self.ranges.iter().map(range).collect::<Vec<_>>().join(","))?;
        self.throttle.map_or(Ok(()), |throttle| write!(f, "%{throttle}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_writes_slurms_forms() {
        let array: Array = "1,4-5,10-30:10%2".parse().unwrap();
        assert_eq!(array.indices().collect::<Vec<_>>(), [1, 4, 5, 10, 20, 30]);
        assert_eq!(array.to_string(), "1,4-5,10-30:10%2");
        for text in ["", "3-1", "1-5:0", "1%0", "a", "1-3,2", "0-4000000000"] {
            assert!(text.parse::<Array>().is_err(), "{text}");
        }
    }
}
