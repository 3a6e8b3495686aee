//! Publishing frames to the readers on this host.

use std::io::{Error, ErrorKind, Result};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, Mutex};

use tollfree_fiber::{cooperate, interrupted, lock};
use tollfree_rma::port::{self, Cue, Line, Port, Watcher};
use tollfree_rma::{Access, Region};
use tollfree_shm::ring::Producer;

use super::layout::{self, GREETING, HOLE, Layout, MAX_READERS, SlowReader, View};
use crate::cause::invalid;

#[derive(Clone)]
struct Attached {
    line: Arc<Line>,
    /// The cursor that it was given, and has until it says otherwise.
    first: u64,
    is_forwarder: bool,
}

impl Attached {
    #[inline]
    fn word(&self) -> u64 {
        // Acquire: pairs with the reader's store, which follows its last read of the frames before its cursor.
        self.line.link().words()[1].load(Acquire)
    }
}

/// A writer's readers, which other threads admit and remove.
pub struct Audience {
    layout: Layout,
    port: Arc<Port>,
    attached: Mutex<Vec<Attached>>,
    /// SeqCst, both: a new reader is seen by the writer's next loan, or sees every frame before that loan's. So at most
    /// one frame is published without regard to it.
    has_changed: AtomicBool,
    published: AtomicU64,
}

impl Audience {
    /// Takes a reader on this host, and greets it.
    fn admit(&self, line: Line, is_forwarder: bool) -> Result<()> {
        let mut attached = lock(&self.attached);
        if attached.len() >= MAX_READERS {
            return Err(Error::new(ErrorKind::QuotaExceeded, format!("there are {MAX_READERS} readers already")));
        }
        let (line, mut producer) = (self.port.add(line)?, Producer::default());
        self.has_changed.store(true, SeqCst);
        let first = self.published.load(SeqCst).saturating_sub(self.layout.depth - 1);
        // If the reader has gone already, its hang-up removes it.
        if let Ok(Some(room)) = line.link().room(&mut producer, GREETING, GREETING) {
            room.write(&self.layout.greeting(first));
            let _ = line.link().publish(&mut producer, GREETING);
        }
        attached.push(Attached { line, first, is_forwarder });
        drop(attached);
        self.port.wake_all();
        Ok(())
    }

    /// Takes a reader in this process, and returns that one's end of the line.
    pub fn admit_own(&self, is_forwarder: bool) -> Result<Line> {
        let [near, far] = Line::pair()?;
        self.admit(near, is_forwarder).map(|()| far)
    }

    fn remove_the_gone(&self) {
        let mut attached = lock(&self.attached);
        attached.extract_if(.., |reader| reader.line.link().has_hung_up()).for_each(|it| self.port.remove(&it.line));
        self.has_changed.store(true, SeqCst);
        drop(attached);
        self.port.wake_all();
    }

    pub fn count(&self) -> usize {
        lock(&self.attached).iter().filter(|reader| !reader.is_forwarder).count()
    }

    pub fn wait_for(&self, count: usize) -> Result<()> {
        self.port.wait(|| (self.count() >= count).then_some(()))
    }
}

pub struct Writer {
    pub audience: Arc<Audience>,
    /// A copy of the audience's.
    readers: Vec<Attached>,
    view: View,
    /// The next frame's number.
    pub next: u64,
    /// No reader holds back the frames below this.
    limit: u64,
    /// The last is the one on loan.
    free: Vec<usize>,
    /// Each with the number of the frame that it had.
    retired: Vec<(usize, u64)>,
    /// No slot from this one on has been used.
    fresh: usize,
    _watcher: Watcher,
    _region: Region,
}

impl Writer {
    /// `on_remote` is given each reader on another host.
    pub fn new(
        name: &str,
        layout: Layout,
        mut on_remote: impl FnMut(&Arc<Audience>, Line) + Send + 'static,
    ) -> Result<Self> {
        let region = Region::new(layout.size(), Access::Read)?;
        region.export(&layout.region_name())?;
        let (attached, has_changed, published) = Default::default();
        let audience = Arc::new(Audience { layout, port: Port::new()?, attached, has_changed, published });
        let shared = audience.clone();
        let _watcher = Watcher::start(&audience.port, name, None, move |cue| match cue {
            Cue::Accepted(line) if line.peer().is_remote() => on_remote(&shared, line),
            // A reader that is not admitted sees its line close.
            Cue::Accepted(line) => drop(shared.admit(line, false)),
            Cue::Look => shared.remove_the_gone(),
        })?;
        // SAFETY: the region has that size, and is kept beside the view.
        let view = unsafe { View::new(layout, region.as_ptr()) };
        let (readers, free, retired) = Default::default();
        Ok(Self { audience, readers, view, next: 0, limit: 0, free, retired, fresh: 0, _watcher, _region: region })
    }

