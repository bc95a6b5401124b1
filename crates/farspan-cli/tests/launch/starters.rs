//! Agents started by ssh and by both mpiruns: one on each node, unbound, or not at all.

use farspan_testkit::Run;

use crate::*;

const WHERE: &str = "sh -c 'echo $(hostname) $(OMP_NUM_THREADS= nproc) \"$X\" ${OMPI_MCA_orte_hnp_uri-}${HYDI_CONTROL_FD-}'";

#[test]
fn each_mpirun_spreads_agents_under_slurm_and_over_ssh() {
    let Some(cluster) = cluster(3) else { return };
    let expected: Vec<String> = (1..=3)
        .map(|node| format!("node{node} {} a b,c", farspan_host::affinity().len()))
        .collect();
    for starter in ["mpirun.openmpi", "/usr/bin/mpiexec.mpich", "ssh"] {
        let run = format!("env 'X=a b,c' farspan run --starter {starter} --bind none -n 3");
        let job = "salloc -Q -N 3 --ntasks-per-node=4";
        for script in [
            format!("{job} {run}"),
            format!("{job} srun -n 1 -N 1 -c 1 --mem 100M {run}"),
            format!("{run} --hosts 'node[1-3]'"),
        ] {
            let finished = cluster.user(&format!("{script} {WHERE}")).finish().expect(0);
            assert_eq!(
                finished.sorted_lines().iter().map(|line| line.trim_end()).collect::<Vec<_>>(),
                expected,
                "{script}"
            );
        }
    }
    assert!(cluster.user("farspan doctor").succeed().contains("(Open MPI 4."));
    cluster.assert_clean();
}

#[test]
fn agents_that_pile_up_stop_the_job_before_the_program_starts() {
    let Some(cluster) = cluster(2) else { return };
    cluster.write("mpiexec", "#!/bin/bash\nexec mpiexec.mpich \"${@/node2:1/node1:1}\"\n");
    for flags in ["--hosts node1,node2 --starter ./mpiexec", "--hosts node1,10.77.0.1"] {
        let finished = cluster.user(&format!("farspan run {flags} touch ran")).finish().expect(125);
        finished.says(&["each of 2 hosts", "landed on 1 host (node1)", "was not started"]);
    }
    assert!(!cluster.home().join("ran").exists());
    cluster.assert_clean();
}

#[test]
fn ssh_takes_a_host_file_and_puts_up_with_a_talkative_login() {
    let Some(cluster) = cluster(2) else { return };
    cluster.write(".bashrc", "[[ $HOSTNAME = node* ]] || return; echo Welcome; echo to the cluster >&2; export SETUP=remote\n");
    cluster.write("hosts", "\u{feff}# ours\r\nnode1 slots=1\r\n\r\nnode2:2\r\n");
    let finished = cluster
        .user("SETUP=local farspan run --hostfile hosts sh -c 'echo $(hostname) $SETUP'")
        .finish()
        .expect(0);
    assert_eq!(finished.sorted_lines(), ["node1 local", "node2 local", "node2 local"]);
    cluster
        .user("farspan run --hosts node1,nowhere true")
        .finish()
        .expect(125)
        .says(&["did not start on nowhere", "Could not resolve"]);
    cluster.assert_clean();
}
