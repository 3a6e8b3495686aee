//! What the sockets that move data share: their time-outs, and the methods of a stream.
//!
//! io_uring ignores the kernel's time-outs, so they are kept here. They are taken from the kernel when a socket is
//! adopted, and given back when it is converted to something else.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::net::sockopt::{self, Timeout};
use tollfree_fiber::sync::Mutex;
use tollfree_runtime::fs::{File, descriptor_of};
use tollfree_runtime::io as calls;

use super::mapped::Mapped;

/// How much of a file a promoted stream copies in one call.
const FILE_PART: usize = 64 << 10;

/// A socket's time-outs in nanoseconds, or zero for none, and its turn to send a file. Its clones share them.
#[derive(Clone, Default)]
pub struct Timeouts(Arc<([AtomicU64; 2], Mutex<()>)>);

impl Timeouts {
    pub fn taken_from(socket: impl AsFd) -> Self {
        let timeouts = Self::default();
        for direction in [Timeout::Recv, Timeout::Send] {
            // What is not a socket has none, and its first call will say so.
            let _ = timeouts.set(direction, sockopt::socket_timeout(&socket, direction).unwrap_or(None));
        }
        timeouts
    }

    pub fn give_to<S: AsFd>(&self, socket: S) -> S {
        for direction in [Timeout::Recv, Timeout::Send] {
            let _ = sockopt::set_socket_timeout(&socket, direction, self.get(direction));
        }
        socket
    }

    #[inline]
    fn cell(&self, direction: Timeout) -> &AtomicU64 {
        &self.0.0[usize::from(direction == Timeout::Send)]
    }

    #[inline]
    pub fn get(&self, direction: Timeout) -> Option<Duration> {
        // Relaxed, here and in `set`: the value orders nothing.
        Some(self.cell(direction).load(Ordering::Relaxed)).filter(|&nanos| nanos > 0).map(Duration::from_nanos)
    }

    pub fn set(&self, direction: Timeout, timeout: Option<Duration>) -> io::Result<()> {
        if timeout == Some(Duration::ZERO) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a time-out cannot be zero"));
        }
        let nanos = timeout.map_or(0, |timeout| timeout.as_nanos().try_into().unwrap_or(u64::MAX));
        self.cell(direction).store(nanos, Ordering::Relaxed);
        Ok(())
    }

    /// When a read that starts now gives up.
    #[inline]
    pub fn read(&self) -> Option<Instant> {
        self.get(Timeout::Recv).and_then(|timeout| Instant::now().checked_add(timeout))
    }

    /// When a write that starts now gives up.
    #[inline]
    pub fn write(&self) -> Option<Instant> {
        self.get(Timeout::Send).and_then(|timeout| Instant::now().checked_add(timeout))
    }
}

/// A stream's `send_file`.
pub fn send_file<S: AsFd + Into<OwnedFd>>(
    (socket, timeouts): (&Mapped<S>, &Timeouts),
    file: &File,
    offset: u64,
    length: usize,
) -> io::Result<usize> {
    let until = timeouts.write();
    if socket.is_promoted() {
        let mut part = vec![0; length.min(FILE_PART)];
        let count = file.read_at(&mut part, offset)?;
        return if count == 0 { Ok(0) } else { socket.write(&[IoSlice::new(&part[..count])], until) };
    }
    socket.write_through_kernel(|| {
        loop {
            let turn = timeouts.0.1.lock();
            let sent = calls::try_send_file(socket.fd(), descriptor_of(file), offset, length);
            drop(turn);
            let is_full = sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
            if !is_full || !calls::wait_writable(socket.fd(), until)? {
                return sent;
            }
        }
    })
}

