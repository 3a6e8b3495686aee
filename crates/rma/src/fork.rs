//! Keeps forked children from using their parent's handles, and from holding its sockets open.
//!
//! A death is a socket's hanging up, and a name is a listener. A child's copies would hide the one and keep the other,
//! so in a child each is replaced with a descriptor that leads nowhere.

#![allow(unsafe_code)] // Its fork handler replaces descriptors by number.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::{Error, ErrorKind, Result};
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

use tollfree_fiber::lock;
use tollfree_sys::fork::{self, Handlers, Outcome, Stage};

static SOCKETS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

/// How many forks lie between this process and the one that first used the library. Relaxed: it changes only in a new
/// child, which has one thread.
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The forking thread holds the lock across the fork.
    static HELD: Cell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { Cell::new(None) };
}

/// The process that made a handle. Unlike a process id, it is compared without a system call.
#[derive(Clone, Copy, Debug)]
pub struct Creator(u32);

impl Creator {
    pub fn current() -> Self {
        install_handlers();
        Self(GENERATION.load(Relaxed))
    }

    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }

    /// Fails in a forked child, whose copy of a ring's positions would garble its parent's.
    #[inline(always)]
    pub fn check(self) -> Result<()> {
        #[cold]
        fn inherited() -> Error {
            Error::new(ErrorKind::Unsupported, "a forked child cannot use its parent's handles: open new ones")
        }
        if self.is_current() { Ok(()) } else { Err(inherited()) }
    }
}

/// The owner of a socket that children do not inherit.
pub struct Uninherited<T: AsFd>(T);

impl<T: AsFd> Uninherited<T> {
    /// `'static` keeps the socket open even if this is leaked, so its number never comes to name another file.
    pub fn new(owner: T) -> Self
    where
        T: 'static,
    {
        install_handlers();
        lock(&SOCKETS).insert(owner.as_fd().as_raw_fd());
        Self(owner)
    }
}

impl<T: AsFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        lock(&SOCKETS).remove(&self.0.as_fd().as_raw_fd());
    }
}

impl<T: AsFd> Deref for Uninherited<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> AsFd for Uninherited<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn install_handlers() {
    fork::register_with_libc(Stage::MappedMemory, &Handlers { before, after });
}

fn before() {
    // It fails only in a thread that is ending. That fork's child then keeps its copies.
    let _ = HELD.try_with(|held| held.set(Some(lock(&SOCKETS))));
}

/// # Safety
///
/// The outcome must be the true one: only in a child may the sockets be replaced.
unsafe fn after(outcome: Outcome) {
    let sockets = HELD.try_with(Cell::take).unwrap_or_default();
    if outcome != Outcome::Child {
        return;
    }
    GENERATION.fetch_add(1, Relaxed);
    let Some(sockets) = sockets else { return };
    let Ok(nowhere) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) else { return };
    for &socket in sockets.iter() {
        // SAFETY: each is open and the library's, and stays open for its owner to close. The call goes through libc, so
        // that a preloaded library sees the number change.
        unsafe { libc::dup3(nowhere.as_raw_fd(), socket, libc::O_CLOEXEC) };
    }
}
