//! Placement on topologies that the test machine need not have.

use std::collections::HashSet;

use farspan_plan::{Cpu, Gpu, Ledger, Node, Plan, Shape, Sharing, Size, place};

/// A node numbered as Linux does it: the first thread of every core, and then the second.
fn node(name: &str, domains: u32, cores: u32, threads: u32, gpus: &[u32]) -> Node {
    let all_cores = domains * cores;
    let cpu = |id| Cpu { numa: id % all_cores / cores, core: id % all_cores, id };
    let mut cpus: Vec<Cpu> = (0..all_cores * threads).map(cpu).collect();
    cpus.sort();
    let gpus = (0..)
        .zip(gpus)
        .map(|(index, &numa)| Gpu { index, id: index.to_string(), numa: Some(numa) })
        .collect();
    Node {
        name: name.into(),
        cpus,
        bindable: true,
        gpus,
        memory: Size::mib(1000),
        usable: Size::mib(900),
        usable_each: None,
    }
}

fn ranks(ranks: u32) -> Shape {
    Shape { ranks: Some(ranks), ..Shape::default() }
}

fn whole(shape: &Shape, nodes: &[Node]) -> Plan {
    place(shape, None, nodes, Sharing::Whole).unwrap()
}

fn cpus(plan: &Plan) -> Vec<Vec<u32>> {
    plan.nodes[0].ranks.iter().map(|rank| rank.cpus.clone()).collect()
}

fn gpus(plan: &Plan) -> String {
    plan.nodes[0].ranks.iter().map(|rank| rank.gpus.join(",")).collect::<Vec<_>>().join(" ")
}

#[test]
fn as_many_ranks_as_gpus_get_one_each() {
    let nodes = [node("a", 1, 8, 1, &[0; 4]), node("b", 1, 8, 1, &[0; 2])];
    let counts =
        |count| whole(&ranks(count), &nodes).nodes.into_iter().map(|node| node.ranks.len());
    assert!(counts(6).eq([4, 2]) && counts(8).eq([4, 4]));
}

#[test]
fn ranks_spread_over_nodes_as_evenly_as_their_cpus_allow() {
    let counts = |count, sizes: &[u32]| -> Vec<usize> {
        let nodes: Vec<Node> = sizes.iter().map(|&cores| node("n", 1, cores, 1, &[])).collect();
        whole(&ranks(count), &nodes).nodes.iter().map(|node| node.ranks.len()).collect()
    };
    assert_eq!(counts(3, &[8, 8, 8, 8]), [1, 1, 1]);
    assert_eq!(counts(6, &[8, 8, 8, 8]), [2, 2, 1, 1]);
    assert_eq!(counts(4, &[8, 2]), [2, 2]);
    assert_eq!(counts(10, &[8, 2]), [8, 2]);
    assert_eq!(counts(20, &[8, 2]), [16, 4]);
}

#[test]
fn ranks_get_whole_cores_within_one_numa_node() {
    let nodes = [node("n", 2, 4, 2, &[])];
    assert_eq!(
        cpus(&whole(&ranks(2), &nodes)),
        [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]
    );
    assert_eq!(cpus(&whole(&ranks(3), &nodes)), [[0, 1, 8, 9], [2, 3, 10, 11], [4, 5, 12, 13]]);
    assert_eq!(
        cpus(&whole(&Shape { cpus_per_rank: Some(1), ..ranks(4) }, &nodes)),
        [[0], [1], [4], [5]]
    );
    assert_eq!(cpus(&whole(&ranks(1), &nodes))[0].len(), 16);
}

#[test]
fn ranks_get_their_nearest_gpus() {
    // As on machines whose GPUs are numbered against their NUMA nodes.
    let nodes = [node("n", 4, 2, 1, &[3, 2, 1, 0])];
    assert_eq!(gpus(&whole(&ranks(4), &nodes)), "3 2 1 0");
    assert_eq!(gpus(&whole(&ranks(8), &nodes)), "3 3 2 2 1 1 0 0");
    let lopsided = [node("n", 2, 4, 1, &[1, 1])];
    let plan = whole(&Shape { cpus_per_rank: Some(2), ..ranks(2) }, &lopsided);
    assert_eq!((cpus(&plan), gpus(&plan)), (vec![vec![4, 5], vec![6, 7]], "0 1".into()));
}

