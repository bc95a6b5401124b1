//! `farspan env`: exports that make other launchers behave in this job.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use farspan_launch::agent::segment_sizes;
use farspan_launch::record::Store;
use farspan_launch::{Client, Error, Outcome, Pool, Purpose, Result, Settings, Site};
use farspan_plan::Node;
use farspan_site::variables::is_inherited_wire_up;
use farspan_site::{Command, Surroundings};

use crate::Done;
use crate::site::SiteArgs;
use crate::words::{self, say};

#[derive(Args)]
#[command(after_help = "Inside a job:\n  sh    eval \"$(farspan env)\"\n  \
                        csh   eval \"`farspan env`\"\n  \
                        fish  farspan env | source")]
pub struct EnvArgs {
    /// The shell to write for [default: the one that runs this command]
    #[arg(long, ignore_case = true)]
    shell: Option<Shell>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Shell {
    #[value(aliases = ["bash", "dash", "ksh", "zsh"])]
    Sh,
    #[value(aliases = ["tcsh", "bsd-csh"])]
    Csh,
    Fish,
}

impl Shell {
    /// `SHELL` is no guide: it names the login shell, even in a batch script for another.
    fn of_caller() -> Self {
        let parent =
            std::fs::read_link(format!("/proc/{}/exe", std::os::unix::process::parent_id()));
        let named = |path: PathBuf| Self::from_str(path.file_name()?.to_str()?, true).ok();
        parent.ok().and_then(named).unwrap_or(Self::Sh)
    }

    fn quote(self, text: &str) -> String {
        let text = match self {
            Self::Sh => text.replace('\'', r"'\''"),
            Self::Csh => text.replace('\'', r"'\''").replace('!', r"\!"),
            Self::Fish => text.replace('\\', r"\\").replace('\'', r"\'"),
        };
        format!("'{text}'")
    }

