//! One node's part of a step's wire-up. [`Service`] speaks PMI-1 and PMI-2 and does no I/O: bytes go
//! in and [`Action`]s come out. [`pmix`] serves PMIx through the site's library.

mod pmi1;
mod pmi2;
pub mod pmix;

use std::collections::HashMap;
use std::ops::Range;

use crate::traffic::{self, Sent};

/// The most that a rank may send without finishing a request.
const MAX_REQUEST: usize = 1 << 16;
const NO_SPAWN: &str = "a request to spawn (MPI_Comm_spawn), which only `--mpi direct` can offer";

/// The step whose ranks are served.
#[derive(Debug, Clone)]
pub struct World {
    /// A name that no other step has.
    pub name: String,
    /// The number of ranks on each node. Ranks are numbered node by node.
    pub ranks_per_node: Vec<u32>,
    /// The ranks on this node.
    pub local: Range<u32>,
    /// The number of ranks of each program, in order.
    pub ranks_per_program: Vec<u32>,
}

impl World {
    /// The number of ranks on all nodes.
    pub fn size(&self) -> u32 {
        self.ranks_per_node.iter().sum()
    }

    /// Which of the step's programs a rank runs.
    fn program_of(&self, rank: u32) -> usize {
        runs(&self.ranks_per_program).position(|ranks| ranks.contains(&rank)).unwrap_or(0)
    }
}

/// The ranks of each group, given how many each has.
fn runs(counts: &[u32]) -> impl Iterator<Item = Range<u32>> {
    counts.iter().scan(0, |next, count| Some(std::mem::replace(next, *next + count)..*next))
}

/// What the service needs done.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Send these bytes to a rank.
    Reply(u32, Vec<u8>),
    /// The first rank here has joined, so the step is one that needs all of its ranks.
    Joined,
    /// Every rank here is at the barrier. Pass what all nodes give to [`Service::release`].
    Fence(Vec<u8>),
    /// A rank wants the step ended with an exit code and perhaps a message.
    Abort(u32, i32, String),
    /// A rank broke the protocol in the way described.
    Violation(u32, String),
}

/// How far a rank has come.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Standing {
    /// It has not spoken.
    #[default]
    Absent,
    /// It has joined and not finalised.
    Joined,
    /// It has finalised.
    Finished,
}

#[derive(Debug, Default)]
struct Client {
    unread: Vec<u8>,
    standing: Standing,
    at_barrier: bool,
    speaks_pmi2: bool,
    /// The node attribute that it is waiting for.
    awaited: Option<String>,
    /// What it has said of its traffic, which other ranks never see.
    traffic: Vec<u8>,
}

/// The key-value store and barrier of one step on one node.
#[derive(Debug)]
pub struct Service {
    world: World,
    clients: Vec<Client>,
    store: HashMap<String, String>,
    /// PMI-2's node attributes, which other nodes never see.
    node_store: HashMap<String, String>,
    /// What was put since the last barrier, as keys and values that each end with NUL.
    fresh: Vec<u8>,
    announced: bool,
}

impl Service {
    /// A service that no rank has spoken to.
    pub fn new(world: World) -> Self {
        let clients = world.local.clone().map(|_| Client::default()).collect();
        let (store, node_store) = Default::default();
        Self { world, clients, store, node_store, fresh: Vec::new(), announced: false }
    }

    /// How far a rank of this node has come.
    pub fn standing(&self, rank: u32) -> Standing {
        self.clients[(rank - self.world.local.start) as usize].standing
    }

    /// What a rank of this node has said that it sent.
    pub fn take_traffic(&mut self, rank: u32) -> Vec<Sent> {
        traffic::decode(&std::mem::take(&mut self.client(rank).traffic))
    }

    /// Takes bytes that a rank of this node has sent.
    pub fn receive(&mut self, rank: u32, bytes: &[u8]) -> Vec<Action> {
        let mut unread = std::mem::take(&mut self.client(rank).unread);
        unread.extend_from_slice(bytes);
        let (mut actions, mut used) = (Vec::new(), 0);
        loop {
            let (rest, framed) = (&unread[used..], self.client(rank).speaks_pmi2);
            let size = match framed {
                true => pmi2::message_size(rest),
                false => rest.iter().position(|&byte| byte == b'\n').map(|end| Ok(end + 1)),
            };
            // Until its end is known, a request is longer than what has come.
            let problem = match size.unwrap_or(Ok(rest.len() + 1)) {
                Ok(size) if size > MAX_REQUEST => format!("a request of over {MAX_REQUEST} bytes"),
                Ok(size) if size > rest.len() => break,
                Ok(size) => {
                    let start = if framed { pmi2::PREFIX } else { 0 };
                    let answer = if framed { Self::answer_message } else { Self::answer_line };
                    answer(self, rank, &String::from_utf8_lossy(&rest[start..size]), &mut actions);
                    used += size;
                    continue;
                }
                Err(problem) => problem,
            };
            actions.push(Action::Violation(rank, problem));
            used = unread.len();
        }
        unread.drain(..used);
        self.client(rank).unread = unread;
        actions
    }

