//! The keys that stand for the command line's request flags.

use std::path::PathBuf;

use farspan_launch::{Choices, Error, PoolOptions, Purpose, Result, Site};
use farspan_plan::{Grant, Request, Shape, hostfile, time};

use crate::value::{Keys, Value};

pub(crate) const SHAPE_KEYS: &[&str] = &[
    "nodes",
    "ranks",
    "ranks_per_node",
    "cpus_per_rank",
    "gpus_per_rank",
    "mem",
    "mem_per_cpu",
    "bind",
    "time",
    "hosts",
];

const POOL_KEYS: &[&str] = &[
    "partition",
    "account",
    "qos",
    "constraint",
    "job_name",
    "exclusive",
    "scheduler",
    "scheduler_args",
    "starter",
    "starter_args",
    "queue_timeout",
];

pub(crate) fn shape(keys: &Keys) -> Result<Shape> {
    Ok(Shape {
        nodes: keys.count("nodes")?,
        ranks: keys.count("ranks")?,
        ranks_per_node: keys.count("ranks_per_node")?,
        cpus_per_rank: keys.count("cpus_per_rank")?,
        gpus_per_rank: keys.count("gpus_per_rank")?,
        mem: keys.parse("mem")?,
        mem_per_cpu: keys.parse("mem_per_cpu")?,
        bind: keys.parse("bind")?.unwrap_or_default(),
    })
}

pub(crate) fn hosts(keys: &Keys) -> Result<Vec<Grant>> {
    let Some(value) = keys.get("hosts") else { return Ok(Vec::new()) };
    hostfile::parse(&keys.texts("hosts")?.join("\n"))
        .map_err(|(_, error)| value.place.error(format!("hosts: {error}")))
}

/// The pool that a table of request keys asks for. `command` is what `status` shows of it.
pub fn pool_options(
    table: &Value,
    executable: PathBuf,
    command: Vec<String>,
) -> Result<PoolOptions> {
    let keys = Keys::of(table, "a pool", &[SHAPE_KEYS, POOL_KEYS])?;
    let request = Request {
        shape: shape(&keys)?,
        time: keys.time_limit()?,
        partition: keys.parse("partition")?,
        account: keys.parse("account")?,
        qos: keys.parse("qos")?,
        constraint: keys.parse("constraint")?,
        name: keys.parse("job_name")?,
        exclusive: keys.flag("exclusive")?,
        scheduler_args: keys.texts("scheduler_args")?,
    };
    request.shape.check().map_err(Error::usage)?;
    let hosts = hosts(&keys)?;
    let choices = Choices {
        has_hosts: !hosts.is_empty(),
        scheduler: keys.parse("scheduler")?,
        starter: keys.parse("starter")?,
        starter_args: keys.texts("starter_args")?,
        queue_timeout: keys.read("queue_timeout", time::parse_timeout)?,
    };
    let settings = choices.settings()?;
    Ok(PoolOptions {
        purpose: Purpose::Pool,
        request,
        site: Site::choose(&settings, hosts)?,
        settings,
        executable,
        command,
        warning: None,
        batch: None,
    })
}
