//! What a connection adds to a channel's shared memory. It belongs to the handshake's version.

use tollfree_shm::atomic::{AtomicI64, AtomicU32, AtomicU64};
use tollfree_shm::channel;
use tollfree_sys::CachePadded;

/// The version of all that two processes share: the handshake, the channel, the doorbell, the marks and the records.
pub const VERSION: u32 = 4;

/// A connection's shared memory, from one side.
pub type Channel = channel::Channel<Words>;
/// One direction of the connection, and its writer's flags.
pub type Half = channel::Half<Words>;

/// The words that go with one direction.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Words {
    /// How many bytes the writer had given to the kernel when it last opened the ring, or -1 if it need not or cannot say.
    /// Between hosts, how many it has [granted](crate::gateway).
    pub(crate) sent: AtomicI64,
    /// Something new and not zero whenever the writer goes beyond the ring's first pages: see `trim`.
    pub(crate) spread: AtomicU32,
    /// The last step of the [handshake](crate::handshake), from the side that did not make the channel.
    pub(crate) answer: [AtomicU32; 5],
    /// From a gateway: how many milliseconds to wait for it, and what the channel is called between the two hosts.
    pub(crate) timeout: AtomicU32,
    pub(crate) id: AtomicU64,
    /// The tail when the reader last told its program of bytes that it did not take.
    pub(crate) seen: CachePadded<AtomicU32>,
}

#[allow(unsafe_code)] // Only this file knows the fields.
// SAFETY: it holds only atomics.
unsafe impl channel::Extension for Words {
    const MIRRORED: bool = false;
}

/// What a side can declare of itself. Any of its holders may.
pub mod flags {
    /// It has mapped the memory.
    pub const ATTACHED: u32 = 1;
    /// It has called `shutdown` for writing, so the end of its stream does not mean that it is gone.
    pub const SHUT: u32 = 2;
    /// Its socket may outlast its doorbell, so the doorbell's hanging up does not mean that either.
    pub const DETACHED: u32 = 4;
    /// It has aborted the connection.
    pub const RESET: u32 = 8;
    /// It is switched off, and asks for all bytes to go through the kernel. It withdraws this when it is switched on.
    pub const OFF: u32 = 16;
    /// It publishes how many kernel bytes it has read, and invites the writer whenever it can.
    pub const COUNTING: u32 = 32;
    /// A relay carries its bytes, so the end of its stream may only be the relay's death.
    pub const RELAYED: u32 = 64;
    /// That relay has passed on all its bytes, and their end.
    pub const FLUSHED: u32 = 128;
    /// It has sealed the rings only for the time being: once they are empty, the connection may be promoted afresh.
    pub const AGAIN: u32 = 256;
    /// Its last holder is closing the socket.
    pub const CLOSED: u32 = 512;
    /// One of its holders has been given the error of an emulated reset, or has found that none is due.
    pub const REPORTED: u32 = 1024;
    /// Holders other than its promoter may have written to the kernel.
    pub const OTHER_WRITERS: u32 = 2048;
    /// One of its holders has shut its reading down, or could do so unseen. The end of its input then proves nothing.
    pub const MAY_SHUT_READING: u32 = 4096;
    /// One of them is known to have done so.
    pub const SHUT_READING: u32 = 8192;
    /// An epoll set lists it among others, and so needs the peer's writes [stamped](crate::stamps).
    pub const LISTED: u32 = 16384;

    // The rest are for a channel to a gateway. A program declares these.
    /// The kernel has bytes that it has not been granted, so the far gateway should look at its channel.
    pub const POKE: u32 = 1 << 15;
    /// The kernel has shown it the end of the stream, or an error.
    pub const SAW_END: u32 = 1 << 16;

    // Its gateway declares these for it.
    /// The answer to `SAW_END`: all that the far program knows of this one is newer than that end.
    pub const ENDED: u32 = 1 << 17;
    /// Its doorbell has hung up.
    pub const HUNG_UP: u32 = 1 << 18;
    /// All the far program's bytes are in its ring.
    pub const ARRIVED: u32 = 1 << 19;
    /// Its head will be reported no more.
    pub const DONE: u32 = 1 << 20;
    /// Its gateway is stopping.
    pub const HURRY: u32 = 1 << 21;

    // These are about the gateway itself, and stand among the far program's flags.
    /// Its work is done.
    pub const OVER: u32 = 1 << 22;
    /// It has given up, and bytes may be missing.
    pub const BROKEN: u32 = 1 << 23;
    /// It has died, and no other has taken the channel up.
    pub const UNSERVED: u32 = 1 << 24;
}
