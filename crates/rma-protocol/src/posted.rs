//! Transfer redirection: the page before each region, on which its exporter posts where sends should land instead.
//!
//! A **post** names a stretch of its own region, the default buffer. It collects one **run** of consecutive bytes. A
//! sender works in pieces and holds the post while it copies each, so the run is always exactly what was copied.
//!
//! ```text
//!            post           claim
//!   closed -------> open <---------> open, held
//!     ^              |   commit, drop     |
//!     |<-------------+ close              | close
//!     |<----------- closed, held <--------+
//!       commit, drop, or the holder is found dead
//! ```
//!
//! Nobody waits for a holder but the receiver, and only after closing. A piece that cannot claim goes to the default
//! buffer. One that claims but does not continue the run closes the post, so a later message never mixes with it.
//!
//! The place in the destination is not in the post but in a **destination** entry, on the destination region's own
//! page. Otherwise whoever can write one region could steer an honest sender's bytes into any other region that it has
//! imported.

#![allow(unsafe_code)] // It views a page as posted receives.

use std::ops::Range;

use tollfree_shm::mapping::Mapping;
use tollfree_sys::CachePadded;
use tollfree_sys::arch::MAX_PAGE_SIZE;

use crate::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::atomic::{AtomicU32, AtomicU64};

/// Where a region's bytes start in its file. The posted receives lie before them, and they can be mapped alone.
pub const DATA_OFFSET: usize = MAX_PAGE_SIZE;
/// How many posts, and how many destinations, a region has.
pub const SLOTS: usize = 32;
/// The most that a sender copies between two looks at the posts.
pub const PIECE: usize = 64 << 10;

/// The low bit of a post's state. The others are the holder's peer token, or zero.
const OPEN: u64 = 1;

/// A region's posts and destinations. All zeros has none.
#[derive(Debug, Default)]
#[repr(C)]
pub struct PostedReceives {
    /// A bit for each post that may be open.
    open_slots: CachePadded<AtomicU32>,
    posts: [Post; SLOTS],
    destinations: [Destination; SLOTS],
}

#[derive(Debug, Default)]
#[repr(C, align(64))]
struct Post {
    state: AtomicU64,
    start: AtomicU64,
    end: AtomicU64,
    region: AtomicU64,
    key: AtomicU64,
    run_start: AtomicU64,
    /// Zero until the first piece is committed.
    run_end: AtomicU64,
}

#[derive(Debug, Default)]
#[repr(C, align(32))]
struct Destination {
    key: AtomicU64,
    start: AtomicU64,
    end: AtomicU64,
}

/// Names a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DestinationId {
    /// The destination region's id.
    pub region: u64,
    /// Hard to guess, and never zero. Its remainder by [`SLOTS`] is the destination's slot.
    pub key: u64,
}

/// Where the next piece of a send goes.
#[derive(Debug)]
pub enum Route<'a> {
    /// This many bytes go where they were addressed.
    Default(usize),
    /// They may go to a posted destination.
    Posted(Claim<'a>),
}

/// A sender's hold on a post. Dropping it leaves the run as it was.
#[derive(Debug)]
pub struct Claim<'a> {
    post: &'a Post,
    piece: Range<usize>,
    /// The destination to look up.
    pub destination: DestinationId,
    /// The piece's distance from the start of the default buffer.
    pub distance: usize,
}

fn range(start: &AtomicU64, end: &AtomicU64) -> Range<usize> {
    // Acquire: pairs with `Claim::commit` and `PostedReceives::add_destination`. The end goes first because it is
    // written last.
    let end = end.load(Acquire) as usize;
    start.load(Acquire) as usize..end
}

impl PostedReceives {
    /// The table on the first page of `memory`.
    #[inline]
    pub fn of(memory: &Mapping) -> &Self {
        assert!(size_of::<Self>() <= DATA_OFFSET && DATA_OFFSET <= memory.size());
        // SAFETY: the mapping is aligned, writable and long enough. The table is all atomics, for which any bits will
        // do.
        unsafe { &*memory.as_ptr().cast() }
    }

