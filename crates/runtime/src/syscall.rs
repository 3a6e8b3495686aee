//! Any system call, by its number and arguments.

#![allow(unsafe_code)] // The kernel follows the arguments.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{opcode, squeue};
use rustix::io::{Errno, Result};
use tollfree_fiber as fiber;
use tollfree_sys::errno::checked;

use crate::call::on_worker;
use crate::client::Client;
use crate::op::CURSOR;
use crate::pending::PendingIn;
use crate::pool::CallSet;
use crate::private::on_some_fiber;
use crate::redirect::{is_library_loaded, take_over};

/// A system call that can join a batch. `'a` is the life of what it borrows.
///
/// One that io_uring has goes there, and acts as it does there: it may wait on a non-blocking descriptor, ignores a
/// socket's time-outs, may write only a part, and takes no lock on a file's position. Any other runs on a worker, to
/// its end once it has begun. So a call that concerns the calling thread, such as `gettid`, concerns some other.
///
/// ```
/// # use tollfree_runtime as tollfree;
/// use std::os::fd::AsFd;
/// use tollfree::Syscall;
///
/// let (reader, writer) = std::io::pipe()?;
/// let mut word = [0; 5];
/// let results = tollfree::batch([
///     Syscall::read(reader.as_fd(), &mut word),
///     Syscall::write(writer.as_fd(), b"hello"),
///     // SAFETY: `getpid` has no arguments and no effect.
///     unsafe { Syscall::new(libc::SYS_getpid, []) },
/// ])?;
/// assert_eq!(results.into_iter().collect::<Result<Vec<_>, _>>()?, [5, 5, std::process::id() as usize]);
/// assert_eq!(&word, b"hello");
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
#[must_use = "a call does nothing until it is made"]
pub struct Syscall<'a> {
    number: i64,
    arguments: [usize; 6],
    borrows: PhantomData<&'a mut [u8]>,
}

impl<'a> Syscall<'a> {
    /// The call with this number, and up to six arguments.
    ///
    /// # Safety
    ///
    /// It must be sound to make the call on another thread, at any time during `'a`. It must not end that thread, fork,
    /// or change its credentials or its signals.
    pub unsafe fn new<const COUNT: usize>(number: i64, arguments: [usize; COUNT]) -> Self {
        const { assert!(COUNT <= 6, "a system call has at most six arguments") };
        let arguments = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
        Self { number, arguments, borrows: PhantomData }
    }

    /// `read(2)`.
    pub fn read(fd: BorrowedFd<'a>, buffer: &'a mut [u8]) -> Self {
        // SAFETY: it borrows all that the kernel uses.
        unsafe { Self::new(libc::SYS_read, [fd.as_raw_fd() as _, buffer.as_mut_ptr() as _, buffer.len()]) }
    }

    /// `write(2)`.
    pub fn write(fd: BorrowedFd<'a>, bytes: &'a [u8]) -> Self {
        // SAFETY: it borrows all that the kernel uses.
        unsafe { Self::new(libc::SYS_write, [fd.as_raw_fd() as _, bytes.as_ptr() as _, bytes.len()]) }
    }

    /// `pread(2)`.
    pub fn read_at(fd: BorrowedFd<'a>, buffer: &'a mut [u8], offset: u64) -> Self {
        Self::read(fd, buffer).at(libc::SYS_pread64, offset)
    }

    /// `pwrite(2)`.
    pub fn write_at(fd: BorrowedFd<'a>, bytes: &'a [u8], offset: u64) -> Self {
        Self::write(fd, bytes).at(libc::SYS_pwrite64, offset)
    }

    fn at(mut self, number: i64, offset: u64) -> Self {
        (self.number, self.arguments[3]) = (number, offset as usize);
        self
    }

    /// Makes the call. A fiber parks, and the call joins its client's batch. A plain thread makes it directly.
    pub fn call(self) -> io::Result<usize> {
        fiber::interrupted()?;
        let set = self.set();
        let outcome = Client::with_current(|client| {
            let Some(client) = client else { return on_worker(set, || self.make()) };
            client.count_call(|| "syscall");
            if let Some(uring) = client.uring_for(Some(set))
                && let Some(entry) = self.entry().filter(|entry| uring.supports(entry))
                && self.may_bypass_library(set)
            {
                // SAFETY: the promise made to `new`.
                match unsafe { uring.call_entry(entry, PendingIn::UringFile, None) } {
                    Err(Errno::AGAIN) if client.backend.uring().is_none() => {}
                    outcome => return outcome,
                }
            }
            client.counts.count_syscall();
            client.nearest_workers(set).call(|| self.make(), None)
        });
        Ok(outcome?)
    }

    /// It goes through libc, so that the preloaded library sees it.
    fn make(&self) -> Result<usize> {
        let [a, b, c, d, e, f] = self.arguments;
        // SAFETY: the promise made to `new`.
        checked(|| unsafe { libc::syscall(self.number, a, b, c, d, e, f) } as isize)
    }

    /// The preloaded library cannot see an io_uring's calls. So it first gives up any connection that one would use, and
    /// it keeps closes, which it has to see on every descriptor.
    fn may_bypass_library(&self, set: CallSet) -> bool {
        let is_transfer = set.is_net() || matches!(set, CallSet::Read | CallSet::Write);
        if let (true, fd @ 0..) = (is_transfer, self.arguments[0] as i32) {
            // SAFETY: the call is about to use this number, and the library ignores one that it does not know.
            take_over(unsafe { BorrowedFd::borrow_raw(fd) });
        }
        set != CallSet::Close || !is_library_loaded()
    }

