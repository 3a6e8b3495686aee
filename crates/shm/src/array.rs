//! A growable array that never calls `malloc`.

#![allow(unsafe_code)] // It keeps its items in a mapping.

use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use core::slice;

use tollfree_sys::{Errno, Result, page_size};

use crate::mapping::Mapping;

/// Like a `Vec`, but it never runs its items' destructors.
pub struct Array<T> {
    memory: Option<Mapping>,
    start: NonNull<T>,
    length: usize,
}

// SAFETY: it owns its items.
unsafe impl<T: Send> Send for Array<T> {}

impl<T> Default for Array<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Array<T> {
    /// An empty array, which has no memory yet.
    pub const fn new() -> Self {
        const { assert!(align_of::<T>() <= 1024, "any page must be aligned enough") };
        Self { memory: None, start: NonNull::dangling(), length: 0 }
    }

    /// Makes room for `total` items in all, so that pushing up to there cannot fail.
    #[inline]
    pub fn reserve(&mut self, total: usize) -> Result<()> {
        let bytes = total.saturating_mul(size_of::<T>());
        if bytes <= self.memory.as_ref().map_or(0, Mapping::size) { Ok(()) } else { self.grow(bytes) }
    }

    #[cold]
    fn grow(&mut self, bytes: usize) -> Result<()> {
        let bytes = bytes.checked_next_power_of_two().ok_or(Errno::NOMEM)?.max(page_size());
        let memory = match &mut self.memory {
            // SAFETY: an array makes only private mappings.
            Some(memory) => unsafe { memory.grow(bytes) }.map(|()| memory)?,
            none => none.insert(Mapping::private(bytes)?),
        };
        self.start = NonNull::new(memory.as_ptr().cast()).ok_or(Errno::NOMEM)?;
        Ok(())
    }

    /// Appends an item.
    #[inline]
    pub fn push(&mut self, item: T) -> Result<()> {
        self.reserve(self.length + 1)?;
        // SAFETY: there is room for it.
        unsafe { self.start.add(self.length).write(item) };
        self.length += 1;
        Ok(())
    }

    /// Takes the last item.
    pub fn pop(&mut self) -> Option<T> {
        self.length = self.length.checked_sub(1)?;
        // SAFETY: it was written, and is no longer counted.
        Some(unsafe { self.start.add(self.length).read() })
    }

    /// Forgets all but the first `length` items.
    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }

    /// Forgets the items that `keep` refuses.
    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        let mut kept = 0;
        for index in 0..self.length {
            if keep(&self[index]) {
                self.swap(kept, index);
                kept += 1;
            }
        }
        self.length = kept;
    }
}

impl<T> Deref for Array<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the first `length` items have been written.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }
}

impl<T> DerefMut for Array<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `length` items have been written.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.length) }
    }
}
