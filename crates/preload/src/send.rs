//! The write family on a connection.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr;

use libc::{MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, pollfd};
use rustix::io::{Errno, Result};
use tollfree_mem::clock::{self, MICRO, MILLI, NEVER, Nanos};
use tollfree_mem::wait::Plan;
use tollfree_observe::Counter;
use tollfree_socket::buffers::Source;
use tollfree_socket::host::sets;
use tollfree_socket::{Direction, Shortfall, Written};

use crate::conn::Held;
use crate::signals::Since;
use crate::thread::{self, Local, section};
use crate::visit::Visit;
use crate::{cancellation, sleep};

/// How long a blocking write waits for each piece of room before it spills.
const PATIENCE: Nanos = 2 * MILLI;
/// How long any other write waits in all. The kernel can take as long to copy one.
const BRIEF_PATIENCE: Nanos = 500 * MICRO;

enum Step {
    Return(Result<usize>),
    /// The rest goes through the real socket.
    Kernel,
    Sleep([pollfd; 1], Nanos),
}

struct Write<'a, S> {
    fd: RawFd,
    source: &'a S,
    flags: c_int,
    done: usize,
    signals: Since,
    blocking: bool,
    /// While it waits for room: what was done when that began, and when it ends.
    waiting: Option<(usize, Nanos)>,
    bell: u32,
}

/// Writes from a source as `send` would.
///
/// `direct` is the program's own call. `rest(socket, done, flags)` sends what the ring did not take,
/// and asks for the socket's number before each call.
#[inline(always)]
pub fn send(
    fd: RawFd,
    source: &impl Source,
    flags: c_int,
    direct: impl FnOnce() -> Result<usize>,
    rest: impl FnOnce(&dyn Fn() -> RawFd, usize, c_int) -> Result<usize>,
) -> Result<usize> {
    cancellation::allow();
    let mut write = Write {
        fd,
        source,
        flags,
        done: 0,
        signals: Since::now(sets::SOCKETS),
        blocking: false,
        waiting: None,
        bell: 0,
    };
    cancellation::with_cleanup(&mut Visit::default(), Visit::abandon, |visit| {
        loop {
            match section(|local| write.step(visit, local)) {
                Step::Return(result) => return result,
                Step::Kernel => break,
                Step::Sleep(mut bell, deadline) => {
                    // A call that does not block may be made under a lock, so it must not park.
                    let set = if write.blocking { sets::SOCKETS } else { 0 };
                    if !write.signals.any() && sleep::poll(set, &mut bell, deadline, ptr::null()).is_ok() {
                        write.bell = sleep::answer(&bell[0]);
                    }
                }
            }
        }
        thread::current().disturb();
        let (done, waited) = (write.done, write.waiting.is_some());
        if done == 0 && !waited {
            let result = direct();
            section(|_| visit.leave(result));
            return result;
        }
        // The kernel would have been interrupted only if it had had to wait, and raises no SIGPIPE after some bytes.
        let interrupted = write.blocking && (write.signals.any_interrupting() || done > 0 && write.signals.any());
        let extra = if interrupted { MSG_DONTWAIT } else { 0 } | if done > 0 { MSG_NOSIGNAL } else { 0 };
        let socket = || section(|_| visit.hold(fd).map_or(fd, |held| held.holder.socket));
        let result = rest(&socket, done, flags | extra);
        section(|_| {
            if let Some(mut held) = visit.hold(fd) {
                if let Some(error) = result.err().filter(|_| done > 0) {
                    held.stream().defer(error)
                }
                visit.end(&mut held, result);
            }
        });
        match result {
            Ok(count) => Ok(done + count),
            Err(_) if done > 0 => Ok(done),
            Err(Errno::AGAIN) if interrupted => Err(Errno::INTR),
            failure => failure,
        }
    })
}

/// Makes a write that only the kernel can, in its place among the ring's. `direct` says how many bytes it sent.
pub fn send_through_kernel(fd: RawFd, more: bool, direct: impl FnOnce() -> Result<usize>) -> Result<usize> {
    cancellation::with_cleanup(&mut Visit::default(), Visit::abandon, |visit| {
        section(|_| {
            let Some(mut held) = visit.hold(fd) else { return Ok(()) };
            held.catch_up()?;
            held.stream().before_kernel_write()?;
            held.stream().set_corked(more);
            visit.enter_kernel(&mut held, Direction::Out);
            Ok(())
        })?;
        thread::current().disturb();
        let result = direct();
        section(|_| visit.leave(result));
        result
    })
}

impl<S: Source> Write<'_, S> {
    #[inline(always)]
    fn step(&mut self, visit: &mut Visit, local: &mut Local) -> Step {
        loop {
            let Some(mut held) = visit.hold(self.fd) else { return Step::Kernel };
            local.charge(&held.stream());
            visit.wake(&mut held, std::mem::take(&mut self.bell));
            let written =
                held.catch_up().and_then(|()| held.stream().write(self.source, &mut self.done, &mut local.ringer));
            let shortfall = match written {
                Ok(Written::Full(shortfall)) => shortfall,
                Ok(Written::Kernel) => return self.spill(visit, &mut held),
                outcome => {
                    if self.waiting.is_some() {
                        held.stream().end_waiting_for_room(true);
                    }
                    visit.end(&mut held, Ok(0));
                    return Step::Return(
                        outcome.map(|_| self.done).or_else(|error| (self.done > 0).then_some(self.done).ok_or(error)),
                    );
                }
            };
            if let Some(step) = self.wait(visit, held, shortfall, local) {
                return step;
            }
        }
    }

    #[cold]
    fn spill(&mut self, visit: &mut Visit, held: &mut Held) -> Step {
        if self.waiting.is_some() {
            held.stream().end_waiting_for_room(false);
        }
        if self.done > 0 {
            visit.stay(held);
        }
        held.stream().set_corked(self.flags & MSG_MORE != 0);
        visit.enter_kernel(held, Direction::Out);
        Step::Kernel
    }

    fn overflow(&mut self, visit: &mut Visit, held: &mut Held) -> Step {
        held.stream().count(Counter::Spills, 1);
        self.spill(visit, held)
    }

    /// Waits a little for room. Returns `None` to try the ring again at once.
    #[inline(never)]
    fn wait(&mut self, visit: &mut Visit, mut held: Held, shortfall: Shortfall, local: &mut Local) -> Option<Step> {
        let now = clock::now();
        self.blocking = self.flags & MSG_DONTWAIT == 0 && held.stream().timeout(Direction::Out).is_some();
        let endless = self.blocking && held.stream().timeout(Direction::Out) == Some(NEVER);
        let (fresh, mut deadline) = match self.waiting {
            None if !held.stream().has_patience() => return Some(self.overflow(visit, &mut held)),
            Some((done, deadline)) if done == self.done || !endless => (done != self.done, deadline),
            _ => (true, now + if endless { PATIENCE } else { BRIEF_PATIENCE }),
        };
        self.waiting = Some((self.done, deadline));
        if now >= deadline || self.signals.any() {
            return Some(self.overflow(visit, &mut held));
        }
        visit.stay(&mut held);
        let peer = shortfall.peer(local.ringer.just_rang);
        let plan = if fresh { sleep::plan(&mut local.for_room, peer) } else { Plan::Sleep };
        if plan != Plan::Sleep {
            drop(held);
            sleep::bide(&mut local.for_room, plan, now, deadline, || shortfall.is_made_up());
            return None;
        }
        held.stream().want_room(true);
        if shortfall.is_made_up() {
            return None;
        }
        Some(Step::Sleep([visit.fall_asleep(&mut held, &mut deadline)], deadline))
    }
}
