//! A ring has one user, so a `fork` sends every stream that exists back to the kernel.
//!
//! Those that are linked go at once, with their unread bytes. The rest notice the count at their next call, before a ring
//! could carry anything. `posix_spawn`, which starts most commands, runs no handler and disturbs nothing.

#![allow(unsafe_code)] // It registers a handler with libc.

use std::cell::RefCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};

use tollfree_mem::clock;
use tollfree_observe::Reason;
use tollfree_socket::MOMENT;

use super::connection::Connection;
use crate::net::promotion;

type List = Vec<Weak<Connection>>;

/// Goes up before and after each fork, so that a stream that is made in between is not missed.
static FORKS: AtomicU32 = AtomicU32::new(0);
static LINKED: Mutex<List> = Mutex::new(Vec::new());

thread_local! {
    /// The list's lock, from one handler to the next, so that the child does not find it taken.
    static HELD: RefCell<Option<(MutexGuard<'static, List>, MutexGuard<'static, slab::Slab<()>>)>> = const { RefCell::new(None) };
}

/// Call this before the first stream is made.
pub fn watch_for_forks() {
    static REGISTER: Once = Once::new();
    // SAFETY: the handlers are ordinary functions, and the child's takes no lock.
    REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(Some(prepare), Some(finish), Some(finish)) });
}

/// A number that differs after each fork.
#[inline]
pub fn count() -> u32 {
    // SeqCst: pairs with `prepare`. A stream that it does not find among the linked sees the new count.
    FORKS.load(SeqCst)
}

fn linked() -> MutexGuard<'static, List> {
    tollfree_fiber::lock(&LINKED)
}

pub fn enlist(connection: &Arc<Connection>) {
    let mut linked = linked();
    if linked.len() == linked.capacity() {
        linked.retain(|connection| connection.strong_count() > 0);
    }
    linked.push(Arc::downgrade(connection));
}

extern "C" fn prepare() {
    // SeqCst, here and in `finish`: pairs with `count`.
    FORKS.fetch_add(1, SeqCst);
    // The list stays as it is, so that a second thread's `fork` waits for the same streams.
    let streams: Vec<_> = linked().iter().filter_map(Weak::upgrade).filter(|stream| !stream.is_settled()).collect();
    // Every peer is asked before any is waited for.
    streams.iter().for_each(|stream| stream.lock_any().begin_hand_back(Reason::Shared));
    let deadline = clock::now() + MOMENT;
    streams.into_iter().for_each(|stream| stream.lock_any().finish_hand_back(deadline));
    let _ = HELD.try_with(|held| held.replace(Some((linked(), tollfree_fiber::lock(&promotion::ROWS)))));
}

extern "C" fn finish() {
    FORKS.fetch_add(1, SeqCst);
    let _ = HELD.try_with(RefCell::take);
}
