//! What a request or a reply carries, and how it is written into a ring.

use std::io::{Error, Result};

use tollfree_rma_protocol::record::Frame;
use tollfree_shm::window::Window;

use crate::copy::fill;
use crate::error::invalid;

/// What is sent after a frame's head: bytes as they are, or a value with its trailer.
pub trait Payload {
    /// The lengths of the body and of the trailer.
    fn lengths(&self) -> (usize, usize);

    /// Fills `place`, which has room for exactly those two.
    fn write(&self, place: Window<'_>) -> Result<()>;

    /// The head of a message with this payload.
    #[inline]
    fn frame(&self, call: u64, failed: bool) -> Result<Frame> {
        match self.lengths() {
            (length @ ..=Frame::MOST, trailer) => Ok(Frame { call, length, trailer, failed }),
            (length, _) => Err(too_long(length)),
        }
    }

    /// Writes the whole message.
    #[inline]
    fn write_framed(&self, frame: Frame, room: Window<'_>) -> Result<()> {
        self.write(frame.payload(room)).map(|()| frame.write(room))
    }
}

#[cold]
fn too_long(length: usize) -> Error {
    invalid(format!("a message has at most {} bytes, not {length}: pass an Extent instead", Frame::MOST))
}

impl Payload for [u8] {
    #[inline]
    fn lengths(&self) -> (usize, usize) {
        (self.len(), 0)
    }

    #[inline]
    fn write(&self, place: Window<'_>) -> Result<()> {
        fill(place, self);
        Ok(())
    }
}
