//! The kernel, as a trait, so that a model can take its place.

#![allow(unsafe_code)] // It makes system calls.

use core::mem::MaybeUninit;

use crate::clock::{self, Nanos};
use crate::{RawFd, Result, arch, events, quota};

/// The real kernel, entered directly.
#[derive(Clone, Copy, Debug)]
pub struct Linux;

// SAFETY: these are the real calls.
unsafe impl Kernel for Linux {}

/// System calls and clocks. Every call goes through [`syscall`](Self::syscall), and only `poll` can wait.
///
/// The safe methods take bare numbers. None of them closes or replaces one, or touches memory that it was not lent.
///
/// # Safety
///
/// `syscall` must read, write and return only what Linux could.
pub unsafe trait Kernel {
    /// Makes a system call.
    ///
    /// # Safety
    ///
    /// The arguments must be valid for that call.
    #[inline(always)]
    unsafe fn syscall<const N: usize>(&self, number: i64, arguments: [usize; N]) -> Result<usize> {
        // SAFETY: the caller answers for it.
        unsafe { arch::syscall(number, arguments) }
    }

    /// See [`clock::now`].
    #[inline(always)]
    fn now(&self) -> Nanos {
        clock::now()
    }

    /// See [`clock::coarse_now`].
    #[inline(always)]
    fn coarse_now(&self) -> Nanos {
        clock::coarse_now()
    }

    /// See [`clock::Recent`].
    #[inline(always)]
    fn recent_now(&self, recent: &clock::Recent) -> Nanos {
        recent.now()
    }

    /// The CPU that this thread is on.
    #[inline(always)]
    fn cpu(&self) -> u32 {
        crate::arch::cpu()
    }

    /// See [`quota::is_small`].
    #[inline(always)]
    fn has_small_quota(&self) -> bool {
        quota::is_small()
    }

    /// Offers the CPU to another thread.
    fn sched_yield(&self) {
        // SAFETY: it takes no argument.
        let _ = unsafe { self.syscall(libc::SYS_sched_yield, []) };
    }

    /// The events of each descriptor, after waiting up to `timeout` for one. A negative number, or a failure, gives none.
    fn poll<const N: usize>(&self, wanted: [(RawFd, u32); N], timeout: Nanos) -> [u32; N] {
        let (mut entries, mut timeout) =
            (wanted.map(|(fd, events)| events::entry(fd, events)), clock::timespec(timeout));
        // SAFETY: the array has `N` entries.
        let _ = unsafe { self.syscall(libc::SYS_ppoll, [&raw mut entries as usize, N, &raw mut timeout as usize]) };
        entries.each_ref().map(events::returned)
    }

    /// Sends without waiting, and raises no signal.
    fn send(&self, socket: RawFd, bytes: &[u8]) -> Result<usize> {
        let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as usize;
        // SAFETY: the kernel reads only those bytes.
        unsafe { self.syscall(libc::SYS_sendto, [socket as usize, bytes.as_ptr() as usize, bytes.len(), flags]) }
    }

    /// Receives without waiting.
    fn recv(&self, socket: RawFd, buffer: &mut [u8], flags: i32) -> Result<usize> {
        let (to, flags) = (buffer.as_mut_ptr() as usize, (flags | libc::MSG_DONTWAIT) as usize);
        // SAFETY: the kernel writes only the buffer.
        unsafe { self.syscall(libc::SYS_recvfrom, [socket as usize, to, buffer.len(), flags]) }
    }

    /// Shuts a socket down, with `SHUT_RD`, `SHUT_WR` or `SHUT_RDWR`.
    fn shutdown(&self, socket: RawFd, how: i32) -> Result<usize> {
        // SAFETY: no argument is a pointer.
        unsafe { self.syscall(libc::SYS_shutdown, [socket as usize, how as usize]) }
    }

    /// Connects a socket to no address. On TCP that sends a reset, and leaves an error in the socket.
    fn disconnect(&self, socket: RawFd) -> Result<usize> {
        let address = [libc::AF_UNSPEC as u16; 8];
        // SAFETY: the kernel reads only the address.
        unsafe {
            self.syscall(libc::SYS_connect, [socket as usize, &raw const address as usize, size_of_val(&address)])
        }
    }

