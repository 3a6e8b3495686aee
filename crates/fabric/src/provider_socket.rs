//! Keeps the provider's TCP sockets from the program's children.
//!
//! A child that held one would hide this process's death, and keep its port taken. libfabric neither marks its sockets
//! nor shows them, so they are found by their addresses.

#![allow(unsafe_code)] // It borrows descriptors by their numbers.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{SocketType, getpeername, getsockname, sockopt};
use tollfree_sys::clock::{MILLI, Nanos};

use crate::hooks::Hooks;

/// One of the provider's sockets, which children do not inherit until this is dropped.
pub struct ProviderSocket {
    socket: BorrowedFd<'static>,
    _guard: Box<dyn Send>,
}

impl ProviderSocket {
    /// How long ago the kernel last received data on the socket.
    pub fn since_last_data(&self) -> Option<Nanos> {
        // SAFETY: zeros are a valid `tcp_info`, and the kernel writes at most `size` bytes of it.
        unsafe {
            let (mut info, mut size) = (std::mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as u32);
            let (socket, place) = (self.socket.as_raw_fd(), (&raw mut info).cast());
            let is_known = libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut size) == 0;
            is_known.then(|| Nanos::from(info.tcpi_last_data_recv) * MILLI)
        }
    }
}

/// Finds the provider's socket with these ends, and keeps it from children. ///
/// # Safety
///
/// These must be the ends of one of the provider's sockets, which stays open until the result is dropped.
pub unsafe fn find_socket(hooks: Hooks, near: SocketAddr, far: Option<SocketAddr>) -> Option<ProviderSocket> {
    let numbers =
        fs::read_dir("/proc/self/fd").ok()?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    // SAFETY: a descriptor is only asked for its addresses, which harms nobody whose it may be by now. The one that
    // has these is the provider's, and the caller keeps that open.
    let mut sockets = numbers.map(|number| unsafe { BorrowedFd::borrow_raw(number) });
    let socket = sockets.find(|socket| {
        getsockname(socket).is_ok_and(|name| name.try_into() == Ok(near))
            && getpeername(socket).ok().flatten().and_then(|name| name.try_into().ok()) == far
            && sockopt::socket_type(socket) == Ok(SocketType::STREAM)
    })?;
    fcntl_setfd(socket, FdFlags::CLOEXEC)
        .ok()
        .map(|()| ProviderSocket { socket, _guard: (hooks.close_on_fork)(socket) })
}
