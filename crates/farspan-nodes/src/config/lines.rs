//! The syntax shared by `slurm.conf` and `cgroup.conf`: `Key=Value` pairs, comments, continued
//! lines and `Include`. Each value keeps its place, so that it can be blamed and replaced.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::error::{Location, Result, excerpt};
use crate::source::Source;

/// Stops files that include each other many times over without quite looping.
const MOST_INCLUDES: usize = 2_000;
const DEEPEST_INCLUDE: usize = 50;

/// Keys whose line describes one thing, rather than holding independent settings.
const RECORDS: [&str; 5] = ["NodeName", "PartitionName", "NodeSet", "DownNodes", "FrontendName"];

/// `Key=Value`.
#[derive(Clone, Debug)]
pub(crate) struct Pair {
    pub key: String,
    pub value: String,
    pub at: Location,
    /// The value's bytes in its file, quotes included. Empty where the pair was derived from YAML.
    pub span: Range<usize>,
}

impl Pair {
    pub fn derived(key: &str, value: impl ToString, at: &Location) -> Self {
        Self { key: key.to_owned(), value: value.to_string(), at: at.clone(), span: 0..0 }
    }

    pub fn is(&self, key: &str) -> bool {
        self.key.eq_ignore_ascii_case(key)
    }

    /// The value as a comma-separated list.
    pub fn items(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').map(str::trim).filter(|item| !item.is_empty())
    }

    pub fn is_yes(&self) -> bool {
        ["yes", "true", "up", "1"].iter().any(|word| self.value.eq_ignore_ascii_case(word))
    }

    /// The value as a whole number of at most `limit`.
    pub fn number(&self, limit: u64) -> Result<u64> {
        // Slurm takes a K on any number, for 1024.
        let (digits, scale) =
            self.value.strip_suffix(['k', 'K']).map_or((&*self.value, 1), |n| (n, 1024));
        let number = digits.parse::<u64>().ok().and_then(|n| n.checked_mul(scale));
        number
            .filter(|&n| n <= limit)
            .ok_or_else(|| self.invalid(&format!("a whole number up to {limit}")))
    }

    pub fn invalid(&self, expected: &str) -> crate::Error {
        self.at.error(format!("{}={} is not {expected}", self.key, excerpt(&self.value)))
    }
}

/// A logical line; never empty.
#[derive(Clone, Debug)]
pub(crate) struct Line(pub Vec<Pair>);

impl Line {
    pub fn head(&self) -> &Pair {
        &self.0[0]
    }

    pub fn get(&self, key: &str) -> Option<&Pair> {
        self.0.iter().rfind(|pair| pair.is(key))
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Pair { key, value, .. }) in self.0.iter().enumerate() {
            let gap = if index == 0 { "" } else { " " };
            let quote =
                if value.is_empty() || value.contains(char::is_whitespace) { "\"" } else { "" };
            write!(f, "{gap}{key}={quote}{}{quote}", value.replace('#', "\\#"))?;
        }
        Ok(())
    }
}

/// The lines of a file and of all that it includes, in Slurm's reading order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Conf {
    pub lines: Vec<Line>,
    pub sources: Vec<Source>,
}

impl Conf {
    /// Every global setting of `key`. Slurm uses the last.
    pub fn all(&self, key: &'static str) -> impl DoubleEndedIterator<Item = &Pair> {
        let global = |line: &&Line| !RECORDS.iter().any(|record| line.head().is(record));
        self.lines.iter().filter(global).flat_map(|line| &line.0).filter(move |pair| pair.is(key))
    }

    pub fn get(&self, key: &'static str) -> Option<&Pair> {
        self.all(key).next_back()
    }

    /// Appends the lines of `source`. `open` supplies the files that it includes.
    pub fn append(&mut self, source: Source, open: &dyn Fn(&Path) -> Result<Source>) -> Result<()> {
        self.append_within(source, open, &mut Vec::new())
    }

