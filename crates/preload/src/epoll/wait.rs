//! `epoll_wait` on a set that is in the table.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use libc::{epoll_event, sigset_t};
use rustix::io::{Errno, Result};
use tollfree_mem::arch::syscall;
use tollfree_mem::clock::{self, MILLI, NEVER, Nanos, SECOND};
use tollfree_mem::sleep::Nap;
use tollfree_mem::wait::Plan;
use tollfree_socket::BUDGET;
use tollfree_socket::host::sets;

use super::{Set, State};
use crate::lock::Guard;
use crate::signals::Since;
use crate::thread::{self, Local, section};
use crate::{cancellation, counters, sleep};

/// The longest sleep in a set that a child holds too. The child may close its copy of a socket and then use the set, which
/// only this process can put right.
const RECHECK: Nanos = SECOND;
/// How often to ask whether the children are gone, while registrations wait for that.
const POSTPONEMENT: Nanos = 10 * MILLI;

/// A thread's place among a set's sleepers.
#[derive(Clone, Copy)]
struct Asleep {
    set: &'static Set,
    generation: u32,
    nap: Nap,
}

enum Step {
    Return(Result<usize>),
    Again,
    /// Until this time.
    Sleep(Nanos),
}

struct Wait<'a> {
    fd: RawFd,
    out: &'a mut [epoll_event],
    /// How many events are in `out`.
    count: usize,
    deadline: Nanos,
    /// Whether the kernel has had its say since anything last changed.
    asked: bool,
    must_ask: bool,
    /// Whether the idle registrations have been aged.
    aged: bool,
    /// What is left to try before sleeping. `None` until it is chosen.
    plan: Option<Plan>,
}

/// `sleep(events, deadline)` is the program's own call, with this buffer and a time-out that ends then.
pub fn wait(
    fd: RawFd,
    out: &mut [epoll_event],
    timeout: Nanos,
    mask: *const sigset_t,
    sleep: impl Fn(&mut [epoll_event], Nanos) -> Result<usize>,
) -> Result<usize> {
    cancellation::allow();
    let (mut now, signals) = (clock::now(), Since::now(sets::WAITS));
    let deadline = now.saturating_add(timeout);
    let mut wait = Wait { fd, out, count: 0, deadline, asked: false, must_ask: false, aged: false, plan: None };
    let abandon = |asleep: &mut Option<Asleep>| _ = section(|_| wake(asleep).map(|mut state| state.wake_sleepers()));
    cancellation::with_cleanup(&mut None, abandon, |asleep| {
        loop {
            match section(
                #[inline(always)]
                |local| wait.step(asleep, &mut now, local),
            ) {
                Step::Return(result) => return result,
                Step::Again => {}
                Step::Sleep(until) => {
                    let woken = if signals.any_outside(mask) {
                        Err(Errno::INTR)
                    } else {
                        counters::trace_sleep(|| sleep(wait.out, until))
                    };
                    let Ok(returned) = woken else {
                        abandon(asleep);
                        return woken;
                    };
                    now = clock::now();
                    (wait.count, wait.asked) = section(|_| match wake(asleep) {
                        Some(mut state) => state.take_answer(wait.out, returned, now),
                        None => State::default().take_answer(wait.out, returned, now),
                    });
                }
            }
        }
    })
}

/// Leaves the sleepers. Returns the set's state, unless it has been closed meanwhile.
fn wake(asleep: &mut Option<Asleep>) -> Option<Guard<'static, State>> {
    let Asleep { set, generation, nap } = asleep.take()?;
    let mut state = Some(set.state.lock()).filter(|state| state.generation == generation && !state.inherited)?;
    state.sleepers = state.sleepers.saturating_sub(1);
    state.retract(nap);
    Some(state)
}

