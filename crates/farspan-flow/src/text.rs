//! Text with placeholders, and what each placeholder may mean where it stands.

use farspan_launch::settings::suggest;
use farspan_launch::{Result, template};

use crate::flow::Flow;
use crate::members::is_identifier;
use crate::task::{Kind, Task};
use crate::value::{Place, Value};

const LONGEST_PLACEHOLDER: usize = 256;

/// What a placeholder stands for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Slot {
    Parameter(usize),
    Member,
    Root,
    Directory,
    Secret,
    SecretFile,
    /// One of a rank's own, such as `rank` or `port_0`, which its agent fills in.
    Rank(String),
    /// Something about a task, perhaps for its port with this number.
    Of {
        task: usize,
        field: Field,
        port: usize,
    },
}

/// Fingerprints use these by number, so a new one goes last.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Field {
    Dir,
    Dirs,
    Addr,
    Addrs,
    Host,
    Hosts,
    Port,
    Ports,
    Local,
}

const FIELDS: [(&str, Field); 9] = [
    ("dir", Field::Dir),
    ("dirs", Field::Dirs),
    ("addr", Field::Addr),
    ("addrs", Field::Addrs),
    ("host", Field::Host),
    ("hosts", Field::Hosts),
    ("port", Field::Port),
    ("ports", Field::Ports),
    ("local", Field::Local),
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Piece {
    Literal(Vec<u8>),
    Slot(Slot),
}

#[derive(Debug, Clone, Default)]
pub struct Text {
    pub pieces: Vec<Piece>,
    /// Whether it is one placeholder whose values are each an argument.
    pub spread: bool,
}

impl Text {
    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Slot(slot) => Some(slot),
            Piece::Literal(_) => None,
        })
    }

    fn push_literal(&mut self, bytes: &[u8]) {
        match self.pieces.last_mut() {
            Some(Piece::Literal(last)) => last.extend_from_slice(bytes),
            _ => self.pieces.push(Piece::Literal(bytes.into())),
        }
    }
}

/// What comes before and after a placeholder's name.
#[derive(Clone, Copy)]
pub struct Tag<'a>(pub &'a str, pub &'a str);

pub const BRACES: Tag = Tag("{", "}");

impl Tag<'_> {
    /// The name of the placeholder that `text` starts with, and what follows it.
    fn name(self, text: &[u8]) -> Option<(&str, &[u8])> {
        let inner = text.strip_prefix(self.0.as_bytes())?;
        let in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
        let end = (0..inner.len().min(LONGEST_PLACEHOLDER))
            .find(|&at| !in_name(&inner[at]) || inner[at..].starts_with(self.1.as_bytes()))?;
        let name = str::from_utf8(&inner[..end]).ok()?;
        let after = inner[end..].strip_prefix(self.1.as_bytes())?;
        name.split('.').next().is_some_and(is_identifier).then_some((name, after))
    }

    /// Splits `text` at its placeholders, which `resolve` is given with their offsets.
    /// A doubled tag stands for the tag itself, and `${x}` is left to whoever reads it next.
    pub fn scan(
        self,
        text: &[u8],
        mut resolve: impl FnMut(&str, usize) -> Result<Slot>,
    ) -> Result<Text> {
        let (mut scanned, mut rest) = (Text::default(), text);
        while let Some(start) = memchr::memmem::find(rest, self.0.as_bytes()) {
            scanned.push_literal(&rest[..start]);
            rest = &rest[start..];
            let (offset, inner) = (text.len() - rest.len(), &rest[self.0.len()..]);
            let shell_variable = self.0 == "{" && text[..offset].ends_with(b"$");
            if let Some((_, after)) = self.name(inner)
                && let Some(beyond) = after.strip_prefix(self.1.as_bytes())
            {
                scanned.push_literal(&inner[..inner.len() - after.len()]);
                rest = beyond;
            } else if let Some((name, after)) = self.name(rest).filter(|_| !shell_variable) {
                scanned.pieces.push(Piece::Slot(resolve(name, offset)?));
                rest = after;
            } else {
                scanned.push_literal(&rest[..1]);
                rest = &rest[1..];
            }
        }
        scanned.push_literal(rest);
        Ok(scanned)
    }
}

/// Where text stands, which decides what it may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Command,
    Variable,
    Template,
    Path,
    /// A service's `setup` or `ready` command.
    Helper,
    Export,
}

/// A task that is being read, and the tasks before it.
pub struct Scope<'a> {
    pub flow: &'a Flow,
    pub task: &'a Task,
}

