//! A request or a reply: its way into a ring, and out of it.
//!
//! It is written in the ring itself. It is read from a private copy, which the peer cannot change meanwhile.

use std::io::Result;

use serde::Deserialize;
use tollfree_rma_protocol::link::{Fault, Link};
use tollfree_rma_protocol::record::Frame;
use tollfree_shm::ring::Consumer;
use tollfree_shm::window::Window;

use crate::copy::copy_out;
use crate::rpc::payload::Payload;
use crate::rpc::value::decode::decode;
use crate::wait_set;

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
        decode(body, trailer)
    }
}
