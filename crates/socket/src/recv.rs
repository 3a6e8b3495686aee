//! One read, from top to bottom.
//!
//! [`try_recv`] is the common case: one copy from an open ring. [`recv`] does everything, and leaves it to `gather` to
//! join the kernel's bytes to the ring's.

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL, pollfd};
use tollfree_observe::Counter;
use tollfree_shm::policy::Peer;
use tollfree_shm::sleep::SleepToken;
use tollfree_shm::wait::{Step, Wait};
use tollfree_shm::window::Window;
use tollfree_sys::clock::{MILLI, NEVER, Nanos};
use tollfree_sys::events::{self, IN, RDHUP};
use tollfree_sys::{Errno, Result};

use crate::buffers::Sink;
use crate::call::{Caller, Guard, InFlight, POLL_INTERVAL, Report, Signals, WaitRequest};
use crate::connection::Connection;
use crate::env::Env;
use crate::kind::Kind;
use crate::order::Next;
use crate::sampling;
use crate::state::{Direction, Phase, Reader};

/// A read that has slept for this long leaves the doorbell to busier ones. That also bounds the time for which it polls a
/// number that another thread has closed.
const LONGEST_SLEEP: Nanos = 250 * MILLI;

/// Reads from an open ring into a buffer, which must not be empty. `None` means that it did nothing.
#[inline(always)]
pub fn try_recv(caller: &impl Caller, buffer: Window<'_>, dont_wait: bool) -> Option<Result<usize>> {
    caller.critical(
        #[inline(always)]
        || {
            let (mut guard, mut has_spun) = (caller.lock(false)?, false);
            caller.thread().charge(&guard.connection());
            loop {
                match guard.connection().read_from_open_ring(buffer)? {
                    0 if dont_wait || caller.timeout(&mut guard, Direction::In).is_none() => {
                        return (!guard.connection().check_liveness(caller.now())).then_some(Err(Errno::AGAIN));
                    }
                    0 if !has_spun && spin_briefly(caller, &mut guard.connection()) => has_spun = true,
                    0 => return None,
                    count => {
                        guard.release();
                        return Some(Ok(count));
                    }
                }
            }
        },
    )
}

/// Watches the ring for a microsecond or so without letting go of the lock. Returns whether it changed.
#[inline(always)]
fn spin_briefly(caller: &impl Caller, connection: &mut Connection<'_, impl Env>) -> bool {
    let may_keep_lock = !connection.env.is_lock_contended();
    let Some(channel) = connection.channel().filter(|_| may_keep_lock && !caller.parks()) else { return false };
    let (watch, waiter) = (connection.watch(channel), &caller.thread().for_bytes);
    let peer = watch.writer_state(caller, waiter.woke_peer.get());
    // The watch is younger than the look that found the ring empty.
    let has_changed = connection.has_unread_ring_bytes()
        || waiter.spin_briefly(caller, peer, || watch.has_changed() || connection.env.is_lock_contended());
    if has_changed {
        watch.prepare_reply();
    }
    has_changed
}

/// Who made a read. After an emulated one, the front end fills in the address and the flags.
#[derive(Clone, Copy, Debug)]
pub enum Received {
    /// The program's own call.
    Direct(Result<usize>),
    /// This crate.
    Emulated(Result<usize>),
}

impl Received {
    /// What the read gave.
    #[inline]
    pub fn result(self) -> Result<usize> {
        let (Self::Direct(result) | Self::Emulated(result)) = self;
        result
    }
}

/// Reads into a sink as `recv` would. `direct` is the program's own call.
///
/// Each return that follows a system call is mispredicted. So `direct` runs in the caller's frame, and the rest out of line.
#[inline(always)]
pub fn recv(
    caller: &impl Caller,
    sink: &mut impl Sink,
    flags: i32,
    direct: impl FnOnce() -> Result<usize>,
) -> Received {
    caller.with_cleanup(
        &mut InFlight::default(),
        InFlight::abandon,
        #[inline(always)]
        |call| match emulate(caller, call, sink, flags) {
            Some(result) => Received::Emulated(result),
            None => Received::Direct(end_direct(caller, call, sink, flags, direct())),
        },
    )
}

