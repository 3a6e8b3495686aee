//! The places that bytes come from and go to: the program's buffers, a file, a pipe.

#![allow(unsafe_code)] // It copies between the program's pointers and the ring.

use std::os::fd::{BorrowedFd, RawFd};
use std::slice;
use std::sync::Mutex;

use libc::{MSG_CMSG_CLOEXEC, MSG_CTRUNC, MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, cmsghdr, iovec};
use rustix::io::{Errno, Result};
use tollfree_mem::arch::syscall;
use tollfree_mem::bulk::Stores;
use tollfree_mem::region::Region;

use crate::sys;
use crate::write::PIECE;

/// The most that one call moves, as in the kernel.
pub const MOST_BYTES: usize = 0x7fff_f000;

/// Where a read puts bytes.
pub trait Sink {
    /// How many it can take.
    fn size(&self) -> usize;

    /// Takes bytes from the ring, to lie `at` that offset. Returns how many.
    ///
    /// # Safety
    ///
    /// `from` must be readable for `size` bytes, which must fit.
    unsafe fn put(&mut self, at: usize, from: *const u8, size: usize) -> Result<usize>;

    /// Takes up to `size` bytes from the kernel without waiting, to lie `at` that offset. Returns how many.
    fn receive(&mut self, socket: BorrowedFd<'_>, at: usize, size: usize, peek: bool) -> Result<usize>;

    /// How much of such a stretch one `receive` can fill.
    fn window_size(&self, _at: usize, size: usize) -> usize {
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

    /// Copies the bytes `at` an offset to the ring. Returns how many, or `None` if only the kernel can send them.
    ///
    /// # Safety
    ///
    /// `to` must be writable for `size` bytes, which must be on offer.
    unsafe fn get(&self, at: usize, to: *mut u8, size: usize, stores: Stores) -> Option<usize>;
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
    /// The list, and the buffers in it, must be valid for what they are used for. The list must not change meanwhile,
    /// or lie in a buffer that is written.
    #[inline]
    pub unsafe fn new(parts: *const iovec, count: usize) -> Option<Self> {
        // SAFETY: the caller answers for the list.
        let vectors = unsafe { Self::for_message(parts, count) }?;
        vectors.parts.iter().all(|part| !part.iov_base.is_null() || part.iov_len == 0).then_some(vectors)
    }

    /// Like [`new`](Self::new), but a buffer may be null. The kernel finds that out only once it has bytes for it.
    ///
    /// # Safety
    ///
    /// As for `new`. The result must not be used as a [`Source`].
    #[inline]
    pub unsafe fn for_message(parts: *const iovec, count: usize) -> Option<Self> {
        let parts = match count {
            0 => &[],
            // SAFETY: the caller answers for the list.
            1..=1024 if !parts.is_null() => unsafe { slice::from_raw_parts(parts, count) },
            _ => return None,
        };
        let add = |sum: isize, part: &iovec| sum.checked_add_unsigned(part.iov_len);
        Some(Self { parts, size: (parts.iter().try_fold(0, add)? as usize).min(MOST_BYTES) })
    }

    /// The pieces that hold `size` bytes, starting `at` an offset.
    #[inline]
    pub fn window(&self, mut at: usize, mut size: usize) -> impl Iterator<Item = iovec> {
        self.parts.iter().filter_map(move |part| {
            let skipped = at.min(part.iov_len);
            let taken = (part.iov_len - skipped).min(size);
            (at, size) = (at - skipped, size - taken);
            (taken > 0).then(|| iovec { iov_base: part.iov_base.wrapping_byte_add(skipped), iov_len: taken })
        })
    }

    /// Describes as much of a window as fits in `room`. Returns the entries used, and the bytes in them.
    pub fn describe(&self, at: usize, size: usize, room: &mut [iovec]) -> (usize, usize) {
        room.iter_mut().zip(self.window(at, size)).fold((0, 0), |(used, bytes), (entry, piece)| {
            *entry = piece;
            (used + 1, bytes + piece.iov_len)
        })
    }
}

/// How many pieces go to the kernel at once, when a call is split.
pub const WINDOW: usize = 64;
/// Room for [`Vectors::describe`].
pub const EMPTY_WINDOW: [iovec; WINDOW] = [iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; WINDOW];

impl Source for Vectors<'_> {
    #[inline]
    fn size(&self) -> usize {
        self.size
    }

    #[inline]
    unsafe fn get(&self, at: usize, mut to: *mut u8, size: usize, stores: Stores) -> Option<usize> {
        for piece in self.window(at, size) {
            // SAFETY: `new`'s caller answers for the piece, and this one for `to`.
            unsafe {
                stores.copy(piece.iov_base.cast(), to, piece.iov_len);
                to = to.add(piece.iov_len);
            }
        }
        Some(size)
    }
}

/// One buffer of the program's.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(*const u8, usize);

impl Bytes {
    /// # Safety
    ///
    /// `start` must be readable for `size` bytes.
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
    unsafe fn get(&self, at: usize, to: *mut u8, size: usize, stores: Stores) -> Option<usize> {
        // SAFETY: `new`'s caller answers for the bytes, and this one for `to`.
        unsafe { stores.copy(self.0.add(at), to, size) };
        Some(size)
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
    /// Whether the kernel's control data is ignored, so that the caller must [add its own](crate::Stream::report_remaining).
    pub drops_kernel_control: bool,
}

impl<'a> Message<'a> {
    /// `MSG_TRUNC` among the flags means that bytes are to be discarded, which only TCP does.
    ///
    /// # Safety
    ///
    /// The control buffer must be writable, and so must the vectors unless `MSG_TRUNC` is set.
    #[inline]
    pub unsafe fn new(vectors: Vectors<'a>, flags: i32, control: (*mut u8, usize)) -> Self {
        let flags = flags & (MSG_TRUNC | MSG_CMSG_CLOEXEC);
        Self { vectors, flags, control, control_length: 0, control_truncated: false, drops_kernel_control: false }
    }
}

impl Sink for Message<'_> {
    #[inline]
    fn size(&self) -> usize {
        self.vectors.size
    }

