//! Colour and progress are for terminals, and `NO_COLOR` turns colour off there too.

use farspan_testkit::Run;

use crate::sh;

const FLOW: &str = "[ensemble.nap]\nreplicas = 2\ncommand = ['sleep', '0.5']\n";

/// All that `line` writes, to a pipe or to a terminal that `script` makes.
fn shown(line: &str, terminal: bool) -> String {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("flow.toml"), FLOW).unwrap();
    std::fs::write(home.path().join("list"), "sleep 0.3\n".repeat(3)).unwrap();
    let how = if terminal {
        r#"script -qec "stty cols 100 rows 30; $1" /dev/null"#
    } else {
        r#"sh -c "$1" 2>&1"#
    };
    sh(home.path(), how).arg(line).env("TERM", "xterm").finish().stdout
}

fn is_coloured(text: &str) -> bool {
    let ends_in_m = |code: &str| {
        code.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';').starts_with('m')
    };
    text.split("\x1b[").skip(1).any(ends_in_m)
}

#[test]
fn messages_and_help_are_coloured_only_for_a_terminal_that_wants_it() {
    for line in ["farspan run false", "farspan run --help", "farspan run --nonsense"] {
        let plain = shown(line, false);
        assert!(plain.contains("farspan") && !plain.contains('\x1b'), "{plain}");
        assert!(is_coloured(&shown(line, true)), "{line}");
        for setting in ["NO_COLOR=1", "TERM=dumb"] {
            let text = shown(&format!("{setting} {line}"), true);
            assert!(text.contains("farspan") && !text.contains('\x1b'), "{text}");
        }
    }
}

#[test]
fn progress_is_drawn_only_on_a_terminal() {
    for (line, bar) in [("farspan flow flow.toml", "/2, "), ("farspan run --each list", "/3 ")] {
        assert!(shown(line, true).contains(bar), "{line}");
        assert!(!is_coloured(&shown(&format!("NO_COLOR=1 {line}"), true)), "{line}");
        let dumb = format!("TERM=dumb {line}");
        for text in [shown(line, false), shown(&dumb, true)] {
            assert!(!text.contains(bar) && !text.contains('\x1b'), "{text}");
            assert!(line.contains("each") || text.contains("nap started"), "{text}");
        }
    }
}

#[test]
fn flags_typed_from_habit_are_answered_with_farspans_own() {
    for (line, tip) in [
        ("./sim", "use `farspan run ./sim`"),
        ("run -np 4 true", "the number of ranks is -n"),
        ("submit --gres=gpu:1 true", "use --gpus-per-rank"),
        ("run --reservation=x true", "--scheduler-arg=--reservation"),
    ] {
        let said = shown(&format!("farspan {line}"), false);
        assert!(said.contains(tip) && !said.contains("as a value"), "{said}");
    }
}
