//! What coordinator, agents and clients say to each other. Both ends are always the same version.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use farspan_host::Resources;
use farspan_plan::{Node, Plan, RankPlan, Size};
use farspan_site::starter::Identity;
use serde::{Deserialize, Serialize};

use crate::lane::Load;
use crate::record::Traffic;
use crate::{Environment, Error, Outcome, StepId, StepSpec};

/// How much of an attached step's output the record keeps.
pub(crate) const ATTACHED_LOG: usize = 256 << 10;

/// Sent ahead of the [`Greeting`], so that any version can read it.
pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Greeting {
    Agent(Box<Hello>),
    Client,
}

/// Where an agent has landed.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub hostname: String,
    /// Where other nodes reach it.
    pub address: Option<IpAddr>,
    pub identity: Identity,
    pub resources: Resources,
    /// The direct step that it was started for, as the agent of one rank.
    pub guest_of: Option<StepId>,
}

/// What an agent needs to know for every step.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Welcome {
    /// The pool's name, by which clients find it.
    pub pool: String,
    /// The id that users see.
    pub id: String,
    pub host: String,
    pub address: String,
    /// The ports on which it may pass barriers on.
    pub ports: Option<RangeInclusive<u16>>,
    pub scheduler: Option<String>,
    /// The environment that the starter was run with, if it forwards that.
    pub starter_environment: Option<Arc<Environment>>,
    /// How many times the job has been put back in the queue.
    pub restarts: u32,
}

/// One agent's part of a step.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub step: StepId,
    pub spec: Arc<StepSpec>,
    /// The step's nodes, and their numbers of ranks, in Slurm's compact forms.
    pub hosts: String,
    pub counts: String,
    pub node_rank: u32,
    pub head_address: String,
    /// `None` on the head node, which chooses it.
    pub head_port: Option<u16>,
    pub ranks: Vec<RankPlan>,
    pub bound: bool,
    /// What the step's ranks on this node can safely use together.
    pub node_memory: Size,
    /// The least that any of the step's nodes offers.
    pub least_node_memory: Size,
    /// How much output may be on its way to the reader.
    pub window: u32,
}

