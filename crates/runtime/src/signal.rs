//! Signals as values to wait for.
//!
//! A `signalfd` gets a signal only if every thread blocks it, which a library cannot arrange. So a handler marks the
//! signal in the slot of each [`Signals`] that wants it, and writes to that slot's eventfd. A handler can take no lock,
//! so slots are never freed: they form a list that only grows, and are used again.

#![allow(unsafe_code)] // A signal handler.

use std::ffi::c_int;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, Once, OnceLock};
use std::{fmt, io, iter, mem, process, ptr};

use rustix::event::{EventfdFlags, eventfd};
use tollfree_fiber::{self as fiber, lock};

use crate::error::invalid;
use crate::io::wait_readable;
use crate::source;

/// Nothing can catch the first two, and returning from a handler of the rest would repeat the fault.
const REFUSED: [c_int; 6] = [libc::SIGKILL, libc::SIGSTOP, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];

/// The sets have a bit for each signal. SeqCst, which pairs with itself: a taker reads the eventfd and then `pending`,
/// and the handler writes them in the other order.
struct Slot {
    wanted: AtomicU64,
    pending: AtomicU64,
    event: OwnedFd,
    /// A forked child shares the eventfd, so it leaves the slot alone.
    process: u32,
    next: OnceLock<&'static Slot>,
}

static FIRST: OnceLock<&'static Slot> = OnceLock::new();
/// The signals that have the handler, and what each had before. Its lock also covers taking and freeing a slot.
static CAUGHT: Mutex<Vec<(c_int, libc::sigaction)>> = Mutex::new(Vec::new());

fn slots() -> impl Iterator<Item = &'static Slot> {
    iter::successors(FIRST.get().copied(), |slot| slot.next.get().copied())
}

fn own_slots() -> impl Iterator<Item = &'static Slot> {
    let process = process::id();
    slots().filter(move |slot| slot.process == process)
}

fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

impl Slot {
    fn ring(&self) {
        // The counter cannot fill in a lifetime. The call is raw, so it leaves `errno` alone.
        let _ = rustix::io::write(&self.event, &1_u64.to_ne_bytes());
    }
}

extern "C" fn on_signal(signal: c_int) {
    for slot in own_slots().filter(|slot| slot.wanted.load(SeqCst) & bit(signal) != 0) {
        slot.pending.fetch_or(bit(signal), SeqCst);
        slot.ring();
    }
}

/// Catches some signals for as long as it lives, whichever thread they reach.
///
/// Each `Signals` gets every signal that it asked for. Several of one kind that come before it is taken count as one.
/// When the last that wants a signal is dropped, the signal has its earlier action again. So it has in a forked child,
/// where waiting on an inherited `Signals` fails with `Unsupported`.
pub struct Signals(&'static Slot);

impl Signals {
    /// Starts catching these signals.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if there are none, or one is no signal, cannot be caught, or reports a fault.
    pub fn new(signals: impl IntoIterator<Item = i32>) -> io::Result<Self> {
        let signals = Vec::from_iter(signals);
        let is_signal = |signal: &c_int| (1..32).contains(signal) || (libc::SIGRTMIN()..=64).contains(signal);
        if let Some(signal) = signals.iter().find(|signal| !is_signal(signal) || REFUSED.contains(signal)) {
            return Err(invalid(format!("signal {signal} cannot be waited for")));
        }
        if signals.is_empty() {
            return Err(invalid("the list of signals is empty"));
        }
        static FORK_HANDLER: Once = Once::new();
        // SAFETY: the handler takes no lock that it could have to wait for.
        FORK_HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(restore_in_child)) });
        let mut caught = lock(&CAUGHT);
        let slot = own_slots().find(|slot| slot.wanted.load(SeqCst) == 0).map_or_else(add_slot, Ok)?;
        slot.pending.store(0, SeqCst);
        slot.wanted.store(signals.iter().fold(0, |all, &signal| all | bit(signal)), SeqCst);
        for signal in signals {
            if caught.iter().all(|entry| entry.0 != signal) {
                // SAFETY: zeroes are a valid action, and the handler uses only atomics and system calls.
                unsafe {
                    let (mut ours, mut earlier): (libc::sigaction, libc::sigaction) = mem::zeroed();
                    ours.sa_sigaction = on_signal as *const () as usize;
                    ours.sa_flags = libc::SA_RESTART | libc::SA_ONSTACK;
                    libc::sigaction(signal, &ours, &mut earlier);
                    caught.push((signal, earlier));
                }
            }
        }
        Ok(Self(slot))
    }

    /// Waits for a signal, and returns its number.
    pub fn wait(&self) -> io::Result<i32> {
        fiber::cooperate();
        loop {
            match self.try_wait() {
                Some(signal) => return Ok(signal),
                None => self.await_ring()?,
            }
        }
    }

    fn await_ring(&self) -> io::Result<()> {
        if self.0.process != process::id() {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "a forked child must catch signals for itself"));
        }
        wait_readable(self.0.event.as_fd(), None).map(drop)
    }

    /// Takes a signal, if one has come. The lowest number is first.
    pub fn try_wait(&self) -> Option<i32> {
        if self.0.process != process::id() {
            return None;
        }
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
        let wanted = self.0.wanted.load(SeqCst);
        let without_lowest = |pending: u64| Some(pending & wanted).filter(|&own| own != 0).map(|own| own & (own - 1));
        let pending = self.0.pending.fetch_update(SeqCst, SeqCst, without_lowest).ok()? & wanted;
        if !pending.is_power_of_two() {
            self.0.ring();
        }
        Some(pending.trailing_zeros() as i32 + 1)
    }
}

/// Gives each signal that is not `still_wanted` its earlier action.
fn restore(caught: &mut Vec<(c_int, libc::sigaction)>, still_wanted: u64) {
    for (signal, earlier) in caught.extract_if(.., |entry| still_wanted & bit(entry.0) == 0) {
        // SAFETY: this is the action that the signal had.
        unsafe { libc::sigaction(signal, &earlier, ptr::null_mut()) };
    }
}

extern "C" fn restore_in_child() {
    let _ = CAUGHT.try_lock().map(|mut caught| restore(&mut caught, 0));
}

/// The caller holds `CAUGHT`.
fn add_slot() -> io::Result<&'static Slot> {
    let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let (wanted, pending, next) = Default::default();
    let slot = Box::leak(Box::new(Slot { wanted, pending, event, process: process::id(), next }));
    Ok(slots().last().map_or(&FIRST, |last| &last.next).get_or_init(|| slot))
}

impl Drop for Signals {
    fn drop(&mut self) {
        let mut caught = lock(&CAUGHT);
        let others = own_slots().filter(|&slot| !ptr::eq(slot, self.0));
        let still_wanted = others.fold(0, |all, slot| all | slot.wanted.load(SeqCst));
        restore(&mut caught, still_wanted);
        self.0.wanted.store(0, SeqCst);
    }
}

source!(for &Signals => i32, |it| it.try_wait(), |it| it.await_ring());

impl fmt::Debug for Signals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signals").finish_non_exhaustive()
    }
}
