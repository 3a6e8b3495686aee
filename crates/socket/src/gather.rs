//! Gathering a read's bytes from the kernel and the ring, as if they were one queue. Nothing here waits.

use tollfree_observe::{Counter, Reason};
use tollfree_shm::ring::{Corrupt, Span};
use tollfree_sys::events::RDHUP;
use tollfree_sys::{Errno, Kernel, RawFd, Result};

use crate::buffers::Sink;
use crate::connection::Connection;
use crate::env::Env;
use crate::kind::Kind;
use crate::layout::Channel;
use crate::options::Ancillary;
use crate::order::{self, Next};
use crate::state::{Direction, Input, Phase, Reader};

impl<E: Env> Connection<'_, E> {
    /// Reads what is there into the sink, from offset `at`. Returns how many bytes, zero at the end of the stream, or
    /// `AGAIN`. An error that follows some bytes is left for the next call.
    #[inline]
    pub(crate) fn read(&mut self, sink: &mut impl Sink, at: usize) -> Result<usize> {
        self.prepare_sink(sink);
        let result = self.read_next(sink, at);
        if at > 0 && result == Ok(0) && self.kind() != Kind::Tcp {
            // A Unix socket that is waiting for all takes the error that ends the wait, and reports only its bytes.
            self.take_error(
                self.env.option(self.local.socket, libc::SOL_SOCKET, libc::SO_ERROR).map_or(0, |[error]| error as i32),
            );
        }
        result
    }

    #[inline]
    fn read_next(&mut self, sink: &mut impl Sink, at: usize) -> Result<usize> {
        let Some(channel) = self.channel() else {
            return continue_from_kernel(self.env, self.local.socket, sink, at, sink.size() - at);
        };
        if self.shared.reader < Reader::Invited {
            self.consider_inviting(channel);
        }
        channel.own().note_cpu(self.env);
        self.heed_switches(channel);
        match self.next(channel) {
            Next::Ring(span) if self.shared.rx.is_open() => self.take(channel, span.take(sink.size() - at), sink, at),
            Next::Nothing => Err(Errno::AGAIN),
            next => self.gather(channel, next, sink, at),
        }
    }

    /// Where the next bytes are. Looking also does whatever the peer's last move calls for.
    #[inline(always)]
    pub(crate) fn next(&mut self, channel: &Channel) -> Next {
        match self.shared.rx.next(channel.peer()) {
            Ok(next) if self.shared.reader == Reader::Verified && !self.shared.rx.is_sealed() => next,
            _ => self.next_slowly(channel),
        }
    }

    #[cold]
    fn next_slowly(&mut self, channel: &Channel) -> Next {
        if self.shared.reader != Reader::Verified && self.shared.rx.epoch() > 0 {
            self.check_first_mark(channel);
        }
        self.await_resend(channel, 0);
        let mut next = self.look(channel);
        if self.shared.rx.is_sealed() {
            self.check_final_count(channel);
            if self.phase() == Phase::Aborted {
                next = Next::Kernel;
            }
            self.finish_draining(channel, next);
        }
        next
    }

    /// Where the next bytes are, and no more.
    pub(crate) fn look(&mut self, channel: &Channel) -> Next {
        self.shared.rx.next(channel.peer()).unwrap_or_else(|Corrupt| {
            self.abort(Reason::Garbled);
            Next::Kernel
        })
    }

    #[inline]
    fn take(&mut self, channel: &Channel, span: Span, sink: &mut impl Sink, at: usize) -> Result<usize> {
        channel.prefetch_outgoing(self.shared.tx.producer().offset());
        let count = copy(channel, span, sink, at)?;
        self.shared.rx.consume(channel.peer(), count);
        self.label_ring_bytes(sink);
        self.count(Counter::RingIn, count);
        self.note_promoted();
        self.wake_writer(channel);
        Ok(count)
    }

    fn gather(&mut self, channel: &Channel, mut next: Next, sink: &mut impl Sink, at: usize) -> Result<usize> {
        let mut done = 0;
        loop {
            let room = sink.size() - at - done;
            let (wanted, outcome) = match next {
                Next::Ring(span) => (span.size(), self.take(channel, span.take(room), sink, at + done)),
                _ if done > 0 && self.is_at_mark() => return Ok(done),
                _ => match self.kernel_limit(channel, next, room) {
                    Ok(0) => (0, Err(Errno::AGAIN)),
                    Ok(limit) => (limit, self.receive(channel, sink, at + done, limit.min(room), false)),
                    Err(changed) => {
                        next = changed;
                        continue;
                    }
                },
            };
            match outcome {
                Ok(0) if at + done == 0 && room > 0 => return self.end_of_stream(channel, next),
                Ok(count) if count < wanted || count == room || sink.is_complete() => return Ok(done + count),
                Ok(count) => done += count,
                Err(error) if done == 0 => return Err(error),
                Err(_) => return Ok(done),
            }
            if matches!(next, Next::Spilled(_)) && self.look(channel) == Next::Spilled(0) {
                return Ok(done);
            }
            next = self.next(channel);
        }
    }

    /// How many bytes may be taken from the kernel now, or where the next bytes are if that has changed.
    fn kernel_limit(&mut self, channel: &Channel, next: Next, room: usize) -> core::result::Result<usize, Next> {
        match next {
            Next::Kernel => Ok(usize::MAX),
            Next::Nothing | Next::Ring(_) => Ok(0),
            // A write that is in progress has not been counted yet.
            Next::Spilled(known) if known < room.max(1) => {
                let queued = self.env.queued(self.local.socket);
                match self.next(channel) {
                    Next::Spilled(known) => Ok(known.max(queued)),
                    changed => Err(changed),
                }
            }
            Next::Before(count, _) | Next::Spilled(count) => Ok(count),
        }
    }

    fn receive(
        &mut self,
        channel: &Channel,
        sink: &mut impl Sink,
        at: usize,
        size: usize,
        peek: bool,
    ) -> Result<usize> {
        let outcome = match peek {
            true => sink.receive(self.env, self.local.socket, at, size, true),
            false => continue_from_kernel(self.env, self.local.socket, sink, at, size),
        };
        match outcome {
            Ok(count) if !peek => self.count_kernel_bytes(Direction::In, count),
            Err(Errno::CONNRESET) => {
                self.shared.health = self.shared.health.after_reset();
                self.shared.tx.abandon(channel.own());
            }
            _ => {}
        }
        outcome
    }

    /// The kernel says that the stream has ended. It does not know of bytes left in either ring.
    fn end_of_stream(&mut self, channel: &Channel, next: Next) -> Result<usize> {
        self.ask_kernel(channel, self.env.now());
        if matches!(next, Next::Before(..)) && self.shared.input != Input::ShutDown {
            // Kernel bytes are missing, so the ring's must not be delivered as if they followed.
            if self.shared.health.is_reset() {
                self.shared.rx.abandon(channel.peer());
            } else {
                self.abort(Reason::Garbled);
            }
        }
        if self.awaits_relay(channel) {
            self.reset(Errno::CONNRESET);
        }
        match self.shared.health.take_error(|error| error != Errno::PIPE) {
            Some(error) => Err(error),
            None => Ok(0),
        }
    }

    /// Call this when the program's own read finds the end. Another thread may have written to a ring since it began.
    #[cold]
    pub(crate) fn confirm_end(&mut self) -> Result<usize> {
        self.channel().map_or(Ok(0), |channel| self.end_of_stream(channel, Next::Kernel))
    }

    /// Keeps an error that the kernel gave up to a call that had already moved bytes.
    pub fn defer(&mut self, error: Errno) {
        if matches!(error, Errno::CONNRESET | Errno::TIMEDOUT | Errno::CONNABORTED) && self.has_rings() {
            self.shared.health = self.shared.health.with_error(error);
        }
    }

    /// Like [`read`](Self::read) from offset zero, but leaves the bytes unread.
    pub(crate) fn peek(&mut self, sink: &mut impl Sink) -> Result<usize> {
        self.prepare_sink(sink);
        let Some(channel) = self.channel() else {
            return sink.receive(self.env, self.local.socket, 0, sink.size(), true);
        };
        let (size, mut next) = (sink.size(), self.next(channel));
        let (before, span) = loop {
            match next {
                Next::Ring(span) => break (0, span),
                Next::Before(before, span) if span.size() > 0 && before < size => break (before, span),
                _ => match self.kernel_limit(channel, next, size) {
                    Ok(0) => return Err(Errno::AGAIN),
                    Ok(limit) => match self.receive(channel, sink, 0, limit.min(size), true)? {
                        0 if size > 0 => return self.end_of_stream(channel, next),
                        count => return Ok(count),
                    },
                    Err(changed) => next = changed,
                },
            }
        };
        // The kernel shows its bytes only from the first. Peeking at them shifted by the ring's length puts those that
        // follow the ring in their place, and the rest are then overwritten.
        let mut after = 0;
        let urgent = || self.shared.rx.is_sealed() && self.env.at_mark(self.local.socket);
        let may_join = !self.shared.rx.is_open() && self.shared.ancillary != Ancillary::Credentials;
        if may_join && before + span.size() < size && self.env.queued(self.local.socket) > before && !urgent() {
            after = self.receive(channel, sink, span.size(), size - span.size(), true)?.saturating_sub(before);
        }
        if before > 0 {
            match self.receive(channel, sink, 0, before, true)? {
                0 => return self.end_of_stream(channel, next),
                count if count < before || (after == 0 && sink.is_complete()) => return Ok(count),
                _ => {}
            }
        }
        self.label_ring_bytes(sink);
        order::note_seen(channel.peer());
        Ok(before + copy(channel, span.take(size - before), sink, before)? + after)
    }

    /// Whether the next byte is urgent, which ends a read. A peer seals its ring before it sends one.
    pub(crate) fn is_at_mark(&mut self) -> bool {
        self.shared.rx.is_sealed() && !self.has_unread_ring_bytes() && self.env.at_mark(self.local.socket)
    }
}

