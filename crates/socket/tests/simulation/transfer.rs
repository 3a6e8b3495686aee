//! The program's reads and writes, made as a front end makes them, and shown to the oracle.

#![allow(unsafe_code)] // Buffers are lent as raw pointers.

use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL};
use tollfree_shm::bulk::Stores;
use tollfree_shm::window::Window;
use tollfree_socket::buffers::{Bytes, Message, Sink, Source, vector};
use tollfree_socket::kind::Kind;
use tollfree_socket::{recv, send};
use tollfree_sys::clock::{NEVER, SECOND};
use tollfree_sys::events::{ALWAYS, OUT, RDHUP};
use tollfree_sys::{Errno, Kernel, RawFd, Result};

use crate::coverage::Seen;
use crate::oracle::{self, Moment, Outcome};
use crate::scheduler::Killed;
use crate::thread::{Activity, Call, Thread};

/// A source with a switch point between the look at the ring and the publishing.
struct Outgoing<'a>(Bytes, &'a Thread);

impl Source for Outgoing<'_> {
    fn size(&self) -> usize {
        self.0.size()
    }

    fn get(&self, at: usize, to: Window<'_>, stores: Stores) -> Option<usize> {
        self.1.process.switch();
        self.0.get(at, to, stores)
    }
}

/// A sink with a switch point between the look at the ring and the copy.
struct Incoming<'a> {
    message: Message<'a>,
    thread: &'a Thread,
    /// Where the last piece of the ring ended.
    last_piece: *mut u8,
}

impl Sink for Incoming<'_> {
    fn size(&self) -> usize {
        self.message.size()
    }

    fn put(&mut self, at: usize, from: Window<'_>) -> Result<usize> {
        let world = &self.thread.process.world;
        self.thread.process.switch();
        self.thread.sleeps.set(0);
        world.coverage.note(Seen::Wraps, self.last_piece.addr() == from.as_ptr().addr() + tollfree_shm::ring::CAPACITY);
        self.last_piece = from.as_ptr().wrapping_add(from.size());
        self.message.put(at, from)
    }

    fn receive(&mut self, kernel: &impl Kernel, socket: RawFd, at: usize, size: usize, peek: bool) -> Result<usize> {
        self.message.receive(kernel, socket, at, size, peek).inspect(|_| self.thread.sleeps.set(0))
    }
}

impl Thread {
    /// Reads into a buffer, and returns the result unless a handler jumped out.
    pub fn read(&self, buffer: &mut [u8], flags: i32) -> Option<Result<usize>> {
        let (world, end, size) = (&self.process.world, self.process.end, buffer.len());
        let start = world.moment(end);
        self.status().wants_bytes.set(flags & (MSG_PEEK | MSG_WAITALL) != MSG_PEEK | MSG_WAITALL);
        let outcome = self.interruptible(|| {
            if !self.process.is_launched.get() {
                return self.kernel_read(buffer, flags);
            }
            if let Some(result) = self.try_read(buffer, flags) {
                return result;
            }
            let part = vector(buffer.as_mut_ptr(), size);
            // SAFETY: `part` and the buffer outlive the sink, which is not used once the program's own call has begun.
            let message = unsafe { Message::new(&part, 1, 0, (ptr::null_mut(), 0)) }.unwrap();
            let mut sink = Incoming { message, thread: self, last_piece: ptr::null_mut() };
            recv::recv(&Call::<false>(self), &mut sink, flags, || self.kernel_read(buffer, flags)).result()
        });
        self.status().wants_bytes.set(false);
        let taken = self.taken.take();
        let Some((result, signals)) = outcome else {
            world.oracle.borrow_mut().ends[end].is_told = true;
            return None;
        };
        world.scheduler.trace(format_args!("read: {result:?} at {taken:?}"));
        self.check_bytes(&buffer[..result.unwrap_or(0)], taken, flags & MSG_PEEK != 0, start);
        let call = Outcome {
            size,
            flags,
            timeout: self.timeout_for(flags),
            span: [start, world.moment(end)],
            signals,
            result,
        };
        self.note_result(result);
        world.oracle.borrow_mut().check_read(end, &call);
        Some(result)
    }

