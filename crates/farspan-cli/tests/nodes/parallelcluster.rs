//! ParallelCluster's YAML: the lines derived from it, its findings, and planned changes.

use std::path::PathBuf;
use std::process::Command;

use farspan_testkit::{Run, privileged, repository};

use crate::support::{FACTS, Site, assert_mentions};

const URL: &str = "--script-url s3://site-scripts/farspan-ram-guard.sh";

const HEAD: &str = "\
Image: {Os: alinux2023}
HeadNode:
  InstanceType: t3.small
  Networking: {SubnetId: subnet-0a1b2c3d}
";

pub const PLAIN: &str = "\
Scheduling:
  Scheduler: slurm
  SlurmQueues:
    # For everyone’s daily work
    - Name: cpu
      Networking: {SubnetIds: [subnet-0a1b2c3d]}
      ComputeResources:
        - Name: small
          InstanceType: m5.large  # two jobs each
          MinCount: 1
          MaxCount: 4
        - Name: mixed
          Instances:
            - InstanceType: r5.4xlarge
            - InstanceType: c5.xlarge
          SchedulableMemory: 7000 # by trial
          DisableSimultaneousMultithreading: true

    - Name: gpu
      JobExclusiveAllocation: true
      Networking: {SubnetIds: [subnet-0a1b2c3d]}
      ComputeResources:
        - Name: a10
          InstanceType: g5.12xlarge
          Efa:
            Enabled: true
";

/// Anchors, merges, brackets, omitted values, literal blocks, and hooks that are already in use.
pub const INTRICATE: &str = "\
Scheduling:
  Scheduler: slurm
  SlurmSettings:
  SlurmQueues:
  - &queue
    Name: one
    Networking: {SubnetIds: [subnet-0a1b2c3d]}
    CustomSlurmSettings: &settings
      MaxTime: '1:00:00'
    CustomActions: &actions
      OnNodeStart: {Script: 's3://site-scripts/a.sh'}
      OnNodeConfigured:
        Script: s3://site-scripts/b.sh # mounts
        Args:
        - |
          two
          lines
    ComputeResources:
    - &resource {Name: small, InstanceType: m5.large}
  - <<: *queue
    Name: two
    ComputeResources:
    - <<: *resource
      InstanceType: r5.4xlarge
  - Name: three
    Networking: {SubnetIds: [subnet-0a1b2c3d]}
    CustomSlurmSettings: *settings
    CustomActions: *actions
    ComputeResources: [*resource, {Name: four, InstanceType: c5.xlarge, SchedulableMemory: , }]
";

fn site(yaml: &str) -> Site {
    let site = Site::new();
    site.write("cluster.yaml", format!("{yaml}{HEAD}"));
    site
}

#[test]
fn node_lines_follow_parallelclusters_rules() {
    let lines =
        site(PLAIN).nodes("check cluster.yaml --catalog ec2.json --print-conf").expect(0).stdout;
    let expected = "\
NodeName=cpu-st-small-[1-1] CPUs=2 RealMemory=7782 State=CLOUD Feature=static,m5.large,small Weight=1
NodeName=cpu-dy-small-[1-3] CPUs=2 RealMemory=7782 State=CLOUD Feature=dynamic,m5.large,small Weight=1000
NodeName=cpu-dy-mixed-[1-10] CPUs=2 RealMemory=7000 State=CLOUD Feature=dynamic,mixed Weight=1000
NodeSet=cpu_nodes Nodes=cpu-st-small-[1-1],cpu-dy-small-[1-3],cpu-dy-mixed-[1-10]
PartitionName=cpu Nodes=cpu_nodes MaxTime=INFINITE State=UP Default=YES
NodeName=gpu-dy-a10-[1-10] CPUs=48 RealMemory=186777 State=CLOUD Feature=dynamic,g5.12xlarge,a10,efa,gpu Weight=1000 Gres=gpu:a10g:4
NodeSet=gpu_nodes Nodes=gpu-dy-a10-[1-10]
PartitionName=gpu Nodes=gpu_nodes MaxTime=INFINITE State=UP OverSubscribe=EXCLUSIVE
SuspendExcNodes=cpu-st-small-[1-1]
";
    assert!(lines.ends_with(expected), "{lines}");

    let attributes = r#"DevSettings: {Cookbook: {ExtraChefAttributes: '{"cluster": {"realmemory_to_ec2memory_ratio": 0.9, "slurm_node_reg_mem_percent": 80}}'}}"#;
    let lines = site(&format!("{PLAIN}{attributes}\n"))
        .nodes("check cluster.yaml --catalog ec2.json --print-conf")
        .stdout;
    assert_mentions(&lines, &["node_reg_mem_percent=80", "small-[1-3] CPUs=2 RealMemory=7372"]);
}

