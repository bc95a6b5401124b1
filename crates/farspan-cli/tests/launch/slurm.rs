//! `farspan run` on real Slurm: from the login node, and inside every kind of job.

use farspan_testkit::Run;

use crate::*;

#[test]
fn hello_crosses_nodes_from_the_login_node_and_inside_an_allocation() {
    let Some(cluster) = cluster(4) else { return };
    for inside in ["", "salloc -Q -N 4 -c 2"] {
        let four = cluster.user(&format!("{inside} farspan hello -N 4")).finish().expect(0);
        for (rank, line) in four.sorted_lines().into_iter().enumerate() {
            assert!(
                line.contains(&format!("{rank} of 4 on node{}", rank + 1))
                    && line.contains("tcp")
                    && !line.contains("shared"),
                "{line}"
            );
        }
        let mixed = cluster.user(&format!("{inside} farspan hello -N 2 -n 4")).succeed();
        assert_eq!(
            (four.sorted_lines().len(), mixed.matches("shared memory and tcp").count()),
            (4, 4),
            "{mixed}"
        );
    }
    cluster.assert_clean();
}

#[test]
fn ranks_spread_and_slurms_variables_describe_them() {
    let Some(cluster) = cluster(3) else { return };
    cluster.write("who", "#!/bin/sh\necho $SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID $(hostname) ${FARSPAN_TICKET-}$FARSPAN_HEAD_ADDR\n");
    let run = |script: &str| {
        cluster.user(script).finish().expect(0).sorted_lines().join(", ").replace(" 10.77.0.1", "")
    };
    assert_eq!(
        run("salloc -Q -N 3 --exclusive farspan run -n 3 ./who"),
        "0/3 0 node1, 1/3 0 node2, 2/3 0 node3"
    );
    assert_eq!(
        run("salloc -Q -N 3 --exclusive farspan run -N 2 -n 3 ./who"),
        "0/3 0 node1, 1/3 1 node1, 2/3 0 node2"
    );
    let bytes = r#"X=$'a,b \n\xff' farspan run -N 2 sh -c 'printf "%s%s" "$X" "$1" | od -An -tx1' sh $'\'\xfe'"#;
    assert_eq!(cluster.user(bytes).succeed(), " 61 2c 62 20 0a ff 27 fe\n".repeat(2));
    let plan = cluster.user("salloc -Q -N 2 --mem 1G farspan run --dry-run true").succeed();
    assert!(
        plan.contains("inside job")
            && plan.contains("srun --ntasks=2 --overlap")
            && plan.contains("908 MiB"),
        "{plan}"
    );
}

#[test]
fn each_rank_has_a_gpu_of_its_own_however_the_job_asked_for_them() {
    let Some(cluster) = with_farspan(Cluster::of(2).set("CLUSTER_GPUS", 4)) else { return };
    cluster.write("who", "#!/bin/sh\necho $(hostname):$CUDA_VISIBLE_DEVICES\n");
    let direct = "--direct --starter-arg=--mpi=pmi2";
    let even = "--ntasks-per-node 2 -N 2";
    let (four, six) =
        ("node1:0 node1:1 node2:0 node2:1", "node1:0 node1:1 node1:2 node1:3 node2:0 node2:1");
    for (run, expected) in [
        ("farspan run -N 2 -n 4 --gpus-per-rank 1".into(), four),
        ("farspan run -n 6 --gpus-per-rank 1".into(), six),
        (format!("salloc -Q {even} --gres gpu:2 farspan run"), four),
        (format!("salloc -Q {even} --gpus-per-task 1 farspan run"), four),
        (format!("salloc -Q {even} --gpus-per-task 1 farspan run {direct}"), four),
        (format!("salloc -Q {even} --gpus-per-task 1 farspan run --starter mpiexec.mpich"), four),
        (format!("salloc -Q {even} --gpus-per-task 1 srun -N 1 -n 1 farspan run"), four),
        ("salloc -Q -n 6 --gpus 6 farspan run --gpus-per-rank 1".into(), six),
        ("salloc -Q -N 2 --gpus 8 farspan run".into(), "node1:0,1,2,3 node2:0,1,2,3"),
        (format!("salloc -Q -n 6 --gpus-per-task 1 farspan run {direct}"), six),
    ] {
        let ran = cluster.user(&format!("{run} ./who")).finish().expect(0);
        assert_eq!(ran.sorted_lines().join(" "), expected, "{run}");
    }
}

