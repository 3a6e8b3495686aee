//! Waits for child processes. Each is the program's own call with `WNOHANG`, again after each sign of a change.

use std::ffi::c_int;

use libc::{WNOHANG, id_t, idtype_t, pid_t, siginfo_t};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tollfree_sys::clock::{self, MICRO, MILLI, Nanos};
use tollfree_sys::errno::finish_int;
use tollfree_sys::events::{IN, entry};
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Result};

use super::context::{counted, hooks_for, ready};
use crate::abi::sets;

/// Only the end of one given process is an event. Any other wait looks again after ever longer pauses.
const FIRST_PAUSE: Nanos = 100 * MICRO;
const LONGEST_PAUSE: Nanos = 20 * MILLI;

/// `waitpid` and its like. `call` is that call with other options.
pub fn wait(process: pid_t, options: c_int, call: impl Fn(c_int) -> pid_t) -> Option<pid_t> {
    let look = || counted(|| call(options | WNOHANG)).map(|found| (found > 0).then_some(found));
    until_found(process, options, look)
}

/// `waitid`. `call` is that call with another record and other options.
pub unsafe fn wait_id(
    (kind, id): (idtype_t, id_t),
    record: *mut siginfo_t,
    options: c_int,
    call: impl Fn(*mut siginfo_t, c_int) -> c_int,
) -> Option<c_int> {
    let mut spare = std::mem::zeroed();
    let record = if record.is_null() { &raw mut spare } else { record };
    let look = || counted(|| call(record, options | WNOHANG)).map(|_| ((*record).si_pid() != 0).then_some(0));
    until_found(if kind == libc::P_PID { id as pid_t } else { -1 }, options, look)
}

fn until_found(process: pid_t, options: c_int, look: impl Fn() -> Result<Option<usize>>) -> Option<c_int> {
    let hooks = hooks_for(sets::CHILDREN).filter(|_| options & WNOHANG == 0)?;
    let open = || pidfd_open(Pid::from_raw(process.max(0))?, PidfdFlags::empty()).ok().map(Owned::from);
    let (mut pidfd, mut pause) = (open(), FIRST_PAUSE);
    // A tracer also hears of stops that it has not asked for, so even a wait for an end looks now and then.
    let wants_only_end = options & (libc::WSTOPPED | libc::WCONTINUED) == 0;
    loop {
        if let Some(outcome) = look().transpose() {
            return Some(finish_int(outcome));
        }
        let entries = Vec::from_iter(pidfd.iter().map(|pidfd| entry(pidfd.raw(), IN)));
        match ready(hooks, &entries, clock::now() + pause) {
            // It has ended, though it may be its tracer's for a while yet.
            Ok(_) => pidfd = None,
            Err(Errno::AGAIN) => {}
            Err(error) => return Some(finish_int(Err(error))),
        }
        pause = (pause * 2).min(if wants_only_end && pidfd.is_some() { 10 * LONGEST_PAUSE } else { LONGEST_PAUSE });
    }
}
