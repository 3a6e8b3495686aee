//! One write, from top to bottom.
//!
//! [`try_send`] is the common case: one copy to an open ring. [`send`] does everything.
//!
//! The ring never refuses bytes that the kernel would have taken. When it is full, the writer waits a moment for a
//! reader that is draining it, and otherwise **spills**: it closes the ring and lets the kernel take, block or refuse.
//! So a write is short, and a socket is unwritable, only on the kernel's word. The ring opens again once the reader has
//! caught up, for which a writer that sends a stream waits likewise.

use libc::{MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, pollfd};
use tollfree_observe::Counter;
use tollfree_shm::policy::Peer;
use tollfree_shm::sleep::SleepToken;
use tollfree_shm::wait::{Step, Wait};
use tollfree_sys::clock::{self, MICRO, MILLI, NEVER, Nanos};
use tollfree_sys::events::{self, IN};
use tollfree_sys::{Errno, RawFd, Result};

use crate::buffers::Source;
use crate::call::{Caller, Guard, InFlight, POLL_INTERVAL, RECHECK_INTERVAL, Signals, ThreadState};
use crate::connection::Connection;
use crate::env::Env;
use crate::fill::{Awaited, Stop};
use crate::stamps::Stamp;
use crate::state::{Direction, Output};

/// How long a blocking write waits for each piece of room before it spills.
const ROOM_TIMEOUT: Nanos = 2 * MILLI;
/// How long any other write waits in all. One that must not block only spins meanwhile, and never sleeps.
const BRIEF_ROOM_TIMEOUT: Nanos = 500 * MICRO;

/// Writes all of a source, which must not be empty, to an open ring. Returns false if it did nothing.
#[inline(always)]
pub fn try_send(caller: &impl Caller, source: &impl Source) -> bool {
    caller.critical(
        #[inline(always)]
        || {
            let Some(mut guard) = caller.lock(false) else { return false };
            let is_written = guard.connection().write_to_open_ring(source, caller.thread());
            guard.release();
            is_written
        },
    )
}

/// Writes from a source as `send` would.
///
/// `direct` is the program's own call. `rest(socket, done, flags)` sends what the ring did not take, and asks for the
/// socket's number before each call. As in [`recv`](crate::recv::recv), `direct` runs in the caller's frame.
#[inline(always)]
pub fn send(
    caller: &impl Caller,
    source: &impl Source,
    flags: i32,
    direct: impl FnOnce() -> Result<usize>,
    rest: impl FnOnce(&dyn Fn() -> RawFd, usize, i32) -> Result<usize>,
) -> Result<usize> {
    caller.with_cleanup(
        &mut InFlight::default(),
        InFlight::abandon,
        #[inline(always)]
        |call| match emulate(caller, call, source, flags) {
            Left::Nothing(result) => result,
            Left::All => {
                let result = direct();
                call.finish(caller, result);
                result
            }
            Left::Rest { done, is_interrupted } => send_rest(caller, call, done, is_interrupted, flags, rest),
        },
    )
}

/// What the ring has left of a write for the kernel.
enum Left {
    Nothing(Result<usize>),
    All,
    /// It has taken this many bytes, or has been waited for.
    Rest {
        done: usize,
        is_interrupted: bool,
    },
}

#[inline(never)]
fn emulate(caller: &impl Caller, call: &mut InFlight, source: &impl Source, flags: i32) -> Left {
    let (signals, doorbell) = (caller.signals(), events::entry(-1, 0));
    let mut write = Write { caller, call, source, flags, signals, done: 0, blocks: false, room: None, doorbell };
    if let Some(result) = caller.critical(|| caller.thread().for_room.wait(caller, &mut write)) {
        return Left::Nothing(result);
    }
    caller.before_kernel_write();
    let Write { done, blocks, room, .. } = write;
    if done == 0 && room.is_none() {
        return Left::All;
    }
    // The kernel would have been interrupted only if it had had to wait.
    let now = caller.signals();
    let is_interrupted = blocks && (now.interrupting != signals.interrupting || (done > 0 && now != signals));
    Left::Rest { done, is_interrupted }
}

