//! Records a scheduler's events in its group's page, while a tracer is listening.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::fmt::Display;
use std::hash::BuildHasher;
use std::ptr;
use std::sync::Arc;

use tollfree_observe::Page;
use tollfree_observe::group::Group;
use tollfree_observe::trace::{self, Kind, ThreadRing};

use crate::fiber::Fiber;

/// A program may give each fiber a name of its own, and the page has room for only so many.
const MAX_NAMED_SITES: usize = 512;

/// While nobody listens, each event costs one test of a flag.
#[derive(Default)]
pub struct Tracer {
    on: Cell<bool>,
    page: OnceCell<Arc<Page<Group>>>,
    ring: Cell<ThreadRing>,
    /// The page's number for each static name, by its address.
    sites: RefCell<HashMap<usize, u32>>,
    /// The serial number of the fiber whose turn began last.
    running: Cell<u32>,
    /// When the last event was, if it ended a turn. The next turn begins then, which saves reading the clock.
    stopped: Cell<Option<u64>>,
}

impl Tracer {
    /// Checks whether a tracer has come or gone. Call it between turns, and always with the same page.
    #[inline]
    pub fn follow(&self, page: &Arc<Page<Group>>) {
        self.on.set(page.trace.is_on());
        if self.on.get() {
            self.page.get_or_init(|| page.clone());
            self.stopped.set(None);
        }
    }

    /// Records an event of the thread's.
    #[inline(always)]
    pub fn note(&self, kind: Kind, subject: u32) {
        if self.on.get() {
            self.record(kind, subject, 0);
        }
    }

    /// Records that the running fiber makes a call.
    #[inline(always)]
    pub fn call(&self, name: impl FnOnce() -> &'static str) {
        if self.on.get() {
            let name = name();
            self.record(Kind::Call, self.running.get(), self.site(name.as_ptr() as usize, &name));
        }
    }

    #[inline(always)]
    pub(crate) fn fiber(&self, kind: Kind, fiber: &Fiber) {
        if self.on.get() {
            self.record_fiber(kind, fiber);
        }
    }

    #[cold]
    fn record_fiber(&self, kind: Kind, fiber: &Fiber) {
        let Some(identity) = fiber.identity.get() else { return };
        let mut site = 0;
        if kind == Kind::Run {
            self.running.set(identity.serial as u32);
            let place = ptr::from_ref(identity.spawned_at) as usize;
            site = fiber.with_name(|name| match name {
                None => self.site(place, identity.spawned_at),
                Some(name) if self.sites.borrow().len() < MAX_NAMED_SITES => {
                    let key = self.sites.borrow().hasher().hash_one((place, name));
                    self.site(key as usize, &format_args!("{name}, {}", identity.spawned_at))
                }
                Some(_) => self.site(place, identity.spawned_at),
            });
        }
        self.record(kind, identity.serial as u32, site);
    }

    #[cold]
    fn site(&self, address: usize, name: &dyn Display) -> u32 {
        let add = || self.page.get().map_or(0, |page| page.add_site(&name.to_string()));
        *self.sites.borrow_mut().entry(address).or_insert_with(add)
    }

    #[cold]
    fn record(&self, kind: Kind, subject: u32, detail: u32) {
        let Some(page) = self.page.get() else { return };
        let time = match self.stopped.get() {
            Some(stopped) if kind == Kind::Run => stopped,
            _ => trace::now(),
        };
        self.stopped.set(matches!(kind, Kind::Park | Kind::Yield | Kind::End).then_some(time));
        let mut ring = self.ring.get();
        page.trace.record_at(time, &mut ring, kind, subject, detail);
        self.ring.set(ring);
    }
}