/// Makes the read, or else leaves `call` in the kernel and gives `None`.
#[inline(never)]
fn emulate(caller: &impl Caller, call: &mut InFlight, sink: &mut impl Sink, flags: i32) -> Option<Result<usize>> {
    let signals = caller.signals();
    let mut read =
        Read { caller, call, sink, flags, signals, done: 0, deadline: None, idle_since: 0, sleep: Sleep::None };
    let result = caller.critical(|| caller.thread().for_bytes.wait(caller, &mut read));
    if result.is_none()
        && matches!(read.sleep, Sleep::Sampled)
        && let Err(error) = sampling::await_arrival(caller, flags, signals)
    {
        call.finish(caller, Err(error));
        return Some(Err(error));
    }
    result
}

/// Counts what the program's own call has read.
#[inline(never)]
fn end_direct(
    caller: &impl Caller,
    call: &mut InFlight,
    sink: &impl Sink,
    flags: i32,
    mut result: Result<usize>,
) -> Result<usize> {
    if result == Ok(0) && call.is_counted() && sink.size() > 0 {
        result = caller.critical(|| caller.lock(true).map_or(result, |mut guard| guard.connection().confirm_end()));
    }
    call.finish(caller, result.map(|count| if flags & MSG_PEEK == 0 { count } else { 0 }));
    result
}

struct Read<'a, C, S> {
    caller: &'a C,
    call: &'a mut InFlight,
    sink: &'a mut S,
    flags: i32,
    signals: Signals,
    done: usize,
    /// `None` until it first has to wait.
    deadline: Option<Nanos>,
    idle_since: Nanos,
    sleep: Sleep,
}

/// How far a read's next sleep has got.
enum Sleep {
    None,
    /// A spin must ask the kernel about the peer first.
    CheckDue,
    /// It is to poll the socket and the doorbell until this time.
    Prepared([pollfd; 2], Nanos),
    Ended(Report),
    /// It is to be the program's own call.
    Direct,
    /// The same, once a rendezvous has seen the bytes arrive.
    Sampled,
    /// A fiber was cancelled, or is past a deadline of its own.
    Failed(Errno),
}

