//! The places that bytes come from and go to: the program's buffers, a file, a pipe.
//!
//! A program's buffer may be bad. A write that faults is left to the kernel, which gives the true answer. A read that
//! faults fails with `EFAULT`, and leaves its bytes in the ring.

#![allow(unsafe_code)] // It copies between the program's pointers and the ring.

use core::slice;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use libc::{MSG_CMSG_CLOEXEC, MSG_CTRUNC, MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, cmsghdr, iovec};
use rustix::fd::{AsRawFd, BorrowedFd};
use tollfree_shm::bulk::Stores;
use tollfree_shm::mapping::Mapping;
use tollfree_shm::window::Window;
use tollfree_sys::arch::{self, syscall};
use tollfree_sys::events::OUT;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, probe, unix};

/// A longer write is published in pieces, so that the reader copies one while the writer copies the next. A shorter
/// one is never split, so concurrent writers interleave no more finely than they do in the kernel.
pub(crate) const PIECE: usize = 64 << 10;

/// The most that one call moves, as in the kernel.
pub const MOST_BYTES: usize = 0x7fff_f000;

/// Where a read puts bytes.
pub trait Sink {
    /// How many it can take.
    fn size(&self) -> usize;

    /// Takes bytes from the ring, to lie `at` that offset. They must fit. Returns how many it took.
    fn put(&mut self, at: usize, from: Window<'_>) -> Result<usize>;

    /// Takes up to `size` bytes from the kernel without waiting, to lie `at` that offset. Returns how many.
    fn receive(&mut self, kernel: &impl Kernel, socket: RawFd, at: usize, size: usize, peek: bool) -> Result<usize>;

    /// If bytes that it takes cannot be taken back: how many it is sure to take now.
    #[inline(always)]
    fn room_for_good(&self) -> Option<Result<usize>> {
        None
    }

    /// How much of such a stretch one `receive` can fill.
    fn batch_size(&self, _at: usize, size: usize) -> usize {
        size
    }

    /// Whether the read must end here, as it does after descriptors arrive.
    fn is_complete(&self) -> bool {
        false
    }

    /// Makes it ignore the control data that comes with the kernel's bytes.
    fn drop_kernel_control(&mut self) {}

    /// Takes a control message, as the kernel would have laid it out.
    fn put_control(&mut self, _level: i32, _kind: i32, _data: &[u8]) {}
}

/// Where a write gets bytes.
pub trait Source {
    /// How many it offers.
    fn size(&self) -> usize;

    /// Fills `to` with the bytes `at` an offset, which must be on offer. Returns how many it copied, or `None` if only
    /// the kernel can send them.
    fn get(&self, at: usize, to: Window<'_>, stores: Stores) -> Option<usize>;
}

/// The program's buffers.
#[derive(Clone, Copy, Debug)]
pub struct Vectors<'a> {
    parts: &'a [iovec],
    size: usize,
}

impl Vectors<'_> {
    /// Returns `None` for a list that the kernel would refuse.
    ///
    /// # Safety
    ///
    /// A list that is readable must stay so for as long as the result is used. It must not change meanwhile, or lie in a
    /// buffer that is written.
    #[inline]
    pub unsafe fn new(parts: *const iovec, count: usize) -> Option<Self> {
        // SAFETY: the caller answers for the list.
        let vectors = unsafe { Self::with_nulls(parts, count) }?;
        vectors.parts.iter().all(|part| !probe::is_wild(part.iov_base) || part.iov_len == 0).then_some(vectors)
    }

    /// Like [`new`](Self::new), but a buffer may be null, so the result must not be used as a [`Source`].
    #[inline]
    unsafe fn with_nulls(parts: *const iovec, count: usize) -> Option<Self> {
        let parts = match count {
            0 => &[],
            // SAFETY: the caller answers for the list.
            1..=1024 if probe::is_readable(parts, count) => unsafe { slice::from_raw_parts(parts, count) },
            _ => return None,
        };
        let add = |sum: isize, part: &iovec| {
            if probe::is_outside(part.iov_base) { None } else { sum.checked_add_unsigned(part.iov_len) }
        };
        Some(Self { parts, size: (parts.iter().try_fold(0, add)? as usize).min(MOST_BYTES) })
    }

