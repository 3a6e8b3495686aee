//! Writing to a linked connection.
//!
//! The ring never refuses bytes that the kernel would have taken. When it is full, the writer waits a moment for a
//! reader that is draining it, and otherwise **spills**: it closes the ring and lets the kernel take, block or refuse.
//! So a write is short, and a socket is unwritable, only on the kernel's word.

#![allow(unsafe_code)] // It hands pieces of the ring to a source.

use rustix::io::Errno;
use tollfree_mem::bulk::Stores;
use tollfree_mem::clock;
use tollfree_mem::ring::{CAPACITY, Corrupt, Producer, Span};
use tollfree_mem::wait::Peer;
use tollfree_observe::{Counter, Reason};

use crate::Result;
use crate::bell::Ringer;
use crate::buffers::Source;
use crate::end::{Direction, Stream};
use crate::events::OUT;
use crate::lane::Route;
use crate::link::View;
use crate::phase::Phase;
use crate::{relay, sys};

/// A longer write is published in pieces, so that the reader copies one while the writer copies the next. A shorter
/// one is never split, so concurrent writers interleave no more finely than they do in the kernel.
pub(crate) const PIECE: usize = 64 << 10;

/// How far a write got.
#[derive(Clone, Copy, Debug)]
pub enum Written {
    /// The source has no more.
    All,
    /// The ring is full. Wait for the reader, or send the rest through the kernel.
    Full(Shortfall),
    /// The rest must go through the kernel.
    Kernel,
}

/// The room that a writer lacks. It is valid as long as a [`Watch`](crate::Watch) is.
#[derive(Clone, Copy, Debug)]
pub struct Shortfall {
    view: View,
    producer: Producer,
    wanted: usize,
}

impl Shortfall {
    /// Whether the reader has made that room since.
    pub fn is_made_up(&self) -> bool {
        let mut producer = self.producer;
        !producer.unconsumed(&self.view.outgoing().ring).is_ok_and(|unread| CAPACITY - unread.size() < self.wanted)
    }

    /// What the writer can hope of the reader, given whether this thread has just rung a bell.
    pub fn peer(&self, rung: bool) -> Peer {
        self.view.peer(rung)
    }
}

impl Stream<'_> {
    /// Writes to the ring what the source has beyond `done`, and adds that to `done`.
    #[inline]
    pub fn write(&mut self, source: &impl Source, done: &mut usize, ringer: &mut Ringer) -> Result<Written> {
        let Some(view) = self.view() else { return Ok(Written::Kernel) };
        view.note_cpu();
        self.heed_switches(view);
        match self.fill(view, source, done, ringer) {
            Ok(Written::Kernel) => {}
            Ok(written) => return Ok(written),
            Err(Corrupt) => self.break_off(Reason::Garbled),
        }
        if *done == 0 { self.before_kernel_write() } else { Ok(()) }.map(|()| Written::Kernel)
    }

    /// Gives the error that the kernel would have had for a write. Call it before each one that skips `write`.
    pub fn before_kernel_write(&mut self) -> Result<()> {
        let Some(view) = self.view() else { return Ok(()) };
        self.next(view);
        if self.end.tx.is_sealed() {
            self.check_on_peer(clock::now());
        }
        // A Unix socket keeps its error for a read. `PIPE` comes from the kernel itself, with the signal.
        match self.end.error.take_if(|_| self.end.tcp) {
            Some(Errno::PIPE) | None => Ok(()),
            Some(error) => Err(error),
        }
    }

    #[inline]
    fn fill(
        &mut self,
        view: View,
        source: &impl Source,
        done: &mut usize,
        ringer: &mut Ringer,
    ) -> Result<Written, Corrupt> {
        let lane = view.outgoing();
        if self.end.tx.route(lane)? != Route::Kernel {
            let now = clock::now();
            self.check_on_peer(now);
            if now > self.end.ring_until && *done < source.size() {
                return Ok(Written::Kernel);
            }
        }
        while *done < source.size() {
            match self.end.tx.route(lane)? {
                Route::Ring => {}
                Route::Invited if self.may_open() && self.end.tx.open(lane)? => {}
                _ => return Ok(Written::Kernel),
            }
            let wanted = (source.size() - *done).min(PIECE);
            let room = self.end.tx.room(lane, wanted)?;
            if room.size() < wanted {
                return Ok(Written::Full(Shortfall { view, producer: self.end.tx.producer(), wanted }));
            }
            let copied = self.end.stores.run(wanted, |stores| copy(view, room, source, *done, stores));
            let Some(count) = copied else { return Ok(Written::Kernel) };
            if self.end.tx.publish(lane, count) {
                *done += count;
                self.count(Counter::RingOut, count);
                self.note_promoted();
                self.wake_reader(view, ringer);
                if count < wanted {
                    break;
                }
            } else if self.end.tx.route(lane)? == Route::Ring {
                return Err(Corrupt);
            }
        }
        Ok(Written::All)
    }

    fn may_open(&mut self) -> bool {
        let clear = self.end.in_kernel[Direction::Out as usize] == 0 && !self.end.corked && self.end.pause.is_none();
        // An open ring polls as writable, so the kernel must have room for what may spill from it.
        let writable = |stream: &Self| sys::poll([(stream.holder.socket, OUT)], 0) == [OUT];
        clear && self.unconsumed() == 0 && writable(self) && self.take_baseline()
    }

    /// Notes whether a kernel write holds its bytes back for more, as with `MSG_MORE`.
    pub fn set_corked(&mut self, corked: bool) {
        self.end.corked = corked;
    }

    /// Whether a full ring is worth waiting for. It is not if recent waits ended in a spill anyway.
    pub fn has_patience(&mut self) -> bool {
        self.end.patience.allows()
    }

    /// Records whether a write that waited for room got it.
    pub fn end_waiting_for_room(&mut self, rewarded: bool) {
        self.want_room(false);
        if rewarded { self.end.patience.succeeded() } else { self.end.patience.failed(1) }
    }

    /// The answer to `SIOCOUTQ`, given the kernel's.
    pub fn send_queue(&mut self, kernel: usize) -> usize {
        match self.phase() {
            // TCP counts what is not acknowledged, and a ring's bytes have all arrived.
            _ if self.end.tcp => kernel,
            Phase::Relayed if kernel <= relay::GUARD_MEMORY => 0,
            _ => kernel + self.unconsumed(),
        }
    }

    /// The bytes in the outgoing ring that the peer has not read.
    pub fn unconsumed(&mut self) -> usize {
        self.view().and_then(|view| self.end.tx.unconsumed(view.outgoing()).ok()).map_or(0, Span::size)
    }
}

#[inline(always)]
pub(crate) fn copy(view: View, room: Span, source: &impl Source, at: usize, stores: Stores) -> Option<usize> {
    if let Some(to) = view.outgoing_bytes(room) {
        // SAFETY: the room lies within the ring, and the caller asked for no more than the source offers.
        return unsafe { source.get(at, to, room.size(), stores) };
    }
    let mut done = 0;
    for (to, size) in view.outgoing_pieces(room) {
        // SAFETY: as above.
        let count = unsafe { source.get(at + done, to, size, stores)? };
        done += count;
        if count < size {
            break;
        }
    }
    Some(done)
}
