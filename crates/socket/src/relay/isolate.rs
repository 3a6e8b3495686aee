//! Letting go of what the relay inherited from the program.

#![allow(unsafe_code)] // It closes and discards what belongs to code that never runs in this process again.

use core::ops::Range;

use tollfree_shm::array::Array;
use tollfree_sys::arch::{self, syscall};
use tollfree_sys::{RawFd, text};

/// # Safety
///
/// No code that owns another descriptor may run in this process again.
pub unsafe fn close_all_but(kept: &mut [RawFd]) {
    kept.sort_unstable();
    let starts = [0].into_iter().chain(kept.iter().map(|&fd| fd as usize + 1));
    let ends = kept.iter().map(|&fd| fd as usize).chain([1 << 31]);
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

/// Lets `SIGTERM` end this process, as a service manager expects. Every other signal stays blocked.
pub fn allow_termination() {
    let (default, only) = ([0usize; 4], 1u64 << (libc::SIGTERM - 1));
    // SAFETY: the kernel reads an action of four words, which has no handler, and a mask of one.
    unsafe {
        let _ = syscall(libc::SYS_rt_sigaction, [libc::SIGTERM as usize, &raw const default as usize, 0, 8]);
        let _ = syscall(libc::SYS_rt_sigprocmask, [libc::SIG_UNBLOCK as usize, &raw const only as usize, 0, 8]);
    }
}

/// One line of `/proc/self/maps`.
struct Area {
    range: Range<usize>,
    is_shared: bool,
    is_code: bool,
    inode: u64,
}

impl Area {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ').map(|field| str::from_utf8(field).unwrap_or_default());
        let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let inode = fields.nth(2)?.parse().ok()?;
        Some(Self { range, is_shared: access.ends_with('s'), is_code: access.contains('x'), inode })
    }
}

/// Gives back the program's memory, so that a relay pins no copy of a heap, no shared segment, and no file with its locks.
/// Loaded code stays, and so do the mappings that hold the addresses `in_use`.
///
/// # Safety
///
/// No code that uses any other memory, unless that holds only zeros, may run in this process again.
pub unsafe fn discard_memory(in_use: impl Iterator<Item = usize> + Clone) {
    const LARGE: usize = 1 << 20;
    let (mut areas, mut buffer) = (Array::new(), [0; 2048]);
    let _ = text::for_each_line(c"/proc/self/maps", &mut buffer, |line| _ = Area::parse(line).map(|it| areas.push(it)));
    // This stack, the thread's block and this library's variables are still in use. On a fiber, the first two are apart.
    static ANCHOR: u8 = 0;
    let own = [(&raw const buffer).addr(), arch::thread_pointer(), areas.as_ptr().addr()];
    for (index, Area { range, is_shared, is_code, inode }) in areas.iter().enumerate() {
        // The parts of a loaded object lie side by side.
        let neighbours = &areas[index.saturating_sub(6)..areas.len().min(index + 6)];
        let is_loaded = || neighbours.iter().any(|area| area.inode == *inode && area.is_code);
        if in_use.clone().chain(own).any(|place| range.contains(&place)) {
            continue;
        }
        // SAFETY: the caller answers for it.
        unsafe {
            if *is_shared || (*inode != 0 && !is_loaded()) {
                let _ = syscall(libc::SYS_munmap, [range.start, range.len()]);
            } else if *inode == 0
                && !is_code
                && range.len() >= LARGE
                && range.start.abs_diff((&raw const ANCHOR).addr()) > 16 * LARGE
            {
                let _ = syscall(libc::SYS_madvise, [range.start, range.len(), libc::MADV_DONTNEED as usize]);
            }
        }
    }
}
