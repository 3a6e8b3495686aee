//! What all of this process's mapped sockets share: the settings, the switches and the counters.

#![allow(unsafe_code)] // The board is replaced after `fork`, which no lock survives.

use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use slab::Slab;
use tollfree_fiber::lock;
use tollfree_observe::{Page, Record, Sockets, Switches};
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

/// The process's page, and which of its rows are taken.
struct Board {
    page: Option<(Page<Sockets>, OwnedFd)>,
    rows: Mutex<Slab<()>>,
}

// AcqRel and Acquire: these pair with each other, and publish the board. One that was published is never freed.
static BOARD: AtomicPtr<Board> = AtomicPtr::new(ptr::null_mut());

#[inline]
fn board() -> &'static Board {
    // SAFETY: see `BOARD`.
    unsafe { BOARD.load(Acquire).as_ref() }.unwrap_or_else(make_board)
}

/// A process that cannot make the page goes without.
#[cold]
fn make_board() -> &'static Board {
    super::mapped::watch_for_forks();
    let page = Page::<Sockets>::create().ok().inspect(|(page, _)| page.switches.set_spin(settings().spin));
    let made = Box::into_raw(Box::new(Board { page, rows: Mutex::default() }));
    if BOARD.compare_exchange(ptr::null_mut(), made, AcqRel, Acquire).is_err() {
        // SAFETY: another thread was first, so nobody else has seen this one.
        drop(unsafe { Box::from_raw(made) });
    }
    tollfree_runtime::follow_spin_switch(|| self::page().map_or(settings().spin, |page| page.switches.may_spin()));
    board()
}

/// Leaves the parent's page to the parent. Call it only in a forked child, before anything else.
pub(crate) fn forked() {
    // SAFETY: see `BOARD`. The board is never dropped, so this is the one close of its descriptor.
    if let Some(Board { page: Some((_, file)), .. }) = unsafe { BOARD.swap(ptr::null_mut(), AcqRel).as_ref() } {
        // SAFETY: as above.
        unsafe { rustix::io::close(file.as_raw_fd()) };
    }
}

/// Makes the page, so that a server can be switched before its first connection.
pub(crate) fn publish() {
    if is_allowed() {
        board();
    }
}

#[inline]
pub(crate) fn page() -> Option<&'static Sockets> {
    board().page.as_ref().map(|(page, _)| &**page)
}

#[inline]
pub(crate) fn switches() -> &'static Switches {
    static UNREACHABLE: Switches = Switches::new();
    page().map_or(&UNREACHABLE, |page| &page.switches)
}

/// A connection's row of counters, until it is dropped.
pub(crate) struct Row(&'static Board, usize);

impl Row {
    pub fn new() -> Self {
        let board = board();
        let take = |_| lock(&board.rows).insert(());
        Self(board, board.page.as_ref().map_or(0, take))
    }

    /// The row, unless it is the parent's.
    pub fn record(&self) -> Option<&'static Record> {
        self.0.page.as_ref().filter(|_| ptr::eq(self.0, BOARD.load(Acquire)))?.0.record(self.1)
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        if let Some(((page, _), record)) = self.0.page.as_ref().zip(self.record()) {
            let mut rows = lock(&self.0.rows);
            page.retire(record);
            rows.remove(self.1);
        }
    }
}
