//! The manual's `farspan` lines, run as they are written on a real Slurm cluster. Those of
//! `farspan nodes` are run with its other tests, OpenSHMEM's with its own, and those that install by
//! `tools/test-install`.

use farspan_testkit::{Cluster, Run, manual};

const PAGES: &[&str] = &[
    "README.md",
    "docs/batch.md",
    "docs/existing-programs.md",
    "docs/flows.md",
    "docs/install.md",
    "docs/mpi.md",
    "docs/other-launchers.md",
    "docs/pools.md",
    "docs/running.md",
    "docs/schedulers.md",
    "docs/tutorial.md",
];

/// What the examples take the reader to have. `$1` is the flow of the manual's page on flows.
const FILES: &str = r#"mkdir -p target/release
    for program in sim plot worker simulate program ocean atmosphere campaign.sh job.sh target/release/squares; do
        printf '#!/bin/sh\n' >$program; chmod +x $program
    done
    printf '#!/bin/sh\n[ $# = 0 ] || exec python3 -m http.server --bind $2 $4\n' >server; chmod +x server
    touch input.txt script.py analyse.py; ln -s /usr/bin/python3 python
    echo ./sim >commands.txt; printf 'a\nb\n' >nodes; echo "$1" | tee flow.toml >campaign.toml"#;

#[test]
fn the_examples_run() {
    let cluster = Cluster::of(8).set("CLUSTER_CPUS", 16).set("CLUSTER_MEM_MB", 65536);
    let Some(cluster) = cluster.up() else { return };
    cluster.install(crate::FARSPAN);
    cluster.user(FILES).arg(manual::page("docs/flows.md").blocks("toml")[0]).succeed();
    for page in PAGES.iter().map(|name| manual::page(name)) {
        for block in page.blocks("sh") {
            let is_ours = |line: &&str| {
                let elsewhere =
                    ["farspan nodes", "farspan completions", "farspan man", "cargo ", "pip "];
                (line.contains("farspan ") && !elsewhere.iter().any(|words| line.contains(words)))
                    || *line == "# inside"
            };
            let lines: Vec<&str> = block.lines().filter(is_ours).collect();
            let script = lines.join("\n").replace("'n[", "'node[");
            let (outside, inside) = match script.split_once("# inside") {
                _ if block.starts_with("salloc") => ("", script.as_str()),
                parts => parts.unwrap_or((&script, "")),
            };
            // One example kills a step and then waits for it.
            let run = r#"PATH=$PATH:~; rm -rf flow.run; bash -exc "$1"
                [ -z "$2" ] || farspan pool -N4 -n32 -- bash -exc "${2/farspan wait/farspan wait || [ \$? = 143 ]}""#;
            cluster.user(&format!("set -e; {run}")).args([outside, inside]).succeed();
        }
    }
    let ids = "farspan status --json | python3 -c 'import json, sys; print(*(job[\"id\"] for job in json.load(sys.stdin) if job[\"id\"].isdigit()))'";
    cluster.user(&format!("farspan wait $({ids})")).succeed();
    cluster.assert_clean();
}

#[test]
fn the_examples_of_reports_write_their_pages() {
    let Some(cluster) = Cluster::of(2).up() else { return };
    cluster.install(crate::FARSPAN);
    let node = "SelectTypeParameters=CR_CPU_Memory\nPartitionName=main Nodes=ALL Default=YES\n\
                NodeName=n[1-2] CPUs=2 State=CLOUD RealMemory=";
    cluster.write("old.conf", &format!("{node}7000\n"));
    cluster.write("new.conf", &format!("{node}8192\n"));
    let trace = "JobID|Partition|Submit|ElapsedRaw|ReqNodes|ReqCPUS|ReqMem\n1|main|0|600|1|1|4G\n";
    cluster.write("jobs.txt", trace);
    for block in manual::page("docs/reports.md").blocks("sh") {
        // Every metric would take an unoptimised build minutes.
        let script = block.replace("farspan bench", "farspan bench --only put8");
        cluster.user(r#"bash -exc "$1""#).arg(script).succeed();
    }
    for (file, text) in [("job", "hostname"), ("replay", "new.conf"), ("bench", "put8")] {
        let page = std::fs::read_to_string(cluster.home().join(format!("{file}.html"))).unwrap();
        assert!(page.contains(text), "{file}.html lacks {text}");
    }
    cluster.assert_clean();
}
