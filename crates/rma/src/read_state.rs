//! A stream reader's place in its ring, and the bytes that it has moved out of the ring.
//!
//! A `peek` that wants more than has come, and a `reserve` that wants more than is free, would wait for each other. So
//! a reader that is about to sleep on too few bytes **stages** them: it moves them to private memory, which empties the
//! ring. What comes later is copied behind them and also stays in the ring, so the reader is back in place as soon as
//! it has consumed the moved bytes.
//!
//! ```text
//!  staging area:  | consumed |  moved  | copies of the ring's unread bytes |
//!                            start     ring_start                          end
//! ```

use std::io::Result;
use std::time::Instant;

use tollfree_fiber::Interrupt;
use tollfree_rma_protocol::link::{Fault, Link};
use tollfree_shm::mapping::Mapping;
use tollfree_shm::ring::{CAPACITY, Consumer};
use tollfree_shm::window::Window;

use crate::wait_set::{self, Next};

#[derive(Debug, Default)]
pub struct ReadState {
    consumer: Consumer,
    /// Mapped on first use. The staged bytes start in its first half, and are never more than a ring holds.
    area: Option<Mapping>,
    /// Offsets in the area. All are zero while nothing is staged.
    start: usize,
    ring_start: usize,
    end: usize,
    /// A deadline that the reader has passed, and how many of the bytes that had come by then are still unread.
    overdue: Option<(Instant, usize)>,
}

impl ReadState {
    /// The bytes to show in place of the ring's, if there are any.
    #[inline]
    pub fn staged(&self) -> Option<Window<'_>> {
        self.area.as_ref().filter(|_| self.end > 0)?.window().slice(self.start..self.end)
    }

    /// A function that gives how many bytes have come. It is good until the next look.
    #[inline]
    pub fn backlog<'a>(&self, link: &'a Link) -> impl FnOnce() -> usize + use<'a> {
        let (moved, consumer) = (self.ring_start - self.start, self.consumer);
        move || moved + link.unread_size(&consumer)
    }

    /// Fails once a reader has consumed all that had come when it was first found past its deadline.
    ///
    /// The cooperative budget counts calls, and a writer that keeps the ring full would give each call a whole ring.
    #[inline]
    pub fn check_deadline(&mut self, link: &Link) -> Result<()> {
        let Some(deadline) = tollfree_fiber::deadline().filter(|&deadline| deadline <= Instant::now()) else {
            return Ok(());
        };
        match self.overdue.filter(|&(passed, _)| passed == deadline) {
            None => self.overdue = Some((deadline, self.backlog(link)())).filter(|&(_, left)| left > 0),
            // The end of the stream is still shown.
            Some((_, 0)) if self.backlog(link)() > 0 => {
                self.overdue = None;
                return Err(Interrupt::Deadline.into());
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// Returns the ring's unread bytes once `least` have come in all, or no more will.
    #[inline]
    pub fn look<'a>(
        &mut self,
        link: &'a Link,
        least: usize,
        next: Next,
    ) -> Option<std::result::Result<Window<'a>, Fault>> {
        let (ring, fault) = match link.unread(&self.consumer) {
            Ok(unread) => unread,
            Err(fault) => return Some(Err(fault)),
        };
        let size = self.ring_start - self.start + ring.size();
        match fault {
            Some(fault) if size == 0 && fault != Fault::Closed => Some(Err(fault)),
            None if size < least => {
                if next == Next::Sleep && ring.size() > 0 {
                    self.move_out(link, ring);
                }
                None
            }
            _ => {
                if self.end > 0 {
                    self.copy_in(ring);
                }
                Some(Ok(ring))
            }
        }
    }

    /// Appends the bytes of `ring` that have no copy yet, as far as the limit allows.
    #[cold]
    fn copy_in(&mut self, ring: Window<'_>) {
        let Some(area) = &self.area else { return };
        if self.start >= CAPACITY {
            // The two ranges lie in different halves.
            area.window().copy_from(area.window().take(self.end).skip(self.start));
            (self.ring_start, self.end, self.start) = (self.ring_start - self.start, self.end - self.start, 0);
        }
        let fresh = ring.skip(self.end - self.ring_start).take(self.start + CAPACITY - self.end);
        area.window().skip(self.end).copy_from(fresh);
        self.end += fresh.size();
    }

    /// Stages all of `ring`. Without memory for that, the bytes stay where they are.
    #[cold]
    fn move_out(&mut self, link: &Link, ring: Window<'_>) {
        if self.area.is_none() {
            self.area = Mapping::private(2 * CAPACITY).ok();
        }
        self.copy_in(ring);
        wait_set::note_wake_up(link.consume(&mut self.consumer, self.end - self.ring_start));
        self.ring_start = self.end;
    }

    /// Takes `count` of the bytes that were shown.
    #[inline]
    pub fn consume(&mut self, link: &Link, count: usize) {
        if let Some((_, left)) = &mut self.overdue {
            *left = left.saturating_sub(count);
        }
        match count.checked_sub(self.ring_start - self.start) {
            Some(from_ring) => {
                (self.start, self.ring_start, self.end) = (0, 0, 0);
                wait_set::note_wake_up(link.consume(&mut self.consumer, from_ring));
            }
            None => self.start += count,
        }
    }
}
