//! Hears from the kernel when watched memory loses its pages: by `munmap`, `mremap`, `brk` or `madvise`.
//!
//! The ranges are registered with a userfaultfd for write protection, which is never switched on, so no access faults.
//! Whoever frees such memory waits, perhaps under the allocator's lock, until the event has been read. So the thread
//! that reads events never allocates, and nobody allocates under its lock.

#![allow(unsafe_code)] // userfaultfd has only `ioctl`s.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use tollfree_sys::page_size;

use crate::hooks::Spawn;
use crate::lock::lock;
use crate::wire::words;

// From linux/userfaultfd.h.
const USER_MODE_ONLY: u32 = 1;
const FEATURES_REMAP_REMOVE_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const MODE_WRITEPROTECT: u64 = 2;
const EVENT_REMAP: u8 = 0x14;

/// The `ioctl`s that are used.
#[repr(u64)]
enum Ioctl {
    Api = 0xc018_aa3f,
    Register = 0xc020_aa00,
    Unregister = 0x8010_aa01,
    WriteProtect = 0xc018_aa06,
}

/// How many changes are told apart between two looks.
const KEPT: usize = 64;

pub struct MemoryMonitor {
    file: OwnedFd,
    changes: Mutex<Changes>,
    is_reading: AtomicBool,
}

/// The ranges that have lost their pages.
#[derive(Clone, Copy)]
pub struct Changes {
    ranges: [(usize, usize); KEPT],
    count: usize,
}

impl Changes {
    const NONE: Self = Self { ranges: [(0, 0); KEPT], count: 0 };

    pub fn touch(&self, range: &Range<usize>) -> bool {
        let overlaps = |&(start, end): &(usize, usize)| start < range.end && range.start < end;
        self.ranges.get(..self.count).is_none_or(|ranges| ranges.iter().any(overlaps))
    }
}

impl MemoryMonitor {
    /// `None` where the kernel, or a sandbox, offers no userfaultfd.
    pub fn start(spawn: Spawn) -> Option<Arc<Self>> {
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
        // SAFETY: it never resolves a fault, so it cannot change what memory holds.
        let file = unsafe { userfaultfd(flags | UserfaultfdFlags::from_bits_retain(USER_MODE_ONLY)) }.ok()?;
        let monitor = Arc::new(Self { file, changes: Mutex::new(Changes::NONE), is_reading: AtomicBool::new(false) });
        if !monitor.control(Ioctl::Api, [0xaa, FEATURES_REMAP_REMOVE_UNMAP, 0, 0]) {
            return None;
        }
        let far = monitor.clone();
        spawn("tollfree-mmon", Box::new(move || far.read_events())).ok()?;
        // Starting a thread allocates. Relaxed: the flag publishes nothing.
        while !monitor.is_reading.load(Relaxed) {
            std::thread::yield_now();
        }
        Some(monitor)
    }

    fn control(&self, request: Ioctl, mut argument: [u64; 4]) -> bool {
        // SAFETY: none of the requests has an argument longer than this, or changes what memory holds.
        unsafe { libc::ioctl(self.file.as_raw_fd(), request as u64, argument.as_mut_ptr()) == 0 }
    }

    fn read_events(&self) {
        self.is_reading.store(true, Relaxed);
        loop {
            let _ = poll(&mut [PollFd::new(&self.file, PollFlags::IN)], None);
            // The read lets the freeing thread go on, so the lock comes first: no later look can miss the change.
            let (mut changes, mut event) = (lock(&self.changes), [0; 32]);
            if let (Ok(32), Some([kind, start, second, length])) =
                (rustix::io::read(&self.file, &mut event), words(&event))
            {
                let (end, count) = (if kind as u8 == EVENT_REMAP { start + length } else { second }, changes.count);
                changes.ranges[count % KEPT] = (start as usize, end as usize);
                changes.count += 1;
            }
        }
    }

    /// Watches whole pages. Returns whether it will hear of their loss: they must be private and anonymous, and not
    /// another watcher's. Call [`remove`](Self::remove) even if not.
    ///
    /// The kernel also accepts a mapping of tmpfs or of a memfd, but raises no event when the file loses its pages.
    pub fn add(&self, pages: &Range<usize>) -> bool {
        // In this order, a mapping that replaces the one that was examined raises an event.
        self.control(Ioctl::Register, [pages.start as u64, pages.len() as u64, MODE_WRITEPROTECT, 0])
            && is_private_anonymous(pages)
    }

    pub fn remove(&self, pages: &Range<usize>) {
        self.control(Ioctl::Unregister, [pages.start as u64, pages.len() as u64, 0, 0]);
    }

    /// Whether this page is watched, and every change so far has been read.
    ///
    /// A range is free for another thread to map a moment before its event is raised. The kernel refuses this request
    /// from before the one until after the other.
    pub fn is_settled(&self, page: usize) -> bool {
        self.control(Ioctl::WriteProtect, [page as u64, page_size() as u64, 0, 0])
    }

    /// The changes since the last call, if there were any.
    pub fn take(&self) -> Option<Changes> {
        let mut changes = lock(&self.changes);
        (changes.count > 0).then(|| std::mem::replace(&mut *changes, Changes::NONE))
    }
}

/// Asks the kernel's list of mappings, which is in the order of their addresses. Without the list, the answer is no.
fn is_private_anonymous(pages: &Range<usize>) -> bool {
    let Ok(maps) = File::open("/proc/thread-self/maps") else { return false };
    let mut covered = pages.start;
    for line in BufReader::new(maps).split(b'\n').map_while(Result::ok) {
        match parse_mapping(&String::from_utf8_lossy(&line)) {
            Some((range, _)) if range.end <= covered => {}
            Some((range, true)) if range.start <= covered && range.end >= pages.end => return true,
            Some((range, true)) if range.start <= covered => covered = range.end,
            _ => return false,
        }
    }
    false
}

/// A line's addresses, and whether their memory is private and anonymous.
fn parse_mapping(line: &str) -> Option<(Range<usize>, bool)> {
    let mut fields = line.split_ascii_whitespace();
    let ((start, end), rights, inode) = (fields.next()?.split_once('-')?, fields.next()?, fields.nth(2)?);
    // `MAP_HUGETLB` makes a file, to which the program has no descriptor.
    let is_anonymous = inode == "0" || fields.eq(["/anon_hugepage", "(deleted)"]);
    let address = |text| usize::from_str_radix(text, 16).ok();
    Some((address(start)?..address(end)?, is_anonymous && rights.ends_with('p')))
}
