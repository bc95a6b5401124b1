//! The members of an ensemble: their parameters, worked out on demand, and their names.

use std::collections::HashSet;

use farspan_launch::Result;

use crate::value::{Keys, Place};

/// The most members that one ensemble may have.
pub const MAX_MEMBERS: usize = 100_000;
const LONGEST_NAME: usize = 120;

#[derive(Debug)]
struct Parameter {
    name: String,
    values: Vec<String>,
    /// How many members in a row have the same value.
    stride: usize,
}

/// Every row of `zip`, with every combination of `grid`, so many `replicas` of each.
/// A step or a service is one member without parameters.
#[derive(Debug, Default)]
pub struct Members(Vec<Parameter>);

pub(crate) fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

impl Members {
    pub(crate) fn read(keys: &Keys, place: &Place) -> Result<Self> {
        let mut members = Self::default();
        for key in ["zip", "grid"] {
            for (position, (name, list)) in keys.entries(key)?.iter().enumerate() {
                let values = list.items().iter().map(|item| item.text(name).map(String::from));
                let zipped = key == "zip" && position > 0;
                members.push(name, values.collect::<Result<_>>()?, zipped, &list.place)?;
            }
        }
        if let Some((count, value)) = keys.count("replicas")?.zip(keys.get("replicas")) {
            members.check_room(count as usize, &value.place)?;
            let numbers = (0..count).map(|number| number.to_string()).collect();
            members.push("replica", numbers, false, &value.place)?;
        }
        if members.0.is_empty() {
            return Err(place.error("an ensemble needs grid, zip or replicas"));
        }
        let mut seen = HashSet::new();
        match (0..members.count())
            .map(|at| members.name(at))
            .find(|name| !seen.insert(name.clone()))
        {
            None => Ok(members),
            Some(twin) => Err(place.error(format!(
                "two members are both {twin}; to run the same values again, use replicas"
            ))),
        }
    }

    fn check_room(&self, factor: usize, place: &Place) -> Result<()> {
        match self.count().saturating_mul(factor) {
            ..=MAX_MEMBERS => Ok(()),
            count => Err(place.error(format!(
                "this makes {count} members, and the limit is {MAX_MEMBERS}; split the ensemble"
            ))),
        }
    }

    /// A `zipped` parameter changes along with the one before it.
    fn push(&mut self, name: &str, values: Vec<String>, zipped: bool, place: &Place) -> Result<()> {
        let problem = match self.0.last() {
            _ if !is_identifier(name) => "should be letters, digits, _ and -".into(),
            _ if self.position(name).is_some() => "is given twice".into(),
            _ if values.is_empty() => "has no values".into(),
            Some(last) if zipped && last.values.len() != values.len() => format!(
                "has {} values, but {} has {}; zip pairs them off",
                values.len(),
                last.name,
                last.values.len()
            ),
            _ => {
                if !zipped {
                    self.check_room(values.len(), place)?;
                    self.0.iter_mut().for_each(|earlier| earlier.stride *= values.len());
                }
                self.0.push(Parameter { name: name.into(), values, stride: 1 });
                return Ok(());
            }
        };
        Err(place.error(format!("the parameter {name:?} {problem}")))
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.first().map_or(1, |first| first.values.len() * first.stride)
    }

    pub(crate) fn parameters(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().map(|parameter| parameter.name.as_str())
    }

    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        self.parameters().position(|known| known == name)
    }

    pub(crate) fn value(&self, member: usize, parameter: usize) -> &str {
        let Parameter { values, stride, .. } = &self.0[parameter];
        &values[member / stride % values.len()]
    }

    /// The name and the value of each of a member's parameters.
    pub fn values(&self, member: usize) -> impl Iterator<Item = (&str, &str)> {
        self.parameters().enumerate().map(move |(at, name)| (name, self.value(member, at)))
    }

    /// A file name such as `temp=1.5,trial=2`, which stays the same when the ensemble grows.
    pub(crate) fn name(&self, member: usize) -> String {
        let plain = |c: char| c.is_ascii_alphanumeric() || "._+-".contains(c);
        let pair =
            |(name, value): (&str, &str)| format!("{name}={}", value.replace(|c| !plain(c), "_"));
        let mut name = self.values(member).map(pair).collect::<Vec<_>>().join(",");
        if name.len() > LONGEST_NAME
            || !self.values(member).all(|(_, value)| value.chars().all(plain))
        {
            let mut hasher = crate::resume::Hasher::new();
            self.values(member).for_each(|(_, value)| hasher.add(value));
            name.truncate(LONGEST_NAME);
            name = format!("{name}@{}", &hasher.finish()[..12]);
        }
        name
    }
}
