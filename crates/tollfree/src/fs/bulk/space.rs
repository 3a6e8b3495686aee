//! Disk space allocated ahead of a writer, which keeps a file in few pieces. It never shows in the file's length.

use std::io;

use rustix::fs::{FallocateFlags, fallocate, fstatvfs, ftruncate};
use rustix::process::{Resource, getrlimit};

use crate::fs::File;

const LEAST_STEP: u64 = 32 << 20;
const MOST_STEP: u64 = 1 << 30;

#[derive(Default)]
pub struct Space {
    /// Where the present run of direct writes began.
    origin: u64,
    /// The file's length then. Nothing below is ever cut.
    floor: u64,
    /// The end of what has been asked for, or 0.
    end: u64,
}

impl Space {
    /// Comes before a run of direct writes from `position`.
    pub fn begin(&mut self, file: &File, position: u64) -> io::Result<()> {
        (self.origin, self.floor) = (position, file.metadata()?.len());
        Ok(())
    }

    /// Prepares for writes from `position` to `end`. A refusal is no error: the writes will meet it if it matters.
    pub fn cover(&mut self, file: &File, position: u64, end: u64) {
        if end <= self.end.max(self.floor) {
            return;
        }
        // Allocating waits for the writes in flight, so the steps grow with the file.
        let step = (position - self.origin).clamp(LEAST_STEP, MOST_STEP);
        self.end = position + step;
        crate::blocking(|| {
            // Others must not find the disk full of what may never be written, nor the process get `SIGXFSZ` for it.
            let is_roomy = fstatvfs(file).is_ok_and(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) / 8 >= step);
            if is_roomy && getrlimit(Resource::Fsize).current.is_none_or(|limit| position + step <= limit) {
                let _ = fallocate(file, FallocateFlags::KEEP_SIZE, position, step);
            }
        });
    }

    /// Frees all beyond `position`: what was allocated, and what was written after a write that failed.
    pub fn release(&mut self, file: &File, position: u64) -> io::Result<()> {
        if std::mem::take(&mut self.end) > 0 {
            crate::blocking(|| ftruncate(file, position.max(self.floor)))?;
        }
        Ok(())
    }
}
