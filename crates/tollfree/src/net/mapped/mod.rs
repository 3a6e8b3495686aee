//! A socket that speaks the promotion protocol itself, if it is a stream that this crate connected or accepted.
//!
//! [`stream`] holds what a stream's handles share, and [`transfer`] reads and writes it. Such a socket is made by raw
//! system calls, so the preloaded library never learns of it, and it has one owner even under `tollfree run`.

mod stream;
mod transfer;

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::net::RecvFlags;
use tollfree_runtime::io as calls;
use tollfree_socket::{Guard, Role};

use self::stream::Stream;
use super::promotion;

/// Makes the page of counters, if streams may be promoted.
pub fn publish() {
    if promotion::is_allowed() {
        stream::publish();
    }
}

/// A socket of the standard library's, which it dereferences to for whatever moves no bytes.
///
/// The fields are dropped in order: the rings are sealed, the socket is closed, and only then is the doorbell.
pub struct Mapped<S> {
    _number: Option<Number>,
    socket: S,
    connection: Option<Arc<Stream>>,
}

/// One of a connection's descriptors.
struct Number(Arc<Stream>, RawFd);

impl Drop for Number {
    fn drop(&mut self) {
        self.0.drop_number(self.1);
    }
}

impl<S: AsFd> Mapped<S> {
    /// A socket that stays in the kernel.
    pub fn plain(socket: S) -> Self {
        Self { _number: None, socket, connection: None }
    }

    /// A stream that has carried nothing yet.
    #[allow(unsafe_code)] // The stream knows its socket by number.
    pub fn fresh(socket: S, role: Role) -> Self {
        // SAFETY: the socket is this value's own, and `Number` is dropped before it.
        let connection = promotion::is_allowed().then(|| unsafe { Stream::new(socket.as_fd().as_raw_fd(), role) });
        Self::with(socket, connection)
    }

    /// A socket whose past is unknown, so that it must stay in the kernel. It may have been the preloaded library's.
    pub fn adopted(socket: S) -> Self {
        tollfree_runtime::redirect::take_over(socket.as_fd());
        Self::plain(socket)
    }

    fn with(socket: S, connection: Option<Arc<Stream>>) -> Self {
        let _number = connection.clone().map(|connection| Number(connection, socket.as_fd().as_raw_fd()));
        Self { _number, socket, connection }
    }

    pub fn try_clone(&self) -> io::Result<Self>
    where
        S: From<OwnedFd>,
    {
        let copy = || rustix::io::fcntl_dupfd_cloexec(&self.socket, 3);
        let copy = self.connection.as_ref().map_or_else(copy, |connection| connection.add_number(copy))?;
        Ok(Self::with(copy.into(), self.connection.clone()))
    }

    /// Hands the connection over to the kernel, for good.
    pub fn into_inner(self) -> S {
        if let Some((connection, _)) = self.active() {
            stream::hand_over(&[connection], tollfree_observe::Reason::Escaped);
        }
        self.socket
    }

    /// The connection, unless the kernel has it for good.
    #[inline]
    fn active(&self) -> Option<transfer::Target<'_>> {
        Some((self.connection.as_ref().filter(|connection| !connection.is_final())?, self.socket.as_fd()))
    }

    #[inline]
    pub fn read(&self, buffer: &mut [u8], flags: RecvFlags, until: Option<Instant>) -> io::Result<usize> {
        let direct = |buffers: &mut [IoSliceMut<'_>]| calls::recv(self.socket.as_fd(), &mut buffers[0], flags, until);
        let buffers = &mut [IoSliceMut::new(buffer)];
        match self.active() {
            Some(target) => transfer::read(target, buffers, flags.bits() as i32, until, direct),
            None => direct(buffers),
        }
    }

    pub fn read_vectored(&self, buffers: &mut [IoSliceMut<'_>], until: Option<Instant>) -> io::Result<usize> {
        let direct = |buffers: &mut [IoSliceMut<'_>]| calls::recv_vectored(self.socket.as_fd(), buffers, until);
        match self.active() {
            Some(target) => transfer::read(target, buffers, 0, until, direct),
            None => direct(buffers),
        }
    }

    #[inline]
    pub fn write(&self, buffers: &[IoSlice<'_>], until: Option<Instant>) -> io::Result<usize> {
        let direct = || match buffers {
            [buffer] => calls::send(self.socket.as_fd(), buffer, until),
            _ => calls::send_vectored(self.socket.as_fd(), buffers, until),
        };
        match self.active() {
            Some(target) => transfer::write(target, buffers, until, direct),
            None => direct(),
        }
    }

    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        let how = match how {
            Shutdown::Read => rustix::net::Shutdown::Read,
            Shutdown::Write => rustix::net::Shutdown::Write,
            Shutdown::Both => rustix::net::Shutdown::Both,
        };
        let mut locked = self.active().map(|(stream, fd)| stream.lock(fd));
        locked.iter_mut().for_each(|locked| locked.connection().before_shutdown(how as i32));
        Ok(rustix::net::shutdown(&self.socket, how)?)
    }

    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        let mut error = rustix::net::sockopt::socket_error(&self.socket)?.err().map_or(0, |error| error.raw_os_error());
        if let Some((connection, fd)) = self.active() {
            error = connection.lock(fd).connection().take_error(error);
        }
        Ok((error != 0).then(|| io::Error::from_raw_os_error(error)))
    }
}

/// Whoever borrows the descriptor may use it in any way, so the connection goes back to the kernel first. It is promoted
/// afresh if it then stays busy, and nothing shows that the descriptor is used for more than options.
impl<S: AsFd> AsFd for Mapped<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        if let Some((connection, _)) = self.active() {
            connection.lend();
        }
        self.socket.as_fd()
    }
}

impl<S: AsFd> AsRawFd for Mapped<S> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl<S> Deref for Mapped<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.socket
    }
}

impl<S: fmt::Debug> fmt::Debug for Mapped<S> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.fmt(out)
    }
}
