//! Filling the outgoing ring: opening it, copying a write's bytes, and waking the reader.
//!
//! Nothing here waits. [`send`](crate::send) does that.

use core::sync::atomic::Ordering::Relaxed;

use tollfree_observe::{Counter, Reason};
use tollfree_shm::bulk::{LONG, Stores};
use tollfree_shm::ring::{Corrupt, Producer, Span};
use tollfree_sys::clock::{self};
use tollfree_sys::events::OUT;
use tollfree_sys::{Errno, Result};

use crate::buffers::{PIECE, Source};
use crate::call::ThreadState;
use crate::connection::Connection;
use crate::env::Env;
use crate::kind::Kind;
use crate::layout::{Channel, flags};
use crate::order::Route;
use crate::stamps::Stamp;
use crate::state::{Count, Direction, Output};

/// This many kernel writes with no read between them are a stream, whose reader will not catch up unless it is waited for.
const STREAM: u8 = 4;
/// A Unix socket splits a longer write too, whatever its send buffer.
const KERNEL_PIECE: usize = 36 << 10;

/// What a writer needs of the reader.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    /// Room for this many bytes.
    Room(Producer, usize),
    /// A higher count of kernel bytes read than this.
    CatchingUp(i64),
    /// A gateway, to take its grant to the reader.
    Gateway,
}

/// Why the ring took no more.
pub(crate) enum Stop {
    /// The source has no more.
    Done,
    /// The reader has to move first.
    Wait(Awaited),
    /// The rest must go through the kernel.
    Kernel,
}

