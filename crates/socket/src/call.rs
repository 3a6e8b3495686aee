//! A call that may wait: what it needs from its thread, and what it has registered while it does not hold the lock.

use core::cell::Cell;

use libc::pollfd;
use tollfree_observe::{Counter, Reason};
use tollfree_shm::channel::Watch;
use tollfree_shm::sleep::{Notified, SleepToken};
use tollfree_shm::wait::Waiter;
use tollfree_sys::clock::{self, MICRO, MILLI, Nanos};
use tollfree_sys::{Kernel, RawFd, Result, fork};

use crate::connection::{Connection, Pinned, PinnedBy};
use crate::doorbell::{Doorbell, Taken};
use crate::env::Env;
use crate::state::Direction;

/// How long a waiter sleeps when nothing can wake it.
pub const POLL_INTERVAL: Nanos = 200 * MICRO;
/// How long a waiter sleeps while the connection [needs that](Connection::needs_recheck).
pub const RECHECK_INTERVAL: Nanos = 10 * MILLI;

/// What a thread remembers from one call to the next. All zeros is a new one.
#[derive(Debug, Default)]
pub struct ThreadState {
    /// Its waits for bytes.
    pub for_bytes: Waiter,
    pub(crate) for_room: Waiter,
    pub(crate) notified: Notified,
    pub(crate) clock: clock::Recent,
    /// See [`Stamp::follows_kernel`](crate::stamps::Stamp::follows_kernel).
    pub(crate) follows_kernel: Cell<bool>,
}

/// How many signal handlers have run on a thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Signals {
    /// All of them.
    pub handled: u32,
    /// Those that lacked `SA_RESTART`.
    pub interrupting: u32,
}

/// A locked connection. Dropping it unlocks.
pub trait Guard: Sized {
    /// The connection's process.
    type Env: Env;

    /// The connection.
    fn connection(&mut self) -> Connection<'_, Self::Env>;

    /// Fails if a relay has the socket and its substitute cannot be had, so that the socket must not be used.
    fn catch_up(&mut self) -> Result<()> {
        Ok(())
    }

    /// Drops it in line, which the compiler will not do of its own accord.
    #[inline(always)]
    fn release(self) {}
}

/// The thread or fiber that makes one call on one socket. The defaults suit a caller whose signals make no such calls.
pub trait Caller: Kernel {
    /// What [`lock`](Self::lock) gives.
    type Guard: Guard;

    /// Whether a blocking write may end after a part of its bytes, instead of waiting for room.
    const PARTIAL_WRITES: bool = false;

    /// Locks the connection, in a critical section. Once the call is in flight, that is the same one `again`, whatever
    /// has become of its descriptor.
    fn lock(&self, again: bool) -> Option<Self::Guard>;

    /// Whether the program's own call would still reach the locked connection, as it does not after a `close`.
    fn still_names(&self, _guard: &Self::Guard) -> bool {
        true
    }

    /// The thread's state, which is used only in a critical section.
    fn thread(&self) -> &ThreadState;

    /// Runs a critical section, during which signal handlers are held back.
    #[inline(always)]
    fn critical<T>(&self, body: impl FnOnce() -> T) -> T {
        body()
    }

    /// In a critical section with no lock held: lets a signal handler or a sibling fiber run. Returns whether any did.
    fn give_way(&self) -> bool;

    /// The signal handlers that have run so far, of those that can interrupt this call.
    fn signals(&self) -> Signals {
        Signals::default()
    }

    /// Runs `body`. If the thread is cancelled in it, or a signal handler jumps out of it, `undo` runs instead of the rest.
    fn with_cleanup<T>(
        &self,
        call: &mut InFlight,
        _undo: fn(&Self, &mut InFlight),
        body: impl FnOnce(&mut InFlight) -> T,
    ) -> T {
        body(call)
    }

    /// How long the call may wait, or `None` if it does not block.
    #[inline]
    fn timeout(&self, guard: &mut Self::Guard, direction: Direction) -> Option<Nanos> {
        guard.connection().timeout(direction)
    }

