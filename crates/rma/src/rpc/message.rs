//! A request or a reply: its way into a ring, and out of it.
//!
//! It is written in the ring itself. It is read from a private copy, which the peer cannot change meanwhile.

use std::io::{Error, Result};

use serde::Deserialize;
use tollfree_rma_protocol::link::{Fault, Link};
use tollfree_rma_protocol::record::Frame;
use tollfree_shm::ring::Consumer;
use tollfree_shm::window::Window;

use super::value;
use crate::error::invalid;
use crate::{copy_out, fill, wait_set};

/// What is sent after a frame's head: bytes as they are, or a [`value`] with its trailer.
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

/// A private copy of a message.
#[derive(Debug, PartialEq, Eq)]
pub struct Message {
    /// Its head.
    pub frame: Frame,
    /// The body, and then the trailer.
    payload: Vec<u8>,
}

impl Message {
    /// Encodes one that has to wait for room.
    pub fn new(frame: Frame, payload: &(impl Payload + ?Sized)) -> Result<Self> {
        let mut bytes = vec![0; frame.length + frame.trailer];
        payload.write(Window::over(&mut bytes))?;
        Ok(Self { frame, payload: bytes })
    }

    /// Copies out the one at the start of `unread`.
    #[inline(always)]
    pub fn read<A: Copy>(unread: Window<'_, A>) -> std::result::Result<Self, Fault> {
        let frame = Frame::read(unread)?;
        Ok(Self { frame, payload: copy_out(frame.payload(unread)) })
    }

    /// Takes the next one out of a link.
    #[inline(always)]
    pub fn take(link: &Link, consumer: &mut Consumer) -> std::result::Result<Option<Self>, Fault> {
        wait_set::take_record(link, consumer, |unread| {
            let message = Self::read(unread)?;
            let size = message.frame.size();
            Ok((message, size))
        })
    }

    /// Writes it to the start of `room`.
    pub fn write(&self, room: Window<'_>) {
        self.frame.payload(room).write(&self.payload);
        self.frame.write(room);
    }

    /// Its bytes, without the trailer.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.payload[..self.frame.length]
    }

    /// As [`body`](Self::body), with no copy.
    #[inline]
    pub fn into_body(mut self) -> Vec<u8> {
        self.payload.truncate(self.frame.length);
        self.payload
    }

    /// Decodes the body, which must have been sent as bytes or as a value of the same shape.
    #[inline]
    pub fn value<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        let (body, trailer) = self.payload.split_at(self.frame.length);
        value::decode(body, trailer)
    }
}
