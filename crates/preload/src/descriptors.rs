//! Keeping the table in step as the program opens, copies and closes descriptors.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::{Errno, Result, fcntl_getfd};
use rustix::net::sockopt::socket_acceptconn;
use tollfree_mem::arch::syscall;
use tollfree_observe::Reason;
use tollfree_socket::sys;

use crate::conn::{Conn, Held};
use crate::epoll::Set;
use crate::table::{self, Entry};
use crate::thread::{self, section};
use crate::{counters, hand_back, hidden, process};

/// Whether a socket may have this number. The loader, libc's fatal errors and sanitizers write to standard error by
/// system calls of their own.
fn is_trackable(fd: RawFd) -> bool {
    (fd as usize) < table::SIZE && fd != libc::STDERR_FILENO
}

/// Whether a listener has a negative time-out. The sockets that it accepts inherit that, and the kernel does not show it.
/// Relaxed: the program orders its own calls on the listener.
static LISTENER_TIMED_OUT: AtomicBool = AtomicBool::new(false);

/// Notes that a socket has been given a negative time-out.
pub fn note_negative_timeout(fd: RawFd) {
    if process::is_active() && socket_acceptconn(sys::borrow(fd)) == Ok(true) {
        LISTENER_TIMED_OUT.store(true, Relaxed);
    }
}

/// What a new descriptor is.
#[derive(Clone, Copy)]
pub enum Kind {
    Socket { accepted: bool },
    Epoll,
    Other,
}

/// Enters a descriptor that the kernel has just returned as its lowest free number.
#[inline]
pub fn opened(fd: RawFd, kind: Kind) {
    hidden::keep_reserve(fd);
    enter_new(fd, kind);
}

#[inline]
fn enter_new(fd: RawFd, kind: Kind) {
    if (!matches!(kind, Kind::Other) || !table::is_vacant(fd)) && fd >= 0 && thread::current().may_use_table() {
        section(|_| {
            let entry = match kind {
                _ if matches!(kind, Kind::Other) || !is_trackable(fd) || !process::may_track() => None,
                Kind::Socket { accepted: true } if LISTENER_TIMED_OUT.load(Relaxed) => None,
                Kind::Socket { accepted } => Conn::new(fd, accepted).map(Entry::Conn),
                Kind::Epoll => Set::new(fd).map(Entry::Set),
                Kind::Other => None,
            };
            enter(fd, entry.unwrap_or(Entry::Vacant));
        });
    }
}

fn enter(fd: RawFd, entry: Entry) {
    // An old entry means that the number was closed behind the wrappers' backs.
    match table::replace(fd, entry) {
        Entry::Conn(conn) => {
            let mut held = conn.lock();
            drop_number(&mut held, fd, false);
        }
        Entry::Set(set) => set.drop_number(fd),
        Entry::Vacant | Entry::Hidden(_) => {}
    }
}

/// Takes a number out of the table, and runs `close`, which must close it.
pub fn closing<T>(fd: RawFd, close: impl FnOnce() -> T) -> T {
    if let Entry::Conn(conn) = table::get(fd)
        && section(|_| conn.lock().strands_a_seat(fd))
    {
        let _ = hand_back::one(fd, Reason::Nested);
    }
    section(|_| match table::get(fd) {
        Entry::Conn(_) | Entry::Set(_) => match table::replace(fd, Entry::Vacant) {
            Entry::Conn(conn) => {
                let mut held = conn.lock();
                // As a visitor, this call keeps the bell open until the socket is closed.
                held.visitors += 1;
                drop_number(&mut held, fd, true);
                drop(held);
                let result = close();
                conn.lock().visitors -= 1;
                result
            }
            Entry::Set(set) => {
                set.drop_number(fd);
                close()
            }
            _ => close(),
        },
        _ => close(),
    })
}

fn drop_number(held: &mut Held, fd: RawFd, is_open: bool) {
    held.numbers = held.numbers.saturating_sub(1);
    held.holder.news = true;
    if held.slept_on & 1 << (fd % 64) != 0 {
        // `ppoll` looks its numbers up again at each wake-up, so a sleeper must come back for another.
        held.stream().hang_up(Reason::Closing);
    }
    if held.numbers > 0 {
        if let Some(other) = table::numbers_of(Entry::Conn(held.conn())).next().filter(|_| held.holder.socket == fd) {
            held.holder.socket = other;
        }
        return;
    }
    held.holder.socket = if is_open { fd } else { CLOSED };
    if is_open && held.guests > 0 {
        // The kernel keeps a socket open for the calls that are blocked on it.
        if let Some(copy) = hidden::copy(sys::borrow(fd), Some(held.conn())) {
            held.holder.socket = copy;
            return;
        }
        held.stream().hang_up(Reason::Closing);
    }
    held.let_go();
    held.holder.socket = CLOSED;
}

