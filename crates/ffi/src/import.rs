//! The importer's side of a region.

use std::ffi::{c_char, c_int};

use tollfree::mem::Import;

use crate::arguments::{self, free, given, text};
use crate::outcome::{answer, handle, status};

export!(tollfree_import_open, tollfree_import_free, tollfree_import_size);
export!(tollfree_import_fetch, tollfree_import_send, tollfree_import_notify);

unsafe extern "C" fn tollfree_import_open(address: *const c_char) -> *mut Import {
    handle(|| Ok(Import::open(text(address, "address")?)?))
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
    status(|| Ok(given(imported, "imported")?.fetch(offset, arguments::buffer(buffer, length)?)?))
}

unsafe extern "C" fn tollfree_import_send(
    imported: Option<&Import>,
    offset: usize,
    bytes: *const u8,
    length: usize,
) -> c_int {
    status(|| Ok(given(imported, "imported")?.send(offset, arguments::bytes(bytes, length)?)?))
}

unsafe extern "C" fn tollfree_import_notify(
    imported: Option<&Import>,
    offset: usize,
    bytes: *const u8,
    length: usize,
    word: u64,
) -> c_int {
    status(|| Ok(given(imported, "imported")?.notify(offset, arguments::bytes(bytes, length)?, word)?))
}
