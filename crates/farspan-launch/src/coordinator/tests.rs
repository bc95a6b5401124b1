//! The real coordinator against simulated agents, whose reports come in a random order.

use std::collections::{BTreeMap, VecDeque};

use farspan_plan::{Shape, Size};

use super::*;
use crate::protocol::{Exit, Process, RankEnd, Relay, Report, Throttled};

struct Simulation {
    coordinator: Coordinator,
    /// What each agent has yet to say about each step. A step's end is held back until it is let go.
    unsaid: BTreeMap<(AgentId, StepId), VecDeque<Report>>,
    queued: Vec<StepId>,
    ended: BTreeMap<StepId, Outcome>,
}

impl Simulation {
    fn new(nodes: usize, cpus: u32) -> Self {
        let node = |number| {
            let (name, memory) = (format!("n{number}"), Size::mib(1024));
            Node {
                name,
                cpus: Node::anonymous_cpus(cpus),
                bindable: false,
                gpus: Vec::new(),
                memory,
                usable: memory,
                usable_each: None,
            }
        };
        let setup = Setup {
            nodes: (0..nodes).map(node).collect(),
            addresses: vec![String::new(); nodes],
            relays: true,
            ..Setup::default()
        };
        let (unsaid, queued, ended) = Default::default();
        Self { coordinator: Coordinator::new(setup, Instant::now()), unsaid, queued, ended }
    }

    fn start(&mut self, client: ClientId, ranks: u32, parent: Option<StepId>) {
        let shape = Shape { ranks: Some(ranks), ..Shape::default() };
        let spec = StepSpec {
            shape,
            parent,
            environment: Arc::default(),
            ..StepSpec::new(vec!["x".into()]).unwrap()
        };
        self.coordinator.order(client, Order::Start(Box::new(spec)));
    }

    fn absorb(&mut self) {
        for effect in self.coordinator.take_effects() {
            match effect {
                Effect::Agent(agent, ToAgent::Launch(launch)) => {
                    let ranks = || launch.ranks.iter().map(|plan| plan.rank);
                    let end = |rank| RankEnd::new(rank, Exit::Code(0), Size(0));
                    let reports =
                        (launch.head_port.is_none().then_some(Report::HeadPort(1)).into_iter())
                            .chain([Report::Started(
                                ranks()
                                    .map(|rank| Process { rank, pid: 1, ports: Vec::new() })
                                    .collect(),
                            )])
                            .chain(ranks().map(end).map(Report::RankEnded))
                            .chain([Report::Done]);
                    assert!(
                        self.unsaid.insert((agent, launch.step), reports.collect()).is_none(),
                        "launched twice"
                    );
                }
                Effect::Record(Some(step), Event::Queued { .. }) => self.queued.push(step),
                Effect::Record(Some(step), Event::Ended { outcome, .. }) => {
                    assert!(self.ended.insert(step, outcome).is_none(), "ended twice")
                }
                Effect::Client(_, Notice::Ended(step, outcome)) => {
                    assert_eq!(self.ended.get(&step), Some(&outcome), "told before it was recorded")
                }
                _ => {}
            }
        }
    }

    /// Lets one agent say one thing. Gives whether any had something to say.
    fn advance(&mut self, rng: &mut fastrand::Rng) -> bool {
        self.absorb();
        let from = (
            rng.usize(..self.coordinator.setup.nodes.len()),
            rng.u64(..=self.coordinator.next_step),
        );
        let Some((&(agent, step), _)) =
            self.unsaid.range(from..).next().or(self.unsaid.first_key_value())
        else {
            return false;
        };
        let reports = self.unsaid.get_mut(&(agent, step)).unwrap();
        self.coordinator.report(agent, step, reports.pop_front().unwrap());
        if reports.is_empty() {
            self.unsaid.remove(&(agent, step));
        }
        true
    }
}

#[test]
fn each_client_hears_once_that_its_steps_are_throttled() {
    let mut pool = Simulation::new(2, 4);
    [7, 7, 8].into_iter().for_each(|client| pool.start(client, 2, None));
    pool.absorb();
    for agent in [0, 1, 0] {
        pool.coordinator
            .throttled(agent, Throttled { used: Size::mib(1100), limit: Size::mib(1024) });
    }
    let told = pool.coordinator.take_effects().into_iter().map(|effect| match effect {
        Effect::Client(client, Notice::Remark(text)) => (client, text.contains("on n0")),
        _ => panic!("the steps should go on"),
    });
    let mut told: Vec<_> = told.collect();
    told.sort_unstable();
    assert_eq!(told, [(7, true), (8, true)]);
}

