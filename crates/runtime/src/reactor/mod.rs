//! Waiting for promoted sockets: a thread watches its fibers' rings and its own calls together.
//!
//! A fiber that finds its ring empty joins the thread's `Parked` and parks. Two fibers of the runtime's own serve those:
//!
//! ```text
//!   the ring poller     looks at the hot rings once in each round, and wakes the fibers of those that have changed.
//!                       With nothing else to run, it goes through the wait loop: it spins, and then parks.
//!   the kernel poller   has one call in flight, on an epoll set of the sockets and their doorbells.
//! ```
//!
//! They take turns like any others, so rings and calls cannot starve each other, and a busy thread makes no system call
//! for its rings. They end soon after the last wait, so that the group can.

#![allow(unsafe_code)] // A parked fiber lends its watch to the pollers.

mod parked;

use std::cell::RefCell;
use std::os::fd::{AsFd, OwnedFd};
use std::process;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tollfree_fiber::{self as fiber, FiberId};
use tollfree_shm::policy::Peer;
use tollfree_shm::sleep::SleepToken;
use tollfree_shm::wait::{Step, Wait};
use tollfree_socket::{POLL_INTERVAL, Report, ThreadState, WaitRequest};
use tollfree_sys::clock::{self, NEVER, Nanos};
use tollfree_sys::events::{IN, RDHUP};
use tollfree_sys::{Errno, Kernel, Linux, Result};

use self::parked::Parked;
use crate::client::{is_private, others_ready};
use crate::io::wait_readable;

/// How long the pollers outlive the last wait. Starting them again costs two system calls.
const LINGER: Duration = Duration::from_millis(2);

struct Reactor {
    parked: Parked,
    ring_poller: Option<FiberId>,
    /// There is no kernel poller, or its call has failed, so the ring poller must ask the kernel on a timer.
    polls_kernel: bool,
    process: u32,
}

thread_local! {
    /// This and the next are boxed because `dlopen` has little thread-local storage to give.
    static REACTOR: RefCell<Option<Box<Reactor>>> = const { RefCell::new(None) };
    /// What this thread's reads, writes and pollers remember from one call to the next.
    pub static THREAD: Box<ThreadState> = Box::default();
}

fn with_reactor<T>(body: impl FnOnce(&mut Reactor) -> T) -> T {
    REACTOR.with_borrow_mut(|reactor| body(reactor.as_mut().expect("the first wait has made it")))
}

/// Parks the calling fiber, and fills in the report. Fails only if the fiber is cancelled or past a deadline of its own.
pub fn wait(request: &mut WaitRequest<'_>) -> Result<()> {
    fiber::interrupted()?;
    THREAD.with(|thread| thread.for_bytes.woke_peer.update(|woke_peer| woke_peer || request.woke_peer));
    // SAFETY: it leaves before this returns, and nothing unwinds a parked fiber.
    if let Some(key) = fiber::current_id().and_then(|id| unsafe { join(request, id) }) {
        fiber::park(fiber::earlier(instant(request.deadline), fiber::deadline()));
        request.watch.prefetch_all();
        request.report = with_reactor(|reactor| {
            // The sleep that this ring's wake-up would have ended may cover other rings too, so they need another look.
            if let Some(poller) = reactor.ring_poller {
                fiber::wake(poller);
            }
            reactor.parked.leave(key)
        });
    } else {
        // There is no descriptor or stack for a poller.
        fiber::park(Some(Instant::now() + Duration::from_nanos(POLL_INTERVAL)));
        let events = Linux.poll([(request.socket, IN | RDHUP), (request.doorbell, IN)], 0);
        request.report = Report { events, time: clock::now(), batch_size: 1 };
    }
    Ok(())
}

/// # Safety
///
/// As for [`Parked::join`].
unsafe fn join(request: &WaitRequest<'_>, id: FiberId) -> Option<usize> {
    REACTOR.with_borrow_mut(|reactor| {
        if reactor.is_none() {
            *reactor = Some(Box::new(Reactor {
                parked: Parked::new().ok()?,
                ring_poller: None,
                polls_kernel: false,
                process: process::id(),
            }));
        }
        let reactor = reactor.as_mut()?;
        if reactor.ring_poller.map(fiber::wake).is_none() {
            let set = reactor.parked.epoll();
            reactor.ring_poller = fiber::id_of(&fiber::spawn_helper(move || poll_rings(set)).ok()?);
        }
        // SAFETY: the caller answers for it.
        unsafe { reactor.parked.join(request, id) }.ok()
    })
}

