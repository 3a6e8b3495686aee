//! The rings that one thread waits for together, so that a wait costs what is busy and not what is connected.
//!
//! ```text
//!                          idle for long, or through many sleeps
//!   hot: each wait looks  -------------------------------------->  cold: it has asked for a wake-up of its own,
//!        at its ring      <--------------------------------------        and costs nothing until that comes
//!                                         heat
//! ```

use core::ops::{Index, IndexMut, Range};

use tollfree_sys::clock::{MILLI, Nanos};
use tollfree_sys::{Kernel, Result};

use crate::array::Array;
use crate::channel::Watch;
use crate::policy::Peer;
use crate::sleep::{self, SleepToken};

/// A wake-up costs the two sides about as much as this many fruitless looks.
const IDLE_WAITS: u16 = 256;
/// A connection that takes its turn among thousands is idle for many waits, but not for this long.
const IDLE_TIME: Nanos = 30 * MILLI;
/// A wake-up costs about as much as announcing and retracting this many sleeps.
const IDLE_SLEEPS: u8 = 64;
/// How many rings ahead of the one that it looks at a scan starts fetching.
const LOOK_AHEAD: usize = 4;
/// How many peers to consider when choosing whether to spin.
const SAMPLE: usize = 8;

/// What a set holds under each key. The default is a vacancy.
pub trait Member: Default {
    /// Its ring as it was last seen, if it has one.
    fn watch(&self) -> Option<Watch<'_>>;

    /// Whether a change of that ring is wanted.
    fn is_waiting(&self) -> bool;

    /// Whether it needs attention even if the ring has not changed.
    fn is_pending(&self) -> bool;

    /// Makes sure that whatever it waits for ends a sleep.
    fn announce(&mut self, token: SleepToken) {
        self.watch().filter(|_| self.is_waiting()).inspect(|watch| watch.sleeper().announce(token));
    }

    /// Undoes `announce`. Returns whether the peer had not acted on it.
    fn retract(&mut self, token: SleepToken) -> bool {
        self.watch().is_some_and(|watch| watch.sleeper().retract(token))
    }

    /// Readies it to go cold. Returns false if it must stay hot.
    fn cool(&mut self) -> bool {
        true
    }
}

#[derive(Default)]
struct Slot<T> {
    member: T,
    is_hot: bool,
    /// The waits since it was last ready, and how many of them slept.
    idle_waits: u16,
    idle_sleeps: u8,
    /// When it was last ready, or zero if no scan has seen it yet.
    last_ready: Nanos,
}

impl<T: Member> Slot<T> {
    #[inline(always)]
    fn awaited(&self) -> Option<Watch<'_>> {
        self.member.watch().filter(|_| self.member.is_waiting())
    }

    #[inline(always)]
    fn is_ready(&self) -> bool {
        self.member.is_pending() || self.awaited().is_some_and(|watch| watch.has_changed())
    }

    /// Whether a wake-up for its next bytes will probably cost less than looking for them.
    fn should_cool(&self, now: Nanos) -> bool {
        let is_quiet = now.saturating_sub(self.last_ready) > IDLE_TIME;
        let is_costly = self.idle_waits >= IDLE_WAITS || self.idle_sleeps > 0;
        self.idle_sleeps >= IDLE_SLEEPS || (is_quiet && is_costly) || self.member.watch().is_none()
    }
}

/// Members by small keys, and the list of those that are hot.
#[derive(Default)]
pub struct HotSet<T> {
    slots: Array<Slot<T>>,
    hot: Array<u32>,
    keys: Range<usize>,
}

/// One pass over the hot members. Give it to [`HotSet::next_ready`] until that returns `None`.
pub struct Scan {
    position: usize,
    now: Nanos,
    ages: bool,
    has_cooled: bool,
}

impl Scan {
    /// If it `ages`, it counts as one wait for the members that it finds idle.
    #[inline]
    pub fn new(now: Nanos, ages: bool) -> Self {
        Self { position: 0, now, ages, has_cooled: false }
    }
}

impl<T: Member> HotSet<T> {
    /// Makes the place for a key, and room for it to be hot.
    pub fn reserve(&mut self, key: usize) -> Result<()> {
        self.hot.reserve(key + 1)?;
        (self.slots.len()..=key).try_for_each(|_| self.slots.push(Slot::default()))?;
        self.keys =
            if self.keys.is_empty() { key..key + 1 } else { self.keys.start.min(key)..self.keys.end.max(key + 1) };
        Ok(())
    }

