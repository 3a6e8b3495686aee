//! Guarded stacks, cut from large mappings and used again.
//!
//! ```text
//!   low   | guard | stack, growing down ... | colour |   high, and then the next one's guard
//! ```

#![allow(unsafe_code)] // Mapping memory.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::ptr;
use std::time::{Duration, Instant};

use corosensei::stack::StackPointer;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use tollfree_sys::page_size;

/// Rust probes every page of a large frame, but C code may step over a few. It is rounded up to whole pages.
const MIN_GUARD: usize = 16 << 10;
/// Beyond the size asked for, so that even the smallest stack has room to print a panic's backtrace.
const HEADROOM: usize = 32 << 10;
/// Linux 6.13. Unlike `mprotect` it does not split the mapping, of which a process may have only about 65,000.
const MADV_GUARD_INSTALL: i32 = 102;
/// The most that one mapping takes, unless a single stack is larger.
const MAPPING: usize = 256 << 20;
/// This many unused stacks always keep their pages.
const KEEP: usize = 64;
/// The others give theirs back after lying unused for this long...
const UNUSED_FOR: Duration = Duration::from_secs(1);
/// ...a few at a time, so that fibers run in between.
const TRIM_STEP: usize = 128;
const TRIM_PAUSE: Duration = Duration::from_millis(1);

/// One stack. Its memory belongs to the [`Stacks`] that it came from.
pub struct Stack {
    bottom: usize,
    top: usize,
}

// SAFETY: the range is mapped, aligned and used by nothing else, and it begins with a guard.
unsafe impl corosensei::stack::Stack for Stack {
    #[inline]
    fn base(&self) -> StackPointer {
        StackPointer::new(self.top).expect("no stack is mapped at zero")
    }

    #[inline]
    fn limit(&self) -> StackPointer {
        StackPointer::new(self.bottom).expect("no stack is mapped at zero")
    }
}

/// One thread's stacks. Dropping it unmaps them all.
pub struct Stacks {
    /// The bytes from one guard to the next, and the bytes of a guard. Both are whole pages.
    stride: usize,
    guard: usize,
    mappings: Vec<Range<usize>>,
    /// What is left of the newest mapping.
    uncut: Range<usize>,
    cut: usize,
    /// Unused stacks that still have their pages, the most recently used last.
    warm: Vec<Stack>,
    cold: Vec<Stack>,
    /// How many at the start of `warm` have not been needed since the trim was planned.
    unneeded: usize,
    trim_at: Option<Instant>,
}

impl Stacks {
    /// Stacks with room for at least `size` bytes.
    pub fn new(size: usize) -> Self {
        let page = page_size();
        let guard = MIN_GUARD.next_multiple_of(page);
        // One more page for the colour. An odd count spreads the stacks' tops over the TLB's sets.
        let pages = ((guard + size + HEADROOM).div_ceil(page) + 1) | 1;
        Self {
            stride: pages * page,
            guard,
            mappings: Vec::new(),
            uncut: 0..0,
            cut: 0,
            warm: Vec::new(),
            cold: Vec::new(),
            unneeded: 0,
            trim_at: None,
        }
    }

    /// The addresses that an overflow of `stack` touches.
    #[inline]
    pub fn guard_of(&self, stack: &Stack) -> Range<usize> {
        stack.bottom..stack.bottom + self.guard
    }

    /// # Safety
    ///
    /// The stack must not be used once this pool has been dropped.
    #[inline]
    pub unsafe fn take(&mut self) -> io::Result<Stack> {
        let Some(stack) = self.warm.pop() else {
            // SAFETY: the caller's promise.
            return self.cold.pop().map_or_else(|| unsafe { self.cut() }, Ok);
        };
        self.unneeded = self.unneeded.min(self.warm.len());
        Ok(stack)
    }

    /// # Safety
    ///
    /// The stack must have come from this pool.
    #[inline]
    pub unsafe fn give_back(&mut self, stack: Stack) {
        self.warm.push(stack);
        if self.warm.len() > KEEP && self.trim_at.is_none() {
            self.plan_trim(Instant::now());
        }
    }

    /// When [`Self::trim`] next has work.
    #[inline]
    pub fn trim_at(&self) -> Option<Instant> {
        self.trim_at
    }

