//! Waiting for mapped sockets: a client watches its fibers' rings and its own calls together.
//!
//! A fiber that finds its ring empty joins the client's [`roll`] and parks. Two fibers of the runtime's own serve the roll:
//!
//! ```text
//!   the watcher   looks at the rings once in each round, and wakes those that have changed. With nothing else to run, it
//!                 spins as the waiting policy allows, then announces one nap on them all and parks.
//!   the sentry    has one call in flight, on an epoll set of the sockets and their bells, and wakes the watcher.
//! ```
//!
//! They take turns like any others, so rings and calls cannot starve each other, and a busy client makes no system call
//! for its rings. They end soon after the last wait, so that the group can.

mod roll;

use std::cell::RefCell;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};
use tollfree_fiber::{self as fiber, FiberId};
use tollfree_mem::clock::{self, NEVER, Nanos};
use tollfree_mem::sleep::{self, Naps};
use tollfree_mem::wait::{Peer, Plan, Policy};
use tollfree_socket::events::{IN, RDHUP};
use tollfree_socket::host::{DOZE, Vigil};
use tollfree_socket::sys;

use self::roll::Roll;

/// How long the watcher outlives the last wait. Starting it again costs two system calls.
const LINGER: Duration = Duration::from_millis(2);

#[derive(Default)]
struct State {
    roll: Option<Roll>,
    watcher: Option<FiberId>,
    /// The sentry has seen events that have not been fetched.
    alerted: bool,
    /// The sentry's call failed, so the watcher must ask for itself.
    blind: bool,
    rung: bool,
    policy: Policy,
    naps: Naps,
}

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

/// Waits, and fills in the answer. Fails only if the caller is cancelled or past a deadline of its own.
pub fn keep(vigil: &mut Vigil) -> Result<()> {
    fiber::interrupted()?;
    let until = fiber::earlier(instant(vigil.deadline), fiber::deadline());
    let Some(id) = fiber::current_id().filter(|_| fiber::may_switch()) else {
        keep_on_thread(vigil, fiber::earlier(until, fiber::blocks_until()));
        return Ok(());
    };
    if let Some(place) = STATE.with_borrow_mut(|state| state.join(vigil, id)) {
        fiber::park(until);
        vigil.watch.fetch_all();
        STATE.with_borrow_mut(|state| state.leave(place, vigil));
    } else {
        // There is no descriptor or stack for a watcher.
        fiber::park(Some(Instant::now() + Duration::from_nanos(DOZE)));
        ask_kernel(vigil, 0);
    }
    Ok(())
}

/// Hands out the kernel's events now. Closing a descriptor would take its event out of the set.
pub fn take_in_events() {
    if !fiber::has_scheduler() {
        // A forked child has a copy of its parent's roll, but the very same epoll set.
        return;
    }
    // The runtime's own closes come here too.
    let _ = STATE.try_with(|state| {
        if let Ok(State { roll: Some(roll), watcher: Some(watcher), .. }) = state.try_borrow_mut().as_deref_mut()
            && !roll.is_empty()
        {
            roll.call(true);
            fiber::wake(*watcher);
        }
    });
}

/// A time on the monotonic clock, as the runtime's calls take it.
pub fn instant(deadline: Nanos) -> Option<Instant> {
    let left = (deadline != NEVER).then(|| deadline.saturating_sub(clock::now()))?;
    Instant::now().checked_add(Duration::from_nanos(left))
}

/// The time that this thread has spun since it was last asked.
pub fn take_time_spent() -> Nanos {
    STATE.try_with(|state| state.borrow_mut().policy.take_time_spent()).unwrap_or(0)
}

fn plan(policy: &mut Policy, peer: Peer) -> Plan {
    if tollfree_runtime::may_spin(peer) { policy.plan(peer) } else { Plan::Sleep }
}

fn keep_on_thread(vigil: &mut Vigil, until: Option<Instant>) {
    let (now, watch) = (clock::now(), vigil.watch);
    let left = until.map_or(NEVER, |until| until.saturating_duration_since(Instant::now()).as_nanos() as Nanos);
    let mut spare = State::default();
    let spin = |state: &mut State| {
        let plan = plan(&mut state.policy, watch.peer(vigil.rung));
        (!state.policy.bide(plan, now, now.saturating_add(left), || watch.poll())).then(|| state.naps.fresh())
    };
    // A destructor of another thread-local may be the caller.
    let nap = STATE.try_with(|state| spin(&mut state.borrow_mut())).unwrap_or_else(|_| spin(&mut spare));
    // The kernel has not been asked, so a time of zero vouches for nothing.
    let Some(nap) = nap else { return };
    watch.announce(nap);
    sleep::settle();
    ask_kernel(vigil, if watch.changed() { 0 } else { left });
    watch.retract(nap);
}