    /// Forgets every member. The places stay, so that a high key costs the next user nothing.
    pub fn clear(&mut self) {
        self.slots[core::mem::take(&mut self.keys)].fill_with(Slot::default);
        self.hot.truncate(0);
    }

    /// From the lowest key that has been reserved to the highest.
    pub fn keys(&self) -> Range<usize> {
        self.keys.clone()
    }

    /// The member under a key, if that has a place.
    #[inline]
    pub fn get_mut(&mut self, key: usize) -> Option<&mut T> {
        self.slots.get_mut(key).map(|slot| &mut slot.member)
    }

    /// Puts a new member in a key's place, and returns the old one.
    pub fn replace(&mut self, key: usize, member: T) -> T {
        let slot = &mut self.slots[key];
        core::mem::replace(slot, Slot { member, is_hot: slot.is_hot, ..Slot::default() }).member
    }

    /// Has the coming waits look at a member.
    #[inline]
    pub fn heat(&mut self, key: usize) {
        let slot = &mut self.slots[key];
        (slot.idle_waits, slot.idle_sleeps) = (0, 0);
        if !core::mem::replace(&mut slot.is_hot, true) {
            // `reserve` has made the room.
            let _ = self.hot.push(key as u32);
        }
    }

    /// The keys of the hot members that are ready.
    #[inline]
    pub fn ready(&self) -> impl Iterator<Item = usize> {
        self.hot.iter().map(|&key| key as usize).filter(|&key| self.slots[key].is_ready())
    }

    /// The hot members.
    pub fn hot(&self) -> impl Iterator<Item = &T> {
        self.hot.iter().map(|&key| &self.slots[key as usize].member)
    }

    /// The best that can be hoped of the peers that were busy last.
    pub fn peer(&self, kernel: &impl Kernel, woke_peer: bool) -> Peer {
        let slots = self.hot.iter().rev().map(|&key| &self.slots[key as usize]);
        let recent = slots.filter(|slot| slot.idle_waits < IDLE_WAITS / 4 && slot.idle_sleeps < 4);
        Peer::among(recent.filter_map(Slot::awaited).take(SAMPLE).map(|watch| watch.writer_state(kernel, woke_peer)))
    }

    /// Asks every hot peer for a wake-up.
    pub fn announce(&mut self, token: SleepToken) {
        self.hot.iter().for_each(|&key| self.slots[key as usize].member.announce(token));
    }

    /// Undoes [`announce`](Self::announce).
    pub fn retract(&mut self, token: SleepToken) {
        for &key in self.hot.iter() {
            let slot = &mut self.slots[key as usize];
            if slot.member.retract(token) {
                slot.idle_sleeps = slot.idle_sleeps.saturating_add(1);
            }
        }
    }

    /// The key of the scan's next member that is ready. The idle ones on the way may go cold.
    #[inline(always)]
    pub fn next_ready(&mut self, scan: &mut Scan) -> Option<usize> {
        while let Some(&key) = self.hot.get(scan.position) {
            if let Some(&later) = self.hot.get(scan.position + LOOK_AHEAD)
                && let Some(watch) = self.slots[later as usize].member.watch()
            {
                watch.prefetch_tail();
            }
            scan.position += 1;
            let slot = &mut self.slots[key as usize];
            if slot.is_ready() {
                (slot.idle_waits, slot.idle_sleeps, slot.last_ready) = (0, 0, scan.now);
                return Some(key as usize);
            }
            if scan.ages {
                slot.idle_waits = slot.idle_waits.saturating_add(1);
                if slot.last_ready == 0 {
                    slot.last_ready = scan.now;
                }
                if slot.should_cool(scan.now) && slot.member.cool() {
                    slot.member.announce(SleepToken::with_key(key));
                    sleep::fence();
                    (slot.is_hot, scan.has_cooled) = (slot.is_ready(), true);
                }
            }
        }
        self.forget_cold(scan);
        None
    }

    #[inline(always)]
    fn forget_cold(&mut self, scan: &Scan) {
        if scan.has_cooled {
            self.hot.retain(|&key| self.slots[key as usize].is_hot);
        }
    }
}

impl<T> Index<usize> for HotSet<T> {
    type Output = T;

    #[inline]
    fn index(&self, key: usize) -> &T {
        &self.slots[key].member
    }
}

impl<T> IndexMut<usize> for HotSet<T> {
    #[inline]
    fn index_mut(&mut self, key: usize) -> &mut T {
        &mut self.slots[key].member
    }
}