impl Wait<'_> {
    #[inline(always)]
    fn step(&mut self, asleep: &mut Option<Asleep>, now: &mut Nanos, local: &mut Local) -> Step {
        let expired = *now >= self.deadline;
        let Some((set, mut state)) = Set::hold(self.fd) else {
            return if self.count > 0 || expired && self.asked {
                Step::Return(Ok(self.count))
            } else {
                Step::Sleep(self.deadline)
            };
        };
        if !std::mem::replace(&mut state.waited, true) {
            state.reconsider_all();
        }
        if state.postponed.is_some_and(|until| *now >= until) {
            state.resume_postponed(*now);
        }
        let due = now.saturating_sub(state.checked) > BUDGET || thread::current().disturbed.load(Relaxed);
        self.collect(&mut state, *now, due);

        let settled = state.unsettled.is_empty();
        if self.count > 0 || expired && self.asked && settled {
            state.wake_sleepers();
            set.release(state);
            return Step::Return(Ok(self.count));
        }
        if expired || !settled {
            // Settling may give registrations back to the kernel, whose answer is then out of date.
            (self.asked, self.must_ask) = (false, expired);
            set.release(state);
            return Step::Again;
        }
        let plan = *self.plan.get_or_insert_with(|| {
            sleep::plan(&mut local.for_data, state.peer(std::mem::take(&mut local.ringer.just_rang)))
        });
        if plan == Plan::Sleep {
            let nap = local.naps.fresh();
            state.announce(nap);
            if !state.has_news() {
                state.sleepers += 1;
                *asleep = Some(Asleep { set, generation: state.generation, nap });
                let longest = if state.is_shared() && !state.registrations.is_empty() { RECHECK } else { NEVER };
                return Step::Sleep(self.deadline.min(now.saturating_add(longest)));
            }
            state.retract(nap);
            *now = clock::now();
        } else if due && !self.asked {
            self.must_ask = true;
            return Step::Again;
        } else {
            drop(state);
            *now = sleep::bide(&mut local.for_data, plan, *now, self.deadline, || set.state.lock().has_news());
            self.plan = Some(Plan::Sleep);
        }
        self.asked = false;
        Step::Again
    }

    /// Gathers events from the kernel and from the rings, so that neither can hide the other.
    fn collect(&mut self, state: &mut State, now: Nanos, due: bool) {
        let age = !std::mem::replace(&mut self.aged, true);
        if self.count == 0 && state.rings_first {
            self.count = state.harvest(self.out, now, false);
            // The kernel has the next turn, whatever the rings still hold.
            state.rings_first = false;
            if self.count > 0 {
                return;
            }
        }
        // With no news, the sleep that follows asks the kernel anyway.
        if self.count == 0 && !self.asked && (std::mem::take(&mut self.must_ask) || due && state.has_news()) {
            (self.count, self.asked) = state.ask(self.out, now);
        }
        self.count += state.harvest(&mut self.out[self.count..], now, age);
    }
}

impl State {
    /// Asks the kernel without waiting. Returns what [`take_answer`](Self::take_answer) does.
    #[inline(never)]
    fn ask(&mut self, out: &mut [epoll_event], now: Nanos) -> (usize, bool) {
        let arguments = [self.fd as usize, out.as_mut_ptr() as usize, out.len(), 0];
        // SAFETY: the kernel writes at most that many events.
        let returned = unsafe { syscall(libc::SYS_epoll_wait, arguments) }.unwrap_or(0);
        self.take_answer(out, returned, now)
    }

    /// Returns how many of the kernel's events are the program's, and whether the kernel has had its say: our own events
    /// may have crowded the program's out.
    fn take_answer(&mut self, out: &mut [epoll_event], returned: usize, now: Nanos) -> (usize, bool) {
        let count = self.sift(&mut out[..returned]);
        thread::current().disturbed.store(false, Relaxed);
        self.answered = now;
        self.checked = if count == 0 && returned < out.len() { now } else { 0 };
        (count, count > 0 || returned < out.len())
    }

    #[cold]
    fn resume_postponed(&mut self, now: Nanos) {
        self.kin.inspect(|kin| kin.forget_killed());
        self.postponed = self.is_shared().then_some(now + POSTPONEMENT);
        if self.postponed.is_none() {
            self.reconsider_all();
        }
    }

    /// Has each connection looked at again, now that its registration may become managed.
    #[cold]
    fn reconsider_all(&mut self) {
        for conn in self.registrations.iter().filter_map(|registration| registration.conn) {
            let _ = self.unsettled.push(conn);
        }
    }
}