    /// Reads a socket option as plain integers. What the kernel does not fill in stays zero.
    fn option<const N: usize>(&self, socket: RawFd, level: i32, name: i32) -> Result<[u32; N]> {
        // This one takes its size in larger units.
        if (level, name) == (libc::SOL_SOCKET, libc::SO_GET_FILTER) {
            return Err(crate::Errno::INVAL);
        }
        let (mut value, mut size) = ([0; N], size_of::<[u32; N]>() as u32);
        let (to, size) = (&raw mut value as usize, &raw mut size as usize);
        // SAFETY: the kernel writes at most `size` bytes to `value`. An option that follows pointers finds only nulls.
        unsafe { self.syscall(libc::SYS_getsockopt, [socket as usize, level as usize, name as usize, to, size])? };
        Ok(value)
    }

    /// Whether a socket has a filter. The kernel gives a classic one's length, and refuses to show any other.
    fn has_filter(&self, socket: RawFd) -> bool {
        let mut length = 0u32;
        let (level, name) = (libc::SOL_SOCKET as usize, libc::SO_GET_FILTER as usize);
        // SAFETY: with no room, the kernel writes only the length.
        let outcome =
            unsafe { self.syscall(libc::SYS_getsockopt, [socket as usize, level, name, 0, &raw mut length as usize]) };
        length > 0 || outcome == Err(crate::Errno::ACCESS)
    }

    /// Sets a socket option that is plain integers.
    fn set_option(&self, socket: RawFd, level: i32, name: i32, value: &[u32]) -> Result<usize> {
        let arguments = [socket as usize, level as usize, name as usize, value.as_ptr() as usize, size_of_val(value)];
        // SAFETY: the kernel only reads the value.
        unsafe { self.syscall(libc::SYS_setsockopt, arguments) }
    }

    /// Sets whether closing a TCP socket resets its connection, by a linger time of zero.
    fn set_reset_on_close(&self, socket: RawFd, reset: bool) -> Result<usize> {
        self.set_option(socket, libc::SOL_SOCKET, libc::SO_LINGER, &[reset.into(), 0])
    }

    /// The bytes in a socket's receive queue.
    fn queued(&self, socket: RawFd) -> usize {
        ask_integer(self, socket, libc::FIONREAD) as usize
    }

    /// What the send queue holds: on TCP the bytes that are not acknowledged, and on a Unix socket the memory of those
    /// that are not read.
    fn send_queue(&self, socket: RawFd) -> i64 {
        ask_integer(self, socket, libc::TIOCOUTQ).into()
    }

    /// Whether a socket's next byte is an urgent one.
    fn at_mark(&self, socket: RawFd) -> bool {
        ask_integer(self, socket, Linux::SIOCATMARK) != 0
    }

    /// `fstat`.
    fn stat(&self, fd: RawFd) -> Result<libc::stat> {
        let mut status = MaybeUninit::zeroed();
        // SAFETY: the kernel's structure is libc's, and zeros are valid in it.
        unsafe {
            self.syscall(libc::SYS_fstat, [fd as usize, status.as_mut_ptr() as usize]).map(|_| status.assume_init())
        }
    }

    /// The inode of an open file, or zero.
    fn inode(&self, fd: RawFd) -> u64 {
        self.stat(fd).map_or(0, |status| status.st_ino)
    }

    /// An open file's access mode and status flags, such as `O_NONBLOCK`.
    fn status_flags(&self, fd: RawFd) -> Result<i32> {
        // SAFETY: the command takes no argument.
        unsafe { self.syscall(libc::SYS_fcntl, [fd as usize, libc::F_GETFL as usize]) }.map(|flags| flags as i32)
    }

    /// Whether `exec` closes a descriptor. It fails if the number is not open.
    fn is_close_on_exec(&self, fd: RawFd) -> Result<bool> {
        // SAFETY: the command takes no argument.
        let flags = unsafe { self.syscall(libc::SYS_fcntl, [fd as usize, libc::F_GETFD as usize])? };
        Ok(flags as i32 & libc::FD_CLOEXEC != 0)
    }
}

impl Linux {
    /// The `ioctl` behind `sockatmark`.
    pub const SIOCATMARK: libc::Ioctl = 0x8905;
}

/// The answer to an `ioctl` that writes one integer, or zero.
fn ask_integer(kernel: &(impl Kernel + ?Sized), socket: RawFd, request: libc::Ioctl) -> i32 {
    let mut answer = 0;
    // SAFETY: each request that comes here writes one integer.
    let _ = unsafe { kernel.syscall(libc::SYS_ioctl, [socket as usize, request as usize, &raw mut answer as usize]) };
    answer
}
