//! Waiting on a futex from a fiber: in the batch since Linux 6.7, and otherwise on a worker.

#![allow(unsafe_code)] // The kernel reads the word.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use io_uring::opcode::FutexWait;
use rustix::thread::futex::{self, Flags, Timespec};
use tollfree_fiber::sync::{Permit, Semaphore};
use tollfree_fiber::{self as fiber, earlier};

use crate::client::Client;
use crate::pending::PendingIn;
use crate::pool::CallSet;

/// Nothing can cancel a worker's wait, so it lasts for this long at most.
const WORKER_SLICE: Duration = Duration::from_millis(50);
const FUTEX2_SIZE_U32: u32 = 2;

thread_local! {
    /// Siblings that wait on one word take turns, so that they need one worker between them.
    static TURNS: RefCell<BTreeMap<usize, Rc<Semaphore>>> = const { RefCell::new(BTreeMap::new()) };
}

/// Waits while `word` is `expected`, until it is woken. May return early, and does at `until`.
pub fn wait(word: &AtomicU32, expected: u32, is_shared: bool, until: Option<Instant>) -> io::Result<()> {
    let address = word.as_ptr().addr();
    let turn = TURNS.with_borrow_mut(|all| all.entry(address).or_insert_with(|| Semaphore::new(1).into()).clone());
    let in_turn = || Permit::acquire(&*turn).map(|_permit| sleep(word, expected, is_shared));
    let _ = match until {
        Some(until) => fiber::with_deadline(until, in_turn),
        None => in_turn(),
    };
    if Rc::strong_count(&turn) == 2 {
        TURNS.with_borrow_mut(|all| all.remove(&address));
    }
    Ok(fiber::interrupted()?)
}

fn sleep(word: &AtomicU32, expected: u32, is_shared: bool) {
    let flags = if is_shared { Flags::empty() } else { Flags::PRIVATE };
    let entry = FutexWait::new(word.as_ptr(), expected.into(), u32::MAX.into(), FUTEX2_SIZE_U32 | flags.bits()).build();
    let (deadline, block) = (fiber::deadline(), |until: Option<Instant>| {
        let left = until.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
        futex::wait(word, flags, expected, left.as_ref()).map(|()| 0)
    });
    let slice = || earlier(deadline, Some(Instant::now() + WORKER_SLICE));
    let _ = Client::with_current(|client| {
        let Some(client) = client else { return block(slice()) };
        match client.backend.uring().filter(|uring| uring.supports(&entry)) {
            // SAFETY: the word is borrowed for the call.
            Some(uring) => unsafe { uring.call_entry(entry, PendingIn::UringSocket, None) },
            None => client.nearest_workers(CallSet::Blocking).call(|| block(slice()), None),
        }
    });
}
