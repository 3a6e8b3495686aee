//! Collectives: calls that a set of nodes makes together.

pub mod reduction;
mod round;

use std::io::Result;
use std::sync::Arc;

use tollfree_rma::port;

use crate::cause::{failed_node, invalid};
use crate::engine::signature::{self, Collective};
use crate::node::Node;
use crate::service::Handlers;
use crate::words;
use reduction::{Number, Reduction};
use round::Round;

/// Up to this many bytes ride on the messages with which the nodes meet.
const SHORT: usize = 8 << 10;

/// Nodes that call collectives together: each calls the same ones, in the same order, one at a time.
///
/// No collective ends on one node before it has begun on all.
///
/// # Errors
///
/// If the nodes' calls or arguments differ, all get `InvalidInput`, which says how. If a node has died, or leaves or
/// gives up before it has done its part, the others get an error that names it. The buffers may have changed by then.
/// The team can go on after any failure but a departure, and those who remain can make another. If a collective has
/// failed on some nodes only, as by a deadline, the next fails on all.
#[derive(Clone)]
pub struct Team {
    pub(crate) node: Arc<Node>,
    pub(crate) handlers: Arc<Handlers>,
    nodes: Arc<[usize]>,
    place: usize,
    /// Tells its messages from those of other teams.
    context: u64,
}

impl Team {
    /// `nodes` must be sorted, and include this one.
    pub(crate) fn new(node: &Arc<Node>, handlers: &Arc<Handlers>, nodes: Vec<usize>) -> Self {
        let context = port::hash(&words::pack(&nodes.iter().map(|&node| node as u64).collect::<Vec<_>>())).max(1);
        let place = nodes.partition_point(|&other| other < node.rank.node);
        Self { node: node.clone(), handlers: handlers.clone(), nodes: nodes.into(), place, context }
    }

    /// Its nodes' numbers, in order.
    pub fn nodes(&self) -> &[usize] {
        &self.nodes
    }

    /// This node's index among those.
    pub fn place(&self) -> usize {
        self.place
    }

    fn place_of(&self, root: usize) -> Result<usize> {
        self.nodes.binary_search(&root).map_err(|_| invalid(format!("the root, node {root}, is not in the team")))
    }

