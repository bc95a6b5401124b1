//! Wrong and impossible requests fail at once, and say which value is to blame.

use farspan_launch::settings::SETTINGS;
use farspan_testkit::{Run, repository};

use crate::*;

#[test]
fn a_bad_value_is_named() {
    let desk = Desk::new();
    desk.sh("printf 'a\\nb slots=many\\n' >hosts").succeed();
    for (arguments, words) in [
        ("run --mem 4X true", "\"4X\" is not a valid size"),
        ("run -t soon true", "\"soon\" is not a valid time"),
        ("run --hosts 'n[1-' true", "\"n[1-\" is not a valid host list"),
        ("run --hosts 'n[1-99999999999]' true", "99999999999 hosts, and the limit is 100000"),
        ("run --hostfile hosts true", "hosts, line 2"),
        ("run --signal NOPE@1m true", "\"NOPE\" is not a valid signal"),
        ("run --scheduler slrum true", "did you mean \"slurm\""),
        ("run --starter rsh true", "\"rsh\" is not a starter"),
        ("run --env NAME true", "NAME=VALUE"),
        ("run --output '{rnak}' true", "{rnak}"),
        ("run true :", "a program on each side"),
        ("run true : -c 2 true", "only -n may follow"),
        ("run -N 2 true", "needs 2 nodes, but the job has 1"),
        ("run -N 3 -n 2 true", "3 nodes were asked for, but only 2 ranks"),
        ("run -n 4000000000 true", "the limit is 1048576"),
        ("run -c 9999 true", "needs 9999 CPUs for 1 rank, but the job has"),
        ("run --mem 900T true", "needs 900 TiB of memory"),
        ("run --gpus-per-rank 99 true", "needs 99 GPUs"),
        ("run --detach true", "inside `farspan pool`"),
        ("submit true", "no queue"),
        ("wait ../../etc", "no job or step"),
    ] {
        assert_eq!(
            desk.sh(&format!("farspan {arguments}")).finish().expect(2).says(&[words]).stdout,
            ""
        );
    }
}

#[test]
fn settings_come_from_a_file_and_flags_overrule_them() {
    let desk = Desk::new();
    let write = |text: &str| {
        desk.sh(r#"mkdir -p .config/farspan; printf "$1" >.config/farspan/config.toml"#)
            .arg(text)
            .succeed()
    };
    write("account = 'a1'\npartition = 'short'\nscheduler_args = ['--reservation=r']\n");
    let plan = desk.sh("farspan run --dry-run --scheduler slurm -p long true").succeed();
    assert!(
        ["--account=a1", "--partition=long", "--reservation=r"]
            .iter()
            .all(|flag| plan.contains(flag)),
        "{plan}"
    );
    write("acount = 'a1'\n");
    desk.sh("farspan run true")
        .finish()
        .expect(2)
        .says(&["config.toml, line 1", "did you mean \"account\""]);
}

#[test]
fn the_manual_lists_every_setting_as_it_is_defined() {
    let page = std::fs::read_to_string(repository().join("docs/settings.md")).unwrap();
    for setting in SETTINGS {
        let row = format!("| `{}` | {} |", setting.name, setting.help);
        assert!(page.contains(&row), "docs/settings.md lacks: {row}");
    }
}
