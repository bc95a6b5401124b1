//! `fit` and `replay` against a real slurmctld, on 200 seeded random clusters.
//!
//! Each case has nodes and partitions of its own, so that many share one controller and advance in
//! step. The nodes never finish booting, which leaves selection as the only thing that happens.
//! `FARSPAN_TEST_SEED` moves on to other cases.

use std::collections::{BTreeMap, HashMap};

use farspan_plan::hostlist;
use farspan_testkit::{Cluster, Run, eventually};
use fastrand::Rng;

use crate::support::{Site, list, text};

const JOBS: usize = 6;

#[test]
fn with_cpus_and_memory_counted() {
    agree("CR_CPU_Memory", 0..90);
}

#[test]
fn with_cores_and_memory_counted() {
    agree("CR_Core_Memory", 90..170);
}

#[test]
fn with_memory_not_counted() {
    agree("CR_CPU", 170..200);
}

/// A job's name and its nodes; an empty list while it waits.
type Placements = BTreeMap<String, Vec<String>>;

/// A command for the controller, and the jobs of the case once it has taken effect.
struct Step {
    command: String,
    expected: Placements,
}

struct Case {
    seed: u64,
    /// Node and partition lines, in which `@` stands for a prefix.
    definitions: String,
    gres: String,
    widest: u32,
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Case {
    fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let mut case = Self { seed, definitions: String::new(), gres: String::new(), widest: 0 };
        let mut letters = ["a", "b", "c", "d"];
        random.shuffle(&mut letters);
        let mut members = Vec::new();
        for letter in &letters[..random.usize(2..=4)] {
            let first = pick(random, &[1, 8]); // so that 10 has to sort after 9
            let nodes = format!("@{letter}-[{first}-{}]", first + random.u32(0..4));
            let cpus = pick(random, &[2, 4, 8, 16]);
            let mib = cpus * pick(random, &[2048, 4096, 8192]) * pick(random, &[95, 100]) / 100;
            let mut line = format!("NodeName={nodes} CPUs={cpus} RealMemory={mib} State=CLOUD");
            line += &format!(" Weight={}", pick(random, &[1, 10, 10, 100]));
            line += &format!(" Feature={}", pick(random, &["x", "y", "x,y"]));
            if random.u8(..4) == 0 {
                line += &format!(" Sockets=1 CoresPerSocket={} ThreadsPerCore=2", cpus / 2);
            }
            line += pick(random, &["", "", "", " MemSpecLimit=512"]);
            if random.u8(..4) == 0 {
                line += " Gres=gpu:2";
                case.gres += &format!("NodeName={nodes} Name=gpu File=/dev/nvidia[0-1]\n");
            }
            case.definitions += &format!("{line}\n");
            case.widest = case.widest.max(cpus);
            members.push(nodes);
        }
        let memory =
            pick(random, &["", "DefMemPerCPU=1024", "DefMemPerCPU=2048", "DefMemPerNode=3000"]);
        let manner = pick(random, &["", "", "", "", "", "", "LLN=YES", "OverSubscribe=EXCLUSIVE"]);
        case.definitions +=
            &format!("PartitionName=@ Nodes={} {memory} {manner}\n", members.join(","));
        case
    }

    fn named(&self, text: &str, role: char) -> String {
        text.replace('@', &format!("{role}{}", self.seed))
    }

    /// One request on the empty cluster.
    fn fit(&self, site: &Site, common: &str) -> Vec<Step> {
        let random = &mut Rng::with_seed(self.seed + 1000);
        // `farspan run`'s flags, and how it puts them to Slurm without and with a GPU for each rank.
        let (shape, slurm_shape, slurm_gpus) = pick(
            random,
            &[
                ("", "", "-n1 --gpus-per-task=1"),
                ("-N2", "-N2", "--gpus-per-node=1"),
                ("-N3", "-N3", "--gpus-per-node=1"),
                ("-n3", "-n3", "--gpus-per-task=1"),
                ("-n7", "-n7", "--gpus-per-task=1"),
                ("-N1 -n2", "-N1 --ntasks-per-node=2", "--gpus-per-node=2"),
                ("-N2 -n3", "-N2 --ntasks-per-node=2", "--gpus-per-node=2"),
                ("-N2 --ranks-per-node 3", "-N2 --ntasks-per-node=3", "--gpus-per-node=3"),
            ],
        );
        let (gpus, slurm_gpus) =
            if random.u8(..7) == 0 { ("--gpus-per-rank=1", slurm_gpus) } else { ("", "") };
        let shared: [&[&str]; 4] = [
            &["", "", "-c2", "-c3"],
            &[
                "",
                "--mem=4G",
                "--mem=8G",
                "--mem=16G",
                "--mem=0",
                "--mem-per-cpu=2G",
                "--mem-per-cpu=4G",
            ],
            &["", "", "", "", "", "--exclusive"],
            &["", "", "", "", "-Cx", "-Cx,y"],
        ];
        let name = self.named("@", 'f');
        let shared = format!("-p {name} {}", shared.map(|choices| pick(random, choices)).join(" "));
        let fit = site.json(&format!("fit {name}.conf {common} {shape} {gpus} {shared}"));
        let expected = fit["nodes"].as_str().map(|nodes| (name.clone(), hosts(nodes)));
        let command = format!("sbatch -J {name} {slurm_shape} {slurm_gpus} {shared} --wrap true");
        vec![Step { command, expected: expected.into_iter().collect() }]
    }

