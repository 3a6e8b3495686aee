//! A group's page: what `tollfree stat` and `trace` read of it, and what `tollfree ctl` changes.
//!
//! A client brings its row up to date once in each round, and takes in changes then, so a call costs no more for it.

use std::cell::{Cell, OnceCell};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;

use rustix::thread::gettid;
use tollfree_fiber::Scheduler;
use tollfree_observe::Page;
use tollfree_observe::group::{self, Group, HOG, Place};
use tollfree_observe::trace::Kind;
use tollfree_sys::clock::{self, Nanos};

use crate::counters::ClientCounts;
use crate::layout::{Layout, SharedPool};
use crate::pool::CallSet;
use crate::pool_row::PoolRow;
use crate::stall;
use crate::wait::Wait;

/// A call's bits in a pool's row: that of its set, and its own.
fn page_bits(call: CallSet) -> u32 {
    let is_blocking = call == CallSet::Blocking;
    let own = if is_blocking { 0 } else { 1 << (group::SETS.len() + call as usize) };
    own | u32::from(call.is_net()) | u32::from(call.is_file()) << 1 | u32::from(is_blocking) << 2
}

/// A page that others can find until it is dropped.
pub struct GroupPage {
    page: Arc<Page<Group>>,
    _file: OwnedFd,
}

impl GroupPage {
    /// A group that cannot make its page runs without one. Every access to a setting is relaxed: `publish` and
    /// `announce_change` order them.
    pub fn new(name: &str, clients: usize, layout: &Layout) -> Option<Self> {
        let (page, _file) = Page::<Group>::create().ok()?;
        let page = Arc::new(page);
        let routed = |pool| CallSet::ALL.into_iter().filter(move |&set| layout.routes[set as usize] == pool);
        let calls = |pool| routed(pool).fold(0, |bits, set| bits | page_bits(set));
        page.name.set(name);
        page.pools[0].set_place(if layout.try_uring { Place::Ring } else { Place::Epoll });
        page.pools[0].calls.store(calls(None), Relaxed);
        page.pools[0].set_wait(layout.inline_wait.to_page());
        for (index, ((shared, wait), row)) in layout.pools.iter().zip(&page.pools[1..]).enumerate() {
            row.calls.store(calls(Some(index)), Relaxed);
            row.set_wait(wait.to_page());
            row.set_place(if matches!(shared, SharedPool::Poller(_)) { Place::Polled } else { Place::Threads });
            match shared {
                SharedPool::Poller(poller) => row.set_cpus(poller.cpu.as_slice()),
                SharedPool::Threads(threads, pool) => {
                    row.set_cpus(pool.cpus.as_deref().unwrap_or_default());
                    row.nice.store(pool.nice.or(rustix::process::getpriority_process(None).ok()).unwrap_or(0), Relaxed);
                    threads.attach_row(PoolRow::new(page.clone(), index + 1));
                }
            }
        }
        page.publish(clients);
        Some(Self { page, _file: _file.into() })
    }

    /// The row of the client with this index. The caller is that client's thread. Only one at a time may add a row.
    pub fn client_row(&self, index: usize, layout: &Layout, on_epoll: bool) -> Option<ClientRow> {
        let page = self.page.clone();
        if index >= page.clients().len() {
            page.publish(index + 1);
        }
        let row = page.clients().get(index)?;
        row.thread.set(gettid().as_raw_pid() as u64);
        tollfree_fiber::show_running(row);
        if on_epoll && layout.try_uring {
            page.pools[0].set_place(Place::Refused);
        }
        let mut rows = vec![0];
        for (index, (shared, _)) in (1..page.pools.len()).zip(&layout.pools) {
            if on_epoll && matches!(shared, SharedPool::Poller(_)) {
                page.pools[0].calls.fetch_or(page.pools[index].calls.swap(0, Relaxed), Relaxed);
            } else {
                rows.push(index);
            }
        }
        let waits = rows.into_iter().map(|row| (row, Cell::new(page.pools[row].wait()))).collect();
        Some(ClientRow { page, index, changes: Cell::new(0), began: Cell::new(0), waits, stalls: OnceCell::new() })
    }
}

/// One client's part of the page.
pub struct ClientRow {
    page: Arc<Page<Group>>,
    index: usize,
    changes: Cell<u32>,
    began: Cell<Nanos>,
    /// For the client's back end and then for each remote pool: its row, and the wait mode last seen there.
    waits: Vec<(usize, Cell<group::Wait>)>,
    stalls: OnceCell<Sender<()>>,
}

impl ClientRow {
    /// Call this before the fibers get their turns.
    #[inline]
    pub fn begin_round<'a>(&self, scheduler: &Scheduler, modes: impl Iterator<Item = &'a Cell<Wait>>) {
        self.began.set(clock::coarse_now());
        scheduler.tracer.follow(&self.page);
        if let Some(row) = self.row() {
            row.rounds.bump();
        }
        let changes = self.page.changes();
        if self.changes.get() != changes {
            self.changes.set(changes);
            self.apply_changes(modes);
        }
    }

    /// Call this after the fibers' turns.
    #[inline]
    pub fn end_round(&self, scheduler: &Scheduler, counts: &ClientCounts, has_uring: bool) {
        let Some(row) = self.row() else { return };
        let calls = counts.calls();
        match (calls.wrapping_sub(row.calls.get()), has_uring) {
            (0, _) => {}
            (size, false) => row.batches[0].set(row.batches[0].get().wrapping_add(size)),
            (size, true) => {
                row.count_batch(size);
                scheduler.tracer.note(Kind::Batch, size as u32);
            }
        }
        row.calls.set(calls);
        row.crossings.set(counts.syscalls());
        row.fibers.set(scheduler.living() as u64);
        row.rounds.bump();
        let took = clock::coarse_now() - self.began.get();
        if u128::from(took) >= HOG.as_nanos() {
            row.hogged.bump();
            row.longest_round.set(row.longest_round.get().max(took));
        }
    }

    /// Whether the next round will find new settings.
    #[inline]
    pub fn has_changes(&self) -> bool {
        self.page.changes() != self.changes.get()
    }

    /// Records that a seccomp filter has taken the client's io_uring away.
    pub fn note_refusal(&self) {
        self.page.pools[0].set_place(Place::Refused);
    }

    pub fn watch_for_stalls(&self) {
        self.stalls.get_or_init(|| stall::watch(self.page.clone(), self.index));
    }

    #[inline]
    fn row(&self) -> Option<&group::Client> {
        self.page.clients().get(self.index)
    }

    #[cold]
    fn apply_changes<'a>(&self, modes: impl Iterator<Item = &'a Cell<Wait>>) {
        for ((row, seen), mode) in self.waits.iter().zip(modes) {
            let wait = self.page.pools[*row].wait();
            if seen.replace(wait) != wait {
                mode.set(Wait::from_page(wait));
            }
        }
    }
}

impl Drop for ClientRow {
    /// An attached thread leaves while others can still read its row.
    fn drop(&mut self) {
        if let Some(row) = self.row() {
            row.running.set(0);
        }
    }
}