/// Who passed a signal on. One signal to a whole job reaches a rank by several of these routes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Route {
    /// The step's own client, or `farspan kill`.
    Step,
    /// The pool, to all of its steps.
    Pool,
    /// The node's agent.
    Agent,
    /// Nobody: it was sent to every process of the job.
    Everyone,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Delivery {
    pub signal: i32,
    pub route: Route,
    /// With this the step is being stopped: the signal goes to every process, and SIGKILL follows.
    pub grace: Option<Duration>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum ToAgent {
    Welcome(Box<Welcome>),
    Launch(Box<Launch>),
    Signal(StepId, Delivery),
    /// Bytes for the rank that reads standard input; none is the end.
    Input(StepId, #[serde(with = "serde_bytes")] Vec<u8>),
    /// So much output has been written where it belongs.
    Consumed(StepId, u32),
    Barrier(StepId, Relay),
    Client(u64, Box<Notice>),
    Heartbeat,
}

/// How an agent gets every part's bytes for a barrier, joined.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Relay {
    /// These are they.
    Release(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The same, and it is to pass them on: `Holds`.
    Seed(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The agent that this ticket admits to has them: `Holds` or `Unreached`.
    Fetch(String),
    /// Nobody else needs them.
    Forget,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum FromAgent {
    Step(StepId, Report),
    /// A client on the agent's node has said something, or with `None` has left.
    Client(u64, Option<Box<Order>>),
    /// Something outside Farspan has sent the agent this signal, which means "stop".
    Terminated(i32),
    Throttled(Throttled),
    Heartbeat,
}

/// News of one agent's part of a step.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Report {
    HeadPort(u16),
    Started(Vec<Process>),
    /// Output, and how many bytes to acknowledge once it is written.
    Output(Chunk, u32),
    /// The same, for output that has gone into the client's lane.
    Loaded(Load, u32),
    InputTaken,
    Joined,
    Fence(#[serde(with = "serde_bytes")] Vec<u8>),
    /// It has all of a large barrier, and gives it to whoever has this ticket.
    Holds(Option<String>),
    /// Why it could not fetch a barrier.
    Unreached(String),
    /// A rank has ended the step without exiting.
    Aborted {
        rank: u32,
        status: u8,
        predicate: String,
    },
    RankEnded(RankEnd),
    /// The node cannot go on with the step.
    Failed(String),
    /// Every process of the part is gone, and all of its output has been sent.
    Done,
}

/// A running rank.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its rank.
    pub rank: u32,
    /// Its process id on its node.
    pub pid: u32,
    /// The free ports that it was given.
    pub ports: Vec<u16>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RankEnd {
    pub rank: u32,
    pub exit: Exit,
    pub peak: Size,
    pub out_of_memory: Option<OutOfMemory>,
    /// Whether it ever joined the step's PMI, and whether it then finalised.
    pub joined: bool,
    pub finalised: bool,
    pub traffic: Option<Traffic>,
}

impl RankEnd {
    /// The end of a rank that never spoke to its agent.
    pub fn new(rank: u32, exit: Exit, peak: Size) -> Self {
        let (out_of_memory, joined, finalised, traffic) = Default::default();
        Self { rank, exit, peak, out_of_memory, joined, finalised, traffic }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Exit {
    Code(u8),
    Signal(i32),
    /// SIGKILL, with the hard limit of so many seconds of CPU time used up.
    CpuLimit(u64),
    NotStarted(Error),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct OutOfMemory {
    pub limit: Size,
    pub peak: Option<Size>,
}

/// A node's processes have passed a memory limit at which the kernel slows them.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Throttled {
    pub used: Size,
    pub limit: Size,
}

/// Standard output or standard error.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output.
    Out,
    /// Standard error.
    Err,
}

/// A piece of a rank's output: whole lines, or part of a line that is slow to end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    /// Who wrote it.
    pub rank: u32,
    /// Where to.
    pub stream: Stream,
    /// What.
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// Whether the stream has ended.
    pub last: bool,
}

/// Which steps an [`Order`] is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// This one.
    Step(StepId),
    /// Those attached to the client that asks.
    Mine,
    /// All of the pool's.
    All,
}

/// What a client asks of a pool.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Order {
    /// Start a step. The answer, in the order of asking, is `Accepted` or `Refused`.
    Start(Box<StepSpec>),
    /// Say where a step would go in an empty pool: `Planned` or `Refused`.
    Plan(Box<StepSpec>),
    /// Send a signal to each rank.
    Signal(Target, i32),
    /// Send a signal to every process, and SIGKILL after the grace period. With an outcome that
    /// is how the steps end; without one, the ranks have longer and their statuses decide.
    Stop(Target, i32, Option<Outcome>),
    /// Bytes for a step's standard input; none is the end. `InputTaken` asks for more.
    Input(StepId, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Hands back the receipt of output that has been written.
    Consumed(Receipt),
    /// Ask why a step has not started: `Waiting`, if it has not.
    Why(StepId),
    /// Be told of a step's start and end: `Started` and `Ended`, or `Unknown`.
    Watch(StepId),
    /// Ask what the pool has: `Described`, as soon as its agents are ready.
    Describe,
    /// Ask only for its id: `Identified`.
    Identify,
    /// Make the pool end when this client leaves.
    Own,
    /// Stop every step and take no more; everyone is told `Closing`.
    Close(Outcome),
    /// Close, and once the steps are gone, end the pool with this outcome.
    Finish(Outcome),
}

/// Lets an agent send more output. Until receipts come back, its ranks are held up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub(crate) step: StepId,
    pub(crate) agent: usize,
    pub(crate) bytes: u32,
}

/// A step's ranks on one node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placed {
    /// The node.
    pub host: String,
    /// Where other nodes reach it.
    pub address: String,
    /// What the ranks there can safely use together.
    pub memory: Size,
    /// The ranks.
    pub ranks: Vec<Process>,
}

/// What a pool tells a client.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Notice {
    /// Something that a person should be told, such as why the pool is waiting for nodes.
    Remark(String),
    /// A step is queued, and has this number.
    Accepted(StepId),
    /// A step can never run.
    Refused(Error),
    /// Where a step would go.
    Planned(Plan),
    /// Who holds what a step needs.
    Waiting(StepId, String),
    /// Every rank of a step is running.
    Started(StepId, Vec<Placed>),
    /// Output of an attached step.
    Output(StepId, Chunk, Option<Receipt>),
    /// Output of an attached step that is waiting in the lane that the step offered.
    Loaded(StepId, Load, Option<Receipt>),
    /// A step can take more input.
    InputTaken(StepId),
    /// A step is over, and recorded.
    Ended(StepId, Outcome),
    /// No such step is queued or running.
    Unknown(StepId),
    /// The pool's id, and its nodes.
    Described(String, Vec<Node>),
    /// The pool's id.
    Identified(String),
    /// The real notice was handed over in memory. [`crate::Client::receive`] gives that one.
    #[doc(hidden)]
    HandedOver,
    /// The pool is ending, and why.
    Closing(Outcome),
}
