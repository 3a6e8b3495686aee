//! Whether the kernel could use a pointer that the program has passed, or would fail with `EFAULT`.
//!
//! A probe touches one byte in each page, through the [exception table](crate::arch::recover).

#![allow(unsafe_code)] // It touches memory that may be bad.

use crate::arch::{self, MIN_PAGE_SIZE as PAGE};

/// Whether a pointer is in the first page or in the kernel's half. That takes no fault to find out, so it holds even for
/// a thread that blocks `SIGSEGV`.
#[inline(always)]
pub fn is_wild<T>(pointer: *const T) -> bool {
    (pointer.addr() as isize) < PAGE as isize
}

/// Whether a pointer is neither [wild](is_wild) nor [outside](is_outside). A tagged one is neither, but is not plain.
#[inline(always)]
pub fn is_plain<T>(pointer: *const T) -> bool {
    (PAGE..arch::ADDRESS_LIMIT).contains(&pointer.addr())
}

/// Whether a pointer is beyond any address space. The kernel refuses such a buffer even if it has no bytes for it.
#[inline(always)]
pub fn is_outside<T>(pointer: *const T) -> bool {
    pointer.addr() >= arch::ADDRESS_LIMIT && !is_readable(pointer.cast::<u8>(), 1)
}

#[inline(always)]
fn each_page<T>(start: *const T, count: usize, is_good: impl Fn(usize) -> bool) -> bool {
    let Some(span) = count.saturating_mul(size_of::<T>()).checked_sub(1) else { return true };
    if span < PAGE {
        return !is_wild(start) && is_good(start.addr()) && (span == 0 || is_good(start.addr() + span));
    }
    let Some(last) = start.addr().checked_add(span).filter(|_| !is_wild(start)) else { return false };
    let mut address = start.addr();
    while address < last {
        if !is_good(address) {
            return false;
        }
        address += PAGE;
    }
    is_good(last)
}

/// Whether `count` values can be read.
#[inline(always)]
pub fn is_readable<T>(start: *const T, count: usize) -> bool {
    each_page(start, count, arch::can_read)
}

/// Whether an argument that may be left out is null, or can be read.
#[inline(always)]
pub fn is_null_or_readable<T>(pointer: *const T) -> bool {
    pointer.is_null() || is_readable(pointer, 1)
}

/// Whether `count` values can be written.
///
/// # Safety
///
/// It rewrites the first byte, every 4,096th from there, and the last. Nothing else may write those meanwhile.
#[inline(always)]
pub unsafe fn is_writable<T>(start: *mut T, count: usize) -> bool {
    // SAFETY: the caller answers for it.
    each_page(start, count, |address| unsafe { arch::can_write(address) })
}

/// Writes a value, which need not be aligned, unless that would fault. Returns whether it did.
///
/// # Safety
///
/// The place must be the caller's to write, if it can be written at all.
#[inline(always)]
pub unsafe fn write<T>(place: *mut T, value: T) -> bool {
    // SAFETY: the caller answers for it, and the probe has found it writable.
    unsafe { is_writable(place, 1).then(|| place.write_unaligned(value)).is_some() }
}
