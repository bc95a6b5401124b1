//! Each finding of `check`, on the smallest change that causes it.

use crate::support::{FACTS, Site, assert_mentions};

const SOUND: &str = "\
SelectTypeParameters=CR_Core_Memory
TaskPlugin=task/affinity,task/cgroup
SlurmctldParameters=idle_on_node_suspend,node_reg_mem_percent=91
NodeName=small-[1-4] CPUs=2 RealMemory=8192 State=CLOUD Feature=m5.large Weight=1
NodeName=big-[1-2] CPUs=16 RealMemory=131072 State=CLOUD Feature=r5.4xlarge Weight=2
PartitionName=main Nodes=ALL Default=YES DefMemPerCPU=4096
";
const GUARD: &str = "ConstrainRAMSpace=yes\nAllowedRAMSpace=89\n";

fn site(from: &str, to: &str) -> Site {
    let site = Site::new();
    site.write("slurm.conf", SOUND.replace(from, to)).write("cgroup.conf", GUARD.replace(from, to));
    site
}

#[test]
fn a_sound_configuration_shows_its_three_sizes_and_no_findings() {
    let finished = site("", "").nodes(&format!("check slurm.conf {FACTS}")).expect(0);
    assert_mentions(
        &finished.stdout,
        &["small-[1-4] m5.large 2 8192 7600 8192 7290", "No findings"],
    );
}

#[test]
fn each_fault_is_found_on_its_line_and_sets_the_status() {
    let cases: [(&str, &str, &[&str]); 15] = [
        ("percent=91", "percent=93", &["serious will-drain slurm.conf:4"]),
        ("Space=89", "Space=93", &["serious overcommitted slurm.conf:4"]),
        ("Space=89", "Space=60", &["warning guard-too-tight cgroup.conf:2"]),
        (
            ",task/cgroup",
            "",
            &[
                "serious overcommitted slurm.conf:4",
                "serious overcommitted slurm.conf:5",
                "warning memory-not-enforced cgroup.conf:1",
            ],
        ),
        ("RealMemory=131072", "RealMemory=124518", &["warning round-requests slurm.conf:5"]),
        ("Weight=2", "Weight=2 MemSpecLimit=512", &["warning round-requests slurm.conf:5"]),
        ("CR_Core_Memory", "CR_Core", &["serious memory-not-consumable slurm.conf:1"]),
        (" DefMemPerCPU=4096", "", &["warning default-memory-missing slurm.conf:6"]),
        (" DefMemPerCPU=4096", " OverSubscribe=EXCLUSIVE", &[]),
        ("PerCPU=4096", "PerCPU=4097", &["warning default-memory-too-large slurm.conf:6"]),
        (
            "PerCPU=4096",
            "PerCPU=9000 OverSubscribe=EXCLUSIVE",
            &["serious default-memory-too-large slurm.conf:6"],
        ),
        (
            "PerCPU=4096",
            "PerCPU=4096\nSlurmctldParameters=node_reg_mem_percent=80",
            &["serious parameters-dropped slurm.conf:7"],
        ),
        ("percent=91", "percent=91,cloud_dns", &["warning parameter-order slurm.conf:3"]),
        ("Weight=2", "Weight=1", &["warning weight-against-price slurm.conf:5"]),
        ("r5.4xlarge", "large", &["warning unknown-memory slurm.conf:5"]),
    ];
    for (from, to, expected) in cases {
        let site = site(from, to);
        assert_eq!(site.findings(&format!("slurm.conf {FACTS}")), expected, "with {to:?}");
        let serious = expected.iter().any(|finding| finding.starts_with("serious"));
        site.nodes(&format!("check slurm.conf {FACTS}")).expect(serious.into());
    }
}

#[test]
fn a_second_parameters_line_in_an_include_gets_the_merged_one_as_its_fix() {
    let site = site("PerCPU=4096", "PerCPU=4096\nInclude more/site.conf");
    site.write("more/site.conf", "\nSlurmctldParameters=cloud_dns\n");
    assert_mentions(
        &site.nodes(&format!("check slurm.conf {FACTS}")).expect(1).stdout,
        &[
            "more/site.conf:2: serious: parameters-dropped",
            "the one at slurm.conf:3, which drops idle_on_node_suspend, node_reg_mem_percent=91",
            "Fix: write SlurmctldParameters=idle_on_node_suspend,cloud_dns,node_reg_mem_percent=91",
        ],
    );
}

#[test]
fn an_estimate_is_labelled_and_makes_serious_only_what_is_certain() {
    let site = Site::new();
    let finished = site.nodes("check slurm.conf --catalog ec2.json").expect(0);
    assert_mentions(
        &finished.stdout,
        &["~7311", "~ marks an estimate", "warning: overcommitted", "(estimated)"],
    );
    site.write("slurm.conf", site.read("slurm.conf").replace("7782", "8192"));
    assert!(
        site.findings("slurm.conf --catalog ec2.json")
            .contains(&"serious overcommitted slurm.conf:4".into())
    );
}

#[test]
fn a_type_comes_from_a_feature_a_name_or_the_command_line() {
    let site = Site::new();
    site.write(
        "slurm.conf",
        "NodeName=a[1-2] Feature=spot,M5.Large\nNodeName=od-c5-xlarge-[1-2]\nNodeName=z[1-2]\n",
    );
    let report = site.json("check slurm.conf --catalog ec2.json --node-type z[1-2]=t3.nano");
    let types = [0, 1, 2].map(|group| report["groups"][group]["types"][0].clone());
    assert_eq!(types, ["m5.large", "c5.xlarge", "t3.nano"]);
}
