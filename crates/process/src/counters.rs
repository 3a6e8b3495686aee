//! The descriptor of this process's page of counters, which is made when it first listens or uses a connection.

use tollfree_observe::trace::Kind;
use tollfree_observe::{Record, own};
use tollfree_sys::fd::Owned;

use crate::lock::Lock;
use crate::table::Entry;
use crate::{internal_fds, platform, thread};

/// It also keeps rows from being retired, and the tap's queue from being written, by two threads at once.
pub static FILE: Lock<Option<Owned>> = Lock::new(None);

/// Makes the page, so that a server can be found and switched before its first connection.
pub fn publish() {
    let mut file = FILE.lock();
    if !own::has_tried() {
        *file = own::create().and_then(|made| internal_fds::copy(made.raw(), Entry::VACANT));
        own::heed_lasting_switches(platform::settings().rendezvous.path());
    }
}

/// Gives the descriptor up. Counting goes on, but nobody can find it.
pub fn unpublish() {
    if let Some(file) = FILE.lock().take() {
        internal_fds::close(file);
    }
}

/// The row for the socket in this slot.
pub fn record(index: usize) -> Option<&'static Record> {
    publish();
    own::page()?.record(index)
}

pub fn retire(record: &Record) {
    let _file = FILE.lock();
    own::page().inspect(|page| page.retire(record));
}

/// Runs a sleep in the kernel between the events that show it. Call it outside a critical section.
#[inline(always)]
pub fn trace_sleep<T>(sleep: impl FnOnce() -> T) -> T {
    let note = |kind| {
        if own::is_traced() {
            thread::critical(|| own::trace(&thread::current().trace_ring, kind, 0, 0));
        }
    };
    note(Kind::Sleep);
    let outcome = sleep();
    note(Kind::Wake);
    outcome
}
