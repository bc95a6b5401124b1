//! Completions in real shells and man pages in real `man`, installed as the manual says.

use farspan_testkit::{Run, manual, privileged};
use tempfile::TempDir;

use crate::sh;

/// A home in which the install page's commands for these have been run.
fn installed() -> TempDir {
    let (home, page) = (tempfile::tempdir().unwrap(), manual::page("docs/install.md"));
    let block = page.blocks("sh").into_iter().find(|block| block.contains("farspan completions"));
    sh(home.path(), block.unwrap()).succeed();
    home
}

#[test]
fn bash_completes_commands_and_flags_but_not_farspans_own_commands() {
    let home = installed();
    let complete = |line: &str| {
        let script = r#". .local/share/bash-completion/completions/farspan; set +e
            COMP_WORDS=(farspan "$@") COMP_CWORD=$#; _farspan farspan "${@: -1}" "${COMP_WORDS[-2]}"
            echo "${COMPREPLY[*]}""#;
        sh(home.path(), script).args(line.split(' ')).succeed()
    };
    assert_eq!(complete("l"), "logs\n");
    assert_eq!(complete("submit --after"), "--after-ok --after-any\n");
    assert_eq!(complete("nodes r"), "replay\n");
}

#[test]
fn fish_zsh_and_man_read_what_is_made_for_them() {
    // They are installed only where tools/test may install things.
    if !privileged() {
        return;
    }
    let home = installed();
    let run = |script| sh(home.path(), script).succeed();
    assert!(
        run("fish -c 'complete -C \"farspan run --ranks-p\"'").starts_with("--ranks-per-node\t")
    );
    let zsh = "zsh -fc 'fpath+=~/.zfunc; autoload compinit; compinit -u; autoload +X _farspan && echo $_comps[farspan]'";
    assert_eq!(run(zsh), "_farspan\n");
    for (page, words) in [("farspan", "farspan-submit(1)"), ("farspan-nodes-plan", "--reserve")] {
        let said = sh(home.path(), "man --warnings -M .local/share/man $1").arg(page).finish();
        assert!(said.stdout.contains(words) && said.stderr.is_empty(), "{said:?}");
    }
}