impl<E: Env> Connection<'_, E> {
    /// Whatever does not have to come before the bytes move comes after, while the peer is already at work.
    #[inline(always)]
    pub(crate) fn write_to_open_ring(&mut self, source: &impl Source, thread: &ThreadState) -> bool {
        let size = source.size();
        // Only a promoted connection has no reason to be in the kernel.
        let Some(mapped) = self.mapped.get().filter(|_| size < LONG && self.shared.reason.is_none()) else {
            return false;
        };
        let (channel, half) = (&mapped.channel, mapped.channel.own());
        if !self.shared.tx.takes_ring() || self.env.is_diverted() || self.env.coarse_now() > self.shared.ring_until {
            return false;
        }
        let Some(room) = self.shared.tx.room(half, size).ok().filter(|room| room.size() == size) else { return false };
        if copy(channel, room, source, 0, Stores::Cached) != Some(size) {
            return false;
        }
        let (is_listed, mut now) = (channel.peer().has_declared(flags::LISTED), 0);
        if is_listed {
            now = self.env.recent_now(&thread.clock);
            Stamp::new(thread.clock.cycles(), thread.follows_kernel.take()).record(half, &mut self.shared.writes);
        }
        if !self.shared.tx.publish(half, size) {
            return false;
        }
        channel.prefetch_outgoing(self.shared.tx.producer().offset());
        let is_alive = self.wake_reader(channel, thread);
        half.note_cpu(self.env);
        if !is_listed {
            now = self.env.recent_now(&thread.clock);
        }
        if self.is_check_due(now) && self.was_written_in_vain(channel, size, now, is_alive) {
            return false;
        }
        self.count(Counter::RingOut, size);
        self.count_call();
        self.heed_peers_switch(channel);
        true
    }

    /// Writes to the ring what the source has beyond `done`, and adds that to `done`.
    #[inline]
    pub(crate) fn write(&mut self, source: &impl Source, done: &mut usize, thread: &ThreadState) -> Result<Stop> {
        let Some(channel) = self.channel() else { return Ok(Stop::Kernel) };
        channel.own().note_cpu(self.env);
        self.heed_switches(channel);
        match self.fill(channel, source, done, thread) {
            // A reader on another host is not waited for.
            Ok(Stop::Kernel | Stop::Wait(_)) if self.is_remote() => {
                if self.would_block_unserved(channel, source.size() - *done) {
                    return Ok(Stop::Wait(Awaited::Gateway));
                }
            }
            Ok(Stop::Kernel) => {}
            Ok(stop) => return Ok(stop),
            Err(Corrupt) => self.abort(Reason::Garbled),
        }
        if *done == 0 {
            self.take_write_error()?;
        }
        Ok(Stop::Kernel)
    }

    #[inline]
    fn fill(
        &mut self,
        channel: &Channel,
        source: &impl Source,
        done: &mut usize,
        thread: &ThreadState,
    ) -> core::result::Result<Stop, Corrupt> {
        let half = channel.own();
        if self.shared.tx.route(half)? != Route::Kernel {
            let now = self.env.now();
            self.check_liveness(now);
            if now > self.shared.ring_until && *done < source.size() {
                return Ok(Stop::Kernel);
            }
        }
        while *done < source.size() {
            let route = self.shared.tx.route(half)?;
            if let Some(stop) = (route != Route::Ring).then(|| self.open_ring(channel, route)).flatten() {
                return Ok(stop);
            }
            // Two pieces at a time let the reader copy one while the writer copies the next.
            let limit = self.shared.tx.producer().limit();
            let wanted =
                (source.size() - *done).min(if limit < 2 * KERNEL_PIECE { limit } else { PIECE.min(limit / 2) });
            let room = self.shared.tx.room(half, wanted)?;
            if room.size() < wanted && self.shared.tx.is_narrow {
                if self.widen() {
                    continue;
                }
                self.count(Counter::Spills, 1);
                return Ok(Stop::Kernel);
            }
            if room.size() < wanted {
                return Ok(Stop::Wait(Awaited::Room(*self.shared.tx.producer(), wanted)));
            }
            let copied = self.shared.stores.run(wanted, |stores| copy(channel, room, source, *done, stores));
            let Some(count) = copied else { return Ok(Stop::Kernel) };
            if *done == 0 {
                Stamp::new(clock::cycles(), thread.follows_kernel.take()).record(half, &mut self.shared.writes);
            }
            if !self.shared.tx.publish(half, count) {
                return self.shared.tx.route(half).map(|_| Stop::Kernel);
            }
            *done += count;
            self.count(Counter::RingOut, count);
            self.count_call();
            self.note_promoted();
            self.wake_reader(channel, thread);
            if count < wanted {
                break;
            }
        }
        Ok(Stop::Done)
    }

    /// Opens the ring, or says why not.
    fn open_ring(&mut self, channel: &Channel, route: Route) -> Option<Stop> {
        let (shared, half) = (&*self.shared, channel.own());
        let is_held = shared.in_kernel[Direction::Out as usize] > 0 || shared.output != Output::Flushed;
        let is_ruled_out = is_held || shared.pause.is_some() || shared.tx.is_sealed() || shared.tx.is_open();
        // A reader that is busy with a stream is mostly inside a read, where it does not invite.
        let is_stream = shared.spills_in_a_row >= STREAM && channel.peer().has_declared(flags::COUNTING);
        // A far reader may take the kernel's bytes as far as the grant, which a short write has not reached.
        let is_short = shared.remote.is_some_and(|remote| remote.granted != shared.tx.kernel_position());
        if is_ruled_out || is_short || (route == Route::Kernel && !is_stream) {
            return Some(Stop::Kernel);
        }
        let (is_tcp, read) = (self.kind() == Kind::Tcp, half.ring.count());
        let is_unsure = is_tcp && !self.shared.tx.has_opened() && self.shared.behind_at.is_none();
        if is_unsure && !self.check_count() {
            return Some(Stop::Kernel);
        }
        let is_behind = match self.kind() {
            Kind::Tcp => read < self.shared.tx.kernel_position(),
            Kind::Unix => self.shared.behind_at == Some(read) || self.has_send_queue(),
        };
        if is_behind {
            self.shared.behind_at = Some(read);
            return Some(if is_stream { Stop::Wait(Awaited::CatchingUp(read)) } else { Stop::Kernel });
        }
        // An open ring polls as writable, so the kernel must be.
        let is_writable = || self.env.poll([(self.local.socket, OUT)], 0) == [OUT];
        if route != Route::Invited || !is_writable() || (is_tcp && !is_unsure && !self.check_count()) {
            return Some(Stop::Kernel);
        }
        let is_known = !is_tcp && self.shared.count == Count::Whole;
        match &mut self.shared.remote {
            Some(remote) if remote.granted != read => return Some(Stop::Kernel),
            Some(remote) => remote.kernel_writes = 0,
            // Relaxed: opening the ring publishes it.
            None => half.extension.sent.store(if is_known { self.shared.tx.kernel_position() } else { -1 }, Relaxed),
        }
        // Checking the count may have found that it was too low.
        if (is_tcp && read != self.shared.tx.kernel_position()) || !self.shared.tx.open(half) {
            return Some(Stop::Kernel);
        }
        self.shared.spills_in_a_row = 0;
        self.shared.tx.rewind(half);
        None
    }

    /// Gives the error that the kernel would have had for a write.
    pub(crate) fn take_write_error(&mut self) -> Result<()> {
        let Some(channel) = self.channel() else { return Ok(()) };
        self.next(channel);
        if self.shared.tx.is_sealed() {
            self.check_liveness(self.env.now());
        }
        // A Unix socket keeps its error for a read. `PIPE` comes from the kernel itself, with the signal.
        let kind = self.kind();
        match self.take_error_if(|_| kind == Kind::Tcp) {
            Some(Errno::PIPE) | None => Ok(()),
            Some(error) => Err(error),
        }
    }

    /// The bytes in the outgoing ring that the peer has not read.
    pub(crate) fn unconsumed(&mut self) -> usize {
        self.channel().and_then(|channel| self.shared.tx.unconsumed(channel.own()).ok()).map_or(0, Span::size)
    }
}

#[inline(always)]
fn copy(channel: &Channel, room: Span, source: &impl Source, at: usize, stores: Stores) -> Option<usize> {
    let [first, rest] = channel.outgoing(room);
    if rest.size() == 0 {
        return source.get(at, first, stores);
    }
    let count = source.get(at, first, stores)?;
    if count < first.size() { Some(count) } else { Some(count + source.get(at + count, rest, stores)?) }
}
