//! This process's engine, and waiting for it.

use std::io::{Error, Result};
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard};

use tollfree_fiber::{cooperate, lock, shielded};
use tollfree_rma::port::{Cue, Port, Rank};

use crate::engine::state::{Engine, Envelope, OnDeparture, Pattern};

pub struct Node {
    pub rank: &'static Rank,
    pub port: Arc<Port>,
    /// Left over from the last long reduction.
    pub scratch: Mutex<Vec<u64>>,
    engine: Mutex<Engine>,
}

impl Node {
    pub fn new(rank: &'static Rank, address: Option<SocketAddr>, on_departure: OnDeparture) -> Result<Arc<Self>> {
        let port = Port::new()?;
        Ok(Arc::new(Self {
            rank,
            scratch: Mutex::default(),
            engine: Mutex::new(Engine::new(rank.node, address, port.clone(), on_departure)),
            port,
        }))
    }

    /// Fails in a forked child.
    #[inline]
    pub fn engine(&self) -> Result<MutexGuard<'_, Engine>> {
        self.port.check().map(|()| lock(&self.engine))
    }

    /// Drives the engine until `look` finds something.
    #[inline]
    pub fn wait<T>(&self, wanted: Option<usize>, mut look: impl FnMut(&mut Engine) -> Option<T>) -> Result<T> {
        self.port.wait(|| self.look(wanted, &mut look))
    }

    /// Drives the engine once.
    pub fn poll<T>(&self, wanted: Option<usize>, mut look: impl FnMut(&mut Engine) -> Option<T>) -> Result<Option<T>> {
        self.port.poll(|| self.look(wanted, &mut look))
    }

    #[inline(always)]
    fn look<T>(&self, wanted: Option<usize>, look: &mut impl FnMut(&mut Engine) -> Option<T>) -> Option<T> {
        let engine = &mut *lock(&self.engine);
        if !wanted.is_some_and(|op| engine.is_over(op)) {
            engine.progress(wanted);
        }
        look(engine)
    }

    /// Waits for a message, unless `obstacle` gives an error first.
    #[inline(always)]
    #[allow(unsafe_code)] // It lends the buffer to the engine.
    pub fn receive(
        &self,
        pattern: Pattern,
        buffer: &mut [u8],
        obstacle: impl Fn(&Engine) -> Option<Error>,
    ) -> Result<Envelope> {
        cooperate();
        let mut engine = self.engine()?;
        if let Some(envelope) = engine.receive_next(pattern, buffer) {
            return Ok(envelope);
        }
        // SAFETY: the buffer is borrowed exclusively until the `Started` has been dropped.
        let op = unsafe { engine.receive(pattern, buffer) }?;
        drop(engine);
        Started::new(self, op).finish(obstacle)
    }

    /// What the port's watcher calls.
    pub fn on_cue(&self, cue: Cue) {
        let engine = &mut *lock(&self.engine);
        match cue {
            // A line that is not attached closes, which its dialer sees.
            Cue::Accepted(line) => {
                if let Some(node) = line.peer().node()
                    && engine.attach(node, line).is_ok()
                {
                    // The answer says who has joined.
                    engine.progress(None);
                    engine.say_ready(node);
                }
            }
            Cue::Look => engine.tick(),
        }
    }

    /// The name under which a node exports what it calls `name`.
    pub fn name_at(&self, node: usize, name: &str) -> String {
        format!("job.{:016x}.{node}.{name}", self.rank.key)
    }

    /// The address of that export, given where the node listens.
    pub fn address_at(&self, node: usize, host: Option<SocketAddr>, name: &str) -> String {
        host.map(|host| format!("{host}/")).unwrap_or_default() + &self.name_at(node, name)
    }

    pub fn address(&self, node: usize, name: &str) -> Result<String> {
        self.poll(None, |_| Some(()))?;
        Ok(self.address_at(node, self.engine()?.address(node)?, name))
    }
}

/// An operation that may be using its buffer until this is dropped.
pub struct Started<N: Deref<Target = Node>> {
    node: N,
    op: Option<usize>,
}

impl<N: Deref<Target = Node>> Started<N> {
    #[inline]
    pub fn new(node: N, op: usize) -> Self {
        Self { node, op: Some(op) }
    }

    /// Takes the outcome, if there is one by now.
    pub fn poll(&mut self) -> Result<Option<Result<Envelope>>> {
        let op = self.op.expect("the outcome is taken only once");
        let outcome = self.node.poll(Some(op), |engine| engine.take_outcome(op))?;
        self.op = self.op.filter(|_| outcome.is_none());
        Ok(outcome)
    }

    /// Waits for the outcome. After an error of the wait's own, or of `obstacle`'s, the operation goes on.
    #[inline]
    pub fn wait(&mut self, obstacle: impl Fn(&Engine) -> Option<Error>) -> Result<Result<Envelope>> {
        let op = self.op.expect("the outcome is taken only once");
        let look = |engine: &mut Engine| engine.take_outcome(op).map(Ok).or_else(|| obstacle(engine).map(Err));
        let outcome = self.node.wait(Some(op), look)??;
        self.op = None;
        Ok(outcome)
    }

    /// As `wait`, but after an error the operation is given up, unless it ends first.
    #[inline(never)]
    pub fn finish(mut self, obstacle: impl Fn(&Engine) -> Option<Error>) -> Result<Envelope> {
        self.wait(obstacle).unwrap_or_else(|error| self.give_up().unwrap_or(Err(error)))
    }

    #[cold]
    pub fn give_up(&mut self) -> Option<Result<Envelope>> {
        let op = self.op.take()?;
        // This fails only in a forked child, where nothing uses the buffer.
        shielded(|| self.node.wait(Some(op), |engine| engine.give_up(op))).ok()?
    }
}

impl<N: Deref<Target = Node>> Drop for Started<N> {
    #[inline]
    fn drop(&mut self) {
        if self.op.is_some() {
            self.give_up();
        }
    }
}