/// Call this before a thread that already exists becomes a client. A forked child must not use its parent's epoll set.
pub(crate) fn forget_inherited() {
    let is_inherited = |reactor: &mut Box<Reactor>| reactor.process != process::id();
    let _ = REACTOR.try_with(|reactor| std::mem::forget(reactor.borrow_mut().take_if(is_inherited)));
}

/// Hands out the kernel's events now. Closing a descriptor would take its event out of the set.
pub fn take_in_events() {
    // A forked child has a copy of its parent's reactor, but the very same epoll set.
    if fiber::has_scheduler() {
        // The runtime's own closes come here too.
        let _ = REACTOR.try_with(|reactor| {
            if let Ok(Some(reactor)) = reactor.try_borrow_mut().as_deref_mut()
                && let Reactor { parked, ring_poller: Some(poller), .. } = &mut **reactor
                && !parked.is_empty()
            {
                parked.wake_ready(true);
                fiber::wake(*poller);
            }
        });
    }
}

/// A time on the monotonic clock, as the runtime's calls take it.
pub fn instant(deadline: Nanos) -> Option<Instant> {
    let left = (deadline != NEVER).then(|| deadline.saturating_sub(clock::now()))?;
    Instant::now().checked_add(Duration::from_nanos(left))
}

fn poll_rings(set: Rc<OwnedFd>) {
    let kernel_poller = fiber::spawn_helper(move || poll_kernel(&set)).ok();
    with_reactor(|reactor| {
        reactor.polls_kernel = kernel_poller.is_none();
        reactor.parked.wake_ready(true);
    });
    let is_empty = || with_reactor(|reactor| reactor.parked.is_empty());
    loop {
        if is_empty() && is_private() {
            // A plain thread's call returns only when the pollers have ended.
            break;
        } else if is_empty() {
            let end = Instant::now() + LINGER;
            fiber::park(Some(end));
            if is_empty() && Instant::now() >= end {
                break;
            }
        } else if THREAD.with(|thread| thread.for_bytes.wait(&Linux, &mut Round { has_slept: false })) {
            fiber::yield_now();
        }
    }
    with_reactor(|reactor| reactor.ring_poller = None);
    kernel_poller.inspect(fiber::JoinHandle::cancel);
}

/// One wait of the ring poller's. It ends with whether other fibers are ready to run.
struct Round {
    has_slept: bool,
}

impl Wait for Round {
    type Output = bool;

    fn poll(&mut self, _: Option<Nanos>) -> Step<bool> {
        if self.has_slept {
            // Fibers may have come and gone meanwhile, so the next round plans afresh.
            return Step::Done(false);
        }
        let (has_woken, now) =
            with_reactor(|reactor| (reactor.parked.wake_ready(reactor.polls_kernel), reactor.parked.looked()));
        if has_woken || others_ready() { Step::Done(true) } else { Step::Idle { now, deadline: NEVER } }
    }

    fn peer(&mut self, woke_peer: bool) -> Peer {
        with_reactor(|reactor| reactor.parked.rings().peer(&Linux, woke_peer))
    }

    #[inline]
    fn has_changed(&mut self) -> bool {
        with_reactor(|reactor| reactor.parked.rings().ready().next().is_some()) || others_ready()
    }

    fn announce(&mut self, token: SleepToken) {
        with_reactor(|reactor| reactor.parked.announce(token));
    }

    fn sleep(&mut self) {
        let polls_kernel = with_reactor(|reactor| reactor.polls_kernel);
        fiber::park(polls_kernel.then(|| Instant::now() + Duration::from_nanos(POLL_INTERVAL)));
        self.has_slept = true;
    }

    fn retract(&mut self, _: SleepToken) {
        with_reactor(|reactor| reactor.parked.retract());
    }
}

fn poll_kernel(set: &OwnedFd) {
    loop {
        let outcome = wait_readable(set.as_fd(), None);
        if outcome.as_ref().is_err_and(|error| Errno::from_io_error(error) == Some(Errno::CANCELED)) {
            return;
        }
        with_reactor(|reactor| {
            // Fetching the events at once leaves the set unreadable for the next call.
            reactor.parked.wake_ready(true);
            reactor.polls_kernel |= outcome.is_err();
            if let Some(poller) = reactor.ring_poller {
                fiber::wake(poller);
            }
        });
        if outcome.is_err() {
            return;
        }
    }
}
