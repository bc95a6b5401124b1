//! The manual's links lead somewhere, and the messages that it quotes are real.

use std::path::Path;

use farspan_testkit::{manual, repository};

/// All Rust beneath `directory` up to each file's tests, with long strings joined up again.
fn source(directory: &Path) -> String {
    let read = |entry: std::io::Result<std::fs::DirEntry>| match entry.unwrap().path() {
        path if path.file_stem().is_some_and(|stem| stem == "tests") => String::new(),
        path if path.is_dir() => source(&path),
        path if path.extension().is_some_and(|extension| extension == "rs") => {
            let text = std::fs::read_to_string(path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let code: String = code.split("\\\n").map(str::trim_start).collect();
            code.lines().filter(|line| !line.trim_start().starts_with("//")).collect()
        }
        _ => String::new(),
    };
    std::fs::read_dir(directory).unwrap().map(read).collect()
}

#[test]
fn each_message_in_troubleshooting_is_one_that_farspan_has() {
    let (source, page) =
        (source(&repository().join("crates")), manual::page("docs/troubleshooting.md"));
    let cells = page.text.lines().filter_map(|row| row.strip_prefix("| `")?.split_once("` |"));
    let messages: Vec<&str> = cells.flat_map(|(cell, _)| cell.split("`, `")).collect();
    assert!(messages.len() > 30);
    // An ellipsis stands for what varies.
    let pieces = messages.iter().flat_map(|message| message.split('…'));
    let pieces = pieces.map(|piece| piece.trim_matches([' ', ':', ',', ';']));
    assert_eq!(pieces.filter(|piece| !source.contains(piece)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_and_every_page_is_listed() {
    let anchor = |heading: &str| {
        let kept = |c: &char| c.is_alphanumeric() || " -_".contains(*c);
        heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .chars()
            .filter(kept)
            .collect::<String>()
            .replace(' ', "-")
    };
    let readme = manual::page("README.md").text;
    for page in manual::pages() {
        assert!(
            page.name == "README.md" || readme.contains(&page.name),
            "{} is not listed",
            page.name
        );
        let (prose, own) = (page.prose(), repository().join(&page.name));
        let links = prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() { own.clone() } else { own.with_file_name(file) };
            let has_heading = || {
                let text = std::fs::read_to_string(&file).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(
                file.exists() && (heading.is_empty() || has_heading()),
                "{}: {link}",
                page.name
            );
        }
    }
}