#[test]
fn findings_point_into_the_yaml() {
    let settings = "  SlurmSettings:\n    CustomSlurmSettings:\n      - slurmctldparameters: cloud_dns\n      - {SlurmctldParameters: cloud_dns, MinJobAge: 9}\n";
    let yaml = PLAIN.replace("7000 # by trial", "9000\n          CustomSlurmSettings: {Weight: 5}")
        + settings;
    let findings = site(&yaml).findings(&format!("cluster.yaml {FACTS}"));
    for (kind, line) in [
        ("overcommitted", 8),
        ("above-nominal", 16),
        ("denied-key", 17),
        ("memory-not-consumable", 29),
        ("denied-key", 30),
        ("parameters-dropped", 31),
    ] {
        assert!(
            findings.contains(&format!("serious {kind} cluster.yaml:{line}")),
            "no {kind}: {findings:?}"
        );
    }
}

#[test]
fn an_include_file_is_read_only_from_a_local_copy() {
    let site = site(&format!(
        "{PLAIN}  SlurmSettings:\n    CustomSlurmSettingsIncludeFile: s3://site-scripts/extra.conf\n"
    ));
    site.write("extra.conf", "SlurmctldParameters=node_reg_mem_percent=75\n");
    assert!(
        site.findings(&format!("cluster.yaml {FACTS}"))
            .contains(&"warning include-not-read cluster.yaml:28".into())
    );
    let findings = site.findings(&format!("cluster.yaml {FACTS} --include-file extra.conf"));
    assert!(findings.contains(&"serious parameters-dropped extra.conf:1".into()), "{findings:?}");
}

#[test]
fn a_plan_only_adds_lines_and_replaces_values() {
    let site = site(PLAIN);
    let diff = site.nodes(&format!("plan cluster.yaml {FACTS} {URL}")).expect(0).stdout;
    let removed: Vec<_> = diff.lines().filter(|line| line.starts_with("- ")).collect();
    assert_eq!(removed, ["-          SchedulableMemory: 7000 # by trial"]);
    site.nodes(&format!("plan cluster.yaml {FACTS} {URL} --write")).expect(0);
    assert_mentions(
        &site.read("cluster.yaml"),
        &[
            "MaxCount: 4 SchedulableMemory: 8192 DynamicNodePriority: 1000",
            "SchedulableMemory: 8192 # by trial",
            "CustomSlurmSettings: DefMemPerCPU: 4096",
            r#"OnNodeConfigured: Script: "s3://site-scripts/farspan-ram-guard.sh" Args: - "89" - Name: gpu"#,
            "SlurmSettings: EnableMemoryBasedScheduling: true",
        ],
    );
}

#[test]
fn a_plan_without_a_place_for_the_script_cannot_pass_for_finished() {
    let site = site(PLAIN);
    site.nodes(&format!("plan cluster.yaml {FACTS} --write"))
        .expect(0)
        .says(&["script-placeholder"]);
    site.nodes(&format!("check cluster.yaml {FACTS}")).expect(1);
    site.nodes(&format!("plan cluster.yaml {FACTS} {URL} --write")).expect(0);
    site.nodes(&format!("check cluster.yaml {FACTS}")).expect(0);
}

