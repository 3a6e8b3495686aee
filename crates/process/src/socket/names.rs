//! What a socket said of itself and its peer, before a substitute took its place.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use libc::socklen_t;
use tollfree_sys::arch::syscall;
use tollfree_sys::{Kernel, Linux, RawFd};

/// The longest address of a stream socket: a path of 108 bytes, with its family and a NUL.
const LONGEST: usize = 112;

/// Whether any have been saved. Relaxed: the program orders its own calls on the socket.
static IN_USE: AtomicBool = AtomicBool::new(false);

/// Which answer is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asked {
    /// `getsockname`'s.
    Own,
    /// `getpeername`'s.
    Peer,
    /// `SO_PEERCRED`'s.
    Credentials,
}

/// Each answer, after its length. Any bytes are valid, so that it can cross `exec` as it is.
#[derive(Clone, Copy)]
pub struct Names(pub [[u8; 1 + LONGEST]; 3]);

impl Names {
    pub fn empty() -> Self {
        IN_USE.store(true, Relaxed);
        Self([[0; 1 + LONGEST]; 3])
    }

    pub fn are_in_use() -> bool {
        IN_USE.load(Relaxed)
    }

    pub fn of(socket: RawFd) -> Self {
        let mut names = Self::empty();
        for (call, [length, bytes @ ..]) in [libc::SYS_getsockname, libc::SYS_getpeername].into_iter().zip(&mut names.0)
        {
            let mut size = LONGEST as socklen_t;
            // SAFETY: the kernel writes at most that many bytes, and the size.
            let outcome =
                unsafe { syscall(call, [socket as usize, bytes.as_mut_ptr() as usize, &raw mut size as usize]) };
            *length = outcome.map_or(0, |_| size as u8);
        }
        if let Ok(words) = Linux.option::<3>(socket, libc::SOL_SOCKET, libc::SO_PEERCRED) {
            let [length, bytes @ ..] = &mut names.0[Asked::Credentials as usize];
            *length = size_of_val(&words) as u8;
            bytes[..size_of_val(&words)].copy_from_slice(words.map(u32::to_ne_bytes).as_flattened());
        }
        names
    }

    pub fn get(&self, asked: Asked) -> Option<&[u8]> {
        let [length, bytes @ ..] = &self.0[asked as usize];
        bytes.get(..usize::from(*length)).filter(|answer| !answer.is_empty())
    }
}
