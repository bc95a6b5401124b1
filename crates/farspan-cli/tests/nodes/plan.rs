//! `plan`, for new nodes and for an existing `slurm.conf`.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use farspan_testkit::Run;

use crate::support::{FACTS, SLURM_CONF, Site, assert_mentions, list};

#[test]
fn new_nodes_get_nominal_memory_a_guard_weights_and_partitions() {
    let site = Site::new();
    let command = format!(
        "plan {FACTS} --types g5.12xlarge,r5.4xlarge,m5.large,c5.xlarge --count 3 --out out"
    );
    let said = site.nodes(&command).expect(0).stdout;
    assert_mentions(
        &site.read("out/nodes.conf"),
        &[
            "SelectTypeParameters=CR_CPU_Memory TaskPlugin=task/cgroup GresTypes=gpu SlurmctldParameters=node_reg_mem_percent=91",
            "NodeName=od-g5-12xlarge-[1-3] CPUs=48 RealMemory=196608 State=CLOUD Feature=g5.12xlarge Weight=1030 Gres=gpu:a10g:4",
            "NodeName=od-m5-large-[1-3] CPUs=2 RealMemory=8192 State=CLOUD Feature=m5.large Weight=1000",
            "PartitionName=od-8-gb Nodes=od-m5-large-[1-3],od-c5-xlarge-[1-3] DefMemPerCPU=2048",
            "PartitionName=od-128-gb Nodes=od-r5-4xlarge-[1-3] DefMemPerCPU=8192",
        ],
    );
    assert_mentions(&site.read("out/cgroup.conf"), &["ConstrainRAMSpace=yes AllowedRAMSpace=89"]);
    assert_mentions(
        &site.read("out/gres.conf"),
        &["NodeName=od-g5-12xlarge-[1-3] Name=gpu Type=a10g File=/dev/nvidia[0-3]"],
    );
    // The large node could have 95% on its own, so the small ones cost it 6% of 128 GiB.
    assert_mentions(
        &said,
        &["od-r5-4xlarge-[1-3] 131072 127000 131072 89% 116654 95% 7864", "~187248"],
    );
    assert_eq!(site.findings(&format!("out/nodes.conf {FACTS}")), [""; 0]);
}

#[test]
fn every_policy_registers_and_stays_within_real_memory() {
    for (flags, configured, allowed) in [
        ("", 8192, 89),
        ("--policy percent", 7782, 94),
        ("--percent 80", 6553, 100),
        ("--policy measured", 7344, 100),
        ("--reserve 1G", 8192, 80),
    ] {
        let site = Site::new();
        let plan = site.json(&format!("plan {FACTS} --types m5.large --out out {flags}"));
        let group = &plan["groups"][0];
        assert_eq!(
            (&group["configured_mib"], &group["allowed_percent"]),
            (&configured.into(), &f64::from(allowed).into()),
            "{flags}"
        );
        assert!(
            list(&plan["remaining"]).iter().all(|finding| finding["kind"] == "round-requests"),
            "{plan}"
        );
    }
}

#[test]
fn a_tiny_type_that_drags_the_rest_down_is_named_with_remedies() {
    let site = Site::new();
    let said =
        site.nodes(&format!("plan {FACTS} --types t3.nano,m5.large --out out")).expect(0).stdout;
    assert_mentions(
        &said,
        &[
            "Because of t3.nano, AllowedRAMSpace is 32 where the other nodes could have 89",
            "their own cgroup.conf",
        ],
    );
    site.nodes(&format!("plan {FACTS} --types t3.nano --reserve 1G --out other"))
        .expect(2)
        .says(&["t3.nano", "--reserve"]);
}

#[test]
fn without_prices_weights_follow_size() {
    let site = Site::new();
    let said = site
        .nodes(
            "plan --catalog ec2.json --types r5.4xlarge,m5.large --node-name n --count 2 --out out",
        )
        .expect(0)
        .stdout;
    assert_mentions(&said, &["Weights follow size"]);
    assert_mentions(
        &site.read("out/nodes.conf"),
        &[
            "NodeName=n[1-2] CPUs=16",
            "r5.4xlarge Weight=1010",
            "NodeName=n[3-4] CPUs=2",
            "m5.large Weight=1000",
        ],
    );
}

