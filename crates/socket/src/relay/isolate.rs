//! Letting go of what the relay inherited from the program.

#![allow(unsafe_code)] // It closes and discards what belongs to code that never runs in this process again.

use rustix::fs::{CWD, Mode, OFlags};
use tollfree_sys::RawFd;
use tollfree_sys::arch::{self, syscall};
use tollfree_sys::fd::Owned;

/// # Safety
///
/// No code that owns another descriptor may run in this process again.
pub unsafe fn close_all_but<const N: usize>(mut kept: [RawFd; N]) {
    kept.sort_unstable();
    let starts = [0].into_iter().chain(kept.map(|fd| fd as usize + 1));
    let ends = kept.map(|fd| fd as usize).into_iter().chain([1 << 31]);
    for range in starts.zip(ends).map(|(start, end)| start..end).filter(|range| !range.is_empty()) {
        // SAFETY: the caller answers for it.
        unsafe {
            if syscall(libc::SYS_close_range, [range.start, range.end - 1]).is_err() {
                // Before Linux 5.9.
                range.take(1 << 20).for_each(|fd| _ = syscall(libc::SYS_close, [fd]));
            }
        }
    }
}

/// Gives back the program's large private mappings, so that a small relay does not pin a copy of a large heap.
///
/// # Safety
///
/// No code that uses the heap, or another thread's stack, may run in this process again.
pub unsafe fn discard_memory() {
    const LARGE: usize = 1 << 20;
    let Ok(maps) = rustix::fs::openat(CWD, c"/proc/self/maps", OFlags::RDONLY, Mode::empty()).map(Owned::from) else {
        return;
    };
    let mut buffer = [0; 2048];
    // This stack, the thread's block and this library's variables are still in use. On a fiber, the first two are apart.
    static ANCHOR: u8 = 0;
    let (stack, library) = (&raw const buffer as usize, &raw const ANCHOR as usize);
    let in_use = [stack, arch::thread_pointer()];
    let mut position = 0;
    while let Ok(length @ 1..) = rustix::io::pread(&maps, &mut buffer, position) {
        let whole = buffer[..length].iter().rposition(|&byte| byte == b'\n').map_or(length, |last| last + 1);
        position += whole as u64;
        for range in buffer[..whole].split(|&byte| byte == b'\n').filter_map(anonymous_range) {
            if range.len() >= LARGE
                && !in_use.iter().any(|place| range.contains(place))
                && range.start.abs_diff(library) > 16 * LARGE
            {
                // SAFETY: the caller answers for it.
                let _ = unsafe { syscall(libc::SYS_madvise, [range.start, range.len(), libc::MADV_DONTNEED as usize]) };
            }
        }
    }
}

fn anonymous_range(line: &[u8]) -> Option<core::ops::Range<usize>> {
    let mut fields = str::from_utf8(line).ok()?.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let anonymous = fields.next()? == "rw-p" && fields.nth(2)? == "0" && fields.next() != Some("[stack]");
    anonymous.then_some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}