    /// Runs a collective. Arguments are checked inside `work`, so that the other nodes hear of a bad one.
    #[inline]
    fn run(&self, signature: u64, work: impl FnOnce(&Round<'_>) -> Result<()>) -> Result<()> {
        let Self { node, nodes, place, context, .. } = self;
        let mut engine = node.engine()?;
        let label = engine.begin_round(*context, signature)?;
        let obstacle = engine.obstacle(label, nodes);
        drop(engine);
        let outcome = obstacle.map_or_else(|| work(&Round { node, nodes, place: *place, label }), Err);
        let mut engine = node.engine()?;
        let outcome = outcome.map_err(|error| {
            // A partner's departure may be only the effect of something that is known here too, or is about to be.
            engine.progress(None);
            engine.obstacle(label, nodes).filter(|_| failed_node(&error).is_some()).unwrap_or(error)
        });
        engine.end_round(label, nodes, outcome.as_ref().err());
        outcome
    }

    /// Waits until every node of the team has called this.
    pub fn barrier(&self) -> Result<()> {
        self.run(signature::of(Collective::Barrier, [0; 2], 0, 0), |round| round.meet())
    }

    /// Copies the `buffer` of the node `root` to that of every other. All have the same length.
    pub fn broadcast(&self, root: usize, buffer: &mut [u8]) -> Result<()> {
        self.run(signature::of(Collective::Broadcast, [0; 2], root, buffer.len()), |round| {
            let root = self.place_of(root)?;
            if buffer.len() > SHORT {
                return round.meet().and_then(|()| round.broadcast_long(root, buffer));
            }
            if root != self.place {
                buffer.fill(0);
            }
            round.agree(buffer, Reduction::Or)
        })
    }

    /// Combines all nodes' `values`, place by place, into those of the node `root`. The others' stay as they are.
    pub fn reduce<T: Number>(&self, root: usize, values: &mut [T], reduction: Reduction) -> Result<()> {
        self.run(signature::of(Collective::Reduce, [reduction as u8, T::CODE], root, values.len()), |round| {
            check::<T>(reduction)?;
            match self.place_of(root)? {
                root if size_of_val(values) > SHORT => {
                    round.meet().and_then(|()| round.reduce_long(root, values, reduction))
                }
                root if root == self.place => round.agree(values, reduction),
                _ => round.agree(&mut values.to_vec(), reduction),
            }
        })
    }

    /// As [`reduce`](Self::reduce), into every node's `values`. All get the same bits, in every run on as many nodes.
    pub fn all_reduce<T: Number>(&self, values: &mut [T], reduction: Reduction) -> Result<()> {
        self.run(signature::of(Collective::AllReduce, [reduction as u8, T::CODE], 0, values.len()), |round| {
            check::<T>(reduction)?;
            if size_of_val(values) > SHORT {
                return round.meet().and_then(|()| round.all_reduce_long(values, reduction));
            }
            round.agree(values, reduction)
        })
    }

    /// Puts every node's `block` into the `buffer` of the node `root`, in the team's order. All blocks have the same
    /// length. The other nodes' buffers are not used, and may be empty.
    pub fn gather(&self, root: usize, block: &[u8], buffer: &mut [u8]) -> Result<()> {
        self.run(signature::of(Collective::Gather, [0; 2], root, block.len()), |round| {
            let root = self.place_of(root)?;
            if root != self.place {
                return round.meet().and_then(|()| if block.is_empty() { Ok(()) } else { round.send(root, block) });
            }
            let buffer = self.blocks_in(buffer, block)?;
            round.meet().and_then(|()| round.collect(buffer, |_| None))
        })
    }

    /// Cuts `blocks` into one for each node, in the team's order, and sends each node its own. Those that come go into
    /// `buffer`, in the same order.
    pub fn all_to_all(&self, blocks: &[u8], buffer: &mut [u8]) -> Result<()> {
        self.run(signature::of(Collective::AllToAll, [0; 2], 0, blocks.len()), |round| {
            let (count, len) = (self.nodes.len(), blocks.len() / self.nodes.len());
            if len * count != blocks.len() {
                return Err(invalid(format!("{} bytes cannot be cut into {count} equal blocks", blocks.len())));
            }
            let block_for = |place: usize| &blocks[place * len..][..len];
            let buffer = self.blocks_in(buffer, block_for(self.place))?;
            round.meet().and_then(|()| round.collect(buffer, |place| (len > 0).then(|| block_for(place))))
        })
    }

    /// The part of `buffer` that a block from each node fills, with this node's own in its place.
    fn blocks_in<'a>(&self, buffer: &'a mut [u8], own: &[u8]) -> Result<&'a mut [u8]> {
        let (count, len, room) = (self.nodes.len(), own.len(), buffer.len());
        let too_short = || invalid(format!("{count} blocks of {len} bytes do not fit into a buffer of {room}"));
        let blocks = count.checked_mul(len).and_then(|total| buffer.get_mut(..total)).ok_or_else(too_short)?;
        blocks[self.place * len..][..len].copy_from_slice(own);
        Ok(blocks)
    }
}

/// Fails the team's next collective on all its nodes, for a caller that has found its own arguments wrong.
pub fn refuse_collective(team: &Team, why: &str) {
    let _ = team.run(0, |_| Err(invalid(why)));
}

#[inline]
fn check<T: Number>(reduction: Reduction) -> Result<()> {
    if !T::IS_INTEGER && matches!(reduction, Reduction::And | Reduction::Or | Reduction::Xor) {
        return Err(invalid(format!("the reduction {reduction:?} takes only integers")));
    }
    Ok(())
}
