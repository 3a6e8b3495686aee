//! A socket that speaks the promotion protocol itself, if it is a stream that this crate connected or accepted.
//!
//! [`stream`] holds what a stream's handles share, and [`transfer`] reads and writes it. Such a socket is made by raw
//! system calls, so the preloaded library never learns of it, and it has one owner even under `tollfree run`.

mod stream;
mod tap;
mod transfer;

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::net::{RecvFlags, sockopt};
use tollfree_runtime::deferred_closes;
use tollfree_runtime::io::{self as calls, Control};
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
pub struct Mapped<S: Into<OwnedFd>> {
    number: Option<Number>,
    /// `None` only once it is on its way out.
    socket: Option<S>,
    connection: Option<Arc<Stream>>,
    /// It is a connection whose number nobody else knows, so its close can wait for a batch. Relaxed: it orders nothing.
    is_private: AtomicBool,
}

/// The rings are sealed, the socket is closed, and only then is the doorbell.
impl<S: Into<OwnedFd>> Drop for Mapped<S> {
    fn drop(&mut self) {
        self.number = None;
        let was_promoted = self.connection.as_ref().is_some_and(|connection| connection.was_promoted());
        if let Some(socket) = self.socket.take().filter(|_| *self.is_private.get_mut() && !was_promoted) {
            tollfree_runtime::close_connection(socket.into().into());
        }
    }
}

/// One of a connection's descriptors.
struct Number(Arc<Stream>, RawFd);

impl Drop for Number {
    fn drop(&mut self) {
        self.0.drop_number(self.1);
    }
}

impl<S: AsFd + Into<OwnedFd>> Mapped<S> {
    /// A socket that stays in the kernel.
    pub fn plain(socket: S) -> Self {
        Self::with(socket, None)
    }

    /// A stream that has carried nothing yet.
    #[allow(unsafe_code)] // The stream knows its socket by number.
    pub fn fresh(socket: S, role: Role) -> Self {
        // SAFETY: the socket is this value's own, and `Number` is dropped before it.
        let connection = promotion::is_allowed().then(|| unsafe { Stream::new(socket.as_fd().as_raw_fd(), role) });
        stream::watch_forks();
        deferred_closes::note_number(socket.as_fd().as_raw_fd());
        let mut fresh = Self::with(socket, connection);
        *fresh.is_private.get_mut() = true;
        fresh
    }

    /// A socket whose past is unknown, so that it must stay in the kernel. It may have been the preloaded library's.
    pub fn adopted(socket: S) -> Self {
        tollfree_runtime::redirect::take_over(socket.as_fd());
        Self::plain(socket)
    }

    fn with(socket: S, connection: Option<Arc<Stream>>) -> Self {
        let number = connection.clone().map(|connection| Number(connection, socket.as_fd().as_raw_fd()));
        Self { number, socket: Some(socket), connection, is_private: AtomicBool::new(false) }
    }

