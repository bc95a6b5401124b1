//! The memory that ranks are offered is memory that they can use.

use farspan_testkit::{Cluster, Run};

use crate::*;

/// Fills all of `FARSPAN_MEMORY`, and holds it until `$1` such ranks have done so.
const FILL: &str = r#"#!/bin/bash
mkfifo "full.$FARSPAN_STEP.$FARSPAN_RANK"
dd if=/dev/zero bs="$FARSPAN_MEMORY" count=1 iflag=fullblock status=none | {
    head -c 1 >/dev/null
    touch "holding.$FARSPAN_STEP.$FARSPAN_RANK"
    until (($(ls holding.* | wc -l) >= $1)); do sleep 0.1; done
    cat >/dev/null
}
((PIPESTATUS[0] == 0)) && echo "$((FARSPAN_MEMORY >> 20))"
"#;

#[test]
fn ranks_that_touch_all_they_are_offered_survive_on_a_shared_node() {
    let Some(cluster) = cluster(1) else { return };
    cluster.write("fill", FILL);
    let offered = cluster.user("salloc -Q -n 4 --mem 1G farspan run ./fill 4").succeed();
    let total: u32 = offered.lines().map(|mib| mib.parse::<u32>().unwrap()).sum();
    assert!((820..1024).contains(&total), "{offered}");
}

#[test]
fn a_ulimit_on_memory_bounds_what_is_offered() {
    for option in ["-v", "-d"] {
        let script =
            format!("ulimit {option} 524288; farspan run sh -c 'echo $((FARSPAN_MEMORY >> 20))'");
        assert_eq!(Desk::new().sh(&script).succeed(), "422\n", "{option}");
        let plan = Desk::new()
            .sh(&format!("ulimit {option} 524288; farspan run --dry-run true"))
            .succeed();
        assert!(plan.contains("422 MiB"), "{plan}");
    }
}

#[test]
fn two_jobs_survive_on_a_node_that_has_less_than_slurm_believes() {
    let Some(cluster) =
        with_farspan(Cluster::of(1).set("CLUSTER_MEM_MB", 2048).set("CLUSTER_PHYS_MB", 1500))
    else {
        return;
    };
    cluster.write("fill", FILL);
    let jobs = [(); 2].map(|()| cluster.user("farspan run --mem 1G ./fill 2").start());
    for job in jobs {
        assert_eq!(job.finish().expect(0).stdout, "648\n");
    }
}