    /// Gives the kernel back the pages of some stacks that have lain unused.
    pub fn trim(&mut self, now: Instant) {
        let end = self.unneeded.min(self.warm.len().saturating_sub(KEEP));
        let start = end.saturating_sub(TRIM_STEP);
        for _ in start..end {
            self.unneeded -= 1;
            let stack = self.warm.swap_remove(self.unneeded);
            let usable = self.guard_of(&stack).end as *mut c_void;
            // SAFETY: no fiber is on this stack. On failure it merely keeps its pages.
            let _ = unsafe { mm::madvise(usable, self.stride - self.guard, Advice::LinuxDontNeed) };
            self.cold.push(stack);
        }
        if start > 0 {
            self.trim_at = Some(now + TRIM_PAUSE);
        } else {
            self.plan_trim(now);
        }
    }

    fn plan_trim(&mut self, now: Instant) {
        self.unneeded = self.warm.len();
        self.trim_at = (self.warm.len() > KEEP).then(|| now + UNUSED_FOR);
    }

    /// Has the contract of [`Self::take`].
    #[cold]
    unsafe fn cut(&mut self) -> io::Result<Stack> {
        if self.uncut.is_empty() {
            self.map().map_err(|error| explain("cannot map a fiber's stack", error))?;
        }
        let bottom = self.uncut.start;
        // SAFETY: the range is in a mapping of this pool, and has not been handed out.
        unsafe { install_guard(bottom, self.guard) }
            .map_err(|error| explain("cannot guard a fiber's stack (see vm.max_map_count)", error))?;
        self.uncut.start += self.stride;
        self.cut += 1;
        // Tops at one offset in their pages would all fall into the same few cache sets.
        let colour = self.cut * 7 % 48 * 64;
        Ok(Stack { bottom, top: bottom + self.stride - colour })
    }

    fn map(&mut self) -> rustix::io::Result<()> {
        let length = self.cut.max(8).min(MAPPING / self.stride).max(1) * self.stride;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::STACK;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), length, ProtFlags::READ | ProtFlags::WRITE, flags)? };
        // `MAP_STACK` implies this only since Linux 6.7. It fails where there are no huge pages to avoid.
        // SAFETY: the advice changes no contents.
        let _ = unsafe { mm::madvise(start, length, Advice::LinuxNoHugepage) };
        self.uncut = start as usize..start as usize + length;
        self.mappings.push(self.uncut.clone());
        Ok(())
    }
}

impl Drop for Stacks {
    fn drop(&mut self) {
        for mapping in &self.mappings {
            // SAFETY: the promise made to `take`.
            let _ = unsafe { mm::munmap(mapping.start as *mut c_void, mapping.len()) };
        }
    }
}

/// # Safety
///
/// The range must be mapped, and unused.
unsafe fn install_guard(bottom: usize, length: usize) -> rustix::io::Result<()> {
    let bottom = bottom as *mut c_void;
    // SAFETY: the caller's promise.
    unsafe {
        if libc::madvise(bottom, length, MADV_GUARD_INSTALL) == 0 {
            return Ok(());
        }
        mm::mprotect(bottom, length, MprotectFlags::empty())
    }
}

fn explain(what: &str, error: rustix::io::Errno) -> io::Error {
    io::Error::new(error.kind(), format!("{what}: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_stacks_that_lay_unused_lose_their_pages() {
        let mut stacks = Stacks::new(64 << 10);
        // SAFETY: each stack goes back to its pool unused.
        let cycle = |stacks: &mut Stacks, count| unsafe {
            let taken: Vec<_> = (0..count).map(|_| stacks.take().unwrap()).collect();
            taken.into_iter().for_each(|stack| stacks.give_back(stack));
        };
        cycle(&mut stacks, 1000);
        for _ in 0..20 {
            cycle(&mut stacks, 300);
            stacks.trim(stacks.trim_at().unwrap());
        }
        assert_eq!((stacks.warm.len(), stacks.cold.len()), (300, 700));
        while let Some(due) = stacks.trim_at() {
            stacks.trim(due);
        }
        assert_eq!(stacks.warm.len(), KEEP);
        cycle(&mut stacks, 1000);
        assert_eq!(stacks.cut, 1000);
    }
}