#[test]
fn a_nested_run_gets_the_whole_job_whatever_the_outer_step_has() {
    let Some(cluster) = cluster(2) else { return };
    // The third figure is the CPUs that the kernel allows, which an inherited binding would cut.
    cluster.write("inner", "#!/bin/sh\nfarspan run -N 2 sh -c 'echo $FARSPAN_CPUS $((FARSPAN_MEMORY >> 20)) $(OMP_NUM_THREADS= nproc)'; farspan run echo task\n");
    let outers = [
        "salloc -Q JOB ./inner",
        "salloc -Q JOB srun -N 1 -n 1 -c 1 --exact --mem=100M --cpu-bind=cores ./inner",
        "salloc -Q JOB script -qec 'srun --pty ./inner' /dev/null",
        "SLURM_EXACT=1 SRUN_CPUS_PER_TASK=1 salloc -Q JOB ./inner",
        "sbatch -Q --wait -o batch.out JOB inner && cat batch.out",
    ];
    let whole = format!("4 {{}} {}", farspan_host::affinity().len());
    for (memory, offered) in [("--mem=1G", 908), ("--mem-per-cpu=200", 696), ("", 1881)] {
        for outer in outers {
            let script = outer.replace("JOB", &format!("-N 2 --ntasks-per-node=4 {memory}"));
            // A terminal adds carriage returns, and echoes the end of its input.
            let output = cluster.user(&script).succeed().replace('\r', "").replace("^@", "");
            let expected = format!("{}\n", whole.replace("{}", &offered.to_string())).repeat(2)
                + &"task\n".repeat(8);
            assert_eq!(output, expected, "{script}");
        }
    }
    let uneven = "salloc -Q -N 2 -n 10 --mem-per-cpu=100 farspan run";
    let shares = cluster
        .user(&format!("{uneven} -N 2 sh -c 'echo $FARSPAN_CPUS $((FARSPAN_MEMORY >> 20))'"))
        .finish()
        .expect(0);
    assert_eq!(shares.sorted_lines(), ["2 130", "8 696"]);
    assert_eq!(
        cluster.user(&format!("{uneven} hostname | sort | uniq -c | tr -s ' '")).succeed(),
        " 8 node1\n 2 node2\n"
    );
    cluster.assert_clean();
}

#[test]
fn what_cannot_be_had_is_refused_with_both_numbers() {
    let Some(cluster) = cluster(2) else { return };
    let job = "salloc -Q -N 2 -c 2 --mem 1G";
    for (script, status, words) in [
        (format!("{job} farspan run -N 3 true"), 2, "needs 3 nodes, but the job has 2"),
        (
            format!("{job} farspan run -n 2 -c 3 true"),
            2,
            "needs 6 CPUs for 2 ranks, but the job has 4",
        ),
        (
            format!("{job} farspan run --mem 2G true"),
            2,
            "needs 2 GiB of memory for 1 rank on node1, but the job has 1 GiB",
        ),
        ("farspan run -N 3 true".into(), 2, "needs 3 nodes, but partition main has 2"),
        (
            "farspan run --mem 9G true".into(),
            2,
            "needs 9 GiB on a node, but partition main has at most 4 GiB",
        ),
        ("farspan submit -N 3 true".into(), 2, "needs 3 nodes, but partition main has 2"),
        ("farspan run -p nosuch true".into(), 125, "invalid partition"),
        ("salloc -Q -N 1 : -N 1 farspan run true".into(), 125, "heterogeneous"),
    ] {
        cluster.user(&script).finish().expect(status).says(&[words]);
    }
    cluster.assert_clean();
}