#[inline(never)]
fn send_rest(
    caller: &impl Caller,
    call: &mut InFlight,
    done: usize,
    is_interrupted: bool,
    flags: i32,
    rest: impl FnOnce(&dyn Fn() -> RawFd, usize, i32) -> Result<usize>,
) -> Result<usize> {
    // The kernel raises no SIGPIPE after some bytes.
    let extra = if is_interrupted { MSG_DONTWAIT } else { 0 } | if done > 0 { MSG_NOSIGNAL } else { 0 };
    let socket = || caller.critical(|| caller.lock(true).map_or(-1, |mut guard| guard.connection().local.socket));
    let result = rest(&socket, done, flags | extra);
    if let (Err(error), 1..) = (result, done) {
        caller.critical(|| caller.lock(true).map(|mut guard| guard.connection().defer(error)));
    }
    call.finish(caller, result);
    match result {
        Ok(count) => Ok(done + count),
        Err(_) if done > 0 => Ok(done),
        Err(Errno::AGAIN) if is_interrupted => Err(Errno::INTR),
        failure => failure,
    }
}

/// Makes a write of at most `size` bytes that only the kernel can, in its place among the ring's. `direct` says how many
/// it sent.
pub fn send_through_kernel(
    caller: &impl Caller,
    size: usize,
    flags: i32,
    direct: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    caller.with_cleanup(&mut InFlight::default(), InFlight::abandon, |call| {
        caller.critical(|| {
            let Some(mut guard) = caller.lock(false) else { return Ok(()) };
            guard.catch_up()?;
            let connection = &mut guard.connection();
            connection.take_write_error().map(|()| spill(connection, caller.thread(), call, size, flags))
        })?;
        caller.before_kernel_write();
        let result = direct();
        call.finish(caller, result);
        result
    })
}

fn spill(
    connection: &mut Connection<'_, impl Env>,
    thread: &ThreadState,
    call: &mut InFlight,
    size: usize,
    flags: i32,
) {
    if let Some(channel) = connection.channel() {
        Stamp::new(clock::cycles(), thread.follows_kernel.get()).record(channel.own(), &mut connection.shared.writes);
    }
    thread.follows_kernel.set(true);
    if connection.shared.output != Output::Corked {
        connection.shared.output = if flags & MSG_MORE != 0 { Output::More } else { Output::Flushed };
    }
    call.enter_kernel(connection, Direction::Out);
    if let Some(channel) = connection.channel().filter(|_| connection.is_remote()) {
        connection.grant(channel, size);
    }
}

struct Write<'a, C, S> {
    caller: &'a C,
    call: &'a mut InFlight,
    source: &'a S,
    flags: i32,
    signals: Signals,
    done: usize,
    blocks: bool,
    /// Set once it has found the ring full.
    room: Option<Room>,
    doorbell: pollfd,
}

/// A wait for room.
#[derive(Clone, Copy)]
struct Room {
    awaited: Awaited,
    /// What the write had done when it last found the ring full.
    done: usize,
    deadline: Nanos,
    /// When the next sleep ends.
    wake_at: Nanos,
}

