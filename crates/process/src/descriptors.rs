//! Keeping the table in step as the program opens, copies and closes descriptors. Internal ones give way to the program's.

use core::ffi::c_int;
use core::mem::ManuallyDrop;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use tollfree_observe::Reason;
use tollfree_socket::doorbell::Doorbell;
use tollfree_socket::marks::Marks;
use tollfree_socket::{Guard, InFlight, Role};
use tollfree_sys::clock::{self, MICRO, MILLI};
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, fd};

use crate::epoll::set::Set;
use crate::io::{Direct, with_connection};
use crate::socket::slot::{Locked, SOCKETS, Socket};
use crate::table::{self, Entry};
use crate::{counters, doorbells, handover, internal_fds, platform, sandbox, thread, view};

/// Whether a listener has a negative time-out. The sockets that it accepts inherit that, and the kernel does not show it.
/// Relaxed: the program orders its own calls on the listener.
static LISTENER_TIMED_OUT: AtomicBool = AtomicBool::new(false);

pub(crate) fn stop_tracking_accepted() {
    LISTENER_TIMED_OUT.store(true, Relaxed);
}

/// Whether a socket may have this number. The loader, libc's fatal errors and sanitizers write to standard error by
/// system calls of their own.
pub(crate) fn is_trackable(fd: RawFd) -> bool {
    fd != libc::STDERR_FILENO && table::reserve(fd)
}

/// What a new descriptor is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opened {
    /// A stream socket.
    Socket(Role),
    /// An epoll set.
    Epoll,
    /// Anything else.
    Other,
}

impl Opened {
    /// What `accept` gives.
    pub const ACCEPTED: Self = Self::Socket(Role::Server);

    /// What `socket` and `socketpair` give for these arguments.
    pub fn socket(family: c_int, kind: c_int) -> Self {
        let is_stream = kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) == libc::SOCK_STREAM;
        let is_known = matches!(family, libc::AF_INET | libc::AF_INET6 | libc::AF_UNIX);
        if is_stream && is_known { Self::Socket(Role::Client) } else { Self::Other }
    }
}

/// Any call that returns a new descriptor.
#[inline]
pub unsafe fn open(kind: Opened, direct: impl Direct) -> Result<usize> {
    // SAFETY: the program has just got it.
    giving_way(direct).inspect(|&fd| unsafe { opened(fd as RawFd, kind) })
}

/// Any call that writes two new descriptors to `pair`.
pub unsafe fn open_pair(kind: Opened, pair: *mut [RawFd; 2], direct: impl Direct) -> Result<usize> {
    // SAFETY: the kernel has just written them.
    giving_way(direct).inspect(|_| unsafe {
        for fd in pair.read() {
            opened(fd, kind);
            // A pair is often made to pass sockets over, before its far end has received anything.
            with_connection(fd, |connection| connection.show_launched());
        }
    })
}

/// # Safety
///
/// The kernel must just have given the program this number, as its lowest free one.
#[inline]
pub(crate) unsafe fn opened(fd: RawFd, kind: Opened) {
    keep_reserve(fd);
    if kind != Opened::Other || table::contains(fd) {
        thread::try_critical(|| {
            let entry = match kind {
                _ if kind == Opened::Other || !is_trackable(fd) || !sandbox::may_track() => None,
                Opened::Socket(Role::Server) if LISTENER_TIMED_OUT.load(Relaxed) => None,
                // SAFETY: the caller answers for it.
                Opened::Socket(role) => unsafe { Socket::new(fd, role) }.map(Entry::of),
                _ => Set::new(fd).map(Entry::of),
            };
            enter(fd, entry.unwrap_or(Entry::VACANT));
            Some(())
        });
    }
}

/// Enters a socket that has come from another process. Call it in a critical section.
///
/// # Safety
///
/// The number must be the program's.
pub(crate) unsafe fn enter_socket(fd: RawFd, role: Role) -> Option<Locked> {
    // SAFETY: the caller answers for it.
    enter(fd, Entry::of((sandbox::may_track() && table::reserve(fd)).then(|| unsafe { Socket::new(fd, role) })??));
    Socket::lock_number(fd)
}

fn enter(fd: RawFd, entry: Entry) {
    // An old entry means that the number was closed unseen.
    let old = table::replace(fd, entry);
    old.get::<Socket>().inspect(|socket| socket.lock().drop_number(fd, false));
    old.get::<Set>().inspect(|set| set.drop_number(fd));
}

