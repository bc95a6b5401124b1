//! What must hold on every scheduler, with the same commands.

use farspan_testkit::Run;

use crate::site::{Site, job_in, tally};

macro_rules! suite {
    ($module:ident, $kind:ident) => {
        crate::behaviour::suite!(
            $module,
            $kind,
            run_from_a_login_node_spreads_and_streams,
            run_in_the_users_own_job_has_all_of_it,
            a_failed_rank_is_named_and_stops_the_rest,
            a_pool_from_a_login_node_runs_steps,
            a_batch_job_keeps_its_text_and_its_output,
            dependencies_order_jobs,
            an_array_runs_each_index_once,
            kill_ends_jobs_whether_queued_or_running,
            an_abandoned_wait_leaves_nothing_queued,
            a_run_ends_with_its_caller_or_its_job,
            a_refusal_is_in_the_schedulers_words,
            direct_mode_runs_shard_i_as_rank_i,
            a_flow_runs_from_a_login_node_and_as_a_batch_job
        );
    };
    ($module:ident, $kind:ident, $($test:ident),+) => {
        mod $module {
            $(#[test]
            fn $test() {
                if let Some(site) = crate::site::Site::of(crate::$kind) {
                    crate::behaviour::$test(&site);
                    site.assert_clean();
                }
            })+
        }
    };
}
pub(crate) use suite;

pub fn run_from_a_login_node_spreads_and_streams(site: &Site) {
    let found = site.sh("farspan run --dry-run true").succeed();
    assert!(
        found.lines().next().unwrap().contains(&format!(" {}: ", site.kind.scheduler)),
        "{found}"
    );

    let rank = format!(
        "echo $(hostname) $FARSPAN_RANK $FARSPAN_CPUS $OMP_NUM_THREADS $FARSPAN_MEMORY $A $B $(basename $PWD) \
         ${{{}:+job}} $(cat)",
        site.kind.job_variable
    );
    let run = r#"mkdir here; cd here; echo typed | A=1 farspan run -N2 -n4 -c2 --mem 1G --env B=2 sh -c "$1""#;
    let said = site.sh(run).arg(rank).finish().expect(0);
    let rows: Vec<Vec<&str>> =
        said.sorted_lines().iter().map(|line| line.split(' ').collect()).collect();
    assert_eq!(tally(&rows.iter().map(|row| row[0]).collect::<Vec<_>>().join("\n")), [2, 2]);
    for row in &rows {
        assert!(row[0].starts_with("node"), "{row:?}");
        assert_eq!(row[2..4], ["2", "2"], "{row:?}");
        // Two ranks share the gibibyte, less headroom.
        assert!((400..512).contains(&(row[4].parse::<u64>().unwrap() >> 20)), "{row:?}");
        assert_eq!(row[5..9], ["1", "2", "here", "job"], "{row:?}");
        assert_eq!(row.get(9).copied(), (row[1] == "0").then_some("typed"), "{row:?}");
    }
    assert_eq!(
        said.stderr.lines().filter(|line| !line.contains("is waiting")).count(),
        0,
        "{said:?}"
    );
}

pub fn run_in_the_users_own_job_has_all_of_it(site: &Site) {
    let said = site.in_own_job(
        "farspan run hostname; echo; farspan run -N2 hostname; echo
         farspan run -N2 -n4 sh -c 'echo $((FARSPAN_CPUS - OMP_NUM_THREADS))'; echo
         farspan run -N3 true; echo $?",
    );
    let parts: Vec<&str> = said.split("\n\n").collect();
    assert_eq!(tally(parts[0]), [site.kind.default_ranks / 2; 2], "{said}");
    assert_eq!(tally(parts[1]), [1, 1], "{said}");
    assert!(!said.contains("login"), "{said}");
    assert_eq!(parts[2], "0\n0\n0\n0", "{said}");
    assert!(parts[3].ends_with("needs 3 nodes, but the job has 2\n2\n"), "{said}");
}

pub fn a_failed_rank_is_named_and_stops_the_rest(site: &Site) {
    let run = "farspan run -N2 sh -c '[ $FARSPAN_RANK = 1 ] && exit 7; sleep 600'";
    site.sh(run).finish().expect(7).says(&["rank 1", "node", "status 7"]);
    site.sh("farspan run -t 1s sleep 600").finish().expect(143).says(&["time limit of 1s"]);
}