impl<C: Caller, S: Sink> Wait for Read<'_, C, S> {
    /// `None` if the program's own call will do.
    type Output = Option<Result<usize>>;

    #[inline(always)]
    fn poll(&mut self, _: Option<Nanos>) -> Step<Self::Output> {
        let Some(mut guard) = self.caller.lock(self.call.is_counted()) else { return Step::Done(None) };
        self.caller.thread().charge(&guard.connection());
        let is_direct = matches!(self.sleep, Sleep::Direct) && self.caller.still_names(&guard);
        if let Some(step) = self.resume(&mut guard) {
            return step;
        }
        if !self.call.is_counted() && !guard.connection().has_rings() {
            self.call.enter_kernel(&mut guard.connection(), Direction::In);
            if guard.connection().wants_arrival() {
                self.sleep = Sleep::Sampled;
            }
            return Step::Done(None);
        }
        let timeout = self.caller.timeout(&mut guard, Direction::In).filter(|_| self.flags & MSG_DONTWAIT == 0);
        let (connection, done_before) = (&mut guard.connection(), self.done);
        if timeout.is_some() {
            connection.note_wait();
        }
        self.call.pin(connection);
        let was_relayed = connection.phase() == Phase::Relayed;
        let result = match self.attempt(connection) {
            Some(result) => result,
            None if self.done > done_before => return Step::Progress,
            // The substitute has yet to be fetched.
            None if connection.phase() == Phase::Relayed && !was_relayed => return Step::Again,
            None if is_direct && !connection.needs_recheck() && !connection.is_bound() => {
                self.call.end(connection, Ok(0));
                self.call.enter_kernel(connection, Direction::In);
                if !connection.has_unread_ring_bytes() {
                    return Step::Done(None);
                }
                self.call.end(connection, Ok(0));
                return Step::Again;
            }
            None => {
                let now = self.caller.now();
                if self.deadline.is_none() {
                    self.idle_since = now;
                }
                let deadline = *self.deadline.get_or_insert(now.saturating_add(timeout.unwrap_or(0)));
                if now < deadline {
                    return self.idle(guard, now, deadline);
                }
                let is_gone = connection.check_liveness(now) && connection.phase() != Phase::Promoted;
                let last = if is_gone { self.attempt(connection) } else { None };
                last.unwrap_or(self.partial(Errno::AGAIN))
            }
        };
        self.call.end(connection, Ok(0));
        Step::Done(Some(result))
    }

    #[inline]
    fn peer(&mut self, woke_peer: bool) -> Peer {
        let watch = self.call.watch().filter(|_| !self.caller.parks());
        watch.map_or(Peer::Absent, |watch| watch.writer_state(self.caller, woke_peer))
    }

    #[inline]
    fn before_spin(&mut self, now: Nanos) -> bool {
        if matches!(self.sleep, Sleep::CheckDue) {
            self.caller.lock(true).map(|mut guard| guard.connection().check_liveness(now));
        }
        true
    }

    #[inline]
    fn has_changed(&mut self) -> bool {
        let has_changed = self.call.watch().is_some_and(|watch| watch.has_changed());
        has_changed || matches!(self.sleep, Sleep::Direct) || self.caller.give_way()
    }

    fn announce(&mut self, token: SleepToken) {
        let Some(mut guard) = self.caller.lock(true) else { return };
        let (now, deadline, is_named) =
            (self.caller.now(), self.deadline.unwrap_or(0), self.caller.still_names(&guard));
        let (connection, waiter) = (&mut guard.connection(), core::ptr::from_ref(self).addr());
        let trim_at = connection.trim(now);
        // The program's own call would start its time-out afresh, and would not know of bytes that are read already.
        let is_fresh = deadline == NEVER || now - self.idle_since < MILLI;
        let is_plain = !connection.needs_recheck() && !connection.is_bound();
        let may_be_direct = is_named && is_fresh && self.done == 0 && is_plain && trim_at == NEVER;
        // The peer may need the doorbell to ask for its unread bytes again.
        let is_tired = may_be_direct && now - self.idle_since >= LONGEST_SLEEP && connection.unconsumed() == 0;
        if !is_tired && !self.caller.parks() && self.call.take_doorbell(connection, waiter).is_some() {
            self.call.announce(token);
        } else if may_be_direct {
            self.sleep = Sleep::Direct;
            return;
        } else {
            self.call.sleep_in_kernel(connection);
        }
        let (interest, longest) = match () {
            // The bytes that are there already would end every sleep at once.
            () if self.has_peeked() => (0, POLL_INTERVAL),
            () if connection.needs_recheck() => (IN, connection.recheck_interval(now)),
            () => (IN, LONGEST_SLEEP),
        };
        let socket = connection.kernel_entry(interest);
        self.sleep = Sleep::Prepared([socket, events::entry(self.call.doorbell(), IN)], deadline.min(now + longest));
    }

    fn sleep(&mut self) {
        let Sleep::Prepared(mut entries, until) = self.sleep else { return };
        self.sleep = match self.caller.sleep(&mut entries, until, self.signals, true) {
            Ok(_) => Sleep::Ended(Report {
                events: entries.each_ref().map(events::returned),
                time: self.caller.now(),
                batch_size: 1,
            }),
            Err(error @ (Errno::CANCELED | Errno::TIMEDOUT)) => Sleep::Failed(error),
            Err(_) => Sleep::None,
        };
    }

    fn retract(&mut self, _: SleepToken) {
        self.call.retract();
    }
}

