//! The writing side: a process's own counters.

#![allow(unsafe_code)] // It maps the file that readers open.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mprotect, munlock, munmap};
use rustix::process::{Resource, getrlimit};

use crate::layout::{Counter, MAGIC, NAME, ROWS, ROWS_IN_USE, Record};

const BYTES: usize = ROWS * size_of::<Record>();

/// A process's counters. Only rows that were used take memory.
#[derive(Debug)]
pub struct Page {
    rows: *const Record,
}

// SAFETY: the mapping holds only atomics.
unsafe impl Send for Page {}
// SAFETY: as above.
unsafe impl Sync for Page {}

impl Page {
    /// Makes the counters. They can be read for as long as the descriptor stays open.
    pub fn create() -> Result<(Self, OwnedFd)> {
        // Growing a file past this limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < BYTES as u64) {
            return Err(Errno::FBIG);
        }
        let file = memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, BYTES as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        // SAFETY: the kernel picks the address, and the later calls are on that new mapping. Under `mlockall`, one that
        // was accessible from the start would be filled at once.
        let page = unsafe {
            let rows = mmap(ptr::null_mut(), BYTES, ProtFlags::empty(), MapFlags::SHARED, &file, 0)?;
            let page = Self { rows: rows.cast() };
            let _ = munlock(rows, BYTES);
            mprotect(rows, BYTES, MprotectFlags::READ | MprotectFlags::WRITE).map(|()| page)?
        };
        page.rows()[0].0[0].store(MAGIC, Relaxed);
        Ok((page, file))
    }

    fn rows(&self) -> &[Record] {
        // SAFETY: the mapping is `ROWS` long, cannot shrink, and lasts until `drop`. Any bits are valid atomics.
        unsafe { slice::from_raw_parts(self.rows, ROWS) }
    }

    /// The row for the connection with this index, unless the index is beyond the page.
    pub fn record(&self, index: usize) -> Option<&Record> {
        let record = self.rows().get(index + 1)?;
        self.rows()[0].0[ROWS_IN_USE].fetch_max(index as u64 + 2, Relaxed);
        Some(record)
    }

    /// Moves a closed connection's counts to the totals, and clears its row.
    pub fn retire(&self, record: &Record) {
        record.0[0].store(0, Relaxed);
        for word in Counter::RingIn as usize..=Counter::Doorbells as usize {
            let count = record.0[word].load(Relaxed);
            if count != 0 {
                record.0[word].store(0, Relaxed);
                self.rows()[0].0[word].fetch_add(count, Relaxed);
            }
        }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `create` made, and every borrow of it has ended.
        let _ = unsafe { munmap(self.rows.cast_mut().cast(), BYTES) };
    }
}
