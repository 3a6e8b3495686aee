//! What a connection adds to a channel's shared memory. It belongs to the handshake's version.

use tollfree_shm::atomic::{AtomicI64, AtomicU32};
use tollfree_shm::channel;
use tollfree_sys::CachePadded;

/// A connection's shared memory, from one side.
pub type Channel = channel::Channel<Words>;
/// One direction of the connection, and its writer's flags.
pub type Half = channel::Half<Words>;

/// The words that go with one direction.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Words {
    /// How many bytes the writer gave to the kernel before those that are now in the ring.
    pub(crate) mark: AtomicI64,
    /// How many it has given to the kernel so far. A write in progress is not counted yet.
    pub(crate) sent: AtomicI64,
    /// The state of the reader's request to have unread bytes sent again: see `resend`.
    pub(crate) resend: AtomicU32,
    /// The tail when the reader last told its program of bytes that it did not take.
    pub(crate) seen: CachePadded<AtomicU32>,
}

#[allow(unsafe_code)] // Only this file knows the fields.
// SAFETY: it holds only atomics.
unsafe impl channel::Extension for Words {
    const MIRRORED: bool = false;
}

/// What a side can declare of itself.
pub mod flags {
    /// It has mapped the memory.
    pub const ATTACHED: u32 = 1;
    /// It has called `shutdown` for writing, so the end of its stream does not mean that it is gone.
    pub const SHUT: u32 = 2;
    /// It has closed its doorbell on purpose, and has seen to its unread bytes. The peer must not reset for them.
    pub const LEFT: u32 = 4;
    /// It has aborted the connection.
    pub const RESET: u32 = 8;
    /// It is switched off, and asks for all bytes to go through the kernel. It withdraws this when it is switched on.
    pub const OFF: u32 = 16;
    /// Its count of kernel bytes is exact, and no more will follow.
    pub const FINAL: u32 = 32;
    /// A relay carries its bytes, so the end of its stream may only be the relay's death.
    pub const RELAYED: u32 = 64;
    /// That relay has passed on all its bytes, and their end.
    pub const FLUSHED: u32 = 128;
}
