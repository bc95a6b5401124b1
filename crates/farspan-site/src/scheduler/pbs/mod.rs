//! PBS Pro, OpenPBS and Torque: the commands to send. The modules here read what comes back.

mod job;
mod json;
mod output;
mod qstat;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use farspan_plan::{Allocation, Request};

use super::slots::{self, Chunks, SLOTS_PER_RANK, flag};
use super::{CurrentJob, JobState, SCHEDULER_OUTPUT, Scheduler, Submission, capacity};
use crate::{Array, Command, Error, Reply, Result, Surroundings};

pub struct Pbs;

/// One of PBS's commands. Jobs often start without them on `PATH`.
pub fn program(site: &dyn Surroundings, name: &str) -> String {
    let elsewhere = || {
        let file = site.var("PBS_CONF_FILE").unwrap_or("/etc/pbs.conf".into());
        let configured = || {
            let text = site.read(file.as_ref()).ok()?;
            text.lines().find_map(|line| Some(line.strip_prefix("PBS_EXEC=")?.trim().to_string()))
        };
        site.find(&format!("{}/bin/{name}", site.var("PBS_EXEC").or_else(configured)?))
    };
    let found = site.find(name).is_none().then(elsewhere).flatten();
    found.map_or(name.into(), |path| path.display().to_string())
}

fn command(site: &dyn Surroundings, name: &str) -> Command {
    Command::new(program(site, name))
}

fn in_torque_job(site: &dyn Surroundings) -> bool {
    site.var("PBS_NUM_NODES").is_some()
        || site.var("PBS_VERSION").is_some_and(|version| version.starts_with("TORQUE"))
}

/// It is missing after ssh into a job, and under Torque on all nodes but the first.
fn has_node_file(site: &dyn Surroundings) -> bool {
    site.var("PBS_NODEFILE").is_some_and(|path| site.read(path.as_ref()).is_ok())
}

/// Torque has the same commands, and another language for requests.
fn is_torque(site: &dyn Surroundings) -> bool {
    in_torque_job(site) || Pbs.version(site).is_some_and(|version| version.starts_with("Torque"))
}

/// The job's attributes, unless PBS has forgotten it. The text form is asked for because one odd
/// variable makes the JSON form invalid, and because Torque has no other in common.
fn describe(site: &dyn Surroundings, id: &str) -> Result<Option<job::Job>> {
    let qstat = || command(site, "qstat").set("TZ", "UTC").set("LC_ALL", "C");
    let mut reply = site.ask(&qstat().args(["-f", id]))?;
    // Only a server that says this takes -x for history; to Torque it means XML.
    if reply.stderr.contains("Job has finished") {
        reply = site.ask(&qstat().args(["-x", "-f", id]))?;
    }
    qstat::job(reply, id)
}

fn features(request: &Request) -> impl Iterator<Item = &str> {
    request.constraint.iter().flat_map(|all| all.split(['&', ','])).map(str::trim)
}

fn select(request: &Request, chunks: Option<Chunks>) -> Vec<String> {
    let select = chunks.map(|Chunks { count, ranks, cpus, gpus, memory, .. }| {
        let feature = |feature: &str| match feature.contains('=') {
            true => format!(":{feature}"),
            false => format!(":{feature}=true"),
        };
        let memory = memory.map(|memory| format!(":mem={}mb", memory.ceil_mib()));
        let gpus = (gpus > 0).then(|| format!(":ngpus={gpus}"));
        let more: String =
            memory.into_iter().chain(gpus).chain(features(request).map(feature)).collect();
        format!("select={count}:ncpus={cpus}:mpiprocs={ranks}{more}")
    });
    // Left to itself, PBS puts every chunk on one host if they fit.
    let spread = chunks.map(|chunks| if chunks.scattered { "scatter" } else { "free" });
    let sharing = slots::wants_whole_nodes(request).then_some("exclhost");
    let place: Vec<&str> = spread.into_iter().chain(sharing).collect();
    let place = (!place.is_empty()).then(|| format!("place={}", place.join(":")));
    flag("-l", select).chain(flag("-l", place)).collect()
}

fn torque_nodes(request: &Request, chunks: Option<Chunks>) -> Vec<String> {
    let nodes = chunks.map(|Chunks { count, cpus, gpus, .. }| {
        let gpus = (gpus > 0).then(|| format!(":gpus={gpus}"));
        let features = features(request).map(|feature| format!(":{feature}"));
        format!("nodes={count}:ppn={cpus}{}", gpus.into_iter().chain(features).collect::<String>())
    });
    // Torque's mem is for the whole job.
    let memory = chunks
        .and_then(|all| Some(format!("mem={}mb", all.memory?.share(all.count, 1).ceil_mib())));
    // Moab and Maui otherwise take "nodes" to mean pieces, which may share a host.
    let apart = chunks.filter(|chunks| chunks.scattered && chunks.count > 1);
    flag("-l", nodes)
        .chain(flag("-l", memory))
        .chain(flag("-W", apart.map(|_| "x=nmatchpolicy:exactnode")))
        .chain(slots::wants_whole_nodes(request).then(|| "-n".into()))
        .collect()
}

