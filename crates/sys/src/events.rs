//! Readiness bits. `poll` and epoll give them the same values.

/// There is something to read.
pub const IN: u32 = libc::EPOLLIN as u32;
/// There is urgent data.
pub const PRI: u32 = libc::EPOLLPRI as u32;
/// There is room to write.
pub const OUT: u32 = libc::EPOLLOUT as u32;
/// An error is pending.
pub const ERR: u32 = libc::EPOLLERR as u32;
/// Both directions have ended.
pub const HUP: u32 = libc::EPOLLHUP as u32;
/// The descriptor is not open.
pub const NVAL: u32 = libc::POLLNVAL as u32;
/// The incoming direction has ended.
pub const RDHUP: u32 = libc::EPOLLRDHUP as u32;

/// What a socket reports when it is readable.
pub const READABLE: u32 = IN | libc::EPOLLRDNORM as u32;
/// What a TCP socket reports when it is writable.
pub const WRITABLE: u32 = OUT | libc::EPOLLWRNORM as u32;
/// What a Unix socket reports as well.
pub const WRBAND: u32 = libc::EPOLLWRBAND as u32;
/// What is reported whether or not it was asked for.
pub const ALWAYS: u32 = ERR | HUP;
/// Every bit that a socket reports.
pub const ALL: u32 = READABLE | WRITABLE | WRBAND | PRI | RDHUP | ALWAYS;

/// An entry for `poll`.
#[inline]
pub fn entry(fd: i32, events: u32) -> libc::pollfd {
    libc::pollfd { fd, events: events as i16, revents: 0 }
}

/// The events that an entry asks for.
#[inline]
pub fn requested(entry: &libc::pollfd) -> u32 {
    u32::from(entry.events as u16)
}

/// The events that `poll` has reported in an entry.
#[inline]
pub fn returned(entry: &libc::pollfd) -> u32 {
    u32::from(entry.revents as u16)
}