impl Scope<'_> {
    pub fn text(&self, value: &Value, what: &str, role: Role) -> Result<Text> {
        let written = value.text(what)?;
        let whole = written.strip_circumfix('{', "...}");
        let whole = whole.filter(|_| matches!(role, Role::Command | Role::Helper));
        let mut spread = false;
        let text = BRACES.scan(written.as_bytes(), |name, _| {
            spread = whole.is_some() && name.strip_suffix("...") == whole;
            self.slot(whole.filter(|_| spread).unwrap_or(name), role, BRACES, &value.place)
        })?;
        Ok(Text { spread, ..text })
    }

    pub fn slot(&self, name: &str, role: Role, Tag(open, close): Tag, at: &Place) -> Result<Slot> {
        let refuse = |problem: String| at.error(format!("{open}{name}{close} {problem}"));
        if let Some(slot) = self.resolve(name, role).map_err(refuse)? {
            return self.permit(&slot, role).map(|()| slot).map_err(|why| refuse(why.into()));
        }
        let own = ["root", "dir", "member", "secret", "secret_file"];
        let known =
            self.task.members.parameters().chain(own).chain(template::NAMES.iter().copied());
        let other_tag = if role == Role::Template { ", or set another tag" } else { "" };
        Err(refuse(format!(
            "is not a parameter or a placeholder (for the text itself, write \
             {open}{open}{name}{close}{close}{other_tag}); {}",
            suggest(name, known)
        )))
    }

    fn resolve(&self, name: &str, role: Role) -> Result<Option<Slot>, String> {
        if name.ends_with("...") {
            return Err("must be a whole argument of a command".into());
        }
        let shared = matches!(role, Role::Helper | Role::Export);
        let own = self.flow.tasks.len();
        Ok(Some(match name.split('.').collect::<Vec<_>>()[..] {
            [name] => match (self.task.members.position(name), name) {
                (Some(parameter), _) => Slot::Parameter(parameter),
                (_, "dir") if shared => Slot::Of { task: own, field: Field::Dir, port: 0 },
                (_, "dir") => Slot::Directory,
                (_, "root") => Slot::Root,
                (_, "member") => Slot::Member,
                (_, "secret") => Slot::Secret,
                (_, "secret_file") => Slot::SecretFile,
                _ if template::NAMES.contains(&name) => Slot::Rank(name.into()),
                _ => return Ok(None),
            },
            ["port", _] if shared => {
                let name = &self.task.name;
                return Err(format!(
                    "is one shard's; here, use {{{name}.port}} or {{{name}.addrs}}"
                ));
            }
            ["port", port] => Slot::Rank(format!("port_{}", self.task.port(Some(port))?)),
            [task, field] => return self.of(task, field, None, shared),
            [task, field, port] => return self.of(task, field, Some(port), shared),
            _ => return Ok(None),
        }))
    }

    fn of(
        &self,
        name: &str,
        field: &str,
        port: Option<&str>,
        own_is_known: bool,
    ) -> Result<Option<Slot>, String> {
        let (index, task) = match self.flow.position(name) {
            Some(index) => (index, &*self.flow.tasks[index]),
            None if name == self.task.name => (self.flow.tasks.len(), self.task),
            None => return Err(format!("refers to {name:?}, which is not in needs or after")),
        };
        let Some(&(_, field)) = FIELDS.iter().find(|(known, _)| *known == field) else {
            let advice = suggest(field, FIELDS.iter().map(|(known, _)| *known));
            return Err(format!("is not something that {name} has; {advice}"));
        };
        let own = index == self.flow.tasks.len();
        let port = match field {
            Field::Dir if own => 0,
            _ if own && !own_is_known => {
                return Err("is not known until every shard has started".into());
            }
            Field::Dir | Field::Dirs if own || self.flow.ancestors(self.task).contains(&index) => 0,
            _ if task.kind != Kind::Service && matches!(field, Field::Dir | Field::Dirs) => {
                return Err(format!("may not be there yet; add {name:?} to after"));
            }
            _ if task.kind != Kind::Service => return Err("is only for services".into()),
            _ if !own && !self.task.needs.contains(&index) => {
                return Err(format!("may not be running; add {name:?} to needs"));
            }
            Field::Host | Field::Hosts => 0,
            _ => task.port(port)?,
        };
        Ok(Some(Slot::Of { task: index, field, port }))
    }

    fn permit(&self, slot: &Slot, role: Role) -> Result<(), &'static str> {
        let service = self.task.kind == Kind::Service;
        match (slot, role) {
            (Slot::Secret, Role::Command | Role::Helper | Role::Path) => Err(
                "would show the secret to every user of the node; put it in env or a template, \
                 or use {secret_file}",
            ),
            (Slot::Rank(name), Role::Template) if service && name == "rank" => Ok(()),
            (Slot::Rank(_) | Slot::Of { field: Field::Local, .. }, Role::Template | Role::Path) => {
                Err("is not known until a rank starts; put it in command or env")
            }
            (Slot::Parameter(_) | Slot::Member | Slot::Root, _) => Ok(()),
            (Slot::Of { field: Field::Dir, .. }, _) => Ok(()),
            (_, Role::Path) => Err("cannot be part of this path"),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(tag: Tag, text: &str) -> String {
        let scanned = tag.scan(text.as_bytes(), |name, _| Ok(Slot::Rank(name.into()))).unwrap();
        let show = |piece| match piece {
            Piece::Literal(bytes) => bytes,
            Piece::Slot(Slot::Rank(name)) => format!("«{name}»").into_bytes(),
            Piece::Slot(_) => unreachable!(),
        };
        String::from_utf8(scanned.pieces.into_iter().flat_map(show).collect()).unwrap()
    }

    #[test]
    fn only_names_in_the_tag_are_placeholders() {
        assert_eq!(
            filled(BRACES, r#"{T} {{T}} ${T} {} {1} {"a":{b.c}} { x }"#),
            r#"«T» {T} ${T} {} {1} {"a":«b.c»} { x }"#
        );
        assert_eq!(filled(Tag(";", ";"), "x = ;a;;b;; {c} ${d};"), "x = «a»«b»; {c} ${d};");
        assert_eq!(filled(Tag("__", "__"), "__a_b__ é"), "«a_b» é");
        assert_eq!(filled(Tag("${", "}"), "${a} {b}"), "«a» {b}");
    }

    #[test]
    fn nothing_but_placeholders_changes() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..12))
                .map(|_| rng.choice(["{", "}", "a", ".", "$", "é", "\r\n"]).unwrap())
                .collect();
            let restored = filled(BRACES, &text).replace('«', "{").replace('»', "}");
            assert!(restored == text || (text.contains("{{a") && text.contains("}}")), "{text}");
        }
    }
}