    /// The pieces that hold `size` bytes, starting `at` an offset.
    #[inline]
    fn pieces(&self, mut at: usize, mut size: usize) -> impl Iterator<Item = iovec> {
        self.parts.iter().filter_map(move |part| {
            let skipped = at.min(part.iov_len);
            let taken = (part.iov_len - skipped).min(size);
            (at, size) = (at - skipped, size - taken);
            (taken > 0).then(|| iovec { iov_base: part.iov_base.wrapping_byte_add(skipped), iov_len: taken })
        })
    }

    /// Describes as much of a stretch as fits in `room`. Returns the entries used, and the bytes in them.
    pub fn describe(&self, at: usize, size: usize, room: &mut [iovec]) -> (usize, usize) {
        room.iter_mut().zip(self.pieces(at, size)).fold((0, 0), |(used, bytes), (entry, piece)| {
            *entry = piece;
            (used + 1, bytes + piece.iov_len)
        })
    }
}

/// How many pieces go to the kernel at once, when a call is split.
const BATCH: usize = 64;
/// Room for [`Vectors::describe`].
pub const EMPTY_BATCH: [iovec; BATCH] = [iovec { iov_base: core::ptr::null_mut(), iov_len: 0 }; BATCH];

impl Source for Vectors<'_> {
    #[inline]
    fn size(&self) -> usize {
        self.size
    }

    #[inline]
    fn get(&self, at: usize, to: Window<'_>, stores: Stores) -> Option<usize> {
        let mut place = to.as_ptr();
        for piece in self.pieces(at, to.size()) {
            // SAFETY: `new`'s caller answers for the piece, and the pieces together are no longer than the window.
            if !unsafe { stores.copy(piece.iov_base.cast(), place, piece.iov_len) } {
                return None;
            }
            place = place.wrapping_add(piece.iov_len);
        }
        Some(to.size())
    }
}

/// One buffer of the program's, which another of its threads may be writing.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(*const u8, usize);

impl Bytes {
    /// # Safety
    ///
    /// The program must lend `size` bytes at `start`, for as long as the result is used.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, size: usize) -> Self {
        Self(start, size)
    }
}

impl Source for Bytes {
    #[inline(always)]
    fn size(&self) -> usize {
        self.1
    }

    #[inline(always)]
    fn get(&self, at: usize, to: Window<'_>, stores: Stores) -> Option<usize> {
        let size = to.size().min(self.1.checked_sub(at)?);
        // SAFETY: `new`'s caller answers for the bytes, and the size is within both.
        unsafe { stores.copy(self.0.wrapping_add(at), to.as_ptr(), size) }.then_some(size)
    }
}

/// The program's buffers, with what `recvmsg` adds to them.
#[derive(Debug)]
pub struct Message<'a> {
    vectors: Vectors<'a>,
    flags: i32,
    control: (*mut u8, usize),
    /// How many bytes of control data have arrived.
    pub control_length: usize,
    /// Whether control data was dropped for want of room.
    pub control_truncated: bool,
    /// Whether the kernel's control data is ignored, so that the caller must [add its own](crate::Connection::report_remaining).
    pub drops_kernel_control: bool,
}