    /// Leaves the critical section and polls, unless a handler has run `since`. Only a call that `blocks` may park.
    fn sleep(&self, entries: &mut [pollfd], deadline: Nanos, since: Signals, blocks: bool) -> Result<usize>;

    /// Whether this is a fiber whose runtime waits for rings, and does the spinning for it.
    fn parks(&self) -> bool;

    /// Leaves the critical section, and has that runtime wait. Fails only if the fiber is cancelled or late.
    fn park(&self, request: &mut WaitRequest<'_>) -> Result<()>;

    /// Notes that the call is about to write to the kernel, which may make another descriptor ready there.
    fn before_kernel_write(&self) {}
}

/// A fiber's wait for a connection to have something new to read. It may end for no reason.
///
/// The preloaded library passes it to a runtime that may have been built apart, so its layout is part of their ABI.
#[derive(Debug)]
#[repr(C)]
pub struct WaitRequest<'a> {
    /// The ring as it was before the read that found nothing.
    pub watch: Watch<'a>,
    /// The real socket.
    pub socket: RawFd,
    /// The doorbell, which serves no other connection.
    pub doorbell: RawFd,
    /// Tells this connection from an earlier one whose doorbell had the same number.
    pub key: u64,
    /// When to give up.
    pub deadline: Nanos,
    /// Whether the thread has just woken a peer.
    pub woke_peer: bool,
    /// The answer.
    pub report: Report,
}

/// What a wait learned from the kernel.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Report {
    /// The events of the socket and of the doorbell.
    pub events: [u32; 2],
    /// When it learned them.
    pub time: Nanos,
    /// About how many other waits ended with this one.
    pub batch_size: usize,
}

/// What a call has registered on a connection while it does not hold the lock.
#[derive(Debug, Default)]
pub struct InFlight {
    is_counted: bool,
    /// The process in which it was counted.
    generation: u32,
    pin: Option<Pinned>,
    in_kernel: Option<Direction>,
    announced: Option<SleepToken>,
    sleep: Sleep,
}

/// What is to end a call's sleep.
#[derive(Debug, Default)]
enum Sleep {
    #[default]
    Nothing,
    /// This doorbell, which the call must give back.
    Doorbell(&'static Doorbell),
    /// The socket, since the peer is not invited to the ring.
    Kernel,
}

impl InFlight {
    /// Whether it has registered anything, so that the connection stays what it is.
    #[inline]
    pub fn is_counted(&self) -> bool {
        self.is_counted
    }

    /// The incoming ring as it was last [pinned](Self::pin).
    #[inline]
    pub fn watch(&self) -> Option<Watch<'_>> {
        self.pin.as_ref().filter(|_| self.generation == fork::generation()).map(Pinned::watch)
    }

    /// Keeps the connection from being freed until the call ends.
    #[inline]
    pub fn count(&mut self, connection: &mut Connection<'_, impl Env>) {
        self.follow_fork(connection);
        self.generation = fork::generation();
        connection.local.calls += u32::from(!core::mem::replace(&mut self.is_counted, true));
    }

    /// If a signal handler has forked during this call and this is the child, what it has registered is the parent's.
    #[inline]
    fn follow_fork(&mut self, connection: &mut Connection<'_, impl Env>) {
        if self.is_counted && self.generation != fork::generation() {
            let in_kernel = self.in_kernel;
            *self = Self { is_counted: true, generation: fork::generation(), in_kernel, ..Self::default() };
            connection.local.calls += 1;
            in_kernel.into_iter().for_each(|direction| connection.enter_kernel(direction));
        }
    }

    /// Also keeps the channel mapped and the socket open, and notes the incoming ring as it is now.
    #[inline]
    pub fn pin(&mut self, connection: &mut Connection<'_, impl Env>) {
        self.count(connection);
        match &mut self.pin {
            Some(pinned) => connection.refresh(pinned),
            None => self.pin = connection.pin_by(PinnedBy::Call),
        }
    }

    /// Notes that the call goes on to the real socket. The ring takes no bytes in that direction until it ends.
    pub fn enter_kernel(&mut self, connection: &mut Connection<'_, impl Env>, direction: Direction) {
        self.count(connection);
        self.in_kernel = Some(direction);
        connection.enter_kernel(direction);
    }

