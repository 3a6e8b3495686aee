//! The registration cache: which of the program's buffers the provider knows.
//!
//! A device pins the pages that it is told of, which is slow, and keeps using them even if the program frees the buffer
//! and gets other pages at the same address. So a registration is kept, but only while a [`MemoryMonitor`] shows that
//! its pages are still there. One that cannot be watched serves a single transfer.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use tollfree_sys::page_size;

use crate::monitor::MemoryMonitor;

/// The most registrations that are kept, however small.
const ENTRIES: usize = 1024;

/// What the cache has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheCounts {
    /// Transfers whose buffer was registered already.
    pub hits: u64,
    /// Transfers whose buffer was not.
    pub misses: u64,
    /// Registrations that were dropped to make room.
    pub evictions: u64,
    /// The bytes that are registered now.
    pub bytes: u64,
}

/// A registration. It is in use while anyone but the cache holds it.
pub struct Pinned<R> {
    pub registration: R,
    pages: Range<usize>,
    is_writable: bool,
    total: Rc<Cell<usize>>,
}

impl<R> Drop for Pinned<R> {
    fn drop(&mut self) {
        self.total.set(self.total.get() - self.pages.len());
    }
}

pub struct Cache<R> {
    /// The one that was used longest ago comes first.
    entries: Vec<Rc<Pinned<R>>>,
    monitor: Option<Arc<MemoryMonitor>>,
    limit: usize,
    /// It counts those that are in use and not kept, too.
    total: Rc<Cell<usize>>,
    counts: CacheCounts,
}

impl<R> Cache<R> {
    pub fn new(limit: usize, monitor: Option<Arc<MemoryMonitor>>) -> Self {
        Self { entries: Vec::new(), monitor, limit, total: Rc::default(), counts: CacheCounts::default() }
    }

    pub fn counts(&mut self) -> CacheCounts {
        self.forget_freed();
        CacheCounts { bytes: self.total.get() as u64, ..self.counts }
    }

    /// Drops the registrations whose memory has gone, so that their pages are not pinned for nothing.
    pub fn forget_freed(&mut self) {
        if let Some(changes) = self.monitor.as_ref().and_then(|monitor| monitor.take()) {
            while let Some(index) = self.entries.iter().position(|entry| changes.touch(&entry.pages)) {
                self.remove(index);
            }
        }
    }

    /// Drops every registration that is not in use.
    pub fn clear(&mut self) {
        self.entries.clear();
    }

    fn remove(&mut self, index: usize) {
        let pages = self.entries.remove(index).pages.clone();
        self.unwatch(&pages);
    }

    fn unwatch(&self, pages: &Range<usize>) {
        let is_shared = self.entries.iter().any(|other| other.pages.start < pages.end && pages.start < other.pages.end);
        if let Some(monitor) = &self.monitor
            && !is_shared
        {
            monitor.remove(pages);
        }
    }

    /// A registration that covers `bytes`. `None` if `register` fails, or those in use leave no room under the limit.
    pub fn acquire(
        &mut self,
        bytes: Range<usize>,
        is_writable: bool,
        register: impl FnOnce(Range<usize>) -> Option<R>,
    ) -> Option<Rc<Pinned<R>>> {
        let page = page_size();
        let pages = bytes.start / page * page..bytes.end.next_multiple_of(page);
        let is_settled = self.monitor.as_ref().is_some_and(|monitor| monitor.is_settled(pages.start));
        self.forget_freed();
        let serves = |entry: &Rc<Pinned<R>>| {
            entry.pages.start <= pages.start && pages.end <= entry.pages.end && entry.is_writable >= is_writable
        };
        if let Some(index) = self.entries.iter().rposition(serves).filter(|_| is_settled) {
            self.counts.hits += 1;
            self.entries[index..].rotate_left(1);
            return self.entries.last().cloned();
        }
        self.counts.misses += 1;
        let room = self.limit.checked_sub(pages.len())?;
        while self.total.get() > room || self.entries.len() >= ENTRIES {
            self.remove(self.entries.iter().position(|entry| Rc::strong_count(entry) == 1)?);
            self.counts.evictions += 1;
        }
        let is_watched = self.monitor.as_ref().is_some_and(|monitor| monitor.add(&pages));
        let registration = register(pages.clone());
        if !is_watched || registration.is_none() {
            self.unwatch(&pages);
        }
        let registration = registration?;
        self.total.set(self.total.get() + pages.len());
        let pinned = Rc::new(Pinned { registration, pages, is_writable, total: self.total.clone() });
        if is_watched {
            self.entries.push(pinned.clone());
        }
        Some(pinned)
    }
}

