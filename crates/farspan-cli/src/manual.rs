//! `farspan completions` and `farspan man`, which are made from the argument definitions.

use std::path::PathBuf;

use clap::{Args, CommandFactory};
use clap_complete::Shell;
use farspan_launch::Context;

use crate::{Cli, Done, words};

#[derive(Args)]
pub struct CompletionsArgs {
    /// The shell that is to read it
    shell: Shell,
}

#[derive(Args)]
pub struct ManArgs {
    /// Where to put them, such as ~/.local/share/man/man1
    directory: PathBuf,
}

pub fn completions(args: &CompletionsArgs) -> Done {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "farspan", &mut script);
    words::print(&String::from_utf8_lossy(&script))
}

pub fn man(ManArgs { directory }: &ManArgs) -> Done {
    let written = std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), directory));
    Ok(written.cannot(|| format!("write man pages in {}", directory.display()))?)
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use clap::error::ErrorKind;
    use farspan_testkit::manual;

    use super::*;

    /// The words of each `farspan` command in a line for a shell.
    fn commands(line: &str) -> impl Iterator<Item = Vec<String>> {
        let starts = line.match_indices("farspan ").map(|(at, _)| at);
        let is_command = move |at: &usize| {
            let before = &line[..*at];
            let ends = |ends: &[&str]| ends.iter().any(|end| before.trim_end().ends_with(end));
            before.trim().is_empty()
                || ends(&[";", "(", "&&", "--", "release/"])
                || (before.contains('=') && before.ends_with(' '))
        };
        starts.filter(is_command).map(move |at| {
            let end =
                [";", ")", "`", " #", " |", " \\|", " >", " &&"].map(|end| line[at..].find(end));
            let command =
                &line[at..at + end.into_iter().flatten().min().unwrap_or(line.len() - at)];
            let words = shlex::split(command).unwrap_or_else(|| panic!("unbalanced: {line}"));
            words.into_iter().map(|word| if word == "N" { "1".into() } else { word }).collect()
        })
    }

    #[test]
    fn every_command_in_the_manual_is_one_that_farspan_takes() {
        let mut checked = 0;
        for page in manual::pages() {
            let blocks = [page.blocks("sh"), page.blocks("text")].concat();
            let whole = blocks.iter().flat_map(|block| block.lines()).map(|line| (line, true));
            let spans = page.spans();
            for (line, whole) in whole.chain(spans.iter().map(|span| (span.as_str(), false))) {
                // Some are for Farspan's own use, and one message starts like a command.
                let other =
                    |words: &Vec<String>| ["agent", "guard", "hold", "is"].contains(&&*words[1]);
                for words in commands(line).filter(|words| words.len() > 1 && !other(words)) {
                    checked += 1;
                    let Err(error) = Cli::try_parse_from(&words) else { continue };
                    // A sentence may name a command or a flag without what follows it.
                    let unfinished = error.to_string().contains("a value is required")
                        || error.kind() == ErrorKind::MissingRequiredArgument
                        || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand;
                    let help =
                        matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion);
                    assert!(help || (unfinished && !whole), "{}: {line}\n{error}", page.name);
                }
            }
        }
        assert!(checked > 100, "only {checked} commands were found");
    }

    #[test]
    fn a_command_is_described_alike_in_the_list_and_in_its_own_help() {
        let (listed, mut built) = (Cli::command(), Cli::command());
        built.build();
        for (listed, built) in listed.get_subcommands().zip(built.get_subcommands()) {
            assert!(listed.get_about().is_some(), "{listed}");
            assert_eq!(listed.get_about(), built.get_about());
        }
    }

    #[test]
    fn every_flag_is_in_the_manual() {
        let text: String = manual::pages().into_iter().map(|page| page.text).collect();
        let mut all = Cli::command();
        all.build();
        let (mut commands, mut missing) = (vec![all], Vec::new());
        while let Some(command) = commands.pop() {
            for flag in command
                .get_arguments()
                .filter(|flag| !flag.is_hide_set() && flag.get_id() != "help")
            {
                let long = flag.get_long().map(|long| format!("--{long}"));
                let short = flag.get_short().map(|short| format!("`-{short}"));
                if long.is_some() && !long.iter().chain(&short).any(|name| text.contains(name)) {
                    missing.push(format!("{} {}", command.get_name(), long.unwrap_or_default()));
                }
            }
            commands.extend(command.get_subcommands().cloned());
        }
        assert_eq!(missing, [""; 0]);
    }
}