pub fn a_pool_from_a_login_node_runs_steps(site: &Site) {
    let inside = "hostname; farspan run -N2 hostname | sort -u | wc -l
                  step=$(farspan run --detach -n1 echo detached); farspan wait $step; farspan logs $step
                  step=$(farspan run --detach -n1 sleep 600); farspan kill $step; echo $FARSPAN_POOL >id; exit 3";
    let said = site.sh(r#"farspan pool -N2 -- bash -c "$1""#).arg(inside).finish().expect(3);
    assert_eq!(said.stdout, "login\n2\ndetached\n");
    site.sh("farspan wait $(cat id)").finish().expect(3);
}

pub fn a_batch_job_keeps_its_text_and_its_output(site: &Site) {
    let text = format!("it's \"$(touch x)\" `touch x` a,b[1]\n{} nowhere\n", site.kind.directive);
    let submit = r#"mkdir "$1"; cd "$1"; X=$1 farspan submit -N2 -J "$1" sh -c 'printf "%s%s" "$1" "$X"' sh "$1""#;
    let id = site.sh(submit).arg(&text).succeed();
    site.sh("farspan wait $1").arg(id.trim()).succeed();
    let logs = site.sh("farspan logs $1").arg(id.trim()).succeed();
    assert_eq!(tally(&logs), [4, 4], "{logs}");
    assert!(text.lines().all(|line| logs.lines().any(|logged| logged == line)), "{logs}");
    let status = site.sh("farspan status --json $1").arg(id.trim()).succeed();
    assert!(
        status.contains(&serde_json::to_string(&text).unwrap()) && status.contains("succeeded"),
        "{status}"
    );
    assert_eq!(site.sh("find . -name x").succeed(), "");

    // In a script of the user's, a directive is meant.
    let script = r#"printf '#!/bin/sh\n%s nowhere\ntrue\n' "$1" >job; farspan submit --script job"#;
    site.sh(script).arg(site.kind.directive).finish().says(&[site.kind.no_such_queue]);
}

pub fn dependencies_order_jobs(site: &Site) {
    let gated = "sh -c 'until [ -e go ]; do sleep 0.05; done; echo $0 >>order; exit $0'";
    let (good, bad) = (site.submit(&format!("{gated} 0")), site.submit(&format!("{gated} 4")));
    let orphan = site.submit(&format!("--after-ok {bad} touch orphan"));
    let last =
        site.submit(&format!("--after-ok {good} --after-any {bad} sh -c 'echo last >>order'"));
    assert!(site.sh("farspan status $1").arg(&last).succeed().contains("queued"));
    site.sh("touch go; farspan wait $1").arg(&last).succeed();
    assert!(["0\n4\nlast\n", "4\n0\nlast\n"].contains(&site.await_file("order").as_str()));
    site.sh("farspan wait $1").arg(&bad).finish().expect(4);
    assert_ne!(site.sh("farspan wait $1").arg(&orphan).finish().status, 0);
    assert!(!site.has_file("orphan"));
}

pub fn an_array_runs_each_index_once(site: &Site) {
    // Between them these have all that some scheduler cannot say: a zero, a list, a stride, one.
    let rank = "sh -c 'echo $FARSPAN_ARRAY_INDEX; [ $FARSPAN_ARRAY_INDEX != 7 ]'";
    let arrays = [("0,7%1", 1, "0\n7\n"), ("2-4:2", 0, "2\n4\n"), ("5", 0, "5\n")];
    let ids = arrays.map(|(indices, ..)| site.submit(&format!("--array {indices} {rank}")));
    for (id, (_, status, indices)) in ids.iter().zip(arrays) {
        site.sh(r#"farspan wait "$1""#).arg(id).finish().expect(status);
        let logs = site.sh(r#"farspan logs "$1" | grep -v farspan:"#).arg(id).succeed();
        assert_eq!(logs, indices);
    }
}

pub fn kill_ends_jobs_whether_queued_or_running(site: &Site) {
    let held = site.submit(&format!("--scheduler-arg={} true", site.kind.hold));
    let trap =
        "trap \"echo warned >warned\" USR1; echo up >up$FARSPAN_RANK; while :; do sleep 0.1; done";
    let running = site.submit(&format!("-N2 sh -c '{trap}'"));
    site.await_file("up0");
    site.await_file("up1");
    site.sh("farspan kill --signal USR1 $1").arg(&running).succeed();
    site.await_file("warned");
    for id in [held, running] {
        assert!(site.is_alive(&id));
        let status = site.sh("farspan kill $1 && farspan status $1").arg(&id).succeed();
        assert!(status.contains("cancelled"), "{status}");
        site.await_gone(&id);
    }
}

pub fn an_abandoned_wait_leaves_nothing_queued(site: &Site) {
    let run = format!("farspan run --scheduler-arg={}", site.kind.hold);
    for (stop, status) in [
        ("kill -INT $(cat pid)", 130),
        ("kill -KILL $(cat pid)", 137),
        ("farspan kill $(farspan status | awk '$2 == \"queued\" {print $1}')", 143),
    ] {
        let waiting = site.sh(&format!("echo $$ >pid; exec {run} true")).start();
        waiting.await_text("is waiting", 1);
        let job = job_in(&waiting.stderr());
        assert!(site.is_alive(&job));
        site.sh(stop).succeed();
        waiting.finish().expect(status);
        site.await_gone(&job);
    }
    let said = site.sh(&format!("{run} --queue-timeout 1 true")).finish().expect(125);
    said.says(&["no nodes after 1s"]);
}

pub fn a_run_ends_with_its_caller_or_its_job(site: &Site) {
    let rank = format!("echo ${} >job; echo up; sleep 600", site.kind.job_variable);
    let by_hand = format!("{} $(cat job)", site.kind.cancel);
    for (stop, statuses) in [
        ("kill -INT $(cat pid)", [130, 130]),
        ("kill -KILL $(cat pid)", [137, 137]),
        (&by_hand, [130, 143]),
    ] {
        let run = site.sh(r#"echo $$ >pid; exec farspan run -N2 sh -c "$1""#).arg(&rank).start();
        run.await_text("up\n", 2);
        site.sh(stop).succeed();
        let said = run.finish();
        assert!(statuses.contains(&said.status), "{said:?}");
        assert!(stop != by_hand || said.stderr.contains("cancel"), "{said:?}");
        site.await_gone(site.await_file("job").trim());
    }
}

pub fn a_refusal_is_in_the_schedulers_words(site: &Site) {
    for command in ["run", "submit"] {
        let said = site.sh("farspan $1 -p nowhere true").arg(command).finish().expect(125);
        assert_eq!(said.says(&[site.kind.no_such_queue]).stdout, "");
    }
    let said = site.sh("farspan run -N4 true").finish();
    let refused = said.stderr.contains("never start") || said.stderr.contains("not submitted");
    assert!(said.status != 0 && (refused || said.stderr.contains("needs 4 nodes")), "{said:?}");
}

pub fn direct_mode_runs_shard_i_as_rank_i(site: &Site) {
    let shard = r#"echo 'echo $1 $FARSPAN_RANK ${JSM_NAMESPACE_RANK:-${PALS_RANKID:-${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$SLURM_PROCID}}}} $A $B $FARSPAN_NODE_RANK' >shard"#;
    let run = format!(
        "{shard}; farspan run --direct {} --env A=x --env B=y -N2 -n1 sh shard a : -n2 sh shard b",
        site.kind.direct
    );
    let said = site.sh(&run).finish().expect(0);
    assert_eq!(said.sorted_lines(), ["a 0 0 x y 0", "b 1 1 x y 0", "b 2 2 x y 1"]);
}

pub fn a_flow_runs_from_a_login_node_and_as_a_batch_job(site: &Site) {
    let flow = r#"
        [service.store]
        nodes = 2
        ports = ["main"]
        command = ["python3", "-m", "http.server", "--bind", "{addr}", "{port.main}"]
        export = { STORE = "{store.addrs}" }

        [ensemble.sim]
        needs = ["store"]
        grid = { shard = [1, 2] }
        command = ["bash", "-ec", "at=$(cut -d, -f{shard} <<<$STORE); exec 3<>/dev/tcp/$(tr : / <<<$at); cut -d: -f1 <<<$at >reached"]

        [step.count]
        after = ["sim"]
        command = ["sh", "-c", "for d; do cat $d/reached; done | sort -u | wc -l", "sh", "{sim.dirs...}"]
    "#;
    let run = r#"echo "$1" >flow.toml; farspan flow -N2 -n4 -d now flow.toml >&2 &&
        farspan wait $(farspan flow --submit -N2 -n4 -d later flow.toml) &&
        cat now/count/output.log later/count/output.log"#;
    assert_eq!(site.sh(run).arg(flow).succeed(), "2\n2\n");
}
