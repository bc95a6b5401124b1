//! A directory of input files, and the command run in it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use farspan_testkit::{Finished, Run};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const FARSPAN: &str = env!("CARGO_BIN_EXE_farspan");

/// The flags that name the files every [`Site`] starts with.
pub const FACTS: &str = "--catalog ec2.json --prices prices.csv --real-memory memory.csv";

pub const PRICES: &str = "type,price\nt3.nano,0.0052\nt3.small,0.0208\nm5.large,0.096\n\
    c5.xlarge,0.17\nr5.4xlarge,1.008\ng5.12xlarge,5.672\n";
pub const MEMORY: &str =
    "type,reported_mib\nt3.nano,420\nm5.large,7600\nc5.xlarge,7620\nr5.4xlarge,127000\n";

/// A configuration at the customary 95%, with nothing else wrong.
pub const SLURM_CONF: &str = "\
# The cloud partition.
SelectTypeParameters=CR_CPU_Memory
TaskPlugin=task/cgroup
NodeName=small-[1-4] CPUs=2 RealMemory=7782 State=CLOUD Feature=m5.large Weight=1 # general use
NodeName=big-[1-2] CPUs=16 RealMemory=124518 State=CLOUD Feature=r5.4xlarge Weight=2
PartitionName=main Nodes=ALL Default=YES DefMemPerCPU=3891
";

pub fn ec2_record(name: &str, cpus: u32, mib: u64) -> Value {
    json!({
        "InstanceType": name,
        "VCpuInfo": {"DefaultVCpus": cpus, "DefaultCores": cpus / 2, "DefaultThreadsPerCore": 2},
        "MemoryInfo": {"SizeInMiB": mib},
    })
}

pub fn ec2_catalog() -> String {
    let mut gpu = ec2_record("g5.12xlarge", 48, 196_608);
    gpu["GpuInfo"] = json!({"Gpus": [{"Name": "A10G", "Manufacturer": "NVIDIA", "Count": 4}]});
    let types = [
        ec2_record("t3.nano", 2, 512),
        ec2_record("t3.small", 2, 2048),
        ec2_record("m5.large", 2, 8192),
        ec2_record("c5.xlarge", 4, 8192),
        ec2_record("r5.4xlarge", 16, 131_072),
        gpu,
    ];
    format!("{:#}", json!({"InstanceTypes": types}))
}

pub struct Site(TempDir);

impl Site {
    pub fn new() -> Self {
        let site = Self(tempfile::tempdir_in("/tmp").unwrap());
        // The test cluster's ordinary user reads included files.
        fs::set_permissions(site.0.path(), fs::Permissions::from_mode(0o755)).unwrap();
        site.write("ec2.json", ec2_catalog())
            .write("prices.csv", PRICES)
            .write("memory.csv", MEMORY);
        site.write("slurm.conf", SLURM_CONF).write("cgroup.conf", "ConstrainRAMSpace=yes\n");
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        self
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Runs `farspan nodes` with the words of `arguments`.
    pub fn nodes(&self, arguments: &str) -> Finished {
        Command::new(FARSPAN)
            .current_dir(&self.0)
            .arg("nodes")
            .args(arguments.split_whitespace())
            .finish()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        let finished = self.nodes(&format!("{arguments} --json"));
        serde_json::from_str(&finished.stdout).unwrap_or_else(|_| panic!("{finished:?}"))
    }

    /// Each finding as `severity kind file:line`.
    #[track_caller]
    pub fn findings(&self, arguments: &str) -> Vec<String> {
        let report = self.json(&format!("check {arguments}"));
        let brief = |finding: &Value| {
            assert!(!text(&finding["fix"]).is_empty());
            let [severity, kind, file] =
                ["severity", "kind", "file"].map(|key| text(&finding[key]));
            format!("{severity} {kind} {file}:{}", finding["line"])
        };
        list(&report["findings"]).iter().map(brief).collect()
    }
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is not a list"))
}

/// Insists on each of `phrases`, however the lines were wrapped or the columns padded.
#[track_caller]
pub fn assert_mentions(output: &str, phrases: &[&str]) {
    let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
    for phrase in phrases {
        assert!(words.contains(phrase), "no {phrase:?} in:\n{output}");
    }
}
