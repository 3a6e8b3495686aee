//! Shared virtual memory, under home-based lazy release consistency.
//!
//! Each page has a **home** node, which keeps its master copy in a region that the others fetch from. A node that
//! writes another's page first makes a **twin** of it.
//!
//! - A **release** (an unlock, or arriving at a barrier) sends each home the `diff` between page and twin. The home
//!   numbers the page's new version. The node then tells the lock's `manager` of all versions that it knows of.
//! - An **acquire** (a lock, or leaving a barrier) gets the manager's `notices`, and invalidates the `pages` that they
//!   outdate. Nothing is fetched until the program touches it.
//!
//! So notices follow the chains of releases and acquires, and reach no node that has not synchronised. Each crosses
//! between a node and a manager at most once.

#![allow(unsafe_code)] // It maps memory, and handles faults in it.

mod diff;
mod homes;
mod manager;
mod notices;
pub mod pages;
mod view;

use std::io::{Error, ErrorKind, Result};
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use tollfree_fiber::{lock, shielded, sync};
use tollfree_rma::paged::{self, RANGE_SIZE, RANGES};
use tollfree_rma::rpc::Client;
use tollfree_rma::{Access, Import, Region, port};
use tollfree_sys::page_size;

use crate::cause::{Cause, invalid};
use crate::service::{self, HANDLER};
use crate::team::Team;
use crate::team::reduction::Reduction;
use crate::words;
use homes::{Homes, Peer};
use manager::{ASK, BARRIER, BREAK, CLOSE, LOCK, Manager, TELL, UNLOCK, WITHDRAW};
use pages::{Pages, Paging};
use view::{Pager, View};

/// Memory that a team's nodes share, at the same addresses on each. Any number of threads and fibers can use it.
///
/// A write is seen by another node once the writer has unlocked a lock that the other then takes, or both have passed a
/// barrier. A program without data races therefore computes what it would on threads. Nodes may write different bytes
/// of one page at once. Atomic instructions order nothing between nodes.
///
/// End with [`close`](Self::close). If a node dies, or drops the space without that, every lock and barrier fails from
/// then on with an error that names it. A node that then touches a page that it cannot get prints that, and exits with
/// status 1.
pub struct Space {
    // It goes before the pages do.
    _pager: Pager,
    pages: Arc<Mutex<Pages>>,
    homes: Arc<Homes>,
    team: Team,
    start: usize,
    lens: Vec<usize>,
    /// Relaxed: each need only be unique.
    tickets: AtomicU64,
    /// How many this node has passed.
    barriers: sync::Mutex<u64>,
    is_closed: bool,
}

/// A lock of a [`Space`], which is held until this is dropped.
#[must_use = "dropping it unlocks"]
pub struct LockGuard<'a> {
    space: &'a Space,
    number: u64,
    /// `None` once it is unlocked.
    ticket: Option<u64>,
}

impl Space {
    /// A collective that makes parts of these lengths in bytes, all zeros. Each starts on a page.
    ///
    /// Each part is cut into a block for each node, which is the home of those pages. A node's own block is the
    /// cheapest for it to use.
    ///
    /// # Errors
    ///
    /// Those of a collective. `InvalidInput` if the nodes' lengths differ, or are not from one byte to 256 GiB in all.
    pub fn new(team: &Team, lens: &[usize]) -> Result<Self> {
        let shape = [page_size()].iter().chain(lens).map(|&len| len as u64).collect::<Vec<_>>();
        let shape = port::hash(&words::pack(&shape));
        let mut agreed =
            [shape, !shape, paged::IN_USE.load(Relaxed), if team.place() == 0 { port::random() } else { 0 }];
        team.all_reduce(&mut agreed, Reduction::Or)?;
        let [shapes, inverses, in_use, id] = agreed;
        if shapes & inverses != 0 {
            return Err(invalid("the nodes asked for spaces with different lengths, or their pages differ in size"));
        }
        let (range, id) = (in_use.trailing_ones() as usize, id | HANDLER);
        let prepared = Self::prepare(team, lens, range, id);
        let mut failed = [if prepared.is_ok() { 0 } else { team.node.rank.node as u64 + 1 }];
        let made = team.all_reduce(&mut failed, Reduction::Max).and(prepared).and_then(|(view, homes)| match failed {
            [0] => Self::connect(team, lens, (range, view), homes),
            [node] => {
                Err(Cause::new(ErrorKind::Other, node as usize - 1, "could not make its part of the space").into())
            }
        });
        // Nobody uses the space unless all have it.
        let mut failed = [if made.is_ok() { 0 } else { team.node.rank.node as u64 + 1 }];
        let made = team.all_reduce(&mut failed, Reduction::Max).and(made).and_then(|space| match failed {
            [0] => Ok(space),
            [node] => {
                Err(Cause::new(ErrorKind::Other, node as usize - 1, "could not reach the other nodes' pages").into())
            }
        });
        made.inspect_err(|_| drop(lock(&team.handlers.by_word).remove(&id)))
    }

