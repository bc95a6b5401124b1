//! One service, step or ensemble, read from its keys.

use std::path::Path;
use std::time::Duration;

use farspan_launch::settings::suggest;
use farspan_launch::{Mpi, Result};
use farspan_plan::{Shape, Sharing, time};

use crate::files::Template;
use crate::flow::Flow;
use crate::members::{Members, is_identifier};
use crate::request::{self, SHAPE_KEYS};
use crate::text::{BRACES, Role, Scope, Tag, Text};
use crate::value::{Data, Keys, Place, Value};

const COMMON_KEYS: &[&str] = &[
    "command",
    "needs",
    "after",
    "env",
    "copy",
    "link",
    "templates",
    "tag",
    "ports",
    "overlap",
    "persistent",
    "mpi",
];
const READY_TIMEOUT: Duration = Duration::from_secs(60);
const MOST_PORTS: usize = 64;

/// The kinds of task.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Kind {
    /// Runs for as long as others need it.
    Service,
    /// Runs once.
    #[default]
    Step,
    /// Runs once for each member.
    Ensemble,
}

impl Kind {
    const ALL: [Self; 3] = [Self::Service, Self::Step, Self::Ensemble];

    /// Its word in a file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Service => "service",
            Self::Step => "step",
            Self::Ensemble => "ensemble",
        }
    }

    /// The kind that has this word.
    pub fn named(word: &str, place: &Place) -> Result<Self> {
        Self::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(word)).ok_or_else(|| {
            let advice = suggest(word, Self::ALL.into_iter().map(Self::name));
            place.error(format!("{word:?} is not a kind of task; {advice}"))
        })
    }

    pub(crate) fn keys<'a>(self, name: &str, table: &'a Value) -> Result<Keys<'a>> {
        let own: &[&str] = match self {
            Self::Service => &["ready", "setup", "export"],
            Self::Step => &["retries", "chdir"],
            Self::Ensemble => &["retries", "chdir", "grid", "zip", "replicas"],
        };
        Keys::of(table, &format!("{} {name}", self.name()), &[COMMON_KEYS, own, SHAPE_KEYS])
    }
}

/// What must hold of a service before its dependants start.
#[derive(Debug, Default)]
pub(crate) struct Ready {
    pub port: Option<usize>,
    pub log: Option<String>,
    pub command: Vec<Text>,
    pub timeout: Duration,
}

/// The parts of a task that have placeholders.
#[derive(Debug, Default)]
pub(crate) struct Texts {
    pub command: Vec<Text>,
    pub env: Vec<(String, Text)>,
    pub export: Vec<(String, Text)>,
    pub chdir: Option<Text>,
    pub copy: Vec<(Text, Place)>,
    pub link: Vec<(Text, Place)>,
    pub templates: Vec<Template>,
    pub ready: Ready,
    pub setup: Vec<Text>,
}

/// A service, a step or an ensemble.
#[derive(Debug)]
pub struct Task {
    /// Which of those it is.
    pub kind: Kind,
    /// Its name, which is also its directory's.
    pub name: String,
    /// Its command, as written.
    pub words: Vec<String>,
    /// The ranks of the service, the step or each member.
    pub shape: Shape,
    /// Its members.
    pub members: Members,
    /// The services that it needs, by their positions in the flow.
    pub needs: Vec<usize>,
    /// The steps and ensembles that must have succeeded first.
    pub after: Vec<usize>,
    /// The names of the free ports that each rank gets.
    pub ports: Vec<String>,
    pub(crate) place: Place,
    pub(crate) sharing: Sharing,
    pub(crate) mpi: Mpi,
    pub(crate) hosts: Vec<String>,
    pub(crate) time: Option<Duration>,
    pub(crate) retries: u32,
    pub(crate) persistent: bool,
    pub(crate) texts: Texts,
}

impl Task {
    /// Reads the task that is to come next in `flow`.
    pub(crate) fn read(flow: &Flow, kind: Kind, name: &str, table: &Value) -> Result<Self> {
        let place = table.place.clone();
        if !is_identifier(name) || name.len() > 100 || name == "port" {
            return Err(place.error(format!(
                "{name:?} cannot be a name; use up to 100 letters, digits, _ and -, \
                 start with a letter, and avoid \"port\""
            )));
        }
        if flow.position(name).is_some() {
            return Err(place.error(format!("the name {name:?} is taken")));
        }
        let keys = kind.keys(name, table)?;
        let mut shape = request::shape(&keys)?;
        if shape.ranks_per_node.is_none() {
            shape.ranks = shape.ranks.or(shape.nodes).or(Some(1));
        }
        shape.check().map_err(|problem| place.error(problem))?;
        let mut task = Self {
            kind,
            name: name.into(),
            words: keys.texts("command")?,
            shape,
            members: match kind {
                Kind::Ensemble => Members::read(&keys, &place)?,
                _ => Members::default(),
            },
            needs: dependencies(flow, &keys, "needs")?,
            after: dependencies(flow, &keys, "after")?,
            ports: keys.texts("ports")?,
            sharing: if keys.flag("overlap")? { Sharing::Overlap } else { Sharing::Disjoint },
            mpi: keys.parse("mpi")?.unwrap_or_default(),
            hosts: request::hosts(&keys)?.into_iter().map(|host| host.name).collect(),
            time: keys.time_limit()?,
            retries: keys.count("retries")?.unwrap_or(0),
            persistent: keys.flag("persistent")?,
            texts: Texts::default(),
            place,
        };
        if task.words.is_empty() {
            return Err(task.error("there is no command"));
        }
        if task.ports.len() > MOST_PORTS {
            return Err(task.error(format!("the limit on ports is {MOST_PORTS}")));
        }
        task.texts = Texts::read(&Scope { flow, task: &task }, &keys)?;
        Ok(task)
    }

