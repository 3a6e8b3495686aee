//! Staying out of the way of seccomp filters, which may kill for a system call that the program itself never makes.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32};

use tollfree_socket::settings::Settings;
use tollfree_startup::seccomp::Filters;

use crate::traces::traces;
use crate::{platform, thread};

/// The process is under a filter that is not known to allow our calls. Relaxed: it orders nothing.
static CONFINED: AtomicBool = AtomicBool::new(false);
/// The filters at the start, as a [number](encode). Relaxed: it is set while there is one thread.
static AT_START: AtomicU32 = AtomicU32::new(encode(Filters::Unknown));

const fn encode(filters: Filters) -> u32 {
    match filters {
        Filters::Count(count) => count,
        Filters::Uncounted => u32::MAX - 1,
        Filters::Unknown => u32::MAX,
    }
}

fn is_as_at_start(filters: Filters) -> bool {
    AT_START.load(Relaxed) == encode(filters)
}

/// Whether the inherited filters let the library work. The constructor asks before it makes any call that the loader has
/// not just made.
pub fn admits_library(settings: &Settings<'_>) -> bool {
    // Another library's constructor may have installed a filter already.
    if CONFINED.load(Relaxed) {
        return false;
    }
    // The shorter path is the quicker to open.
    let filters =
        if platform::is_single_threaded() { Filters::listed_in(c"/proc/self/status") } else { Filters::current() };
    AT_START.store(encode(filters), Relaxed);
    let is_allowed = filters.allow_library(settings.filters_at_launch);
    if !is_allowed && filters != Filters::Unknown {
        CONFINED.store(true, Relaxed);
    }
    is_allowed
}

/// Whether a new image with these settings would find that too.
pub(crate) fn would_admit_library(now: Filters, settings: &Settings<'_>) -> bool {
    match (now, settings.filters_at_launch) {
        (Filters::Count(count), Some(tried)) => count <= tried,
        // It would make the same trial that this image has passed.
        (now, _) => now == Filters::Count(0) || (now != Filters::Unknown && is_as_at_start(now)),
    }
}

/// Whether no filter has come since the start by a way that the wrappers do not see. A process that has lost sight of
/// `/proc` meanwhile, as by `chroot`, goes by the wrappers alone.
fn is_unchanged() -> bool {
    let now = Filters::current();
    let is_unchanged = now == Filters::Unknown || is_as_at_start(now);
    CONFINED.fetch_or(!is_unchanged, Relaxed);
    is_unchanged
}

/// Whether new sockets are entered in the table. The first call stops that for good if a filter has been installed unseen.
pub(crate) fn may_track() -> bool {
    static CHECKED: AtomicBool = AtomicBool::new(false);
    // Relaxed: it orders nothing.
    if platform::is_active() && !CHECKED.swap(true, Relaxed) {
        match platform::get().filter(|_| is_unchanged()) {
            Some(platform) => thread::critical(platform.before_first_use),
            None => platform::set_active(false),
        }
    }
    platform::is_active()
}

/// Whether a `prctl` with these arguments installs a filter.
pub fn is_filter(option: i32, mode: u64, filter: u64) -> bool {
    option == libc::PR_SET_SECCOMP && (filter != 0 || mode == libc::SECCOMP_MODE_STRICT.into())
}

/// Whether a system call installs a filter. With none given, a program is only asking what the kernel supports.
pub fn confines(number: i64, [a, b, c, ..]: [usize; 6]) -> bool {
    match (number, a as u32) {
        (libc::SYS_prctl, _) => is_filter(a as i32, b as u64, c as u64),
        (libc::SYS_seccomp, libc::SECCOMP_SET_MODE_STRICT) => b == 0,
        (libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER) => c != 0,
        _ => false,
    }
}

/// Notes that the program is about to install a filter.
pub(crate) fn note_filter() {
    if thread::current().is_vfork_child() {
        traces().is_confined.set(true);
    } else {
        CONFINED.store(true, Relaxed);
    }
}

/// Whether the library must make no call of its own, here or in any later image.
pub fn is_confined() -> bool {
    let thread = thread::current();
    CONFINED.load(Relaxed) || (traces().is_confined.get() && thread.is_vfork_child())
}
