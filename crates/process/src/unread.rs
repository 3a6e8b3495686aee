//! Giving sockets over to the kernel with their unread bytes.
//!
//! Every peer is asked for those before any is waited for, and one relay takes all that remain. So the wait does not grow
//! with their number. No lock is held during it.

use tollfree_observe::Reason;
use tollfree_shm::array::Array;
use tollfree_socket::{Guard, Pinned, RECHECK_INTERVAL, RESEND_TIMEOUT, relay};
use tollfree_sys::clock::{self, MICRO};
use tollfree_sys::{Errno, RawFd, Result};

use crate::socket::slot::{Locked, Socket};
use crate::view::{self, with_socket};
use crate::{table, thread};

/// A list of numbers that can be gone through several times. As an object, it spares each caller a copy of this module.
pub(crate) trait Numbers {
    fn each(&self, visit: &mut dyn FnMut(RawFd));
}

impl<I: Iterator<Item = RawFd> + Clone> Numbers for I {
    fn each(&self, visit: &mut dyn FnMut(RawFd)) {
        self.clone().for_each(visit);
    }
}

/// Hands over the sockets among these numbers. Call it in a critical section.
pub(crate) fn hand_over(numbers: &dyn Numbers, reason: Reason) -> Result<()> {
    numbers.each(&mut |fd| _ = with_socket(fd, |locked| locked.connection().demote(reason)));
    resend(numbers);
    let mut jobs: Array<Job> = Array::new();
    numbers.each(&mut |fd| {
        let describe = |locked: &mut Locked| {
            let socket = locked.socket();
            let is_listed = view::has_copies(locked) && jobs.iter().any(|&(listed, _)| core::ptr::eq(listed, socket));
            let is_due = !is_listed && !locked.connection().finish_handover() && !fill_substitute(locked);
            Some((socket, is_due.then(|| locked.connection().relay_job())?.ok()?))
        };
        match with_socket(fd, describe).flatten() {
            Some(job) if jobs.reserve(jobs.len() + 1).is_ok() => _ = jobs.push(job),
            Some(job) => {
                start_relay(core::slice::from_ref(&job));
                unpin(job);
            }
            None => {}
        }
    });
    if !jobs.is_empty() {
        start_relay(&jobs);
    }
    core::iter::from_fn(|| jobs.pop()).for_each(unpin);
    let mut outcome = Ok(());
    numbers.each(&mut |fd| outcome = outcome.and(with_socket(fd, finish).unwrap_or(Ok(()))));
    outcome
}

type Job = (&'static Socket, (relay::Job, Pinned));

fn start_relay(jobs: &[Job]) {
    // SAFETY: each job has its pin beside it.
    unsafe { relay::start(jobs.iter().map(|(_, (job, _))| job)) };
}

fn unpin((socket, (_, pinned)): Job) {
    socket.lock().connection().unpin(pinned);
}

/// Asks the peers of sealed sockets to resend what is unread, and gives them a moment.
pub(crate) fn resend(numbers: &dyn Numbers) {
    let has_gateway = settle(numbers);
    numbers.each(&mut |fd| _ = with_socket(fd, |locked| locked.connection().ask_for_resend()));
    let deadline = clock::now() + RESEND_TIMEOUT;
    while any(numbers, |locked| locked.connection().awaits_resend()) && clock::now() < deadline {
        let _ = rustix::thread::nanosleep(&clock::timespec(50 * MICRO));
    }
    if has_gateway {
        settle(numbers);
    }
}

/// Takes those that lead to other hosts off their gateway, and waits until all their unread bytes are here. Returns whether
/// there were any.
pub(crate) fn settle(numbers: &dyn Numbers) -> bool {
    let (has_gateway, mut pause) = (any(numbers, |locked| locked.connection().leave_gateway()), 50 * MICRO);
    while has_gateway && any(numbers, |locked| locked.connection().awaits_gateway()) {
        let _ = rustix::thread::nanosleep(&clock::timespec(pause));
        pause = (pause + pause / 4).min(RECHECK_INTERVAL);
    }
    has_gateway
}

/// Runs `test` on every socket, and returns whether it held for any.
fn any(numbers: &dyn Numbers, test: fn(&mut Locked) -> bool) -> bool {
    let mut is_any = false;
    numbers.each(&mut |fd| is_any |= with_socket(fd, test) == Some(true));
    is_any
}

fn fill_substitute(locked: &mut Locked) -> bool {
    // The parent of a `vfork` child is a holder too.
    let substitute = if thread::current().is_vfork_child() { None } else { locked.connection().filled_substitute() };
    substitute.is_some_and(|substitute| locked.put_in_place(&substitute, table::numbers_of(locked.socket())).is_ok())
}

fn finish(locked: &mut Locked) -> Result<()> {
    if locked.connection().finish_handover() { locked.catch_up() } else { Err(Errno::PERM) }
}
