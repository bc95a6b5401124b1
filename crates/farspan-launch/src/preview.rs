//! Works out what a run would do, without starting anything.

use std::collections::HashSet;

use farspan_plan::{Allocation, Grant, Node, Plan, Sharing, Size, counted};
use farspan_site::Command;
use farspan_site::starter::Starter;

use crate::record::Store;
use crate::server::fleet;
use crate::{Client, Error, Notice, Order, Outcome, PoolOptions, Result, StepSpec, site};

/// What a run would do, and why.
#[derive(Debug, Clone, Default)]
pub struct Preview {
    /// Each decision: what it is about, what was decided, and why.
    pub decisions: Vec<(&'static str, String, String)>,
    /// The commands that would be run.
    pub commands: Vec<Command>,
    /// Where ranks would go.
    pub plan: Plan,
    /// Whether the plan comes from real nodes. If not, it has only what the scheduler states.
    pub measured: bool,
}

impl Preview {
    /// For a step of the pool that `client` is connected to.
    pub fn in_pool(client: &Client, spec: &StepSpec) -> Result<Self, Outcome> {
        let id = client.identify()?;
        let plan =
            client.ask(
                Order::Plan(Box::new(spec.clone())),
                &mut |_| {},
                |notice| match notice {
                    Notice::Planned(plan) => Some(plan),
                    _ => None,
                },
            )?;
        let decisions =
            vec![("pool", id, "this is inside it, so its agents start the step".into())];
        Ok(Self { decisions, commands: Vec::new(), plan, measured: true }
            .with_layout(&spec.shape, None))
    }

    /// For a new pool, and a step that has all of it. Variables alone are enough for this.
    pub fn of(options: &PoolOptions, direct: bool) -> Result<Self> {
        let (site, request) = (&options.site, options.settings.complete(&options.request));
        request.shape.check().map_err(Error::usage)?;
        let mut preview = Self::default();
        preview.decisions.push(("scheduler", site.scheduler_name().into(), site.reason.clone()));
        let starter = site.starter()?;
        let why = match (&options.settings.starter, site.scheduler, &starter) {
            (Some(_), ..) => "it was asked for",
            (None, Some(_), _) => "it is the scheduler's own",
            (None, None, Some(_)) => "there is no scheduler to reach the hosts through",
            (None, None, None) => "the only node is this machine",
        };
        preview.decisions.push((
            "starter",
            starter.as_ref().map_or("none".into(), |starter| starter.describe()),
            why.into(),
        ));

        let allocation = preview.allocation(options, &request)?;
        let hosts = site.hosts_for(&allocation, &request.shape)?;
        let slot = Store::at(&options.settings.state_dir).slot("NEW");
        let starts = fleet::starts(options, starter.as_deref(), &allocation, &hosts, &slot)?;
        preview.commands.extend(starts.into_iter().map(|start| start.command));

        preview.measured = starter.is_none();
        let mut shape = request.shape.clone();
        let used: HashSet<&String> = hosts.iter().collect();
        let grants = allocation.nodes.iter().filter(|grant| used.contains(&grant.name));
        let nodes: Vec<Node> = if preview.measured {
            let found = farspan_host::resources();
            let (limit, which) = site::limits(&allocation.nodes[0], &found).tightest();
            let which = if site.scheduler.is_none() && Some(limit) == found.available_memory {
                "the memory that is free"
            } else {
                which
            };
            preview.decisions.push((
                "memory",
                limit.to_string(),
                format!("{which}; ranks are offered that less some headroom"),
            ));
            grants.map(|grant| site::node(grant, &found)).collect()
        } else {
            // What only an agent can find out is assumed to suffice.
            shape.gpus_per_rank = None;
            let ranks = shape
                .ranks
                .map(|ranks| ranks.div_ceil(hosts.len() as u32))
                .or(shape.ranks_per_node)
                .unwrap_or(1);
            let cpus = ranks.saturating_mul(shape.cpus_per_rank.unwrap_or(1)).min(1 << 16);
            if grants.clone().any(|grant| grant.memory.is_none()) {
                (shape.mem, shape.mem_per_cpu) = (None, None);
            }
            grants.map(|grant| site::stated_node(grant, cpus)).collect()
        };
        let tasks = allocation.tasks.filter(|_| hosts.len() == allocation.nodes.len());
        preview.plan =
            farspan_plan::place(&shape, tasks, &nodes, Sharing::Whole).map_err(Error::usage)?;
        if direct {
            let starter: &dyn Starter = starter
                .as_deref()
                .ok_or(Error::usage("direct mode needs a starter: name one with --starter"))?;
            let argv = fleet::agent_argv(&options.executable, Some(starter), &slot, Some(0));
            let agents = fleet::agents(options, &allocation, &hosts, &argv, &slot.directory);
            preview.commands.push(starter.start_ranks(&site.here, &agents, &preview.plan)?);
        }
        Ok(preview.with_layout(&request.shape, tasks))
    }

    /// The job's nodes, or stand-ins for those that would be asked for.
    fn allocation(
        &mut self,
        options: &PoolOptions,
        request: &farspan_plan::Request,
    ) -> Result<Allocation> {
        let site = &options.site;
        let Some(scheduler) = site.scheduler else { return site.allocation() };
        if !site.needs_allocation() {
            let mut allocation = site.allocation()?;
            if scheduler.installed(&site.here).is_some() {
                scheduler.refine(&site.here.hurried(), &mut allocation);
            }
            return Ok(allocation);
        }
        let holding =
            scheduler.allocate(request, &[options.executable.clone().into(), "hold".into()]);
        self.commands.push(holding.map_or_else(|| crate::loan::preview(options, request), Ok)?);
        let shape = &request.shape;
        let cpus = shape
            .busiest_node()
            .or(shape.ranks)
            .unwrap_or(1)
            .saturating_mul(shape.cpus_per_rank.unwrap_or(1))
            .min(1 << 16);
        let memory = shape
            .mem
            .or(shape.mem_per_cpu.map(|each| each.share(cpus.into(), 1)))
            .filter(|&memory| memory > Size(0));
        let grant = |number| Grant {
            name: format!("granted-{number}"),
            cpus: Some(cpus),
            memory,
            configured_memory: None,
        };
        Ok(Allocation {
            nodes: (1..=shape.node_count().unwrap_or(1)).map(grant).collect(),
            ..Allocation::default()
        })
    }

    fn with_layout(mut self, shape: &farspan_plan::Shape, tasks: Option<u32>) -> Self {
        let count = match (shape.ranks.or(shape.ranks_per_node), shape.nodes, tasks) {
            (Some(_), ..) => "as asked",
            (None, None, Some(_)) => "the task count that the job was asked for",
            _ => "one per node by default",
        };
        let layout = format!(
            "{} on {}",
            counted(self.plan.size(), "rank"),
            counted(self.plan.nodes.len(), "node")
        );
        self.decisions.push((
            "layout",
            layout,
            format!("{count}; ranks spread over nodes before sharing one"),
        ));
        self
    }
}
