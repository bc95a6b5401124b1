//! A site's and a user's defaults. [`SETTINGS`] defines each one, for reading and for help.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use farspan_plan::{Request, time};
use serde::{Deserialize, Serialize};
use toml::de::{DeTable, DeValue};

use crate::error::plain;
use crate::{Error, Result};

/// The values of all settings.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// Defaults for a request: account, partition, quality of service, constraint and flags.
    pub request: Request,
    /// The scheduler to use, in place of the one detected.
    pub scheduler: Option<String>,
    /// The starter to use, in place of the scheduler's own.
    pub starter: Option<String>,
    /// Flags for the starter.
    pub starter_args: Vec<String>,
    /// The ports that a coordinator or an agent may listen on; 0 is any.
    pub ports: RangeInclusive<u16>,
    /// How long agents have to report.
    pub start_timeout: Duration,
    /// How long to wait in the scheduler's queue.
    pub queue_timeout: Option<Duration>,
    /// The time between SIGTERM and SIGKILL.
    pub grace: Duration,
    /// Where records are kept.
    #[serde(skip)]
    pub state_dir: PathBuf,
    /// Each setting that was given, with its value and where that came from.
    #[serde(skip)]
    pub given: Vec<(&'static str, String, String)>,
}

/// One setting.
pub struct Setting {
    /// Its key in a file. In capitals after `FARSPAN_`, it is also its variable.
    pub name: &'static str,
    /// What it does.
    pub help: &'static str,
    apply: Apply,
}

enum Apply {
    Text(fn(&mut Settings, &str) -> Result<(), String>),
    /// A list adds to what came before it.
    List(fn(&mut Settings) -> &mut Vec<String>),
}

fn set<T>(place: &mut T, value: Result<T, String>) -> Result<(), String> {
    value.map(|value| *place = value)
}

fn name(text: &str) -> Result<Option<String>, String> {
    Ok(Some(text.to_string()).filter(|text| !text.is_empty()))
}

fn timeout(text: &str) -> Result<Duration, String> {
    time::parse_timeout(text).map_err(|error| error.to_string())
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range =
        first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
    range
        .filter(|range| !range.is_empty())
        .ok_or(format!("{text:?} is not a range of ports such as \"60000-60100\""))
}

fn directory(text: &str) -> Result<PathBuf, String> {
    let path = text.strip_prefix("~/").map_or(text.into(), |rest| home().join(rest));
    Some(path)
        .filter(|path| path.is_absolute())
        .ok_or(format!("{text:?} should start with / or ~/"))
}

/// Every setting.
#[rustfmt::skip]
pub const SETTINGS: &[Setting] = &[
    Setting { name: "account", help: "Account or project to charge",
              apply: Apply::Text(|all, text| set(&mut all.request.account, name(text))) },
    Setting { name: "partition", help: "Partition or queue",
              apply: Apply::Text(|all, text| set(&mut all.request.partition, name(text))) },
    Setting { name: "qos", help: "Quality of service",
              apply: Apply::Text(|all, text| set(&mut all.request.qos, name(text))) },
    Setting { name: "constraint", help: "Features that nodes must have",
              apply: Apply::Text(|all, text| set(&mut all.request.constraint, name(text))) },
    Setting { name: "scheduler", help: "Scheduler to use in place of the one detected",
              apply: Apply::Text(|all, text| set(&mut all.scheduler, name(text))) },
    Setting { name: "scheduler_args", help: "List of flags for every request to the scheduler",
              apply: Apply::List(|all| &mut all.request.scheduler_args) },
    Setting { name: "starter", help: "Starter to use in place of the scheduler's own",
              apply: Apply::Text(|all, text| set(&mut all.starter, name(text))) },
    Setting { name: "starter_args", help: "List of flags for the starter",
              apply: Apply::List(|all| &mut all.starter_args) },
    Setting { name: "ports", help: "Ports on which agents may call the coordinator and each other, such as \"60000-60100\" (default: any)",
              apply: Apply::Text(|all, text| set(&mut all.ports, ports(text))) },
    Setting { name: "start_timeout", help: "How long agents have to report (default: 60s)",
              apply: Apply::Text(|all, text| set(&mut all.start_timeout, timeout(text))) },
    Setting { name: "queue_timeout", help: "How long `run` and `pool` wait in the queue (default: no limit)",
              apply: Apply::Text(|all, text| set(&mut all.queue_timeout, timeout(text).map(Some))) },
    Setting { name: "grace", help: "Time between SIGTERM and SIGKILL when Farspan stops a step (default: 5s)",
              apply: Apply::Text(|all, text| set(&mut all.grace, timeout(text))) },
    Setting { name: "state_dir", help: "Directory for records, which all nodes should share (default: ~/.local/state/farspan)",
              apply: Apply::Text(|all, text| set(&mut all.state_dir, directory(text))) },
];

fn home() -> PathBuf {
    std::env::home_dir().unwrap_or("/".into())
}

fn xdg(variable: &str, default: &str) -> PathBuf {
    let chosen = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    chosen.unwrap_or_else(|| home().join(default)).join("farspan")
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            request: Request::default(),
            scheduler: None,
            starter: None,
            starter_args: Vec::new(),
            ports: 0..=0,
            start_timeout: Duration::from_secs(60),
            queue_timeout: None,
            grace: Duration::from_secs(5),
            state_dir: xdg("XDG_STATE_HOME", ".local/state"),
            given: Vec::new(),
        }
    }
}

