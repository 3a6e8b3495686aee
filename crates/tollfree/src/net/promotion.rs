//! What all of this process's mapped sockets share: the settings, the switches and the counters.

use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use slab::Slab;
use tollfree_fiber::lock;
use tollfree_observe::{Record, Sockets, own};
pub(crate) use tollfree_runtime::settings;

static WANTED: AtomicBool = AtomicBool::new(true);

/// Sets whether the streams that are connected or accepted from now on may move to shared memory. By default they may.
///
/// A busy stream moves there if its peer is on this host and is either a stream of this crate or a program under
/// `tollfree run`. The variables that `tollfree run` reads apply here too, and `TOLLFREE_OFF=1` overrides this.
pub fn set_promotion(allowed: bool) {
    // Relaxed, here and below: it orders nothing.
    WANTED.store(allowed, Relaxed);
}

pub(crate) fn is_allowed() -> bool {
    WANTED.load(Relaxed) && !settings().off
}

/// Which rows of the page are taken. A `fork` holds this lock, so that the child does not find it taken.
pub(super) static ROWS: Mutex<Slab<()>> = Mutex::new(Slab::new());

/// Makes the page, so that a server can be switched before its first connection.
pub(crate) fn publish() {
    if is_allowed() {
        super::mapped::watch_for_forks();
        let _rows = lock(&ROWS);
        tollfree_runtime::counters_page();
    }
}

/// A connection's row of counters, until it is dropped.
pub(crate) struct Row {
    /// The address of the page that it is in.
    page: usize,
    index: usize,
}

impl Row {
    pub fn new() -> Self {
        super::mapped::watch_for_forks();
        let mut rows = lock(&ROWS);
        let page = tollfree_runtime::counters_page().map_or(0, |page| ptr::from_ref(page).addr());
        Self { page, index: rows.insert(()) }
    }

    /// The page, unless the row is in the parent's.
    fn page(&self) -> Option<&'static Sockets> {
        own::page().filter(|&page| ptr::from_ref(page).addr() == self.page)
    }

    pub fn record(&self) -> Option<&'static Record> {
        self.page()?.record(self.index)
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        let mut rows = lock(&ROWS);
        self.page().zip(self.record()).inspect(|(page, record)| page.retire(record));
        rows.remove(self.index);
    }
}
