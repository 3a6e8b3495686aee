//! How an import reaches a region on another host. `Import` has checked each range and right by now.

#![allow(unsafe_code)] // It lends buffers to the fabric.

use std::io::{Error, ErrorKind, Result};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use tollfree_fabric::{Direction, Transfer};
use tollfree_rma_protocol::link::{Fault, Want};
use tollfree_rma_protocol::update::Update;

use crate::network::process::{self, unredirected};
use crate::remote::circuit::RemoteCircuit;
use crate::{error, paged};

#[derive(Clone)]
pub struct RemoteImport(Arc<RemoteCircuit>);

/// A transfer that may be using its buffer, until this is dropped.
struct Submitted {
    remote: Arc<RemoteCircuit>,
    number: u64,
    length: usize,
}

/// A transfer, and the buffer that it owns.
pub struct PendingTransfer<B> {
    // It goes before the buffer does.
    submitted: Submitted,
    /// Its one element stays where it is. Moving a `Box` would claim that nothing points into it.
    buffer: Vec<B>,
}

/// A transfer that has started, or why it has not, with its buffer.
pub type Started<B> = std::result::Result<PendingTransfer<B>, (Error, B)>;

#[cold]
fn explain(fault: Fault, remote: &RemoteCircuit) -> Error {
    let error = match fault {
        Fault::Died => Error::new(ErrorKind::ConnectionReset, "the exporter died, or its host cannot be reached"),
        _ => error::export_fault(fault),
    };
    error::of_node(error, remote.node)
}

fn direction(word: Option<u64>) -> Direction {
    word.map_or(Direction::Send, Direction::Notify)
}

impl RemoteImport {
    pub(crate) fn new(remote: RemoteCircuit) -> Self {
        Self(Arc::new(remote))
    }

    pub fn has_ended(&self) -> bool {
        self.0.circuit().fault().is_some()
    }

    /// # Safety
    ///
    /// Until the `Submitted` is dropped, the buffer must be as `Circuit::submit` asks.
    #[inline]
    unsafe fn start(
        &self,
        direction: Direction,
        offset: usize,
        buffer: *mut [u8],
        may_lend: bool,
    ) -> Result<Submitted> {
        process::check_not_forked()?;
        if paged::range_at(buffer.addr()).is_some() {
            return Err(error::invalid("a transfer between hosts cannot use shared virtual memory: copy the bytes"));
        }
        let (remote, transfer) = (&self.0, Transfer { direction, offset, buffer, may_lend });
        // SAFETY: dropping the `Submitted` recalls the buffer, and the caller answers for it until then.
        let submit = || unredirected(|| unsafe { remote.circuit().submit(transfer) });
        let number = remote.wait_set.wait(&(), Want::Room, submit)?.map_err(|fault| explain(fault, remote))?;
        Ok(Submitted { remote: remote.clone(), number, length: buffer.len() })
    }

    /// # Safety
    ///
    /// For the length of the call, the buffer must be as `Circuit::submit` asks.
    #[inline]
    unsafe fn run(&self, direction: Direction, offset: usize, buffer: *mut [u8]) -> Result<()> {
        // A deadline could not be kept while the provider had the buffer.
        // SAFETY: the `Submitted` is dropped here, even by a panic.
        unsafe { self.start(direction, offset, buffer, tollfree_fiber::deadline().is_none()) }?.wait()
    }

    pub fn send(&self, offset: usize, bytes: &[u8], word: Option<u64>) -> Result<()> {
        // SAFETY: the bytes are borrowed, and a send only reads them.
        unsafe { self.run(direction(word), offset, ptr::from_ref(bytes).cast_mut()) }
    }

    pub fn fetch(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        // SAFETY: the buffer is borrowed exclusively.
        unsafe { self.run(Direction::Fetch, offset, buffer) }
    }

    pub fn update(&self, offset: usize, update: Update) -> Result<u64> {
        let mut old = [0; 8];
        // SAFETY: the buffer is this call's own.
        unsafe { self.run(Direction::Update(update), offset, &mut old[..]) }.map(|()| u64::from_le_bytes(old))
    }

    /// `locate` checks a length, and gives the offset in the region.
    pub fn start_send<B: AsRef<[u8]> + Send + 'static>(
        &self,
        locate: impl FnOnce(usize) -> Result<usize>,
        bytes: B,
        word: Option<u64>,
    ) -> Started<B> {
        // SAFETY: `as_ref` borrows the bytes, and a send only reads them.
        unsafe { self.launch(direction(word), locate, bytes, |bytes| ptr::from_ref((*bytes).as_ref()).cast_mut()) }
    }

    pub fn start_fetch<B: AsMut<[u8]> + Send + 'static>(
        &self,
        locate: impl FnOnce(usize) -> Result<usize>,
        buffer: B,
    ) -> Started<B> {
        // SAFETY: `as_mut` borrows the bytes exclusively.
        unsafe { self.launch(Direction::Fetch, locate, buffer, |buffer| ptr::from_mut(buffer.as_mut())) }
    }

    /// # Safety
    ///
    /// `bytes_of` must borrow its result from the buffer, and exclusively for a fetch.
    unsafe fn launch<B: Send + 'static>(
        &self,
        direction: Direction,
        locate: impl FnOnce(usize) -> Result<usize>,
        buffer: B,
        bytes_of: impl FnOnce(&mut B) -> *mut [u8],
    ) -> Started<B> {
        let mut buffer = vec![buffer];
        let bytes = bytes_of(&mut buffer[0]);
        // SAFETY: the bytes are borrowed from the buffer, which nothing moves or touches until the `Submitted` has been
        // dropped. It is `'static`, so it stays valid even if the completion is forgotten.
        match locate(bytes.len()).and_then(|offset| unsafe { self.start(direction, offset, bytes, true) }) {
            Ok(submitted) => Ok(PendingTransfer { submitted, buffer }),
            Err(error) => Err((error, buffer.remove(0))),
        }
    }
}

impl Submitted {
    #[inline]
    fn outcome(&self) -> Option<std::result::Result<(), Fault>> {
        self.remote.circuit().outcome(self.number)
    }

    #[inline]
    fn wait(&self) -> Result<()> {
        process::check_not_forked()?;
        let wait_set = &self.remote.wait_set;
        wait_set.poller.expect(self.length);
        // An outcome that beats its deadline is delivered.
        wait_set
            .wait(&(), Want::Bytes, || self.outcome())
            .or_else(|error| self.outcome().ok_or(error))?
            .map_err(|fault| explain(fault, &self.remote))
    }
}

impl Drop for Submitted {
    #[inline]
    fn drop(&mut self) {
        let recall = || unredirected(|| self.remote.circuit().recall(self.number));
        // In a forked child, nothing uses the buffer.
        if self.outcome().is_none() && process::own().is_some() && !recall() {
            // Neither a deadline nor a cancellation may end this wait.
            tollfree_runtime::blocking(|| {
                while !recall() {
                    std::thread::sleep(Duration::from_micros(200));
                }
            });
        }
    }
}

impl<B> PendingTransfer<B> {
    pub fn is_done(&self) -> bool {
        process::check_not_forked().is_err()
            || self.submitted.outcome().is_some()
            || (self.submitted.remote.wait_set.poller.poll() && self.submitted.outcome().is_some())
    }

    pub fn wait(&self) -> Result<()> {
        self.submitted.wait()
    }

    pub fn into_buffer(self) -> B {
        let Self { submitted, mut buffer } = self;
        drop(submitted);
        buffer.remove(0)
    }
}