    pub(crate) fn error(&self, problem: impl std::fmt::Display) -> farspan_launch::Error {
        self.place.error(format!("{} {}: {problem}", self.kind.name(), self.name))
    }

    /// The number of the port with this name, or of the first.
    pub(crate) fn port(&self, name: Option<&str>) -> Result<usize, String> {
        match name {
            _ if self.ports.is_empty() => {
                Err(format!("needs {} to have ports, such as ports = [\"main\"]", self.name))
            }
            None => Ok(0),
            Some(name) => self.ports.iter().position(|known| known == name).ok_or_else(|| {
                let advice = suggest(name, self.ports.iter().map(String::as_str));
                format!("is not one of the ports of {}; {advice}", self.name)
            }),
        }
    }

    /// A member's name, which is also the path of its directory within the flow's.
    pub fn member_name(&self, member: usize) -> String {
        match self.kind {
            Kind::Ensemble => format!("{}/{}", self.name, self.members.name(member)),
            _ => self.name.clone(),
        }
    }
}

fn dependencies(flow: &Flow, keys: &Keys, key: &str) -> Result<Vec<usize>> {
    let find = |item: &Value| {
        let name = item.text(key)?;
        let known = flow.tasks.iter().map(|task| task.name.as_str());
        let index = flow.position(name).ok_or_else(|| crate::flow::unknown(item, name, known))?;
        match (flow.tasks[index].kind, key) {
            (Kind::Service, "after") => {
                Err(item.place.error(format!("{name} is a service, so it belongs in needs")))
            }
            (Kind::Step | Kind::Ensemble, "needs") => {
                Err(item.place.error(format!("{name} is not a service, so it belongs in after")))
            }
            _ => Ok(index),
        }
    };
    keys.items(key).iter().map(find).collect()
}

fn command(scope: &Scope, keys: &Keys, key: &str, role: Role) -> Result<Vec<Text>> {
    if let Some(Value { data: Data::Text(line), place }) = keys.get(key)
        && line.contains(char::is_whitespace)
    {
        return Err(place.error(format!(
            "no shell reads {key}, so write it as a list of words, such as [\"./sim\", \"-v\"]"
        )));
    }
    keys.items(key).iter().map(|word| scope.text(word, key, role)).collect()
}

fn variables(scope: &Scope, keys: &Keys, key: &str, role: Role) -> Result<Vec<(String, Text)>> {
    let variable = |(name, value): &(String, Value)| {
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(value.place.error(format!("{name:?} cannot be a variable's name")));
        }
        Ok((name.clone(), scope.text(value, name, role)?))
    };
    keys.entries(key)?.iter().map(variable).collect()
}

impl Texts {
    fn read(scope: &Scope, keys: &Keys) -> Result<Self> {
        let paths = |key: &str| -> Result<Vec<_>> {
            let path = |item: &Value| Ok((scope.text(item, key, Role::Path)?, item.place.clone()));
            keys.items(key).iter().map(path).collect()
        };
        let marks = keys.texts("tag")?;
        let tag = match (&marks[..], keys.get("tag")) {
            (_, None) => BRACES,
            ([both], _) if !both.is_empty() => Tag(both, both),
            ([open, close], _) if !open.is_empty() && !close.is_empty() => Tag(open, close),
            (_, Some(value)) => {
                return Err(value.place.error("write tag like \";\" or [\"<<\", \">>\"]"));
            }
        };
        let template = |item: &Value| {
            Template::read(scope, Path::new(item.text("templates")?), tag, &item.place)
        };
        Ok(Self {
            command: command(scope, keys, "command", Role::Command)?,
            env: variables(scope, keys, "env", Role::Variable)?,
            export: variables(scope, keys, "export", Role::Export)?,
            chdir: paths("chdir")?.pop().map(|(text, _)| text),
            copy: paths("copy")?,
            link: paths("link")?,
            templates: keys.items("templates").iter().map(template).collect::<Result<_>>()?,
            ready: Ready::read(scope, keys.get("ready"))?,
            setup: command(scope, keys, "setup", Role::Helper)?,
        })
    }
}

impl Ready {
    fn read(scope: &Scope, table: Option<&Value>) -> Result<Self> {
        let mut ready = Self { timeout: READY_TIMEOUT, ..Self::default() };
        if let Some(table) = table {
            let keys = Keys::of(table, "ready", &[&["port", "log", "command", "timeout"]])?;
            let port =
                |name: &str| scope.task.port(Some(name)).map_err(|why| format!("{name:?} {why}"));
            ready = Self {
                port: keys.read("port", port)?,
                log: keys.parse("log")?,
                command: command(scope, &keys, "command", Role::Helper)?,
                timeout: keys.read("timeout", time::parse_timeout)?.unwrap_or(READY_TIMEOUT),
            };
        }
        if ready.port.is_none() && ready.log.is_none() && ready.command.is_empty() {
            ready.port = scope.task.port(None).ok();
        }
        Ok(ready)
    }
}