    /// Ends a barrier, given every node's [`Action::Fence`] bytes joined together.
    pub fn release(&mut self, all: &[u8]) -> Vec<Action> {
        let mut words =
            all.split(|&byte| byte == 0).map(|word| String::from_utf8_lossy(word).into_owned());
        while let (Some(key), Some(value)) = (words.next(), words.next()) {
            self.store.insert(key, value);
        }
        let release = |(rank, client): (u32, &mut Client)| {
            client.at_barrier = false;
            if client.speaks_pmi2 { pmi2::barrier_out(rank) } else { pmi1::barrier_out(rank) }
        };
        self.world.local.clone().zip(&mut self.clients).map(release).collect()
    }

    fn client(&mut self, rank: u32) -> &mut Client {
        &mut self.clients[(rank - self.world.local.start) as usize]
    }

    fn join(&mut self, rank: u32, actions: &mut Vec<Action>) {
        self.client(rank).standing = Standing::Joined;
        if !std::mem::replace(&mut self.announced, true) {
            self.store.insert("PMI_process_mapping".into(), self.process_mapping());
            actions.push(Action::Joined);
        }
    }

    fn put(&mut self, key: &str, value: &str) {
        let (key, value) = (key.replace('\0', ""), value.replace('\0', ""));
        self.fresh.extend([key.as_bytes(), b"\0", value.as_bytes(), b"\0"].concat());
        self.store.insert(key, value);
    }

    fn enter_barrier(&mut self, rank: u32, actions: &mut Vec<Action>) {
        let again = std::mem::replace(&mut self.client(rank).at_barrier, true);
        if !again && self.clients.iter().all(|client| client.at_barrier) {
            actions.push(Action::Fence(std::mem::take(&mut self.fresh)));
        }
    }

    /// Runs of (first node, nodes, ranks on each), by which MPICH finds its neighbours.
    /// It works them out for itself when the value is empty.
    fn process_mapping(&self) -> String {
        let (mut mapping, mut node) = (String::from("(vector"), 0);
        for run in self.world.ranks_per_node.chunk_by(|a, b| a == b) {
            mapping += &format!(",({node},{},{})", run.len(), run[0]);
            node += run.len();
        }
        Some(mapping + ")")
            .filter(|mapping| mapping.len() < crate::wire::MAX_VALUE)
            .unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn node(local: Range<u32>) -> Service {
        Service::new(World {
            name: "w".into(),
            ranks_per_node: vec![2, 1],
            local,
            ranks_per_program: vec![1, 2],
        })
    }

    fn reply(service: &mut Service, rank: u32, request: &str) -> String {
        match service.receive(rank, request.as_bytes()).pop() {
            Some(Action::Reply(to, bytes)) if to == rank => String::from_utf8(bytes).unwrap(),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_value_put_on_one_node_is_read_on_another_after_the_barrier() {
        let (mut first, mut second) = (node(0..2), node(2..3));
        reply(&mut first, 1, "cmd=put kvsname=w key=k value=v\n");
        assert!(reply(&mut second, 2, "cmd=get kvsname=w key=k\n").contains("rc=-1"));
        assert_eq!(first.receive(0, b"cmd=barrier_in\ncmd=barrier_in\n"), []);
        assert_eq!(first.receive(1, b"cmd=barr"), []);
        let [Action::Fence(blob)] = &first.receive(1, b"ier_in\n")[..] else { panic!() };
        assert_eq!(second.release(blob).len(), 1);
        assert!(reply(&mut second, 2, "cmd=get kvsname=w key=k\n").ends_with("value=v\n"));
    }

    #[test]
    fn a_rank_learns_its_program_and_its_neighbours() {
        let mut service = node(0..2);
        reply(&mut service, 1, "cmd=init pmi_version=1 pmi_subversion=1\n");
        assert_eq!(
            (service.standing(0), service.standing(1)),
            (Standing::Absent, Standing::Joined)
        );
        assert!(reply(&mut service, 1, "cmd=get_appnum\n").contains("appnum=1"));
        assert!(
            reply(&mut service, 1, "cmd=get key=PMI_process_mapping\n")
                .contains("(vector,(0,1,2),(1,1,1))")
        );
    }

    #[test]
    fn garbage_is_a_violation_and_is_not_kept() {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut service = node(0..2);
        for _ in 0..200 {
            let bytes: Vec<u8> = (0..rng.usize(..5000)).map(|_| rng.u8(..)).collect();
            assert!(
                service
                    .receive(0, &bytes)
                    .iter()
                    .all(|action| matches!(action, Action::Violation(0, _)))
            );
        }
        assert!(matches!(service.receive(1, &[b'x'; 70_000])[..], [Action::Violation(1, _)]));
    }
}