#[test]
fn new_nodes_merge_the_including_files_settings_however_often_they_are_planned() {
    let site = Site::new();
    let base = "SlurmctldParameters=node_reg_mem_percent=99,cloud_dns\nSelectTypeParameters=CR_Core,CR_LLN\nTaskPlugin=task/affinity\n";
    site.write("slurm.conf", base)
        .write("cgroup.conf", "# ours\nConstrainCores=yes\n")
        .write("gres.conf", "NodeName=old Name=nvme\n");
    let command = format!("plan slurm.conf {FACTS} --types m5.large,g5.12xlarge --out .  --write");
    site.nodes(&command).expect(0);
    assert_mentions(
        &site.read("nodes.conf"),
        &[
            "SelectTypeParameters=CR_Core_Memory,CR_LLN TaskPlugin=task/affinity,task/cgroup",
            "SlurmctldParameters=cloud_dns,node_reg_mem_percent=91",
        ],
    );
    assert_mentions(
        &site.read("cgroup.conf"),
        &["# ours ConstrainCores=yes ConstrainRAMSpace=yes AllowedRAMSpace=89"],
    );
    assert_mentions(&site.read("gres.conf"), &["NodeName=old Name=nvme NodeName=od-g5"]);

    site.write("slurm.conf", format!("{base}Include nodes.conf\n"));
    assert_eq!(site.findings(&format!("slurm.conf {FACTS}")), [""; 0]);
    assert_mentions(&site.nodes(&command).expect(0).stdout, &["Nothing to change"]);
}

#[test]
fn nothing_is_overwritten_unasked() {
    let site = Site::new();
    site.nodes(&format!("plan {FACTS} --types m5.large --out ."))
        .expect(2)
        .says(&["cgroup.conf exists", "--write"]);
    site.nodes(&format!("plan slurm.conf {FACTS}")).expect(0).says(&["Nothing was written"]);
    assert!(!site.path("nodes.conf").exists());
    assert_eq!(
        (site.read("slurm.conf"), site.read("cgroup.conf")),
        (SLURM_CONF.into(), "ConstrainRAMSpace=yes\n".into())
    );
}

const UNTIDY: &str = "\
# Site settings
SlurmctldParameters=idle_on_node_suspend  # keep this
selecttypeparameters = CR_Core
NodeName=DEFAULT State=CLOUD RealMemory=7782
Include nodes/cloud.conf
SlurmctldParameters=cloud_dns
PartitionName=main Nodes=ALL \\
    Default=YES # the only one";
const UNTIDY_NODES: &str = "\
NodeName=small-[1-4] CPUs=2 Feature=m5.large # cheap
NodeName=big-[1-2] CPUs=16 \\
  RealMemory=124518 MemSpecLimit=1024 Feature=\"r5.4xlarge\"
";
const TIDIED: &str = "\
# Site settings
# Merged into the last one: SlurmctldParameters=idle_on_node_suspend  # keep this
selecttypeparameters = CR_Core_Memory
NodeName=DEFAULT State=CLOUD RealMemory=7782
Include nodes/cloud.conf
SlurmctldParameters=idle_on_node_suspend,cloud_dns,node_reg_mem_percent=91
PartitionName=main Nodes=ALL \\
    Default=YES DefMemPerCPU=4096 # the only one
TaskPlugin=task/cgroup
";
const TIDIED_NODES: &str = "\
NodeName=small-[1-4] CPUs=2 Feature=m5.large RealMemory=8192 Weight=1000 # cheap
NodeName=big-[1-2] CPUs=16 \\
  RealMemory=131072 MemSpecLimit=0 Feature=\"r5.4xlarge\" Weight=1010
";

