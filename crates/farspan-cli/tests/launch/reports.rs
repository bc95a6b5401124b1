//! The pages of `report`, `nodes replay` and `bench`, as Chromium shows them.

use farspan_testkit::{Run, privileged};

use crate::records::with_format_1;
use crate::*;

/// Text that would run, or swallow the rest of the page, if it were ever taken for HTML.
const HOSTILE: &str = "</pre></title><script>document.body.remove()</script><img src=x>&amp;\"<!--";

impl Desk {
    /// Opens a page with no network, runs `script` in it, and gives the value that it returns.
    fn browse(&self, page: &str, script: &str) -> serde_json::Value {
        let probe = format!(
            "<script>const text = (what) => [...document.querySelectorAll(what)].map((found) => found.textContent);
             const result = JSON.stringify((() => {{ {script} }})());
             document.documentElement.replaceChildren('RESULT' + encodeURIComponent(result) + '<')</script>"
        );
        let html = std::fs::read_to_string(self.path(page)).unwrap();
        assert!(!html.contains("://"), "the page refers to something outside itself");
        std::fs::write(self.path("probed.html"), html + &probe).unwrap();
        let chromium =
            "unshare --net chromium --headless --no-sandbox --disable-gpu --no-first-run \
             --disable-background-networking --disable-component-update --user-data-dir=browser \
             --window-size=1200,900 --enable-logging=stderr --dump-dom probed.html |
             perl -ne 'print $1 =~ s/%(..)/chr hex $1/ger if /RESULT(.*)&lt;/'";
        let finished = self.sh(chromium).finish().expect(0);
        assert!(!finished.stderr.contains("probed.html"), "{}", finished.stderr);
        json(&finished.stdout)
    }
}

#[test]
fn a_report_shows_the_first_failure_and_text_as_text_and_no_environment() {
    let desk = Desk::new();
    let steps = r#"export TOKEN=hush1; farspan run -n 2 --env OTHER=hush2 env >/dev/null
        farspan run -n 1 -J "$NAME" sh -c 'exit 3'; farspan run -n 1 sh -c 'exit 4' "$NAME"; true"#;
    desk.in_pool(steps).env("NAME", HOSTILE).succeed();
    let page = desk.sh("farspan report").succeed();
    let html = std::fs::read_to_string(desk.path(page.trim())).unwrap();
    assert!(html.contains("exited with status 3") && !html.contains("<img"));
    // The pool's own command line names them, and nothing else may.
    let steps = html.split_once("id=\"data\"").unwrap().1;
    assert!(!steps.contains("hush") && !html.contains("/usr/bin:"));
    if !privileged() {
        return;
    }
    let seen = desk.browse(
        page.trim(),
        "const before = [text('.verdict .message'), text('#chosen code'), text('#list td code')];
         document.querySelector('#list tbody tr').click();
         return [...before, text('#places td')[1], document.images.length]",
    );
    assert!(seen[0][0].as_str().unwrap().ends_with("(sh) exited with status 3"), "{seen}");
    assert_eq!(seen[1][0], HOSTILE);
    assert_eq!(seen[2], serde_json::json!(["env", HOSTILE, format!("sh -c exit 4 {HOSTILE}")]));
    assert_eq!((&seen[3], &seen[4]), (&"0–1".into(), &0.into()));
}

#[test]
fn counters_and_peaks_reach_the_record_and_the_page() {
    let desk = Desk::new();
    desk.sh("FARSPAN_STATS=1 farspan hello -n 3; farspan report -o page.html").succeed();
    let status = "farspan status --json $(ls .local/state/farspan/jobs)";
    let step = json(&desk.sh(status).succeed())[0]["steps"][0].clone();
    assert_eq!(step["command"], serde_json::json!(["farspan", "hello"]));
    assert!(step["node_peaks"][0].as_u64() > step["peak_memory"].as_u64(), "{step}");
    // Each locale puts to, gets from, adds on, loads from and calls the next.
    for from in 0..3 {
        let sent = step["traffic"]["sent"].as_array().unwrap();
        let cell = sent.iter().find(|cell| cell[0] == from && cell[1] == (from + 1) % 3);
        assert!(cell.unwrap()[2].as_u64() >= Some(5), "{step}");
    }
    if privileged() {
        let hover = "const canvas = document.getElementById('traffic'), box = canvas.getBoundingClientRect();
            canvas.dispatchEvent(new PointerEvent('pointermove', {clientX: box.x + 100, clientY: box.y + 30}));
            return text('#tip div')";
        assert_eq!(desk.browse("page.html", hover)[0], "rank 0 to 1");
    }
}