    /// Makes this node's memory, and offers it.
    fn prepare(team: &Team, lens: &[usize], range: usize, id: u64) -> Result<(View, Homes)> {
        let (mut parts, mut end) = (Vec::new(), 0_usize);
        for len in lens {
            parts.push(end..end.saturating_add(len.div_ceil(page_size())));
            end = parts[parts.len() - 1].end;
        }
        if !(1..=RANGE_SIZE / page_size()).contains(&end) {
            return Err(invalid(format!("a space has from 1 to {RANGE_SIZE} bytes in all, and not parts of {lens:?}")));
        }
        if range == RANGES {
            return Err(Error::new(ErrorKind::QuotaExceeded, format!("the nodes have {RANGES} spaces already")));
        }
        let region = Region::new(end * page_size(), Access::Read)?;
        region.export(&team.node.name_at(team.node.rank.node, &format!("{id:x}")))?;
        let (view, manager) = (View::map(&region, range)?, Arc::new(Manager::new(team.nodes().to_vec(), region)));
        lock(&team.handlers.by_word).insert(id, manager.clone());
        Ok((view, Homes { id, place: team.place(), manager, parts, peers: Vec::new() }))
    }

    fn connect(team: &Team, lens: &[usize], (range, view): (usize, View), mut homes: Homes) -> Result<Self> {
        for &node in team.nodes() {
            let [manager, memory] =
                [service::NAME, &format!("{:x}", homes.id)].map(|name| team.node.address(node, name));
            let (manager, memory) = (manager?, Import::open(&memory?)?);
            homes.peers.push(Peer {
                memory,
                for_pages: Client::connect(&manager)?,
                for_waits: Client::connect(&manager)?,
            });
        }
        let (len, start) = (homes.manager.region.len(), view.start.expose_provenance());
        let pages = Arc::new(Mutex::new(Pages::new(view, len / page_size(), team.nodes().len())?));
        let homes = Arc::new(homes);
        let shared = (pages.clone(), homes.clone());
        let _pager = Pager::start(range, len, move |page| lock(&shared.0).on_fault(&shared.1, page))?;
        let (team, lens, (tickets, barriers)) = (team.clone(), lens.to_vec(), Default::default());
        Ok(Self { _pager, pages, homes, team, start, lens, tickets, barriers, is_closed: false })
    }

