//! Dry runs on a machine that has a job's variables and none of the scheduler's commands.

use std::process::Command;

use farspan_testkit::{Finished, Run};

/// `hosts` is a file in the working directory.
fn plan(variables: &[(&str, &str)], hosts: &str, arguments: &str) -> Finished {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("hosts"), hosts).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_farspan"));
    command.env_clear().env("HOME", home.path()).env("PATH", home.path()).current_dir(home.path());
    let (verb, rest) = arguments.split_once(' ').unwrap();
    let said = command
        .envs(variables.iter().copied())
        .args([verb, "--dry-run"])
        .args(rest.split(' '))
        .finish();
    assert_eq!(std::fs::read_dir(home.path()).unwrap().count(), 1, "a dry run wrote something");
    said
}

#[track_caller]
fn shows(said: Finished, phrases: &[&str]) -> String {
    let text = said.expect(0).stdout;
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "no {phrase:?} in:\n{text}"));
    text
}

#[test]
fn a_slurm_job_is_planned_from_its_variables() {
    let job = [("SLURM_JOB_ID", "7"), ("SLURM_JOB_NODELIST", "n[1-3]")];
    shows(plan(&job, "", "run prog"), &["srun --ntasks=3", "3 ranks on 3 nodes", "n3"]);
}

#[test]
fn a_pbs_job_is_planned_from_its_node_file() {
    let job = [("PBS_JOBID", "7.head"), ("PBS_NODEFILE", "hosts")];
    let said = plan(&job, "b.x\nb.x\nb.y\nb.y\n", "run prog");
    shows(
        said,
        &["inside job 7.head", "pbsdsh -n 0 --", "pbsdsh -n 2 --", "4 ranks on 2 nodes", "b.y"],
    );
    plan(&job, "\n", "run prog").expect(125).says(&["names no host"]);
}

#[test]
fn the_launch_node_is_left_out_on_csm_and_only_there() {
    let hosts = format!("batch1 1 {}", (1..=600).map(|n| format!("c{n} 42 ")).collect::<String>());
    let job = [("LSB_JOBID", "9"), ("LSB_MCPU_HOSTS", &hosts), ("CSM_ALLOCATION_ID", "3")];
    let text =
        shows(plan(&job, "", "run prog"), &["jsrun -n 600 -r 1 -a 1", "600 ranks on 600 nodes"]);
    assert!(!text.contains("batch1"));
    shows(plan(&job[..2], "", "run -N601 prog"), &["blaunch -n -no-shell -z 'batch1 c1 "]);
    let uneven = plan(&job, "", "run --direct -N2 -n3 prog");
    shows(uneven, &["rank: 1: { host: 1; cpu: * }", "rank: 2: { host: 2; cpu: * }"]);
}

#[test]
fn a_request_shows_its_command_and_its_script() {
    for verb in ["run", "submit"] {
        let request = |name| format!("{verb} --scheduler {name} -N2 -n4 -c3 --mem 2G -t 90s prog");
        let pbs = [
            "select=2:ncpus=6:mpiprocs=2:mem=2048mb",
            "place=scatter",
            "walltime=00:02:00",
            "#!/bin/sh",
        ];
        shows(plan(&[], "", &request("pbs")), &pbs);
        let lsf =
            ["-n 12 -M 2048MB -hl", "span[ptile=6] rusage[mem=2048MB/host]", "-W 2", "#!/bin/sh"];
        shows(plan(&[], "", &request("lsf")), &lsf);
    }
}

#[test]
fn what_would_fill_memory_is_refused_first() {
    let job = [("LSB_JOBID", "9"), ("LSB_MCPU_HOSTS", "a 4000000000")];
    plan(&job, "", "run prog").expect(125).says(&["4000000000 CPUs, and the limit is"]);
    plan(&[], "n[1-1000]:65536", "run --hostfile hosts prog").expect(2).says(&["the limit is"]);
    for arguments in ["run --hostfile /dev/zero prog", "submit --scheduler pbs --script /dev/zero"]
    {
        plan(&[], "", arguments).expect(2).says(&["larger than the limit of 64 MiB"]);
    }
}

#[test]
fn a_flow_on_thousands_of_whole_nodes_is_planned_in_little_memory() {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("flow.toml"), "[step.a]\ncommand = ['true']\n").unwrap();
    let line = r#"ulimit -d 300000; exec "$0" flow --dry-run --scheduler lsf -N 20000 --exclusive flow.toml"#;
    let mut command = Command::new("/bin/sh");
    command.env_clear().env("HOME", home.path()).env("PATH", home.path()).current_dir(home.path());
    shows(command.args(["-c", line, env!("CARGO_BIN_EXE_farspan")]).finish(), &["-n 20000"]);
}