    /// Asks the peer for a wake-up when it writes.
    pub fn announce(&mut self, token: SleepToken) {
        self.announced = self.watch().map(|watch| watch.sleeper().announce(token)).map(|()| token);
    }

    /// Undoes `announce`.
    #[inline]
    pub fn retract(&mut self) {
        if let Some((token, watch)) = self.announced.take().zip(self.watch()) {
            watch.sleeper().retract(token);
        }
    }

    /// Takes the doorbell for the waiter at this address, unless another has it. The waiter must poll one that it has
    /// [just got](Taken::Now).
    pub fn take_doorbell(&mut self, connection: &Connection<'_, impl Env>, waiter: usize) -> Option<Taken> {
        let doorbell = connection.live_doorbell()?;
        doorbell.take(waiter).inspect(|&taken| {
            if taken == Taken::Now {
                // It must outlast the sleep, whatever becomes of the connection.
                doorbell.keep();
                self.sleep = Sleep::Doorbell(doorbell);
            }
        })
    }

    /// The doorbell that it has just got, or -1.
    pub fn doorbell(&self) -> RawFd {
        if let Sleep::Doorbell(doorbell) = self.sleep { doorbell.fd() } else { -1 }
    }

    /// Has the peer's next bytes take the kernel, for a sleep without the doorbell.
    pub fn sleep_in_kernel(&mut self, connection: &mut Connection<'_, impl Env>) {
        connection.begin_kernel_sleep();
        self.sleep = Sleep::Kernel;
    }

    /// Undoes `take_doorbell` or `sleep_in_kernel`, given what the kernel reported of the doorbell.
    #[inline]
    pub fn end_sleep(&mut self, connection: &mut Connection<'_, impl Env>, events: u32) {
        match core::mem::take(&mut self.sleep) {
            Sleep::Nothing => {}
            Sleep::Kernel => connection.count_kernel_watcher(-1),
            Sleep::Doorbell(doorbell) => {
                if events != 0 && doorbell.is_live() {
                    doorbell.drain(connection.env, drop);
                }
                doorbell.give_back();
                connection.env.drop_doorbell(doorbell);
            }
        }
    }

    /// Undoes all that it has registered. `moved` is what the real socket did, if the call went there.
    #[inline]
    pub fn end(&mut self, connection: &mut Connection<'_, impl Env>, moved: Result<usize>) {
        self.follow_fork(connection);
        if !core::mem::take(&mut self.is_counted) {
            return;
        }
        self.retract();
        self.end_sleep(connection, 0);
        self.pin.take().into_iter().for_each(|pinned| connection.unpin(pinned));
        if let Some(direction) = self.in_kernel.take() {
            connection.return_from_kernel(direction, moved);
        }
        // A forked child starts this from zero, even if a signal handler forked in the middle of this call.
        connection.local.calls = connection.local.calls.saturating_sub(1);
    }

    /// Locks the connection and [ends](Self::end) the call. Call it outside a critical section.
    #[inline(never)]
    pub(crate) fn finish(&mut self, caller: &impl Caller, moved: Result<usize>) {
        if self.is_counted {
            caller.critical(|| caller.lock(true).map(|mut guard| self.end(&mut guard.connection(), moved)));
        }
    }

    /// Ends a read or write that will never return.
    pub(crate) fn abandon(caller: &impl Caller, call: &mut Self) {
        if call.in_kernel.is_some() {
            // Nobody will say how many bytes it moved. So it stays counted as in the kernel, which rules out resending.
            caller.critical(|| caller.lock(true).map(|mut guard| guard.connection().demote(Reason::Bypassed)));
            call.in_kernel = None;
        }
        call.finish(caller, Ok(0));
    }
}

impl ThreadState {
    /// Counts the time that this thread has spun against the connection that it goes on to use.
    #[inline(always)]
    pub(crate) fn charge(&self, connection: &Connection<'_, impl Env>) {
        let spent = self.for_bytes.take_time_spun() + self.for_room.take_time_spun();
        if spent > 0 {
            connection.count(Counter::Spin, spent as usize);
        }
    }
}
