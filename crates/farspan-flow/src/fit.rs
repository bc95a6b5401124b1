//! Whether each task has room beside the services that it needs, and what to ask for so that it does.

use farspan_launch::{PoolOptions, Result};
use farspan_plan::{Gpu, Ledger, Node, Shape, Sharing, Size, counted};

use crate::flow::Flow;
use crate::task::Task;

/// Stand for amounts that only agents can find out.
const AMPLE_CPUS: u32 = 4096;
const AMPLE_GPUS: u32 = 64;
const AMPLE_MEMORY: Size = Size(1 << 50);
/// With more CPUs than this to sketch, sizes are checked only once the real nodes are there.
const MOST_SKETCHED: u64 = 1 << 22;
/// The most CPUs on a node that a flow asks for unbidden.
const MOST_CPUS: u32 = 256;

/// Says why `task` does not fit in what `ledger` has free, where `services` hold the rest.
pub(crate) fn shortfall(
    ledger: &Ledger,
    task: &Task,
    hosts: &[String],
    services: &[&str],
) -> Option<String> {
    if let Err(unfit) = ledger.when_empty(&task.shape, task.sharing, hosts) {
        return Some(unfit.0);
    }
    let fits =
        services.is_empty() || ledger.clone().take(&task.shape, task.sharing, hosts).is_some();
    (!fits).then(|| {
        let cpus = ledger.nodes().iter().map(|node| node.cpus.len()).sum::<usize>();
        format!(
            "there is no room for it beside {} in the job's {}; ask for more, or give a service overlap = true",
            services.join(" and "),
            counted(cpus, "CPU")
        )
    })
}

pub(crate) fn check_task(flow: &Flow, task: &Task, empty: &Ledger) -> Result<()> {
    let (mut ledger, mut holders) = (std::borrow::Cow::Borrowed(empty), Vec::new());
    for service in flow.services_of(task).into_iter().map(|index| &flow.tasks[index]) {
        if service.sharing == Sharing::Disjoint {
            ledger.to_mut().take(&service.shape, service.sharing, &service.hosts);
            holders.push(service.name.as_str());
        }
    }
    shortfall(&ledger, task, &task.hosts, &holders).map_or(Ok(()), |why| Err(task.error(why)))
}

/// Finds the first task that could never start on `nodes`.
pub fn check(flow: &Flow, nodes: Vec<Node>) -> Result<()> {
    let empty = Ledger::new(nodes, None);
    flow.tasks.iter().try_for_each(|task| check_task(flow, task, &empty))
}

fn sketch(name: String, cpus: u32, gpus: u32, memory: Option<Size>) -> Node {
    let memory = memory.filter(|&memory| memory > Size(0)).unwrap_or(AMPLE_MEMORY);
    Node {
        name,
        cpus: Node::anonymous_cpus(cpus.min(1 << 16)),
        bindable: false,
        gpus: (0..gpus.min(1 << 10))
            .map(|index| Gpu { index, id: index.to_string(), numa: None })
            .collect(),
        memory,
        usable: memory,
        usable_each: None,
    }
}

/// The nodes that a pool can be expected to have; `None` where only the scheduler can tell.
fn expected(options: &PoolOptions, queued: bool) -> Result<Option<Vec<Node>>> {
    let (request, shape) = (options.settings.complete(&options.request), &options.request.shape);
    if queued {
        let ranks = shape.busiest_node().or(shape.ranks).unwrap_or(1);
        let cpus = ranks.saturating_mul(shape.cpus_per_rank.unwrap_or(1));
        let gpus = ranks.saturating_mul(shape.gpus_per_rank.unwrap_or(0));
        let memory = shape.mem.or(shape.mem_per_cpu.map(|each| each.share(cpus.into(), 1)));
        let node = |number| match request.exclusive {
            true => sketch(format!("node {number}"), AMPLE_CPUS, AMPLE_GPUS, shape.mem),
            false => sketch(format!("node {number}"), cpus, gpus, memory),
        };
        let count = shape.node_count().unwrap_or(1);
        let worthwhile = u64::from(count) * node(1).cpus.len() as u64 <= MOST_SKETCHED;
        let certain = request.scheduler_args.is_empty();
        return Ok((certain && worthwhile).then(|| (1..=count).map(node).collect()));
    }
    let here = is_this_machine(options)?
        .then(|| std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32));
    let asked = shape.busiest_node().or(shape.ranks).unwrap_or(1);
    let node = |grant: farspan_plan::Grant| {
        sketch(
            grant.name,
            grant.cpus.or(here).unwrap_or(AMPLE_CPUS).max(asked),
            AMPLE_GPUS,
            grant.memory,
        )
    };
    let grants = options.site.allocation()?.nodes.into_iter();
    let mut sketched = 0;
    let worthwhile = |node: Node| {
        sketched += node.cpus.len() as u64;
        (sketched <= MOST_SKETCHED).then_some(node)
    };
    Ok(grants
        .take(shape.node_count().unwrap_or(u32::MAX) as usize)
        .map(node)
        .map(worthwhile)
        .collect())
}

fn is_this_machine(options: &PoolOptions) -> Result<bool> {
    Ok(options.site.scheduler.is_none() && options.site.starter()?.is_none())
}

/// Checks `flow` against a pool that has yet to be opened, or with `submit` to be queued.
///
/// A request that gives no count of ranks or CPUs is raised to the least that the flow can run in,
/// and the result then says so.
pub fn prepare(flow: &Flow, options: &mut PoolOptions, submit: bool) -> Result<Option<String>> {
    let queued = submit || options.site.needs_allocation();
    let attempt = |options: &PoolOptions| match expected(options, queued)? {
        // Which nodes will be granted is not known.
        Some(_) if queued && flow.tasks.iter().any(|task| !task.hosts.is_empty()) => Ok(()),
        nodes => nodes.map_or(Ok(()), |nodes| check(flow, nodes)),
    };
    let Err(mut error) = attempt(options) else { return Ok(None) };
    let given = options.request.shape.clone();
    let open = given
        .ranks
        .or(given.ranks_per_node)
        .or(given.cpus_per_rank)
        .or(given.gpus_per_rank)
        .is_none();
    if !open || !(queued || is_this_machine(options)?) {
        return Err(error);
    }
    let widest = flow.tasks.iter().filter_map(|task| task.shape.node_count()).max();
    let nodes = given.nodes.or(widest).unwrap_or(1);
    for cpus in 1..=MOST_CPUS {
        options.request.shape =
            Shape { nodes: Some(nodes), ranks_per_node: Some(cpus), ..given.clone() };
        match attempt(options) {
            Ok(()) if queued => {
                let (nodes, cpus) = (counted(nodes, "node"), counted(cpus, "CPU"));
                return Ok(Some(format!(
                    "asking for {nodes} with {cpus} each, the least that this flow needs; -N and --ranks-per-node ask for more"
                )));
            }
            Ok(()) => {
                return Ok(Some(format!(
                    "this flow needs {cpus} CPUs at once, so ranks will share this machine's"
                )));
            }
            Err(unfit) => error = unfit,
        }
    }
    Err(error)
}
