//! What the two ends share: one page of control words, then a buffer for each direction.
//!
//! The layout belongs to the handshake's version. The peer can write any of it at any moment, so it holds only atomics,
//! and all zeros is the starting state.

use std::sync::atomic::{AtomicI64, AtomicU32};

use tollfree_mem::Line;
use tollfree_mem::region::PAGE;
use tollfree_mem::ring::{CAPACITY, Control};
use tollfree_mem::sleep::Sleeper;

/// The size of the memory that a promoted connection shares.
pub const REGION_SIZE: usize = PAGE + 2 * CAPACITY;

const _: () = assert!(size_of::<Header>() <= PAGE);

/// Lane and party 0 belong to the end that made the memory.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Header {
    pub lanes: [Lane; 2],
    pub parties: [Line<Party>; 2],
}

/// One direction of the connection.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Lane {
    /// The ring's positions, and the tag that holds the epoch.
    pub ring: Control,
    pub(crate) kernel: Line<KernelCounts>,
    pub(crate) requests: Line<Requests>,
    /// The tail when the reader last told its program of bytes that it did not take.
    pub(crate) seen: Line<AtomicU32>,
}

/// The writer's account of the bytes that it gave to the kernel.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct KernelCounts {
    /// How many come before the bytes now in the ring.
    pub mark: AtomicI64,
    /// How many there are so far. A write in progress is not counted yet.
    pub sent: AtomicI64,
}

/// What one end asks of the other. These words seldom change, so both ends keep them cached.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Requests {
    pub sleeper: Sleeper,
    /// Not zero while the writer sleeps until there is room.
    pub wants_room: AtomicU32,
    /// The state of the reader's request to have unread bytes sent again: see `recall`.
    pub recall: AtomicU32,
}

/// What an end says of itself.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Party {
    /// The CPU on which it last used the connection.
    pub cpu: AtomicU32,
    pub flags: AtomicU32,
}

impl Party {
    /// It has mapped the memory.
    pub const ATTACHED: u32 = 1;
    /// It has called `shutdown` for writing, so the end of its stream does not mean that it is gone.
    pub const SHUT: u32 = 2;
    /// It lives on without its bell, and answers for the bytes that it has not read.
    pub const LEFT: u32 = 4;
    /// It has given the connection up as broken.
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
