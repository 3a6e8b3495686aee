//! How a client waits when none of its fibers is ready.
//!
//! The client sleeps only in its back end. It asks each [remote pool](crate::remote_pool::RemotePool) for its results,
//! and each can end that sleep. The first pool whose wait mode is satisfied ends the wait, and so does a timer or a
//! wake-up from another thread.
//!
//! The runtime spins only here. It does so by its own choice only if [`may_spin`] allows. Otherwise the program has
//! asked for it, by `Wait::none`, or by a polled pool whose queue is full.

use std::time::{Duration, Instant};

use tollfree_shm::policy::{Peer, may_spin};
use tollfree_sys::Linux;

use crate::client::Client;
use crate::client::pool_wait::PoolWait;
use crate::page::ClientRow;
use crate::wait::{Spinner, Target};

fn spin_target(spinner: &mut Spinner) -> Target {
    if may_spin(&Linux, Peer::Running) { spinner.target() } else { Target::ANY }
}

impl Client {
    /// Sends the batch and waits. Takes the time at which the last wait or submission ended, and returns the next.
    ///
    /// # Safety
    ///
    /// No fiber may be running.
    #[inline]
    pub(super) unsafe fn idle(&self, last: Instant) -> Instant {
        if self.is_private && tollfree_fiber::watches_signals() {
            // An `io_uring_enter` that submits anything does not say that a signal has ended its wait.
            self.backend.submit_and_wait(0, None);
        }
        let in_flight = self.backend.in_flight();
        let has_remote_calls = self.pools.iter().any(|remote| remote.pool.in_flight() > 0);
        let target = self.wait.get().target(in_flight, || match self.backend.uring() {
            Some(uring) => {
                let mut load = self.load.borrow_mut();
                let target = load.target(last, in_flight, has_remote_calls);
                uring.expect_empty_sockets(load.is_crowd());
                target
            }
            // Each call is a system call of its own here, so a larger batch saves little.
            None => Target::ANY,
        });
        let pools = if has_remote_calls { &self.pools[..] } else { &[] };
        for remote in pools {
            remote.target.set(remote.wait.get().target(remote.pool.in_flight(), || remote.with_spinner(spin_target)));
            remote.results.set(0);
        }
        // Waking a thread takes longer than a short loop does.
        let for_group =
            self.scheduler.expects_group_wakeup().then(|| spin_target(&mut self.group_spinner.borrow_mut()));
        // Without timers or remote calls the exact time is not worth its cost: the kernel times the first sleep.
        let is_timed = has_remote_calls || for_group.is_some() || self.scheduler.next_tick().is_some();
        let start = if is_timed { Instant::now() } else { last };
        let mut now = start;
        let mut waited = Duration::ZERO;
        let mut results = 0;
        loop {
            pools.iter().for_each(|remote| remote.pool.flush());
            let spins_for_group = for_group.is_some_and(|target| target.spins(waited));
            let may_sleep = !spins_for_group && self.prepare_to_sleep(target, pools, waited);
            if may_sleep {
                // To the kernel a remote pool's wake-up is one more result, so a fixed mode would wait out its
                // time-out.
                let want =
                    if has_remote_calls && !self.wait.get().is_adaptive() { 1 } else { target.need(waited) - results };
                let timer = self.scheduler.next_tick().map(|at| at.saturating_duration_since(now));
                let linger_left = pools.iter().filter_map(|remote| remote.target.get().linger_left(waited));
                self.backend.submit_and_wait(want, linger_left.chain(target.linger_left(waited)).chain(timer).min());
            } else {
                self.backend.submit_and_wait(0, None);
                std::hint::spin_loop();
            }
            // SAFETY: the caller's promise.
            results += unsafe { self.reap_backend() };
            now = Instant::now();
            waited = now - start;
            let mut over = self.scheduler.tick(now) || results >= target.need(waited);
            for remote in pools {
                // SAFETY: only this client's fibers use its pools.
                let reaped = unsafe { remote.pool.reap(&self.scheduler) };
                remote.results.set(remote.results.get() + reaped);
                over |= remote.missing(waited) == 0;
            }
            if over || self.is_signalled() || self.row.as_ref().is_some_and(ClientRow::has_changes) {
                break;
            }
        }
        self.load.borrow_mut().waited_for(target, results, waited);
        if let Some(target) = for_group {
            self.group_spinner.borrow_mut().waited_for(target, 1, waited);
        }
        for remote in pools {
            remote.with_spinner(|spinner| spinner.waited_for(remote.target.get(), remote.results.get(), waited));
        }
        now
    }

    /// Arranges for everything that could end the wait to wake the client. Returns `false` if the client must not
    /// sleep.
    #[inline]
    fn prepare_to_sleep(&self, inline: Target, pools: &[PoolWait], waited: Duration) -> bool {
        let busy = || pools.iter().filter(|remote| remote.pool.in_flight() > 0);
        !inline.spins(waited)
            && !busy().any(|remote| remote.target.get().spins(waited))
            && busy().all(|remote| remote.pool.prepare_to_sleep(&self.backend, remote.missing(waited)))
            && self.scheduler.try_sleep()
    }
}

#[test]
fn a_client_does_not_spin_once_spinning_is_switched_off() {
    crate::settings::settings();
    tollfree_observe::own::switches().set_spin(false);
    assert_eq!(spin_target(&mut Spinner::default()), Target::ANY);
}