    #[inline]
    unsafe fn put(&mut self, at: usize, mut from: *const u8, size: usize) -> Result<usize> {
        if self.flags & MSG_TRUNC == 0 {
            for piece in self.vectors.window(at, size) {
                if piece.iov_base.is_null() {
                    return Err(Errno::FAULT);
                }
                // SAFETY: `new`'s caller answers for the piece, and this one for `from`. A peer that writes meanwhile
                // changes only which bytes the program gets: nothing here depends on them.
                unsafe {
                    from.copy_to_nonoverlapping(piece.iov_base.cast(), piece.iov_len);
                    from = from.add(piece.iov_len);
                }
            }
        }
        Ok(size)
    }

    fn receive(&mut self, socket: BorrowedFd<'_>, at: usize, size: usize, peek: bool) -> Result<usize> {
        let (mut window, mut message) = (EMPTY_WINDOW, sys::empty_message());
        // A peek cannot go on where another stopped, so it needs the whole list, which may not fit on a small stack.
        let (parts, bytes) = (self.vectors.parts.len(), size_of_val(self.vectors.parts));
        let memory = (peek && parts > WINDOW).then(|| Region::private(bytes).ok()).flatten();
        // SAFETY: the memory is this call's own, and zeros are empty vectors.
        let whole = memory.as_ref().map(|memory| unsafe { slice::from_raw_parts_mut(memory.as_ptr().cast(), parts) });
        let window = whole.unwrap_or(&mut window);
        message.msg_iovlen = self.vectors.describe(at, size, window).0;
        message.msg_iov = window.as_mut_ptr();
        // A peek may pass over the same bytes twice, but their control data is delivered once.
        let first = !self.is_complete() && !self.drops_kernel_control;
        if first {
            (message.msg_control, message.msg_controllen) = (self.control.0.cast(), self.control.1);
        }
        let flags = self.flags | MSG_DONTWAIT | if peek { MSG_PEEK } else { 0 };
        // SAFETY: `new`'s caller answers for the buffers.
        let count =
            unsafe { syscall(libc::SYS_recvmsg, [sys::number(socket), &raw mut message as usize, flags as usize])? };
        if first {
            self.control_length = message.msg_controllen;
            self.control_truncated = message.msg_flags & MSG_CTRUNC != 0;
        }
        Ok(count)
    }

    fn window_size(&self, at: usize, size: usize) -> usize {
        self.vectors.window(at, size).take(WINDOW).map(|piece| piece.iov_len).sum()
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
        if room >= HEADER {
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

    unsafe fn get(&self, at: usize, to: *mut u8, size: usize, stores: Stores) -> Option<usize> {
        // The kernel makes only cached stores. Nobody waits for this buffer, so it cannot deadlock, even after `fork`.
        static STAGE: Mutex<[u8; PIECE]> = Mutex::new([0; PIECE]);
        let mut stage = (stores == Stores::Streaming && size <= PIECE).then(|| STAGE.try_lock().ok()).flatten();
        let first = stage.as_mut().map_or(to, |stage| stage.as_mut_ptr());
        // SAFETY: the caller answers for `to`, the stage is large enough, and the kernel fills at most `size` bytes.
        unsafe {
            let count =
                syscall(libc::SYS_pread64, [self.file as usize, first as usize, size, self.offset + at]).ok()?;
            if stage.is_some() {
                stores.copy(first, to, count);
            }
            Some(count)
        }
    }
}

/// A pipe, for `splice`. When it is full, the read fails with `AGAIN`.
#[derive(Clone, Copy, Debug)]
pub struct Pipe {
    /// Its writing end.
    pub pipe: RawFd,
    /// The most to move.
    pub size: usize,
}

impl Sink for Pipe {
    fn size(&self) -> usize {
        self.size
    }

    unsafe fn put(&mut self, _: usize, from: *const u8, size: usize) -> Result<usize> {
        let mut done = 0;
        // A pipe that polls as writable takes `PIPE_BUF` bytes without blocking.
        while done < size && sys::poll([(self.pipe, libc::POLLOUT as u32)], 0) != [0] {
            let piece = (size - done).min(libc::PIPE_BUF);
            // SAFETY: the caller answers for `from`.
            match unsafe { syscall(libc::SYS_write, [self.pipe as usize, from as usize + done, piece]) } {
                Ok(count) => done += count,
                Err(error) if done == 0 => return Err(error),
                Err(_) => break,
            }
        }
        if done > 0 { Ok(done) } else { Err(Errno::AGAIN) }
    }

    fn receive(&mut self, socket: BorrowedFd<'_>, _: usize, size: usize, _: bool) -> Result<usize> {
        // `splice` waits for an empty socket whatever its flags say, so it is called only for one that is not.
        if rustix::net::recv(socket, &mut [0], rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT)?.0 == 0
        {
            return Ok(0);
        }
        let arguments = [sys::number(socket), 0, self.pipe as usize, 0, size, libc::SPLICE_F_NONBLOCK as usize];
        // SAFETY: no argument is a pointer.
        unsafe { syscall(libc::SYS_splice, arguments) }
    }
}
