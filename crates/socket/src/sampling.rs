//! Showing a TCP socket's calls to its [search](crate::rendezvous), which needs to know when their bytes cross.
//!
//! The program's own read still takes the bytes. Just before it, their time stamp is peeked at under the connection's lock,
//! while no other read is in the kernel. So the program never sees the option, or the control data.

use libc::MSG_DONTWAIT;
use tollfree_observe::Reason;
use tollfree_sys::clock::{MILLI, NEVER, Nanos};
use tollfree_sys::events::{self, IN};
use tollfree_sys::{Errno, Result};

use crate::call::{Caller, Guard, Signals};
use crate::connection::Connection;
use crate::env::Env;
use crate::holders::Others;
use crate::kind::Kind;
use crate::rendezvous::search::Search;
use crate::state::{Direction, Phase};

/// A blocking read polls for its bytes for at most this long, and for at most one part in this many of its time-out. To the
/// program that is as if the thread had been preempted just before the call.
const LONGEST_WAIT: Nanos = 20 * MILLI;
const SHARE_OF_TIMEOUT: Nanos = 64;

/// Lets the search see the bytes that the program's own read is about to take. The read has entered the kernel, and holds
/// no lock. An error is the read's.
#[cold]
pub(crate) fn await_arrival(caller: &impl Caller, flags: i32, since: Signals) -> Result<()> {
    let timeout = caller.critical(|| {
        let Some(mut guard) = caller.lock(true) else { return Ok(None) };
        if guard.connection().note_arrival() || flags & MSG_DONTWAIT != 0 {
            return Ok(None);
        }
        guard.connection().modes();
        let Some(timeout) = caller.timeout(&mut guard, Direction::In) else { return Ok(None) };
        let entries = &mut [events::entry(guard.connection().local.socket, IN)];
        drop(guard);
        // Whatever ends the sleep early, the read itself will meet again.
        let _ = caller.sleep(entries, caller.now() + LONGEST_WAIT.min(timeout / SHARE_OF_TIMEOUT), since, true);
        let mut guard = caller.lock(true).filter(|guard| caller.still_names(guard)).ok_or(Errno::BADF)?;
        Ok((!guard.connection().note_arrival()).then_some(timeout))
    })?;
    // The kernel restarts a read only if it has no time-out.
    let now = caller.signals();
    let interrupts = |timeout| now.interrupting != since.interrupting || (now != since && timeout != NEVER);
    if timeout.is_some_and(interrupts) { Err(Errno::INTR) } else { Ok(()) }
}

impl<E: Env> Connection<'_, E> {
    /// The search, if there is one and exactly this many calls in this direction are in the kernel.
    #[inline]
    fn search_with(&mut self, calls: u32, direction: Direction) -> Option<&mut Search> {
        let is_fit = self.shared.phase == Phase::Counting && self.shared.in_kernel[direction as usize] == calls;
        self.local.handshake.search().filter(|_| is_fit)
    }

    /// Call this when a write enters the kernel. Nobody can say which bytes are whose among several at once.
    #[inline]
    pub(crate) fn time_write(&mut self) {
        self.search_with(1, Direction::Out).into_iter().for_each(Search::before_write);
    }

    /// Whether the read that has just entered the kernel should [await its bytes' arrival](await_arrival).
    #[inline]
    pub(crate) fn wants_arrival(&mut self) -> bool {
        self.search_with(1, Direction::In).is_some_and(|search| search.wants_arrival())
    }

    /// Returns whether the socket has bytes.
    fn note_arrival(&mut self) -> bool {
        let (socket, queued) = (self.local.socket, self.env.queued(self.local.socket));
        if queued > 0 && self.wants_arrival() && self.is_only_user() {
            self.local.handshake.search().into_iter().for_each(|search| search.note_arrival(socket, queued));
        }
        queued > 0
    }

    /// Ends the search if another holder uses the socket, since that one's reads would get time stamps.
    fn is_only_user(&mut self) -> bool {
        let is_only = self.others() != Others::InTheWay;
        if !is_only {
            self.leave_folder();
        }
        is_only
    }

    /// Shows the search a call that has moved bytes. Returns whether the search is over, so that the handshake goes on.
    #[inline(never)]
    pub(crate) fn search(&mut self, direction: Direction, count: usize) -> bool {
        let (env, socket) = (self.env, self.local.socket);
        if env.is_off() {
            self.leave_folder();
        }
        if self.search_with(0, Direction::In).is_some_and(|search| search.needs_stamping()) && self.is_only_user() {
            self.local.handshake.search().into_iter().for_each(|search| search.start_stamping(socket));
        }
        if self.ask_gateway_again() {
            (self.shared.next_step, self.shared.failed_steps) = (0, 0);
        }
        let Some(search) = self.local.handshake.search() else { return true };
        let fds = env.may_promote().then_some(env);
        let (proven, reason) =
            (search.after_call(socket, (direction, count as u64), env.settings(), fds), search.reason());
        let Some(proven) = proven else {
            let reason = self.shared.gateway_reason.filter(|_| reason == Reason::NotFound).unwrap_or(reason);
            if search.is_hopeless() {
                self.end_search(reason);
            } else if self.shared.reason != Some(reason) {
                self.set_reason(Some(reason));
            }
            return false;
        };
        self.local.handshake.adopt(proven, Kind::Tcp);
        (self.shared.next_step, self.shared.failed_steps) = (0, 0);
        self.set_reason(Some(Reason::NoAnswer));
        true
    }

    /// Ends a search, and removes this end's name from the folder. Call it before the process exits or takes a new image.
    pub fn leave_folder(&mut self) {
        if self.local.handshake.may_have_name() {
            self.local.handshake.abandon(self.env.settings(), self.env);
        }
    }
}
