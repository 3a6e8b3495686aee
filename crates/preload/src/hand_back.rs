//! Giving sockets back to the kernel before something that the wrappers cannot see gets hold of them.

use std::os::fd::{AsFd, RawFd};

use rustix::io::{FdFlags, Result, fcntl_getfd};
use tollfree_mem::clock::{self, Nanos};
use tollfree_observe::Reason;
use tollfree_socket::phase::Phase;
use tollfree_socket::{MOMENT, sys};

use crate::conn::{Conn, Held};
use crate::family::Kin;
use crate::table::{self, Entry};
use crate::thread::{self, section};
use crate::{fork, process};

/// Hands back whatever a number names. It fails only if unread bytes can be neither recalled nor relayed.
pub fn one(fd: RawFd, reason: Reason) -> Result<()> {
    if table::is_vacant(fd) || thread::current().is_inside() {
        return Ok(());
    }
    section(|_| several(std::iter::once(fd), reason))
}

/// Hands back everything in the table whose number is `chosen`.
pub fn all(reason: Reason, chosen: impl Fn(RawFd) -> bool + Clone) -> Result<()> {
    if thread::current().is_inside() {
        return Ok(());
    }
    let visible = table::scan(0).filter(|(_, entry)| !matches!(entry, Entry::Hidden(_))).map(|(fd, _)| fd);
    section(|_| several(visible.filter(|&fd| chosen(fd)), reason))
}

fn survives_exec(fd: RawFd) -> bool {
    fcntl_getfd(sys::borrow(fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
}

/// Call this before this process gets a new image.
pub fn before_exec() -> Result<()> {
    all(Reason::Escaped, survives_exec).map(|()| fork::depart(false))
}

/// Call this before `vfork` or a spawn. The child sees to its sockets. It may have closed those of an epoll set by then.
pub fn before_vfork() -> Result<()> {
    all(Reason::Escaped, |fd| matches!(table::get(fd), Entry::Set(_)) && survives_exec(fd))?;
    thread::current().vforked.set(process::is_active());
    Ok(())
}

/// Asks every peer before waiting for any, so that the wait does not grow with their number. Call it in a section.
pub fn several(numbers: impl Iterator<Item = RawFd> + Clone, reason: Reason) -> Result<()> {
    for fd in numbers.clone() {
        with_socket(fd, |held| held.stream().begin_hand_back(reason));
    }
    let deadline = clock::now() + MOMENT;
    numbers.map(|fd| finish(fd, deadline)).fold(Ok(()), Result::and)
}

fn finish(fd: RawFd, deadline: Nanos) -> Result<()> {
    match table::get(fd) {
        Entry::Set(set) if thread::current().is_vfork_child() => set.expose_in_vfork_child(fd),
        Entry::Set(set) => set.expose(),
        _ => with_socket(fd, |held| held.stream().finish_hand_back(deadline).and_then(|()| held.catch_up()))
            .unwrap_or(Ok(())),
    }
}

/// Runs `body` on the connection that a number names. In a `vfork` child, the table may be wrong about that.
fn with_socket<T>(fd: RawFd, body: impl FnOnce(&mut Held) -> T) -> Option<T> {
    let mut held = Conn::lock_number(fd)?;
    if let Some(kin) = held.kin {
        kin.begin_changing();
        kin.adopt(&mut held);
    }
    if !thread::current().is_vfork_child() {
        return Some(body(&mut held));
    }
    if held.stream().phase() != Phase::Counting && !held.stream().is_socket(fd) {
        return None;
    }
    let parents = std::mem::replace(&mut held.holder.socket, fd);
    let result = body(&mut held);
    held.holder.socket = parents;
    held.stream().describe();
    Some(result)
}

/// Puts the relay's substitute in place of each of this process's copies of the socket.
#[cold]
pub fn substitute(held: &mut Held) -> Result<()> {
    let substitute = held.stream().substitute()?;
    for fd in table::numbers_of(Entry::Conn(held.conn())).chain([held.holder.socket]) {
        if held.stream().is_socket(fd) {
            sys::exchange(fd, substitute.as_fd())?;
        }
    }
    held.substituted = !thread::current().is_vfork_child();
    if held.substituted {
        held.kin.as_mut().map(Kin::depart);
    }
    held.holder.news = true;
    Ok(())
}
