//! Tagged messages between two nodes.

#![allow(unsafe_code)] // It lends buffers to the engine.

use std::io::{Error, Result};
use std::ptr;
use std::sync::Arc;

use tollfree_fiber::{cooperate, interrupted};

use crate::cause::Cause;
use crate::engine::state::{Envelope, Label, Pattern};
use crate::job::Job;
use crate::node::{Node, Started};

fn label(tag: u64) -> Label {
    Label { context: 0, tag, signature: 0 }
}

fn pattern(from: Option<usize>, tag: Option<u64>) -> Pattern {
    Pattern { from, label: label(tag.unwrap_or(0)), is_any_tag: tag.is_none() }
}

/// A send or a receive that was started. It owns its buffer until it is over, and goes on while the program computes.
///
/// Dropping it is as [`into_buffer`](Self::into_buffer).
#[must_use = "only waiting tells whether it succeeded"]
pub struct Pending<B> {
    // It goes before the buffer does.
    state: State,
    /// Its one element stays where it is. Moving a `Box` would claim that nothing points into it.
    buffer: Vec<B>,
}

enum State {
    Started(Started<Arc<Node>>),
    Over(Result<Envelope>),
}

impl Job {
    /// Sends `bytes` to a node, which may be this one. Two messages that one receive could take arrive in order.
    ///
    /// A message of up to 32 KiB is buffered, while that node has less than 3 MiB of this one's still to receive. A
    /// longer one waits for its receive, and goes straight into that one's buffer.
    ///
    /// # Errors
    ///
    /// `ConnectionReset` if the node has died, and `BrokenPipe` if it has left. A long message whose send has failed by
    /// a deadline or a cancellation may still arrive, from a copy.
    #[inline]
    pub fn send(&self, to: usize, tag: u64, bytes: &[u8]) -> Result<()> {
        cooperate();
        interrupted()?;
        // SAFETY: the bytes are borrowed until the `Started` has been dropped.
        let op = unsafe { self.node.engine()?.send(to, label(tag), bytes) }?;
        op.map_or(Ok(()), |op| Started::new(&*self.node, op).finish(|_| None).map(drop))
    }

    /// Waits for a message from a node and with a tag. `None` stands for any.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the message is longer than `buffer`. It can then still be received, as after a deadline.
    ///
    /// Once a node has gone and its messages are taken, a receive from it fails. One from any node fails once for each
    /// node that dies, and whenever all the others have gone.
    #[inline]
    pub fn receive(&self, from: Option<usize>, tag: Option<u64>, buffer: &mut [u8]) -> Result<Envelope> {
        self.node.receive(pattern(from, tag), buffer, |_| None)
    }

    /// Waits as [`receive`](Self::receive) would, but leaves the message for a later receive.
    pub fn probe(&self, from: Option<usize>, tag: Option<u64>) -> Result<Envelope> {
        self.node.wait(None, |engine| engine.probe(&pattern(from, tag)))?
    }

    /// As [`probe`](Self::probe), but returns `None` instead of waiting.
    pub fn try_probe(&self, from: Option<usize>, tag: Option<u64>) -> Result<Option<Envelope>> {
        self.node.poll(None, |engine| engine.probe(&pattern(from, tag)))?.transpose()
    }

    /// Starts a [`send`](Self::send), and never waits.
    pub fn start_send<B: AsRef<[u8]> + Send + 'static>(&self, to: usize, tag: u64, bytes: B) -> Pending<B> {
        let buffer = vec![bytes];
        let bytes = ptr::from_ref(buffer[0].as_ref());
        // SAFETY: the bytes are borrowed from the buffer, which nothing moves or touches until the `Started` has been
        // dropped. It is `'static`, so it stays valid even if the `Pending` is forgotten.
        let op = self.node.engine().and_then(|mut engine| unsafe { engine.send(to, label(tag), bytes) });
        let sent = || State::Over(Ok(Envelope { node: self.node(), tag, len: bytes.len() }));
        Pending { state: op.transpose().map_or_else(sent, |op| self.detach(op)), buffer }
    }

    /// Starts a [`receive`](Self::receive), and never waits. Receives take messages in the order of their starts.
    pub fn start_receive<B: AsMut<[u8]> + Send + 'static>(
        &self,
        from: Option<usize>,
        tag: Option<u64>,
        buffer: B,
    ) -> Pending<B> {
        let mut buffer = vec![buffer];
        let room = ptr::from_mut(buffer[0].as_mut());
        // SAFETY: as in `start_send`, and `as_mut` borrows the bytes exclusively.
        let op = self.node.engine().and_then(|mut engine| unsafe { engine.receive(pattern(from, tag), room) });
        Pending { state: self.detach(op), buffer }
    }

    fn detach(&self, op: Result<usize>) -> State {
        let started = op.map(|op| Started::new(self.node.clone(), op));
        self.node.engine().into_iter().for_each(|mut engine| engine.keep_going());
        started.map_or_else(|error| State::Over(Err(error)), State::Started)
    }
}

impl<B> Pending<B> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&mut self) -> bool {
        if let State::Started(started) = &mut self.state
            && let Some(outcome) = started.poll().unwrap_or_else(|error| Some(Err(error)))
        {
            self.state = State::Over(outcome);
        }
        matches!(self.state, State::Over(_))
    }

    /// Waits for the outcome. It can be called again, as after a deadline.
    pub fn wait(&mut self) -> Result<Envelope> {
        loop {
            match &mut self.state {
                State::Started(started) => self.state = State::Over(started.wait(|_| None)?),
                State::Over(Ok(envelope)) => return Ok(*envelope),
                State::Over(Err(error)) => {
                    let copy = || Error::new(error.kind(), error.to_string());
                    return Err(Cause::inside(error).map_or_else(copy, |cause| cause.clone().into()));
                }
            }
        }
    }

    /// Calls it off, unless it is over or its bytes are moving, and returns its envelope if it has succeeded.
    ///
    /// A receive that is called off has taken no message. A long send may still arrive, from a copy.
    pub fn cancel(&mut self) -> Option<Envelope> {
        if let State::Started(started) = &mut self.state {
            self.state = State::Over(started.give_up().unwrap_or_else(|| Err(Error::other("it was called off"))));
        }
        self.wait().ok()
    }

    /// Gives the buffer back, after a [`cancel`](Self::cancel).
    pub fn into_buffer(self) -> B {
        let Self { state, mut buffer } = self;
        drop(state);
        buffer.remove(0)
    }
}
