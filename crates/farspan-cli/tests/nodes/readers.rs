//! Files as people save them, and files that are wrong.

use serde_json::json;

use crate::parallelcluster::{INTRICATE, PLAIN};
use crate::support::{
    FACTS, MEMORY, PRICES, SLURM_CONF, Site, assert_mentions, ec2_catalog, ec2_record,
};

const TRACE: &str = "JobID|Submit|Elapsed|ReqCPUS|ReqMem\n1|2026-03-01T00:00:00|01:00:00|1|4G\n2|2026-03-01T00:10:00|01:00:00|2|8G\n";

/// Everything that the readers bear on.
fn results(site: &Site) -> String {
    let commands =
        ["check slurm.conf", "check cluster.yaml", "replay trace slurm.conf cluster.yaml"];
    let result = |command| {
        let mut result = site.json(&format!("{command} {FACTS}"));
        result["findings"] = result["findings"].as_array().map(Vec::len).into();
        result.to_string()
    };
    commands.map(result).join("\n")
}

fn full_site() -> Site {
    let site = Site::new();
    site.write("cluster.yaml", PLAIN).write("trace", TRACE);
    site
}

#[test]
fn line_endings_marks_and_encodings_change_nothing() {
    let clean = results(&full_site());
    let savers: [fn(&str) -> Vec<u8>; 5] = [
        |text| text.replace('\n', "\r").into(),
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| format!("\n{}", text.replace('\n', " \n\n")).into(),
        |text| text.trim_end().into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for save in savers {
        let site = full_site();
        for name in [
            "ec2.json",
            "prices.csv",
            "memory.csv",
            "slurm.conf",
            "cgroup.conf",
            "cluster.yaml",
            "trace",
        ] {
            site.write(name, save(&site.read(name)));
        }
        assert_eq!(results(&site), clean);
    }
}

#[test]
fn tables_may_have_other_separators_titles_and_spellings() {
    let clean = results(&full_site());
    let savers: [fn(&str) -> String; 5] = [
        |text| text.replace(',', "\t"),
        |text| text.replace(',', "    ").to_uppercase(),
        |text| text.replace(',', ";").replace(";0.", ";0,"),
        |text| {
            format!(
                "From the console, March\n,,\n{}",
                text.replace("type,", "Instance Type,").replace('\n', ",\n")
            )
        },
        |text| {
            text.replace(",0.", ",\"$0.")
                .replace("0.096", "0.096 hourly")
                .lines()
                .map(|line| format!("{line}{}\n", if line.contains('"') { "\"" } else { "" }))
                .collect()
        },
    ];
    for save in savers {
        let site = full_site();
        site.write("prices.csv", save(PRICES)).write("memory.csv", save(MEMORY));
        assert_eq!(results(&site), clean, "{}", save(PRICES));
    }
}

#[test]
fn all_three_clouds_catalogues_are_understood() {
    let capabilities = |pairs: &[(&str, &str)]| {
        pairs.iter().map(|(name, value)| json!({"name": name, "value": value})).collect::<Vec<_>>()
    };
    let gcp = |zone| {
        json!({"name": "a2-highgpu-2g", "zone": zone, "guestCpus": 24, "memoryMb": 174_080,
        "accelerators": [{"guestAcceleratorType": "nvidia-tesla-a100", "guestAcceleratorCount": 2}]})
    };
    let mut fractional = ec2_record("g6f.large", 2, 8192);
    fractional["GpuInfo"] = json!({"Gpus": [{"Name": "L4", "Manufacturer": "NVIDIA", "Count": 0, "LogicalGpuCount": 1}]});
    let site = Site::new();
    site.write("gcp.json", json!([gcp("a"), gcp("b")]).to_string())
        .write("head.json", json!({"g6f.large": fractional}).to_string());
    site.write("azure.json", json!([
        {"resourceType": "disks", "name": "Premium_LRS", "capabilities": null},
        {"resourceType": "virtualMachines", "name": "Standard_E8-2s_v5",
         "capabilities": capabilities(&[("vCPUs", "8"), ("vCPUsAvailable", "2"), ("MemoryGB", "63.5")])},
    ]).to_string());
    site.nodes("plan --catalog gcp.json --catalog azure.json --catalog head.json --types a2-highgpu-2g,standard_e8-2s_v5,g6f.large --out out").expect(0);
    assert_mentions(
        &site.read("out/nodes.conf"),
        &[
            "od-a2-highgpu-2g-[1-10] CPUs=24 RealMemory=174080",
            "Gres=gpu:a100:2",
            "od-standard-e8-2s-v5-[1-10] CPUs=2 RealMemory=65024",
            "Gres=gpu:l4:1",
        ],
    );
}

#[test]
fn real_memory_comes_from_slurmd_and_from_each_of_slurms_complaints() {
    for evidence in [
        "small-2: NodeName=small-2 CPUs=2 Boards=1 SocketsPerBoard=1 RealMemory=6900\nsmall-2: UpTime=0-00:03:00\n",
        "[2026-03-01T10:00:00.123] error: Setting node small-2 state to INVAL with reason:Low RealMemory (reported:6900 < 90.00% of configured:7782)\n",
        "[2021-03-01T10:00:00.123] error: Node small-2 has low real_memory size (6900 < 7782)\n",
        "NODELIST REASON\nsmall-[2-3] Low RealMemory (reported:6900 < 90.00% of configured:7782)\n",
        "NodeName=big-1 Arch=x86_64\n   RealMemory=5 Boards=1\nNodeName=small-2 Arch=x86_64\n   RealMemory=7782 Boards=1\n   Reason=Low RealMemory (reported:6900 < 90.00% of configured:7782) [slurm@2026-03-01T10:00:00]\n",
    ] {
        let site = Site::new();
        let report = site
            .write("seen", evidence)
            .json("check slurm.conf --catalog ec2.json --real-memory seen");
        assert_eq!(
            report["groups"][0]["real"],
            json!({"mib": 6900, "estimated": false}),
            "{evidence}"
        );
        assert_eq!(
            (&report["groups"][1]["real"]["estimated"], &report["findings"][0]["kind"]),
            (&true.into(), &"will-drain".into())
        );
    }
}

#[test]
fn an_unknown_type_suggests_the_nearest() {
    let site = full_site();
    site.nodes("plan --catalog ec2.json --types m5.lrage --out out")
        .expect(2)
        .says(&["'m5.lrage'", "the nearest is m5.large"]);
    site.write("cluster.yaml", PLAIN.replace("c5.xlarge", "c5xlarge"));
    site.nodes("check cluster.yaml --catalog ec2.json")
        .expect(2)
        .says(&["cluster.yaml:15", "the nearest is c5.xlarge"]);
    site.nodes("check cluster.yaml").expect(2).says(&["cluster.yaml:9", "--catalog"]);
}

#[track_caller]
fn refused(name: &str, contents: &str, message: &str) {
    let replay = format!("replay trace slurm.conf cluster.yaml {FACTS}");
    full_site().write(name, contents).nodes(&replay).expect(2).says(&[message]);
}

#[test]
fn a_bad_slurm_conf_is_named_with_its_line_and_cause() {
    for (good, bad, message) in [
        ("=7782", "=8G", "4: RealMemory=8G is not a whole number"),
        ("CPUs=16", "CPUs 16", "5: expected Key=Value"),
        ("big-[1-2]", "small-4", "5: node small-4 is already defined at slurm.conf:4"),
        ("[1-2]", "[1-9999999999]", "5: NodeName"),
        ("ALL", "smal-1", "6: no node or NodeSet is called smal-1; the nearest is small-1"),
        ("3891\n", "3891\nInclude gone.conf", "7: cannot read gone.conf"),
        (SLURM_CONF, "", "1: no NodeName line"),
    ] {
        refused("slurm.conf", &SLURM_CONF.replace(good, bad), &format!("slurm.conf:{message}"));
    }
    refused(
        "cgroup.conf",
        "\nAllowedRAMSpace=90%",
        "cgroup.conf:2: AllowedRAMSpace=90% is not a percentage",
    );
}

#[test]
fn bad_yaml_is_named_with_its_line_and_cause() {
    let aliases: String =
        (1..30).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1)).collect();
    for (good, bad, message) in [
        ("MaxCount: 4", "MaxCount: four", "cluster.yaml:11: MaxCount must be a whole number"),
        ("  MinCount", "MinCount", "cluster.yaml:10: not valid YAML"),
        (PLAIN, &format!("a0: &a0 x\n{aliases}"), "more than 1000000 values"),
    ] {
        refused("cluster.yaml", &PLAIN.replace(good, bad), message);
    }
}