    /// Submissions and ends, in the order that `replay` says they happen.
    fn replay(&self, site: &Site, common: &str) -> Vec<Step> {
        let random = &mut Rng::with_seed(self.seed + 2000);
        let partition = self.named("@", 'r');
        let mut trace =
            String::from("JobID|Partition|Submit|ElapsedRaw|ReqNodes|ReqCPUS|ReqMem|ReqTRES\n");
        let mut jobs = Vec::new();
        for index in 0..JOBS {
            // Powers of two keep every end apart from every other event.
            let (submit, seconds) = (1000 * index as i64, 1000 * random.i64(1..8) + (1 << index));
            let (nodes, cpus) = (
                pick(random, &[1, 1, 1, 1, 2, 3]),
                pick(random, &[1, 1, 2, 2, 3, 4, 8]).min(self.widest),
            );
            let (memory, flag) = pick(
                random,
                &[
                    ("", ""),
                    ("1Gn", "--mem=1G"),
                    ("2Gn", "--mem=2G"),
                    ("4Gn", "--mem=4G"),
                    ("8Gn", "--mem=8G"),
                    ("0n", "--mem=0"),
                    ("1Gc", "--mem-per-cpu=1G"),
                    ("3Gc", "--mem-per-cpu=3G"),
                ],
            );
            let gpus = u32::from(!self.gres.is_empty() && random.u8(..4) == 0);
            let name = format!("{partition}-{index}");
            trace += &format!(
                "{name}|{partition}|{submit}|{seconds}|{nodes}|{}|{memory}|gres/gpu={}\n",
                nodes * cpus,
                nodes * gpus
            );
            let tasks = if nodes == 1 { "--ntasks" } else { "--ntasks-per-node" };
            let gres = if gpus > 0 { "--gres=gpu:1" } else { "" };
            let command = format!(
                "sbatch -J {name} -p {partition} -N{nodes} {tasks}={cpus} {flag} {gres} --wrap true"
            );
            jobs.push((name, submit, seconds, command));
        }
        site.write("trace", trace);
        let result = site.json(&format!("replay trace {partition}.conf {common} --boot 0 --jobs"));
        let placed = |name: &str| {
            let job =
                list(&result["runs"][0]["placements"]).iter().find(|job| job["job"] == name)?;
            Some((job["start"].as_i64()? + result["start"].as_i64()?, hosts(text(&job["nodes"]))))
        };
        // What passes a waiting job depends on backfill, so the case ends before that can arise.
        let begun_by = |time| {
            jobs.iter()
                .filter(|job| job.1 < time)
                .all(|job| placed(&job.0).is_none_or(|(start, _)| start <= time))
        };
        let jobs: Vec<_> = jobs.iter().take_while(|job| begun_by(job.1)).collect();

        let mut events: Vec<_> = jobs.iter().map(|job| (job.1, job.3.clone())).collect();
        let last = jobs
            .iter()
            .map(|job| placed(&job.0).map_or(job.1, |(start, _)| start))
            .max()
            .unwrap_or(0);
        let ends = jobs
            .iter()
            .filter_map(|job| Some((placed(&job.0)?.0 + job.2, format!("scancel -n {}", job.0))));
        events.extend(ends.filter(|(time, _)| *time <= last));
        events.sort();
        let step = |(now, command)| {
            let present = |(name, submit, seconds, _): &&(String, i64, i64, String)| {
                let (start, nodes) =
                    placed(name).filter(|(start, _)| (*submit..start + seconds).contains(&now))?;
                Some((name.clone(), if start <= now { nodes } else { Vec::new() }))
            };
            Step { command, expected: jobs.iter().filter_map(present).collect() }
        };
        events.into_iter().map(step).collect()
    }
}

fn hosts(list: &str) -> Vec<String> {
    let mut hosts = if list.is_empty() { Vec::new() } else { hostlist::expand(list).unwrap() };
    hosts.sort();
    hosts
}

