//! Slurm, from 20.11 on: the commands to send. `output` reads what comes back.

mod output;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use farspan_plan::{Allocation, Grant, Request, Size, hostlist};

use super::{CurrentJob, JobState, RankFacts, SCHEDULER_OUTPUT, Scheduler, Submission};
use crate::{Command, Error, Reply, Result, Surroundings};

pub struct Slurm;

/// The `SLURM_` variables that describe the job or the way to its controller. Nearly all others
/// are also options of srun, by which an outer step shrinks, pins or breaks an inner one.
const JOB_WIDE: &[&str] = &[
    "JOB_",
    "JOBID",
    "NODELIST",
    "NODE_ALIASES",
    "ARRAY_",
    "CLUSTER_NAME",
    "WORKING_CLUSTER",
    "CONF",
    "CONTAINER",
    "MPI_TYPE",
    "JWT",
    "SACK_",
    "STEPMGR",
    "NETWORK",
    "SPANK",
    "SUBMIT_",
];

fn variables_with<'a>(
    site: &dyn Surroundings,
    prefixes: &'a [&str],
) -> impl Iterator<Item = String> + 'a {
    let names = site.variable_names().into_iter();
    names.filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
}

/// A query whose format and filters a user's variables cannot change.
fn query(site: &dyn Surroundings, program: &str) -> Command {
    let filters = variables_with(site, &["SQUEUE_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT"]);
    Command::new(program).unset(filters)
}

/// A job on another cluster of a federation is `ID;CLUSTER`, as sbatch prints it.
fn about(site: &dyn Surroundings, program: &str, id: &str) -> (Command, String) {
    let (id, cluster) = id.split_once(';').map_or((id, None), |(id, cluster)| (id, Some(cluster)));
    (query(site, program).option("clusters", cluster), id.into())
}

fn with_request(command: Command, request: &Request) -> Command {
    let shape = &request.shape;
    // Given only totals, Slurm fills one node and leaves a single CPU on each of the others.
    let per_node = shape.busiest_node().filter(|_| shape.ranks.or(shape.ranks_per_node).is_some());
    let gpus = shape.gpus_per_rank.filter(|&gpus| gpus > 0);
    let gpus_per_node =
        gpus.and_then(|gpus| Some(u64::from(gpus) * u64::from(shape.busiest_node()?)));
    let tasks = shape.ranks.or(gpus.map(|_| 1)).filter(|_| shape.busiest_node().is_none());
    command
        .option("nodes", shape.node_count())
        .option("ntasks-per-node", per_node)
        .option("ntasks", tasks)
        .option("cpus-per-task", shape.cpus_per_rank)
        .option("gpus-per-node", gpus_per_node)
        .option("gpus-per-task", gpus.filter(|_| gpus_per_node.is_none()))
        .option("mem", shape.mem.map(|mem| format!("{}M", mem.ceil_mib())))
        .option("mem-per-cpu", shape.mem_per_cpu.map(|mem| format!("{}M", mem.ceil_mib())))
        .option("time", request.time.map(|time| time.as_millis().div_ceil(60_000)))
        .option("partition", request.partition.as_ref())
        .option("account", request.account.as_ref())
        .option("qos", request.qos.as_ref())
        .option("constraint", request.constraint.as_ref())
        .option("job-name", request.name.as_ref())
        .args(request.exclusive.then_some("--exclusive"))
        // Farspan decides what the loss of a node means, and names the node.
        .arg("--no-kill")
}