/// A number that is never open, on which late calls fail with `EBADF`.
const CLOSED: RawFd = RawFd::MAX;

/// Closes a number that is in the table.
pub fn close(fd: RawFd) -> Result<usize> {
    if table::is_hidden(fd) {
        return Err(Errno::BADF);
    }
    // SAFETY: the program asked for it.
    let close = || unsafe { syscall(libc::SYS_close, [fd as usize]) };
    if thread::current().may_use_table() { closing(fd, close) } else { close() }
}

/// Closes a range of numbers but for the hidden ones, through `close_run`.
pub fn close_range(first: u32, last: u32, mut close_run: impl FnMut(u32, u32) -> Result<usize>) -> Result<usize> {
    let mut next = first;
    for (fd, entry) in table::scan(first as usize).take_while(|&(fd, _)| fd as u32 <= last) {
        if !matches!(entry, Entry::Hidden(_)) {
            let _ = close(fd);
        }
    }
    for (fd, _) in table::scan(first as usize).take_while(|&(fd, _)| fd as u32 <= last) {
        if next < fd as u32 {
            close_run(next, fd as u32 - 1)?;
        }
        next = fd as u32 + 1;
    }
    if next <= last { close_run(next, last) } else { Ok(0) }
}

/// Runs `copy`, which copies `old` to the lowest free number from some minimum, and enters the result.
pub fn duplicate(old: RawFd, mut copy: impl FnMut() -> Result<usize>) -> Result<usize> {
    prepare_to_copy(old, false)?;
    let new = hidden::giving_way(&mut copy)? as RawFd;
    hidden::keep_reserve(new);
    copied(old, new);
    if !is_trackable(new) && !table::is_vacant(old) {
        // The copy got a number that cannot be watched. It is made again once the socket is the kernel's.
        // SAFETY: the program has not seen this descriptor.
        let _ = unsafe { syscall(libc::SYS_close, [new as usize]) };
        hand_back::one(old, Reason::Escaped)?;
        return copy();
    }
    Ok(new as usize)
}

/// Runs `copy`, which copies `old` to the number `new`, and enters the result.
pub fn duplicate_to(old: RawFd, new: RawFd, copy: impl FnOnce() -> Result<usize>) -> Result<usize> {
    if !is_open(old) {
        return Err(Errno::BADF);
    }
    if old == new || thread::current().is_inside() {
        return copy();
    }
    prepare_to_copy(old, !is_trackable(new))?;
    if thread::current().is_vfork_child() {
        return copy();
    }
    if table::is_hidden(new) && !hidden::give_up(new) {
        return Err(Errno::BUSY);
    }
    let result = closing(new, copy)?;
    copied(old, new);
    Ok(result)
}

fn prepare_to_copy(old: RawFd, escapes: bool) -> Result<()> {
    match table::get(old) {
        Entry::Hidden(_) => Err(Errno::BADF),
        _ if escapes || thread::current().is_vfork_child() => hand_back::one(old, Reason::Escaped),
        _ => Ok(()),
    }
}

fn copied(old: RawFd, new: RawFd) {
    if !is_trackable(new) || table::is_vacant(old) {
        return enter_new(new, Kind::Other);
    }
    if thread::current().may_use_table() {
        section(|_| {
            let entry = table::get(old);
            if let Some(mut held) = Conn::lock_number(old) {
                held.numbers += 1;
                drop(held);
                enter(new, entry);
            } else if matches!(entry, Entry::Set(set) if set.add_number(old)) {
                enter(new, entry);
            }
        });
    }
}

/// Takes a socket out of the table without closing it.
pub fn forget(fd: RawFd) {
    if matches!(table::get(fd), Entry::Conn(_)) && thread::current().may_use_table() {
        closing(fd, || ());
    }
}

/// Notes that a socket has become a listener.
pub fn listening(fd: RawFd) {
    let has_timed_out = |mut held: Held| held.stream().modes().timeouts.contains(&0);
    if thread::current().may_use_table() && section(|_| Conn::lock_number(fd).is_some_and(has_timed_out)) {
        note_negative_timeout(fd);
    }
    forget(fd);
    if thread::current().may_use_table() {
        section(|_| counters::publish());
    }
}

/// Whether the program has a descriptor of this number.
pub fn is_open(fd: RawFd) -> bool {
    !table::is_hidden(fd) && fd >= 0 && fcntl_getfd(sys::borrow(fd)).is_ok()
}
