//! Another user of the node cannot join a job's PMI or PMIx service.

use crate::*;

#[test]
fn another_user_is_turned_away_and_the_job_goes_on() {
    on_cluster(|cluster| {
        let script = "rm -f go; farspan run --hosts node1 -n 2 sh -c 'echo $$ $PMI_FD ${PMIX_SERVER_URI4##*:}; exec world-openmpi until go'";
        let mut job = cluster.user(script).start();
        job.await_text("sum", 2);
        let said = job.stdout();
        let [pid, pmi, port] = said.lines().next().unwrap().split(' ').collect::<Vec<_>>()[..]
        else {
            panic!("{said}")
        };
        let on_node = |user: &str, script: &str| {
            let group = if user == "nobody" { "nogroup" } else { user };
            let mut command = cluster.tool(&["node", "node1", "setpriv", "--clear-groups"]);
            command.args(["--reuid", user, "--regid", group, "bash", "-c", script]).finish()
        };

        // The agent hangs up before it has heard a word.
        assert_eq!(
            on_node("nobody", &format!("cat < /dev/tcp/127.0.0.1/{port}")).expect(0).stdout,
            ""
        );
        // libpmix's own port is gone, and what has replaced it is in a private directory.
        let listeners = on_node("root", "ss -Hlp --tcp --unix | grep step-pmix | awk '{print $1}'");
        assert_eq!(listeners.stdout, "u_str\n");
        let directory =
            on_node("root", "realpath /proc/$(pgrep step-pmix)/fd/* | grep farspan-pmix-").stdout;
        on_node("nobody", &format!("ls {}/server", directory.trim())).says(&["Permission denied"]);
        // PMI has no address at all: it is a socket that the rank inherits.
        on_node("nobody", &format!("echo cmd=abort > /proc/{pid}/fd/{pmi}"))
            .says(&["Permission denied"]);

        assert!(job.is_running());
        cluster.write("go", "");
        job.finish().expect(0);
    });
}
