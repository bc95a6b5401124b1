//! What another user of the cluster, or a stray connection, can and cannot do to a job.

use farspan_testkit::Run;

use crate::*;

#[test]
fn another_user_gets_no_way_in_and_sees_no_secret() {
    let Some(cluster) = cluster(2) else { return };
    let mut pool = cluster
        .user("farspan pool -N 2 -- sh -c 'echo $FARSPAN_POOL; read _; farspan status --json'")
        .start();
    pool.await_text("\n", 1);
    let name = pool.stdout().trim().to_string();
    let directory = cluster.home().join(".local/state/farspan/jobs").join(&name);
    let ticket = std::fs::read_to_string(directory.join("ticket")).unwrap();
    assert!(!cluster.root("ps -eww -o args=").succeed().contains(&ticket[..64]));

    let as_other = |host: &[&str], script: &str| {
        let mut command = cluster.tool(host);
        command.args([
            "setpriv",
            "--reuid",
            "nobody",
            "--regid",
            "nogroup",
            "--clear-groups",
            "sh",
            "-c",
            script,
        ]);
        command
            .env("FARSPAN_POOL", &name)
            .env("FARSPAN_STATE_DIR", cluster.home().join(".local/state/farspan"))
            .finish()
    };
    // The socket's name is no secret, so the pool has to look at who is calling.
    let knock = format!(
        r#"perl -MSocket -e 'socket S, AF_UNIX, SOCK_STREAM, 0; connect S, pack_sockaddr_un "\0farspan/50000/{name}" or die; print sysread(S, $_, 1)'"#
    );
    for host in [&["exec"][..], &["node", "node2"]] {
        as_other(host, "farspan run true").expect(125).says(&["cannot be reached"]);
        as_other(host, &format!("ls {}", directory.display())).says(&["Permission denied"]);
        assert_eq!(as_other(host, &knock).expect(0).stdout, "0");
    }
    pool.send(b"\n");
    assert_eq!(pool.finish().expect(0).stdout, format!("{name}\n[]\n"));
}

#[test]
fn silent_and_garbage_connections_do_not_hold_up_a_launch() {
    let Some(cluster) = cluster(2) else { return };
    // The starter runs once the port is open, and its connections stay open while the agents call.
    let starter = "#!/bin/bash\nfor i in $(seq 40); do exec {fd}<>/dev/tcp/127.0.0.1/61000 || exit; ((i % 2)) || head -c 70000 /dev/urandom >&$fd; done 2>/dev/null\n\
                   exec /usr/bin/srun \"$@\"\n";
    cluster.write("srun", starter);
    let run = "FARSPAN_PORTS=61000-61001 FARSPAN_START_TIMEOUT=15 farspan run -N 2 --starter ./srun hostname";
    assert_eq!(cluster.user(run).finish().expect(0).sorted_lines(), ["node1", "node2"]);
}