/// PBS Pro takes one range of at least two numbers. Torque takes no stride.
fn indices(array: &Array, torque: bool) -> String {
    let (first, last, stride) = match array.ranges[..] {
        [only] => only,
        _ => (1, array.count(), 1),
    };
    let range = match stride {
        1 if torque || first < last => format!("{first}-{last}"),
        _ if torque => {
            let each = array.indices().map(|index| index.to_string());
            each.collect::<Vec<_>>().join(",")
        }
        _ if first == last => format!("{first}-{}:2", u64::from(first) + 1),
        _ => format!("{first}-{last}:{stride}"),
    };
    range + &array.throttle.map(|most| format!("%{most}")).unwrap_or_default()
}

fn dependencies(submission: &Submission, torque: bool) -> Option<String> {
    let after = [("afterok", submission.after_ok), ("afterany", submission.after_any)];
    let each = after.iter().flat_map(|(kind, ids)| {
        let array = move |id: &str| if torque && id.contains("[]") { "array" } else { "" };
        ids.iter().map(move |id| format!("{kind}{}:{id}", array(id)))
    });
    let all = each.collect::<Vec<_>>().join(",");
    (!all.is_empty()).then(|| format!("depend={all}"))
}

impl Scheduler for Pbs {
    fn name(&self) -> &'static str {
        "pbs"
    }

    fn installed(&self, site: &dyn Surroundings) -> Option<String> {
        // Grid Engine has a qsub too, and no pbsnodes.
        let find = |name| site.find(&program(site, name));
        let (qsub, _): (PathBuf, _) = find("qsub").zip(find("pbsnodes"))?;
        Some(format!("{} and pbsnodes are installed", qsub.display()))
    }

    fn version(&self, site: &dyn Surroundings) -> Option<String> {
        output::version(&site.ask(&command(site, "qstat").arg("--version")).ok()?)
    }

    fn current_job(&self, site: &dyn Surroundings) -> Option<CurrentJob> {
        let id = site.var("PBS_JOBID")?;
        let index = id.split_once('[').and_then(|(_, rest)| rest.split_once(']')?.0.parse().ok());
        Some(CurrentJob { id, index })
    }

    fn allocation(&self, site: &dyn Surroundings) -> Result<Allocation> {
        let job = site.var("PBS_JOBID");
        let lines = match slots::read_file(site, "PBS_NODEFILE") {
            Ok(lines) => lines,
            Err(error) if has_node_file(site) => return Err(error),
            Err(error) => {
                let id = job.unwrap_or_default();
                let running = describe(site, &id).ok().flatten();
                let running = running.filter(|job| job.state() == Ok(JobState::Running));
                return running.and_then(|job| job.allocation(&id)).ok_or(Error(format!(
                    "{error}; run this on the first node of job {id}, or unset PBS_JOBID"
                )));
            }
        };
        let mut nodes = slots::tally(lines.iter().map(|host| (host.as_str(), 1)));
        let mut tasks = lines.len() as u32;
        if in_torque_job(site) {
            tasks = slots::ranks(site, &nodes);
        } else {
            // A line is a rank, which may have any number of CPUs.
            nodes.iter_mut().for_each(|node| node.cpus = None);
        }
        Ok(Allocation { job, nodes, tasks: Some(tasks), ..Allocation::default() })
    }

    fn refine(&self, site: &dyn Surroundings, allocation: &mut Allocation) {
        if let Some(Ok(Some(job))) = allocation.job.as_ref().map(|id| describe(site, id)) {
            job.refine(allocation, SystemTime::now());
        }
    }

    fn notebook(&self, site: &dyn Surroundings, _shared: &Path) -> Option<PathBuf> {
        // qstat sleeps for 200 ms if its user has run it in the last few seconds.
        let (id, directory) = (site.var("PBS_JOBID")?, site.var("TMPDIR")?);
        directory.ends_with(&id).then(|| Path::new(&directory).join(".farspan-allocation"))
    }

    fn default_starter(&self, site: &dyn Surroundings) -> String {
        // On a Cray, only PALS gives processes their access to the network.
        let is_pals = |path: PathBuf| path.iter().any(|part| part == Path::new("pals"));
        match self.current_job(site) {
            _ if site.find("mpiexec").is_some_and(is_pals) => "mpiexec",
            // pbsdsh counts hosts by the lines of that file.
            Some(_) if !has_node_file(site) => "ssh",
            _ => "pbsdsh",
        }
        .into()
    }

    fn explain_refusal(&self, site: &dyn Surroundings, request: &Request) -> Option<String> {
        let nodes = site.ask(&command(site, "pbsnodes").args(["-a", "-v", "-F", "json"])).ok()?;
        capacity::shortfall("the cluster", &output::hosts(&nodes.stdout)?, request)
    }

    fn directive(&self) -> &'static str {
        "#PBS"
    }

    fn submit(&self, site: &dyn Surroundings, submission: &Submission) -> Result<Command> {
        let (request, torque) = (submission.request, is_torque(site));
        let mut shape = request.shape.clone();
        if request.constraint.is_some() && Chunks::of(&shape).is_none() {
            // A feature is part of a chunk, so there must be one.
            shape.nodes = Some(1);
        }
        let size = if torque { torque_nodes } else { select }(request, Chunks::of(&shape));
        let walltime = request.time.map(|time| {
            let minutes = time.as_millis().div_ceil(60_000);
            format!("walltime={:02}:{:02}:00", minutes / 60, minutes % 60)
        });
        let array = submission.array.map(|array| indices(array, torque));
        let slots_per_rank = shape.cpus_per_rank.filter(|&cpus| torque && cpus > 1);
        let qsub = slots::outside_job(site, command(site, "qsub"))
            .unset(["PBS_DPREFIX"])
            // Otherwise qsub leaves a copy of itself running for a minute.
            .args((!torque).then_some("-f"))
            .args(flag("-v", slots_per_rank.map(|cpus| format!("{SLOTS_PER_RANK}={cpus}"))))
            .args(size)
            .args(flag("-l", walltime))
            .args(flag("-l", request.qos.as_ref().map(|qos| format!("qos={qos}"))))
            .args(flag("-q", request.partition.as_ref()))
            .args(flag("-A", request.account.as_ref()))
            .args(flag("-N", request.name.as_deref().map(slots::plain_name)))
            .args(flag("-r", submission.requeues.then_some("y")))
            .args(flag(if torque { "-t" } else { "-J" }, array))
            .args(flag("-W", dependencies(submission, torque)))
            .args(["-j", "oe", "-o"])
            .arg(submission.directory.join(SCHEDULER_OUTPUT))
            .args(&request.scheduler_args);
        Ok(Command { input: submission.script.to_vec(), ..qsub })
    }

    fn submitted_id(&self, reply: &Reply) -> Result<String> {
        let stdout = reply.clone().output_of("qsub")?;
        output::submitted_id(&stdout).ok_or(Error(format!(
            "qsub succeeded but did not print one job id, so look for the job with qstat:{}",
            reply.words()
        )))
    }

    fn element_number(&self, array: &Array, index: u32) -> u32 {
        if array.ranges.len() == 1 { index } else { array.ordinal(index) }
    }

    fn element_id(&self, id: &str, index: u32) -> String {
        id.replacen("[]", &format!("[{index}]"), 1)
    }

    fn state(&self, site: &dyn Surroundings, id: &str) -> Result<JobState> {
        describe(site, id)?.map_or(Ok(JobState::Forgotten), |job| job.state())
    }

    fn cancel(&self, site: &dyn Surroundings, id: &str) -> Result<()> {
        let reply = site.ask(&command(site, "qdel").arg(id))?;
        let over = ["Unknown Job Id", "Job has finished", "nonexistent job", "invalid for state"];
        match over.iter().any(|sign| reply.stderr.contains(sign)) {
            true => Ok(()),
            false => reply.output_of("qdel").map(drop),
        }
    }

    fn signal(&self, site: &dyn Surroundings, id: &str, signal: &str) -> Result<()> {
        let qsig = command(site, "qsig").args(["-s", &format!("SIG{signal}"), id]);
        site.ask(&qsig)?.output_of("qsig").map(drop)
    }

    fn requeue(&self, site: &dyn Surroundings, id: &str, again: &Submission) -> Result<String> {
        let reply = site.ask(&command(site, "qrerun").arg(id))?;
        // Only operators may rerun a job. Anyone may queue another.
        match reply.stderr.contains("Unauthorized Request") {
            true => self.submitted_id(&site.ask(&self.submit(site, again)?)?),
            false => reply.output_of("qrerun").map(|_| id.into()),
        }
    }

    fn move_dependents(&self, site: &dyn Surroundings, old: &str, new: &str) -> Result<()> {
        let Some(job) = describe(site, old)? else { return Ok(()) };
        for (_, id) in job.dependencies().filter(|(kind, _)| kind.starts_with("before")) {
            let Some(dependent) = describe(site, id)? else { continue };
            let moved = |(kind, on): (&str, &str)| {
                let is_old = output::sequence(on) == output::sequence(old);
                format!("{kind}:{}", if is_old { new } else { on })
            };
            let all = dependent.dependencies().map(moved).collect::<Vec<_>>().join(",");
            let qalter = command(site, "qalter").args(["-W", &format!("depend={all}"), id]);
            site.ask(&qalter)?.output_of("qalter")?;
        }
        Ok(())
    }
}
