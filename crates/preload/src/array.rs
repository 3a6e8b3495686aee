//! A growable array that never calls `malloc`.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::slice;

use rustix::io::{Errno, Result};
use tollfree_mem::region::{PAGE, Region};

pub struct Array<T: Copy> {
    memory: Option<Region>,
    start: NonNull<T>,
    length: usize,
}

impl<T: Copy> Default for Array<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Copy> Array<T> {
    pub const fn new() -> Self {
        Self { memory: None, start: NonNull::dangling(), length: 0 }
    }

    /// Makes room for `total` items in all, so that pushing up to there cannot fail.
    #[inline]
    pub fn reserve(&mut self, total: usize) -> Result<()> {
        let bytes = total * size_of::<T>();
        if bytes <= self.memory.as_ref().map_or(0, Region::size) { Ok(()) } else { self.grow(bytes) }
    }

    #[cold]
    fn grow(&mut self, bytes: usize) -> Result<()> {
        let bytes = bytes.next_power_of_two().max(PAGE);
        let memory = match &mut self.memory {
            // SAFETY: an array makes only private mappings.
            Some(memory) => unsafe { memory.grow(bytes) }.map(|()| memory)?,
            none => none.insert(Region::private(bytes)?),
        };
        self.start = NonNull::new(memory.as_ptr().cast()).ok_or(Errno::NOMEM)?;
        Ok(())
    }

    #[inline]
    pub fn push(&mut self, item: T) -> Result<()> {
        self.reserve(self.length + 1)?;
        // SAFETY: there is room for it.
        unsafe { self.start.add(self.length).write(item) };
        self.length += 1;
        Ok(())
    }

    pub fn pop(&mut self) -> Option<T> {
        let last = *self.last()?;
        self.length -= 1;
        Some(last)
    }

    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }

    pub fn clear(&mut self) {
        self.length = 0;
    }

    pub fn retain(&mut self, mut keep: impl FnMut(T) -> bool) {
        let mut kept = 0;
        for index in 0..self.length {
            if keep(self[index]) {
                self[kept] = self[index];
                kept += 1;
            }
        }
        self.length = kept;
    }
}

impl<T: Copy> Deref for Array<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the first `length` items have been written.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }
}

impl<T: Copy> DerefMut for Array<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `length` items have been written.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.length) }
    }
}
