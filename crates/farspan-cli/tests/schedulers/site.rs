//! A user with an empty home, at a site that has one scheduler. All share one cluster.

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use farspan_testkit::{Cluster, Run, Running, eventually, repository};

/// Names a program that starts a real PBS when run as root on the login node, and prints where
/// its commands are. It then takes the place of the `pbs` stand-in wherever no fault is needed.
const REAL_PBS: &str = "FARSPAN_TEST_PBS";

/// What a test must know of a scheduler to go behind Farspan's back.
#[derive(Clone, Copy)]
pub struct Kind {
    /// Its name in Farspan.
    pub scheduler: &'static str,
    pub stand_in: Option<&'static str>,
    /// The flag that keeps a job in the queue.
    pub hold: &'static str,
    /// Queues its input on two nodes.
    pub submit: &'static str,
    /// The ranks that such a job was asked for.
    pub default_ranks: usize,
    /// Succeeds while job `$1` is queued or running.
    pub alive: &'static str,
    pub query: &'static str,
    pub cancel: &'static str,
    pub job_variable: &'static str,
    /// The directive that chooses a queue.
    pub directive: &'static str,
    pub no_such_queue: &'static str,
    /// What `--direct` needs.
    pub direct: &'static str,
}

fn cluster() -> Option<&'static Cluster> {
    static CLUSTER: OnceLock<Option<Cluster>> = OnceLock::new();
    let up = || {
        let cluster = Cluster::of(3).up()?;
        cluster.install(env!("CARGO_BIN_EXE_farspan"));
        // So that other schedulers have to be detected, as on a machine without Slurm.
        let hide = "cd $CLUSTER_DIR; mkdir no-slurm; ln -s /usr/bin/* no-slurm; rm no-slurm/sbatch";
        cluster.root(hide).succeed();
        Some(cluster)
    };
    CLUSTER.get_or_init(up).as_ref()
}

pub struct Site {
    pub kind: Kind,
    pub cluster: &'static Cluster,
    home: PathBuf,
    commands: PathBuf,
    stand_in: Option<Running>,
}

impl Site {
    /// The scheduler itself where it can be had, or else its stand-in.
    pub fn of(kind: Kind) -> Option<Self> {
        static STARTED: OnceLock<String> = OnceLock::new();
        let Some(start) = std::env::var(REAL_PBS).ok().filter(|_| kind.stand_in == Some("pbs"))
        else {
            return Self::standing_in(kind);
        };
        let mut site = Self::bare(kind)?;
        site.commands = STARTED.get_or_init(|| site.cluster.root(&start).succeed()).trim().into();
        Some(site)
    }

    pub fn standing_in(kind: Kind) -> Option<Self> {
        let mut site = Self::bare(kind)?;
        let Some(flavour) = kind.stand_in else { return Some(site) };
        site.commands = site.home.join(flavour).join("bin");
        std::fs::create_dir_all(&site.commands).unwrap();
        let mut server = site.cluster.tool(&["exec", "python3", "-B"]);
        server.arg(repository().join("tools/standins/server.py")).arg(flavour).arg(&site.commands);
        site.stand_in.insert(server.start()).await_text("ready", 1);
        Some(site)
    }

    fn bare(kind: Kind) -> Option<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(100);
        let cluster = cluster()?;
        let home = cluster.home().join(NEXT.fetch_add(1, Ordering::Relaxed).to_string());
        std::fs::create_dir(&home).unwrap();
        std::os::unix::fs::chown(&home, Some(50_000), Some(50_000)).unwrap();
        Some(Self { kind, cluster, home, commands: "/usr/bin".into(), stand_in: None })
    }

    /// A bash script on the login node. Further arguments are `$1`...
    pub fn sh(&self, script: &str) -> Command {
        let (commands, shared) = (self.commands.display(), self.cluster.dir().display());
        let path = format!("{commands}:{shared}/bin:{shared}/no-slurm");
        let mut command = self.cluster.user(&format!("PATH={path}; cd; {script}"));
        command.env("HOME", &self.home);
        command
    }

    /// Queues a job through Farspan, and gives its id.
    #[track_caller]
    pub fn submit(&self, arguments: &str) -> String {
        self.sh(&format!("farspan submit {arguments}")).succeed().trim().into()
    }

    /// Runs a script as a job of the user's own on two nodes, and gives all that it wrote.
    pub fn in_own_job(&self, script: &str) -> String {
        let queue = r#"printf '#!/bin/bash\nexport PATH=%s HOME=%s; cd\n(%s) >said 2>&1; mv said all\n' "$PATH" "$HOME" "$1" | "#;
        self.sh(&(queue.to_string() + self.kind.submit)).arg(script).succeed();
        self.await_file("all")
    }

    /// The text of a file in the home, once it has a whole line.
    #[track_caller]
    pub fn await_file(&self, name: &str) -> String {
        let read = || std::fs::read_to_string(self.home.join(name)).ok();
        eventually(name, || read().filter(|text| text.ends_with('\n')))
    }

    pub fn has_file(&self, name: &str) -> bool {
        self.home.join(name).exists()
    }

    /// Turns one of the stand-in's faults on or off.
    pub fn fault(&self, name: &str, on: bool) {
        let file = self.commands.join(name);
        if on { std::fs::write(file, "") } else { std::fs::remove_file(file) }.unwrap();
    }

    /// The stand-in's log of the runs of one command.
    pub fn calls(&self, command: &str) -> Vec<String> {
        let log = std::fs::read_to_string(self.commands.join("calls")).unwrap_or_default();
        log.lines()
            .filter(|line| line.split(' ').next() == Some(command))
            .map(String::from)
            .collect()
    }

    pub fn is_alive(&self, job: &str) -> bool {
        self.sh(self.kind.alive).arg(job).finish().status == 0
    }

    #[track_caller]
    pub fn await_gone(&self, job: &str) {
        eventually("the job to leave the queue", || (!self.is_alive(job)).then_some(()));
    }

    /// Waits until none of this user's processes is left on any node.
    #[track_caller]
    pub fn assert_clean(&self) {
        let left = format!(
            "for pid in $(pgrep -u hpc); do grep -qsF {} /proc/$pid/{{environ,cmdline}} && ps -o args= $pid; done; true",
            self.home.display()
        );
        let start = std::time::Instant::now();
        eventually("every process to end", || {
            let left = self.cluster.root(&left).succeed();
            assert!(left.is_empty() || start.elapsed() < farspan_testkit::PATIENCE / 2, "{left}");
            left.is_empty().then_some(())
        });
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // It ends its jobs when its input closes.
        self.stand_in.take().filter(|_| !std::thread::panicking()).map(Running::finish);
    }
}

/// The word after `job` in what a waiting `run` has said.
pub fn job_in(said: &str) -> String {
    said.split_once("job ").unwrap().1.split(' ').next().unwrap().into()
}

/// How many lines each distinct line of `text` has, largest first.
pub fn tally(text: &str) -> Vec<usize> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    let mut counts: Vec<usize> = lines.chunk_by(|a, b| a == b).map(<[&str]>::len).collect();
    counts.sort_unstable_by(|a, b| b.cmp(a));
    counts
}