#[test]
fn every_step_ends_exactly_once_whatever_happens() {
    let mut causes = Vec::new();
    for seed in 0..300 {
        let (mut rng, mut pool) = (fastrand::Rng::with_seed(seed), Simulation::new(4, 3));
        for _ in 0..300 {
            let some_step = rng.u64(..=pool.coordinator.next_step);
            let active = pool.unsaid.keys().nth(rng.usize(..4)).map(|&(_, step)| step);
            match rng.u32(..200) {
                0..20 => pool.start(rng.u64(..3), rng.u32(1..8), None),
                20..45 => pool.start(rng.u64(..3), rng.u32(1..3), active),
                45..55 => pool.coordinator.order(
                    0,
                    Order::Stop(
                        Target::Step(active.filter(|_| rng.bool()).unwrap_or(some_step)),
                        SIGTERM,
                        None,
                    ),
                ),
                55..57 => pool.coordinator.client_left(rng.u64(..3)),
                57 => pool.coordinator.agent_lost(rng.usize(..4), "gone"),
                _ => drop(pool.advance(&mut rng)),
            }
        }
        while pool.advance(&mut rng) {}
        assert_eq!(pool.ended.keys().copied().collect::<Vec<_>>(), pool.queued, "seed {seed}");
        assert!(
            pool.coordinator.steps.is_empty() && pool.coordinator.root.members == 0,
            "seed {seed}"
        );
        causes.extend(pool.ended.values().map(|outcome| outcome.cause));
    }
    assert!(
        [Cause::Succeeded, Cause::Cancelled, Cause::NodeLost, Cause::Failed]
            .iter()
            .all(|cause| causes.contains(cause))
    );
}

#[test]
fn when_every_rank_aborts_each_agent_is_told_once() {
    let mut pool = Simulation::new(20, 5);
    pool.start(0, 100, None);
    pool.coordinator.report(0, 0, Report::HeadPort(1));
    pool.absorb();
    for rank in 0..100 {
        let abort = Report::Aborted { rank, status: 3, predicate: "aborted".into() };
        pool.coordinator.report(rank as usize / 5, 0, abort);
    }
    assert_eq!(pool.coordinator.take_effects().len(), 20);
}

/// Ends a barrier of 1,000 agents, whose transfers all take one round and succeed unless `fails`.
/// Gives how many copies the coordinator sent, and the number of rounds.
fn barrier(pool: &mut Simulation, mut fails: impl FnMut() -> bool) -> (usize, usize) {
    pool.absorb();
    (0..1000).for_each(|agent| pool.coordinator.report(agent, 0, Report::Fence(vec![0; 100])));
    let (mut released, mut holding, mut copies, mut rounds) = ([0; 1000], [false; 1000], 0, 0);
    while let effects @ [_, ..] = &pool.coordinator.take_effects()[..] {
        rounds += 1;
        let mut busy = BTreeSet::new();
        for effect in effects {
            let (agents, order) = match effect {
                Effect::Agent(agent, ToAgent::Barrier(_, order)) => (vec![*agent], order),
                Effect::Agents(agents, ToAgent::Barrier(_, order)) => (agents.clone(), order),
                _ => continue,
            };
            for agent in agents {
                copies += usize::from(matches!(order, Relay::Release(_) | Relay::Seed(_)));
                let held = std::mem::take(&mut holding[agent]);
                match order {
                    Relay::Forget => {}
                    Relay::Release(_) => released[agent] += usize::from(!held),
                    Relay::Fetch(_) if fails() => {
                        pool.coordinator.report(agent, 0, Report::Unreached("no".into()))
                    }
                    Relay::Fetch(_) | Relay::Seed(_) => {
                        if let Relay::Fetch(source) = order {
                            let source: usize = source.parse().unwrap();
                            assert!(holding[source] && busy.insert(source));
                        }
                        (holding[agent], released[agent]) = (true, released[agent] + 1);
                        pool.coordinator.report(agent, 0, Report::Holds(Some(agent.to_string())));
                    }
                }
            }
        }
    }
    assert!(released == [1; 1000] && holding == [false; 1000]);
    (copies, rounds)
}

#[test]
fn a_large_barrier_doubles_its_holders_until_one_cannot_be_reached() {
    let mut pool = Simulation::new(1000, 1);
    pool.start(0, 1000, None);
    pool.coordinator.report(0, 0, Report::HeadPort(1));
    // The seeds, eight doublings, and the word to forget it.
    assert_eq!(barrier(&mut pool, || false), (4, 10));
    let mut rng = fastrand::Rng::with_seed(3);
    let (copies, _) = barrier(&mut pool, || rng.u32(..100) == 0);
    assert!((5..1000).contains(&copies), "{copies}");
    assert_eq!(barrier(&mut pool, || false), (1000, 1));
}