fn ask_kernel(vigil: &mut Vigil, patience: Nanos) {
    let bell = (if vigil.live { vigil.bell } else { -1 }, if vigil.hears { IN } else { 0 });
    vigil.events = sys::poll([(vigil.socket, IN | RDHUP), bell], patience);
    vigil.ended = clock::now();
}

impl State {
    fn join(&mut self, vigil: &Vigil, id: FiberId) -> Option<usize> {
        if self.roll.is_none() {
            self.roll = Roll::new().ok();
        }
        let roll = self.roll.as_mut()?;
        match self.watcher {
            Some(watcher) => fiber::wake(watcher),
            None => {
                let set = roll.set();
                self.watcher = fiber::id_of(&fiber::spawn_helper(move || watch(set)).ok()?);
            }
        }
        self.rung |= vigil.rung;
        roll.join(vigil, id).ok()
    }

    fn leave(&mut self, place: usize, vigil: &mut Vigil) {
        // The nap that this ring's bell would have ended may cover other rings too, so the watcher must look again.
        self.wake_watcher();
        self.roll().leave(place, vigil);
    }

    fn wake_watcher(&self) {
        if let Some(watcher) = self.watcher {
            fiber::wake(watcher);
        }
    }

    fn roll(&mut self) -> &mut Roll {
        self.roll.as_mut().expect("it was made by the first wait")
    }

    /// Wakes the fibers that have news. Returns whether there were any.
    fn look(&mut self) -> bool {
        let ask = std::mem::take(&mut self.alerted) || self.blind;
        self.roll().call(ask)
    }

    /// Returns whether something came while it spun.
    fn spin(&mut self) -> bool {
        let Self { roll: Some(roll), policy, rung, .. } = self else { return false };
        let plan = plan(policy, roll.peer(std::mem::take(rung)));
        plan != Plan::Sleep
            && policy.bide(plan, clock::now(), NEVER, || roll.has_news() || tollfree_runtime::others_ready())
    }
}

/// The watcher's life.
fn watch(set: Rc<OwnedFd>) {
    let sentry = fiber::spawn_helper(move || stand_guard(&set)).ok();
    STATE.with_borrow_mut(|state| (state.alerted, state.blind) = (true, sentry.is_none()));
    loop {
        if STATE.with_borrow_mut(|state| state.roll().is_empty()) {
            let end = Instant::now() + LINGER;
            fiber::park(Some(end));
            if STATE.with_borrow_mut(|state| state.roll().is_empty()) && Instant::now() >= end {
                break;
            }
        } else if STATE.with_borrow_mut(State::look) || tollfree_runtime::others_ready() {
            fiber::yield_now();
        } else if !STATE.with_borrow_mut(State::spin) {
            nap();
        }
    }
    STATE.with_borrow_mut(|state| state.watcher = None);
    sentry.inspect(fiber::JoinHandle::cancel);
}

fn nap() {
    let (nap, news, blind) = STATE.with_borrow_mut(|state| {
        let nap = state.naps.fresh();
        state.roll().announce(nap);
        (nap, state.roll().has_news() || state.alerted, state.blind)
    });
    if !news {
        fiber::park(blind.then(|| Instant::now() + Duration::from_nanos(DOZE)));
    }
    STATE.with_borrow_mut(|state| state.roll().retract(nap));
}

/// The sentry's life.
fn stand_guard(set: &OwnedFd) {
    loop {
        let outcome = tollfree_runtime::wait_readable(set.as_fd(), None);
        if outcome.as_ref().is_err_and(|error| Errno::from_io_error(error) == Some(Errno::CANCELED)) {
            return;
        }
        STATE.with_borrow_mut(|state| {
            // Fetching the events at once leaves the set unreadable for the next call.
            state.roll().call(true);
            state.blind |= outcome.is_err();
            state.wake_watcher();
        });
        if outcome.is_err() {
            return;
        }
    }
}
