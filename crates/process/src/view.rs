//! What a number names for the caller, who may be a `vfork` child.
//!
//! Such a child shares its parent's table but not its descriptors. It may have closed some of those, and copied others to
//! new numbers. So its copies are noted beside the table, and a number is checked against the socket before it is used.

use core::cell::Cell;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::compiler_fence;

use tollfree_socket::Guard;
use tollfree_sys::signals::with_all_blocked;
use tollfree_sys::{Kernel, Linux, RawFd};

use crate::socket::slot::{Locked, Socket};
use crate::table::{self, Entry};
use crate::{lock, thread};

/// A number that a `vfork` child has overwritten, and the socket that it names now, if that is in the table.
#[derive(Clone, Copy, Default)]
struct Copy {
    fd: RawFd,
    inode: u32,
    socket: Option<&'static Socket>,
}

#[derive(Default)]
struct Copies {
    count: Cell<usize>,
    list: [Cell<Copy>; 8],
    /// The socket that the child has locked and given its own number, and its parent's number for that socket.
    displaced: Cell<Option<&'static Socket>>,
    parents_number: Cell<RawFd>,
    /// The child has cleared a close-on-exec flag, so its parent's no longer say what will cross.
    has_cleared_flag: Cell<bool>,
}

// SAFETY: `None` is all zeros where it takes a reference's place, and cells cannot be lent to another thread.
tollfree_sys::thread_block! {
    unsafe "tollfree_copies": fn block() -> Copies
}

fn copies() -> impl Iterator<Item = Copy> + Clone {
    let count = if thread::current().is_vfork_child() { block().count.get() } else { 0 };
    block().list[..count].iter().rev().map(Cell::get)
}

/// Call this before `vfork`.
pub fn forget_copies() {
    block().count.set(0);
    block().has_cleared_flag.set(false);
}

/// Call this in the parent afterwards. A child that was killed on the way may have left locks held.
pub fn clean_up() {
    // SAFETY: the child is gone, and it held the lock of a socket that is displaced. The number is what the parent had.
    unsafe {
        if let Some(socket) = block().displaced.take() {
            socket.repair(|locked| {
                locked.holder().set_socket(block().parents_number.get());
                give_back(locked, block().parents_number.get(), true);
            });
        }
        lock::release_signed();
    }
    if thread::current().is_critical() {
        thread::current().leave();
    }
}

/// Like [`thread::critical`]. A `vfork` child may have no handlers, so a signal could end it in its parent's memory.
pub fn critical<T>(body: impl FnOnce() -> T) -> T {
    if thread::current().is_vfork_child() {
        with_all_blocked(|| thread::critical(body))
    } else {
        thread::critical(body)
    }
}

/// Notes that a `vfork` child has copied a descriptor to a new number. Returns false if there is no room for that.
pub fn note_copy(old: RawFd, new: RawFd) -> bool {
    let socket = contains(old).then(|| critical(|| lock(old).map(|locked| locked.socket()))).flatten();
    if socket.is_none() && !table::contains(new) {
        return true;
    }
    let Some(place) = block().list.get(block().count.get()) else { return false };
    place.set(Copy { fd: new, socket, inode: Linux.inode(new) as u32 });
    block().count.update(|count| count + 1);
    true
}

/// Whether a number may name something in the table.
pub fn contains(fd: RawFd) -> bool {
    table::contains(fd) || copies().any(|copy| copy.fd == fd)
}

/// The program's numbers that may.
pub fn numbers() -> impl Iterator<Item = RawFd> + Clone {
    with_copies(table::scan(0))
}

/// Those that matter to an `exec`.
pub fn awake_numbers() -> impl Iterator<Item = RawFd> + Clone {
    let has_own_flags = thread::current().is_vfork_child() && block().has_cleared_flag.get();
    with_copies(table::scan_all(!has_own_flags))
}

fn with_copies(entries: impl Iterator<Item = (RawFd, Entry)> + Clone) -> impl Iterator<Item = RawFd> + Clone {
    let own = entries.filter(|(_, entry)| !entry.is_internal()).map(|(fd, _)| fd);
    own.filter(|&fd| copies().all(|copy| copy.fd != fd)).chain(copies().map(|copy| copy.fd))
}

/// Whether a socket may have several of those.
pub fn has_copies(locked: &Locked) -> bool {
    locked.has_copies() || copies().any(|copy| copy.socket.is_some_and(|socket| core::ptr::eq(socket, locked.socket())))
}

#[inline(never)]
fn lock(fd: RawFd) -> Option<Locked> {
    if !thread::current().is_vfork_child() {
        return Socket::lock_number(fd);
    }
    let status = Linux.stat(fd).ok().filter(|status| status.st_mode & libc::S_IFMT == libc::S_IFSOCK)?;
    let mut locked = match copies().find(|copy| copy.fd == fd) {
        Some(copy) => copy.socket.filter(|_| copy.inode == status.st_ino as u32)?.lock(),
        None => {
            let entry = table::get(fd);
            Some(entry.get::<Socket>()?.lock()).filter(|_| table::get(fd) == entry)?
        }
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
    block().parents_number.set(parents);
    // SeqCst, all: a kill is like a signal, and `clean_up` like its handler.
    compiler_fence(SeqCst);
    block().displaced.set(Some(locked.socket()));
    compiler_fence(SeqCst);
    // SAFETY: it is the child's own number for this socket.
    unsafe { locked.holder().set_socket(fd) };
    if !is_user {
        locked.take_turn();
    }
    let result = body(&mut locked);
    // SAFETY: it is what the parent had.
    unsafe { give_back(&mut locked, parents, !is_user) };
    compiler_fence(SeqCst);
    block().displaced.set(None);
    compiler_fence(SeqCst);
    Some(result)
}

/// Leaves a socket as the parent needs it. Any marks that the child has set are not the parent's.
///
/// # Safety
///
/// The number must be the parent's for this socket.
unsafe fn give_back(locked: &mut Locked, fd: RawFd, is_marked: bool) {
    if is_marked {
        locked.connection().unmark();
    }
    locked.connection().forget_announcement();
    // SAFETY: the caller answers for it.
    unsafe { locked.holder().set_socket(fd) };
    locked.connection().describe();
}

/// Call this when a number may no longer be closed by an `exec`.
pub fn note_inheritable(fd: RawFd) {
    block().has_cleared_flag.set(true);
    // Locking wakes it.
    thread::try_critical(|| Socket::lock_number(fd).map(drop));
}

/// Whether a number is open, and will be in a new image.
pub fn survives(fd: RawFd) -> bool {
    Linux.is_close_on_exec(fd) == Ok(false)
}