impl Message<'_> {
    /// Returns `None` for a list that the kernel would refuse. A buffer may be bad: the kernel finds that out only once
    /// it has bytes for it. `MSG_TRUNC` among the flags means that bytes are to be discarded, which only TCP does.
    ///
    /// # Safety
    ///
    /// As for [`Vectors::new`]. The program must lend the control buffer for writing, and the others too unless
    /// `MSG_TRUNC` is set.
    #[inline]
    pub unsafe fn new(parts: *const iovec, count: usize, flags: i32, control: (*mut u8, usize)) -> Option<Self> {
        // SAFETY: the caller answers for the list, and it is used only as a sink.
        let (vectors, flags) = (unsafe { Vectors::with_nulls(parts, count) }?, flags & (MSG_TRUNC | MSG_CMSG_CLOEXEC));
        Some(Self { vectors, flags, control, control_length: 0, control_truncated: false, drops_kernel_control: false })
    }
}

impl Sink for Message<'_> {
    #[inline]
    fn size(&self) -> usize {
        self.vectors.size
    }

    #[inline]
    fn put(&mut self, at: usize, from: Window<'_>) -> Result<usize> {
        if self.flags & MSG_TRUNC == 0 {
            let mut place = from.as_ptr();
            for piece in self.vectors.pieces(at, from.size()) {
                let to = piece.iov_base.cast();
                // SAFETY: `new`'s caller answers for the piece, and the pieces together are no longer than the window.
                if probe::is_wild(to) || !unsafe { arch::try_copy(place, to, piece.iov_len) } {
                    return Err(Errno::FAULT);
                }
                place = place.wrapping_add(piece.iov_len);
            }
        }
        Ok(from.size())
    }

    fn receive(&mut self, kernel: &impl Kernel, socket: RawFd, at: usize, size: usize, peek: bool) -> Result<usize> {
        let (mut batch, parts) = (EMPTY_BATCH, self.vectors.parts);
        // A peek cannot go on where another stopped, so it needs the whole list, which may not fit on a small stack.
        let memory = (peek && parts.len() > BATCH).then(|| Mapping::private(size_of_val(parts)).ok()).flatten();
        // SAFETY: the memory is this call's own, and zeros are empty vectors.
        let whole = memory.as_ref().map(|list| unsafe { slice::from_raw_parts_mut(list.as_ptr().cast(), parts.len()) });
        let batch = whole.unwrap_or(&mut batch);
        let (used, _) = self.vectors.describe(at, size, batch);
        let mut message = unix::message(batch.as_ptr(), used);
        // A peek may pass over the same bytes twice, but their control data is delivered once.
        let first = !self.is_complete() && !self.drops_kernel_control;
        if first {
            (message.msg_control, message.msg_controllen) = (self.control.0.cast(), self.control.1);
        }
        let flags = (self.flags | MSG_DONTWAIT | if peek { MSG_PEEK } else { 0 }) as usize;
        // SAFETY: `new`'s caller answers for the buffers.
        let count = unsafe { kernel.syscall(libc::SYS_recvmsg, [socket as usize, &raw mut message as usize, flags])? };
        if first {
            self.control_length = message.msg_controllen;
            self.control_truncated = message.msg_flags & MSG_CTRUNC != 0;
        }
        Ok(count)
    }

    fn batch_size(&self, at: usize, size: usize) -> usize {
        self.vectors.pieces(at, size).take(BATCH).map(|piece| piece.iov_len).sum()
    }

    #[inline]
    fn is_complete(&self) -> bool {
        self.control_length > 0 || self.control_truncated
    }

    fn drop_kernel_control(&mut self) {
        self.drops_kernel_control = true;
    }

    #[cold]
    fn put_control(&mut self, level: i32, kind: i32, data: &[u8]) {
        const HEADER: usize = size_of::<cmsghdr>();
        let (to, room) = if self.control.0.is_null() { (self.control.0, 0) } else { self.control };
        let length = room.min(HEADER + data.len());
        self.control_truncated = length < HEADER + data.len();
        // SAFETY: `new`'s caller answers for the control buffer. The kernel, too, passes over a bad one in silence.
        if room >= HEADER && unsafe { probe::is_writable(to, length) } {
            // SAFETY: `new`'s caller answers for the control buffer, and `length` is within it.
            unsafe {
                to.cast::<cmsghdr>().write_unaligned(cmsghdr { cmsg_len: length, cmsg_level: level, cmsg_type: kind });
                to.add(HEADER).copy_from_nonoverlapping(data.as_ptr(), length - HEADER);
            }
            self.control_length = room.min(length.next_multiple_of(align_of::<cmsghdr>()));
        }
    }
}

