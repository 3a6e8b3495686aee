//! What two gateways say to each other. A message is frames, one after another, in postcard's encoding.
//!
//! The gateway with the lower address dials, and **leads**: it pairs the two ends of each connection, and decides when they
//! gain. No frame names the sender's address, which is the link's. So a gateway speaks only for its own host's sockets.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use tollfree_socket::gateway::mirror::Update;
use tollfree_socket::gateway::request::Progress;

/// The version of the frames, and of what an update means. Every version's first frame is a hello that starts with it.
pub const VERSION: u32 = 1;
/// The longest message.
pub const LONGEST_MESSAGE: usize = 64 << 10;
/// No frame is longer, apart from an update's bytes.
pub const LONGEST_FRAME: usize = 128;

/// A connection, as the leader's host names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ends {
    /// The address at the leader's host.
    pub leader: SocketAddr,
    /// The address at the follower's.
    pub follower: SocketAddr,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Progress")]
struct ProgressLayout {
    written: i64,
    acknowledged: i64,
    arrived: i64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Update")]
struct UpdateLayout {
    flags: u32,
    signs: u32,
    head: u32,
    resent: u32,
    count: i64,
    grant: i64,
}

/// One thing that a gateway says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Frame {
    /// The version, and whether connections are to take the link even if they do not gain.
    Hello(u32, bool),
    /// From the follower: a program asks for this connection.
    Offer(Ends),
    /// It no longer does.
    Withdraw(Ends),
    /// From the leader: both programs have asked, but the connection would not gain yet.
    Defer(Ends),
    /// It has just looked at its socket. The circuit is to have this id.
    Probe(Ends, u64),
    /// From the follower: so has it.
    Probed(Ends, u64, #[serde(with = "ProgressLayout")] Progress),
    /// From the leader: the two sockets are one connection, and it has made its channel.
    Start(Ends, u64),
    /// The sender has ended this circuit alone, or could not make it. It says whether a program may lack bytes.
    Ended(u64, bool),
    /// The sender has this circuit from before the link was made, and the other's bytes have arrived so far.
    Resume(Ends, u64, u32),
    /// The same, as an answer.
    Resumed(Ends, u64, u32),
    /// A circuit's state. So many of its bytes follow the frame.
    Update(#[serde(with = "postcard::fixint::le")] u64, #[serde(with = "UpdateLayout")] Update, u16),
}

/// A message is not frames, or has one that its sender may not send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Garbage;

impl Frame {
    /// Adds it to a message.
    #[inline]
    pub fn append_to(&self, message: &mut Vec<u8>) {
        let mut room = [0; LONGEST_FRAME];
        message.extend_from_slice(postcard::to_slice(self, &mut room).expect("no frame is longer"));
    }

    /// Takes the first frame off a message, with the bytes that follow it.
    #[inline]
    pub fn take<'a>(message: &mut &'a [u8]) -> Result<(Self, &'a [u8]), Garbage> {
        let (frame, rest) = postcard::take_from_bytes(message).map_err(|_| Garbage)?;
        let length = if let Self::Update(.., length) = frame { length.into() } else { 0 };
        let (bytes, rest) = rest.split_at_checked(length).ok_or(Garbage)?;
        *message = rest;
        Ok((frame, bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn longest() -> [Frame; 2] {
        let address = "[ffff::ffff]:65535".parse().unwrap();
        let progress = Progress { written: i64::MIN, acknowledged: i64::MIN, arrived: i64::MIN };
        let (most, count) = (u32::MAX, i64::MIN);
        let update = Update { flags: most, signs: most, head: most, resent: most, count, grant: count };
        [
            Frame::Probed(Ends { leader: address, follower: address }, u64::MAX, progress),
            Frame::Update(u64::MAX, update, 3),
        ]
    }

    #[test]
    fn the_longest_frames_make_the_round_trip() {
        let mut message = Vec::new();
        longest().iter().for_each(|frame| frame.append_to(&mut message));
        message.extend(b"abcrest");
        let mut rest = &message[..];
        assert_eq!(Frame::take(&mut rest), Ok((longest()[0], &b""[..])));
        assert_eq!((Frame::take(&mut rest), rest), (Ok((longest()[1], &b"abc"[..])), &b"rest"[..]));
    }

    #[test]
    fn a_frame_that_is_cut_short_or_unknown_is_garbage() {
        let mut message = Vec::new();
        longest()[1].append_to(&mut message);
        message.extend(b"abc");
        for mut garbage in (0..message.len()).map(|length| &message[..length]).chain([&[99][..]]) {
            assert_eq!(Frame::take(&mut garbage), Err(Garbage));
        }
    }
}
