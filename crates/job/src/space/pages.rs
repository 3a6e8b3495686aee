//! This node's copies of the pages.
//!
//! ```text
//!            read: fetch                write: twin
//!   stale ---------------> clean ------------------------> dirty
//!         <---------------       <------------------------
//!          a write notice          release: send the diff
//! ```
//!
//! A page is never stale at its home, which writes the master copy and so needs neither twin nor diff. Any other copy
//! that is not stale holds at least the newest version of which this node has a notice.
//!
//! A fault does not say whether it was a write, so each takes its page one step to the right. All of this runs on plain
//! threads: a fiber that parked in here would keep the pager from a sibling's fault.

use std::collections::VecDeque;
use std::io::{ErrorKind, Result};
use std::ops::Range;
use std::slice;

use libc::{PROT_NONE, PROT_READ, PROT_WRITE};
use tollfree_sys::page_size;

use super::diff;
use super::homes::Homes;
use super::manager::DIFFS;
use super::notices::{self, Notices};
use super::view::View;
use crate::words;

/// The most bytes that one fault fetches or twins, on the guess that the program goes on through memory.
const AHEAD: usize = 128 << 10;
/// Diffs go in messages of about this size, of which this many may be unanswered.
const BATCH: usize = 96 << 10;
const UNANSWERED: usize = 8;

/// A page is clean if it has neither of the first two.
const STALE: u8 = 1;
const DIRTY: u8 = 2;
/// It is inaccessible, whatever its state, because the kernel ran out of mappings.
const HIDDEN: u8 = 4;

/// What shared virtual memory has cost one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Paging {
    /// Faults that fetched pages.
    pub read_faults: u64,
    /// Faults that made pages writable.
    pub write_faults: u64,
    /// The bytes of the pages that it fetched from their homes.
    pub fetched_bytes: u64,
    /// The bytes of the diffs that it sent there.
    pub diff_bytes: u64,
}

pub struct Pages {
    view: View,
    states: Vec<u8>,
    /// Each with where its twin starts, unless this is its home.
    dirty: Vec<(usize, Option<usize>)>,
    twins: Vec<u8>,
    pub notices: Notices,
    /// For each manager: the cursor up to which it has this node's notices, and this node has its.
    pub told: Vec<u64>,
    pub heard: Vec<u64>,
    pub paging: Paging,
}

impl Pages {
    /// Every page starts as zeros, on every node. A node that is alone needs no faults.
    pub fn new(view: View, count: usize, nodes: usize) -> Result<Self> {
        if nodes > 1 {
            view.protect(0..count, PROT_READ)?;
        }
        let (dirty, twins, notices, paging) = Default::default();
        Ok(Self {
            view,
            states: vec![0; count],
            dirty,
            twins,
            notices,
            told: vec![0; nodes],
            heard: vec![0; nodes],
            paging,
        })
    }

    /// Gives pages that share a state the protection that goes with it.
    fn protect(&mut self, pages: Range<usize>) -> Result<()> {
        let protection = match self.states[pages.start] & !HIDDEN {
            STALE => PROT_NONE,
            DIRTY => PROT_READ | PROT_WRITE,
            _ => PROT_READ,
        };
        if let Err(error) = self.view.protect(pages.clone(), protection) {
            if error.kind() != ErrorKind::OutOfMemory {
                return Err(error);
            }
            // Each run of equal protections is a mapping, and `vm.max_map_count` is used up. This makes one of them all.
            self.view.protect(0..self.states.len(), PROT_NONE)?;
            self.states.iter_mut().for_each(|state| *state |= HIDDEN);
            self.view.protect(pages.clone(), protection)?;
        }
        self.states[pages].iter_mut().for_each(|state| *state &= !HIDDEN);
        Ok(())
    }

    /// Puts pages into a state.
    fn set(&mut self, mut pages: Vec<usize>, state: u8) -> Result<()> {
        pages.sort_unstable();
        pages.iter().for_each(|&page| self.states[page] = state);
        pages.chunk_by(|page, next| page + 1 == *next).try_for_each(|run| self.protect(run[0]..run[0] + run.len()))
    }