/// Reads from the kernel. After some bytes, an error is left in the socket for the next call, and ends this one.
fn continue_from_kernel(
    kernel: &impl Kernel,
    socket: RawFd,
    sink: &mut impl Sink,
    at: usize,
    size: usize,
) -> Result<usize> {
    let mut done = 0;
    loop {
        if at + done > 0 && kernel.queued(socket) == 0 {
            let ended = done > 0 || (kernel.poll([(socket, RDHUP)], 0) != [0] && kernel.queued(socket) == 0);
            return if ended { Ok(done) } else { Err(Errno::AGAIN) };
        }
        let batch = sink.batch_size(at + done, size - done);
        let count = sink
            .receive(kernel, socket, at + done, batch, false)
            .or_else(|error| (done > 0).then_some(0).ok_or(error))?;
        done += count;
        if count < batch || done == size || sink.is_complete() {
            return Ok(done);
        }
    }
}

#[inline]
fn copy(channel: &Channel, span: Span, sink: &mut impl Sink, at: usize) -> Result<usize> {
    let mut done = 0;
    for piece in channel.incoming(span).into_iter().filter(|piece| piece.size() > 0) {
        match sink.put(at + done, piece) {
            Ok(count) if count == piece.size() => done += count,
            Ok(count) => return Ok(done + count),
            Err(error) if done == 0 => return Err(error),
            Err(_) => break,
        }
    }
    Ok(done)
}