    fn check_bytes(&self, mut bytes: &[u8], taken: Vec<Range<usize>>, peek: bool, start: Moment) {
        let (oracle, end) = (self.process.world.oracle.borrow(), self.process.end);
        let expected = if peek { 0 } else { bytes.len() };
        assert_eq!(taken.iter().map(Range::len).sum::<usize>(), expected, "a read lost bytes that it took");
        if peek {
            return assert!(oracle.could_peek(end, start, bytes), "a peek showed wrong bytes: {start:?}");
        }
        for positions in taken {
            let piece = bytes.split_off(..positions.len()).unwrap();
            assert!(positions.start >= start.surely_read, "bytes were read after later ones: {positions:?}");
            assert!(piece == oracle::bytes(end ^ 1, positions.clone()), "a read gave wrong bytes: {positions:?}");
        }
    }

    fn try_read(&self, buffer: &mut [u8], flags: i32) -> Option<Result<usize>> {
        if flags & !MSG_DONTWAIT != 0 {
            return None;
        }
        let result = recv::try_recv(&Call::<false>(self), Window::over(buffer), flags != 0)?;
        self.process.world.coverage.note(Seen::FastReads, result.is_ok());
        Some(result)
    }

    fn kernel_read(&self, buffer: &mut [u8], flags: i32) -> Result<usize> {
        if self.is_aborted() {
            return Err(Errno::CANCELED);
        }
        let peek = flags & MSG_PEEK != 0;
        let (sockets, end, seen) = (&self.process.world.sockets, self.process.end, Cell::new(0));
        let (queued, is_tcp) =
            (|| sockets.borrow().all[end].received.len(), self.process.world.schedule.kind == Kind::Tcp);
        let has_ended = || sockets.borrow().events(end) & (RDHUP | ALWAYS) != 0;
        let waits_for_all = flags & MSG_WAITALL != 0 && (is_tcp || !peek);
        let step = |done| {
            if done > 0 && is_tcp && queued() == 0 {
                // TCP leaves its error for the next call.
                return Ok((done, has_ended()));
            }
            let at = if peek { 0 } else { done };
            let count = sockets.borrow_mut().recv(end, &mut buffer[at..], peek)?;
            if !peek {
                self.taken.borrow_mut().push(self.process.world.oracle.borrow_mut().take(end, count));
            }
            seen.set(if peek { queued() } else { 0 });
            let is_complete = count == 0 || at + count == buffer.len() || (peek && has_ended());
            Ok((at + count, is_complete || !waits_for_all))
        };
        self.kernel_call(flags, || queued() > seen.get() || has_ended(), step)
    }

