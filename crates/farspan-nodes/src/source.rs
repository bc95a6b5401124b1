//! The text of a file, with what is needed to point into it and to write it back.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::error::{Error, Location, Result};

/// Ten million jobs of accounting output stay below this.
const LARGEST_FILE: u64 = 2 << 30;

/// A decoded file.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    pub path: PathBuf,
    /// Without the byte-order mark.
    pub text: String,
    /// What precedes `text` on disk; `None` if it was recoded, so that an edit would change every line.
    pub prefix: Option<&'static str>,
}

impl Source {
    pub fn new(path: impl Into<PathBuf>, text: impl Into<String>) -> Self {
        Self { path: path.into(), text: text.into(), prefix: Some("") }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display();
        let unreadable = |cause| Error(format!("cannot read {name}: {cause}"));
        let too_large = || Error(format!("{name} is larger than 2 GiB; split it"));
        let file = std::fs::File::open(path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        if size > LARGEST_FILE {
            return Err(too_large());
        }
        let mut bytes = Vec::with_capacity(size as usize);
        if file.take(LARGEST_FILE + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64
            > LARGEST_FILE
        {
            return Err(too_large());
        }
        let mut source = match String::from_utf8(bytes) {
            Ok(text) => match text.strip_prefix('\u{feff}') {
                Some(rest) => Self { prefix: Some("\u{feff}"), ..Self::new(path, rest) },
                None => Self::new(path, text),
            },
            Err(other) => Self {
                prefix: None,
                ..Self::new(path, encoding_rs::UTF_8.decode(other.as_bytes()).0)
            },
        };
        if source.text.contains('\0') {
            return Err(Error(format!(
                "{name} is not text; unpack it if it is compressed, or save it as UTF-8"
            )));
        }
        if !source.text.contains('\n') && source.text.contains('\r') {
            (source.text, source.prefix) = (source.text.replace('\r', "\n"), None);
        }
        Ok(source)
    }

    pub fn at(&self, line: usize) -> Location {
        Location { file: self.path.clone(), line }
    }

    /// The lines with their numbers.
    pub fn lines(&self) -> impl Iterator<Item = (usize, &str)> {
        (1..).zip(self.text.lines())
    }

    /// The line ending that added lines should have.
    pub fn newline(&self) -> &'static str {
        if self.text.contains("\r\n") { "\r\n" } else { "\n" }
    }
}
