//! IBM Spectrum LSF 10.1, with or without CSM: the commands to send. The modules here read what comes back.

mod bjobs;
mod output;
#[cfg(test)]
mod tests;

use farspan_plan::{Allocation, Grant, Request};

use super::slots::{self, Chunks, SLOTS_PER_RANK, flag};
use super::{CurrentJob, JobState, SCHEDULER_OUTPUT, Scheduler, Submission};
use crate::{Array, Command, Error, Reply, Result, Surroundings};

pub struct Lsf;

/// Set to `file` at a site whose bsub wants the script as an argument, not on standard input.
const SCRIPT_SWITCH: &str = "FARSPAN_BSUB_SCRIPT";

fn in_csm_job(site: &dyn Surroundings) -> bool {
    site.var("CSM_ALLOCATION_ID").is_some()
}

/// Whether jobs here get whole nodes from CSM, behind a launch node.
fn has_csm(site: &dyn Surroundings) -> bool {
    in_csm_job(site) || (site.var("LSB_JOBID").is_none() && site.find("jsrun").is_some())
}

/// Every host of the job with its slots. `LSB_HOSTS` comes late, as LSF drops it past 4096 bytes.
fn hosts(site: &dyn Surroundings, id: &str) -> Result<Vec<Grant>> {
    if let Some(pairs) = site.var("LSB_MCPU_HOSTS") {
        return output::host_counts(&pairs);
    }
    let file = slots::read_file(site, "LSB_DJOB_HOSTFILE");
    match (file, site.var("LSB_HOSTS")) {
        (Ok(lines), _) => Ok(slots::tally(lines.iter().map(|host| (host.as_str(), 1)))),
        (_, Some(list)) if !list.trim().is_empty() => {
            Ok(slots::tally(list.split_whitespace().map(|host| (host, 1))))
        }
        (Err(error), _) => {
            let rows = bjobs::rows(site, "exec_host", id).unwrap_or_default();
            rows.first().and_then(output::exec_hosts).ok_or(Error(format!(
                "LSB_JOBID is set but LSB_MCPU_HOSTS and LSB_HOSTS are not, and {error}; \
                 run this in the job's own shell, or unset LSB_JOBID"
            )))
        }
    }
}

/// Sizes carry their unit and scope, which otherwise are whatever the site has configured.
fn size(request: &Request) -> Vec<String> {
    let (mut words, mut needs) = (Vec::new(), Vec::new());
    needs.extend(request.constraint.iter().map(|features| {
        let each: Vec<&str> = features.split(['&', ',']).filter(|one| !one.is_empty()).collect();
        format!("select[{}]", each.join(" && "))
    }));
    if let Some(Chunks { count, scattered, cpus, gpus, memory, .. }) = Chunks::of(&request.shape) {
        words.extend(flag("-n", Some(count * cpus)));
        match (scattered, cpus) {
            (true, _) => needs.push(format!("span[ptile={cpus}]")),
            (false, 2..) => needs.push(format!("span[block={cpus}]")),
            _ => {}
        }
        if let Some(memory) = memory {
            let (scope, parts) = if scattered { ("host", 1) } else { ("task", cpus) };
            needs.push(format!("rusage[mem={}MB/{scope}]", memory.share(1, parts).ceil_mib()));
            // Without -hl the limit is multiplied by the slots on the host.
            words.extend(flag("-M", scattered.then(|| format!("{}MB", memory.ceil_mib()))));
            words.extend(scattered.then(|| "-hl".into()));
        }
        let gpus = match scattered {
            _ if gpus == 0 => None,
            true => Some(format!("num={gpus}/host")),
            false => Some(format!("num={}/task", gpus.div_ceil(cpus))),
        };
        words.extend(flag("-gpu", gpus));
    }
    words.extend(flag("-R", (!needs.is_empty()).then(|| needs.join(" "))));
    words.extend(slots::wants_whole_nodes(request).then(|| "-x".into()));
    words
}

/// CSM hands out whole nodes, and refuses `-n`.
fn csm_size(request: &Request) -> Vec<String> {
    let nodes = Chunks::of(&request.shape).map(|_| request.shape.node_count().unwrap_or(1));
    flag("-nnodes", nodes).chain(flag("-alloc_flags", request.constraint.as_ref())).collect()
}

fn has_zero(array: &Array) -> bool {
    array.ranges.iter().any(|&(first, ..)| first == 0)
}

/// An array is asked for in the job's name, and its indices start at 1.
fn name(submission: &Submission) -> Option<String> {
    let name = submission.request.name.as_deref().map(slots::plain_name);
    let Some(array) = submission.array else { return name };
    let ranges = if has_zero(array) { vec![(1, array.count(), 1)] } else { array.ranges.clone() };
    let throttle = array.throttle.map(|most| format!("%{most}")).unwrap_or_default();
    let name = name.as_deref().unwrap_or("farspan");
    Some(format!("{name}[{}]{throttle}", Array { ranges, throttle: None }))
}

