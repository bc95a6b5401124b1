//! `replay` on traces small enough to work out on paper.

use serde_json::Value;

use crate::support::{FACTS, SLURM_CONF, Site, assert_mentions, list, text};

const HEADER: &str = "JobID|Partition|Submit|ElapsedRaw|ReqNodes|ReqCPUS|ReqMem\n";

fn site(jobs: &str) -> Site {
    let site = Site::new();
    site.write("trace", format!("{HEADER}{jobs}"));
    site.write("nominal.conf", SLURM_CONF.replace("7782", "8192").replace("124518", "131072"));
    site
}

/// Each job as `nodes@start`.
fn placements(site: &Site, arguments: &str) -> Vec<String> {
    let result = site.json(&format!("replay trace {arguments} --jobs"));
    let brief = |job: &Value| format!("{}@{}", text(&job["nodes"]), job["start"]);
    list(&result["runs"][0]["placements"]).iter().map(brief).collect()
}

#[test]
fn two_halves_cost_half_as_much_at_nominal_and_the_output_claims_no_forecast() {
    // 5 minutes' boot, 45 of work and 10 of idling make an hour.
    let site = site("1|main|0|2700|1|1|4G\n2|main|0|2700|1|1|4G\n");
    let said = site
        .nodes(&format!("replay trace slurm.conf nominal.conf {FACTS} --boot 5m"))
        .expect(0)
        .stdout;
    assert_mentions(
        &said,
        &[
            "Node-hours 2.0 1.0 (-50.0%)",
            "Cost 0.19 0.10 (-50.0%)",
            "Mean wait 5m 5m",
            "a comparison, not a forecast",
        ],
    );
}

#[test]
fn a_small_job_joins_a_large_running_node_unless_partitions_keep_it_off() {
    let site = site("1|main|0|1000|1|1|64G\n2|main|500|1000|1|1|1G\n3|main|9000|10|1|1|1G\n");
    assert_eq!(
        placements(&site, "slurm.conf --boot 100"),
        ["big-1@100", "big-1@500", "small-1@9100"]
    );
    site.write("sized.conf", format!("{SLURM_CONF}PartitionName=od-8-gb Nodes=small-[1-4]\n"));
    assert_eq!(placements(&site, "sized.conf --boot 100 --smallest-partition")[1], "small-1@600");
}

#[test]
fn a_running_node_comes_before_a_lighter_booting_one_only_from_slurm_25_05() {
    let site = site("1|main|0|5000|1|15|64G\n2|main|200|5000|1|2|1G\n3|main|210|10|1|1|1G\n");
    site.write("slurm.conf", SLURM_CONF.replace("CPUs=2", "CPUs=4"));
    assert_eq!(placements(&site, "slurm.conf --boot 100 --slurm 24.11")[2], "small-1@300");
    assert_eq!(placements(&site, "slurm.conf --boot 100 --slurm 25.05")[2], "big-1@210");
}

#[test]
fn a_waiting_job_holds_back_later_ones_only_from_the_nodes_it_could_use() {
    let site = site(
        "1|main|0|1000|2|2|200G\n2|main|1|1000|1|1|100G\n3|main|2|10|1|4|1G\n4|main|3|10|1|1|1G\n",
    );
    assert_eq!(
        placements(&site, "slurm.conf --boot 0"),
        ["big-[1-2]@0", "big-1@1000", "big-1@1000", "small-1@3"]
    );
}

#[test]
fn a_node_stops_after_its_idle_time_and_is_unavailable_while_it_does() {
    let site = site("1|main|0|100|1|1|1G\n2|main|140|100|1|1|1G\n3|main|300|100|1|1|1G\n");
    site.write("one.conf", "SuspendTime=50\nSuspendTimeout=40\nNodeName=n RealMemory=2048 State=CLOUD\nPartitionName=main Nodes=n\n");
    assert_eq!(placements(&site, "one.conf --boot 10"), ["n@10", "n@140", "n@340"]);
    let run = &site.json("replay trace one.conf --boot 10")["runs"][0];
    assert_eq!(
        (&run["boots"], (run["node_hours"].as_f64().unwrap() * 3600.0).round()),
        (&2.into(), 290.0 + 160.0)
    );
}

