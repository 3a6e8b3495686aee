//! The least a round trip can cost: two pinned processes that spin on shared memory, with no calls and no locks.
#![expect(unsafe_code, reason = "forks, and shares memory with the child")]

use std::sync::atomic::{AtomicU64, Ordering};
use std::{cell::UnsafeCell, hint::black_box, io, ptr, time::Duration};

use anyhow::{Result, ensure};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::harness::{Sample, cpu, stats};

/// One direction. The alignment keeps the adjacent-line prefetcher away from the other.
#[repr(C, align(128))]
struct Slot<const N: usize> {
    turn: AtomicU64,
    payload: UnsafeCell<[u8; N]>,
}

impl<const N: usize> Slot<N> {
    /// # Safety
    ///
    /// The peer must have received the previous payload.
    unsafe fn send(&self, turn: u64, message: &[u8; N]) {
        // SAFETY: the peer reads the payload again only after the store below.
        unsafe { self.payload.get().write(*message) };
        // Publishes the payload to the acquire in `receive`.
        self.turn.store(turn, Ordering::Release);
    }

    /// # Safety
    ///
    /// The peer must not send the next turn before this returns.
    unsafe fn receive(&self, turn: u64, message: &mut [u8; N]) {
        // Pairs with the release in `send`.
        while self.turn.load(Ordering::Acquire) != turn {}
        // SAFETY: the peer has written this payload, and the caller answers for the next.
        *message = unsafe { self.payload.get().read() };
        black_box(message);
    }
}

/// Nanoseconds for a round trip that copies `N` bytes in and out at each end. The child ends with this process.
pub fn ping_pong<const N: usize>(cpus: [usize; 2], time: Duration) -> Result<Sample> {
    let (size, access) = (size_of::<[Slot<N>; 2]>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a new mapping is aligned and zeroed, which makes valid slots, and this one is never unmapped.
    let [ping, pong] =
        unsafe { &*mmap_anonymous(ptr::null_mut(), size, access, MapFlags::SHARED)?.cast::<[Slot<N>; 2]>() };
    let mut message = [1; N];
    // SAFETY: a probe has one thread.
    let child = unsafe { libc::fork() };
    ensure!(child >= 0, "cannot fork: {}", io::Error::last_os_error());
    cpu::confine(&[cpus[usize::from(child != 0)]])?;
    if child == 0 {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        for turn in 1.. {
            // SAFETY: each end sends only after it has received the other's last message.
            unsafe {
                ping.receive(turn, &mut message);
                pong.send(turn, &message);
            }
        }
    }
    let mut turn = 0;
    let mut round_trip = || {
        turn += 1;
        // SAFETY: as in the child.
        unsafe {
            ping.send(turn, &message);
            pong.receive(turn, &mut message);
        }
        Ok(())
    };
    stats::repeat(time / 10, &mut round_trip)?;
    let timing = stats::repeat(time, round_trip)?;
    Ok(Sample { value: timing.mean_ns, p99_us: timing.p99_us, ..Sample::default() })
}
