//! Sets one value in a YAML file by the smallest change to its text.

use std::ops::Range;

use super::{Value, Yaml};
use crate::error::Result;
use crate::source::Source;

/// One step of a path into a document. An index just past a list's end appends.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Step<'a> {
    Key(&'a str),
    Index(usize),
}

/// Makes `path` lead to `value`, creating what is missing on the way.
///
/// A value that is shared through an alias or a merge is copied first, so other users of the
/// anchor keep theirs. The result is parsed again: an edit that misfires is an error, never output.
pub(crate) fn set(source: &mut Source, root: &mut Yaml, path: &[Step], value: &Yaml) -> Result<()> {
    if root.holds(path, value) {
        return Ok(());
    }
    let change = splice(source, root, path, value);
    apply(source, root, change, path, value)
}

/// Turns the mapping at `path` into the only item of a list under `key`, keeping its comments.
pub(crate) fn enlist(source: &mut Source, root: &mut Yaml, path: &[Step], key: &str) -> Result<()> {
    let item = path.iter().try_fold(&*root, |node, step| node.child(*step));
    let value = Yaml::map([(key, Yaml::list(item.cloned()))]);
    let own = path
        .iter()
        .try_fold(&*root, |node, step| node.own_child(*step).filter(|child| !child.alias));
    let Some((node, (first, _))) =
        own.filter(|node| !node.flow).and_then(|node| Some((node, node.own_entries().first()?)))
    else {
        return set(source, root, path, &value);
    };
    let range = first.span.start..content_end(&source.text, node);
    let indent = column(&source.text, range.start);
    let item = source.text[range.clone()].replace("\r\n", "\n").replace('\n', "\n    ");
    let change = (range, format!("{key}:\n{:indent$}  - {item}", ""), node.line);
    apply(source, root, change, path, &value)
}

/// The bytes to replace, their replacement, and the line concerned.
type Splice = (Range<usize>, String, usize);

fn apply(
    source: &mut Source,
    root: &mut Yaml,
    (range, text, line): Splice,
    path: &[Step],
    value: &Yaml,
) -> Result<()> {
    let mut edited = source.clone();
    edited.text.replace_range(range, &text.replace('\n', source.newline()));
    match Yaml::parse(&edited) {
        Ok(parsed) if parsed.holds(path, value) => {
            (*source, *root) = (edited, parsed);
            Ok(())
        }
        _ => {
            let wanted = flow(&with(None, path, value));
            Err(source.at(line).error(format!("cannot edit this safely; set {wanted} by hand")))
        }
    }
}

fn column(text: &str, at: usize) -> usize {
    at - text[..at].rfind('\n').map_or(0, |newline| newline + 1)
}

/// A literal block's span runs on to the indentation of the next key.
fn content_end(text: &str, node: &Yaml) -> usize {
    text[..node.span.end].trim_end().len()
}

impl Yaml {
    fn holds(&self, path: &[Step], value: &Self) -> bool {
        let found = path.iter().try_fold(self, |node, step| node.child(*step));
        found.is_some_and(|found| {
            found
                .text()
                .map_or_else(|| flow(found) == flow(value), |text| value.text() == Some(text))
        })
    }

    fn child(&self, step: Step) -> Option<&Self> {
        match step {
            Step::Key(key) => self.get(key),
            Step::Index(index) => self.items().get(index),
        }
    }

    fn own_child(&self, step: Step) -> Option<&Self> {
        match step {
            Step::Key(name) => self
                .own_entries()
                .iter()
                .rfind(|(key, _)| key.text() == Some(name))
                .map(|(_, value)| value),
            Step::Index(index) => self.items().get(index),
        }
    }
}

fn splice(source: &Source, node: &Yaml, path: &[Step], value: &Yaml) -> Splice {
    let extensible = matches!(
        (path.first(), &node.value),
        (Some(Step::Key(_)), Value::Map(_)) | (Some(Step::Index(_)), Value::List(_))
    );
    if node.alias || !extensible {
        let gap = if node.span.is_empty() { " " } else { "" };
        return (
            node.span.clone(),
            format!("{gap}{}", flow(&with(Some(node), path, value))),
            node.line,
        );
    }
    if let Some(child) = node.own_child(path[0]) {
        return splice(source, child, &path[1..], value);
    }
    let added = with(node.child(path[0]), &path[1..], value);
    let (last, addition) = match path[0] {
        Step::Key(key) => {
            (node.own_entries().last().map(|(_, value)| value), Yaml::map([(key, added)]))
        }
        Step::Index(_) => (node.items().last(), Yaml::list([added])),
    };
    if node.flow {
        let text = flow(&addition);
        let (at, comma) = last.map_or((node.span.start + 1, ""), |last| (last.span.end, ", "));
        return (at..at, format!("{comma}{}", &text[1..text.len() - 1]), node.line);
    }
    let text = &source.text;
    let first = match node.own_entries().first() {
        Some((key, _)) => key.span.start,
        None => text[..node.items()[0].span.start].rfind("- ").unwrap_or(0),
    };
    let end = content_end(text, node);
    let at = text[end..].find(['\r', '\n']).map_or(text.len(), |newline| end + newline);
    (at..at, block(&addition, column(text, first)), node.line)
}

/// A copy of `node` in which `path` leads to `value`.
fn with(node: Option<&Yaml>, path: &[Step], value: &Yaml) -> Yaml {
    let Some((&step, rest)) = path.split_first() else { return value.clone() };
    let child = with(node.and_then(|node| node.child(step)), rest, value);
    match step {
        Step::Key(name) => {
            let others = node.map_or(Vec::new(), Yaml::entries).into_iter();
            let others = others.filter_map(|(key, value)| Some((key.text()?, value.clone())));
            Yaml::map(others.filter(|(key, _)| *key != name).chain([(name, child)]))
        }
        Step::Index(index) => {
            let items = node.map_or(&[][..], Yaml::items).iter().cloned();
            Yaml::list(items.clone().take(index).chain([child]).chain(items.skip(index + 1)))
        }
    }
}

/// `node` on one line.
fn flow(node: &Yaml) -> String {
    let joined = |parts: Vec<String>| parts.join(", ");
    match &node.value {
        _ if node.is_null() => "null".into(),
        Value::Scalar(text, true)
            if text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) =>
        {
            text.to_string()
        }
        // YAML's double-quoted strings include JSON's.
        Value::Scalar(text, _) => serde_json::Value::from(&**text).to_string(),
        Value::List(items) => format!("[{}]", joined(items.iter().map(flow).collect())),
        Value::Map(_) => {
            let entries = node
                .entries()
                .into_iter()
                .map(|(key, value)| format!("{}: {}", flow(key), flow(value)));
            format!("{{{}}}", joined(entries.collect()))
        }
    }
}

/// A collection as indented lines, each preceded by a line break.
fn block(node: &Yaml, indent: usize) -> String {
    let margin = format!("\n{:indent$}", "");
    let nested = |node: &Yaml| !node.own_entries().is_empty() || !node.items().is_empty();
    let entries = node.entries().into_iter().map(|(key, value)| {
        let value =
            if nested(value) { block(value, indent + 2) } else { format!(" {}", flow(value)) };
        format!("{margin}{}:{value}", flow(key))
    });
    let items = node.items().iter().map(|item| {
        let item = if nested(item) { block(item, indent + 2) } else { flow(item) };
        format!("{margin}- {}", item.trim_start())
    });
    entries.chain(items).collect()
}
