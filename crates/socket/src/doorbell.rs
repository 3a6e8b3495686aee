//! Waking the peer, and being woken.
//!
//! A **doorbell** is a Unix socket between two processes, which all their connections share. One waiter at a time has
//! it: a thread in one call, or an epoll set. So nobody can swallow another's wake-up. Any other waiter withdraws its
//! invitation to the ring, and is woken through its own socket by the peer's next bytes.
//!
//! A wake-up is four bytes. They name the connection if an epoll set has stopped looking at its ring. A doorbell that
//! hangs up makes its connections [yield](crate::Phase::Yielded), and says nothing of their sockets.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicUsize};

use tollfree_sys::{Kernel, RawFd};

/// A wake-up that names no connection.
pub const NO_KEY: u32 = u32::MAX;
/// A socket with this send buffer, which the kernel doubles, holds about 270 wake-ups and then refuses more.
pub(crate) const SEND_BUFFER: u32 = 104 << 10;
/// After this many wake-ups at once, some may be missing.
pub const CROWD: usize = 128;

const LIVE: u8 = 0;
/// It is the parent's. This process may wake the peer through it, but not sleep on it.
const INHERITED: u8 = 1;
const HUNG_UP: u8 = 2;

/// Who is at one end of a doorbell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Party {
    /// What a process calls itself.
    pub process: u64,
    /// The group of its threads that the doorbell serves, or zero if it serves one connection alone.
    pub group: u32,
}

/// What tells one of a process's doorbells from the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Name {
    /// This end, and the other.
    pub own: Party,
    /// As the peer describes itself.
    pub peer: Party,
    /// As the kernel names the peer. Zero if it is outside this pid namespace.
    pub peer_pid: u32,
    /// The inode of the end that connected, and which end this is.
    pub key: (u32, u32),
}

/// One end of a doorbell. Its front end keeps the descriptor open for as long as anything counts as using it.
///
/// Only `waiter` and the end of `users` order anything, so the other accesses are relaxed.
#[derive(Debug, Default)]
pub struct Doorbell {
    fd: AtomicI32,
    key: AtomicU32,
    serial: AtomicU32,
    is_private: AtomicBool,
    state: AtomicU8,
    /// The connections, sleeps and epoll sets that need its descriptor.
    users: AtomicU32,
    /// The address of whatever has it, or zero.
    waiter: AtomicUsize,
}

/// How a waiter came out of [`Doorbell::take`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taken {
    /// It has just got the doorbell, and must give it back.
    Now,
    /// It had it.
    Already,
}

impl Doorbell {
    /// Makes it a new one, with one user.
    pub fn reset(&self, fd: RawFd, name: &Name) {
        static MADE: AtomicU32 = AtomicU32::new(0);
        self.serial.store(MADE.fetch_add(1, Relaxed), Relaxed);
        self.fd.store(fd, Relaxed);
        self.key.store(name.key.0, Relaxed);
        self.is_private.store(name.own.group == 0 || name.peer.group == 0, Relaxed);
        self.state.store(LIVE, Relaxed);
        self.users.store(1, Relaxed);
        self.waiter.store(0, Relaxed);
    }

    /// Its descriptor.
    #[inline]
    pub fn fd(&self) -> RawFd {
        self.fd.load(Relaxed)
    }

    pub(crate) fn key(&self) -> u32 {
        self.key.load(Relaxed)
    }

    /// A number that is no pid, and that stands for a peer which the kernel cannot name in this pid namespace.
    pub(crate) fn alias(&self) -> u32 {
        self.serial.load(Relaxed) | 1 << 31
    }

    /// Whether it serves one connection alone.
    pub fn is_private(&self) -> bool {
        self.is_private.load(Relaxed)
    }

    /// Whether this process may sleep on it.
    pub fn is_live(&self) -> bool {
        self.state.load(Relaxed) == LIVE
    }

    /// Whether either end is known to have hung up.
    pub fn has_hung_up(&self) -> bool {
        self.state.load(Relaxed) == HUNG_UP
    }

    /// Notes that one has.
    pub fn note_hung_up(&self) {
        self.state.store(HUNG_UP, Relaxed);
    }

    /// Call this in a forked child, and then count the users again.
    pub fn after_fork(&self) {
        self.state.fetch_max(INHERITED, Relaxed);
        self.users.store(1, Relaxed);
        self.waiter.store(0, Relaxed);
    }

    /// Counts another user, unless the last has gone.
    pub fn keep(&self) -> bool {
        self.users.fetch_update(Relaxed, Relaxed, |users| (users > 0).then_some(users + 1)).is_ok()
    }

    /// Whether it has any user.
    pub fn is_used(&self) -> bool {
        // Acquire: pairs with `release`.
        self.users.load(Acquire) > 0
    }

    /// Stops counting a user. Returns whether it was the last, so that the descriptor is to be closed.
    pub fn release(&self) -> bool {
        // AcqRel: pairs with itself, so that every use comes before the closing.
        self.users.fetch_update(AcqRel, Relaxed, |users| users.checked_sub(1)) == Ok(1)
    }

    /// Gives it to the waiter at this address, unless another has it.
    pub fn take(&self, waiter: usize) -> Option<Taken> {
        // Acquire: pairs with `give_back`, so that the last waiter's draining is over.
        match self.is_live().then(|| self.waiter.compare_exchange(0, waiter, Acquire, Relaxed))? {
            Ok(_) => Some(Taken::Now),
            Err(holder) => (holder == waiter).then_some(Taken::Already),
        }
    }

    /// Undoes [`take`](Self::take).
    pub fn give_back(&self) {
        // Release: pairs with `take`.
        self.waiter.store(0, Release);
    }

    /// Whether any waiter has it.
    pub fn is_taken(&self) -> bool {
        self.waiter.load(Relaxed) != 0
    }

    /// Reads its wake-ups, which only the waiter that has it may do. Returns whether `on_key` was told of every
    /// connection that needs a look.
    pub fn drain(&self, kernel: &impl Kernel, mut on_key: impl FnMut(u32)) -> bool {
        let mut room = [[0; 4]; CROWD];
        // A peer that keeps writing is not followed for ever.
        for round in 0..4 {
            let Ok(size) = kernel.recv(self.fd(), room.as_flattened_mut(), 0) else { return round == 0 };
            room[..size / 4]
                .iter()
                .map(|&key| u32::from_ne_bytes(key))
                .filter(|&key| key != NO_KEY)
                .for_each(&mut on_key);
            if size == 0 {
                self.note_hung_up();
            }
            if size < size_of_val(&room) {
                return round == 0 && size > 0;
            }
        }
        false
    }
}
