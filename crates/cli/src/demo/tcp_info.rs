//! The kernel's own count of what a TCP connection carried.

#![allow(unsafe_code)] // Neither std nor rustix reads `TCP_INFO`.

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::{io, mem};

/// The bytes that crossed the kernel, both ways together.
pub(super) fn bytes_carried(socket: &TcpStream) -> io::Result<u64> {
    // SAFETY: `tcp_info` holds only integers.
    let mut info: libc::tcp_info = unsafe { mem::zeroed() };
    let (into, mut length) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `info`.
    if unsafe { libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut length) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // A connection's first bytes always cross the kernel, so zero means no counters: they came with Linux 4.1.
    match info.tcpi_bytes_acked + info.tcpi_bytes_received {
        0 => Err(io::Error::other("this kernel does not count a connection's bytes in TCP_INFO")),
        bytes => Ok(bytes),
    }
}
