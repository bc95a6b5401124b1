//! A YAML tree whose nodes know their place in the text, so that findings can name a line and
//! `edit` can change one value and leave every other byte alone.

mod edit;

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

pub(crate) use edit::{Step, enlist, set};
use saphyr_parser::{Event, Parser, ScalarStyle, Span};

use crate::error::Result;
use crate::source::Source;

const DEEPEST: usize = 64;
/// Aliases of aliases can stand for more nodes than fit in memory.
const MOST_NODES: usize = 1_000_000;

#[derive(Clone, Debug)]
pub(crate) struct Yaml {
    pub value: Value,
    pub line: usize,
    /// The node's own bytes; for an alias, those of `*name`.
    span: Range<usize>,
    alias: bool,
    /// Whether it is written in brackets, or lies within some.
    flow: bool,
    /// Nodes in it, aliases expanded.
    size: usize,
}

#[derive(Clone, Debug)]
pub(crate) enum Value {
    /// The text, and whether it stood without quotes.
    Scalar(Rc<str>, bool),
    List(Rc<[Yaml]>),
    Map(Rc<[(Yaml, Yaml)]>),
}

impl Yaml {
    pub fn parse(source: &Source) -> Result<Self> {
        let mut builder = Builder {
            source,
            events: Parser::new_from_str(&source.text),
            // The parser counts characters.
            offsets: source.text.char_indices().map(|(at, _)| at).collect(),
            anchors: HashMap::new(),
        };
        loop {
            match builder.next()? {
                (Event::StreamStart | Event::DocumentStart(_), _) => {}
                (Event::StreamEnd, _) => return Err(source.at(1).error("the file is empty")),
                (event, span) => return builder.node(event, span, false, 0),
            }
        }
    }

    fn new(value: Value) -> Self {
        Self { value, line: 0, span: 0..0, alias: false, flow: false, size: 1 }
    }

    /// A number or a keyword.
    pub fn plain(text: impl ToString) -> Self {
        Self::new(Value::Scalar(text.to_string().into(), true))
    }

    /// Text that is quoted when written.
    pub fn string(text: impl ToString) -> Self {
        Self::new(Value::Scalar(text.to_string().into(), false))
    }

    pub fn list(items: impl IntoIterator<Item = Self>) -> Self {
        Self::new(Value::List(items.into_iter().collect()))
    }

    pub fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        Self::new(Value::Map(
            entries.into_iter().map(|(key, value)| (Self::plain(key), value)).collect(),
        ))
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar(text, _) => Some(text),
            _ => None,
        }
    }

    fn is_null(&self) -> bool {
        matches!(&self.value, Value::Scalar(text, true) if ["", "~", "null", "Null", "NULL"].contains(&&**text))
    }

    pub fn items(&self) -> &[Self] {
        match &self.value {
            Value::List(items) => items,
            _ => &[],
        }
    }

    fn own_entries(&self) -> &[(Self, Self)] {
        match &self.value {
            Value::Map(entries) => entries,
            _ => &[],
        }
    }

    /// A mapping's keys and values, including those merged in with `<<`. Of two alike, the later counts.
    pub fn entries(&self) -> Vec<(&Self, &Self)> {
        let (merges, own): (Vec<_>, Vec<_>) =
            self.own_entries().iter().partition(|(key, _)| key.text() == Some("<<"));
        let bases = merges.iter().flat_map(|(_, base)| base.items().iter().rev().chain([base]));
        let mut all: Vec<_> = bases.flat_map(Self::entries).collect();
        all.extend(own.iter().map(|(key, value)| (key, value)));
        let last: HashMap<_, _> =
            all.iter().enumerate().map(|(index, (key, _))| (key.text(), index)).collect();
        all.iter()
            .enumerate()
            .filter(|(index, (key, _))| last[&key.text()] == *index)
            .map(|(_, entry)| *entry)
            .collect()
    }

    /// The value under `key`, unless it is absent or null.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let (_, value) = self.entries().into_iter().find(|(name, _)| name.text() == Some(key))?;
        Some(value).filter(|value| !value.is_null())
    }

    pub fn descend(&self, keys: &[&str]) -> Option<&Self> {
        keys.iter().try_fold(self, |node, key| node.get(key))
    }
}

