//! What another user of the cluster, or a stray connection, can and cannot do to a job.

use farspan_testkit::{Finished, Run};

use crate::*;

const LOGIN: &[&str] = &["exec"];
const NODE: &[&str] = &["node", "node2"];

/// Runs a script as a second user, who knows the job's `name` and where its records are.
fn as_other(cluster: &Cluster, host: &[&str], name: &str, script: &str) -> Finished {
    let mut command = cluster.tool(host);
    command.args(["setpriv", "--reuid", "nobody", "--regid", "nogroup", "--clear-groups"]);
    command.args(["sh", "-c", script]).env("FARSPAN_POOL", name);
    command.env("FARSPAN_STATE_DIR", cluster.home().join(".local/state/farspan")).finish()
}

fn another_user_gets_no_way_in_and_sees_no_secret(request: &str) {
    let Some(cluster) = cluster(2) else { return };
    let steps = "#!/bin/sh
        step=$(farspan run --detach -N 2 sh -c 'env; touch up$FARSPAN_RANK; exec sleep 600')
        until [ -e up0 -a -e up1 ]; do sleep 0.1; done; echo $FARSPAN_POOL; read _
        farspan logs $step >environments; farspan status --json";
    cluster.write("steps", steps);
    let pool = format!("umask 0; TOKEN=hush exec farspan pool {request} -- ./steps");
    let mut pool = cluster.user(&pool).start();
    pool.await_text("\n", 1);
    let name = pool.stdout().trim().to_string();
    let directory = cluster.home().join(".local/state/farspan/jobs").join(&name);
    // Under ssh there is no port, and so no ticket.
    let secret = std::fs::read_to_string(directory.join("ticket")).ok();
    assert_eq!(secret.is_none(), request.contains("--hosts"));
    let secret = secret.as_ref().map_or("FARSPAN_TICKET=", |ticket| &ticket[..64]);
    assert!(!cluster.root("ps -eww -o args=").succeed().contains(secret));

    // The socket's name is no secret, so the pool has to look at who is calling.
    let knock = format!(
        r#"perl -MSocket -e 'socket S, AF_UNIX, SOCK_STREAM, 0; connect S, pack_sockaddr_un "\0farspan/50000/{name}" or die; print sysread(S, $_, 1)'"#
    );
    for host in [LOGIN, NODE] {
        let other = |script: &str| as_other(&cluster, host, &name, script);
        other("farspan run true").expect(125).says(&["cannot be reached"]);
        assert_eq!(other(&knock).expect(0).stdout, "0");
        for file in ["", "0.jsonl", "0.out", "ticket"].map(|file| directory.join(file)) {
            other(&format!("cat {}", file.display())).says(&["Permission denied"]);
        }
        for command in ["status", "wait", "logs", "kill", "report -o -"] {
            let refused = other(&format!("farspan {command} {name}.0"));
            assert!(refused.status != 0 && refused.stdout.is_empty(), "{refused:?}");
        }
        let seen = other("ps axeww; scontrol show job; scontrol show step; ls -R /dev/shm").stdout;
        assert!(seen.contains("sleep 600") && !seen.contains(secret) && !seen.contains("=hush"));
        let rank =
            "p=/proc/$(pgrep -n -x sleep -u hpc); cat $p/environ $p/fd/1 || kill ${p#/proc/}";
        assert_eq!(other(rank).says(&["Permission denied", "not permitted"]).stdout, "");
    }
    pool.send(b"\n");
    let steps = json(pool.finish().expect(0).stdout.lines().nth(1).unwrap());
    assert_eq!((steps.as_array().unwrap().len(), &steps[0]["state"]), (1, &"running".into()));
    // Ranks print their environments into logs, so the secret is not among their variables.
    let environments = std::fs::read_to_string(cluster.home().join("environments")).unwrap();
    assert!(environments.contains("TOKEN=hush") && !environments.contains(secret));
}

#[test]
fn a_pool_under_srun_is_closed_to_other_users() {
    another_user_gets_no_way_in_and_sees_no_secret("-N 2");
}

#[test]
fn a_pool_over_ssh_is_closed_to_other_users() {
    another_user_gets_no_way_in_and_sees_no_secret("--hosts node1,node2");
}

#[test]
fn a_queued_job_keeps_its_arguments_and_environment_from_other_users() {
    let Some(cluster) = cluster(1) else { return };
    let submit = "umask 0; TOKEN=hush farspan submit --scheduler-arg=--hold echo hush";
    let id = cluster.user(submit).succeed();
    let look = "scontrol show job; scontrol write batch_script $FARSPAN_POOL -; grep -r hush $FARSPAN_STATE_DIR";
    let seen = as_other(&cluster, LOGIN, id.trim(), look).says(&["Permission denied"]).stdout;
    assert!(seen.contains("JobState=PENDING") && !seen.contains("hush"), "{seen}");
}

#[test]
fn silent_and_garbage_connections_do_not_hold_up_a_launch() {
    let Some(cluster) = cluster(2) else { return };
    // The starter runs once the port is open, and its connections stay open while the agents call.
    // There are more of them than the coordinator has files.
    let caller = "for i in $(seq 90); do exec {fd}<>/dev/tcp/127.0.0.1/61000 || exit
        ((i % 30)) || head -c 70000 /dev/urandom >&$fd; done 2>/dev/null; echo >>called; exec sleep 600";
    let starter = format!(
        "#!/bin/bash\n: >called; for caller in 1 2 3 4; do ({caller}) >/dev/null 2>&1 & done
         until [ $(wc -l <called) = 4 ]; do sleep 0.05; done
         /usr/bin/srun \"$@\"; kill $(jobs -p)\n"
    );
    cluster.write("srun", &starter);
    // Silent callers are dropped after 20 s, which would be too late.
    let run = "ulimit -n 200; FARSPAN_PORTS=61000-61001 FARSPAN_START_TIMEOUT=15 farspan run -N 2 --starter ./srun hostname";
    assert_eq!(cluster.user(run).finish().expect(0).sorted_lines(), ["node1", "node2"]);
}