    /// Writes the stream's next bytes, by way of the ring unless they are `kernel_only`.
    pub fn write(&self, size: usize, flags: i32, kernel_only: bool) {
        let (world, end, is_partial) =
            (&self.process.world, self.process.end, self.process.program().has_partial_writes);
        self.status().activity.set(Activity::BetweenCalls);
        world.scheduler.wait(NEVER, || !world.is_writing[end].replace(true));
        self.status().activity.set(Activity::InCall);
        let (start, position) = (world.moment(end), world.oracle.borrow().ends[end].written);
        let (ring_bytes, was_open) = (world.ring_bytes(end), world.is_ring_open(end));
        let (bytes, by_kernel) = (oracle::bytes(end, position..position + size), Cell::new(0));
        world.oracle.borrow_mut().ends[end].offered += size;
        let rest = |done, flags| self.kernel_write(&bytes[done..], flags, &by_kernel);
        // SAFETY: the bytes are static.
        let source = Outgoing(unsafe { Bytes::new(bytes.as_ptr(), size) }, self);
        let direct = || if self.is_aborted() { Err(Errno::CANCELED) } else { rest(0, flags) };
        let has_taken_reset = Cell::new(false);
        let rest = |_: &dyn Fn() -> RawFd, done, flags| {
            rest(done, flags).inspect_err(|&error| has_taken_reset.set(error == Errno::CONNRESET))
        };
        let call = || match () {
            () if !self.process.is_launched.get() => direct(),
            () if kernel_only => send::send_through_kernel(&Call::<false>(self), size, flags, direct),
            () if send::try_send(&Call::<false>(self), &source) => {
                world.coverage.note(Seen::FastWrites, true);
                Ok(size)
            }
            () if is_partial => send::send(&Call::<true>(self), &source, flags, direct, rest),
            () => send::send(&Call::<false>(self), &source, flags, direct, rest),
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| self.interruptible(call)));
        let by_ring = world.ring_bytes(end) - ring_bytes;
        world.is_writing[end].set(false);
        let outcome = outcome.unwrap_or_else(|failure| {
            if failure.is::<Killed>() {
                world.oracle.borrow_mut().end_write(end, size.min(by_ring + by_kernel.get()));
            }
            resume_unwind(failure)
        });
        if world.promotions.borrow().last().is_some_and(|promotion| promotion.follows_hand_over) {
            world.coverage.note(Seen::RingWritesAfterHandOver, by_ring > 0);
            world.coverage.note(Seen::RingWritesByHeirs, by_ring > 0 && self.process.id >= 2);
            world.coverage.note(Seen::RingWritesAfresh, by_ring > 0 && world.promotions.borrow().len() > 1);
        }
        world.scheduler.trace(format_args!("write: {outcome:?}, {by_ring} by the ring, at {position}"));
        world.coverage.add(Seen::RingBytes, by_ring as u64);
        world.coverage.add(Seen::KernelBytes, by_kernel.get() as u64);
        world.coverage.note(Seen::Spills, by_ring > 0 && by_kernel.get() > 0);
        world.coverage.note(Seen::Reopenings, ring_bytes > 0 && !was_open && by_ring > 0);
        if by_kernel.get() > 0 {
            let is_due = self.last_kernel_write.replace(world.scheduler.now()) + SECOND < start.time;
            world.coverage.note(Seen::LeaseWrites, is_due && was_open && world.schedule.kind == Kind::Tcp);
        }
        if has_taken_reset.get() {
            // A known gap: a read can find the end between the kernel's giving this error up and the core's keeping it.
            let history = &mut world.oracle.borrow_mut().ends[end];
            history.is_told |= history.ended_at.is_some() || self.is_any_reading();
        }
        let Some((result, signals)) = outcome else {
            let mut oracle = world.oracle.borrow_mut();
            oracle.ends[end].is_told = true;
            return oracle.end_write(end, size.min(by_ring + by_kernel.get()));
        };
        let call = Outcome {
            size,
            flags,
            timeout: self.timeout_for(flags),
            span: [start, world.moment(end)],
            signals,
            result,
        };
        self.note_result(result);
        world.oracle.borrow_mut().check_write(end, &call, is_partial);
    }

    fn kernel_write(&self, bytes: &[u8], flags: i32, sent: &Cell<usize>) -> Result<usize> {
        let (sockets, end) = (&self.process.world.sockets, self.process.end);
        let is_refused = || sockets.borrow().refuses_sends(end);
        let step = |done| {
            if done > 0 && is_refused() {
                // The error is left for the next call.
                return Ok((done, true));
            }
            let count = sockets.borrow_mut().send(end, &bytes[done..])?;
            sent.set(done + count);
            Ok((done + count, done + count == bytes.len()))
        };
        self.kernel_call(flags, || sockets.borrow().events(end) & OUT != 0 || is_refused(), step)
    }

    fn note_result(&self, result: Result<usize>) {
        self.process.world.coverage.note(Seen::Resets, result == Err(Errno::CONNRESET));
        self.process.world.coverage.note(Seen::Interruptions, result == Err(Errno::INTR));
    }
}
