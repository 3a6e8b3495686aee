//! Gathering a read's bytes from the kernel and the ring, as if they were one queue. Nothing here waits.

use tollfree_observe::{Counter, Reason};
use tollfree_shm::ring::{Corrupt, Span};
use tollfree_shm::window::Window;
use tollfree_sys::events::RDHUP;
use tollfree_sys::{Errno, Kernel, RawFd, Result};

use crate::buffers::Sink;
use crate::connection::Connection;
use crate::env::Env;
use crate::kind::Kind;
use crate::layout::{Channel, flags};
use crate::options::Ancillary;
use crate::order::{self, Claim, Next};
use crate::state::{Direction, Input, Phase, Reader};

/// A read gives up for now after this many turns, so that a peer which keeps changing the ring cannot hold the lock.
const MOST_TURNS: usize = 64;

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
            let outcome = continue_from_kernel(self.env, self.local.socket, sink, at, sink.size() - at);
            return outcome.inspect(|&count| self.count_kernel_bytes(Direction::In, count));
        };
        if self.shared.reader < Reader::Invited {
            self.consider_inviting(channel);
        }
        channel.own().note_cpu(self.env);
        self.heed_switches(channel);
        let mut done = 0;
        for _ in 0..MOST_TURNS {
            let (at, room) = (at + done, sink.size() - at - done);
            let outcome = match self.next(channel) {
                Next::Ring(span) => match self.take(channel, span.take(room), sink, at) {
                    // The kernel's bytes may follow.
                    Some(Ok(count)) if count == span.size() && count < room && !self.shared.rx.is_open() => {
                        done += count;
                        if sink.is_complete() { break } else { continue }
                    }
                    outcome => outcome,
                },
                Next::Nothing if done == 0 && self.shared.input == Input::ShutDown && self.is_bound() => return Ok(0),
                Next::Nothing => break,
                Next::Kernel if done > 0 && self.is_at_mark() => break,
                Next::Kernel => match self.read_kernel(channel, |this| this.receive(channel, sink, at, room, false)) {
                    Some(Ok(0)) if at == 0 && room > 0 => return self.end_of_stream(channel),
                    outcome => outcome,
                },
            };
            match outcome {
                Some(Ok(count)) => return Ok(done + count),
                Some(Err(error)) if done == 0 => return Err(error),
                Some(Err(_)) => break,
                None => {}
            }
        }
        if done > 0 { Ok(done) } else { Err(Errno::AGAIN) }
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
        let mut next = self.look(channel);
        if self.shared.reader == Reader::Invited && (next != Next::Kernel && !self.shared.rx.claim().may_repeat()) {
            self.check_first_count(channel);
            next = self.look(channel);
        }
        if self.shared.rx.is_sealed() && self.has_rings() {
            self.finish_draining(channel, next);
        }
        if self.phase() == Phase::Aborted { Next::Kernel } else { next }
    }

    /// Where the next bytes are, and no more.
    pub(crate) fn look(&mut self, channel: &Channel) -> Next {
        let look = |this: &mut Self| {
            this.shared.rx.next(channel.peer()).unwrap_or_else(|Corrupt| {
                this.abort(Reason::Garbled);
                Next::Kernel
            })
        };
        let mut next = look(self);
        if !self.shared.rx.is_sealed() {
            return next;
        }
        if self.notice_break(channel) {
            return Next::Kernel;
        }
        if self.shared.rx.claim().may_repeat() && self.discard_repeats(channel) {
            next = look(self);
        }
        if let (Claim::Exported(start), Next::Ring(span)) = (self.shared.rx.claim(), next) {
            let Ok(position) = self.marks().read_position(start) else {
                self.abort(Reason::Shared);
                return Next::Kernel;
            };
            self.shared.exported = position.saturating_sub(start).min(span.size() as u32);
            next = Some(span.skip(self.shared.exported as usize))
                .filter(|rest| rest.size() > 0)
                .map_or(Next::Kernel, Next::Ring);
        }
        // A relay marks the socket before it takes a byte, so this comes after the look.
        if self.notice_relay() { Next::Nothing } else { next }
    }

    /// Moves the bytes of the last look to a sink. `None` means that someone else was quicker.
    #[inline]
    fn take(&mut self, channel: &Channel, span: Span, sink: &mut impl Sink, at: usize) -> Option<Result<usize>> {
        channel.prefetch_outgoing(self.shared.tx.producer().offset());
        let count = match sink.room_for_good() {
            None => match copy(channel, span, sink, at).map(|count| (count, self.consume(channel, count))) {
                Ok((count, taken)) if taken == count => Ok(count),
                Ok((_, 0)) => return None,
                Ok((count, taken)) => copy(channel, span.take(count).skip(count - taken), sink, at),
                Err(error) => Err(error),
            },
            Some(room) => self.take_in_stages(channel, span, room, sink)?,
        };
        if let Ok(count) = count {
            self.label_ring_bytes(sink);
            self.count(Counter::RingIn, count);
            self.count_call();
            self.note_promoted();
            self.wake_writer(channel);
        }
        Some(count)
    }

    /// For a sink that cannot give bytes back: they are taken before it gets them.
    #[cold]
    fn take_in_stages(
        &mut self,
        channel: &Channel,
        mut span: Span,
        mut room: Result<usize>,
        sink: &mut impl Sink,
    ) -> Option<Result<usize>> {
        let (mut stage, mut done) = ([0; libc::PIPE_BUF], 0);
        while let (Ok(size), 1..) = (room, span.size()) {
            let piece = span.take(size.min(stage.len()));
            let (staged, [first, rest]) = (Window::over(&mut stage).take(piece.size()), channel.incoming(piece));
            staged.copy_from(first);
            staged.skip(first.size()).copy_from(rest);
            let staged = staged.skip(piece.size() - self.consume(channel, piece.size()));
            if staged.size() == 0 {
                return (done > 0).then_some(Ok(done));
            }
            room = sink.put(0, staged).and_then(|count| {
                done += count;
                sink.room_for_good().unwrap_or(Ok(size))
            });
            span = span.skip(piece.size());
        }
        Some(if done > 0 { Ok(done) } else { room.map(|_| 0) })
    }

    /// Claims the first `count` bytes of the last look. Returns how many of them it got, which are the last ones.
    #[inline]
    fn consume(&mut self, channel: &Channel, count: usize) -> usize {
        if let Claim::Exported(start) = self.shared.rx.claim() {
            let taken = self.marks().take(start + self.shared.exported, count);
            self.shared.exported += if taken.is_ok_and(|taken| taken > 0) { count as u32 } else { 0 };
            return taken.inspect_err(|_| self.abort(Reason::Shared)).unwrap_or(0);
        }
        let is_taken = self.shared.rx.take(channel.peer(), count);
        if !is_taken && !order::is_sealed(channel.peer()) {
            self.abort(Reason::Garbled);
        }
        if is_taken { count } else { 0 }
    }

    /// Runs a read from the kernel, unless the ring turns out to come first.
    fn read_kernel<T>(&mut self, channel: &Channel, read: impl FnOnce(&mut Self) -> T) -> Option<T> {
        if self.shared.rx.is_sealed() {
            return Some(read(self));
        }
        self.shared.rx.withdraw(channel.peer());
        let outcome = (self.look(channel) == Next::Kernel).then(|| read(self));
        self.renew_invitation(channel);
        outcome
    }

    fn receive(
        &mut self,
        channel: &Channel,
        sink: &mut impl Sink,
        at: usize,
        size: usize,
        peek: bool,
    ) -> Result<usize> {
        let size = size.min(self.shared.rx.kernel_room());
        let outcome = match peek {
            true => sink.receive(self.env, self.local.socket, at, size, true),
            false => continue_from_kernel(self.env, self.local.socket, sink, at, size),
        };
        match outcome {
            Ok(count) if !peek => self.count_kernel_bytes(Direction::In, count),
            Err(Errno::CONNRESET) => {
                self.shared.health = self.shared.health.after_reset();
                self.shared.tx.abandon(channel.own());
                // Another reader has emptied the queue, and this call will report only the bytes that it has.
                if at > 0 && self.kind() == Kind::Tcp {
                    self.defer(Errno::CONNRESET);
                }
            }
            _ => {}
        }
        outcome
    }

    /// The kernel says that the stream has ended. It does not know of bytes left in the outgoing ring.
    fn end_of_stream(&mut self, channel: &Channel) -> Result<usize> {
        self.ask_kernel(channel, self.env.now());
        if self.hidden_end() != 0 {
            return Err(Errno::AGAIN);
        }
        if self.awaits_relay(channel) {
            self.reset(Errno::CONNRESET);
        }
        self.take_error_if(|error| error != Errno::PIPE).map_or(Ok(0), Err)
    }

    /// Takes the pending error, if it is `wanted`. The kernel gives one to only one holder.
    pub(crate) fn take_error_if(&mut self, wanted: impl FnOnce(Errno) -> bool) -> Option<Errno> {
        let error = self.shared.health.take_error(wanted)?;
        self.channel().inspect(|channel| channel.own().declare(flags::REPORTED));
        Some(error)
    }

    /// Call this when the program's own read finds the end. Another thread may have written to a ring since it began.
    #[cold]
    pub(crate) fn confirm_end(&mut self) -> Result<usize> {
        let outcome = self.channel().map_or(Ok(0), |channel| self.end_of_stream(channel));
        // That read was not bound to a gateway, so it has had every byte.
        if outcome == Err(Errno::AGAIN) { Ok(0) } else { outcome }
    }

    /// Keeps an error that the kernel gave up to a call that had already moved bytes.
    pub fn defer(&mut self, error: Errno) {
        if matches!(error, Errno::CONNRESET | Errno::TIMEDOUT | Errno::CONNABORTED) && self.has_rings() {
            let health = self.shared.health;
            self.shared.health =
                if error == Errno::CONNRESET { health.after_reset() } else { health }.with_error(error);
        }
    }

    /// Like [`read`](Self::read) from offset zero, but leaves the bytes unread.
    pub(crate) fn peek(&mut self, sink: &mut impl Sink) -> Result<usize> {
        self.prepare_sink(sink);
        let Some(channel) = self.channel() else {
            return sink.receive(self.env, self.local.socket, 0, sink.size(), true);
        };
        self.next(channel);
        self.shared.rx.withdraw(channel.peer());
        let outcome = self.peek_withdrawn(channel, sink);
        self.renew_invitation(channel);
        outcome
    }

    fn peek_withdrawn(&mut self, channel: &Channel, sink: &mut impl Sink) -> Result<usize> {
        let (size, span) = match self.next(channel) {
            Next::Ring(span) => (sink.size(), span),
            Next::Nothing if self.shared.input == Input::ShutDown && self.is_bound() => return Ok(0),
            Next::Nothing => return Err(Errno::AGAIN),
            Next::Kernel => {
                let count = self.receive(channel, sink, 0, sink.size(), true)?;
                return if count == 0 && sink.size() > 0 { self.end_of_stream(channel) } else { Ok(count) };
            }
        };
        let urgent = || self.shared.rx.is_sealed() && self.env.at_mark(self.local.socket);
        let may_join = !self.shared.rx.is_open() && self.shared.ancillary != Ancillary::Credentials;
        let mut after = 0;
        if may_join && span.size() < size && self.env.queued(self.local.socket) > 0 && !urgent() {
            // The writer says that it is resending before the kernel has a byte of that.
            if self.look(channel) == Next::Ring(span)
                && !self.shared.rx.claim().may_repeat()
                && self.shared.rx.kernel_room() > 0
            {
                after = self.receive(channel, sink, span.size(), size - span.size(), true).unwrap_or(0);
            }
            // Another holder that has emptied the ring meanwhile may have read the bytes that followed it, too.
            if after > 0 && self.is_shared() && self.look(channel) != Next::Ring(span) {
                after = 0;
            }
        }
        self.label_ring_bytes(sink);
        order::note_seen(channel.peer());
        Ok(copy(channel, span.take(size), sink, 0)? + after)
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