#[test]
fn jobs_that_one_configuration_refuses_are_left_out_of_both() {
    let site = site("1|gone|0|3600|1|1|1G\n2|main|0|3600|1|1|128G\n");
    let result = site.json("replay trace slurm.conf nominal.conf");
    assert_eq!((&result["jobs"], &result["refused_jobs"]), (&1.into(), &1.into()));
    assert_eq!([0, 1].map(|run| result["runs"][run]["refused_jobs"].clone()), [1, 0]);
    assert_eq!(result["runs"][0]["node_hours"], result["runs"][1]["node_hours"]);
    assert_eq!(
        (&result["runs"][0]["moved_jobs"], &result["runs"][0]["cost"]),
        (&1.into(), &Value::Null)
    );
}

#[test]
fn the_series_add_up_to_the_totals_and_nodes_that_never_stop_are_paid_throughout() {
    let random = &mut fastrand::Rng::with_seed(1);
    let job = |id| {
        format!(
            "{id}|main|{}|{}|1|{}|{}G\n",
            random.u32(..400_000),
            random.u32(..9000),
            random.u32(1..4),
            random.u32(1..9)
        )
    };
    let site = site(&(0..2000).map(job).collect::<String>());
    site.write("slurm.conf", format!("{SLURM_CONF}SuspendExcNodes=big-[1-2]\n"));
    let result = site.json(&format!("replay trace slurm.conf nominal.conf {FACTS}"));
    let number = |value: &Value| value.as_f64().unwrap();
    for run in list(&result["runs"]) {
        let hours = |name: &str| {
            list(&run["series"][name]).iter().map(number).sum::<f64>()
                * number(&run["series"]["step_seconds"])
                / 3600.0
        };
        assert!((100..=200).contains(&list(&run["series"]["nodes"]).len()));
        assert!((hours("nodes") - number(&run["node_hours"])).abs() < 0.1);
        assert!((hours("cost_per_hour") - number(&run["cost"])).abs() < 0.1);
        assert!(
            (hours("waiting_jobs") - number(&run["wait"]["mean"]) * 2000.0 / 3600.0).abs() < 0.1
        );
    }
    let always_on = number(&result["runs"][0]["groups"][1]["node_hours"]);
    assert!((always_on - 2.0 * number(&result["seconds"]) / 3600.0).abs() < 1e-6);
}

#[test]
fn sacct_in_its_many_forms_and_the_standard_workload_format_read_alike() {
    let site = site("1|main|0|90000|1|2|6G\n2|main|60|600|2|32|64G\n");
    let expected = placements(&site, "slurm.conf");
    assert_eq!(expected, ["small-1@180", "big-[1-2]@240"]);
    for trace in [
        "JobIDRaw|Submit|Start|End|State|ReqNodes|ReqCPUS|ReqMem\n\
         2|2026-03-01T00:01:00|2026-03-01T05:00:00|2026-03-01T05:10:00|CANCELLED by 7|2|32|32Gn\n\
         2.batch|2026-03-01T05:00:00|2026-03-01T05:00:00|2026-03-01T05:10:00|CANCELLED|1|16|\n\
         1|2026-03-01T00:00:00|2026-03-01T00:00:00|2026-03-02T01:00:00|COMPLETED|1|2|3Gc\n\
         3|2026-03-01T00:02:00|None|2026-03-01T00:03:00|CANCELLED|1|1|1G\n\
         4|2026-03-01T00:02:00|2026-03-01T00:03:00|Unknown|RUNNING|1|1|1G\n",
        "$ sacct -p\r\njobid|submit|eligible|elapsed|reqtres|\r\n\r\n1|5|1000|1-01:00:00|cpu=2,mem=6144M,node=1|\r\n2|7|1060|00:10:00|billing=32,cpu=32,mem=64G,node=1|\r\n",
        "JobID,Submit,Elapsed,ReqTRES\n1,2026-03-01 00:00:00,1-01:00:00,\"cpu=2,mem=6G\"\n2,2026-03-01 00:01:00,10:00,\"cpu=32,mem=64G\"\n",
        "; Version: 2.2\n; Note: job, submit, wait\n\
         1 0 5 90000.0 2 -1 -1 2 -1 3145728 1 1 1 1 1 1 -1 -1\n\n\
         2\t60 5 600 32 -1 2097152 -1 -1 -1 1 1 1 1 1 1 -1 -1\n\
         3 70 -1 -1 -1 -1 -1 4 -1 -1 5 1 1 1 1 1 -1 -1\n",
    ] {
        site.write("trace", trace);
        assert_eq!(placements(&site, "slurm.conf"), expected, "{trace}");
    }
}
