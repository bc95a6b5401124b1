//! Gives placeholders their values for one member or shard.

use std::path::{Path, PathBuf};

use farspan_launch::{Error, Result, template};

use crate::engine::Shard;
use crate::flow::Flow;
use crate::task::{Kind, Task};
use crate::text::{Field, Piece, Slot, Text};

/// All that placeholders can stand for.
#[derive(Clone, Copy)]
pub struct Filler<'a> {
    pub flow: &'a Flow,
    pub task: &'a Task,
    /// The member or, for a service's files, the shard.
    pub member: usize,
    /// The shards of each service that has started.
    pub shards: &'a [Vec<Shard>],
    pub secret: &'a str,
}

/// The name under which agents know a service's address on their own node.
pub fn local_name(task: usize, port: usize) -> String {
    format!("local_{task}_{port}")
}

fn show(path: PathBuf) -> String {
    path.display().to_string()
}

pub fn escape(text: &str) -> String {
    template::escape(text.as_ref()).display().to_string()
}

impl<'a> Filler<'a> {
    /// Enough for paths, before anything runs.
    pub fn early(flow: &'a Flow, task: &'a Task, member: usize) -> Self {
        Self { flow, task, member, shards: &[], secret: "" }
    }

    /// The directory of the member or the shard.
    pub fn directory(&self) -> PathBuf {
        let directory = self.flow.directory.join(self.task.member_name(self.member));
        match self.task.kind {
            Kind::Service => directory.join(self.member.to_string()),
            _ => directory,
        }
    }

    fn values(&self, slot: &Slot) -> Vec<String> {
        vec![match *slot {
            Slot::Parameter(parameter) => self.task.members.value(self.member, parameter).into(),
            Slot::Member | Slot::Rank(_) => self.member.to_string(),
            Slot::Root => show(self.flow.root.clone()),
            Slot::Directory => show(self.directory()),
            Slot::Secret => self.secret.into(),
            Slot::SecretFile => show(crate::directory::secret_file(&self.flow.directory)),
            Slot::Of { task, field, port } => return self.of(task, field, port),
        }]
    }

    fn of(&self, index: usize, field: Field, port: usize) -> Vec<String> {
        let task = &*self.flow.tasks[index];
        let shards = self.shards.get(index).map_or(&[][..], Vec::as_slice);
        let most =
            if matches!(field, Field::Addr | Field::Host | Field::Port) { 1 } else { usize::MAX };
        let each = |value: &dyn Fn(&Shard) -> String| shards.iter().take(most).map(value).collect();
        match field {
            Field::Dir => vec![show(self.flow.directory.join(&task.name))],
            Field::Dirs => (0..shards.len().max(task.members.count()))
                .map(|member| show(Self { task, member, ..*self }.directory()))
                .collect(),
            Field::Addr | Field::Addrs | Field::Local => each(&|shard| shard.endpoint(port)),
            Field::Host | Field::Hosts => each(&|shard| shard.address.clone()),
            Field::Port | Field::Ports => each(&|shard| shard.ports[port].to_string()),
        }
    }

    /// The text with every placeholder filled in.
    pub fn bytes(&self, text: &Text) -> Vec<u8> {
        let mut bytes = Vec::new();
        for piece in &text.pieces {
            match piece {
                Piece::Literal(literal) => bytes.extend_from_slice(literal),
                Piece::Slot(slot) => bytes.extend(self.values(slot).join(",").bytes()),
            }
        }
        bytes
    }

    /// A path, taken from the flow's root if it is relative.
    pub fn path(&self, text: &Text) -> PathBuf {
        self.flow.root.join(&*String::from_utf8_lossy(&self.bytes(text))).components().collect()
    }

    /// A template in which only what differs between ranks is left for their agents to fill in.
    pub fn for_agents(&self, text: &Text) -> Result<String> {
        let (mut result, mut literal, mut left) = (String::new(), String::new(), 0);
        for piece in &text.pieces {
            let name = match piece {
                Piece::Literal(bytes) => {
                    literal += &String::from_utf8_lossy(bytes);
                    continue;
                }
                Piece::Slot(Slot::Rank(name)) => name.clone(),
                &Piece::Slot(Slot::Of { task, field: Field::Local, port }) => {
                    local_name(task, port)
                }
                Piece::Slot(Slot::Directory) if self.task.kind == Kind::Service => {
                    literal += &show(self.flow.directory.join(&self.task.name).join(""));
                    "rank".into()
                }
                Piece::Slot(slot) => {
                    literal += &self.values(slot).join(",");
                    continue;
                }
            };
            result += &format!("{}{{{name}}}", escape(&std::mem::take(&mut literal)));
            left += 1;
        }
        result += &escape(&literal);
        if left > 0 && template::used(result.as_ref()).len() != left {
            return Err(Error::usage(
                "a value that ends in $ or { stands right before a rank's placeholder, such as \
                 {rank}, and would hide it; put something between them",
            ));
        }
        Ok(result)
    }

    /// The program of a command, if that is a relative path to something of the flow's root
    /// rather than to one of the task's own files.
    pub fn program(&self, command: &[Text]) -> Option<PathBuf> {
        let word = String::from_utf8(self.bytes(command.first()?)).ok()?;
        let first = Path::new(&word).iter().find(|part| *part != ".")?;
        let own = crate::files::names(self).any(|name| name == first);
        let relative = word.contains('/') && !word.starts_with('/');
        (relative && !own && self.task.texts.chdir.is_none()).then(|| self.path(&command[0]))
    }

    /// The arguments of a command, as templates for agents.
    pub fn arguments(&self, command: &[Text]) -> Result<Vec<String>> {
        let mut words = Vec::new();
        for text in command {
            match text.slots().next() {
                Some(slot @ Slot::Of { field, .. }) if text.spread && *field != Field::Local => {
                    words.extend(self.values(slot).iter().map(|value| escape(value)));
                }
                _ => words.push(self.for_agents(text)?),
            }
        }
        if self.program(command).is_some() {
            let root = escape(&show(self.flow.root.clone()));
            words[0] = format!("{root}/{}", words[0].trim_start_matches("./"));
        }
        Ok(words)
    }
}
