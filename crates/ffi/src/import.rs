//! The importer's side of a region.

use std::ffi::{c_char, c_int};

use tollfree::mem::{Completion, Import};

use crate::arguments::{self, free, given, text};
use crate::failure::Result;
use crate::outcome::{answer, handle, status};
use crate::waits::waiting;

export!(tollfree_import_open, tollfree_import_free, tollfree_import_size);
export!(tollfree_import_fetch, tollfree_import_send, tollfree_import_notify);
export!(tollfree_import_start_fetch, tollfree_import_start_send, tollfree_import_start_notify);
export!(tollfree_transfer_done, tollfree_transfer_wait, tollfree_transfer_free);

/// The program's bytes, which it keeps for a transfer until that is freed.
pub struct Lent(pub *mut [u8]);

// SAFETY: they are plain bytes.
unsafe impl Send for Lent {}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the program has lent them.
        unsafe { &*self.0 }
    }
}

/// Only a fetch uses this, and its buffer is lent for writing.
impl AsMut<[u8]> for Lent {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the program has lent them.
        unsafe { &mut *self.0 }
    }
}

type Transfer = Completion<Lent>;

unsafe fn lent(bytes: *const u8, length: usize) -> Result<Lent> {
    Ok(Lent(std::ptr::from_ref(arguments::bytes(bytes, length)?).cast_mut()))
}

unsafe extern "C" fn tollfree_import_open(address: *const c_char) -> *mut Import {
    handle(|| text(address, "address").and_then(|address| waiting(|| Import::open(address))))
}

extern "C" fn tollfree_import_free(imported: Option<Box<Import>>) -> c_int {
    free(imported, "imported")
}

extern "C" fn tollfree_import_size(imported: Option<&Import>) -> isize {
    answer(|| Ok(given(imported, "imported")?.len().cast_signed()))
}

unsafe extern "C" fn tollfree_import_fetch(
    imported: Option<&Import>,
    offset: usize,
    buffer: *mut u8,
    length: usize,
) -> c_int {
    status(|| {
        let (imported, buffer) = (given(imported, "imported")?, arguments::buffer(buffer, length)?);
        waiting(|| imported.fetch(offset, buffer))
    })
}

unsafe extern "C" fn tollfree_import_send(
    imported: Option<&Import>,
    offset: usize,
    bytes: *const u8,
    length: usize,
) -> c_int {
    status(|| {
        let (imported, bytes) = (given(imported, "imported")?, arguments::bytes(bytes, length)?);
        waiting(|| imported.send(offset, bytes))
    })
}

unsafe extern "C" fn tollfree_import_notify(
    imported: Option<&Import>,
    offset: usize,
    bytes: *const u8,
    length: usize,
    word: u64,
) -> c_int {
    status(|| {
        let (imported, bytes) = (given(imported, "imported")?, arguments::bytes(bytes, length)?);
        waiting(|| imported.notify(offset, bytes, word))
    })
}

unsafe extern "C" fn tollfree_import_start_fetch(
    imported: Option<&Import>,
    offset: usize,
    buffer: *mut u8,
    length: usize,
) -> *mut Transfer {
    handle(|| {
        let (imported, buffer) = (given(imported, "imported")?, Lent(arguments::buffer(buffer, length)?));
        waiting(|| Ok(imported.start_fetch(offset, buffer)))
    })
}

unsafe extern "C" fn tollfree_import_start_send(
    imported: Option<&Import>,
    offset: usize,
    bytes: *const u8,
    length: usize,
) -> *mut Transfer {
    handle(|| {
        let (imported, bytes) = (given(imported, "imported")?, lent(bytes, length)?);
        waiting(|| Ok(imported.start_send(offset, bytes)))
    })
}

unsafe extern "C" fn tollfree_import_start_notify(
    imported: Option<&Import>,
    offset: usize,
    bytes: *const u8,
    length: usize,
    word: u64,
) -> *mut Transfer {
    handle(|| {
        let (imported, bytes) = (given(imported, "imported")?, lent(bytes, length)?);
        waiting(|| Ok(imported.start_notify(offset, bytes, word)))
    })
}

extern "C" fn tollfree_transfer_done(transfer: Option<&Transfer>) -> c_int {
    answer(|| Ok(given(transfer, "transfer")?.is_done().into()))
}

extern "C" fn tollfree_transfer_wait(transfer: Option<&mut Transfer>) -> c_int {
    status(|| given(transfer, "transfer").and_then(|transfer| waiting(|| transfer.wait())))
}

extern "C" fn tollfree_transfer_free(transfer: Option<Box<Transfer>>) -> c_int {
    free(transfer, "transfer")
}