impl<C: Caller, S: Sink> Read<'_, C, S> {
    /// Takes in how the last sleep ended. Returns a step if a signal or an error has ended the call.
    #[inline(always)]
    fn resume(&mut self, guard: &mut C::Guard) -> Option<Step<Option<Result<usize>>>> {
        let sleep = core::mem::replace(&mut self.sleep, Sleep::None);
        let connection = &mut guard.connection();
        if let Sleep::Ended(Report { events: [socket, doorbell], time, batch_size }) = sleep {
            self.call.end_sleep(connection, doorbell);
            connection.observe(socket, doorbell, time);
            connection.trust_liveness(time, batch_size.max(1));
        }
        self.call.end_sleep(connection, 0);
        let failure = guard.catch_up().err().or(if let Sleep::Failed(error) = sleep { Some(error) } else { None });
        let signals = if self.call.is_counted() { self.caller.signals() } else { self.signals };
        if failure.is_none() && signals == self.signals {
            return None;
        }
        self.call.end(&mut guard.connection(), Ok(0));
        let restarts =
            self.done == 0 && signals.interrupting == self.signals.interrupting && self.deadline == Some(NEVER);
        // A restarted call looks its number up again, since the handler may have closed it.
        self.signals = signals;
        Some(if restarts && failure.is_none() {
            Step::Again
        } else {
            Step::Done(Some(self.partial(failure.unwrap_or(Errno::INTR))))
        })
    }

    /// Reads what is there. Returns `None` if the call has to wait.
    #[inline(always)]
    fn attempt(&mut self, connection: &mut Connection<'_, impl Env>) -> Option<Result<usize>> {
        if self.flags & MSG_PEEK != 0 {
            return self.peek(connection);
        }
        loop {
            match connection.read(self.sink, self.done) {
                Ok(count) => {
                    self.done += count;
                    let wants_more = self.flags & MSG_WAITALL != 0 && self.done < self.sink.size();
                    if count == 0 || !wants_more || self.sink.is_complete() || connection.is_at_mark() {
                        return Some(Ok(self.done));
                    }
                }
                Err(Errno::AGAIN) => return None,
                Err(error) => return Some(self.partial(error)),
            }
        }
    }

    #[cold]
    fn peek(&mut self, connection: &mut Connection<'_, impl Env>) -> Option<Result<usize>> {
        // Only TCP waits for more bytes to peek at, and only while they can still come.
        let waits =
            self.flags & MSG_WAITALL != 0 && connection.kind() == Kind::Tcp && connection.poll(RDHUP, true) == 0;
        match connection.peek(self.sink) {
            Ok(count) if waits && 0 < count && count < self.sink.size() => self.done = count,
            Err(Errno::AGAIN) => {}
            result => return Some(result),
        }
        None
    }

    /// Leaves the waiting to the loop or, on a fiber, to its runtime.
    #[inline(always)]
    fn idle(&mut self, mut guard: C::Guard, now: Nanos, deadline: Nanos) -> Step<Option<Result<usize>>> {
        let connection = &mut guard.connection();
        let may_park = self.caller.parks() && !self.has_peeked() && !connection.needs_recheck();
        let private = connection.live_doorbell().filter(|doorbell| may_park && doorbell.is_private());
        let waiter = core::ptr::from_ref(self).addr();
        let Some(doorbell) = private.filter(|_| self.call.take_doorbell(connection, waiter).is_some()) else {
            self.sleep = if connection.is_check_due(now) { Sleep::CheckDue } else { Sleep::None };
            return Step::Idle { now, deadline };
        };
        let deadline = deadline.min(connection.trim(now));
        let (socket, key, doorbell) = (connection.local.socket, doorbell.key().into(), doorbell.fd());
        drop(guard);
        if let Some(watch) = self.call.watch() {
            let (woke_peer, report) = (self.caller.thread().for_bytes.woke_peer.take(), Report::default());
            let mut request = WaitRequest { watch, socket, doorbell, key, deadline, woke_peer, report };
            self.sleep = self.caller.park(&mut request).map_or_else(Sleep::Failed, |()| Sleep::Ended(request.report));
        }
        Step::Again
    }

    fn has_peeked(&self) -> bool {
        self.flags & MSG_PEEK != 0 && self.done > 0
    }

    fn partial(&self, error: Errno) -> Result<usize> {
        if self.done > 0 { Ok(self.done) } else { Err(error) }
    }
}

impl<E: Env> Connection<'_, E> {
    /// Returns how many bytes it read, or `None` unless the ring is open and next in order.
    #[inline(always)]
    fn read_from_open_ring(&mut self, buffer: Window<'_>) -> Option<usize> {
        // Only a promoted connection has no reason to be in the kernel.
        let is_plain = self.shared.reader == Reader::Verified && self.shared.reason.is_none();
        let channel = &self.mapped.get().filter(|_| is_plain)?.channel;
        let span = match self.shared.rx.next(channel.peer()) {
            Ok(Next::Ring(span)) if self.shared.rx.is_open() => span.take(buffer.size()),
            Ok(Next::Nothing) if self.shared.rx.is_open() => return Some(0),
            _ => return None,
        };
        channel.prefetch_outgoing(self.shared.tx.producer().offset());
        let [bytes, _] = (span.is_contiguous() && !self.env.is_diverted()).then(|| channel.incoming(span))?;
        if !buffer.copy_bytes_from(bytes) || !self.shared.rx.take(channel.peer(), span.size()) {
            return None;
        }
        self.count(Counter::RingIn, span.size());
        self.count_call();
        self.wake_writer(channel);
        self.heed_peers_switch(channel);
        Some(span.size())
    }
}