#[test]
fn a_wait_in_the_queue_is_explained_and_leaves_nothing_when_abandoned() {
    let Some(cluster) = cluster(1) else { return };
    let blocker = cluster
        .user("sbatch --parsable --exclusive -t 30 -o /dev/null --wrap 'sleep 600'")
        .succeed();
    cluster
        .user("farspan run --queue-timeout 2 true")
        .finish()
        .expect(125)
        .says(&["no nodes after 2s", "farspan submit"]);
    assert_eq!(cluster.user("squeue -h -o %i").succeed(), blocker);
    for signal in [SIGINT, SIGKILL] {
        let waiting = cluster.user("farspan run true & echo $! >pid; wait $!").start();
        waiting.await_text("is waiting (", 1);
        if signal == SIGINT {
            waiting.await_text("estimated start 2", 1);
        }
        cluster.user(&format!("kill -{signal} $(cat pid)")).succeed();
        waiting.finish().expect(128 + signal).says(&["farspan submit"]);
    }
    farspan_testkit::eventually("the queue to empty", || {
        (cluster.user("squeue -h -o %i").succeed() == blocker).then_some(())
    });
    let patient = cluster.user("farspan run hostname").start();
    patient.await_text("is waiting (", 1);
    cluster.user(&format!("scancel {blocker}")).succeed();
    assert_eq!(patient.finish().expect(0).stdout, "node1\n");
    cluster.assert_clean();
}

#[test]
fn a_start_that_does_not_happen_ends_with_the_cause() {
    let Some(cluster) = cluster(2) else { return };
    // Without the leave to overlap, the inner step waits for ever behind the outer one.
    cluster.write("srun", "#!/bin/bash\nfor arg; do [[ $arg = --overlap ]] || args+=(\"$arg\"); done; exec /usr/bin/srun \"${args[@]}\"\n");
    let stuck = "salloc -Q -N 1 srun env FARSPAN_START_TIMEOUT=2 farspan run --starter ./srun true";
    cluster
        .user(stuck)
        .finish()
        .expect(125)
        .says(&["did not start on node1", "nothing was heard in 2s"]);

    let on_node1 = "mkdir -p /run/scratch/bin; cp $(which farspan) /run/scratch/bin; /run/scratch/bin/farspan run";
    for flags in ["", "--hosts node1,node2"] {
        let script = format!("salloc -Q -N 2 srun -N 1 -n 1 sh -c '{on_node1} {flags} true'");
        cluster
            .user(&script)
            .finish()
            .expect(125)
            .says(&["/run/scratch/bin/farspan, did not start on node2", "same path"]);
    }
    cluster.assert_clean();
}

#[test]
fn what_the_controller_said_of_a_job_serves_its_next_launch_and_no_other_jobs() {
    let Some(cluster) = cluster(1) else { return };
    cluster.write("scontrol", "#!/bin/sh\necho >>~/asked; exec /usr/bin/scontrol \"$@\"\n");
    // Only the controller knows the job's memory once the variable has gone.
    let launches = |mem: &str, between: &str| {
        let run = "farspan run sh -c 'echo $((FARSPAN_MEMORY >> 20))'";
        let inside = format!("unset SLURM_MEM_PER_NODE; PATH=~:$PATH; {run}; {between}; {run}");
        let job = format!(r#"rm -f asked; salloc -Q --mem {mem} bash -c "$1"; wc -l <asked"#);
        cluster.user(&job).arg(inside).succeed()
    };
    let note = "~/.local/state/farspan/allocations/*";
    assert_eq!(launches("1G", &format!("touch -d '1 min ago' {note}")), "908\n908\n2\n");
    assert_eq!(launches("2G", &format!("touch {note}")), "1881\n1881\n1\n");
    assert_eq!(launches("1G", "export SLURM_RESTART_COUNT=1"), "908\n908\n2\n");
}
