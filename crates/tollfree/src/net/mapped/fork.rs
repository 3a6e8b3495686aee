//! A ring has one user, so a `fork` sends every stream that exists back to the kernel.
//!
//! Those that are linked go at once, with their unread bytes. The rest notice the count at their next call, before a ring
//! could carry anything. `posix_spawn`, which starts most commands, runs no handler and disturbs nothing.

#![allow(unsafe_code)] // It registers a handler with libc.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Once, PoisonError, Weak};

use tollfree_observe::Reason;

use super::connection::Connection;

static FORKS: AtomicU32 = AtomicU32::new(0);
static LINKED: Mutex<Vec<Weak<Connection>>> = Mutex::new(Vec::new());

/// How many times this process and its ancestors have forked since the first stream was made.
#[inline]
pub fn count() -> u32 {
    static REGISTER: Once = Once::new();
    // SAFETY: the handler is an ordinary function, and runs before the process is copied.
    REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(Some(prepare), None, None) });
    // SeqCst: pairs with `prepare`. A stream that it does not find among the linked sees the new count.
    FORKS.load(SeqCst)
}

pub fn enlist(connection: &Arc<Connection>) {
    let mut linked = LINKED.lock().unwrap_or_else(PoisonError::into_inner);
    if linked.len() == linked.capacity() {
        linked.retain(|connection| connection.strong_count() > 0);
    }
    linked.push(Arc::downgrade(connection));
}

extern "C" fn prepare() {
    FORKS.fetch_add(1, SeqCst);
    // The list stays as it is, so that a second thread's `fork` waits for the same streams.
    let linked: Vec<_> =
        LINKED.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect();
    for connection in linked.iter().filter(|connection| !connection.is_settled()) {
        connection.lock_any().hand_back(Reason::Shared);
    }
}