#[test]
fn a_bad_table_is_named_with_its_line_and_cause() {
    let cases = [
        (
            "ec2.json",
            "INSTANCETYPES\tTrue\tm5.large\n".into(),
            "ec2.json:1: expected value; a catalogue is the JSON output",
        ),
        ("ec2.json", "[\n{\"InstanceType\": \"a b\"}]".into(), "ec2.json:2: 'a b' is not the name"),
        ("ec2.json", "[{\"name\": \"A\", \"numberOfCores\": 1}]".into(), "az vm list-sizes"),
        (
            "prices.csv",
            "type;price\r\n\r\nm5.large;3,888\r\n".into(),
            "prices.csv:3: '3,888' is not clearly",
        ),
        ("prices.csv", "type,price\nm5.large,0,096\n".into(), "prices.csv:2: more cells"),
        (
            "prices.csv",
            format!("{PRICES}m5.large,0.03\n"),
            "prices.csv:8: m5.large costs 0.03 here and 0.096 above",
        ),
        (
            "memory.csv",
            MEMORY.replace("7600", "7782400"),
            "memory.csv:3: 7782400 MiB cannot be the memory of m5.large",
        ),
        (
            "memory.csv",
            "NodeName=ip-10-0-0-7 Boards=1 RealMemory=7600\n".into(),
            "--real-memory TYPE=FILE",
        ),
        (
            "memory.csv",
            "Low RealMemory (repo slurm small-1\n".into(),
            "whole \"Low RealMemory\" messages",
        ),
        ("trace", TRACE.replace("|2|", "|a|b|2|"), "trace:3: 7 fields where the header has 5"),
        (
            "trace",
            TRACE.replace("2026-03-01T00:10:00", "01/03/2026"),
            "trace:3: '01/03/2026' is not a time",
        ),
        ("trace", TRACE.replace('|', "  "), "trace:1: sacct's aligned output"),
        ("trace", TRACE.replace("|ReqMem", ""), "trace:1: this header has no ReqMem"),
        ("trace", "; log\n1 0 0 60 1\n".into(), "trace:2: expected the 18 fields"),
        ("trace", "\u{1f}\u{8b}\u{8}\0".into(), "trace is not text; unpack it"),
    ];
    for (name, contents, message) in cases {
        refused(name, &contents, message);
    }
}