#[test]
fn planned_files_are_sound_settled_and_pass_parallelclusters_own_schema() {
    let site = Site::new();
    let texts = [PLAIN.to_owned(), INTRICATE.to_owned(), INTRICATE.replace('\n', "\r\n")];
    let names = ["plain.yaml", "intricate.yaml", "windows.yaml"];
    for (name, text) in names.iter().zip(texts) {
        site.write(name, text + HEAD);
        site.nodes(&format!("plan {name} {FACTS} {URL} --write")).expect(0);
        assert_eq!(site.findings(&format!("{name} {FACTS}")), [""; 0], "{}", site.read(name));
        assert_eq!(site.nodes(&format!("plan {name} {FACTS}")).expect(0).stdout, "");
    }
    assert_mentions(&site.read("intricate.yaml"), &["b.sh # mounts", "&queue", "<<: *resource"]);
    let report = site.json(&format!("check intricate.yaml {FACTS}"));
    let limits = [0, 1, 2].map(|group| report["groups"][group]["job_limits_mib"].clone());
    assert_eq!(
        limits,
        [8192 * 89 / 100, 131_072 * 95 / 100, 8192 * 89 / 100],
        "each queue has its own guard"
    );

    if !privileged() {
        return;
    }
    site.write("misspelt.yaml", site.read("plain.yaml").replace("SchedulableMemory", "RealMemory"));
    site.write("denied.yaml", site.read("plain.yaml").replace("DefMemPerCPU", "SuspendTime"));
    let python = std::env::var_os("FARSPAN_PCLUSTER_PYTHON")
        .map_or(repository().join("target/pcluster/bin/python"), PathBuf::from);
    let mut validate = Command::new("unshare");
    validate
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .env("HOME", site.path(""))
        .current_dir(site.path(""));
    validate.env("AWS_EC2_METADATA_DISABLED", "true").env("AWS_DEFAULT_REGION", "us-east-1");
    validate
        .arg("--net")
        .arg(python)
        .arg(repository().join("crates/farspan-cli/tests/nodes/parallelcluster_schema.py"));
    let verdicts = validate.args(names).args(["misspelt.yaml", "denied.yaml"]).succeed();
    assert_mentions(
        &verdicts,
        &[
            "plain.yaml valid intricate.yaml valid windows.yaml valid",
            "Unknown field",
            "not allowed: SuspendTime",
        ],
    );
}

/// The script runs for real in a mount namespace; only `systemctl` is a stand-in.
#[test]
fn the_start_up_script_amends_cgroup_conf_on_its_node_alone() {
    if !privileged() {
        return;
    }
    let site = site(PLAIN);
    site.nodes(&format!("plan cluster.yaml {FACTS} --write")).expect(0);
    let shared = "ConstrainCores=yes\nallowedramspace=100\n";
    site.write("opt/slurm/etc/cgroup.conf", shared);
    let node = r#"set -e
        mount --bind opt /opt
        for private in /run /usr/local /etc/systemd; do mount -t tmpfs tmpfs $private; done
        install -D /bin/true /usr/local/bin/systemctl
        ./farspan-ram-guard.sh 89
        for start in first second; do
            $(sed -n 's/^ExecStartPre=//p' /etc/systemd/system/slurmd.service.d/*.conf)
        done
        cat /opt/slurm/etc/cgroup.conf"#;
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "bash", "-c", node])
        .env("PATH", "/usr/local/bin:/usr/bin:/bin")
        .current_dir(site.path(""));
    assert_eq!(
        command.succeed(),
        "ConstrainCores=yes\n\nConstrainRAMSpace=yes\nAllowedRAMSpace=89\n"
    );
    assert_eq!(site.read("opt/slurm/etc/cgroup.conf"), shared);
}