    fn set(&self) -> CallSet {
        match self.number {
            libc::SYS_accept | libc::SYS_accept4 => CallSet::Accept,
            libc::SYS_connect => CallSet::Connect,
            libc::SYS_sendto | libc::SYS_sendmsg | libc::SYS_sendmmsg | libc::SYS_sendfile => CallSet::Send,
            libc::SYS_recvfrom | libc::SYS_recvmsg | libc::SYS_recvmmsg => CallSet::Receive,
            libc::SYS_openat | libc::SYS_statx | libc::SYS_renameat2 | libc::SYS_unlinkat | libc::SYS_mkdirat => {
                CallSet::Open
            }
            libc::SYS_read | libc::SYS_pread64 | libc::SYS_readv | libc::SYS_preadv => CallSet::Read,
            libc::SYS_write | libc::SYS_pwrite64 | libc::SYS_writev | libc::SYS_pwritev => CallSet::Write,
            libc::SYS_fsync | libc::SYS_fdatasync => CallSet::Sync,
            libc::SYS_close => CallSet::Close,
            _ => CallSet::Other,
        }
    }

    /// The call as an io_uring entry, if it has such a form.
    ///
    /// An accept has one, but would [keep its port](crate::file_refs). A message may carry descriptors that the preloaded
    /// library has to see.
    fn entry(&self) -> Option<squeue::Entry> {
        let [a, b, c, d, e, _] = self.arguments;
        let (fd, size) = (Fd(a as i32), u32::try_from(c).ok().filter(|&size| size <= i32::MAX as u32));
        // To an io_uring, -1 would mean the file's own position.
        let offset = i64::try_from(d).ok().map(|offset| offset as u64);
        Some(match self.number {
            libc::SYS_read => opcode::Read::new(fd, b as _, size?).offset(CURSOR).build(),
            libc::SYS_write => opcode::Write::new(fd, b as _, size?).offset(CURSOR).build(),
            libc::SYS_pread64 => opcode::Read::new(fd, b as _, size?).offset(offset?).build(),
            libc::SYS_pwrite64 => opcode::Write::new(fd, b as _, size?).offset(offset?).build(),
            libc::SYS_readv => opcode::Readv::new(fd, b as _, size?).offset(CURSOR).build(),
            libc::SYS_writev => opcode::Writev::new(fd, b as _, size?).offset(CURSOR).build(),
            libc::SYS_preadv => opcode::Readv::new(fd, b as _, size?).offset(offset?).build(),
            libc::SYS_pwritev => opcode::Writev::new(fd, b as _, size?).offset(offset?).build(),
            libc::SYS_recvfrom if e == 0 => opcode::Recv::new(fd, b as _, size?).flags(d as i32).build(),
            libc::SYS_sendto if e == 0 => opcode::Send::new(fd, b as _, size?).flags(d as i32).build(),
            libc::SYS_fsync => opcode::Fsync::new(fd).build(),
            libc::SYS_fdatasync => opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build(),
            libc::SYS_close => opcode::Close::new(fd).build(),
            // As in `Op::Open`, a FIFO must wait for its other end.
            libc::SYS_openat => {
                opcode::OpenAt::new(fd, b as _).flags(c as i32).mode(d as u32).build().flags(squeue::Flags::ASYNC)
            }
            libc::SYS_statx => opcode::Statx::new(fd, b as _, e as _).flags(c as i32).mask(d as u32).build(),
            libc::SYS_renameat2 => opcode::RenameAt::new(fd, b as _, Fd(c as i32), d as _).flags(e as u32).build(),
            libc::SYS_unlinkat => opcode::UnlinkAt::new(fd, b as _).flags(c as i32).build(),
            libc::SYS_mkdirat => opcode::MkDirAt::new(fd, b as _).mode(c as u32).build(),
            libc::SYS_fallocate => opcode::Fallocate::new(fd, d as u64).offset(c as u64).mode(b as i32).build(),
            libc::SYS_ftruncate => opcode::Ftruncate::new(fd, b as u64).build(),
            _ => return None,
        })
    }
}

/// Makes these calls together, in no particular order, and returns the result of each once all have ended.
///
/// It needs no group. On a plain thread the calls enter the kernel through an io_uring of that thread's own, which the
/// first batch makes. A deadline or a cancellation fails each call that it can still stop.
///
/// # Errors
///
/// If that io_uring's client cannot be made. Then no call was.
pub fn batch<'a>(calls: impl IntoIterator<Item = Syscall<'a>>) -> io::Result<Vec<io::Result<usize>>> {
    // The iterator is the program's code, which must not run on a private client's fiber.
    let calls = Vec::from_iter(calls);
    // A call for which there is no stack keeps this result.
    let mut results = Vec::from_iter(calls.iter().map(|_| Err(Errno::NOMEM.into())));
    on_some_fiber(|| {
        fiber::scope(|scope| {
            for (call, result) in calls.into_iter().zip(&mut results) {
                let _ = scope.spawn(move || {
                    *result = call.call();
                    Ok(())
                });
            }
            Ok(())
        })
    })?;
    Ok(results)
}
