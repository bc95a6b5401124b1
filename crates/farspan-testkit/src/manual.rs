//! The README and the pages under `docs`, for tests of what they say.

use crate::repository;

/// One Markdown file.
#[derive(Debug)]
pub struct Page {
    /// Its path in the repository.
    pub name: String,
    /// Its text.
    pub text: String,
}

/// The page at this path in the repository.
pub fn page(name: &str) -> Page {
    Page { name: name.into(), text: std::fs::read_to_string(repository().join(name)).unwrap() }
}

/// Every page.
pub fn pages() -> Vec<Page> {
    let files = std::fs::read_dir(repository().join("docs")).unwrap();
    let names = files.map(|file| format!("docs/{}", file.unwrap().file_name().display()));
    names
        .filter(|name| name.ends_with(".md"))
        .chain(["README.md".into()])
        .map(|name| page(&name))
        .collect()
}

impl Page {
    /// Its fenced blocks in one language.
    pub fn blocks(&self, language: &str) -> Vec<&str> {
        let blocks = self.text.split("```").skip(1).step_by(2);
        blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
    }

    /// Its text outside fenced blocks.
    pub fn prose(&self) -> String {
        self.text.split("```").step_by(2).collect()
    }

    /// What it has between single backticks, each on one line.
    pub fn spans(&self) -> Vec<String> {
        self.prose().split('`').skip(1).step_by(2).map(|span| span.replace('\n', " ")).collect()
    }
}
