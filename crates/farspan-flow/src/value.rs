//! What a user wrote, in TOML or in Python, with where it was written.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use farspan_launch::settings::suggest;
use farspan_launch::{Error, Result};
use farspan_plan::BadValue;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Where something was written.
#[derive(Debug, Clone)]
pub struct Place {
    source: Arc<str>,
    line: Option<usize>,
}

impl Place {
    /// Somewhere that has no lines, such as a call.
    pub fn new(source: &str) -> Self {
        Self { source: source.into(), line: None }
    }

    pub(crate) fn line(&self, line: usize) -> Self {
        Self { line: Some(line), ..self.clone() }
    }

    pub(crate) fn number(&self) -> Option<usize> {
        self.line
    }

    /// Says what is wrong here.
    pub fn error(&self, problem: impl Display) -> Error {
        let line = self.line.map(|line| format!(", line {line}")).unwrap_or_default();
        Error::usage(format!("{}{line}: {problem}", self.source))
    }
}

/// A value and its place.
#[derive(Debug, Clone)]
pub struct Value {
    /// The value.
    pub data: Data,
    /// Its place; in a table, that of its key.
    pub place: Place,
}

/// Numbers and booleans are kept as text, so `1.50` reaches a program as it was written.
#[derive(Debug, Clone)]
pub enum Data {
    /// A string, a number, a boolean or a date.
    Text(String),
    /// A list.
    List(Vec<Value>),
    /// Keys and values, in the order written.
    Table(Vec<(String, Value)>),
}

struct Document<'a> {
    text: &'a str,
    newlines: Vec<usize>,
    place: Place,
}

impl Document<'_> {
    fn place(&self, offset: usize) -> Place {
        self.place.line(self.newlines.partition_point(|&newline| newline < offset) + 1)
    }

    fn table(&self, table: &DeTable) -> Data {
        let mut entries: Vec<_> = table.iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let entries = entries.into_iter().map(|(key, value)| {
            let value = Value { data: self.data(value), place: self.place(key.span().start) };
            (key.get_ref().to_string(), value)
        });
        Data::Table(entries.collect())
    }

    fn data(&self, value: &Spanned<DeValue>) -> Data {
        let item = |item| Value { data: self.data(item), place: self.place(item.span().start) };
        match value.get_ref() {
            DeValue::Table(table) => self.table(table),
            DeValue::Array(items) => Data::List(items.iter().map(item).collect()),
            DeValue::String(text) => Data::Text(text.to_string()),
            // Only TOML reads the underscores in 1_000.
            _ => Data::Text(self.text[value.span()].replace('_', "")),
        }
    }
}

impl Value {
    pub(crate) fn from_toml(text: &str, name: &str) -> Result<Self> {
        let newlines = memchr::memchr_iter(b'\n', text.as_bytes()).collect();
        let document = Document { text, newlines, place: Place::new(name) };
        let table = DeTable::parse(text).map_err(|error| {
            let problem = format!("this is not valid TOML: {}", error.message());
            document.place(error.span().map_or(0, |span| span.start)).error(problem)
        })?;
        Ok(Self { data: document.table(table.get_ref()), place: document.place })
    }

    /// `what` names the value in an error, here and below.
    pub(crate) fn text(&self, what: &str) -> Result<&str> {
        match &self.data {
            Data::Text(text) if text.contains('\0') => {
                Err(self.place.error(format!("{what} has a NUL, which no program can be given")))
            }
            Data::Text(text) => Ok(text),
            _ => Err(self.place.error(format!("{what} should be a string or a number"))),
        }
    }

    /// A lone value is a list of one.
    pub(crate) fn items(&self) -> &[Value] {
        match &self.data {
            Data::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub(crate) fn entries(&self, what: &str) -> Result<&[(String, Value)]> {
        match &self.data {
            Data::Table(entries) => Ok(entries),
            _ => Err(self.place.error(format!("{what} should be a table of names and values"))),
        }
    }
}

/// A key as Farspan spells it.
fn canonical(key: &str) -> String {
    key.to_ascii_lowercase().replace('-', "_")
}

/// A table whose keys are all known.
pub(crate) struct Keys<'a>(Vec<(String, &'a Value)>);

impl<'a> Keys<'a> {
    pub fn of(table: &'a Value, what: &str, known: &[&[&str]]) -> Result<Self> {
        let known = known.iter().flat_map(|keys| keys.iter().copied());
        let mut keys = Self(Vec::new());
        for (written, value) in table.entries(what)? {
            let key = canonical(written);
            if !known.clone().any(|known| known == key) {
                let advice = suggest(&key, known);
                return Err(value.place.error(format!("{what} has no key {written:?}; {advice}")));
            }
            if keys.get(&key).is_some() {
                return Err(value.place.error(format!("{key} is given twice")));
            }
            keys.0.push((key, value));
        }
        Ok(keys)
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.0.iter().find(|(known, _)| known == key).map(|&(_, value)| value)
    }

    pub fn items(&self, key: &str) -> &'a [Value] {
        self.get(key).map_or(&[], Value::items)
    }

    pub fn entries(&self, key: &str) -> Result<&'a [(String, Value)]> {
        self.get(key).map_or(Ok(&[]), |value| value.entries(key))
    }

    pub fn texts(&self, key: &str) -> Result<Vec<String>> {
        self.items(key).iter().map(|item| item.text(key).map(String::from)).collect()
    }

    pub fn read<T, E: Display>(
        &self,
        key: &str,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let read = read(value.text(key)?).map(Some);
        read.map_err(|problem| value.place.error(format!("{key}: {problem}")))
    }

    pub fn parse<T: FromStr<Err: Display>>(&self, key: &str) -> Result<Option<T>> {
        self.read(key, str::parse)
    }

    pub fn count(&self, key: &str) -> Result<Option<u32>> {
        self.read(key, |text| {
            text.parse().map_err(|_| BadValue::new("count", text, "write a whole number"))
        })
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        let read = |text: &str| text.parse().map_err(|_| "write true or false");
        Ok(self.read(key, read)?.unwrap_or(false))
    }

    /// As on the command line, a bare number is minutes and zero is no limit.
    pub fn time_limit(&self) -> Result<Option<Duration>> {
        Ok(self.read("time", farspan_plan::time::parse_limit)?.filter(|time| !time.is_zero()))
    }
}
