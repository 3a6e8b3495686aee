//! Writing to this process's code. The pages are private, so no file and no other process changes.

#![allow(unsafe_code)] // It changes code.

use std::os::fd::OwnedFd;

use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::mm::{MprotectFlags, mprotect};
use rustix::param::page_size;

use crate::{Refusal, arch};

/// The means to write code.
pub struct Text {
    /// `/proc/self/mem`, which works where no mapping may be writable and executable, as under systemd's
    /// `MemoryDenyWriteExecute`. It is missing without `/proc`, and since Linux 6.12 a kernel can refuse such writes.
    memory: Option<OwnedFd>,
}

impl Text {
    pub fn open() -> Self {
        Self { memory: openat(CWD, c"/proc/self/mem", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty()).ok() }
    }

    /// # Safety
    ///
    /// The range must be code that is readable and executable, which no thread is running and no reference covers.
    pub unsafe fn write(&mut self, address: usize, bytes: &[u8]) -> Result<(), Refusal> {
        if self.memory.as_ref().is_some_and(|file| rustix::io::pwrite(file, bytes, address as u64) == Ok(bytes.len())) {
            return Ok(());
        }
        self.memory = None;
        let start = address - address % page_size();
        let (pages, size) = (start as *mut _, address + bytes.len() - start);
        let code = MprotectFlags::READ | MprotectFlags::EXEC;
        // SAFETY: the pages stay readable and executable throughout, and the caller answers for the range.
        unsafe {
            mprotect(pages, size, code | MprotectFlags::WRITE).map_err(|_| Refusal::ReadOnly)?;
            (address as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            let _ = mprotect(pages, size, code);
        }
        arch::synchronize_instructions(address, bytes.len());
        Ok(())
    }
}
