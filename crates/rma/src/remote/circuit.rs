//! A program's hold on one of the fabric's circuits.

use std::sync::Arc;

use tollfree_fabric::{Circuit, Fabric};

use crate::network::members;
use crate::network::process::{self, unredirected};
use crate::wait_set::WaitSet;

/// A circuit, and the wait set that it wakes.
pub struct RemoteCircuit {
    /// It is taken only to be dropped.
    circuit: Option<Circuit>,
    pub wait_set: Arc<WaitSet>,
    /// The node at its far end.
    pub node: Option<usize>,
}

impl RemoteCircuit {
    pub fn new(fabric: &Fabric, circuit: Circuit, wait_set: Arc<WaitSet>) -> Self {
        let node = unredirected(|| fabric.caller(circuit.session())).and_then(|caller| members::node_of(caller.claim));
        Self { circuit: Some(circuit), wait_set, node }
    }

    #[inline]
    pub fn circuit(&self) -> &Circuit {
        self.circuit.as_ref().expect("it is there until this is dropped")
    }
}

impl Drop for RemoteCircuit {
    fn drop(&mut self) {
        let circuit = self.circuit.take();
        // A forked child has only a copy of its parent's engine.
        if process::own().is_some() { unredirected(|| drop(circuit)) } else { std::mem::forget(circuit) }
    }
}