/// A stretch of a file, for `sendfile`.
#[derive(Clone, Copy, Debug)]
pub struct FileRange {
    /// The file.
    pub file: RawFd,
    /// Where the stretch starts.
    pub offset: usize,
    /// Its length, which may reach past the end of the file.
    pub size: usize,
}

impl Source for FileRange {
    fn size(&self) -> usize {
        self.size
    }

    fn get(&self, at: usize, to: Window<'_>, stores: Stores) -> Option<usize> {
        // The kernel makes only cached stores. Nobody waits for this buffer, so it cannot deadlock, even after `fork`.
        static mut STAGE: [u8; PIECE] = [0; PIECE];
        static IS_TAKEN: AtomicBool = AtomicBool::new(false);
        // Acquire and release: they pair with each other, as a lock's do.
        let is_staged = stores == Stores::Streaming && to.size() <= PIECE && !IS_TAKEN.swap(true, Acquire);
        let first = if is_staged { (&raw mut STAGE).cast() } else { to.as_ptr() };
        let arguments = [self.file as usize, first as usize, to.size(), self.offset.wrapping_add(at)];
        // SAFETY: the kernel fills at most the window's size, and the stage is large enough and this call's own.
        let count = unsafe { syscall(libc::SYS_pread64, arguments) }.ok();
        if is_staged {
            // SAFETY: as above. Neither the stage nor the ring can fault.
            let _ = unsafe { stores.copy(first, to.as_ptr(), count.unwrap_or(0)) };
            IS_TAKEN.store(false, Release);
        }
        count
    }
}

/// A pipe, for `splice`. When it is full, the read fails with `AGAIN`.
#[derive(Clone, Copy, Debug)]
pub struct Pipe<'a> {
    /// Its writing end.
    pub pipe: BorrowedFd<'a>,
    /// The most to move.
    pub size: usize,
}

impl Sink for Pipe<'_> {
    fn size(&self) -> usize {
        self.size
    }

    fn room_for_good(&self) -> Option<Result<usize>> {
        Some(match Linux.poll([(self.pipe.as_raw_fd(), OUT)], 0) {
            [0] => Err(Errno::AGAIN),
            // A pipe that polls as writable takes this many without blocking.
            [OUT] => Ok(libc::PIPE_BUF),
            // It has no reader. A write gives that error, with its signal.
            _ => rustix::io::write(self.pipe, &[0]).and(Err(Errno::PIPE)),
        })
    }

    fn put(&mut self, _: usize, from: Window<'_>) -> Result<usize> {
        // SAFETY: the kernel only reads the window.
        unsafe { syscall(libc::SYS_write, [self.pipe.as_raw_fd() as usize, from.as_ptr() as usize, from.size()]) }
    }

    fn receive(&mut self, kernel: &impl Kernel, socket: RawFd, _: usize, size: usize, _: bool) -> Result<usize> {
        // `splice` waits for an empty socket whatever its flags say, so it is called only for one that is not.
        if kernel.recv(socket, &mut [0], MSG_PEEK)? == 0 {
            return Ok(0);
        }
        let arguments = [socket as usize, 0, self.pipe.as_raw_fd() as usize, 0, size, libc::SPLICE_F_NONBLOCK as usize];
        // SAFETY: no argument is a pointer.
        unsafe { kernel.syscall(libc::SYS_splice, arguments) }
    }
}

/// An `iovec` for one buffer.
#[inline(always)]
pub fn vector(start: *const u8, size: usize) -> iovec {
    iovec { iov_base: start.cast_mut().cast(), iov_len: size }
}
