//! One behaviour suite, run on every scheduler: real Slurm, and the stand-ins in `tools/standins`.

mod behaviour;
mod faults;
mod planning;
mod requeue;
mod site;
mod starters;

use site::Kind;

const SLURM: Kind = Kind {
    scheduler: "slurm",
    stand_in: None,
    hold: "--hold",
    submit: "sbatch -N2 --ntasks-per-node=2 -c2 -o /dev/null",
    alive: "squeue -h -j $1 | grep -q .",
    query: "squeue",
    cancel: "scancel",
    job_variable: "SLURM_JOB_ID",
    directive: "#SBATCH -p",
    no_such_queue: "nvalid partition",
    direct: "--starter-arg=--mpi=pmi2",
    default_ranks: 4,
};

const PBS: Kind = Kind {
    scheduler: "pbs",
    stand_in: Some("pbs"),
    hold: "-h",
    submit: "qsub -f -l select=2:ncpus=4:mpiprocs=2 -l place=scatter -j oe",
    alive: "qstat -f $1 | grep -q 'job_state = [QHRBE]'",
    query: "qstat",
    cancel: "qdel",
    job_variable: "PBS_JOBID",
    directive: "#PBS -q",
    no_such_queue: "qsub: Unknown queue",
    direct: "--starter mpiexec.mpich",
    default_ranks: 4,
};

const TORQUE: Kind = Kind {
    stand_in: Some("torque"),
    submit: "qsub -l nodes=2:ppn=4 -W x=nmatchpolicy:exactnode",
    default_ranks: 8,
    ..PBS
};

const PALS: Kind = Kind { stand_in: Some("pals"), direct: "", ..PBS };

const LSF: Kind = Kind {
    scheduler: "lsf",
    stand_in: Some("lsf"),
    hold: "-H",
    submit: "bsub -n 8 -R 'span[ptile=4]'",
    alive: "bjobs -noheader -o 'stat -' $1 | grep -q 'PEND\\|RUN'",
    query: "bjobs",
    cancel: "bkill",
    job_variable: "LSB_JOBID",
    directive: "#BSUB -q",
    no_such_queue: "No such queue. Job not submitted.",
    direct: "--starter mpirun.openmpi",
    default_ranks: 8,
};

const CSM: Kind =
    Kind { stand_in: Some("csm"), submit: "bsub -nnodes 2", direct: "", default_ranks: 2, ..LSF };

behaviour::suite!(slurm, SLURM);
behaviour::suite!(pbs, PBS);
behaviour::suite!(torque, TORQUE);
behaviour::suite!(pals, PALS);
behaviour::suite!(lsf, LSF);
behaviour::suite!(csm, CSM);