impl Settings {
    /// The site's file, the user's, the one that `FARSPAN_CONFIG` names, and then variables.
    pub fn load() -> Result<Self> {
        let mut settings = Self::default();
        let usual = [PathBuf::from("/etc/farspan"), xdg("XDG_CONFIG_HOME", ".config")]
            .map(|dir| dir.join("config.toml"));
        let named =
            std::env::var_os("FARSPAN_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from);
        for path in usual.into_iter().filter(|path| path.exists()).chain(named) {
            let text = std::fs::read_to_string(&path);
            let text = text.map_err(|error| {
                Error::usage(format!("cannot read {}: {}", path.display(), plain(error)))
            })?;
            settings.read(&text, &path)?;
        }
        for setting in SETTINGS {
            let variable = format!("FARSPAN_{}", setting.name.to_ascii_uppercase());
            let Ok(text) = std::env::var(&variable) else { continue };
            let words = match setting.apply {
                Apply::Text(_) => vec![text],
                Apply::List(_) => text.split_whitespace().map(String::from).collect(),
            };
            settings.apply(setting, words, variable)?;
        }
        Ok(settings)
    }

    fn read(&mut self, text: &str, path: &Path) -> Result<()> {
        let table = DeTable::parse(text).map_err(|error| {
            Error::usage(format!("{}: {}", path.display(), error.to_string().trim_end()))
        })?;
        for (key, value) in table.get_ref() {
            let place = format!(
                "{}, line {}",
                path.display(),
                text[..key.span().start].matches('\n').count() + 1
            );
            let name = key.get_ref().to_ascii_lowercase().replace('-', "_");
            let Some(setting) = SETTINGS.iter().find(|setting| setting.name == name) else {
                let names = SETTINGS.iter().map(|setting| setting.name);
                return Err(Error::usage(format!(
                    "{place}: {:?} is not a setting; {}",
                    key.get_ref(),
                    suggest(&name, names)
                )));
            };
            let word = |value: &DeValue| {
                value
                    .as_str()
                    .or(value.as_integer().map(|number| number.as_str()))
                    .map(String::from)
            };
            let words = match (&setting.apply, value.get_ref()) {
                (Apply::List(_), DeValue::Array(items)) => {
                    items.iter().map(|item| word(item.get_ref())).collect()
                }
                (Apply::List(_), _) => None,
                (Apply::Text(_), value) => word(value).map(|word| vec![word]),
            };
            let form = if matches!(setting.apply, Apply::List(_)) {
                "a list of strings, such as [\"--flag\"]"
            } else {
                "a string"
            };
            self.apply(
                setting,
                words.ok_or(Error::usage(format!("{place}: {name} should be {form}")))?,
                place,
            )?;
        }
        Ok(())
    }

    fn apply(&mut self, setting: &Setting, words: Vec<String>, place: String) -> Result<()> {
        let text = words.join(" ");
        match setting.apply {
            Apply::Text(apply) => {
                apply(self, &text).map_err(|problem| Error::usage(format!("{place}: {problem}")))?
            }
            Apply::List(list) => list(self).extend(words),
        }
        self.given.push((setting.name, text, place));
        Ok(())
    }

    /// A request with the defaults filled in.
    pub fn complete(&self, request: &Request) -> Request {
        let defaults = self.request.clone();
        let request = request.clone();
        Request {
            account: request.account.or(defaults.account),
            partition: request.partition.or(defaults.partition),
            qos: request.qos.or(defaults.qos),
            constraint: request.constraint.or(defaults.constraint),
            scheduler_args: [defaults.scheduler_args, request.scheduler_args].concat(),
            ..request
        }
    }
}

/// "did you mean X?" for a near miss, and otherwise all that is accepted.
pub fn suggest<'a>(wrong: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    let nearest = known
        .clone()
        .map(|name| (strsim::jaro_winkler(wrong, name), name))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest.filter(|(likeness, _)| *likeness > 0.8) {
        Some((_, name)) => format!("did you mean {name:?}?"),
        None => format!("the choices are {}", known.collect::<Vec<_>>().join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Settings> {
        let mut settings = Settings::default();
        settings.read(text, Path::new("site.toml")).map(|()| settings)
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let settings = read("\u{feff}Account = 'a1'\r\n\r\nstart-timeout = 90\r\nports = \"7-9\"\r\nstarter_args = ['-v']\r\n").unwrap();
        assert_eq!(settings.request.account.unwrap(), "a1");
        assert_eq!(
            (settings.start_timeout.as_secs(), settings.ports, settings.starter_args),
            (90, 7..=9, vec!["-v".into()])
        );
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, words) in [
            (
                "qos = 'a'\npartion = 'gpu'",
                "site.toml, line 2: \"partion\" is not a setting; did you mean \"partition\"?",
            ),
            ("ports = '9-7'", "line 1: \"9-7\" is not a range"),
            ("starter_args = '-v'", "should be a list"),
            ("\ngrace = soon", "line 2"),
        ] {
            let message = read(text).unwrap_err().message;
            assert!(message.contains(words), "{message}");
        }
    }
}