struct Builder<'a, I> {
    source: &'a Source,
    events: I,
    offsets: Vec<usize>,
    anchors: HashMap<usize, Yaml>,
}

impl<'a, I: Iterator<Item = Result<(Event<'a>, Span), saphyr_parser::ScanError>>> Builder<'a, I> {
    fn next(&mut self) -> Result<(Event<'a>, Span)> {
        self.events.next().unwrap_or(Ok((Event::StreamEnd, Span::default()))).map_err(|error| {
            self.source.at(error.marker().line()).error(format!("not valid YAML: {}", error.info()))
        })
    }

    fn bytes(&self, span: Span) -> Range<usize> {
        let offset =
            |index: usize| self.offsets.get(index).copied().unwrap_or(self.source.text.len());
        offset(span.start.index())..offset(span.end.index().max(span.start.index()))
    }

    fn node(
        &mut self,
        event: Event<'a>,
        span: Span,
        within_flow: bool,
        depth: usize,
    ) -> Result<Yaml> {
        let (line, mut bytes) = (span.start.line(), self.bytes(span));
        // An anchor or a tag must outlive an edit of the value after it.
        let mut content = &self.source.text[bytes.clone()];
        while content.starts_with(['&', '!']) {
            content = content.trim_start_matches(|c: char| !c.is_whitespace()).trim_start();
        }
        bytes.start = bytes.end - content.len();
        let at = self.source.at(line);
        let placed = |node: Yaml| Yaml { line, span: bytes.clone(), flow: within_flow, ..node };
        let (anchor, node) = match event {
            Event::Alias(anchor) => {
                let target = self
                    .anchors
                    .get(&anchor)
                    .ok_or_else(|| at.error("an alias inside its own anchor"))?;
                return Ok(Yaml { alias: true, ..placed(target.clone()) });
            }
            Event::Scalar(text, style, anchor, _) => {
                (anchor, placed(Yaml::new(Value::Scalar(text.into(), style == ScalarStyle::Plain))))
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) if depth < DEEPEST => {
                let flow = within_flow || self.source.text[bytes.start..].starts_with(['{', '[']);
                let (children, end) = self.children(flow, depth + 1)?;
                let size = 1 + children.iter().map(|child| child.size).sum::<usize>();
                if size > MOST_NODES {
                    return Err(at.error(format!("this stands for more than {MOST_NODES} values")));
                }
                let end = if flow {
                    end
                } else {
                    children.iter().map(|child| child.span.end).max().unwrap_or(end)
                };
                let value = match event {
                    Event::SequenceStart(..) => Value::List(children.into()),
                    _ => {
                        let pairs = children.as_chunks().0.iter();
                        Value::Map(pairs.map(|[key, value]| (key.clone(), value.clone())).collect())
                    }
                };
                (anchor, Yaml { value, line, span: bytes.start..end, alias: false, flow, size })
            }
            _ => return Err(at.error(format!("nested more than {DEEPEST} deep"))),
        };
        self.anchors.insert(anchor, node.clone());
        Ok(node)
    }

    /// The nodes up to the end of the current collection, and where its closing bracket ends.
    fn children(&mut self, flow: bool, depth: usize) -> Result<(Vec<Yaml>, usize)> {
        let mut children: Vec<Yaml> = Vec::new();
        loop {
            let (event, span) = self.next()?;
            if matches!(event, Event::SequenceEnd | Event::MappingEnd) {
                let start = self.bytes(span).start;
                // The event may point at a trailing comma instead.
                let bracket = flow.then(|| self.source.text[start..].find(['}', ']'])).flatten();
                return Ok((children, bracket.map_or(start, |at| start + at + 1)));
            }
            let mut child = self.node(event, span, flow, depth)?;
            // An omitted value has no text of its own; it sits just after the key's colon.
            let omitted = child.is_null()
                && !child.alias
                && child.text() != self.source.text.get(child.span.clone());
            if let Some(key) =
                children.last().filter(|_| omitted || (child.is_null() && child.span.is_empty()))
            {
                let colon = self.source.text[key.span.end..].find(':').map_or(0, |at| at + 1);
                (child.span, child.line) = (key.span.end + colon..key.span.end + colon, key.line);
            }
            children.push(child);
        }
    }
}
