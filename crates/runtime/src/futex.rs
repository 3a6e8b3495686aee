//! Waiting on a futex from a fiber: in the batch since Linux 6.7, and otherwise on a worker.

#![allow(unsafe_code)] // The kernel reads the word.

use std::io;
use std::rc::Rc;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use io_uring::opcode::FutexWait;
use rustix::thread::futex::{self, Flags, Timespec};
use tollfree_fiber as fiber;
use tollfree_fiber::sync::{Permit, Semaphore};

use crate::client::Client;
use crate::pending::PendingIn;
use crate::pool::CallSet;

/// Nothing can cancel a worker's wait, so it lasts for this long at most.
const WORKER_SLICE: Duration = Duration::from_millis(50);
const FUTEX2_SIZE_U32: u32 = 2;

/// Waits while `word` is `expected`, until it is woken. May return early, and does at `until`.
pub fn wait(word: &AtomicU32, expected: u32, is_shared: bool, until: Option<Instant>) -> io::Result<()> {
    let flags = if is_shared { Flags::empty() } else { Flags::PRIVATE };
    let wait = || {
        Client::with_current(|client| match client {
            Some(client) => wait_in_turn(client, word, expected, flags),
            None => _ = block(word, expected, flags, fiber::deadline()),
        })
    };
    until.map_or_else(wait, |until| fiber::with_deadline(until, wait));
    Ok(fiber::interrupted()?)
}

fn wait_in_turn(client: &Client, word: &AtomicU32, expected: u32, flags: Flags) {
    let (address, deadline) = (word.as_ptr().addr(), fiber::deadline());
    let turn = client.futex_turns.borrow_mut().entry(address).or_insert_with(|| Semaphore::new(1).into()).clone();
    if let Ok(_permit) = Permit::acquire(&*turn) {
        let entry =
            FutexWait::new(word.as_ptr(), expected.into(), u32::MAX.into(), FUTEX2_SIZE_U32 | flags.bits()).build();
        let _ = match client.backend.uring().filter(|uring| uring.supports(&entry)) {
            // SAFETY: the word is borrowed for the call.
            Some(uring) => unsafe { uring.call_entry(entry, PendingIn::UringSocket, None) },
            None => client.nearest_workers(CallSet::Blocking).call(|| block(word, expected, flags, deadline), None),
        };
    }
    if Rc::strong_count(&turn) == 2 {
        client.futex_turns.borrow_mut().remove(&address);
    }
}

fn block(word: &AtomicU32, expected: u32, flags: Flags, deadline: Option<Instant>) -> rustix::io::Result<usize> {
    let left = deadline.map_or(WORKER_SLICE, |at| at.saturating_duration_since(Instant::now()).min(WORKER_SLICE));
    futex::wait(word, flags, expected, Timespec::try_from(left).ok().as_ref()).map(|()| 0)
}