/// Implements what goes with the fields `std` and `timeouts`.
macro_rules! socket {
    ($type:ident, $std:ty) => {
        impl $type {
            fn new(std: Mapped<$std>) -> Self {
                Self { std, timeouts: Timeouts::default() }
            }

            /// Another handle to the same socket.
            pub fn try_clone(&self) -> io::Result<Self> {
                Ok(Self { std: self.std.try_clone()?, timeouts: self.timeouts.clone() })
            }

            /// Makes each read fail with `WouldBlock` after waiting for this long. It cannot be zero.
            pub fn set_read_timeout(&self, timeout: Option<std::time::Duration>) -> io::Result<()> {
                self.timeouts.set(rustix::net::sockopt::Timeout::Recv, timeout)
            }

            /// Makes each write fail with `WouldBlock` after waiting for this long. It cannot be zero.
            pub fn set_write_timeout(&self, timeout: Option<std::time::Duration>) -> io::Result<()> {
                self.timeouts.set(rustix::net::sockopt::Timeout::Send, timeout)
            }

            /// The time-out of reads.
            pub fn read_timeout(&self) -> io::Result<Option<std::time::Duration>> {
                Ok(self.timeouts.get(rustix::net::sockopt::Timeout::Recv))
            }

            /// The time-out of writes.
            pub fn write_timeout(&self) -> io::Result<Option<std::time::Duration>> {
                Ok(self.timeouts.get(rustix::net::sockopt::Timeout::Send))
            }

            /// Takes the socket's pending error.
            pub fn take_error(&self) -> io::Result<Option<io::Error>> {
                self.std.take_error()
            }

            /// Sets `SO_SNDBUF`, which the kernel doubles.
            pub fn set_send_buffer_size(&self, size: usize) -> io::Result<()> {
                self.std.set_send_buffer_size(size)
            }

            /// `SO_SNDBUF`.
            pub fn send_buffer_size(&self) -> io::Result<usize> {
                Ok(rustix::net::sockopt::socket_send_buffer_size(self.std.fd())?)
            }

            /// Sets `SO_RCVBUF`, which the kernel doubles.
            pub fn set_recv_buffer_size(&self, size: usize) -> io::Result<()> {
                Ok(rustix::net::sockopt::set_socket_recv_buffer_size(self.std.fd(), size)?)
            }

            /// `SO_RCVBUF`.
            pub fn recv_buffer_size(&self) -> io::Result<usize> {
                Ok(rustix::net::sockopt::socket_recv_buffer_size(self.std.fd())?)
            }
        }

        tollfree_runtime::source!(
            for &$type => (),
            |it| it.std.is_readable(false).is_ok_and(|is_readable| is_readable).then_some(()),
            |it| it.std.is_readable(true).map(drop)
        );

        impl From<$std> for $type {
            fn from(std: $std) -> Self {
                Self { timeouts: Timeouts::taken_from(&std), std: Mapped::adopted(std) }
            }
        }

        impl From<$type> for $std {
            fn from(socket: $type) -> Self {
                socket.timeouts.give_to(socket.std.into_inner())
            }
        }

        crate::descriptor::owns_descriptor!($type, $std, std);
    };
}

/// Implements `peek`, `Read` and `Write` for a stream.
macro_rules! stream {
    ($type:ident) => {
        impl $type {
            /// Receives without removing the data from the socket.
            pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
                self.std.read(buffer, rustix::net::RecvFlags::PEEK, self.timeouts.read())
            }

            /// Sends up to `length` bytes of a file from `offset`, and returns their number, which is 0 at the file's end.
            ///
            /// The kernel sends them with no copy, and a promoted stream copies them to its ring. The file's position stays.
            pub fn send_file(
                &self,
                file: &tollfree_runtime::fs::File,
                offset: u64,
                length: usize,
            ) -> io::Result<usize> {
                super::socket::send_file((&self.std, &self.timeouts), file, offset, length)
            }
        }

        impl io::Read for &$type {
            #[inline]
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                let flags = rustix::net::RecvFlags::empty();
                self.std.read(buffer, flags, self.timeouts.read())
            }

            fn read_vectored(&mut self, buffers: &mut [io::IoSliceMut<'_>]) -> io::Result<usize> {
                // As with `readv`, and unlike `recvmsg`, no room means no wait.
                if buffers.iter().all(|buffer| buffer.is_empty()) {
                    return Ok(0);
                }
                self.std.read_vectored(buffers, self.timeouts.read())
            }
        }

        impl io::Write for &$type {
            #[inline]
            fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
                self.std.write(&[io::IoSlice::new(buffer)], self.timeouts.write())
            }

            fn write_vectored(&mut self, buffers: &[io::IoSlice<'_>]) -> io::Result<usize> {
                self.std.write(buffers, self.timeouts.write())
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }

        crate::descriptor::reads_and_writes_by_reference!($type);
    };
}

/// Implements what goes with the field `std` of a listener.
macro_rules! listener {
    ($type:ident, $std:ty, $stream:ty) => {
        tollfree_runtime::source!(
            for &$type => io::Result<($stream, SocketAddr)>,
            |it| Some(calls::try_accept(it.std.as_fd())?.and_then($type::welcome)),
            |it| calls::await_connection(it.std.as_fd())
        );

        impl $type {
            /// Waits for a connection.
            pub fn accept(&self) -> io::Result<($stream, SocketAddr)> {
                calls::accept(self.std.as_fd()).and_then(Self::welcome)
            }

            /// Accepts connections without end.
            pub fn incoming(&self) -> impl Iterator<Item = io::Result<$stream>> + '_ {
                std::iter::repeat_with(|| self.accept().map(|(stream, _)| stream))
            }

            /// Another handle to the same socket.
            pub fn try_clone(&self) -> io::Result<Self> {
                Ok(Self { std: self.std.try_clone()? })
            }

            /// Takes the socket's pending error.
            pub fn take_error(&self) -> io::Result<Option<io::Error>> {
                self.std.take_error()
            }
        }

        /// Makes the socket non-blocking, as a listener here always is.
        impl From<$std> for $type {
            fn from(std: $std) -> Self {
                // This fails only for what is not a socket, and `accept` will say so.
                let _ = std.set_nonblocking(true);
                super::mapped::publish();
                Self { std }
            }
        }

        /// The socket stays non-blocking, because clones may still be in use.
        impl From<$type> for $std {
            fn from(listener: $type) -> Self {
                listener.std
            }
        }

        crate::descriptor::owns_descriptor!($type, $std, std);
    };
}

pub(super) use {listener, socket, stream};
