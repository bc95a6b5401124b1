//! What the environment variables of schedulers, starters and MPI libraries are for.

pub use crate::scheduler::slots::FIRST_JOB;
use crate::scheduler::slots::SLOTS_PER_RANK;

/// Variables by which an agent says where the starter put it. They are reported to the coordinator.
pub const IDENTITY: &[&str] = &[
    "SLURMD_NODENAME",
    "SLURM_PROCID",
    "OMPI_COMM_WORLD_RANK",
    "PALS_RANKID",
    "JSM_NAMESPACE_RANK",
    "PMIX_NAMESPACE",
    "PMIX_RANK",
    "PMI_RANK",
];

fn has_prefix(name: &[u8], prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}

/// Whether a caller's variable ties it to some other launch's process manager. Users' own
/// settings, such as `OMPI_MCA_btl`, do not.
pub fn is_inherited_wire_up(name: &[u8]) -> bool {
    let wiring = [
        "PMI_",
        "PMIX_",
        "SLURM_PMI",
        "MPI_LOCAL",
        "OMPI_COMM_WORLD_",
        "OMPI_UNIVERSE_SIZE",
        "OMPI_APP_CTX_",
        "OMPI_MCA_ess",
        "OMPI_MCA_orte_ess",
        "OMPI_MCA_orte_hnp_uri",
        "OMPI_MCA_orte_local_daemon_uri",
        "PALS_",
        "JSM_NAMESPACE_",
    ];
    has_prefix(name, &wiring)
        && !has_prefix(name, &["PMIX_MCA_", "PMIX_INSTALL_PREFIX", "PMIX_PREFIX"])
}

/// Whether a variable that a starter gave an agent is about the starter's own world of processes,
/// of which the ranks are not members.
pub fn is_starters_wire_up(name: &[u8]) -> bool {
    let launchers =
        ["OMPI_", "PRTE_", "PMIX_", "HYDRA_", "HYDI_", "I_MPI_", "MPIR_", "HFI_", "IPATH_"];
    is_inherited_wire_up(name) || has_prefix(name, &launchers)
}

/// Whether a variable describes the node, so that its value there beats the caller's even under a
/// starter that does not forward the environment.
pub fn describes_node(name: &[u8]) -> bool {
    let names =
        ["TMPDIR", "XDG_RUNTIME_DIR", "KRB5CCNAME", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"];
    names.iter().any(|known| known.as_bytes() == name)
        || name.ends_with(b"_VISIBLE_DEVICES")
        || has_prefix(name, &["SLINGSHOT_"])
}

/// Whether a variable is a scheduler's description of one job, and so is wrong in any other.
pub fn belongs_to_job(name: &[u8]) -> bool {
    let slurm = ["SLURM_", "SLURMD_", "SRUN_"];
    has_prefix(name, &slurm) || describes_pbs_or_lsf_job(name)
}

/// Whether a variable names the job or its nodes, and so must reach the ranks of a caller who is
/// outside that job. Without `SLURM_NODELIST`, Open MPI 4 under srun starts as separate worlds.
pub fn names_job(name: &[u8]) -> bool {
    has_prefix(name, &["SLURM_JOB", "SLURM_NODELIST", "SLURM_CLUSTER_NAME", "SLURM_SUBMIT_"])
        || describes_pbs_or_lsf_job(name)
}

/// Other variables with these schedulers' prefixes are settings, such as `PBS_CONF_FILE`.
fn describes_pbs_or_lsf_job(name: &[u8]) -> bool {
    let pbs = [
        "JOB",
        "O_",
        "NODE",
        "ARRAY",
        "NUM_",
        "NP",
        "QUEUE",
        "ENVIRONMENT",
        "TASKNUM",
        "VNODENUM",
        "MOMPORT",
        "GPUFILE",
        "WALLTIME",
        "VERSION",
    ];
    let lsf = [
        "JOBID",
        "JOBINDEX",
        "JOBNAME",
        "JOBFILENAME",
        "BATCH_JID",
        "HOSTS",
        "MCPU_HOSTS",
        "DJOB_",
        "QUEUE",
        "EFFECTIVE_",
        "SUB_",
        "AFFINITY_HOSTFILE",
        "MAX_NUM_PROCESSORS",
    ];
    name.strip_prefix(b"PBS_").is_some_and(|rest| has_prefix(rest, &pbs))
        || name.strip_prefix(b"LSB_").is_some_and(|rest| has_prefix(rest, &lsf))
        || ["NCPUS", "CSM_ALLOCATION_ID", SLOTS_PER_RANK, FIRST_JOB]
            .iter()
            .any(|known| known.as_bytes() == name)
}

/// Whether a variable only repeats what PBS sets for a whole chunk. Taken for the user's choice,
/// it would give every rank as many threads as the node has CPUs.
pub fn is_schedulers_default(name: &[u8], value: &[u8], ncpus: Option<&[u8]>) -> bool {
    name == b"OMP_NUM_THREADS" && Some(value) == ncpus
}