    /// A part's bytes, which stay at this address until the space is dropped.
    ///
    /// The kernel cannot fetch a page, so a system call that is given these bytes may fail with `EFAULT`: copy them.
    /// The job's messages and collectives do take them.
    ///
    /// # Panics
    ///
    /// If there is no such part.
    pub fn part(&self, index: usize) -> *mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.start + self.homes.parts[index].start * page_size());
        ptr::slice_from_raw_parts_mut(start, self.lens[index])
    }

    /// Waits for the lock with this number, which may be any, and acquires. Waiters get it in the order in which they
    /// came. It keeps out this node's other threads and fibers too.
    pub fn lock(&self, number: u64) -> Result<LockGuard<'_>> {
        let (manager, ticket) = (self.manager_of(number), self.tickets.fetch_add(1, Relaxed));
        let withdraw = || self.check().and_then(|()| self.homes.call(manager, [WITHDRAW, number, ticket, 0], &[]));
        self.acquire(manager, [LOCK, number, ticket]).inspect_err(|_| drop(shielded(withdraw)))?;
        Ok(LockGuard { space: self, number, ticket: Some(ticket) })
    }

    /// Releases, waits until every node has called this, and acquires. One thread or fiber of each node calls it.
    ///
    /// After a deadline the node still counts as having arrived, and its next call waits at the same barrier.
    pub fn barrier(&self) -> Result<()> {
        let mut passed = self.barriers.lock();
        self.release(0, None)?;
        self.acquire(0, [BARRIER, *passed, 0]).map(|()| *passed += 1)
    }

    /// Waits until every node has called this, since until then they may need this node's pages, and unmaps the space.
    pub fn close(mut self) -> Result<()> {
        self.check()?;
        self.homes.call(0, [CLOSE, 0, 0, u64::MAX], &[])?;
        self.is_closed = true;
        Ok(())
    }

    /// What it has cost this node so far.
    pub fn paging(&self) -> Paging {
        self.with_pages(|pages| pages.paging)
    }

    fn manager_of(&self, lock: u64) -> usize {
        (lock % self.team.nodes().len() as u64) as usize
    }

    fn check(&self) -> Result<()> {
        self.team.node.port.check()?;
        self.homes.manager.broken().map_or(Ok(()), |cause| Err(cause.into()))
    }

    fn with_pages<T: Send>(&self, work: impl FnOnce(&mut Pages) -> T + Send) -> T {
        let pages = &self.pages;
        tollfree_runtime::blocking(|| shielded(|| work(&mut lock(pages))))
    }

    /// Tells a manager of every write that this node has made or heard of. The last message is `unlock`, if any.
    fn release(&self, manager: usize, unlock: Option<[u64; 4]>) -> Result<()> {
        self.check()?;
        let homes = &*self.homes;
        self.with_pages(|pages| {
            pages.flush(homes).map_err(|error| homes.blame(homes.place, error))?;
            loop {
                let (news, cursor, has_more) = pages.notices.since(pages.told[manager], manager);
                let head = unlock.filter(|_| !has_more).or((!news.is_empty()).then_some([TELL, 0, 0, 0]));
                head.map(|head| homes.call(manager, head, &news)).transpose()?;
                pages.told[manager] = cursor;
                if !has_more {
                    return Ok(());
                }
            }
        })
    }

    /// Waits for a manager's answer, and takes its notices.
    fn acquire(&self, manager: usize, [mut call, number, ticket]: [u64; 3]) -> Result<()> {
        self.check()?;
        let (homes, mut cursor) = (&*self.homes, self.with_pages(|pages| pages.heard[manager]));
        loop {
            let mut news = &homes.call(manager, [call, number, ticket, cursor], &[])?[..];
            let [next, has_more] = words::take(&mut news)?;
            if next != cursor {
                let take = |pages: &mut Pages| {
                    pages.heard[manager] = next.max(pages.heard[manager]);
                    pages.invalidate(homes, manager, news).map_err(|error| homes.blame(homes.place, error))
                };
                self.with_pages(take)?;
            }
            if has_more == 0 {
                return Ok(());
            }
            (call, cursor) = (ASK, next);
        }
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        if self.team.node.port.check().is_err() {
            return;
        }
        if !self.is_closed {
            let own = Cause::new(
                ErrorKind::ConnectionReset,
                self.team.node.rank.node,
                "dropped the space without closing it",
            );
            let (homes, cause) = (&self.homes, self.homes.manager.break_with(own).encode());
            let tell = |place| Some((place, homes.start(place, [BREAK, 0, 0, 0], &cause).ok()?));
            shielded(|| {
                let calls: Vec<_> = (0..homes.peers.len()).filter_map(tell).collect();
                calls.into_iter().for_each(|(place, call)| drop(homes.finish(place, call)));
            });
        }
        lock(&self.team.handlers.by_word).remove(&self.homes.id);
    }
}

impl LockGuard<'_> {
    /// Releases and unlocks, as dropping it does, and says whether that succeeded.
    pub fn unlock(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        let Self { space, number, .. } = *self;
        self.ticket
            .take()
            .map_or(Ok(()), |ticket| space.release(space.manager_of(number), Some([UNLOCK, number, ticket, 0])))
    }
}

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        // It fails only if the space is broken, which the next lock or barrier reports.
        let _ = self.release();
    }
}