    /// The descriptor, for this crate's own calls.
    #[inline]
    pub fn fd(&self) -> BorrowedFd<'_> {
        S::as_fd(self)
    }

    pub fn try_clone(&self) -> io::Result<Self>
    where
        S: From<OwnedFd>,
    {
        let copy = || rustix::io::fcntl_dupfd_cloexec(self.fd(), 3);
        let copy = self.connection.as_ref().map_or_else(copy, |connection| connection.add_number(copy))?;
        Ok(Self::with(copy.into(), self.connection.clone()))
    }

    /// Hands the connection over to the kernel, for good.
    pub fn into_inner(mut self) -> S {
        if let Some((connection, _)) = self.active() {
            stream::hand_over(&[connection], tollfree_observe::Reason::Escaped);
        }
        self.socket.take().expect("it is here until it is dropped")
    }

    /// The connection, unless the kernel has it for good.
    #[inline]
    fn active(&self) -> Option<transfer::Target<'_>> {
        Some((self.connection.as_ref().filter(|connection| !connection.is_final())?, self.fd()))
    }

    #[inline]
    pub fn read(&self, buffer: &mut [u8], flags: RecvFlags, until: Option<Instant>) -> io::Result<usize> {
        let direct = |buffers: &mut [IoSliceMut<'_>]| calls::recv(self.fd(), &mut buffers[0], flags, until);
        let buffers = &mut [IoSliceMut::new(buffer)];
        let target = self.active();
        let result = match target {
            Some(target) => transfer::read(target, buffers, flags.bits() as i32, until, direct),
            None => direct(buffers),
        };
        if flags.contains(RecvFlags::PEEK) { result } else { tap::show(&**self, target, false, buffers, result) }
    }

    pub fn read_vectored(&self, buffers: &mut [IoSliceMut<'_>], until: Option<Instant>) -> io::Result<usize> {
        let direct = |buffers: &mut [IoSliceMut<'_>]| calls::recv_vectored(self.fd(), buffers, until);
        let target = self.active();
        let result = match target {
            Some(target) => transfer::read(target, buffers, 0, until, direct),
            None => direct(buffers),
        };
        tap::show(&**self, target, false, buffers, result)
    }

    #[inline]
    pub fn write(&self, buffers: &[IoSlice<'_>], until: Option<Instant>) -> io::Result<usize> {
        let direct = || match buffers {
            [buffer] => calls::send(self.fd(), buffer, until),
            _ => calls::send_vectored(self.fd(), buffers, until),
        };
        let target = self.active();
        let result = match target {
            Some(target) => transfer::write(target, buffers, until, direct),
            None => direct(),
        };
        tap::show(&**self, target, true, buffers, result)
    }

    /// Whether a read would return at once. If `may_wait`, this waits until it would. It takes nothing.
    pub fn is_readable(&self, may_wait: bool) -> io::Result<bool> {
        let in_kernel = || match may_wait {
            true => calls::wait_for_any_kind(self.fd(), PollFlags::IN, None),
            false => Ok(calls::is_ready(self.fd(), PollFlags::IN)),
        };
        self.active().map_or_else(in_kernel, |target| transfer::is_readable(target, may_wait, in_kernel))
    }

    pub fn read_with_fds(&self, buffer: &mut [u8], until: Option<Instant>) -> io::Result<(usize, Vec<OwnedFd>)> {
        let mut control = Control::default();
        let target = self.active();
        let result = match target {
            Some(target) => transfer::read_with_control(target, buffer, &mut control, until),
            None => calls::recv_with_control(self.fd(), buffer, &mut control, until),
        };
        let count = tap::show(&**self, target, false, &[buffer], result)?;
        let is_truncated = control.is_truncated;
        #[allow(unsafe_code)] // The numbers are the kernel's.
        // SAFETY: the read has just filled it.
        let fds = unsafe { control.into_fds() };
        if is_truncated {
            let problem = format!("{count} bytes came with descriptors, and this process has no room for them all");
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, problem));
        }
        Ok((count, fds))
    }

    /// Makes a write that only the kernel can, in its place among the ring's.
    pub fn write_through_kernel(&self, direct: impl Fn() -> io::Result<usize>) -> io::Result<usize> {
        self.active().map_or_else(&direct, |target| transfer::write_through_kernel(target, &direct))
    }

    /// Whether its bytes may take a ring.
    pub fn is_promoted(&self) -> bool {
        self.active().is_some_and(|(stream, _)| stream.was_promoted())
    }

    pub fn set_send_buffer_size(&self, size: usize) -> io::Result<()> {
        let mut locked = self.active().map(|(stream, fd)| stream.lock(fd));
        // The kernel doubles what it is given.
        locked.iter_mut().for_each(|locked| locked.connection().before_send_buffer(size.saturating_mul(2)));
        sockopt::set_socket_send_buffer_size(self.fd(), size)?;
        locked.iter_mut().for_each(|locked| locked.connection().refresh_limit());
        Ok(())
    }

    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        let how = match how {
            Shutdown::Read => rustix::net::Shutdown::Read,
            Shutdown::Write => rustix::net::Shutdown::Write,
            Shutdown::Both => rustix::net::Shutdown::Both,
        };
        let mut locked = self.active().map(|(stream, fd)| stream.lock(fd));
        locked.iter_mut().for_each(|locked| locked.connection().before_shutdown(how as i32));
        Ok(rustix::net::shutdown(self.fd(), how)?)
    }

    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        let mut error = sockopt::socket_error(self.fd())?.err().map_or(0, |error| error.raw_os_error());
        if let Some((connection, fd)) = self.active() {
            error = connection.lock(fd).connection().take_error(error);
        }
        Ok((error != 0).then(|| io::Error::from_raw_os_error(error)))
    }
}

/// Whoever borrows the descriptor may use it in any way, so the connection goes back to the kernel first. It is promoted
/// afresh if it then stays busy, and nothing shows that the descriptor is used for more than options.
impl<S: AsFd + Into<OwnedFd>> AsFd for Mapped<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.is_private.store(false, Relaxed);
        if let Some((connection, _)) = self.active() {
            connection.lend();
        }
        self.fd()
    }
}

impl<S: AsFd + Into<OwnedFd>> AsRawFd for Mapped<S> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl<S: Into<OwnedFd>> Deref for Mapped<S> {
    type Target = S;

    #[inline]
    fn deref(&self) -> &S {
        self.socket.as_ref().expect("it is here until it is dropped")
    }
}

impl<S: fmt::Debug + Into<OwnedFd>> fmt::Debug for Mapped<S> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        S::fmt(self, out)
    }
}
