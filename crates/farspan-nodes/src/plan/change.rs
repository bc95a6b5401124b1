//! Planned file contents: shown as a diff, or saved.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::NamedTempFile;

use crate::config::lines::identity;
use crate::error::{Error, Result};
use crate::source::Source;

/// New contents for one file.
#[derive(Debug, Serialize)]
pub struct FileChange {
    /// The file.
    pub path: PathBuf,
    /// What it holds now; `None` if it does not exist.
    pub before: Option<String>,
    /// What it should hold.
    pub after: String,
}

impl FileChange {
    /// The changes that would put `planned` on disk. Files that already match are left out.
    pub(super) fn towards(planned: &[Source]) -> Result<Vec<Self>> {
        let mut changes = Vec::new();
        for Source { path, text, .. } in planned {
            let present = path.exists().then(|| Source::read(path)).transpose()?;
            if present.as_ref().is_some_and(|present| present.text == *text) {
                continue;
            }
            let Some(prefix) = present.as_ref().map_or(Some(""), |present| present.prefix) else {
                return Err(Error(format!(
                    "{} is not UTF-8 with LF or CRLF line ends, and an edit would garble it; convert it first",
                    path.display()
                )));
            };
            let before = present.map(|present| format!("{prefix}{}", present.text));
            changes.push(Self { path: path.clone(), before, after: format!("{prefix}{text}") });
        }
        Ok(changes)
    }

    /// A unified diff, for `patch -p0`.
    pub fn diff(&self) -> String {
        let name = self.path.to_string_lossy();
        let name =
            if name.contains(char::is_whitespace) { format!("{name:?}") } else { name.into() };
        let old_name = if self.before.is_some() { &name } else { "/dev/null" };
        let diff = similar::TextDiff::from_lines(self.before.as_deref().unwrap_or(""), &self.after);
        diff.unified_diff().header(old_name, &name).to_string()
    }

    /// Writes the new contents beside `target`, with its owner and mode.
    fn stage(&self, target: &Path) -> io::Result<NamedTempFile> {
        let directory = target.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(directory)?;
        let mut staged = NamedTempFile::new_in(directory)?;
        staged.write_all(self.after.as_bytes())?;
        let mode = match fs::metadata(target) {
            Ok(present) => {
                fchown(staged.as_file(), Some(present.uid()), Some(present.gid()))?;
                present.mode()
            }
            Err(_) if self.after.starts_with("#!") => 0o755,
            Err(_) => 0o644,
        };
        staged.as_file().set_permissions(Permissions::from_mode(mode))?;
        staged.as_file().sync_all()?;
        Ok(staged)
    }
}

/// Saves all of `changes`, or, if one cannot be written, none. Existing files need `overwrite`.
pub fn save(changes: &[FileChange], overwrite: bool) -> Result<()> {
    if let Some(change) = changes.iter().find(|change| change.before.is_some() && !overwrite) {
        return Err(Error(format!(
            "{} exists and differs, so nothing was written; pass --write to replace it, or choose another --out",
            change.path.display()
        )));
    }
    let failed = |change: &FileChange, cause| {
        Error(format!("cannot write {}: {cause}", change.path.display()))
    };
    let mut staged = Vec::new();
    for change in changes {
        let target = identity(&change.path); // through symbolic links
        staged.push((
            change,
            change.stage(&target).map_err(|cause| failed(change, cause))?,
            target,
        ));
    }
    for (change, file, target) in staged {
        file.persist(target).map_err(|cause| failed(change, cause.error))?;
    }
    Ok(())
}