#[test]
fn an_include_loop_is_an_error_however_it_is_spelt() {
    let site = Site::new();
    site.write("slurm.conf", "ClusterName=Site\nInclude parts/%c.conf\n")
        .write("parts/site.conf", "\ninclude ../parts/../slurm.conf\n");
    site.nodes("check slurm.conf").expect(2).says(&["parts/site.conf:2: include loop"]);
}

#[test]
fn damaged_files_give_an_answer_or_an_error_and_never_a_crash() {
    let swf = "; log\n1 0 5 900 2 -1 -1 2 -1 3145728 1 1 1 1 1 1 -1 -1\n";
    let topology = "NodeName=x Sockets=2 CoresPerSocket=2 ThreadsPerCore=2 CoreSpecCount=1 Gres=gpu:2 MemSpecLimit=1\nSuspendExcNodes=x:1\n";
    let files = [
        (
            "slurm.conf",
            format!("{SLURM_CONF}{topology}"),
            &["plan slurm.conf", "fit slurm.conf -n3"][..],
        ),
        ("cluster.yaml", INTRICATE.into(), &["plan cluster.yaml"]),
        ("ec2.json", ec2_catalog(), &["plan cluster.yaml"]),
        ("prices.csv", PRICES.into(), &["plan slurm.conf"]),
        ("memory.csv", MEMORY.into(), &["plan slurm.conf"]),
        ("trace", TRACE.into(), &["replay trace slurm.conf"]),
        ("trace", swf.into(), &["replay trace slurm.conf"]),
    ];
    let scraps = [
        "",
        "0",
        "-1",
        "4294967295",
        "99999999999999999999",
        "é",
        "\n",
        "\\\n",
        "\"",
        "#",
        "=",
        ":",
        ",",
        "[",
        "}",
        "|",
        " ",
        "- ",
    ];
    let random = &mut fastrand::Rng::with_seed(7);
    for (name, contents, commands) in files {
        let site = full_site();
        for _ in 0..40 {
            let mut damaged = contents.clone().into_bytes();
            for _ in 0..random.usize(1..3) {
                let start = random.usize(..damaged.len());
                let end = damaged.len().min(start + random.usize(..4));
                damaged.splice(start..end, scraps[random.usize(..scraps.len())].bytes());
            }
            site.write(name, &damaged);
            for command in commands {
                let finished = site.nodes(&format!("{command} {FACTS}"));
                assert!(
                    finished.status <= 2,
                    "{}\n{finished:?}",
                    String::from_utf8_lossy(&damaged)
                );
            }
        }
    }
}

#[test]
fn quotes_and_a_spreadsheets_errors_lose_no_job() {
    let jobs = |trace: &str| {
        full_site().write("trace", trace).json(&format!("replay trace slurm.conf {FACTS}"))["jobs"]
            .clone()
    };
    let header = "JobID|Submit|Elapsed|ReqCPUS|ReqMem\n";
    let rows = "# a note\n#N/A|5|60|1|1G\n#REF!|6|60|1|1G\n\"3\"|\"7\"|\"60\"|\"1\"|\"1G\"\n";
    assert_eq!(jobs(&[header, rows].concat()), 3);
}
