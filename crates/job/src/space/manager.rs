//! What a node does for the others, on its service thread: it is the home of some pages, and manages some locks. The
//! team's first node also manages the barrier.
//!
//! ```text
//!   request: | space | call | the caller's place | lock or barrier | ticket | the caller's cursor | body |
//!   reply:   | 0 | body |   or   | 1 | why the space is broken |
//! ```

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{ErrorKind, Result};
use std::sync::Mutex;

use tollfree_fiber::lock;
use tollfree_rma::Region;
use tollfree_rma::rpc::Request;
use tollfree_shm::window::Window;
use tollfree_sys::page_size;

use super::diff;
use super::notices::{self, Notices};
use crate::cause::Cause;
use crate::service::Handler;
use crate::words;

/// Each page's number, the length of its diff, and the diff. The reply has each page's new version.
pub const DIFFS: u64 = 0;
/// Why the space is broken.
pub const BREAK: u64 = 1;
/// The body of the rest is notices.
pub const TELL: u64 = 2;
/// Both give up the lock, or the place in its queue, that has this ticket.
pub const UNLOCK: u64 = 3;
pub const WITHDRAW: u64 = 4;
/// The reply to the rest has a cursor, whether there are more notices, and notices.
pub const ASK: u64 = 5;
pub const LOCK: u64 = 6;
pub const BARRIER: u64 = 7;
pub const CLOSE: u64 = 8;

pub struct Manager {
    pub nodes: Vec<usize>,
    /// The master copies of this node's pages, and its cached copies of the others'.
    pub region: Region,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Of this node's pages. A version is given out only once its bytes are in the page.
    versions: HashMap<u64, u64>,
    /// All that has been released here.
    notices: Notices,
    /// The first in each queue holds the lock.
    locks: HashMap<u64, VecDeque<Waiter>>,
    /// How many barriers have been passed, and who is at the next, by place.
    barriers: u64,
    arrived: BTreeMap<usize, Waiter>,
    broken: Option<Cause>,
}

struct Waiter {
    call: u64,
    place: usize,
    ticket: u64,
    cursor: u64,
    /// `None` once it has been answered.
    request: Option<Request>,
}

/// A reply fails only if its node has gone, which breaks the space anyway.
fn reply(request: Option<Request>, head: &[u64], body: &[u8]) {
    let _ = request.map(|request| request.reply(&[&words::pack(head), body].concat()));
}

impl Waiter {
    fn grant(&mut self, notices: &Notices) {
        if self.request.is_some() {
            let (news, cursor, has_more) = notices.since(self.cursor, self.place);
            reply(self.request.take(), &[0, cursor, has_more.into()], &news);
        }
    }
}

impl State {
    fn next_version(&mut self, page: u64) -> u64 {
        *self.versions.entry(page).and_modify(|version| *version += 1).or_insert(1)
    }

    fn break_with(&mut self, cause: Cause) -> Cause {
        let cause = self.broken.get_or_insert(cause).clone();
        let waiters =
            self.locks.drain().flat_map(|(_, queue)| queue).chain(std::mem::take(&mut self.arrived).into_values());
        waiters.for_each(|waiter| reply(waiter.request, &[1], &cause.encode()));
        cause
    }

    fn grant_lock(&mut self, number: u64) {
        match self.locks.get_mut(&number).and_then(VecDeque::front_mut) {
            Some(holder) => holder.grant(&self.notices),
            None => drop(self.locks.remove(&number)),
        }
    }
}

impl Manager {
    pub fn new(nodes: Vec<usize>, region: Region) -> Self {
        Self { nodes, region, state: Mutex::default() }
    }

    pub fn memory(&self) -> Window<'_> {
        // SAFETY: the region stays mapped, and only windows and passing slices of single pages cover it.
        unsafe { Window::new(self.region.as_ptr(), self.region.len()) }
    }

    /// For a page that this node has written in place.
    pub fn next_version(&self, page: u64) -> u64 {
        lock(&self.state).next_version(page)
    }

    pub fn broken(&self) -> Option<Cause> {
        lock(&self.state).broken.clone()
    }

    /// Fails every call from now on. Returns the first cause that there has been.
    pub fn break_with(&self, cause: Cause) -> Cause {
        lock(&self.state).break_with(cause)
    }

    fn apply(&self, state: &mut State, mut diffs: &[u8]) -> Result<Vec<u64>> {
        let mut versions = Vec::new();
        while !diffs.is_empty() {
            let [page, len] = words::take(&mut diffs)?;
            let place = self.memory().part((page as usize).saturating_mul(page_size()), page_size());
            let (diff, place) = diffs.split_off(..len as usize).zip(place).ok_or_else(words::garbage)?;
            diff::apply(diff, place)?;
            versions.push(state.next_version(page));
        }
        Ok(versions)
    }

    /// A node whose wait was cut short may arrive at the same barrier again, even after the rest have passed it.
    fn arrive(&self, state: &mut State, number: u64, mut waiter: Waiter) {
        if number < state.barriers && waiter.call == BARRIER {
            return waiter.grant(&state.notices);
        }
        let (call, place) = (waiter.call, waiter.place);
        state.arrived.insert(place, waiter);
        if let Some(other) = state.arrived.values().find(|other| other.call != call).map(|other| other.place) {
            let [closing, waiting] = if call == CLOSE { [place, other] } else { [other, place] };
            let what = format!("closed the space while node {} waited at a barrier", self.nodes[waiting]);
            state.break_with(Cause::new(ErrorKind::InvalidInput, self.nodes[closing], what));
        } else if state.arrived.len() == self.nodes.len() {
            state.barriers += 1;
            // This node hears last, since it may then end.
            std::mem::take(&mut state.arrived).values_mut().rev().for_each(|waiter| waiter.grant(&state.notices));
        }
    }
}

impl Handler for Manager {
    fn serve(&self, request: Request, mut body: &[u8]) -> Result<()> {
        let [call, place, number, ticket, cursor] = words::take(&mut body)?;
        let place = Some(place as usize).filter(|&place| place < self.nodes.len()).ok_or_else(words::garbage)?;
        let (state, mut waiter) =
            (&mut *lock(&self.state), Waiter { call, place, ticket, cursor, request: Some(request) });
        if call == BREAK {
            state.break_with(Cause::decode(body)?);
        }
        if let Some(cause) = &state.broken {
            reply(waiter.request, &[1], &cause.encode());
            return Ok(());
        }
        if call != DIFFS {
            notices::read(body).for_each(|[page, version]| _ = state.notices.learn(page, version, Some(place)));
        }
        match call {
            DIFFS => reply(waiter.request, &[0], &words::pack(&self.apply(state, body)?)),
            TELL => reply(waiter.request, &[0], &[]),
            UNLOCK | WITHDRAW => {
                state.locks.entry(number).or_default().retain(|other| (other.place, other.ticket) != (place, ticket));
                state.grant_lock(number);
                reply(waiter.request, &[0], &[]);
            }
            ASK => waiter.grant(&state.notices),
            LOCK => {
                state.locks.entry(number).or_default().push_back(waiter);
                state.grant_lock(number);
            }
            _ => self.arrive(state, number, waiter),
        }
        Ok(())
    }

    fn on_departure(&self, node: usize, cause: &Cause) {
        if self.nodes.contains(&node) {
            self.break_with(cause.clone());
        }
    }
}