/// Takes a number out of the table, and runs `close`, which must close it.
#[inline(always)]
fn closing<T>(fd: RawFd, close: impl FnOnce() -> T) -> T {
    let strands = |socket: &'static Socket| thread::critical(|| socket.lock().would_strand_registration(fd));
    if table::get(fd).get().is_some_and(strands) {
        let _ = handover::one(fd, Reason::Nested);
    }
    thread::critical(
        #[inline(always)]
        || {
            let is_programs = table::contains(fd) && !table::is_internal(fd);
            let old = if is_programs { table::replace(fd, Entry::VACANT) } else { Entry::VACANT };
            old.get::<Set>().inspect(|set| set.drop_number(fd));
            let Some(socket) = old.get::<Socket>() else { return close() };
            spare_twin(socket, fd);
            // While this call is in flight, the doorbell stays open.
            let (mut call, mut locked) = (InFlight::default(), socket.lock());
            call.count(&mut locked.connection());
            let is_kept = locked.has_copies() || locked.holder().has_waiters();
            let cover = is_kept.then(|| locked.connection().cover_mark()).flatten();
            locked.drop_number(fd, true);
            drop(locked);
            // Closing takes off the marks that another thread sets within a call. Only a last `close` can linger.
            let held = is_kept.then(|| socket.lock());
            let result = close();
            let mut locked = held.unwrap_or_else(|| socket.lock());
            cover.inspect(|&token| locked.connection().mark_again(token));
            if is_kept {
                locked.connection().forget_announcement();
                locked.connection().announce();
            }
            call.end(&mut locked.connection(), Ok(0));
            result
        },
    )
}

/// A socket that has come in a message may have another slot here, whose user's mark goes when this number is closed.
fn spare_twin(socket: &'static Socket, fd: RawFd) {
    let may_have_twin = |mut locked: Locked| locked.holder().came_in_message() && !locked.connection().is_only_holder();
    if may_have_twin(socket.lock()) {
        let is_marked = |mut locked: Locked| locked.holder().is_marked() && !core::ptr::eq(locked.socket(), socket);
        let inode = Linux.inode(fd);
        if view::numbers().any(|it| Socket::lock_number(it).is_some_and(is_marked) && Linux.inode(it) == inode) {
            Marks(&Linux, fd).pin_to_kernel();
        }
    }
}

/// Takes a socket out of the table without closing it.
pub(crate) fn forget(fd: RawFd) {
    if table::get(fd).get::<Socket>().is_some() && thread::current().may_use_table() {
        closing(fd, || ());
    }
}

/// Call this before closing the descriptors from `first` to `last`, so that no sibling fiber's queued call can reach a
/// successor, and none stays parked on them.
#[inline]
pub fn before_close(first: u32, last: u32) {
    if thread::current().has_fibers.get() && thread::current().may_use_table() {
        platform::get().inspect(|platform| (platform.before_close)(first, last));
    }
}

/// `close`. It makes the system call itself.
pub unsafe fn close(fd: RawFd) -> Result<usize> {
    if !thread::current().is_critical() {
        before_close(fd as u32, fd as u32);
        thread::current().invalidate_poll_cache();
    }
    if table::is_internal(fd) {
        // Without `close_range`, `closefrom` goes round until each number has really gone.
        let refused = &thread::current().highest_refused;
        if fd > refused.get() {
            refused.set(fd);
            return Err(Errno::BADF);
        } else if !thread::current().is_vfork_child() {
            return if give_up(fd) { Ok(0) } else { Err(Errno::BADF) };
        }
    }
    // SAFETY: the program has asked for it.
    let close = || unsafe { fd::close(fd) };
    if thread::current().may_use_table() { closing(fd, close) } else { close() }
}

/// `close_range` with no flags, which skips the internal descriptors. `kernel` closes one run of numbers.
pub unsafe fn close_range(first: u32, last: u32, kernel: impl Fn(u32, u32) -> Result<usize>) -> Result<usize> {
    before_close(first, last);
    let (tracked, mut next) = (|| table::scan(first as usize).take_while(|&(fd, _)| fd as u32 <= last), first);
    // SAFETY: the program has asked for it.
    tracked().filter(|(_, entry)| !entry.is_internal()).for_each(|(fd, _)| _ = unsafe { close(fd) });
    for (fd, _) in tracked() {
        if next < fd as u32 {
            kernel(next, fd as u32 - 1)?;
        }
        next = fd as u32 + 1;
    }
    if next <= last { kernel(next, last) } else { Ok(0) }
}

/// `dup`, or any other call that copies `old` to the lowest free number from some minimum.
pub unsafe fn dup(old: RawFd, direct: impl Direct) -> Result<usize> {
    prepare_to_copy(old, false)?;
    let new = giving_way(&direct)? as RawFd;
    keep_reserve(new);
    copied(old, new);
    if table::contains(old) && !is_trackable(new) {
        // The copy got a number that cannot be watched. It is made again once the socket is the kernel's.
        // SAFETY: the program has not seen this descriptor.
        let _ = unsafe { fd::close(new) };
        return handover::one(old, Reason::Escaped).and_then(|()| direct());
    }
    Ok(new as usize)
}

/// `dup2` and `dup3`.
pub unsafe fn dup3(old: RawFd, new: RawFd, direct: impl Direct) -> Result<usize> {
    // A call that is going to fail closes nothing.
    if table::is_internal(old) || Linux.is_close_on_exec(old).is_err() {
        return Err(Errno::BADF);
    }
    if old == new || thread::current().is_critical() {
        return direct();
    }
    before_close(new as u32, new as u32);
    prepare_to_copy(old, view::contains(old) && !is_trackable(new))?;
    if thread::current().is_vfork_child() {
        return direct().inspect(|_| copied(old, new));
    }
    if table::is_internal(new) && !give_up(new) {
        return Err(Errno::BUSY);
    }
    closing(new, direct).inspect(|_| copied(old, new))
}