#[test]
fn a_ledger_never_lends_anything_twice_and_gets_it_all_back() {
    let mut rng = fastrand::Rng::with_seed(12);
    let nodes =
        vec![node("a", 2, 3, 2, &[0, 1]), node("b", 1, 5, 1, &[0]), node("c", 1, 2, 1, &[])];
    let (mut ledger, mut held, mut placed) =
        (Ledger::new(nodes.clone(), None), Vec::<Plan>::new(), 0);
    for _ in 0..5000 {
        let mut maybe = |most: u32| rng.bool().then(|| rng.u32(1..=most));
        let mem = maybe(1000).map(|mib| Size::mib(mib.into()));
        let shape = Shape {
            nodes: maybe(3),
            ranks: maybe(6),
            cpus_per_rank: maybe(3),
            gpus_per_rank: maybe(2).map(|gpus| gpus - 1),
            mem,
            ..Shape::default()
        };
        let possible = ledger.when_empty(&shape, Sharing::Disjoint, &[]).is_ok();
        match ledger.take(&shape, Sharing::Disjoint, &[]) {
            Some(plan) => {
                assert!(possible && shape.ranks.is_none_or(|ranks| ranks == plan.size()));
                assert!(shape.nodes.is_none_or(|count| count as usize == plan.nodes.len()));
                held.push(plan);
                placed += 1;
            }
            None if held.is_empty() => assert!(!possible, "{shape:?}"),
            None => ledger.give_back(&held.swap_remove(rng.usize(..held.len()))),
        }
        for (index, whole) in nodes.iter().enumerate() {
            let here = || {
                held.iter()
                    .flat_map(|plan| &plan.nodes)
                    .filter(|node| node.index == index)
                    .flat_map(|node| &node.ranks)
            };
            let (mut cpus, mut gpus) = (HashSet::new(), HashSet::new());
            assert!(here().flat_map(|rank| &rank.cpus).all(|cpu| cpus.insert(cpu)));
            assert!(here().flat_map(|rank| &rank.gpus).all(|gpu| gpus.insert(gpu)));
            assert!(here().map(|rank| rank.memory.0).sum::<u64>() <= whole.usable.0);
        }
    }
    held.iter().for_each(|plan| ledger.give_back(plan));
    assert!(
        placed > 500
            && ledger
                .take(&Shape { mem: Some(Size(0)), ..ranks(19) }, Sharing::Disjoint, &[])
                .is_some()
    );
}

/// A step that names its hosts is placed by looking at each of them.
#[test]
fn the_index_of_a_ledger_finds_the_nodes_that_a_look_at_each_would() {
    let mut rng = fastrand::Rng::with_seed(5);
    let unlike = |number: u32| Node {
        memory: Size::mib(rng.u64(900..1100)),
        ..node(&format!("n{number}"), 1, rng.u32(2..6), 1, &[0, 0][..rng.usize(..3)])
    };
    let nodes: Vec<Node> = (0..37).map(unlike).collect();
    let hosts: Vec<String> = nodes.iter().map(|node| node.name.clone()).collect();
    let (mut ledger, mut held, mut placed) = (Ledger::new(nodes, None), Vec::<Plan>::new(), 0);
    for turn in 0..3000 {
        let mut maybe = |most: u32| (rng.u8(..3) == 0).then(|| rng.u32(1..=most));
        let size = |mib: u32| Size::mib((mib - 1).into()).share(100, 1);
        let mem = maybe(10).map(size);
        let shape = Shape {
            nodes: maybe(4),
            ranks: maybe(9).or(Some(4)),
            cpus_per_rank: maybe(3),
            gpus_per_rank: maybe(2),
            mem,
            mem_per_cpu: maybe(5).map(size).filter(|_| mem.is_none()),
            ..Shape::default()
        };
        for sharing in [Sharing::Whole, Sharing::Overlap, Sharing::Disjoint] {
            let plan = |hosts| ledger.when_empty(&shape, sharing, hosts);
            assert_eq!(plan(&[]), plan(&hosts));
        }
        let expected = ledger.clone().take(&shape, Sharing::Disjoint, &hosts);
        assert_eq!(ledger.take(&shape, Sharing::Disjoint, &[]), expected);
        placed += usize::from(expected.is_some());
        match expected {
            None if !held.is_empty() => {
                ledger.give_back(&held.swap_remove(rng.usize(..held.len())))
            }
            plan => held.extend(plan),
        }
        if turn % 300 == 299 {
            ledger.lose(&hosts[rng.usize(..hosts.len())]);
        }
    }
    assert!(placed > 500, "{placed}");
}