    fn append_within(
        &mut self,
        source: Source,
        open: &dyn Fn(&Path) -> Result<Source>,
        ancestors: &mut Vec<PathBuf>,
    ) -> Result<()> {
        self.sources.push(source.clone());
        ancestors.push(identity(&source.path));
        for logical in logical_lines(&source) {
            let Some(name) = logical.include() else {
                self.lines.push(logical.pairs(&source)?);
                continue;
            };
            let at = source.at(logical.pieces[0].line);
            let cluster =
                self.get("ClusterName").map_or("%c".into(), |name| name.value.to_lowercase());
            let path =
                source.path.parent().unwrap_or(Path::new("")).join(name.replace("%c", &cluster));
            if let Some(first) = ancestors.iter().position(|file| *file == identity(&path)) {
                let cycle = ancestors[first..].iter().chain([&ancestors[first]]);
                let names: Vec<_> = cycle.map(|file| file.to_string_lossy()).collect();
                return Err(
                    at.error(format!("include loop: {}; remove this line", names.join(" -> ")))
                );
            }
            if self.sources.len() >= MOST_INCLUDES || ancestors.len() >= DEEPEST_INCLUDE {
                return Err(at.error(format!(
                    "more than {MOST_INCLUDES} included files, or more than {DEEPEST_INCLUDE} levels of them"
                )));
            }
            self.append_within(open(&path).map_err(|cause| at.error(cause))?, open, ancestors)?;
        }
        ancestors.pop();
        Ok(())
    }
}

/// What two names of one file have in common.
pub(crate) fn identity(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.to_owned())
}

/// Physical lines joined at their backslashes, without comments.
#[derive(Default)]
struct Logical {
    text: String,
    pieces: Vec<Piece>,
}

/// Where part of a [`Logical`] line came from.
struct Piece {
    start: usize,
    offset: usize,
    line: usize,
}

fn logical_lines(source: &Source) -> Vec<Logical> {
    let mut lines = vec![Logical::default()];
    let mut offset = 0;
    for (line, physical) in (1..).zip(source.text.split_inclusive('\n')) {
        let comment = physical.match_indices('#').find(|(at, _)| !physical[..*at].ends_with('\\'));
        let code = physical[..comment.map_or(physical.len(), |(at, _)| at)].trim_end();
        let continued = code.strip_suffix('\\');
        let current = lines.last_mut().expect("starts with one");
        current.pieces.push(Piece { start: current.text.len(), offset, line });
        current.text.push_str(continued.unwrap_or(code));
        if continued.is_none() {
            lines.push(Logical::default());
        }
        offset += physical.len();
    }
    lines.retain(|line| !line.text.trim().is_empty());
    lines
}

impl Logical {
    fn include(&self) -> Option<&str> {
        let (word, name) = self.text.trim().split_once(char::is_whitespace)?;
        word.eq_ignore_ascii_case("include").then(|| name.trim())
    }

    fn piece(&self, index: usize) -> &Piece {
        &self.pieces[self.pieces.partition_point(|piece| piece.start <= index) - 1]
    }

    fn pairs(&self, source: &Source) -> Result<Line> {
        let index = |rest: &str| self.text.len() - rest.len();
        let offset = |index: usize| self.piece(index).offset + index - self.piece(index).start;
        let mut pairs = Vec::new();
        let mut rest = self.text.trim_start();
        while !rest.is_empty() {
            let at = source.at(self.piece(index(rest)).line);
            let is_key = |key: &str| {
                !key.is_empty()
                    && key.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c))
            };
            let Some((key, after)) = rest.split_once('=').filter(|(key, _)| is_key(key.trim_end()))
            else {
                return Err(at.error(format!("expected Key=Value, not '{}'", excerpt(rest))));
            };
            let (key, after) = (key.trim_end(), after.trim_start());
            let (value, length) = match after.strip_prefix('"') {
                Some(quoted) => {
                    let unclosed = || at.error(format!("the quote after {key}= is never closed"));
                    let end = quoted.find('"').ok_or_else(unclosed)?;
                    (&quoted[..end], end + 2)
                }
                None => {
                    let end = after.find(char::is_whitespace).unwrap_or(after.len());
                    (&after[..end], end)
                }
            };
            let start = index(after);
            let span = offset(start)..if length == 0 {
                offset(start)
            } else {
                offset(start + length - 1) + 1
            };
            pairs.push(Pair { key: key.to_owned(), value: value.replace("\\#", "#"), at, span });
            rest = after[length..].trim_start();
        }
        Ok(Line(pairs))
    }
}