    /// Backquotes join all lines into one, and csh has no comments at a terminal. So each line ends
    /// with a semicolon, and csh's explanations are arguments of the command that does nothing.
    fn write(self, export: &Export) -> String {
        let Export { names, value, why } = export;
        let command = match (self, value.as_deref().map(|value| self.quote(value))) {
            (Self::Sh, Some(value)) => format!("export {names}={value}"),
            (Self::Sh, None) => format!("unset {names}"),
            (Self::Csh, Some(value)) => format!("setenv {names} {value}"),
            (Self::Csh, None) => names
                .split(' ')
                .map(|name| format!("unsetenv {name}"))
                .collect::<Vec<_>>()
                .join("; "),
            (Self::Fish, Some(value)) => format!("set -gx {names} {value}"),
            (Self::Fish, None) => format!("set -e {names}"),
        };
        match self {
            Self::Csh => format!(": {};\n{command};\n", self.quote(&format!("# {why}"))),
            _ => format!("# {why}\n{command}\n"),
        }
    }
}

/// One variable to set, or several to remove.
struct Export {
    names: String,
    value: Option<String>,
    why: String,
}

fn set(name: &str, value: impl ToString, why: &str) -> Export {
    Export { names: name.into(), value: Some(value.to_string()), why: why.into() }
}

pub fn env(args: &EnvArgs) -> Done {
    let flags = SiteArgs::default();
    let settings = flags.settings()?;
    let options = flags.pool_options(
        Purpose::Pool,
        settings.clone(),
        vec!["farspan".into(), "env".into()],
    )?;
    let site = options.site.clone();
    // Only an agent on each node can tell what the job really has there.
    let enclosing = Client::enclosing(&settings)?;
    let (id, nodes) = match &enclosing {
        Some(client) => client.describe(&mut say)?,
        None if site.needs_allocation() => {
            return Err(Error::usage(format!(
                "this is not inside a {} job, so there are no nodes or limits to describe; run it in \
                 the job's script or shell, or in `farspan pool`",
                site.scheduler_name()
            ))
            .into());
        }
        None => {
            let pool = Pool::open(options)?;
            let described = pool.ready(&mut say);
            pool.finish(described.clone().err().unwrap_or_else(Outcome::success));
            described?
        }
    };
    let mut exports = for_slurm(&site)?;
    exports.extend(for_mpirun(&settings, &id, &nodes)?);
    exports.extend(for_gasnet(&crate::executable()?, &nodes, enclosing.is_some())?);
    let shell = args.shell.unwrap_or_else(Shell::of_caller);
    words::print(&exports.iter().map(|export| shell.write(export)).collect::<String>())
}

fn for_slurm(site: &Site) -> Result<Vec<Export>> {
    /// Slurm numbers the batch script and the interactive shell from here up.
    const SPECIAL_STEPS: u32 = 0xffff_fff0;
    let Some(slurm) = site.scheduler.filter(|scheduler| scheduler.name() == "slurm") else {
        return Ok(Vec::new());
    };
    let mut exports = Vec::new();
    // Outside a step the variables are the job's own, and say what a bare srun should start.
    let step = site.here.var("SLURM_STEP_ID").and_then(|step| step.parse::<u32>().ok());
    if step.is_some_and(|step| step < SPECIAL_STEPS) {
        let mended =
            slurm.mend(&site.here, &site.allocation()?, Command::new("mpirun")).environment;
        let mut names: Vec<String> = mended
            .iter()
            .filter(|(_, value)| value.is_none())
            .map(|(name, _)| name.clone())
            .collect();
        names.extend(
            site.here
                .variable_names()
                .into_iter()
                .filter(|name| is_inherited_wire_up(name.as_bytes())),
        );
        names.retain(|name| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'));
        let why =
            "This shell is a step. Its binding, size and PMI would pass to every step inside it.";
        exports.push(Export { names: names.join(" "), value: None, why: why.into() });
        for (name, why) in [
            ("SLURM_NNODES", "The job's number of nodes, which the mpiruns read."),
            (
                "SLURM_TASKS_PER_NODE",
                "The job's CPUs on each node, which the mpiruns take as slots.",
            ),
            ("SLURM_MEM_PER_NODE", "A step may use all of the memory that the job has."),
            ("SLURM_CPU_BIND", "srun leaves a program's threads free to use the job's CPUs."),
        ] {
            let value = mended
                .iter()
                .rfind(|(known, _)| known == name)
                .and_then(|(_, value)| value.as_ref());
            exports.extend(value.map(|value| set(name, value, why)));
        }
        for (name, release) in [
            ("OMPI_MCA_ras_base_launch_orted_on_hn", 4),
            ("PRTE_MCA_ras_base_launch_orted_on_hn", 5),
        ] {
            exports.push(set(
                name,
                1,
                &format!("Open MPI {release} starts this node's ranks outside this shell's step."),
            ));
        }
    }
    exports.extend([
        set(
            "SLURM_OVERLAP",
            1,
            "srun, and each mpirun that calls it, does not wait for another step to end.",
        ),
        set(
            "CHPL_LAUNCHER_NODE_ACCESS",
            "unset",
            "Chapel leaves out --exclusive, which srun refuses with the above.",
        ),
    ]);
    Ok(exports)
}

fn for_mpirun(settings: &Settings, id: &str, nodes: &[Node]) -> Result<Vec<Export>> {
    let spread = |who: &str| format!("{who} puts a rank on every node before a second on any.");
    let unbound = |who: &str| format!("{who} does not tie each rank to one core.");
    let mut exports = vec![
        set("OMPI_MCA_rmaps_base_mapping_policy", "node", &spread("Open MPI 4")),
        set("OMPI_MCA_hwloc_base_binding_policy", "none", &unbound("Open MPI 4")),
        set("PRTE_MCA_rmaps_default_mapping_policy", "node", &spread("Open MPI 5")),
        set("PRTE_MCA_hwloc_default_binding_policy", "none", &unbound("Open MPI 5")),
    ];
    // Hydra has no variable for that, but goes through a host file line by line.
    let record = Store::at(&settings.state_dir).find(id).filter(|_| nodes.len() > 1);
    if let Some(record) = record {
        let hosts: String = nodes.iter().map(|node| format!("{}\n", node.name)).collect();
        record.put("hydra-hosts", hosts.as_bytes())?;
        let why = spread("MPICH") + " Without -n it starts one on each.";
        exports.push(set("HYDRA_HOST_FILE", record.directory.join("hydra-hosts").display(), &why));
    }
    Ok(exports)
}

fn for_gasnet(farspan: &Path, nodes: &[Node], in_pool: bool) -> Result<Vec<Export>> {
    let farspan = farspan.to_str().filter(|path| !path.contains(char::is_whitespace)).ok_or_else(|| {
        Error::usage(format!(
            "GASNet splits its launch command at spaces, so it cannot run {farspan:?}; copy that to a plain path"
        ))
    })?;
    let least = nodes.iter().map(|node| node.usable).min().unwrap_or_default();
    let cpus = nodes.iter().map(|node| node.cpus.len()).min().unwrap_or(1);
    // A step of a pool would get one CPU, and that CPU's share of the memory.
    let whole_node = if in_pool { format!(" -c {cpus}") } else { String::new() };
    let command = format!("{farspan} run -N %M -n %N{whole_node} -- %P %A");
    let hosts: Vec<&str> = nodes.iter().map(|node| node.name.as_str()).collect();
    let mut exports = vec![
        set("MPIRUN_CMD", &command, "GASNet's mpi spawner starts one process on each node."),
        set("PMIRUN_CMD", &command, "So does its pmi spawner."),
        set("GASNET_SSH_SERVERS", hosts.join(" "), "So does its ssh spawner."),
    ];
    let sized = ["The memory that GASNet may pin", "GASNet's segments", "Chapel's heap"];
    for ((name, value), what) in segment_sizes(least, least).into_iter().zip(sized) {
        exports.push(set(
            name,
            value,
            &format!("{what} on a node: within the {least} that the job can use on its smallest."),
        ));
    }
    Ok(exports)
}
