//! Whether any process that is related to this one by `fork` is left.
//!
//! The kernel counts the attachments of a System V segment. A `fork` adds one, and an exit, an `exec` or a kill takes one
//! away, so no relative has to say anything. The segment is marked for removal at once, and its page is never touched.

#![allow(unsafe_code)] // It makes system calls by number.

use core::mem;

use tollfree_sys::arch::syscall;
use tollfree_sys::signals::with_all_blocked;
use tollfree_sys::{Result, clock};

/// The process that made it, and all that have been forked from those since.
#[derive(Clone, Copy, Debug)]
pub struct Relatives {
    id: u32,
    /// In another IPC namespace the id may name another segment, which these two tell apart.
    size: u32,
    made: u32,
}

impl Relatives {
    /// Begins to count. The segment stays attached for as long as the process keeps its image.
    pub fn new() -> Result<Self> {
        let size = 1 + (clock::now() % 4096) as usize;
        // Anyone may read it, so that a process that drops its privileges can still ask.
        // SAFETY: the kernel chooses the address, and removal takes no buffer.
        let id = with_all_blocked(|| unsafe {
            let id = syscall(libc::SYS_shmget, [libc::IPC_PRIVATE as usize, size, 0o444])?;
            let attached = syscall(libc::SYS_shmat, [id, 0, libc::SHM_RDONLY as usize]);
            syscall(libc::SYS_shmctl, [id, libc::IPC_RMID as usize, 0]).and(attached).map(|_| id as u32)
        })?;
        Ok(Self { id, size: size as u32, made: status(id)?.shm_ctime as u32 })
    }

    /// Whether the kernel says that this process is the only one left.
    pub fn is_alone(self) -> bool {
        status(self.id)
            .is_ok_and(|it| (it.shm_nattch, it.shm_segsz, it.shm_ctime as u32) == (1, self.size as _, self.made))
    }
}

fn status(id: u32) -> Result<libc::shmid_ds> {
    // SAFETY: zeros are a valid structure, and the kernel writes only that.
    unsafe {
        let mut status = mem::zeroed::<libc::shmid_ds>();
        syscall(libc::SYS_shmctl, [id as usize, libc::IPC_STAT as usize, &raw mut status as usize]).map(|_| status)
    }
}