    #[inline]
    fn refresh(&mut self) {
        if self.audience.has_changed.load(SeqCst) {
            let attached = lock(&self.audience.attached);
            self.audience.has_changed.store(false, SeqCst);
            self.readers.clone_from(&attached);
            self.limit = 0;
        }
    }

    /// Waits until every reader has finished with the frames below `cursor`, and returns the slowest one's cursor.
    fn wait_for_readers(&mut self, cursor: u64) -> Result<u64> {
        self.audience.port.clone().wait(|| {
            self.refresh();
            let slowest = self.readers.iter().map(|reader| reader.first.max(reader.word() >> 1)).min();
            Some(slowest.unwrap_or(self.next).min(self.next)).filter(|&slowest| slowest >= cursor)
        })
    }

    pub fn flush(&mut self) -> Result<()> {
        self.wait_for_readers(self.next).map(drop)
    }

    /// Makes a slot ready for the next frame.
    #[inline]
    pub fn loan(&mut self) -> Result<()> {
        self.audience.port.check()?;
        cooperate();
        interrupted()?;
        self.refresh();
        let Layout { depth, slow_reader, .. } = self.view.layout;
        if slow_reader == SlowReader::HoldsBack && self.next >= self.limit {
            self.limit = self.wait_for_readers((self.next + 1).saturating_sub(depth))? + depth;
        }
        if self.free.is_empty() {
            self.find_slots();
        }
        Ok(())
    }

    #[inline(never)]
    fn find_slots(&mut self) {
        if self.retired.len() >= self.view.layout.batch() {
            // SeqCst: pairs with the fence after a reader's pin.
            fence(SeqCst);
            self.refresh();
            let pins: Vec<_> = self.readers.iter().map(Attached::word).filter(|word| word & 1 == 1).collect();
            let unpinned = self.retired.extract_if(.., |&mut (_, number)| !pins.contains(&(number << 1 | 1)));
            self.free.extend(unpinned.map(|(slot, _)| slot));
        }
        if self.free.is_empty() {
            self.free.push(self.fresh);
            self.fresh += 1;
        }
    }

    /// The slot on loan. No reader looks at it.
    #[inline]
    pub fn loaned(&self) -> *mut [u8] {
        let place = self.free.last().map(|&slot| layout::place(slot, self.view.layout.frame_len));
        place.and_then(|place| self.view.bytes(place)).expect("there is a slot for every pin, and one more")
    }

    /// Publishes the first `len` bytes of the slot on loan.
    #[inline]
    pub fn publish(&mut self, len: usize) -> Result<()> {
        self.audience.port.check()?;
        let frame_len = self.view.layout.frame_len;
        let Some(slot) = self.free.last().copied().filter(|_| len <= frame_len) else {
            return Err(invalid(format!("a frame of this writer's has at most {frame_len} bytes, not {len}")));
        };
        self.free.pop();
        self.enter(layout::place(slot, len));
        self.audience.published.store(self.next, SeqCst);
        self.wake_readers();
        Ok(())
    }

    /// Shows the readers that this thread is running.
    pub fn beat(&self) {
        self.view.pulse().fetch_add(1, Relaxed);
    }

    /// Says that the frames below `number` will never come.
    pub fn skip_to(&mut self, number: u64) {
        self.next = self.next.max(number.saturating_sub(self.view.layout.depth));
        while self.next < number {
            self.enter(HOLE);
        }
    }

    #[inline]
    fn enter(&mut self, new_place: u64) {
        let [stamp, place] = self.view.entry(self.next);
        // Relaxed: only this thread writes them.
        let (old_stamp, old_place) = (stamp.load(Relaxed), place.load(Relaxed));
        if old_stamp != 0 && old_place != HOLE {
            self.retired.push(((old_place >> 32) as usize, old_stamp - 1));
        }
        self.next += 1;
        // Release, both: they pair with the reader's fences. Whoever sees the new place sees that the old stamp has
        // gone, and whoever sees the new stamp sees the place and the frame.
        stamp.store(0, Relaxed);
        place.store(new_place, Release);
        stamp.store(self.next, Release);
    }

    #[inline]
    fn wake_readers(&mut self) {
        self.refresh();
        self.readers.iter().for_each(|reader| port::note_wake_up(reader.line.link().wake_reader()));
    }

    /// Tells the readers why no more frames will come. Returns false in a forked child, which is not the writer.
    pub fn end(&mut self, state: u64) -> bool {
        let is_writer = self.audience.port.check().is_ok();
        if is_writer {
            // SeqCst: pairs with the reader's fence after it loads the state, and with `has_changed`.
            self.view.state().store(state, SeqCst);
            self.wake_readers();
        }
        is_writer
    }
}