#[cfg(test)]
mod tests {
    use tollfree_shm::mapping::Mapping;

    use super::*;

    fn acquire(cache: &mut Cache<()>, page: usize, count: usize) -> Option<Rc<Pinned<()>>> {
        cache.acquire(page * page_size()..(page + count) * page_size(), false, |_| Some(()))
    }

    #[test]
    fn a_registration_in_use_is_never_evicted_and_never_served_once_its_memory_is_freed() {
        let monitor = MemoryMonitor::start(|_, work| std::thread::Builder::new().spawn(work).map(drop));
        let (mut cache, memory) =
            (Cache::new(2 * page_size(), Some(monitor.unwrap())), Mapping::private(3 * page_size()).unwrap());
        let first = memory.as_ptr().addr() / page_size();
        let oldest = acquire(&mut cache, first, 1).unwrap();
        drop(acquire(&mut cache, first + 1, 1).unwrap());
        let newest = acquire(&mut cache, first + 2, 1).unwrap();
        assert!(acquire(&mut cache, first + 1, 1).is_none());
        assert!(Rc::ptr_eq(&acquire(&mut cache, first, 1).unwrap(), &oldest));
        assert_eq!(cache.counts(), CacheCounts { hits: 1, misses: 4, evictions: 1, bytes: 2 * page_size() as u64 });

        drop((memory, newest));
        assert_eq!(cache.counts().bytes, page_size() as u64);
        assert!(!Rc::ptr_eq(&acquire(&mut cache, first, 1).unwrap(), &oldest));
    }

    /// Punching a hole in the file takes such pages away, and the monitor would not hear of it.
    #[test]
    fn a_buffer_that_is_even_partly_a_file_in_memory_is_never_kept() {
        use rustix::mm::{MapFlags, ProtFlags, mmap};

        let monitor = MemoryMonitor::start(|_, work| std::thread::Builder::new().spawn(work).map(drop));
        let (mut cache, (_, file)) =
            (Cache::new(9 * page_size(), Some(monitor.unwrap())), Mapping::create(c"test", page_size()).unwrap());
        for sharing in [MapFlags::SHARED, MapFlags::PRIVATE] {
            let memory = Mapping::private(2 * page_size()).unwrap();
            let (second, rights) = (memory.as_ptr().wrapping_add(page_size()), ProtFlags::READ | ProtFlags::WRITE);
            // SAFETY: it replaces a page of the region, which no reference covers.
            #[allow(unsafe_code)]
            unsafe { mmap(second.cast(), page_size(), rights, sharing | MapFlags::FIXED, &file, 0) }.unwrap();
            let first = memory.as_ptr().addr() / page_size();
            for (page, count, is_kept) in [(first + 1, 1, false), (first, 2, false), (first, 1, true)] {
                let [one, other] = [(); 2].map(|()| acquire(&mut cache, page, count).unwrap());
                assert_eq!(Rc::ptr_eq(&one, &other), is_kept, "{sharing:?}: {count} pages");
            }
        }
    }

    #[test]
    fn without_a_monitor_nothing_is_kept_and_those_in_use_still_count_against_the_limit() {
        let mut cache = Cache::new(3 * page_size(), None);
        let held = acquire(&mut cache, 1, 2).unwrap();
        assert!(acquire(&mut cache, 1, 2).is_none());
        drop(held);
        assert!(acquire(&mut cache, 1, 2).is_some() && acquire(&mut cache, 1, 4).is_none());
        assert_eq!(cache.counts(), CacheCounts { hits: 0, misses: 4, evictions: 0, bytes: 0 });
    }
}
