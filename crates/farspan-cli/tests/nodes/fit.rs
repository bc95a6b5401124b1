//! What `fit` says about one request. `agreement` compares its choice of nodes with Slurm's.

use farspan_plan::Size;
use farspan_plan::budget::Limits;

use crate::support::{FACTS, Site, assert_mentions};

#[test]
fn at_95_percent_half_a_machine_strands_the_other_half() {
    let said = Site::new().nodes(&format!("fit slurm.conf {FACTS} --mem 4G")).expect(0).stdout;
    assert_mentions(
        &said,
        &["gets small-1 in partition main", "* small-[1-4] strands 1 CPU, 3686 MiB 1 0.0960"],
    );
}

#[test]
fn a_whole_round_request_goes_to_a_larger_machine_or_nowhere() {
    let site = Site::new();
    assert_mentions(
        &site.nodes("fit slurm.conf --mem 8G").expect(0).stdout,
        &["gets big-1", "needs 8192 MiB, has 7782"],
    );
    assert_mentions(
        &site.nodes("fit slurm.conf --mem 128G").expect(1).stdout,
        &["No node of partition main"],
    );
    assert_mentions(&site.nodes("fit slurm.conf -N 7").expect(1).stdout, &["too few nodes"]);
    site.nodes("fit slurm.conf -p mian").expect(2).says(&["the nearest is main"]);
}

#[test]
fn farspan_memory_is_the_launchers_budget_divided_among_the_ranks() {
    let fit = Site::new().json(&format!("fit slurm.conf {FACTS} -N1 -n2 --mem 7782"));
    let (asked, physical) = (Some(Size::mib(7782)), Size::mib(7600));
    let budget = Limits { grant: asked, cgroup: asked, physical, configured: asked }.budget();
    assert!(budget < physical);
    assert_eq!(fit["groups"][0]["fits"]["farspan_memory"], budget.0 / 2);
}

#[test]
fn weights_order_stopped_nodes_only_from_slurm_23_02() {
    let site = Site::new();
    assert_eq!(site.json("fit slurm.conf --slurm 23.02")["nodes"], "small-1");
    site.write("slurm.conf", site.read("slurm.conf").replace("Weight=1", "Weight=3"));
    assert_eq!(site.json("fit slurm.conf --slurm 23.02")["nodes"], "big-1");
    assert_eq!(site.json("fit slurm.conf --slurm 22.05.8")["nodes"], "small-1");
}

#[test]
fn a_node_that_is_always_on_comes_before_a_lighter_one_that_is_not() {
    let site = Site::new();
    site.write("slurm.conf", site.read("slurm.conf") + "SuspendExcNodes=big-2\n");
    assert_eq!(site.json("fit slurm.conf")["nodes"], "big-2");
}