impl<C: Caller, S: Source> Wait for Write<'_, C, S> {
    /// `None` if the rest must go through the kernel.
    type Output = Option<Result<usize>>;

    #[inline(always)]
    fn poll(&mut self, _: Option<Nanos>) -> Step<Self::Output> {
        let Some(mut guard) = self.caller.lock(self.call.is_counted()) else { return Step::Done(None) };
        self.caller.thread().charge(&guard.connection());
        self.call.end_sleep(&mut guard.connection(), events::returned(&self.doorbell));
        let stop =
            guard.catch_up().and_then(|()| guard.connection().write(self.source, &mut self.done, self.caller.thread()));
        let outcome = match stop {
            Ok(_) if C::PARTIAL_WRITES && self.done > 0 => Some(Ok(self.done)),
            Ok(Stop::Wait(awaited)) => match self.wait_for_room(&mut guard, awaited) {
                Some(step) => return step,
                None => None,
            },
            Ok(Stop::Kernel) => {
                guard.catch_up().err().map(|error| if self.done > 0 { Ok(self.done) } else { Err(error) })
            }
            Err(error) if self.done == 0 => Some(Err(error)),
            Ok(Stop::Done) | Err(_) => Some(Ok(self.done)),
        };
        let connection = &mut guard.connection();
        match (self.room, outcome) {
            (None, _) => {}
            (Some(_), Some(_)) => connection.shared.room_backoff.succeeded(),
            (Some(_), None) => connection.shared.room_backoff.failed(1),
        }
        if outcome.is_some() {
            self.call.end(connection, Ok(0));
        } else {
            if self.done > 0 {
                self.call.pin(connection);
            }
            spill(connection, self.caller.thread(), self.call, self.source.size() - self.done, self.flags);
        }
        Step::Done(outcome)
    }

    fn peer(&mut self, _: bool) -> Peer {
        let watch = self.call.watch().filter(|_| C::PARTIAL_WRITES || !self.caller.parks());
        watch.map_or(Peer::Absent, |watch| {
            watch.reader_state(self.caller, self.caller.thread().for_bytes.woke_peer.get())
        })
    }

    #[inline]
    fn has_changed(&mut self) -> bool {
        let Some((watch, room)) = self.call.watch().zip(self.room) else { return true };
        let is_same = match room.awaited {
            Awaited::Room(mut producer, wanted) => {
                producer.unconsumed(&watch.own().ring).is_ok_and(|unread| unread.size() + wanted > producer.limit())
            }
            Awaited::CatchingUp(count) => watch.own().ring.count() == count,
            Awaited::Gateway => true,
        };
        !is_same || room.deadline == 0 || self.caller.give_way()
    }

    fn announce(&mut self, _: SleepToken) {
        if let Some(room) = self.room.as_mut().filter(|_| !self.blocks) {
            room.deadline = 0;
            return;
        }
        let waiter = core::ptr::from_ref(self).addr();
        let room = self.room.as_mut().filter(|room| !matches!(room.awaited, Awaited::Gateway));
        let Some((mut guard, room)) = self.caller.lock(true).zip(room) else { return };
        if self.call.take_doorbell(&guard.connection(), waiter).is_some() {
            self.call.watch().inspect(|watch| watch.own().sleepers.writer.announce(SleepToken::ALWAYS));
        } else {
            room.wake_at = room.wake_at.min(self.caller.now() + POLL_INTERVAL);
        }
        self.doorbell = events::entry(self.call.doorbell(), if self.call.doorbell() < 0 { 0 } else { IN });
    }

    fn sleep(&mut self) {
        let Some(room) = &mut self.room else { return };
        let slept =
            self.caller.sleep(core::slice::from_mut(&mut self.doorbell), room.wake_at, self.signals, self.blocks);
        if slept.is_err() {
            // The kernel's call gives the error, if the write really has to wait.
            room.deadline = 0;
        }
    }

    fn retract(&mut self, _: SleepToken) {
        let watch = self.call.watch().filter(|_| self.doorbell.fd >= 0);
        watch.inspect(|watch| _ = watch.own().sleepers.writer.retract(SleepToken::ALWAYS));
    }
}

impl<C: Caller, S: Source> Write<'_, C, S> {
    /// Decides to wait for the reader, or else to spill, which gives `None`.
    #[inline(never)]
    fn wait_for_room(&mut self, guard: &mut C::Guard, awaited: Awaited) -> Option<Step<Option<Result<usize>>>> {
        let timeout = self.caller.timeout(guard, Direction::Out).filter(|_| self.flags & MSG_DONTWAIT == 0);
        let (connection, now) = (&mut guard.connection(), self.caller.now());
        let is_endless = timeout == Some(NEVER) && !C::PARTIAL_WRITES;
        let has_progressed = self.room.is_some_and(|room| match (room.awaited, awaited) {
            (Awaited::CatchingUp(before), Awaited::CatchingUp(count)) => count > before,
            _ => room.done != self.done,
        });
        let deadline = match self.room {
            _ if matches!(awaited, Awaited::Gateway) => (timeout == Some(NEVER)).then_some(now + RECHECK_INTERVAL),
            // Recent waits have ended in a spill anyway.
            None if !connection.shared.room_backoff.allows() => None,
            Some(room) if !(has_progressed && is_endless) => Some(room.deadline),
            _ => Some(now + if is_endless { ROOM_TIMEOUT } else { BRIEF_ROOM_TIMEOUT }),
        };
        self.room = deadline.map(|deadline| Room { awaited, done: self.done, deadline, wake_at: deadline });
        self.blocks = timeout.is_some();
        let Some(deadline) = deadline.filter(|&deadline| now < deadline && self.caller.signals() == self.signals)
        else {
            connection.count(Counter::Spills, matches!(awaited, Awaited::Room(..)).into());
            return None;
        };
        self.call.pin(connection);
        Some(if has_progressed { Step::Progress } else { Step::Idle { now, deadline } })
    }
}
