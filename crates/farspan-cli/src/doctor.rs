//! `farspan doctor`: what Farspan sees here, and what it would choose.

use std::collections::BTreeSet;

use clap::Args;
use farspan_launch::{Client, Preview, Purpose, Settings, StepSpec};
use farspan_plan::{counted, hostlist};
use farspan_site::{Surroundings, starter};

use crate::site::SiteArgs;
use crate::words::{self, table};
use crate::{Done, builtin, preview};

#[derive(Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    site: SiteArgs,
}

fn section(title: &str, body: &str) -> Done {
    let lines =
        body.lines().map(|line| if line.is_empty() { "\n".into() } else { format!("  {line}\n") });
    words::print(&format!("{title}\n{}\n", lines.collect::<String>()))
}

pub fn doctor(args: &DoctorArgs) -> Done {
    let settings = args.site.settings()?;
    section(
        &format!("Farspan {} on {}", env!("CARGO_PKG_VERSION"), farspan_host::hostname()),
        &this_machine(),
    )?;
    section("Settings", &given(&settings))?;

    let options = args.site.pool_options(Purpose::Run, settings.clone(), Vec::new())?;
    if let Some(scheduler) = options.site.scheduler {
        let unknown = format!("{}, whose commands did not give a version", scheduler.name());
        section("Scheduler", &scheduler.version(&options.site.here.hurried()).unwrap_or(unknown))?;
    }
    let found = ["srun", "ssh", "mpirun", "mpiexec", "pbsdsh", "blaunch", "jsrun"]
        .into_iter()
        .filter_map(|name| {
            let path = options.site.here.find(name)?.display().to_string();
            Some([
                name.into(),
                starter::named(&options.site.here, &path)
                    .map_or_else(|error| error.0, |starter| starter.describe()),
            ])
        });
    section(
        "Starters in PATH",
        &Some(table(found)).filter(|found| !found.is_empty()).unwrap_or("none".into()),
    )?;

    let plan = match Client::enclosing(&settings)? {
        Some(client) => Preview::in_pool(
            &client,
            &StepSpec { shape: options.request.shape, ..StepSpec::new(vec!["true".into()])? },
        ),
        None => Preview::of(&options, false).map_err(Into::into),
    };
    section(
        "What `farspan run` would do",
        &plan.as_ref().map_or("nothing: see below".into(), |plan| preview::as_text(plan, None)),
    )?;
    section("Network between nodes", &builtin::describe_fabric(args.site.verbose + 1))?;
    plan.map(drop)
}

fn this_machine() -> String {
    let found = farspan_host::resources();
    let distinct =
        |part: fn(&farspan_plan::Cpu) -> u32| found.cpus.iter().map(part).collect::<BTreeSet<_>>();
    let (cores, numa) = (
        counted(distinct(|cpu| cpu.core).len(), "core"),
        counted(distinct(|cpu| cpu.numa).len(), "NUMA node"),
    );
    let cpus = format!(
        "{} ({}): {cores} in {numa}",
        found.cpus.len(),
        hostlist::compress_numbers(distinct(|cpu| cpu.id))
    );
    let gpu = |gpu: &farspan_plan::Gpu| {
        gpu.numa.map_or(gpu.id.clone(), |numa| format!("{} (NUMA node {numa})", gpu.id))
    };
    let gpus = match found.gpus.devices.iter().map(gpu).collect::<Vec<_>>() {
        gpus if gpus.is_empty() => "none".into(),
        gpus => format!("{}, chosen by {}", gpus.join(", "), found.gpus.variable),
    };
    let size =
        |size: Option<farspan_plan::Size>| size.map_or("none".into(), |size| size.to_string());
    let memory = format!(
        "{} physical, {} free; cgroup limit: {}",
        found.memory.physical,
        size(found.available_memory),
        size(found.memory.cgroup)
    );
    table([["CPUs".into(), cpus], ["GPUs".into(), gpus], ["memory".into(), memory]])
}

fn given(settings: &Settings) -> String {
    let given = settings
        .given
        .iter()
        .map(|(name, value, place)| [name.to_string(), format!("{value} ({place})")]);
    table(given.chain([["records".into(), settings.state_dir.display().to_string()]]))
}
