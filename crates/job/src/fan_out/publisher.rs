//! The writer's handle.

use std::io::Result;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, RwLock};

use tollfree_rma::port;

use super::layout::{ENDED, Layout, SlowReader};
use super::relay;
use super::writer::Writer;

/// Publishes frames, which the [`Subscriber`](crate::Subscriber)s on its host read in place. Each other host gets one
/// copy. It needs no job.
///
/// Dropping it ends the frames. Readers still get those that were published, but see [`flush`](Self::flush).
pub struct Publisher {
    writer: Writer,
    /// The threads that send frames to other hosts share it.
    forwarding: Arc<RwLock<()>>,
}

/// The next frame's buffer, which holds the bytes of some earlier frame. Dropping it publishes nothing.
#[must_use = "no reader sees it until it is published"]
pub struct Loan<'a>(&'a mut Writer);

impl Publisher {
    /// Takes a name, among those of streams, for frames of up to `frame_len` bytes. It keeps the last `depth` of them.
    ///
    /// # Errors
    ///
    /// `InvalidInput` unless a frame has from one byte to 1 GiB, and `depth` is from 1 to 32,768. `AddrInUse` if the
    /// name is taken.
    pub fn new(name: &str, frame_len: usize, depth: usize, slow_reader: SlowReader) -> Result<Self> {
        let (layout, forwarding) =
            (Layout::new(port::random(), frame_len, depth, slow_reader)?, Arc::new(RwLock::new(())));
        let shared = forwarding.clone();
        let writer = Writer::new(name, layout, move |audience, line| {
            let (audience, forwarding) = (audience.clone(), shared.clone());
            // Whatever fails, the far end sees its stream close.
            let _ = port::spawn_thread("tollfree-fanout", move || drop(relay::serve(&audience, line, &forwarding)));
        })?;
        Ok(Self { writer, forwarding })
    }

    /// Lends the buffer for the next frame. It waits only while a reader [holds it back](SlowReader::HoldsBack).
    #[inline]
    pub fn loan(&mut self) -> Result<Loan<'_>> {
        self.writer.loan().map(|()| Loan(&mut self.writer))
    }

    /// How many readers it has, on all hosts.
    pub fn readers(&self) -> usize {
        self.writer.audience.count()
    }

    /// Waits until it has this many readers.
    pub fn wait_for_readers(&self, count: usize) -> Result<()> {
        self.writer.audience.wait_for(count)
    }

    /// Waits until every reader has finished with every frame, or has gone.
    ///
    /// Without it, a reader on another host cannot get the last frames if its host's relay ends after the writer.
    pub fn flush(&mut self) -> Result<()> {
        self.writer.flush()
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        if self.writer.end(ENDED) {
            let forwarding = &self.forwarding;
            tollfree_runtime::blocking(|| drop(forwarding.write()));
        }
    }
}

impl Loan<'_> {
    /// Publishes the buffer's first `len` bytes, and returns the frame's number. The first is 0.
    #[inline]
    pub fn publish(self, len: usize) -> Result<u64> {
        self.0.publish(len).map(|()| self.0.next - 1)
    }
}

impl Deref for Loan<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: only this process can write the region, and only through the one loan.
        unsafe { &*self.0.loaned() }
    }
}

impl DerefMut for Loan<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and no reader looks at a slot that is on loan.
        unsafe { &mut *self.0.loaned() }
    }
}
