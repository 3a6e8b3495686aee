//! What a number names for the caller, who may be a `vfork` child.
//!
//! Such a child shares its parent's table but not its descriptors. It may have closed some of those, and copied others to
//! new numbers. So its copies are noted beside the table, and a number is checked against the socket before it is used.

use core::cell::Cell;

use tollfree_socket::Guard;
use tollfree_sys::{Kernel, Linux, RawFd};

use crate::socket::slot::{Locked, Socket};
use crate::{table, thread};

/// One copy that a `vfork` child has made.
#[derive(Clone, Copy)]
struct Copy {
    fd: RawFd,
    socket: &'static Socket,
    inode: u64,
}

#[derive(Default)]
struct Copies {
    count: Cell<usize>,
    list: [Cell<Option<Copy>>; 8],
}

// SAFETY: `None` is all zeros where it takes a reference's place, and cells cannot be lent to another thread.
tollfree_sys::thread_block! {
    unsafe "tollfree_copies": fn block() -> Copies
}

fn copies() -> impl Iterator<Item = Copy> + Clone {
    let count = if thread::current().is_vfork_child() { block().count.get() } else { 0 };
    block().list[..count].iter().rev().filter_map(Cell::get)
}

/// Call this before `vfork`.
pub fn forget_copies() {
    block().count.set(0);
}

/// Notes that a `vfork` child has copied a socket to a new number. Returns false if there is no room for that.
pub fn note_copy(old: RawFd, new: RawFd) -> bool {
    let Some(socket) = thread::critical(|| lock(old).map(|locked| locked.socket())) else { return true };
    let Some(place) = block().list.get(block().count.get()) else { return false };
    place.set(Some(Copy { fd: new, socket, inode: Linux.inode(new) }));
    block().count.update(|count| count + 1);
    true
}

/// Whether a number may name something in the table.
pub fn contains(fd: RawFd) -> bool {
    table::contains(fd) || copies().any(|copy| copy.fd == fd)
}

/// The program's numbers that may.
pub fn numbers() -> impl Iterator<Item = RawFd> + Clone {
    let own = table::scan(0).filter(|(_, entry)| !entry.is_internal()).map(|(fd, _)| fd);
    own.filter(|&fd| copies().all(|copy| copy.fd != fd)).chain(copies().map(|copy| copy.fd))
}

/// Whether a socket may have several of those.
pub fn has_copies(locked: &Locked) -> bool {
    locked.has_copies() || copies().any(|copy| core::ptr::eq(copy.socket, locked.socket()))
}

fn lock(fd: RawFd) -> Option<Locked> {
    if !thread::current().is_vfork_child() {
        return Socket::lock_number(fd);
    }
    let status = Linux.stat(fd).ok().filter(|status| status.st_mode & libc::S_IFMT == libc::S_IFSOCK)?;
    let mut locked = match copies().find(|copy| copy.fd == fd) {
        Some(copy) => (copy.inode == status.st_ino).then(|| copy.socket.lock())?,
        None => Socket::lock_number(fd)?,
    };
    let is_same = locked.connection().has_inode(status.st_ino);
    (!locked.is_closed() && (is_same || locked.names().is_some())).then_some(locked)
}

/// Runs `body` on the socket that a number names, in the process's turn. Call it in a critical section.
pub fn with_socket<T>(fd: RawFd, body: impl FnOnce(&mut Locked) -> T) -> Option<T> {
    let mut locked = lock(fd)?;
    if !thread::current().is_vfork_child() {
        locked.take_turn();
        return Some(body(&mut locked));
    }
    let (parents, is_user) = (locked.holder().socket(), locked.holder().is_user());
    // SAFETY: it is the child's own number for this socket.
    unsafe { locked.holder().set_socket(fd) };
    if !is_user {
        locked.take_turn();
    }
    let result = body(&mut locked);
    if !is_user {
        // The mark is this child's, and not its parent's.
        locked.connection().unmark();
    }
    // SAFETY: it is what the parent had.
    unsafe { locked.holder().set_socket(parents) };
    locked.connection().describe();
    Some(result)
}
