//! Starting and stopping promotion, and the other ways in which a process begins or ends: `vfork`, `clone`, `exec`, `exit`.

use core::ffi::c_int;

use tollfree_observe::{Reason, own};
use tollfree_socket::Guard;
use tollfree_sys::Result;
use tollfree_sys::fork::Stage;

use crate::epoll::set::Set;
use crate::socket::dormancy;
use crate::socket::slot::{SOCKETS, Socket};
use crate::table::{self, Entry};
use crate::traces::clear_traces;
use crate::{fork, handover, platform, sandbox, thread, view};

/// How many of the newest sockets get a locker before a spawn.
const LOCKERS_AT_SPAWN: u64 = 4;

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
        return handover::several(&view::numbers().filter(|&fd| view::survives(fd)), reason);
    }
    platform::set_active(false);
    handover::several(&view::numbers(), reason).inspect_err(|_| platform::set_active(true))?;
    table::scan(0).filter(|(_, entry)| !entry.is_internal()).for_each(|(fd, _)| _ = table::replace(fd, Entry::VACANT));
    Ok(())
}

/// Call this before the program installs a seccomp filter.
pub fn before_filter() -> Result<()> {
    platform::get().inspect(|platform| (platform.before_filter)());
    sandbox::note_filter();
    stop(Reason::Sandboxed)
}

/// Call this before `vfork` or a spawn. The child sees to its sockets. It may have closed those of an epoll set by then.
pub fn before_vfork() {
    thread::try_critical(|| {
        let sets = view::awake_numbers().filter_map(|fd| Some((fd, table::get(fd).get::<Set>()?)));
        // A socket that cannot be handed over is reset in the child, if it gets there.
        sets.filter(|&(fd, _)| platform::is_active() && view::survives(fd)).for_each(|(fd, set)| _ = set.expose_as(fd));
        platform::is_active().then(|| dormancy::settle(&mut SOCKETS.lock(), LOCKERS_AT_SPAWN, false))
    });
    if !thread::current().is_vfork_child() {
        view::forget_copies();
    }
    thread::current().highest_refused.take();
    thread::current().vforked.set(platform::is_active());
}

/// Call this in the parent afterwards. It lets the child have its turn, and follows what the child has done.
pub fn after_vfork() {
    clear_traces();
    thread::current().highest_refused.take();
    view::clean_up();
    thread::try_critical(|| {
        for mut locked in view::awake_numbers().filter(|_| platform::is_active()).filter_map(Socket::lock_number) {
            if locked.holder().has_token() {
                let _ = locked.catch_up();
                locked.connection().share();
                locked.connection().make_way();
            }
        }
        Some(())
    });
}

/// Whether `clone` with these flags is as good as `vfork`.
pub fn is_vfork(flags: c_int) -> bool {
    const VFORK: c_int = libc::CLONE_VM | libc::CLONE_VFORK;
    // The child is known by its pid, which is 1 in a new namespace.
    let has_same_pid = || flags & libc::CLONE_NEWPID != 0 && rustix::process::getpid().is_init();
    flags & (VFORK | libc::CLONE_FILES | libc::CLONE_SETTLS | libc::CLONE_THREAD) == VFORK && !has_same_pid()
}

/// Call this before `clone`. Its child runs no fork handler, so it can share a connection only if it is as good as a thread,
/// or as the child of `vfork`.
pub fn before_clone(flags: c_int) -> Result<()> {
    const THREAD: c_int = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_SETTLS;
    if is_vfork(flags) {
        // Nothing of ours runs when a call through `syscall` returns, so each one clears up after the one before.
        clear_traces();
        before_vfork();
        return Ok(());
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

/// Call this before the process exits or takes a new image. It stops being a holder.
/// Unless this is `for_good`, it may still use its connections afterwards.
pub fn depart(for_good: bool) {
    if platform::is_active() && thread::current().may_use_table() {
        thread::critical(|| {
            for (_, entry) in table::scan_all(true) {
                entry.get::<Socket>().inspect(|socket| socket.depart(for_good));
                entry.get::<Set>().inspect(|set| set.state.lock().depart());
            }
            own::report_to_parent(for_good);
        });
    }
}