#[test]
fn the_diff_and_the_write_both_mend_a_configuration_and_keep_its_comments() {
    for (newline, mark) in [("\n", ""), ("\r\n", "\u{feff}")] {
        for write in [false, true] {
            let saved = |text: &str| format!("{mark}{}", text.replace('\n', newline));
            let site = Site::new();
            site.write("slurm.conf", saved(UNTIDY)).write("nodes/cloud.conf", saved(UNTIDY_NODES));
            std::fs::remove_file(site.path("cgroup.conf")).unwrap();
            let diff = site
                .nodes(&format!("plan slurm.conf {FACTS} {}", if write { "--write" } else { "" }))
                .expect(0)
                .stdout;
            if !write {
                site.write("diff", diff);
                Command::new("patch")
                    .args(["--binary", "-p0", "-i", "diff"])
                    .current_dir(site.path(""))
                    .succeed();
            }
            assert_eq!(
                (site.read("slurm.conf"), site.read("nodes/cloud.conf")),
                (saved(TIDIED), saved(TIDIED_NODES))
            );
            assert_eq!(site.read("cgroup.conf"), "ConstrainRAMSpace=yes\nAllowedRAMSpace=89\n");
            assert_eq!(site.findings(&format!("slurm.conf {FACTS}")), [""; 0]);
            assert_eq!(site.nodes(&format!("plan slurm.conf {FACTS}")).expect(0).stdout, "");
        }
    }
}

#[test]
fn a_write_keeps_links_and_modes_and_refuses_to_recode() {
    let site = Site::new();
    std::fs::set_permissions(site.path("slurm.conf"), std::fs::Permissions::from_mode(0o640))
        .unwrap();
    symlink("slurm.conf", site.path("link.conf")).unwrap();
    site.nodes(&format!("plan link.conf {FACTS} --write")).expect(0);
    assert!(
        site.path("link.conf").is_symlink() && site.read("slurm.conf").contains("RealMemory=8192")
    );
    assert_eq!(site.path("slurm.conf").metadata().unwrap().permissions().mode() & 0o777, 0o640);

    site.write("slurm.conf", [b"# M\xfcller\n", SLURM_CONF.as_bytes()].concat());
    site.nodes(&format!("plan slurm.conf {FACTS} --write"))
        .expect(2)
        .says(&["slurm.conf is not UTF-8"]);
}

#[test]
fn nodes_of_unknown_size_keep_the_margins_that_they_have() {
    let site = Site::new();
    site.write("slurm.conf", format!("{SLURM_CONF}NodeName=other CPUs=1 RealMemory=4000 State=CLOUD\nSlurmctldParameters=node_reg_mem_percent=70\n"));
    site.write("cgroup.conf", "ConstrainRAMSpace=yes\nAllowedRAMSpace=80\n");
    site.nodes(&format!("plan slurm.conf {FACTS} --write")).expect(0).says(&["unknown-memory"]);
    assert_mentions(
        &(site.read("slurm.conf") + &site.read("cgroup.conf")),
        &["RealMemory=4000", "percent=70", "AllowedRAMSpace=80"],
    );
}

#[test]
fn the_manuals_examples_run() {
    let site = Site::new();
    let types = crate::support::ec2_catalog().replace("t3.small", "r6i.4xlarge");
    site.write("types.json", types)
        .write("jobs.txt", "1 0 0 60 1 -1 -1 1 60 -1 1 1 1 1 1 1 -1 -1\n");
    for name in ["cluster.yaml", "old.yaml", "new.yaml"] {
        site.write(name, crate::parallelcluster::PLAIN);
    }
    let page = farspan_testkit::manual::page("docs/nodes.md");
    let lines = page.blocks("sh")[0].lines().filter_map(|line| line.strip_prefix("farspan nodes "));
    let statuses: Vec<i32> =
        lines.map(|line| site.nodes(line.split('#').next().unwrap()).status).collect();
    // That file has serious faults until the plan is written.
    assert_eq!(statuses, [1, 0, 0, 0, 0]);
}
