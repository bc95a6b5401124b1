//! The files of `farspan nodes`, and what is worked out from those that are accepted.

use farspan_nodes::plan::{self, Policy, Sizing};
use farspan_nodes::replay::{self, Settings, Trace};
use farspan_nodes::{Cluster, Facts, check, fit};
use farspan_plan::Request;

use crate::{file, parts};

const CATALOG: &str = r#"{"InstanceTypes": [{"InstanceType": "m5.large",
    "VCpuInfo": {"DefaultVCpus": 2, "DefaultCores": 1, "DefaultThreadsPerCore": 2},
    "MemoryInfo": {"SizeInMiB": 8192}}]}"#;
const CONFIGURATION: &str = "SelectTypeParameters=CR_CPU_Memory
NodeName=n[1-4] CPUs=2 RealMemory=7782 State=CLOUD Feature=m5.large
PartitionName=main Nodes=ALL Default=YES DefMemPerCPU=3891\n";
const TRACE: &str = "1 0 0 60 1 -1 -1 1 60 -1 1 1 1 1 1 1 -1 -1\n";

fn use_all(cluster: Cluster, facts: &Facts, trace: &[u8]) {
    let version = "25.11".parse().unwrap();
    check::check(&cluster);
    let _ = fit::fit(&cluster, &Request::default(), version);
    let sizing = Sizing { policy: Policy::Nominal, reserve_mib: plan::DEFAULT_RESERVE_MIB };
    let _ = plan::plan_change(&cluster, facts, sizing, Some("s3://bucket/guard.sh"));
    let settings = Settings {
        boot_seconds: 180,
        idle_seconds: None,
        version,
        smallest_partition: false,
        placements: true,
    };
    if let Ok(trace) = Trace::read(&file("trace", trace)) {
        let _ = replay::replay(&trace, &[cluster], &settings);
    }
}

fn known() -> Facts {
    let mut facts = Facts::default();
    facts.read_catalog(&file("known.json", CATALOG)).unwrap();
    facts
}

/// `slurm.conf` with its `cgroup.conf`, and ParallelCluster's YAML.
pub fn configurations(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes).to_lowercase();
    // An Include must not lead out of the run's directory.
    if text.contains("include") && text.contains(['/', '%']) {
        return;
    }
    let ([main, cgroup], facts) = (parts(bytes), known());
    file("cgroup.conf", cgroup);
    for name in ["slurm.conf", "cluster.yaml"] {
        if let Ok(cluster) = Cluster::read(&file(name, main), None, &facts) {
            use_all(cluster, &facts, TRACE.as_bytes());
        }
    }
}

/// Catalogues, prices, measured memory and job histories.
pub fn tables(bytes: &[u8]) {
    let (path, mut facts) = (file("table", bytes), known());
    let _ = (facts.read_catalog(&path), facts.read_prices(&path), facts.read_memory(&path, None));
    if let Ok(cluster) = Cluster::read(&file("slurm.conf", CONFIGURATION), None, &facts) {
        use_all(cluster, &facts, bytes);
    }
}
