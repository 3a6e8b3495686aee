//! Reads and writes that finish in one section, and so need no visit and no cleanup. They are tried first.

use std::ffi::c_int;
use std::os::fd::RawFd;

use libc::MSG_DONTWAIT;
use rustix::io::{Errno, Result};
use tollfree_mem::clock;
use tollfree_mem::wait::Peer;
use tollfree_socket::buffers::Source;
use tollfree_socket::{Direction, Quick};

use crate::conn::{Conn, Held};
use crate::thread::{self, Local, section};
use crate::{cancellation, sleep};

/// Reads from an open ring. `None` means that nothing was done, and the call must take the full path.
///
/// # Safety
///
/// `to` must be null, or writable for `size` bytes.
#[inline(always)]
pub unsafe fn read(fd: RawFd, to: *mut u8, size: usize, flags: c_int) -> Option<Result<usize>> {
    if flags & !MSG_DONTWAIT != 0 || size == 0 || to.is_null() || !thread::current().may_use_table() {
        return None;
    }
    cancellation::allow();
    section(
        #[inline(always)]
        |local| {
            let (mut held, mut waited) = (Conn::hold_number(fd)?, false);
            local.charge(&held.stream());
            loop {
                // SAFETY: the caller answers for it.
                match unsafe { held.stream().read_quickly(to, size) } {
                    Quick::Read(count) => {
                        held.release();
                        return Some(Ok(count));
                    }
                    Quick::Declined => return None,
                    Quick::Empty if flags != 0 || held.stream().timeout(Direction::In).is_none() => {
                        return (!held.stream().check_on_peer(clock::now())).then_some(Err(Errno::AGAIN));
                    }
                    Quick::Empty if !waited && glance(&mut held, local) => waited = true,
                    Quick::Empty => return None,
                }
            }
        },
    )
}

/// Watches the ring for a microsecond or so without letting go of the lock. Returns whether it changed.
#[inline(always)]
fn glance(held: &mut Held, local: &mut Local) -> bool {
    let Some(watch) = held.stream().watch() else { return false };
    let promising = !held.is_wanted() && sleep::may_spin() && watch.peer(local.ringer.just_rang) == Peer::Running;
    // The watch is younger than the look that found the ring empty.
    let changed = promising
        && (held.stream().has_unread_ring_bytes() || local.for_data.glance(|| watch.poll() || held.is_wanted()));
    if changed {
        watch.prepare_reply();
    }
    changed
}

/// Writes all of a source to an open ring. `None` means that nothing was done.
#[inline(always)]
pub fn write(fd: RawFd, source: &impl Source) -> Option<usize> {
    if source.size() == 0 || !thread::current().may_use_table() {
        return None;
    }
    cancellation::allow();
    section(
        #[inline(always)]
        |local| {
            let mut held = Conn::hold_number(fd)?;
            let written = held.stream().write_quickly(source, &mut local.ringer);
            held.release();
            written.then_some(source.size())
        },
    )
}
