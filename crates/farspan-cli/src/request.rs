//! The flags that say what a job needs.

use std::time::Duration;

use clap::{Args, value_parser};
use farspan_plan::{Bind, Request, Shape, Size, time};

// Nodes, ranks and what each needs.
#[derive(Debug, Clone, Default, Args)]
#[command(next_help_heading = "Request")]
pub struct ResourceArgs {
    /// Number of nodes [default: the whole allocation, or one]
    #[arg(short = 'N', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// Number of ranks [default: the allocation's task count, else one per node]
    #[arg(short = 'n', long, alias = "ntasks", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    ranks: Option<u32>,
    /// Ranks on each node
    #[arg(long, alias = "ntasks-per-node", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    ranks_per_node: Option<u32>,
    /// CPUs for each rank [default: an even share; in a pool, one]
    #[arg(short = 'c', long, alias = "cpus-per-task", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cpus_per_rank: Option<u32>,
    /// GPUs for each rank [default: an even share; in a pool, none]
    #[arg(long, alias = "gpus-per-task", value_name = "N")]
    gpus_per_rank: Option<u32>,
    /// Whether ranks are tied to their CPUs and GPUs
    #[arg(long, value_name = "auto|none")]
    bind: Option<Bind>,
    /// Memory on each node, such as 4G; 0 is all of it
    #[arg(long, value_name = "SIZE", conflicts_with = "mem_per_cpu")]
    mem: Option<Size>,
    /// Memory for each CPU
    #[arg(long, value_name = "SIZE")]
    mem_per_cpu: Option<Size>,
    /// Time limit, such as 90s, 2h or 1-12:00:00; a bare number is minutes
    #[arg(short = 't', long, value_parser = time::parse_limit)]
    time: Option<Duration>,
    /// Partition or queue
    #[arg(short = 'p', long)]
    partition: Option<String>,
    /// Account or project to charge
    #[arg(short = 'A', long)]
    account: Option<String>,
    /// Quality of service
    #[arg(long)]
    qos: Option<String>,
    /// Features that nodes must have
    #[arg(short = 'C', long)]
    constraint: Option<String>,
    /// Name of the job or step
    #[arg(short = 'J', long, value_name = "NAME")]
    job_name: Option<String>,
    /// Keep other jobs off the nodes
    #[arg(long)]
    exclusive: bool,
}

impl ResourceArgs {
    pub fn request(&self) -> Request {
        Request {
            shape: Shape {
                nodes: self.nodes,
                ranks: self.ranks,
                ranks_per_node: self.ranks_per_node,
                cpus_per_rank: self.cpus_per_rank,
                gpus_per_rank: self.gpus_per_rank,
                mem: self.mem,
                mem_per_cpu: self.mem_per_cpu,
                bind: self.bind.unwrap_or_default(),
            },
            // As in Slurm, zero is no limit.
            time: self.time.filter(|time| !time.is_zero()),
            partition: self.partition.clone(),
            account: self.account.clone(),
            qos: self.qos.clone(),
            constraint: self.constraint.clone(),
            name: self.job_name.clone(),
            exclusive: self.exclusive,
            scheduler_args: Vec::new(),
        }
    }
}
