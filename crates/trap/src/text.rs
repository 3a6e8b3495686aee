//! Writing to this process's code. The pages are private, so no file and no other process changes.

#![allow(unsafe_code)] // It changes code.

use core::slice;

use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::mm::{MprotectFlags, mprotect};
use tollfree_sys::fd::Owned;
use tollfree_sys::page_size;

use crate::Refusal;
use crate::arch::{self, JUMP_SIZE};

/// The jumps in one aligned block of this size are written in one call. Every page size is a multiple of it.
const RUN: usize = 4096;

/// A jump that is to be written.
#[derive(Clone, Copy, Default)]
pub struct Jump {
    pub address: usize,
    pub code: [u8; JUMP_SIZE],
}

/// The means to write code.
pub struct Text {
    /// `/proc/self/mem`, which works where no mapping may be writable and executable, as under systemd's
    /// `MemoryDenyWriteExecute`. It is missing without `/proc`, and since Linux 6.12 a kernel can refuse such writes.
    memory: Option<Owned>,
}

impl Text {
    pub fn open() -> Self {
        let memory = openat(CWD, c"/proc/self/mem", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
        Self { memory: memory.ok().map(Owned::from) }
    }

    /// After a failure, some of the jumps may stand.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write), for each jump's page. The code must behave as before with any of the jumps.
    pub unsafe fn write_jumps(&mut self, jumps: &mut [Jump]) -> Result<(), Refusal> {
        sort(jumps);
        let mut buffer = [0; RUN + JUMP_SIZE];
        for run in jumps.chunk_by(|one, other| one.address / RUN == other.address / RUN) {
            let start = run[0].address;
            let bytes = &mut buffer[..run[run.len() - 1].address + JUMP_SIZE - start];
            // SAFETY: these bytes lie between two jumps on one page of code.
            bytes.copy_from_slice(unsafe { slice::from_raw_parts(start as *const u8, bytes.len()) });
            for jump in run {
                bytes[jump.address - start..][..JUMP_SIZE].copy_from_slice(&jump.code);
            }
            // SAFETY: only the jumps differ from what is there, and the caller answers for those.
            unsafe { self.write(start, bytes)? };
        }
        Ok(())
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

/// The standard sort is quicker, but lies on other pages of the library, whose faults cost a program's start more than that saves.
fn sort(jumps: &mut [Jump]) {
    for next in 1..jumps.len() {
        for at in (0..next).rev() {
            if jumps[at].address <= jumps[at + 1].address {
                break;
            }
            jumps.swap(at, at + 1);
        }
    }
}
