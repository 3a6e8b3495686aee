//! Bounded access to memory that a peer may write at any moment.

#![allow(unsafe_code)] // It copies through pointers.

use core::marker::PhantomData;
use core::ops::Range;

use tollfree_sys::arch;

use crate::bulk::{Chooser, Stores};

/// Marks a window or a mapping that may be written.
#[derive(Clone, Copy, Debug)]
pub enum Writable {}

/// Marks a window or a mapping that has no method to write with, because a write could fault.
#[derive(Clone, Copy, Debug)]
pub enum ReadOnly {}

/// Some bytes of a mapping. They are only ever copied, so what was checked cannot change afterwards.
///
/// Each copy moves as many bytes as the shorter side has. It is relaxed: only a fence, or a release or acquire beside
/// it, orders it.
///
/// ```compile_fail,E0599
/// use tollfree_shm::window::Window;
///
/// Window::over(&mut [0]).read_only().write(b"x");
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Window<'a, A = Writable> {
    start: *mut u8,
    size: usize,
    mapping: PhantomData<(&'a (), A)>,
}

// SAFETY: every access is by one of the copies in `arch`, which may race.
unsafe impl<A> Send for Window<'_, A> {}
// SAFETY: as above.
unsafe impl<A> Sync for Window<'_, A> {}

impl<'a, A> Window<'a, A> {
    /// # Safety
    ///
    /// As for [`Window::new`], except that the range need be writable only if `A` is [`Writable`].
    #[inline]
    pub(crate) unsafe fn with_access(start: *mut u8, size: usize) -> Self {
        Self { start, size, mapping: PhantomData }
    }

    /// The same bytes, without the right to write.
    #[inline]
    pub fn read_only(self) -> Window<'a, ReadOnly> {
        Window { start: self.start, size: self.size, mapping: PhantomData }
    }

    /// The `size` bytes from `offset`, if they are all inside.
    #[inline]
    pub fn part(self, offset: usize, size: usize) -> Option<Self> {
        (offset.checked_add(size)? <= self.size).then(|| Self { start: self.start.wrapping_add(offset), size, ..self })
    }

    /// As [`part`](Self::part), for a range.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Option<Self> {
        self.part(range.start, range.end.checked_sub(range.start)?)
    }

    /// All but the first `count` bytes.
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.size);
        Self { start: self.start.wrapping_add(count), size: self.size - count, ..self }
    }

    /// The first `count` bytes, or all if it has fewer.
    #[inline]
    pub fn take(self, count: usize) -> Self {
        Self { size: self.size.min(count), ..self }
    }

    /// Its length in bytes.
    #[inline]
    pub fn size(self) -> usize {
        self.size
    }

    /// Its first byte.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// Copies out.
    #[inline(always)]
    pub fn read(self, buffer: &mut [u8]) {
        // SAFETY: both are that long, and the buffer is ours alone.
        unsafe { arch::copy_untorn(self.start, buffer.as_mut_ptr(), buffer.len().min(self.size)) }
    }
}

impl<'a> Window<'a> {
    /// Shows private bytes to code that writes to windows.
    pub fn over(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the exclusive borrow keeps them mapped, and keeps every other reference off them.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Makes a window on any writable memory.
    ///
    /// # Safety
    ///
    /// The range must stay mapped and writable for the window's lifetime, and no reference may cover it, except to
    /// atomics. It need not be accessible if only [`copy_bytes_from`](Self::copy_bytes_from) writes to it.
    #[inline]
    pub unsafe fn new(start: *mut u8, size: usize) -> Self {
        Self { start, size, mapping: PhantomData }
    }

    /// Copies in.
    #[inline(always)]
    pub fn write(self, bytes: &[u8]) {
        // SAFETY: both are that long, and only references to atomics cover a window.
        unsafe { arch::copy_untorn(bytes.as_ptr(), self.start, bytes.len().min(self.size)) }
    }

    /// As [`write`](Self::write), with the stores that `chooser` finds faster.
    #[inline]
    pub fn write_by(self, chooser: &mut Chooser, bytes: &[u8]) {
        let size = bytes.len().min(self.size);
        chooser.run(size, |stores| {
            // SAFETY: as in `write`. Nothing reads the window here, so a peer's writes cannot mislead.
            let stream = || unsafe { arch::try_copy_streaming(bytes.as_ptr(), self.start, size) };
            // A plain copy repeats a fault, for the program's handler to see.
            if stores == Stores::Cached || !stream() {
                self.write(bytes);
            }
            Some(size)
        });
    }

    /// Copies in from another window.
    #[inline]
    pub fn copy_from<A>(self, other: Window<'_, A>) {
        // SAFETY: as in `write`.
        unsafe { arch::copy_untorn(other.start, self.start, other.size.min(self.size)) }
    }

    /// As [`copy_from`](Self::copy_from), but quicker, because even an aligned word may be torn. Returns false if this
    /// window is a program's buffer that turns out to be bad.
    #[inline(always)]
    #[must_use]
    pub fn copy_bytes_from<A>(self, other: Window<'_, A>) -> bool {
        // SAFETY: as in `write`.
        unsafe { arch::try_copy(other.start, self.start, other.size.min(self.size)) }
    }
}