fn prepare_to_copy(old: RawFd, escapes: bool) -> Result<()> {
    if table::is_internal(old) {
        return Err(Errno::BADF);
    }
    let is_set_in_child = thread::current().is_vfork_child() && table::get(old).get::<Set>().is_some();
    if escapes || is_set_in_child { handover::one(old, Reason::Escaped) } else { Ok(()) }
}

fn copied(old: RawFd, new: RawFd) {
    if !thread::current().is_vfork_child() {
        if thread::current().may_use_table() {
            thread::critical(|| enter_copy(old, new));
        }
    } else if !view::note_copy(old, new) && handover::several(&[old, new].into_iter(), Reason::Escaped).is_ok() {
        // The original may name a substitute now.
        // SAFETY: the program has asked for this copy.
        let _ = unsafe { fd::replace(new, &ManuallyDrop::new(Owned::from_raw(old))) };
    }
}

/// Enters a number as a copy of another. Call it in a critical section.
pub(crate) fn enter_copy(old: RawFd, new: RawFd) {
    let entry = if table::contains(old) && is_trackable(new) { table::get(old) } else { Entry::VACANT };
    let is_counted = match entry.get::<Set>() {
        Some(set) => set.add_number(old),
        None => entry != Entry::VACANT && Socket::lock_number(old).map(|mut locked| locked.add_number()).is_some(),
    };
    if is_counted || table::contains(new) {
        enter(new, if is_counted { entry } else { Entry::VACANT });
    }
}

/// Grows the kernel's table before the first thread starts. Once it is shared, growing it stalls the process for tens
/// of milliseconds.
pub fn grow_table_once() {
    static GROWN: AtomicBool = AtomicBool::new(false);
    // Relaxed: it orders nothing.
    if thread::current().may_use_table() && sandbox::may_track() && !GROWN.swap(true, Relaxed) {
        thread::critical(|| {
            let _no_fork = SOCKETS.lock();
            internal_fds::copy(internal_fds::open_any().ok()?.raw(), Entry::VACANT).map(internal_fds::close)
        });
    }
}

/// Gives up the internal descriptors that are too near a number which the program has just got.
#[inline]
fn keep_reserve(opened: RawFd) {
    if internal_fds::may_be_near(opened) && may_give_up() {
        internal_fds::near(opened).for_each(|fd| _ = give_up(fd));
    }
}

/// Runs a call that makes a descriptor, and again if it fails only because internal ones are in its way.
#[inline]
fn giving_way(direct: impl Direct) -> Result<usize> {
    loop {
        match direct() {
            Err(Errno::MFILE) if may_give_up() && internal_fds::below_limit().any(give_up) => {}
            outcome => return outcome,
        }
    }
}

fn may_give_up() -> bool {
    platform::is_active() && thread::current().may_use_table()
}

/// Closes an internal descriptor, which sends its connections to the kernel. Returns whether it did.
#[cold]
fn give_up(fd: RawFd) -> bool {
    thread::try_critical(|| {
        let entry = Some(table::get(fd)).filter(|entry| entry.is_internal())?;
        if let Some(socket) = entry.owner::<Socket>() {
            let mut locked = Some(socket.lock()).filter(|_| table::get(fd) == entry)?;
            if locked.holder().locker() == Some(fd) && locked.holder().is_shared() {
                locked.take_turn();
            }
            locked.connection().give_up_descriptor(fd);
        } else if let Some(doorbell) = doorbells::by_number(fd) {
            give_up_doorbell(doorbell);
        } else {
            counters::unpublish();
        }
        Some(())
    });
    !table::is_internal(fd)
}

fn give_up_doorbell(doorbell: &'static Doorbell) {
    let (fd, has_fibers) = (doorbell.fd(), thread::current().has_fibers.get());
    let has_it = |locked: &mut Locked| locked.holder().doorbell().is_some_and(|it| core::ptr::eq(it, doorbell));
    let is_own = doorbell.is_live();
    doorbell.note_hung_up();
    for mut locked in view::numbers().filter_map(Socket::lock_number) {
        if has_it(&mut locked) {
            locked.connection().drop_doorbell();
        }
    }
    if is_own {
        let _ = Linux.shutdown(fd, libc::SHUT_RDWR);
    }
    platform::get().filter(|_| has_fibers).inspect(|platform| (platform.before_close)(fd as u32, fd as u32));
    // A sleeper polls it by number, and closes it once it has woken. A sibling fiber cannot wake meanwhile.
    let deadline = clock::now() + if has_fibers { 0 } else { 100 * MILLI };
    while doorbell.is_taken() && clock::now() < deadline {
        let _ = rustix::thread::nanosleep(&clock::timespec(50 * MICRO));
    }
    doorbells::release(doorbell);
}