impl Scheduler for Slurm {
    fn name(&self) -> &'static str {
        "slurm"
    }

    fn installed(&self, site: &dyn Surroundings) -> Option<String> {
        let sbatch = site.find("sbatch")?;
        // A workstation may have the commands and no cluster. Asked anyway, they search DNS.
        let prefix = sbatch.parent().and_then(Path::parent).unwrap_or(Path::new("/"));
        let files =
            ["/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf"];
        let packaged = prefix == Path::new("/usr") || prefix == Path::new("/");
        let configured = !packaged
            || site.var("SLURM_CONF").or(site.var("SLURM_CONF_SERVER")).is_some()
            || files.iter().any(|file| site.read(Path::new(file)).is_ok());
        configured.then(|| format!("{} is installed and configured", sbatch.display()))
    }

    fn version(&self, site: &dyn Surroundings) -> Option<String> {
        output::version(&site.ask(&query(site, "sinfo").arg("--version")).ok()?.stdout)
    }

    fn current_job(&self, site: &dyn Surroundings) -> Option<CurrentJob> {
        let id = site.var("SLURM_JOB_ID").or_else(|| site.var("SLURM_JOBID"))?;
        let index = site.var("SLURM_ARRAY_TASK_ID").and_then(|index| index.parse().ok());
        let element = index.zip(site.var("SLURM_ARRAY_JOB_ID"));
        Some(CurrentJob {
            id: element.map_or(id, |(index, array)| self.element_id(&array, index)),
            index,
        })
    }

    fn allocation(&self, site: &dyn Surroundings) -> Result<Allocation> {
        let job = self.current_job(site).map(|job| job.id);
        let id = job.clone().unwrap_or_default();
        if let Some(parts) = site.var("SLURM_HET_SIZE").or_else(|| site.var("SLURM_PACK_SIZE")) {
            let part = |part: u32| {
                let var = |name| site.var(&format!("SLURM_JOB_{name}_HET_GROUP_{part}"));
                Some(format!(", {} on {}", var("ID")?, var("NODELIST")?))
            };
            return Err(Error(format!(
                "job {id} is a heterogeneous job of {parts} components{}; Farspan does not run in one, \
                 so ask for one ordinary job, and join several programs with ':'",
                (0..).map_while(part).collect::<String>()
            )));
        }
        let bad = |name: &str, error| Error(format!("{name}: {error}"));
        let list = site.var("SLURM_JOB_NODELIST").or_else(|| site.var("SLURM_NODELIST")).ok_or(
            Error(format!(
                "SLURM_JOB_ID is {id} but SLURM_JOB_NODELIST is not set; enter the job with \
             `srun --jobid={id} --overlap --pty bash`, or unset SLURM_JOB_ID"
            )),
        )?;
        let hosts = hostlist::expand(&list).map_err(|error| bad("SLURM_JOB_NODELIST", error))?;
        let counts =
            site.var("SLURM_JOB_CPUS_PER_NODE").map(|counts| hostlist::expand_counts(&counts));
        let counts = counts.transpose().map_err(|error| bad("SLURM_JOB_CPUS_PER_NODE", error))?;
        if let Some(counts) = counts.as_ref().filter(|counts| counts.len() != hosts.len()) {
            return Err(Error(format!(
                "SLURM_JOB_NODELIST names {} nodes but SLURM_JOB_CPUS_PER_NODE has {} counts; \
                 leave both as Slurm set them",
                hosts.len(),
                counts.len()
            )));
        }
        let number = |name| site.var(name)?.parse::<u32>().ok().filter(|&number| number > 0);
        let grant = |(index, name): (usize, String)| {
            let cpus = counts.as_ref().map(|counts| counts[index]);
            let per_cpu = || Some(u64::from(number("SLURM_MEM_PER_CPU")?) * u64::from(cpus?));
            let memory =
                number("SLURM_MEM_PER_NODE").map(u64::from).or_else(per_cpu).map(Size::mib);
            Grant { name, cpus, memory, configured_memory: None }
        };
        let nodes: Vec<Grant> = hosts.into_iter().enumerate().map(grant).collect();
        let per_node = || Some(number("SLURM_NTASKS_PER_NODE")?.saturating_mul(nodes.len() as u32));
        // Fewer tasks than nodes is an outer step's count, not the job's.
        let tasks =
            number("SLURM_NTASKS").or_else(per_node).filter(|&tasks| tasks as usize >= nodes.len());
        Ok(Allocation { job, nodes, tasks, ..Allocation::default() })
    }

    fn refine(&self, site: &dyn Surroundings, allocation: &mut Allocation) {
        let Some(id) = &allocation.job else { return };
        let ask = |command: Command| site.ask(&command).ok().filter(|reply| reply.status == 0);
        let hosts = hostlist::compress(allocation.nodes.iter().map(|node| &node.name));
        if let Some(reply) = ask(query(site, "scontrol").args(["--details", "show", "job", id])) {
            output::read_job(&reply.stdout, allocation);
        }
        let memory = query(site, "sinfo").args(["--all", "--noheader", "--Node", "--format=%N %m"]);
        if let Some(reply) = ask(memory.option("nodes", Some(hosts))) {
            output::read_real_memory(&reply.stdout, allocation);
        }
    }

    fn starter_needs_refining(&self, site: &dyn Surroundings) -> bool {
        // Each way of asking for GPUs leaves another variable, and none says how many each node has.
        variables_with(site, &["SLURM_"]).any(|name| name.contains("GPU"))
            || site.var("SLURM_TRES_PER_TASK").is_some_and(|asked| asked.contains("gpu"))
    }

    fn notebook(&self, site: &dyn Surroundings, shared: &Path) -> Option<PathBuf> {
        // A job that has been requeued has the same id, and a new clock.
        site.var("SLURM_RESTART_COUNT").is_none().then(|| shared.into())
    }

    fn default_starter(&self, _site: &dyn Surroundings) -> String {
        "srun".into()
    }

    fn mend(&self, site: &dyn Surroundings, allocation: &Allocation, command: Command) -> Command {
        let job_wide = |name: &str| {
            name.strip_prefix("SLURM_")
                .is_some_and(|rest| JOB_WIDE.iter().any(|kept| rest.starts_with(kept)))
        };
        let leaked = variables_with(site, &["SLURM_", "SRUN_"]).filter(|name| !job_wide(name));
        // With OOMKillStep, one rank's kill would take the agents and all of a pool with it. As a
        // variable it is harmless before 24.11, where the flag is refused.
        let command = command.unset(leaked).set("SLURM_OOM_KILL_STEP", 0);
        let command = allocation
            .gpu_request
            .iter()
            .fold(command, |command, (name, value)| command.set(name, value));
        if command.program() == "srun" {
            return command;
        }
        // The mpiruns read the job's size from these, and call srun themselves.
        let cpus: Vec<u32> = allocation.nodes.iter().map(|node| node.cpus.unwrap_or(1)).collect();
        command
            .set("SLURM_NNODES", cpus.len())
            .set("SLURM_TASKS_PER_NODE", hostlist::compress_counts(&cpus))
            .set("SLURM_OVERLAP", 1)
            .set("SLURM_WHOLE", 1)
            .set("SLURM_MEM_PER_NODE", 0)
            .set("SLURM_CPU_BIND", "none")
            .set("SLURM_EXPORT_ENV", "ALL")
    }

    fn describe_rank(&self, rank: &RankFacts) -> Vec<(&'static str, Option<String>)> {
        let number = |number: u32| Some(number.to_string());
        let (size, nodes) = (rank.ranks_per_node.iter().sum(), rank.ranks_per_node.len() as u32);
        let (first, here) =
            (rank.rank - rank.local_rank, rank.ranks_per_node[rank.node_rank as usize]);
        let neighbours: Vec<String> = (first..first + here).map(|rank| rank.to_string()).collect();
        let counts = Some(hostlist::compress_counts(rank.ranks_per_node));
        let uniform = rank.ranks_per_node.iter().all(|&count| count == here);
        vec![
            ("SLURM_PROCID", number(rank.rank)),
            ("SLURM_LOCALID", number(rank.local_rank)),
            ("SLURM_NODEID", number(rank.node_rank)),
            ("SLURM_NTASKS", number(size)),
            ("SLURM_NPROCS", number(size)),
            ("SLURM_STEP_NUM_TASKS", number(size)),
            ("SLURM_NNODES", number(nodes)),
            ("SLURM_STEP_NUM_NODES", number(nodes)),
            ("SLURM_STEP_NODELIST", Some(rank.hosts.into())),
            ("SLURM_TASKS_PER_NODE", counts.clone()),
            ("SLURM_STEP_TASKS_PER_NODE", counts),
            ("SLURM_NTASKS_PER_NODE", number(here).filter(|_| uniform)),
            ("SLURM_GTIDS", Some(neighbours.join(","))),
            ("SLURM_CPUS_PER_TASK", number(rank.cpus)),
            // Newer srun refuses to start when this disagrees with the count above.
            ("SLURM_TRES_PER_TASK", None),
            ("SLURM_TASK_PID", None),
        ]
    }

    fn allocate(&self, request: &Request, holder: &[OsString]) -> Option<Command> {
        Some(
            with_request(Command::new("salloc"), request)
                .args(&request.scheduler_args)
                .args(holder),
        )
    }

    fn pending_id(&self, said: &str) -> Option<String> {
        output::pending_id(said)
    }

    fn explain_refusal(&self, site: &dyn Surroundings, request: &Request) -> Option<String> {
        let nodes =
            query(site, "sinfo").args(["--all", "--noheader", "--Node", "--format=%P %c %m"]);
        output::shortfall(&site.ask(&nodes).ok()?.stdout, request)
    }

    fn directive(&self) -> &'static str {
        "#SBATCH"
    }

    fn submit(&self, site: &dyn Surroundings, submission: &Submission) -> Result<Command> {
        let plain = |id: &String| id.split(';').next().unwrap_or_default().to_string();
        let after = [("afterok", submission.after_ok), ("afterany", submission.after_any)];
        let after = after
            .iter()
            .flat_map(|(kind, ids)| ids.iter().map(move |id| format!("{kind}:{}", plain(id))));
        let after = Some(after.collect::<Vec<_>>().join(",")).filter(|after| !after.is_empty());
        let output =
            submission.directory.join(SCHEDULER_OUTPUT).display().to_string().replace('%', "%%");
        // Submitted from inside a step, a job would inherit that step's memory and binding.
        let step = variables_with(site, &["SLURM_"])
            .filter(|name| !name.starts_with("SLURM_CONF") && name != "SLURM_JWT");
        let command =
            Command::new("sbatch").unset(step.filter(|_| self.current_job(site).is_some()));
        let command = with_request(command.arg("--parsable"), submission.request)
            .option("output", Some(output))
            .arg("--open-mode=append")
            .option("array", submission.array)
            .option("dependency", after.as_ref())
            // Otherwise a job whose dependency has failed stays queued for ever.
            .args(after.map(|_| "--kill-on-invalid-dep=yes"))
            .args(submission.requeues.then_some("--requeue"))
            .args(&submission.request.scheduler_args);
        Ok(Command { input: submission.script.to_vec(), ..command })
    }

    fn submitted_id(&self, reply: &Reply) -> Result<String> {
        let stdout = reply.clone().output_of("sbatch")?;
        output::submitted_id(&stdout).ok_or(Error(format!(
            "sbatch succeeded but printed no job id, so look for the job with squeue:{}",
            reply.words()
        )))
    }

    fn element_id(&self, id: &str, index: u32) -> String {
        match id.split_once(';') {
            Some((id, cluster)) => format!("{id}_{index};{cluster}"),
            None => format!("{id}_{index}"),
        }
    }

    fn state(&self, site: &dyn Surroundings, id: &str) -> Result<JobState> {
        let ((squeue, _), (sacct, id)) = (about(site, "squeue", id), about(site, "sacct", id));
        let ask =
            |command: Command, id| site.ask(&command.arg("--noheader").option("jobs", Some(id)));
        let squeue = squeue.args(["--states=all", "--format=%T|%S|%r"]);
        let known = output::job_state(ask(squeue, id.as_str())?);
        if known.as_ref().is_ok_and(|state| *state != JobState::Forgotten) {
            return known;
        }
        // The accounts lag behind the controller, and can show a job as running for ever. So they
        // may tell how a forgotten job ended, or that one lives while the controller is silent.
        let sacct = sacct.args(["--parsable2", "--format=JobID,State,ExitCode"]);
        let listed = |id| ask(sacct.clone(), id).ok()?.output_of("sacct").ok();
        let accounts = match (listed(&id), id.split_once('_')) {
            // An element that never started is listed only with its array.
            (Some(none), Some((array, _))) if none.trim().is_empty() => listed(array),
            (accounts, _) => accounts,
        };
        match (known, output::accounted_state(&accounts.unwrap_or_default(), &id)) {
            (Ok(_), state @ JobState::Ended { .. })
            | (Err(_), state @ (JobState::Running | JobState::Queued { .. })) => Ok(state),
            (known, _) => known,
        }
    }

    fn cancel(&self, site: &dyn Surroundings, id: &str) -> Result<()> {
        let (scancel, id) = about(site, "scancel", id);
        site.ask(&scancel.args(["--quiet", &id]))?.output_of("scancel").map(drop)
    }

    fn signal(&self, site: &dyn Surroundings, id: &str, signal: &str) -> Result<()> {
        let (scancel, id) = about(site, "scancel", id);
        site.ask(&scancel.arg("--batch").option("signal", Some(signal)).arg(id))?
            .output_of("scancel")
            .map(drop)
    }

    fn requeue(&self, site: &dyn Surroundings, id: &str, _: &Submission) -> Result<String> {
        let (scontrol, number) = about(site, "scontrol", id);
        site.ask(&scontrol.args(["requeue", &number]))?.output_of("scontrol").map(|_| id.into())
    }
}
