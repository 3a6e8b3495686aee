//! One collective under way, and the patterns in which its messages go. Nodes go by their places in the team here.
//!
//! Every collective begins with [`Round::agree`], whose pattern depends on none of its arguments. So nodes that have
//! called different collectives still exchange messages, and none returns unless all gave the same operation and sizes. A short
//! payload is sent in those same messages.

#![allow(unsafe_code)] // It lends buffers to the engine.

use std::io::Result;

use tollfree_fiber::lock;

use super::reduction::{Number, Reduction, bytes, bytes_mut, numbers_in};
use crate::engine::state::{Label, Pattern};
use crate::node::{Node, Started};

/// The most bytes of scratch memory that a node keeps between reductions.
const MOST_KEPT: usize = 16 << 20;

pub struct Round<'a> {
    pub node: &'a Node,
    pub nodes: &'a [usize],
    pub place: usize,
    pub label: Label,
}

impl Round<'_> {
    #[inline(always)]
    fn pattern(&self, from: usize) -> Pattern {
        Pattern { from: Some(self.nodes[from]), label: self.label, is_any_tag: false }
    }

    /// # Safety
    ///
    /// The bytes must outlast the result.
    #[inline(always)]
    unsafe fn start_send(&self, to: usize, bytes: &[u8]) -> Result<Option<Started<&Node>>> {
        // SAFETY: the caller answers for it.
        let op = unsafe { self.node.engine()?.send(self.nodes[to], self.label, bytes) }?;
        Ok(op.map(|op| Started::new(self.node, op)))
    }

    /// # Safety
    ///
    /// The buffer must outlast the result, and be left alone until then.
    #[inline]
    unsafe fn start_receive(&self, from: usize, buffer: &mut [u8]) -> Result<Started<&Node>> {
        // SAFETY: the caller answers for it.
        let op = unsafe { self.node.engine()?.receive(self.pattern(from), buffer) }?;
        Ok(Started::new(self.node, op))
    }

    #[inline]
    fn finish(&self, started: Started<&Node>) -> Result<()> {
        started.finish(|engine| engine.obstacle(self.label, self.nodes)).map(drop)
    }

    #[inline(never)]
    pub fn send(&self, to: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the send ends in this call.
        unsafe { self.start_send(to, bytes) }?.map_or(Ok(()), |started| self.finish(started))
    }

    #[inline(never)]
    fn receive(&self, from: usize, buffer: &mut [u8]) -> Result<()> {
        self.receive_inline(from, buffer)
    }

    #[inline(always)]
    fn receive_inline(&self, from: usize, buffer: &mut [u8]) -> Result<()> {
        self.node.receive(self.pattern(from), buffer, |engine| engine.obstacle(self.label, self.nodes)).map(drop)
    }

    #[inline(never)]
    fn exchange(&self, partner: usize, bytes: &[u8], buffer: &mut [u8]) -> Result<()> {
        // SAFETY: the send ends in this call.
        let sending = unsafe { self.start_send(partner, bytes) }?;
        self.receive_inline(partner, buffer)?;
        sending.map_or(Ok(()), |started| self.finish(started))
    }

    /// Receives each other node's block of `buffer`, and sends each what `block_for` gives, all at once.
    pub fn collect<'b>(&self, buffer: &mut [u8], block_for: impl Fn(usize) -> Option<&'b [u8]>) -> Result<()> {
        let (count, mut all) = (self.nodes.len(), Vec::new());
        let blocks = buffer.chunks_exact_mut((buffer.len() / count).max(1)).enumerate();
        for (from, block) in blocks.filter(|&(from, _)| from != self.place) {
            // SAFETY: the receive ends in this call, and no other has this block.
            all.push(unsafe { self.start_receive(from, block) }?);
        }
        // Each node starts with a different one.
        for to in (1..count).map(|step| (self.place + step) % count) {
            // SAFETY: the send ends in this call.
            all.extend(block_for(to).map(|block| unsafe { self.start_send(to, block) }).transpose()?.flatten());
        }
        all.into_iter().try_for_each(|started| self.finish(started))
    }

    /// Reduces among a power of two of the nodes, by `core`, which is given that count. Each of the rest has one of
    /// those stand in for it.
    #[inline]
    fn folded<T: Number>(
        &self,
        (values, reduction): (&mut [T], Reduction),
        scratch: &mut [T],
        core: impl FnOnce(&mut [T], &mut [T], usize) -> Result<()>,
    ) -> Result<()> {
        let size = 1 << self.nodes.len().ilog2();
        if let Some(proxy) = self.place.checked_sub(size) {
            self.send(proxy, bytes(values))?;
            return self.receive(proxy, bytes_mut(values));
        }
        let guest = Some(self.place + size).filter(|&guest| guest < self.nodes.len());
        if let Some(guest) = guest {
            self.receive(guest, bytes_mut(scratch))?;
            reduction.merge(values, scratch, true);
        }
        core(values, scratch, size)?;
        guest.map_or(Ok(()), |guest| self.send(guest, bytes(values)))
    }

    /// An all-reduce by recursive doubling.
    #[inline]
    pub fn agree<T: Number>(&self, values: &mut [T], reduction: Reduction) -> Result<()> {
        let (mut few, mut many) = ([T::default(); 8], Vec::new());
        let scratch = few.get_mut(..values.len()).unwrap_or_else(|| {
            many.resize(values.len(), T::default());
            &mut many
        });
        self.folded((values, reduction), scratch, |values, scratch, size| {
            (0..size.ilog2()).map(|step| self.place ^ 1 << step).try_for_each(|partner| {
                self.exchange(partner, bytes(values), bytes_mut(scratch))?;
                reduction.merge(values, scratch, self.place < partner);
                Ok(())
            })
        })
    }

    #[inline]
    pub fn meet(&self) -> Result<()> {
        self.agree::<u8>(&mut [], Reduction::Or)
    }

    /// An all-reduce by recursive halving and doubling, in which a node sends each value about twice.
    pub fn all_reduce_long<T: Number>(&self, values: &mut [T], reduction: Reduction) -> Result<()> {
        self.with_scratch(values.len(), |scratch| {
            self.folded((values, reduction), scratch, |values, scratch, size| {
                self.halve(values, scratch, reduction, size / 2)
            })
        })
    }

    /// Lends room for `len` numbers. A new allocation would cost as much as the reduction, for its page faults.
    fn with_scratch<T: Number>(&self, len: usize, work: impl FnOnce(&mut [T]) -> Result<()>) -> Result<()> {
        let mut words = std::mem::take(&mut *lock(&self.node.scratch));
        words.resize(words.len().max((len * size_of::<T>()).div_ceil(8)), 0);
        let outcome = work(&mut numbers_in(&mut words)[..len]);
        if size_of_val(&words[..]) <= MOST_KEPT {
            *lock(&self.node.scratch) = words;
        }
        outcome
    }

    fn halve<T: Number>(&self, values: &mut [T], scratch: &mut [T], reduction: Reduction, bit: usize) -> Result<()> {
        if bit == 0 {
            return Ok(());
        }
        let (partner, (low, high)) = (self.place ^ bit, values.split_at_mut(values.len() / 2));
        let (kept, given) = if self.place < partner { (low, high) } else { (high, low) };
        self.exchange(partner, bytes(given), bytes_mut(&mut scratch[..kept.len()]))?;
        reduction.merge(kept, scratch, true);
        self.halve(kept, scratch, reduction, bit / 2)?;
        self.exchange(partner, bytes(kept), bytes_mut(given))
    }

    /// This node's parent in a binomial tree, and its children, smallest subtree first.
    fn tree(&self, root: usize) -> (Option<usize>, Vec<usize>) {
        let count = self.nodes.len();
        let own = (self.place + count - root) % count;
        let children = (0..own.trailing_zeros().min(count.ilog2() + 1)).map(|step| own + (1 << step));
        let children = children.filter(|&child| child < count).map(|child| (child + root) % count);
        ((own > 0).then(|| ((own & (own - 1)) + root) % count), children.collect())
    }

    pub fn broadcast_long(&self, root: usize, buffer: &mut [u8]) -> Result<()> {
        let (parent, children) = self.tree(root);
        parent.map_or(Ok(()), |parent| self.receive(parent, buffer))?;
        children.into_iter().rev().try_for_each(|child| self.send(child, buffer))
    }

    pub fn reduce_long<T: Number>(&self, root: usize, values: &mut [T], reduction: Reduction) -> Result<()> {
        let (parent, children) = self.tree(root);
        let mut copy = (parent.is_some() && !children.is_empty()).then(|| values.to_vec());
        let sums = copy.as_deref_mut().unwrap_or(values);
        for child in children {
            self.with_scratch(sums.len(), |scratch| {
                self.receive(child, bytes_mut(scratch)).map(|()| reduction.merge(sums, scratch, true))
            })?;
        }
        parent.map_or(Ok(()), |parent| self.send(parent, bytes(sums)))
    }
}
