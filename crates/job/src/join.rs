//! How a node comes to have a link to every other.
//!
//! 1. It enters node 0's registry, and is told who came before it. Founders count as coming in their numbers' order.
//! 2. It dials each of those, whose watcher answers `Ready`.
//! 3. It says `Ready` to them. So of any two nodes that a third has heard from, each can reach the other.
//! 4. A founder then waits until the later founders have done the same.

use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tollfree_fiber::{interrupted, lock, with_deadline};
use tollfree_rma::Nodes;
use tollfree_rma::port::{self, Line};
use tollfree_rma::rpc::Client;
use tollfree_rma_protocol::link::Fault;

use crate::cause::Cause;
use crate::deadline::for_at_most;
use crate::engine::state::Engine;
use crate::node::Node;
use crate::registry::{self, Roll};
use crate::service::{self, ENTER, Handlers, PING};
use crate::words;

/// What a node calls the name that others dial.
pub const PORT: &str = "tollfree-port";
const TIMEOUT: Duration = Duration::from_secs(120);
/// How often a wait looks at what no link tells of.
const INTERVAL: Duration = Duration::from_millis(50);

/// Waits for a short while. `None` if `look` has found nothing by then.
pub fn wait_briefly<T>(node: &Node, look: impl FnMut(&mut Engine) -> Option<T>) -> Result<Option<T>> {
    for_at_most(INTERVAL, || node.wait(None, look))
}

pub fn join(node: &Node, handlers: &Handlers, address: Option<SocketAddr>) -> Result<()> {
    let (own, root) = (node.rank.node, port::root_address()?);
    let founders = if port::is_spawned() { 0 } else { node.rank.count };
    if root.is_some() && founders > 0 {
        // It turns away those with another secret or job, and tells the rest.
        Nodes::join()?;
    }
    let mut roll = (own > 0).then(|| enter(node, root, founders, address)).transpose()?;
    let earlier = roll.iter().flatten().filter(|&(&other, _)| other < own || (founders == 0 && other != own));
    dial(node, &earlier.map(|(&other, &host)| (other, host)).collect(), founders == 0)?;

    let (start, mut suspect) = (Instant::now(), None);
    let missing = |engine: &Engine| (0..founders).find(|&other| !engine.has_joined(other));
    while wait_briefly(node, |engine| missing(engine).is_none().then_some(()))?.is_none() {
        if let Some(registry) = handlers.registry.as_ref().filter(|_| roll.is_none()) {
            let mut registry = lock(registry);
            if start.elapsed() > TIMEOUT {
                let why = format!("nodes {:?} have not come within {} s", registry.missing(), TIMEOUT.as_secs());
                registry.fail(why);
            }
            roll = registry.roll()?;
        }
        // A founder that dies before it dials leaves no trace on any link. Its `Ready` may still be on its way.
        let late = missing(&*node.engine()?).zip(roll.as_ref());
        let silent = late.filter(|&(other, roll)| !answers(node, other, roll)).map(|(other, _)| other);
        if let Some(other) = std::mem::replace(&mut suspect, silent).filter(|&other| silent == Some(other)) {
            return Err(Cause::new(ErrorKind::ConnectionReset, other, "ended while the job was forming").into());
        }
    }
    Ok(())
}

fn answers(node: &Node, other: usize, roll: &Roll) -> bool {
    let address = node.address_at(other, roll.get(&other).copied().flatten(), service::NAME);
    Client::connect(&address).and_then(|client| client.call(&words::pack(&[PING]))).is_ok() || interrupted().is_err()
}

fn enter(node: &Node, root: Option<SocketAddr>, founders: usize, address: Option<SocketAddr>) -> Result<Roll> {
    let (own, registry) = (node.rank.node, node.address_at(0, root, service::NAME));
    let connect = || Client::connect(&registry);
    let client =
        if founders == 0 { connect() } else { with_deadline(Instant::now() + TIMEOUT, || port::until_found(connect)) };
    let entry = [words::pack(&[ENTER]), registry::entry(own, founders, address)].concat();
    let reply = client.and_then(|client| client.call(&entry)).map_err(|error| match error.kind() {
        _ if interrupted().is_err() => error,
        ErrorKind::TimedOut => {
            let why = "nodes on several hosts need TOLLFREE_ROOT, and those on one the same TOLLFREE_JOB";
            Error::new(ErrorKind::TimedOut, format!("node 0 has not come within {} s: {why}", TIMEOUT.as_secs()))
        }
        kind => Error::new(kind, format!("node {own} cannot join the job: {error}")),
    })?;
    registry::read_roll(&reply)
}

fn dial(node: &Node, earlier: &Roll, may_have_gone: bool) -> Result<()> {
    use ErrorKind::{ConnectionReset, HostUnreachable, NotFound};
    for (&other, &host) in earlier {
        match Line::dial(&node.address_at(other, host, PORT)) {
            Ok(line) => node.engine()?.attach(other, line)?,
            Err(error) if !matches!(error.kind(), NotFound | ConnectionReset | HostUnreachable) => return Err(error),
            Err(_) if may_have_gone => {}
            Err(error) => {
                return Err(Cause::new(error.kind(), other, format_args!("cannot be reached: {error}")).into());
            }
        }
    }
    // Node 0's answer comes first, and says which of those that have gone had joined.
    for &other in earlier.keys() {
        let has_answered = |engine: &mut Engine| engine.has_joined(other) || !engine.is_linked(other);
        match node.wait(None, |engine| has_answered(engine).then(|| engine.has_joined(other)))? {
            true => {}
            false if may_have_gone => node.engine()?.note_gone_before(other),
            false => return Err(Cause::gone(other, Fault::Died).into()),
        }
    }
    let mut engine = node.engine()?;
    earlier.keys().for_each(|&other| engine.say_ready(other));
    Ok(())
}