impl Scheduler for Lsf {
    fn name(&self) -> &'static str {
        "lsf"
    }

    fn installed(&self, site: &dyn Surroundings) -> Option<String> {
        Some(format!("{} is installed", site.find("bsub")?.display()))
    }

    fn version(&self, site: &dyn Surroundings) -> Option<String> {
        let said = site.ask(&Command::new("bsub").arg("-V")).ok()?.words();
        let mut words = said.split_once("LSF ")?.1.split_whitespace();
        let release = words.find(|word| word.starts_with(|c: char| c.is_ascii_digit()))?;
        Some(format!("LSF {}", release.trim_end_matches(',')))
    }

    fn current_job(&self, site: &dyn Surroundings) -> Option<CurrentJob> {
        let id = site.var("LSB_JOBID")?;
        let index = site.var("LSB_JOBINDEX").and_then(|index| index.parse().ok());
        let index = index.filter(|&index| index > 0);
        Some(CurrentJob {
            id: index.map_or(id.clone(), |index| self.element_id(&id, index)),
            index,
        })
    }

    fn allocation(&self, site: &dyn Surroundings) -> Result<Allocation> {
        let job = self.current_job(site).map(|job| job.id);
        let mut nodes = hosts(site, job.as_deref().unwrap_or_default())?;
        if in_csm_job(site) {
            // The launch node is first. Any other service node has one slot as it does.
            let service = nodes.iter().position(|node| node.cpus > Some(1)).unwrap_or(1);
            nodes.drain(..service);
            if nodes.is_empty() {
                return Err(Error("the job has only a launch node; ask for -nnodes 1".into()));
            }
            return Ok(Allocation { job, nodes, ..Allocation::default() });
        }
        let request = site.var("LSB_EFFECTIVE_RSRCREQ").unwrap_or_default();
        let settings = || {
            let directory = site.var("LSF_ENVDIR").unwrap_or("/etc".into());
            site.read(format!("{directory}/lsf.conf").as_ref()).ok()
        };
        if let Some((memory, per_slot)) = output::reservation(&request, settings) {
            for node in &mut nodes {
                let slots = node.cpus.filter(|_| per_slot).unwrap_or(1);
                node.memory = Some(memory.share(slots.into(), 1));
            }
        }
        Ok(Allocation {
            job,
            tasks: Some(slots::ranks(site, &nodes)),
            nodes,
            ..Allocation::default()
        })
    }

    fn refine(&self, site: &dyn Surroundings, allocation: &mut Allocation) {
        if let Some(Ok(rows)) =
            allocation.job.as_ref().map(|id| bjobs::rows(site, output::CLOCK, id))
        {
            allocation.time_left = rows.first().and_then(output::time_left);
        }
    }

    fn default_starter(&self, site: &dyn Surroundings) -> String {
        if has_csm(site) { "jsrun" } else { "blaunch" }.into()
    }

    fn directive(&self) -> &'static str {
        "#BSUB"
    }

    fn submit(&self, site: &dyn Surroundings, submission: &Submission) -> Result<Command> {
        let request = submission.request;
        let after = [("done", submission.after_ok), ("ended", submission.after_any)];
        let after =
            after.iter().flat_map(|(test, ids)| ids.iter().map(move |id| format!("{test}({id})")));
        let after = Some(after.collect::<Vec<_>>().join(" && ")).filter(|after| !after.is_empty());
        let mut bsub = slots::outside_job(site, Command::new("bsub"))
            .unset(["BSUB_QUIET"])
            .args(if has_csm(site) { csm_size(request) } else { size(request) })
            .args(flag("-W", request.time.map(|time| time.as_millis().div_ceil(60_000))))
            .args(flag("-q", request.partition.as_ref()))
            .args(flag("-P", request.account.as_ref()))
            .args(flag("-sla", request.qos.as_ref()))
            .args(flag("-J", name(submission)))
            .args(flag("-w", after.as_ref()))
            // Otherwise a job whose dependency has failed stays queued for ever.
            .args(after.map(|_| "-ti"))
            .arg("-o")
            .arg(submission.directory.join(SCHEDULER_OUTPUT))
            .args(&request.scheduler_args);
        if let Some(cpus) = request.shape.cpus_per_rank.filter(|&cpus| cpus > 1) {
            bsub = bsub.set(SLOTS_PER_RANK, cpus);
        }
        if site.var(SCRIPT_SWITCH).as_deref() != Some("file") {
            return Ok(Command { input: submission.script.to_vec(), ..bsub });
        }
        let file = submission.directory.join("job.lsf");
        Ok(Command { files: vec![(file.clone(), submission.script.to_vec())], ..bsub.arg(file) })
    }

    fn submitted_id(&self, reply: &Reply) -> Result<String> {
        let stdout = reply.clone().output_of("bsub")?;
        output::submitted_id(&format!("{stdout}\n{}", reply.stderr)).ok_or(Error(format!(
            "bsub succeeded but did not print one job id, so look for the job with bjobs:{}",
            reply.words()
        )))
    }

    fn element_number(&self, array: &Array, index: u32) -> u32 {
        if has_zero(array) { array.ordinal(index) } else { index }
    }

    fn element_id(&self, id: &str, index: u32) -> String {
        format!("{id}[{index}]")
    }

    fn state(&self, site: &dyn Surroundings, id: &str) -> Result<JobState> {
        let rows = bjobs::rows(site, output::WAITING, id)?;
        rows.iter()
            .map(|row| output::state(row, id))
            .collect::<Result<_>>()
            .map(JobState::liveliest)
    }

    fn cancel(&self, site: &dyn Surroundings, id: &str) -> Result<()> {
        let reply = site.ask(&Command::new("bkill").arg(id))?;
        let said = reply.words().to_ascii_lowercase();
        match said.contains("already finished") || said.contains("no matching job") {
            true => Ok(()),
            false => reply.output_of("bkill").map(drop),
        }
    }

    fn signal(&self, site: &dyn Surroundings, id: &str, signal: &str) -> Result<()> {
        site.ask(&Command::new("bkill").args(["-s", signal, id]))?.output_of("bkill").map(drop)
    }

    fn requeue(&self, site: &dyn Surroundings, id: &str, _: &Submission) -> Result<String> {
        site.ask(&Command::new("brequeue").arg(id))?.output_of("brequeue").map(|_| id.into())
    }
}
