//! A process's place in its job.

use std::io::{Error, ErrorKind, Result};
use std::sync::{Arc, Mutex};

use tollfree_fiber::shielded;
use tollfree_rma::Import;
use tollfree_rma::port::{self, Rank, Watcher};
use tollfree_sys::clock::{MILLI, Nanos};

use crate::cause::{invalid, unknown};
use crate::engine::state::{Engine, Event, Traffic};
use crate::join::{self, PORT};
use crate::node::Node;
use crate::registry::Registry;
use crate::service::{self, Handlers, Service};
use crate::team::Team;

/// How often the links of a program that makes no call are emptied. They hold less than their senders may send.
const IDLE_TICK: Nanos = 100 * MILLI;

/// This process, as a node of its job. Any number of threads and fibers can share it.
///
/// End with [`leave`](Self::leave). A node that drops its `Job` instead, as by `?` or a panic, counts as dead.
pub struct Job {
    pub(crate) node: Arc<Node>,
    handlers: Arc<Handlers>,
    is_leaving: bool,
    _threads: (Watcher, Service),
}

impl Job {
    /// Waits until every node that was started with this one has called this, for up to two minutes.
    ///
    /// `tollfree launch`, `mpirun`, `srun` or [another node](Self::spawn) numbers the nodes. A program that is started
    /// alone is a job of one. Nodes on several hosts need the cargo feature `fabric`.
    ///
    /// # Errors
    ///
    /// The text names the variable that is wrong, the node that was refused and why, or the nodes that have not come.
    pub fn join() -> Result<Self> {
        let (rank, address) = (Rank::joining()?, port::own_address()?);
        let registry = (rank.node == 0).then(|| Mutex::new(Registry::new(rank.count, address)));
        let handlers = Arc::new(Handlers { registry, ..Handlers::default() });
        let told = handlers.clone();
        let node = Node::new(rank, address, Box::new(move |other, cause| told.on_departure(other, cause)))?;
        let watched = node.clone();
        let watcher =
            Watcher::start(&node.port, &node.name_at(rank.node, PORT), Some(IDLE_TICK), move |cue| watched.on_cue(cue));
        let watcher = watcher.map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => Error::new(error.kind(), format!("the job has a node {} already", rank.node)),
            _ => error,
        })?;
        let service = Service::start(&node.name_at(rank.node, service::NAME), handlers.clone())?;
        let job = Self { node, handlers, is_leaving: false, _threads: (watcher, service) };
        join::join(&job.node, &job.handlers, address).map(|()| job)
    }

    /// Leaves in good order. What was sent is still delivered, and what is [pending](crate::Pending) fails.
    pub fn leave(mut self) {
        self.is_leaving = true;
    }

    /// This node's number.
    pub fn node(&self) -> usize {
        self.node.rank.node
    }

    /// How many nodes have joined so far: this one, and those that have gone, too.
    pub fn count(&self) -> usize {
        self.nodes().len()
    }

    /// Their numbers, in order.
    pub fn nodes(&self) -> Vec<usize> {
        let joined = self.node.poll(None, |engine| Some(engine.joined().collect()));
        joined.ok().flatten().unwrap_or_else(|| vec![self.node()])
    }

    /// Waits until `count` nodes have joined. It fails if one of the others dies, or once all have gone.
    pub fn wait_for(&self, count: usize) -> Result<()> {
        let look = |engine: &mut Engine| (engine.joined().count() >= count).then_some(Ok(()));
        self.node.wait(None, |engine| look(engine).or_else(|| engine.check_source(None).err().map(Err)))?
    }

    /// Waits for the next node to join or go. Each event goes to one taker, and the first are the founders' joining.
    pub fn wait_event(&self) -> Result<Event> {
        self.node.wait(None, |engine| engine.events.pop_front())
    }

    /// As [`wait_event`](Self::wait_event), but returns `None` instead of waiting.
    pub fn poll_event(&self) -> Result<Option<Event>> {
        self.node.poll(None, |engine| engine.events.pop_front())
    }

    /// The team of [all nodes so far](Self::nodes).
    pub fn all(&self) -> Team {
        Team::new(&self.node, &self.handlers, self.nodes())
    }

    /// The team of these nodes, in the order of their numbers. Each of them asks for the same, and none waits.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if this node is not among them, or one has not joined.
    pub fn team(&self, nodes: impl IntoIterator<Item = usize>) -> Result<Team> {
        let (joined, mut chosen) = (self.nodes(), Vec::new());
        for node in nodes {
            chosen.push(joined.binary_search(&node).map(|_| node).map_err(|_| unknown(node))?);
        }
        chosen.sort_unstable();
        chosen.dedup();
        if !chosen.contains(&self.node()) {
            return Err(invalid(format!("node {} is not in the team {chosen:?}", self.node())));
        }
        Ok(Team::new(&self.node, &self.handlers, chosen))
    }

    /// The name to export or bind, so that the other nodes find it at [`address`](Self::address). No other node or job
    /// has the same. `name` has up to 37 characters.
    pub fn name(&self, name: &str) -> String {
        self.node.name_at(self.node(), name)
    }

    /// The address of what a node has exported or bound under its [`name`](Self::name), on whichever host.
    pub fn address(&self, node: usize, name: &str) -> Result<String> {
        self.node.address(node, name)
    }

    /// Imports a node's region by its [`name`](Self::name). It waits until that is exported, or the node has gone.
    pub fn open(&self, node: usize, name: &str) -> Result<Import> {
        let address = self.address(node, name)?;
        port::until_found(|| {
            Import::open(&address)
                .or_else(|error| Err(self.node.engine()?.departure(node).map_or(error, |it| it.clone().into())))
        })
    }

    /// What this node has sent so far.
    pub fn traffic(&self) -> Traffic {
        self.node.engine().map(|engine| engine.traffic).unwrap_or_default()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.is_leaving {
            self.node.engine().into_iter().for_each(|mut engine| engine.abandon());
        }
        // Both fail only in a forked child, which is no node.
        let _ = shielded(|| self.node.wait(None, |engine| engine.try_leave().then_some(())));
    }
}