    pub fn on_fault(&mut self, homes: &Homes, page: usize) -> Result<()> {
        let ((home, block), state) = (homes.of(page), self.states[page]);
        if state == HIDDEN || state & DIRTY != 0 {
            return self.protect(page..page + 1);
        }
        // It goes as far ahead as the pages just before have already come.
        let (is_stale, most) = (state & STALE != 0, (AHEAD / page_size()).max(1));
        let has_come = |state: &&u8| if is_stale { **state & STALE == 0 } else { **state & DIRTY != 0 };
        let ahead = self.states[block.start..page].iter().rev().take(most).take_while(has_come).count().max(1);
        let run = page..page + self.states[page..block.end].iter().take(ahead).take_while(|&&it| it == state).count();
        let memory = homes.manager.memory().skip(page * page_size()).take(run.len() * page_size());
        if is_stale {
            // SAFETY: the program cannot reach stale pages, and other nodes read only this one's own.
            let buffer = unsafe { slice::from_raw_parts_mut(memory.as_ptr(), memory.size()) };
            homes.peers[home].memory.fetch(page * page_size(), buffer).map_err(|error| homes.blame(home, error))?;
            self.paging.read_faults += 1;
            self.paging.fetched_bytes += memory.size() as u64;
        } else {
            let twins = (home != homes.place).then(|| {
                // SAFETY: the program cannot write clean pages, and other nodes' diffs go only to this one's own.
                self.twins.extend(unsafe { slice::from_raw_parts(memory.as_ptr(), memory.size()) });
                self.twins.len() - memory.size()
            });
            self.dirty.extend(run.clone().map(|it| (it, twins.map(|start| start + (it - page) * page_size()))));
            self.paging.write_faults += 1;
        }
        self.states[run.clone()].fill(if is_stale { 0 } else { DIRTY });
        self.protect(run)
    }

    /// Brings every write to its page's home, and makes a notice of it.
    pub fn flush(&mut self, homes: &Homes) -> Result<()> {
        let (mut dirty, twins) = (std::mem::take(&mut self.dirty), std::mem::take(&mut self.twins));
        dirty.sort_unstable_by_key(|&(page, _)| (homes.of(page).0, page));
        // First, so that a write by another thread is either in the diff or faults again.
        self.set(dirty.iter().map(|&(page, _)| page).collect(), 0)?;
        let (mut calls, mut outdated) = (VecDeque::new(), Vec::new());
        let (mut batch, mut pages) = (Vec::new(), Vec::new());
        for (index, &(page, twin)) in dirty.iter().enumerate() {
            let (home, next_home) = (homes.of(page).0, dirty.get(index + 1).map(|&(next, _)| homes.of(next).0));
            match twin {
                Some(twin) => pages.extend(add_diff(homes, page, &twins[twin..], &mut batch).then_some(page)),
                None => _ = self.notices.learn(page as u64, homes.manager.next_version(page as u64), None),
            }
            if batch.len() >= BATCH || (!batch.is_empty() && next_home != Some(home)) {
                self.paging.diff_bytes += batch.len() as u64;
                calls.push_back((home, homes.start(home, [DIFFS, 0, 0, 0], &batch)?, std::mem::take(&mut pages)));
                batch.clear();
            }
            while calls.len() > if next_home.is_some() { UNANSWERED } else { 0 }
                && let Some((home, call, pages)) = calls.pop_front()
            {
                let mut versions = &homes.finish(home, call)?[..];
                for page in pages {
                    let [version] = words::take(&mut versions)?;
                    // A version in between is another node's, whose notice will be no news after this one.
                    outdated.extend((version != self.notices.version(page as u64) + 1).then_some(page));
                    self.notices.learn(page as u64, version, None);
                }
            }
        }
        self.set(outdated, STALE)
    }

    /// Takes a manager's notices, and invalidates the copies that they outdate.
    pub fn invalidate(&mut self, homes: &Homes, manager: usize, news: &[u8]) -> Result<()> {
        let state_of = |page: u64| self.states.get(page as usize).copied().ok_or_else(words::garbage);
        if notices::read(news).try_fold(0, |all, [page, _]| state_of(page).map(|state| all | state))? & DIRTY != 0 {
            self.flush(homes)?;
        }
        let is_outdated = |&[page, version]: &[u64; 2]| {
            self.notices.learn(page, version, Some(manager)) && homes.of(page as usize).0 != homes.place
        };
        let outdated = notices::read(news).filter(is_outdated).map(|[page, _]| page as usize).collect();
        self.set(outdated, STALE)
    }
}

/// Appends a page's diff to a request, and returns whether it has one.
fn add_diff(homes: &Homes, page: usize, twin: &[u8], batch: &mut Vec<u8>) -> bool {
    let (start, memory) = (batch.len(), homes.manager.memory().skip(page * page_size()));
    words::put(batch, &[page as u64, 0]);
    // SAFETY: the page is clean again, so the program cannot write it, and it is not this node's own.
    diff::encode(unsafe { slice::from_raw_parts(memory.as_ptr(), page_size()) }, twin, batch);
    let len = batch.len() - start - 16;
    batch[start + 8..][..8].copy_from_slice(&(len as u64).to_le_bytes());
    batch.truncate(if len == 0 { start } else { batch.len() });
    len > 0
}