fn agree(selection: &str, seeds: std::ops::Range<u64>) {
    let site = Site::new();
    let first: u64 = std::env::var("FARSPAN_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let cases: Vec<_> = seeds.map(|seed| Case::new(first + seed)).collect();
    let settings =
        format!("SelectTypeParameters={selection}\nSuspendTime=1000000\nGresTypes=gpu\n");
    let (mut all, mut gres) = (settings.clone(), String::new());
    for (case, role) in cases.iter().flat_map(|case| [(case, 'f'), (case, 'r')]) {
        let definitions = case.named(&case.definitions, role);
        site.write(&case.named("@.conf", role), format!("{settings}{definitions}"));
        all += &definitions;
        gres += &case.named(&case.gres, role);
    }
    all += "ResumeProgram=/bin/true\nSuspendProgram=/bin/true\nResumeTimeout=60000\nResumeRate=0\n\
        EnforcePartLimits=ALL\nSchedulerType=sched/builtin\nMessageTimeout=60\n\
        SchedulerParameters=batch_sched_delay=0,sched_interval=1,default_queue_depth=10000\n";
    site.write("all.conf", all).write("gres.conf", gres);
    let builder = Cluster::of(1)
        .cloud()
        .set("CLUSTER_NODES_CONF", format!("Include {}", site.path("all.conf").display()));
    let Some(cluster) = builder.up() else { return };

    // Each of a thousand commands would otherwise parse every node line.
    let full = std::fs::read_to_string(cluster.dir().join("slurm/slurm.conf")).unwrap();
    let (slim, _) = full.rsplit_once("Include").unwrap();
    cluster.write("client.conf", &format!("{slim}GresTypes=gpu\nMessageTimeout=60\n"));

    let version = cluster.root("slurmctld -V").succeed();
    let common = format!("--slurm {}", version.split_whitespace().last().unwrap());
    let mut scripts = BTreeMap::new();
    for case in &cases {
        scripts.insert(case.named("@", 'f'), case.fit(&site, &common));
        scripts.insert(case.named("@", 'r'), case.replay(&site, &common));
    }
    let steps = || scripts.values().flatten();
    assert!(steps().any(|step| step.command.starts_with("scancel")), "no job ends");
    assert!(steps().any(|step| step.expected.values().any(Vec::is_empty)), "no job waits");
    assert!(steps().any(|step| step.expected.is_empty()), "no job is refused");

    let mut disagreements = Vec::new();
    for round in 0.. {
        scripts.retain(|_, steps| steps.len() > round);
        if scripts.is_empty() {
            break;
        }
        for batch in scripts.values().collect::<Vec<_>>().chunks(40) {
            let commands: Vec<_> =
                batch.iter().map(|steps| steps[round].command.as_str()).collect();
            client(&cluster, &commands.join("\n")).finish(); // a refusal shows as a missing job
        }
        let expected: HashMap<_, _> = scripts
            .iter()
            .map(|(partition, steps)| (partition.clone(), &steps[round].expected))
            .collect();
        let actual = settled(&cluster, &expected);
        scripts.retain(|partition, steps| {
            let actual = actual.get(partition).cloned().unwrap_or_default();
            let commands: Vec<_> =
                steps[..=round].iter().map(|step| step.command.as_str()).collect();
            let agrees = actual == steps[round].expected;
            disagreements.extend((!agrees).then(|| {
                let conf = site.read(&format!("{partition}.conf"));
                format!(
                    "{conf}{}\nSlurm:   {actual:?}\nFarspan: {:?}",
                    commands.join("\n"),
                    steps[round].expected
                )
            }));
            agrees
        });
    }
    assert!(
        disagreements.is_empty(),
        "{} cases differ:\n\n{}",
        disagreements.len(),
        disagreements.join("\n\n")
    );
}

fn client(cluster: &Cluster, script: &str) -> std::process::Command {
    cluster.user(&format!("export SLURM_CONF=$HOME/client.conf\n{script}"))
}

/// The jobs of each partition, once the controller has nothing more to do about them.
fn settled(
    cluster: &Cluster,
    expected: &HashMap<String, &Placements>,
) -> HashMap<String, Placements> {
    let began = std::time::Instant::now();
    eventually("slurmctld to settle", || {
        std::thread::sleep(std::time::Duration::from_millis(400)); // the queries are costly
        let queue = client(cluster, "squeue -h -o '%P|%j|%t|%r|%N'").succeed();
        let mut actual: HashMap<String, Placements> = HashMap::new();
        for line in queue.lines() {
            let [partition, name, state, reason, nodes] = line.split('|').collect::<Vec<_>>()[..]
            else {
                panic!("{line}")
            };
            // A reason outlives its cause until the next scheduling pass.
            let due = expected
                .get(partition)
                .and_then(|jobs| jobs.get(name))
                .is_some_and(|nodes| !nodes.is_empty());
            let undecided =
                reason == "None" || (due && began.elapsed() < farspan_testkit::PATIENCE / 3);
            if state == "CG" || (state == "PD" && undecided) {
                return None;
            }
            // To wait on an empty cluster is to wait for ever, which is as good as a refusal.
            if state == "PD" && partition.starts_with('f') {
                continue;
            }
            actual.entry(partition.into()).or_default().insert(name.into(), hosts(nodes));
        }
        // A chosen node ranks as stopped until the power-saving thread has seen it.
        let states = client(cluster, "sinfo -h -o %t").succeed();
        let seen = states.lines().all(|state| state == "idle~" || state.ends_with('#'));
        seen.then_some(actual)
    })
}
