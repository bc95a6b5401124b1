//! `farspan env`, in a shell that is a step of a Slurm job with a part of each node.

use crate::*;

/// The outer step has one CPU, and holds all of its node's memory.
fn nested(cluster: &Cluster, script: &str) -> String {
    let shell = "salloc -Q -N 2 --ntasks-per-node 4 --mem 2G srun -N 1 -n 1 -c 1 bash -ec \"$1\"";
    cluster.user(shell).arg(format!("eval \"$(farspan env)\"\n{script}")).succeed()
}

#[test]
fn srun_and_both_mpiruns_start_at_once_spread_out_and_unbound() {
    on_cluster(|cluster| {
        cluster.write("where", "#!/bin/sh\necho $(hostname) $(env -u OMP_NUM_THREADS nproc)\n");
        let script = "for launcher in srun mpirun.openmpi mpiexec.mpich; do $launcher -n 2 ./where | sort; done";
        let whole = cluster.user("srun -N 1 -n 1 -c 4 nproc").succeed();
        assert_eq!(nested(cluster, script), format!("node1 {whole}node2 {whole}").repeat(3));
    });
}

#[test]
fn gasnets_templates_start_one_process_a_node_within_the_jobs_memory() {
    on_cluster(|cluster| {
        // This is what gasnetrun makes of a template.
        let script = r#"for template in "$MPIRUN_CMD" "$PMIRUN_CMD"; do
                $(echo $template | sed 's/%[MN]/2/g; s/%P/env A=b hostname/; s/%A/-s/') | sort
            done
            echo $GASNET_PHYSMEM_MAX $GASNET_MAX_SEGSIZE $CHPL_RT_MAX_HEAP_SIZE"#;
        assert_eq!(nested(cluster, script), "node1\nnode2\n".repeat(2) + "1881M 1598MB/H 1598M\n");
    });
}

#[test]
fn a_batch_script_keeps_its_task_count_and_a_login_shell_is_refused() {
    on_cluster(|cluster| {
        let script = r#"salloc -Q -N 2 -n 6 bash -c 'eval "$(farspan env)"; srun hostname; mpiexec.mpich -n 6 hostname' | wc -l"#;
        assert_eq!(cluster.user(script).succeed(), "12\n");
        assert_eq!(
            cluster.user("farspan env").finish().expect(2).says(&["not inside a slurm job"]).stdout,
            ""
        );
    });
}

#[test]
fn gasnetrun_takes_farspan_for_no_other_launcher() {
    // It reads the help, and adds the flags of a launcher that it finds named there.
    let help = Command::new(FARSPAN).args(["run", "-h"]).succeed();
    for sign in ["Open MPI", "OpenRTE", "mpiexec", "MVAPICH", "Usage: srun", "jsrun --usage"] {
        assert!(!help.contains(sign), "{sign}");
    }
}

#[test]
fn every_shell_reads_the_same_values_and_every_line_is_explained() {
    let Some(desk) = Desk::new() else { return };
    let install = r#"dir='it'\''s$HOME!1"\\`x'; mkdir -p "$dir"; cp -u $(which farspan) "$dir"; PATH=$PWD/$dir:$PATH"#;
    let expected = format!(
        r#"{}/it's$HOME!1"\\`x/farspan run -N %M -n %N -- %P %A{}"#,
        desk.0.path().display(),
        "\n"
    );
    for shell in [
        r#"dash -c 'eval "$(farspan env)"; printenv MPIRUN_CMD'"#,
        r#"tcsh -c 'eval "`farspan env`"; printenv MPIRUN_CMD'"#,
        r#"tcsh -c 'farspan env > job.csh; source job.csh; printenv MPIRUN_CMD'"#,
        "fish -c 'farspan env | source; printenv MPIRUN_CMD'",
    ] {
        assert_eq!(desk.sh(&format!("{install}; {shell}")).succeed(), expected, "{shell}");
    }
    let exports = desk.sh("farspan env").succeed();
    let starts: String = exports.lines().map(|line| &line[..1]).collect();
    assert_eq!(starts, "#e".repeat(10));
}
