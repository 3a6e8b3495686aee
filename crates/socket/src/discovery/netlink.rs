//! One question to the kernel over netlink, and the fields of its answer.

use core::iter;

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use tollfree_sys::fd::Owned;

const HEADER: usize = 16;

/// A netlink socket.
pub(super) struct Netlink(Owned);

impl Netlink {
    /// With no protocol, it is for routing.
    pub fn open(protocol: Option<Protocol>) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol).map(|socket| Self(socket.into()))
    }

    /// Sends the parts as one request, and returns the body of the reply. The kernel answers within the `send`.
    pub fn ask<'a>(&self, kind: u16, parts: &[&[u8]], reply: &'a mut [u8]) -> Result<&'a [u8]> {
        let (mut request, mut length) = ([0; 80], HEADER);
        for part in parts {
            request[length..][..part.len()].copy_from_slice(part);
            length += part.len();
        }
        request[..4].copy_from_slice(&(length as u32).to_ne_bytes());
        request[4..6].copy_from_slice(&kind.to_ne_bytes());
        request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
        net::send(&self.0, &request[..length], SendFlags::empty())?;
        let (length, _) = net::recv(&self.0, &mut *reply, RecvFlags::empty())?;
        let body = reply.get(HEADER..length).ok_or(Errno::PROTO)?;
        if field(reply, 4) != Some((libc::NLMSG_ERROR as u16).to_ne_bytes()) {
            return Ok(body);
        }
        let error = word(body, 0).map(|error| error.wrapping_neg() as i32).filter(|error| (1..4096).contains(error));
        Err(error.map_or(Errno::PROTO, Errno::from_raw_os_error))
    }
}

/// The first word of an attribute, among those that start at this offset of a reply's body.
pub(super) fn attribute(body: &[u8], first: usize, kind: u16) -> Option<u32> {
    attribute_word(body, first, kind, 0)
}

/// Any word of one.
pub(super) fn attribute_word(body: &[u8], first: usize, kind: u16, index: usize) -> Option<u32> {
    let next = |&at: &usize| Some(at + usize::from(word(body, at)? as u16).max(4).next_multiple_of(4));
    let at = iter::successors(Some(first), next).find(|&at| field(body, at + 2) == Some(kind.to_ne_bytes()))?;
    word(body, at + 4 + 4 * index)
}

pub(super) fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

pub(super) fn word(bytes: &[u8], at: usize) -> Option<u32> {
    field(bytes, at).map(u32::from_ne_bytes)
}
