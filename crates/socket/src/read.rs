//! Reading a connection that is, or has been, linked. One call gathers across the kernel and the ring, as if they were one queue.

#![allow(unsafe_code)] // It hands pieces of the ring to a sink.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::sockopt::socket_error;
use tollfree_mem::clock;
use tollfree_mem::ring::{Corrupt, Span};
use tollfree_observe::{Counter, Reason};

use crate::Result;
use crate::ancillary::Ancillary;
use crate::buffers::Sink;
use crate::end::{Direction, Stream};
use crate::events::RDHUP;
use crate::lane::Next;
use crate::link::View;
use crate::sys;

impl Stream<'_> {
    /// Reads what is there into the sink, from offset `at`. Returns how many bytes, zero at the end of the stream, or
    /// `AGAIN`. An error that follows some bytes is left for the next call.
    #[inline]
    pub fn read(&mut self, sink: &mut impl Sink, at: usize) -> Result<usize> {
        self.prepare_sink(sink);
        let result = self.read_next(sink, at);
        if at > 0 && result == Ok(0) && !self.end.tcp {
            // A Unix socket that is waiting for all takes the error that ends the wait, and reports only its bytes.
            self.take_error(socket_error(self.socket()).ok().and_then(Result::err).map_or(0, Errno::raw_os_error));
        }
        result
    }

    #[inline]
    fn read_next(&mut self, sink: &mut impl Sink, at: usize) -> Result<usize> {
        let Some(view) = self.view() else { return continue_from_kernel(self.socket(), sink, at, sink.size() - at) };
        if !self.end.rx.is_invited() {
            self.consider_inviting(view);
        }
        view.note_cpu();
        self.heed_switches(view);
        match self.next(view) {
            Next::Ring(span) if self.end.rx.is_open() => self.take(view, span.take(sink.size() - at), sink, at),
            Next::Nothing => Err(Errno::AGAIN),
            next => self.gather(view, next, sink, at),
        }
    }

    /// Where the next bytes are. Looking also does whatever the peer's last move calls for.
    #[inline(always)]
    pub(crate) fn next(&mut self, view: View) -> Next {
        match self.end.rx.next(view.incoming()) {
            Ok(next) if self.end.counted && !self.end.rx.is_sealed() => next,
            _ => self.next_with_care(view),
        }
    }

    #[cold]
    fn next_with_care(&mut self, view: View) -> Next {
        if !self.end.counted && self.end.rx.epoch() > 0 {
            self.check_first_mark(view);
        }
        self.conclude_recall(view, 0);
        let mut next = self.look(view);
        if self.end.rx.is_sealed() {
            self.check_final_count(view);
            if self.end.broken {
                next = Next::Kernel;
            }
            self.wind_down(view, next);
        }
        next
    }

    /// Where the next bytes are, and no more.
    pub(crate) fn look(&mut self, view: View) -> Next {
        self.end.rx.next(view.incoming()).unwrap_or_else(|Corrupt| {
            self.break_off(Reason::Garbled);
            Next::Kernel
        })
    }

    #[inline]
    fn take(&mut self, view: View, span: Span, sink: &mut impl Sink, at: usize) -> Result<usize> {
        view.claim_line(&self.end.tx);
        let count = copy(view, span, sink, at)?;
        self.end.rx.consume(view.incoming(), count);
        self.label_ring_bytes(sink);
        self.count(Counter::RingIn, count);
        self.note_promoted();
        self.offer_room(view);
        Ok(count)
    }

    fn gather(&mut self, view: View, mut next: Next, sink: &mut impl Sink, at: usize) -> Result<usize> {
        let mut done = 0;
        loop {
            let room = sink.size() - at - done;
            let (wanted, outcome) = match next {
                Next::Ring(span) => (span.size(), self.take(view, span.take(room), sink, at + done)),
                _ if done > 0 && self.is_at_mark() => return Ok(done),
                _ => match self.kernel_limit(view, next, room) {
                    Ok(0) => (0, Err(Errno::AGAIN)),
                    Ok(limit) => (limit, self.receive(view, sink, at + done, limit.min(room), false)),
                    Err(changed) => {
                        next = changed;
                        continue;
                    }
                },
            };
            match outcome {
                Ok(0) if at + done == 0 && room > 0 => return self.end_of_stream(view, next),
                Ok(count) if count < wanted || count == room || sink.is_complete() => return Ok(done + count),
                Ok(count) => done += count,
                Err(error) if done == 0 => return Err(error),
                Err(_) => return Ok(done),
            }
            if matches!(next, Next::Spilled(_)) && self.look(view) == Next::Spilled(0) {
                return Ok(done);
            }
            next = self.next(view);
        }
    }

    /// How many bytes may be taken from the kernel now, or where the next bytes are if that has changed.
    fn kernel_limit(&mut self, view: View, next: Next, room: usize) -> Result<usize, Next> {
        match next {
            Next::Kernel => Ok(usize::MAX),
            Next::Nothing | Next::Ring(_) => Ok(0),
            // A write that is in progress has not been counted yet.
            Next::Spilled(known) if known < room.max(1) => {
                let queued = sys::queued(self.socket());
                match self.next(view) {
                    Next::Spilled(known) => Ok(known.max(queued)),
                    changed => Err(changed),
                }
            }
            Next::Before(count, _) | Next::Spilled(count) => Ok(count),
        }
    }

    fn receive(&mut self, view: View, sink: &mut impl Sink, at: usize, size: usize, peek: bool) -> Result<usize> {
        let outcome = match peek {
            true => sink.receive(self.socket(), at, size, true),
            false => continue_from_kernel(self.socket(), sink, at, size),
        };
        match outcome {
            Ok(count) if !peek => self.count_kernel_bytes(Direction::In, count),
            Err(Errno::CONNRESET) => {
                self.end.kernel_reset = true;
                self.end.tx.abandon(view.outgoing());
            }
            _ => {}
        }
        outcome
    }

    /// The kernel says that the stream has ended. It does not know of bytes left in either ring.
    fn end_of_stream(&mut self, view: View, next: Next) -> Result<usize> {
        self.probe(view, clock::now());
        if matches!(next, Next::Before(..)) && !self.end.shut_for_reading {
            // Kernel bytes are missing, so the ring's must not be delivered as if they followed.
            if self.end.kernel_reset {
                self.end.rx.abandon(view.incoming());
            } else {
                self.break_off(Reason::Garbled);
            }
        }
        if self.awaits_relay(view) {
            self.reset(Errno::CONNRESET);
        }
        match self.end.error.take_if(|error| *error != Errno::PIPE) {
            Some(error) => Err(error),
            None => Ok(0),
        }
    }

    /// Keeps an error that the kernel gave up to a call that had already moved bytes.
    pub fn defer(&mut self, error: Errno) {
        if matches!(error, Errno::CONNRESET | Errno::TIMEDOUT | Errno::CONNABORTED) && self.is_linked() {
            self.end.error = Some(error);
        }
    }

    /// Like [`read`](Self::read) from offset zero, but leaves the bytes unread.
    pub fn peek(&mut self, sink: &mut impl Sink) -> Result<usize> {
        self.prepare_sink(sink);
        let Some(view) = self.view() else { return sink.receive(self.socket(), 0, sink.size(), true) };
        let (size, mut next) = (sink.size(), self.next(view));
        let (before, span) = loop {
            match next {
                Next::Ring(span) => break (0, span),
                Next::Before(before, span) if span.size() > 0 && before < size => break (before, span),
                _ => match self.kernel_limit(view, next, size) {
                    Ok(0) => return Err(Errno::AGAIN),
                    Ok(limit) => match self.receive(view, sink, 0, limit.min(size), true)? {
                        0 if size > 0 => return self.end_of_stream(view, next),
                        count => return Ok(count),
                    },
                    Err(changed) => next = changed,
                },
            }
        };
        // The kernel shows its bytes only from the first. Peeking at them shifted by the ring's length puts those that
        // follow the ring in their place, and the rest are then overwritten.
        let mut after = 0;
        let urgent = || self.end.rx.is_sealed() && sys::at_mark(self.socket());
        let may_join = !self.end.rx.is_open() && self.end.ancillary != Ancillary::Credentials;
        if may_join && before + span.size() < size && sys::queued(self.socket()) > before && !urgent() {
            after = self.receive(view, sink, span.size(), size - span.size(), true)?.saturating_sub(before);
        }
        if before > 0 {
            match self.receive(view, sink, 0, before, true)? {
                0 => return self.end_of_stream(view, next),
                count if count < before || after == 0 && sink.is_complete() => return Ok(count),
                _ => {}
            }
        }
        self.label_ring_bytes(sink);
        view.incoming().note_seen();
        Ok(before + copy(view, span.take(size - before), sink, before)? + after)
    }

    /// Whether the next byte is urgent, which ends a read. A peer seals its ring before it sends one.
    pub fn is_at_mark(&mut self) -> bool {
        self.end.rx.is_sealed() && !self.has_unread_ring_bytes() && sys::at_mark(self.socket())
    }

    /// How many bytes a read would find, given how many the kernel has just said that it holds.
    pub fn unread(&mut self, queued: usize) -> usize {
        let Some(view) = self.view() else { return queued };
        let next = self.next(view);
        view.incoming().note_seen();
        match next {
            Next::Before(before, span) if queued >= before => queued + span.size(),
            Next::Ring(span) => queued + span.size(),
            _ => queued,
        }
    }
}

