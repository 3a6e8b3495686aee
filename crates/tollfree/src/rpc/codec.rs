//! A message's body: bytes as they are, or a value in postcard's format.
//!
//! A value is encoded in the ring itself. It is decoded from a private copy, which the peer cannot change under it.

use std::io::{Error, ErrorKind, Result};

use postcard::{de_flavors, ser_flavors};
use serde::{Deserialize, Serialize};
use tollfree_mem::arch::stack_pointer;
use tollfree_mem::link::{Fault, Link};
use tollfree_mem::record::Frame;
use tollfree_mem::ring::Consumer;
use tollfree_mem::window::Window;

use crate::mem::error::invalid;
use crate::mem::{bell, fill};

/// How much stack decoding may use. A recursive type would otherwise let a peer overflow it.
const STACK: usize = 64 << 10;

pub trait Body {
    fn length(&self) -> Result<usize>;

    /// Fills `place`, which has that length.
    fn write(&self, place: Window<'_>) -> Result<()>;

    fn to_vec(&self) -> Result<Vec<u8>>;

    /// The head of a message with this body.
    #[inline]
    fn frame(&self, call: u64, failed: bool) -> Result<Frame> {
        match self.length()? {
            length @ ..=Frame::MOST => Ok(Frame { call, length, failed }),
            length => Err(too_long(length)),
        }
    }

    /// Writes the whole message.
    #[inline]
    fn write_framed(&self, frame: Frame, room: Window<'_>) -> Result<()> {
        self.write(frame.body(room)).map(|()| frame.write(room))
    }
}

#[cold]
fn too_long(length: usize) -> Error {
    invalid(format!("a message has at most {} bytes, not {length}: pass an Extent instead", Frame::MOST))
}

impl Body for [u8] {
    #[inline]
    fn length(&self) -> Result<usize> {
        Ok(self.len())
    }

    #[inline]
    fn write(&self, place: Window<'_>) -> Result<()> {
        fill(place, self);
        Ok(())
    }

    fn to_vec(&self) -> Result<Vec<u8>> {
        Ok(self.into())
    }
}

/// Takes the next message out of a link.
#[inline(always)]
pub fn take(link: &Link, consumer: &mut Consumer) -> std::result::Result<Option<(Frame, Vec<u8>)>, Fault> {
    bell::take_record(link, consumer, |unread| {
        let frame = Frame::read(unread)?;
        let mut body = Vec::with_capacity(frame.length);
        frame.body(unread).append_to(&mut body);
        Ok(((frame, body), frame.size()))
    })
}

pub struct Value<'a, T: ?Sized>(pub &'a T);

fn unencodable(error: postcard::Error) -> Error {
    invalid(format!("cannot encode the value: {error}"))
}

impl<T: Serialize + ?Sized> Body for Value<'_, T> {
    fn length(&self) -> Result<usize> {
        postcard::serialize_with_flavor(self.0, ser_flavors::Size::default()).map_err(unencodable)
    }

    fn write(&self, place: Window<'_>) -> Result<()> {
        match postcard::serialize_with_flavor(self.0, InPlace(place)) {
            Ok(0) => Ok(()),
            Ok(_) | Err(postcard::Error::SerializeBufferFull) => Err(invalid("the value changed while it was encoded")),
            Err(error) => Err(unencodable(error)),
        }
    }

    fn to_vec(&self) -> Result<Vec<u8>> {
        postcard::to_extend(self.0, Vec::new()).map_err(unencodable)
    }
}

/// The room that is left.
struct InPlace<'a>(Window<'a>);

impl ser_flavors::Flavor for InPlace<'_> {
    type Output = usize;

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.0.part(0, bytes.len()).ok_or(postcard::Error::SerializeBufferFull)?.write(bytes);
        self.0 = self.0.skip(bytes.len());
        Ok(())
    }

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    fn finalize(self) -> postcard::Result<usize> {
        Ok(self.0.size())
    }
}

/// Bytes that run out when the stack grows too deep. Each level of a recursive type reads at least one.
struct Shallow<'a> {
    rest: &'a [u8],
    floor: usize,
}

impl<'a> de_flavors::Flavor<'a> for Shallow<'a> {
    type Remainder = &'a [u8];
    type Source = &'a [u8];

    #[inline]
    fn pop(&mut self) -> postcard::Result<u8> {
        self.try_take_n(1).map(|bytes| bytes[0])
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.rest.len())
    }

    #[inline]
    fn try_take_n(&mut self, count: usize) -> postcard::Result<&'a [u8]> {
        if stack_pointer() < self.floor {
            // Decoding itself never gives this one.
            return Err(postcard::Error::SerializeBufferFull);
        }
        self.rest.split_off(..count).ok_or(postcard::Error::DeserializeUnexpectedEnd)
    }

    fn finalize(self) -> postcard::Result<&'a [u8]> {
        Ok(self.rest)
    }
}

/// Decodes a whole message, on a bounded stack.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    // A large value needs a few copies of itself on the stack, however flat it is.
    let (here, allowance) = (stack_pointer(), STACK + 8 * size_of::<T>());
    // A fiber's stack may be smaller than that. Half of what is left is kept for the frames below the last check.
    let left = tollfree_fiber::stack_limit().map_or(usize::MAX, |limit| here.saturating_sub(limit));
    let floor = here.saturating_sub(allowance.min(left / 2));
    let mut decoder = postcard::Deserializer::from_flavor(Shallow { rest: bytes, floor });
    let why = match T::deserialize(&mut decoder).and_then(|value| Ok((value, decoder.finalize()?))) {
        Ok((value, [])) => return Ok(value),
        Ok((_, rest)) => format!("{} bytes are left over", rest.len()),
        Err(postcard::Error::SerializeBufferFull) => "it is nested too deeply".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Error::new(ErrorKind::InvalidData, format!("the message is no {}: {why}", std::any::type_name::<T>())))
}