#[test]
fn one_failure_among_a_hundred_thousand_steps_is_seen_and_found() {
    let desk = Desk::new();
    desk.in_pool("farspan run -n 1 true; farspan run -n 1 false; true").succeed();
    let jobs = desk.path(".local/state/farspan/jobs");
    let record = jobs.read_dir().unwrap().next().unwrap().unwrap().path().join("0.jsonl");
    let real = std::fs::read_to_string(&record).unwrap();
    let lines: Vec<serde_json::Value> = real.lines().map(json).collect();
    let mut long: String = lines[..2].iter().map(|line| format!("{line}\n")).collect();
    let rests = |first: usize| -> Vec<&str> {
        let rest = |line| str::split_once(line, ",\"log\"").unwrap().1;
        real.lines().skip(first).take(3).map(rest).collect()
    };
    let (good, bad, began) = (rests(2), rests(5), lines[1]["time"].as_u64().unwrap());
    for step in 0..100_000 {
        for (rest, delay) in (if step == 77_777 { &bad } else { &good }).iter().zip([0, 1, 4]) {
            long += &format!("{{\"step\":{step},\"time\":{},\"log\"{rest}\n", began + step + delay);
        }
    }
    std::fs::write(record, long + real.lines().last().unwrap() + "\n").unwrap();
    desk.sh("farspan report -o - >page.html").succeed();
    assert!(desk.path("page.html").metadata().unwrap().len() < 20 << 20);
    if !privileged() {
        return;
    }
    let seen = desk.browse(
        "page.html",
        "const canvas = document.getElementById('timeline'), filter = document.getElementById('filter');
         const {data} = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
         const red = data.some((value, at) => at % 4 == 0 && value > 180 && data[at + 1] < 90);
         const all = text('#shown')[0]; filter.value = 'FAILED'; filter.oninput();
         return [red, all, text('#list td button').map((id) => id.split('.')[1]), document.all.length < 500]",
    );
    assert_eq!(seen, serde_json::json!([true, "1–12 of 100,000", ["77777"], true]));
}

#[test]
fn old_records_steps_and_jobs_that_never_ran_have_pages_and_mistakes_are_named() {
    let desk = with_format_1();
    for (id, words) in
        [("42", "restarted 1 time"), ("42.0", "Timeline"), ("q7ued3", "farspan kill")]
    {
        let html = desk.sh(&format!("farspan report {id} -o - | tee {id}.html")).succeed();
        assert!(html.contains(words), "{id}");
    }
    if privileged() {
        assert_eq!(desk.browse("42.html", "return text('#list .state').length"), 2);
    }
    desk.sh("farspan report 43").finish().expect(2).says(&["no job or step \"43\""]);
    desk.sh("farspan report 42 -o no/page").finish().expect(125).says(&["cannot write no/page"]);
    Desk::new().sh("farspan report").finish().expect(2).says(&["no job to report on"]);
}

#[test]
fn replay_and_bench_write_the_figures_that_they_print() {
    let desk = Desk::new();
    let replay = r#"conf='NodeName=n[1-4] CPUs=2 RealMemory=8000 State=CLOUD
            PartitionName=main Nodes=ALL Default=YES'
        echo "$conf" >'<b>.conf'; echo "${conf/CPUs=2/CPUs=1}" >small.conf
        printf '%s\n' 'JobID|Partition|Submit|ElapsedRaw|ReqNodes|ReqCPUS|ReqMem' {1,2}'|main|0|2700|1|1|1G' >trace
        farspan nodes replay trace '<b>.conf' small.conf --boot 5m --html replay.html"#;
    assert!(desk.sh(replay).succeed().contains("2.0 (+100.0%)"));
    let bench = "mkdir sub; farspan bench --chdir sub --only put8,put1m --json --html bench.html";
    let printed = json(&desk.sh(bench).succeed());
    assert!(desk.path("bench.html").exists() && desk.path("replay.html").exists());
    if !privileged() {
        return;
    }
    let seen =
        desk.browse("replay.html", "return [text('th')[1], text('td')[2], text('polyline')]");
    assert_eq!((&seen[0], &seen[1]), (&"<b>.conf".into(), &"2.0 (+100.0%)".into()));
    assert_eq!((&seen[2][0], &seen[2][1]), (&"at most 1.00".into(), &"at most 2.00".into()));
    let seen = desk.browse("bench.html", "return text('td.number').map(parseFloat)");
    for (shown, metric) in seen.as_array().unwrap().iter().zip(["put8", "put1m"]) {
        let ratio = shown.as_f64().unwrap() / printed[metric].as_f64().unwrap();
        assert!((0.99..1.01).contains(&ratio), "{seen} {printed}");
    }
}
