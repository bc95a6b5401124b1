//! What `-F json` prints, which is often not JSON: PBS leaves quotes unescaped, escapes what needs
//! no escape, and takes `005` for a number. It does put one member on each line, so a line that
//! is wrong can be mended by itself.

use std::collections::HashMap;

use serde_json::Value;

/// The object in a command's output, past any table that comes before it.
pub fn document(stdout: &str) -> Option<Value> {
    let start = if stdout.starts_with('{') { 0 } else { stdout.find("\n{")? };
    let first = |text: &str| serde_json::Deserializer::from_str(text).into_iter().next()?.ok();
    let text = &stdout[start..];
    let mended = || text.lines().map(|line| mend(line).unwrap_or(line.into())).collect::<String>();
    first(text).or_else(|| first(&mended()))
}

/// The member on this line with its value as a proper string, if it needs that.
fn mend(line: &str) -> Option<String> {
    let (key, value) = line.trim().split_once("\":")?;
    let (value, comma) = value.strip_suffix(',').map_or((value, ""), |value| (value, ","));
    let value = value.trim();
    if value.starts_with(['{', '[']) || serde_json::from_str::<Value>(value).is_ok() {
        return None;
    }
    let inside = value.strip_circumfix('"', '"').unwrap_or(value);
    let (mut text, mut letters) = (String::new(), inside.chars());
    while let Some(letter) = letters.next() {
        text.push(match (letter == '\\').then(|| letters.next()).flatten() {
            Some('n') => '\n',
            Some('t') => '\t',
            escaped => escaped.unwrap_or(letter),
        });
    }
    Some(format!("{key}\":{}{comma}", Value::String(text)))
}

/// A job's or a node's attributes under the names that the text form has, such as
/// `Resource_List.walltime`.
pub fn attributes(object: &Value) -> HashMap<String, String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let mut all = HashMap::new();
    for (key, value) in object.as_object().into_iter().flatten() {
        match value.as_object() {
            Some(parts) => {
                all.extend(parts.iter().map(|(part, value)| (format!("{key}.{part}"), text(value))))
            }
            None => drop(all.insert(key.clone(), text(value))),
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_known_fault_is_mended_and_the_rest_is_untouched() {
        let stdout = r#"a table
{
    "List":{
        "zeros":007,
        "huge":	inf,
        "escaped":"\'a\" \\\' b\,c",
        "good":"x\u0041\n",
        "number":12
    },
    "jobs":["1.h"],
    "comment":"probe "scratch": failed"
}
Have a nice day
"#;
        let found = attributes(&document(stdout).unwrap());
        for (key, value) in [
            ("List.zeros", "007"),
            ("List.huge", "inf"),
            ("List.escaped", r#"'a" \' b,c"#),
            ("List.good", "xA\n"),
            ("List.number", "12"),
            ("comment", r#"probe "scratch": failed"#),
        ] {
            assert_eq!(found[key], value);
        }
    }
}