    /// Whether nothing is posted.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        // Relaxed: only a hint; `route` claims.
        self.open_slots.load(Relaxed) == 0
    }

    /// Whether anything was ever posted. The first post takes the first slot, and a default buffer is never empty.
    pub fn was_used(&self) -> bool {
        // Relaxed: a post that this misses came late.
        self.posts[0].end.load(Relaxed) != 0
    }

    /// Finds the way for the first bytes of `rest`, for the sender with this peer token. Unless `rest` is empty, some
    /// go.
    pub fn route(&self, rest: Range<usize>, sender: u64) -> Route<'_> {
        let mut piece = rest.start..rest.end.min(rest.start.saturating_add(PIECE));
        // Acquire: pairs with `post`.
        let mut open_slots = self.open_slots.load(Acquire);
        while open_slots != 0 {
            let post = &self.posts[open_slots.trailing_zeros() as usize];
            open_slots &= open_slots - 1;
            let buffer = range(&post.start, &post.end);
            if buffer.contains(&piece.start) {
                piece.end = piece.end.min(buffer.end);
                if let Some(claim) = post.claim(piece.clone(), sender) {
                    return Route::Posted(claim);
                }
            } else if piece.contains(&buffer.start) && buffer.start > piece.start {
                piece.end = buffer.start;
            }
        }
        Route::Default(piece.len())
    }

    /// Opens a post in a slot that is closed and has no living holder.
    pub fn post(&self, slot: usize, buffer: Range<usize>, destination: DestinationId) {
        let post = &self.posts[slot];
        // Relaxed: the state releases them.
        post.start.store(buffer.start as u64, Relaxed);
        post.end.store(buffer.end as u64, Relaxed);
        post.region.store(destination.region, Relaxed);
        post.key.store(destination.key, Relaxed);
        post.run_end.store(0, Relaxed);
        // Release: pairs with `Post::claim`, and then with `route`.
        post.state.store(OPEN, Release);
        self.open_slots.fetch_or(1 << slot, Release);
    }

    /// Lets no more pieces claim a post. Returns the peer token of a sender that still holds it.
    pub fn close(&self, slot: usize) -> Option<u64> {
        // Relaxed: only a hint.
        self.open_slots.fetch_and(!(1 << slot), Relaxed);
        // AcqRel: pairs with dropping a `Claim`, so its copy is over if no holder shows.
        Some(self.posts[slot].state.fetch_and(!OPEN, AcqRel) >> 1).filter(|&holder| holder != 0)
    }

    /// What was redirected. Senders wrote it, so it is not bounded.
    pub fn run(&self, slot: usize) -> Option<Range<usize>> {
        Some(range(&self.posts[slot].run_start, &self.posts[slot].run_end)).filter(|run| run.end != 0)
    }

    /// Lets the bearers of `key` write to `place`. Its slot must be free.
    pub fn add_destination(&self, key: u64, place: Range<usize>) {
        let entry = &self.destinations[key as usize % SLOTS];
        // Release: pairs with `destination_range`, which then sees that the slot's last key was revoked.
        entry.start.store(place.start as u64, Release);
        entry.end.store(place.end as u64, Release);
        entry.key.store(key, Release);
    }

    /// Frees a destination's slot.
    pub fn remove_destination(&self, key: u64) {
        // Relaxed: the next `add_destination` releases it.
        self.destinations[key as usize % SLOTS].key.store(0, Relaxed);
    }

    /// The place that `key` is good for. It is not bounded.
    pub fn destination_range(&self, key: u64) -> Option<Range<usize>> {
        let entry = &self.destinations[key as usize % SLOTS];
        // Acquire: pairs with `add_destination`. The second look shows that the slot was not reused meanwhile.
        let holds = || key != 0 && entry.key.load(Acquire) == key;
        if !holds() {
            return None;
        }
        let place = range(&entry.start, &entry.end);
        holds().then_some(place)
    }
}

impl Post {
    fn claim(&self, piece: Range<usize>, sender: u64) -> Option<Claim<'_>> {
        // Acquire: pairs with `PostedReceives::post`, with `PostedReceives::close`, and with dropping the last `Claim`.
        self.state.compare_exchange(OPEN, sender << 1 | OPEN, Acquire, Relaxed).ok()?;
        // The slot may have been posted anew since it was chosen. Now that it is held, it stands still.
        let buffer = range(&self.start, &self.end);
        let destination = DestinationId { region: self.region.load(Relaxed), key: self.key.load(Relaxed) };
        let claim = Claim { post: self, destination, distance: piece.start.wrapping_sub(buffer.start), piece };
        if claim.piece.start < buffer.start || claim.piece.end > buffer.end {
            return None;
        }
        if ![0, claim.piece.start as u64].contains(&self.run_end.load(Relaxed)) {
            // Relaxed: dropping the claim releases it.
            self.state.fetch_and(!OPEN, Relaxed);
            return None;
        }
        Some(claim)
    }
}

impl Claim<'_> {
    /// The length of the piece.
    pub fn size(&self) -> usize {
        self.piece.len()
    }

    /// Adds the piece, which has been copied, to the run.
    pub fn commit(self) {
        // Relaxed: only the holder writes them.
        if self.post.run_end.load(Relaxed) == 0 {
            self.post.run_start.store(self.piece.start as u64, Relaxed);
        }
        // Release: pairs with `PostedReceives::run`, which comes without the drop if this process dies here.
        self.post.run_end.store(self.piece.end as u64, Release);
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        // Release: pairs with `PostedReceives::close` and the next `Post::claim`.
        self.post.state.fetch_and(OPEN, Release);
    }
}