/// Reads from the kernel. After some bytes, an error is left in the socket for the next call, and ends this one.
fn continue_from_kernel(socket: BorrowedFd<'_>, sink: &mut impl Sink, at: usize, size: usize) -> Result<usize> {
    let mut done = 0;
    loop {
        if at + done > 0 && sys::queued(socket) == 0 {
            let ended = done > 0 || sys::poll([(socket.as_raw_fd(), RDHUP)], 0) != [0] && sys::queued(socket) == 0;
            return if ended { Ok(done) } else { Err(Errno::AGAIN) };
        }
        let window = sink.window_size(at + done, size - done);
        let count =
            sink.receive(socket, at + done, window, false).or_else(|error| (done > 0).then_some(0).ok_or(error))?;
        done += count;
        if count < window || done == size || sink.is_complete() {
            return Ok(done);
        }
    }
}

#[inline]
fn copy(view: View, span: Span, sink: &mut impl Sink, at: usize) -> Result<usize> {
    let mut done = 0;
    for (from, size) in view.incoming_pieces(span) {
        // SAFETY: the piece lies within the ring, and the caller cut the span to fit the sink.
        match unsafe { sink.put(at + done, from, size) } {
            Ok(count) if count == size => done += count,
            Ok(count) => return Ok(done + count),
            Err(error) if done == 0 => return Err(error),
            Err(_) => break,
        }
    }
    Ok(done)
}
