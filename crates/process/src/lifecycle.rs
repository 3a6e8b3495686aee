//! Starting and stopping promotion, and the other ways in which a process begins or ends: `vfork`, `clone`, `exec`, `exit`.

use core::ffi::c_int;

use tollfree_observe::Reason;
use tollfree_sys::fork::Stage;
use tollfree_sys::{Kernel, Linux, RawFd, Result};

use crate::epoll::set::Set;
use crate::socket::slot::Socket;
use crate::table::{self, Entry};
use crate::{fork, handover, platform, thread};

/// Has new sockets entered in the table. Call it only once every call on them is sure to come to this crate.
pub fn activate() {
    platform::take_identity();
    tollfree_sys::fork::register(Stage::Descriptors, &fork::HANDLERS);
    platform::set_active(true);
}

/// Hands every connection over to the kernel, and empties the table. From then on this crate makes no system call of its
/// own, so that a seccomp filter sees only the program's.
pub fn stop(reason: Reason) -> Result<()> {
    if !platform::is_active() || thread::current().is_critical() {
        return Ok(());
    }
    if thread::current().is_vfork_child() {
        return before_exec();
    }
    platform::set_active(false);
    handover::all(reason, |_| true).inspect_err(|_| platform::set_active(true))?;
    table::scan(0).filter(|(_, entry)| !entry.is_internal()).for_each(|(fd, _)| _ = table::replace(fd, Entry::VACANT));
    Ok(())
}

fn survives_exec(fd: RawFd) -> bool {
    Linux.is_close_on_exec(fd) == Ok(false)
}

/// Call this before this process gets a new image.
pub fn before_exec() -> Result<()> {
    handover::all(Reason::Escaped, survives_exec).map(|()| depart(false))
}

/// Call this before `vfork` or a spawn. The child sees to its sockets. It may have closed those of an epoll set by then.
pub fn before_vfork() -> Result<()> {
    handover::all(Reason::Escaped, |fd| table::get(fd).get::<Set>().is_some() && survives_exec(fd))?;
    thread::current().vforked.set(platform::is_active());
    Ok(())
}

/// Whether `clone` with these flags is as good as `vfork`.
pub fn is_vfork(flags: c_int) -> bool {
    flags & !libc::CSIGNAL == libc::CLONE_VM | libc::CLONE_VFORK
}

/// Call this before `clone`. Its child runs no fork handler, so it can share a connection only if it is as good as a thread,
/// or as the child of `vfork`.
pub fn before_clone(flags: c_int) -> Result<()> {
    const THREAD: c_int = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_SETTLS;
    if is_vfork(flags) {
        return before_vfork();
    }
    if flags & libc::CLONE_VM != 0 {
        platform::distrust_single_threaded();
    }
    if flags & THREAD == THREAD { Ok(()) } else { stop(Reason::Shared) }
}

/// Call this before `unshare` or `close_range` gives this thread descriptors of its own, which one table cannot describe.
pub fn before_unsharing_files() -> Result<()> {
    stop(Reason::Shared)
}

/// Call this before the process exits or takes a new image. It stops being a holder, and leaves what it has not read to
/// the holders that remain. Unless this is `for_good`, it may still use its connections afterwards.
pub fn depart(for_good: bool) {
    if platform::is_active() && thread::current().may_use_table() {
        thread::critical(|| {
            for (_, entry) in table::scan(0) {
                entry.get::<Socket>().inspect(|socket| socket.depart(for_good));
                entry.get::<Set>().inspect(|set| set.state.lock().depart());
            }
        });
    }
}
