//! The memory that holds the stubs: one area near each object that has any.

#![allow(unsafe_code)] // It maps and unmaps code.

use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::mm::{self, MapFlags, ProtFlags};
use tollfree_sys::page_size;

use crate::Refusal;
use crate::arch::Stub;

/// A jump reaches twice as far.
const NEAR: usize = 1 << 30;
const FREE: usize = 0;
/// As a start, this is beyond any address.
const CHANGING: usize = usize::MAX / 2;

/// A signal handler reads these, so there is no lock. The other fields are relaxed: `start` publishes them.
struct Area {
    start: AtomicUsize,
    size: AtomicUsize,
    /// One of the sites that it serves.
    site: AtomicUsize,
}

static AREAS: [Area; 256] =
    [const { Area { start: AtomicUsize::new(FREE), size: AtomicUsize::new(0), site: AtomicUsize::new(0) } }; 256];
/// How many have ever been used. It rises before an area's `start` is published, so it is relaxed.
static USED: AtomicUsize = AtomicUsize::new(0);

/// Maps room for so many stubs, within a jump's reach of `sites`. It is executable, and never writable.
pub(crate) fn map(count: usize, sites: Range<usize>) -> Result<usize, Refusal> {
    let size = count * size_of::<Stub>();
    let attempt = |distance: usize| {
        let hint = sites.start.checked_sub(distance + size)? / page_size() * page_size();
        // SAFETY: the address is only a hint, so nothing is replaced, and nothing uses a mapping that is too far.
        unsafe {
            let start =
                mm::mmap_anonymous(hint as _, size, ProtFlags::READ | ProtFlags::EXEC, MapFlags::PRIVATE).ok()?;
            let is_near = start.addr().abs_diff(sites.start).max(start.addr().abs_diff(sites.end)) < NEAR;
            is_near.then_some(start.addr()).ok_or_else(|| mm::munmap(start, size)).ok()
        }
    };
    // Below a library, the kernel's own choice is near. Below a program there is room, but its sites may lie megabytes in.
    let mut distances = (0..10).map(|power| 1 << 20 << power).chain([sites.start.saturating_sub(1 << 20)]);
    let start = distances.find_map(attempt).ok_or(Refusal::OutOfReach)?;
    // Acquire: pairs with `forget`.
    let take = |area: &Area| area.start.compare_exchange(FREE, CHANGING, Acquire, Relaxed).is_ok();
    let index = AREAS.iter().position(take).ok_or(Refusal::NoMemory)?;
    USED.fetch_max(index + 1, Relaxed);
    AREAS[index].size.store(size, Relaxed);
    AREAS[index].site.store(sites.start, Relaxed);
    // Release: pairs with `areas`.
    AREAS[index].start.store(start, Release);
    Ok(start)
}

fn areas() -> impl Iterator<Item = (usize, &'static Area)> {
    // Acquire: pairs with `map`.
    let all = AREAS[..USED.load(Relaxed)].iter().map(|area| (area.start.load(Acquire), area));
    all.filter(|&(start, _)| start != FREE && start != CHANGING)
}

/// The stub that a thread is in, if it is at this address.
///
/// # Safety
///
/// The thread must be at that address, and stay in the stub or its object for as long as the result is used.
pub unsafe fn containing<'a>(address: usize) -> Option<&'a Stub> {
    let (start, _) = areas().find(|(start, area)| address.wrapping_sub(*start) < area.size.load(Relaxed))?;
    // SAFETY: the area holds only stubs, and the caller answers for how long.
    Some(unsafe { &*((address - (address - start) % size_of::<Stub>()) as *const Stub) })
}

/// Unmaps the stubs of the code that was at these addresses.
///
/// # Safety
///
/// That code must have been unmapped.
pub unsafe fn forget(code: Range<usize>) {
    for (start, area) in areas().filter(|(_, area)| code.contains(&area.site.load(Relaxed))) {
        if area.start.compare_exchange(start, CHANGING, Relaxed, Relaxed).is_ok() {
            // SAFETY: only that code led to the area.
            let _ = unsafe { mm::munmap(start as _, area.size.load(Relaxed)) };
            // Release: pairs with `map`.
            area.start.store(FREE, Release);
        }
    }
}
