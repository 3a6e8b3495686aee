//! New processes, new images, threads, exits and sandboxes.
//!
//! The ways to a new image do not call each other's public names, so each has a wrapper.

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::ptr::null_mut;

use libc::{AT_EMPTY_PATH, AT_FDCWD, FILE, pid_t};
use rustix::io::Result;
use tollfree_observe::Reason;
use tollfree_startup::program::{Linkage, Target};

use super::{Next, after, fail, known};
use crate::arch::detour;
use crate::hand_back::{self, before_exec, before_spawn};
use crate::{cancellation, child, fork, hidden, process, sandbox};

type Text = *const c_char;
type List = *const Text;
type Opaque = *mut c_void;

const WRDE_NOSPACE: c_int = 1;

entries! {
    fn execve(path: Text, arguments: List, variables: List) -> c_int =>
        exec(variables, || at(AT_FDCWD, path, 0), |variables| execve::real(path, arguments, variables));
    fn execv(path: Text, arguments: List) -> c_int => execve(path, arguments, child::own_variables());
    fn execvp(file: Text, arguments: List) -> c_int => execvpe(file, arguments, child::own_variables());
    fn execvpe(file: Text, arguments: List, variables: List) -> c_int =>
        exec(variables, || child::search(file), |variables| execvpe::real(file, arguments, variables));
    fn fexecve(fd: c_int, arguments: List, variables: List) -> c_int =>
        exec(variables, || at(fd, c"".as_ptr(), AT_EMPTY_PATH), |variables| fexecve::real(fd, arguments, variables));
    fn execveat(folder: c_int, path: Text, arguments: List, variables: List, flags: c_int) -> c_int =>
        exec(variables, || at(folder, path, flags), |list| execveat::real(folder, path, arguments, list, flags));
    fn posix_spawn(
        pid: *mut pid_t, path: Text, actions: Opaque, attributes: Opaque, arguments: List, variables: List
    ) -> c_int => spawn(variables, || at(AT_FDCWD, path, 0), |list| posix_spawn::real(pid, path, actions, attributes, arguments, list));
    fn posix_spawnp(
        pid: *mut pid_t, file: Text, actions: Opaque, attributes: Opaque, arguments: List, variables: List
    ) -> c_int => spawn(variables, || child::search(file), |list| posix_spawnp::real(pid, file, actions, attributes, arguments, list));
    fn posix_spawn_file_actions_adddup2(actions: Opaque, old: c_int, new: c_int) -> c_int, when known(old) =>
        or_number(hand_back::one(old, Reason::Escaped), || real!());
    fn system(command: Text) -> c_int => after(before_spawn(), || real!());
    fn popen(command: Text, mode: Text) -> *mut FILE => before_spawn().map_err(fail).map_or(null_mut(), |()| real!());
    fn wordexp(words: Text, result: Opaque, flags: c_int) -> c_int => before_spawn().map_or(WRDE_NOSPACE, |()| real!());

    fn __register_atfork(prepare: Opaque, parent: Opaque, child: Opaque, owner: Opaque) -> c_int => {
        fork::register_handlers();
        real!()
    };
    fn _Fork() -> pid_t => fork::around(|| real!().into()) as pid_t;
    fn _exit(status: c_int) -> () => {
        fork::depart(true);
        real!()
    };
    fn _Exit(status: c_int) -> () => _exit(status);
    fn pthread_create(thread: Opaque, attributes: Opaque, start: Opaque, argument: Opaque) -> c_int => {
        hidden::grow_table_once();
        real!()
    };
    fn pthread_setcanceltype(kind: c_int, old: *mut c_int) -> c_int, when !cancellation::note_type(kind) => real!();
    fn unshare(flags: c_int) -> c_int, when flags & libc::CLONE_FILES != 0 =>
        after(process::stop(Reason::Shared), || real!());
    fn prctl(option: c_int, mode: c_ulong, filter: c_ulong, fourth: c_ulong, fifth: c_ulong) -> c_int,
        when option == libc::PR_SET_SECCOMP && (filter != 0 || mode == libc::SECCOMP_MODE_STRICT.into()) =>
        after(sandbox::before_filter(), || real!());
}

pub unsafe fn register_atfork(prepare: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    __register_atfork::real(prepare as Opaque, parent as Opaque, child as Opaque, null_mut());
}

/// These came with glibc 2.39. They are looked up on first use, because a failed look-up allocates.
#[allow(dead_code)]
mod recent {
    use super::*;

    entries! {
        fn pidfd_spawn(
            fd: Opaque, path: Text, actions: Opaque, attributes: Opaque, arguments: List, variables: List
        ) -> c_int => or_number(before_spawn(), || number_if_missing(real!()));
        fn pidfd_spawnp(
            fd: Opaque, file: Text, actions: Opaque, attributes: Opaque, arguments: List, variables: List
        ) -> c_int => or_number(before_spawn(), || number_if_missing(real!()));
    }

    fn number_if_missing(result: c_int) -> c_int {
        if result < 0 { libc::ENOSYS } else { result }
    }
}

unsafe fn at(folder: c_int, path: Text, flags: c_int) -> Result<Linkage> {
    Target::at(folder, path, flags).linkage()
}

unsafe fn exec(variables: List, linkage: impl FnOnce() -> Result<Linkage>, start: impl FnOnce(List) -> c_int) -> c_int {
    before_exec()
        .and_then(|()| child::with_variables(variables, linkage, start))
        .unwrap_or_else(|error| fail(error) as c_int)
}

unsafe fn spawn(
    variables: List,
    linkage: impl FnOnce() -> Result<Linkage>,
    start: impl FnOnce(List) -> c_int,
) -> c_int {
    let result = before_spawn().and_then(|()| child::with_variables(variables, linkage, start));
    child::clear_traces();
    result.unwrap_or_else(|error| error.raw_os_error())
}

/// Like `after`, for functions that return their error.
fn or_number(prepared: Result<()>, direct: impl FnOnce() -> c_int) -> c_int {
    prepared.map_or_else(|error| error.raw_os_error(), |()| direct())
}

/// Defines entry points that prepare, and then jump to libc's with every argument as it was.
macro_rules! detours {
    ($($name:ident($($argument:ident: $kind:ty),*) => $prepare:expr;)*) => {
        $(
            mod $name {
                use super::*;

                pub static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));

                pub extern "C" fn hook($($argument: $kind),*) -> *mut c_void {
                    $prepare.map_err(fail).map_or(refuse as *mut c_void, |()| NEXT.address())
                }
            }
            detour!($name, $name::hook);
        )*

        pub fn resolve_detours() {
            $($name::NEXT.address();)*
        }
    };
}

detours! {
    execl() => before_exec();
    execle() => before_exec();
    execlp() => before_exec();
    vfork() => hand_back::before_vfork();
    __vfork() => hand_back::before_vfork();
    __clone(_start: Opaque, _stack: Opaque, flags: c_int) => before_clone(flags);
    clone(_start: Opaque, _stack: Opaque, flags: c_int) => before_clone(flags);
}

extern "C" fn refuse() -> c_int {
    -1
}

/// A process made by `clone` runs no fork handler, so it can share a connection only if it is as good as a thread.
pub fn before_clone(flags: c_int) -> Result<()> {
    const THREAD: c_int = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_SETTLS;
    if flags & libc::CLONE_VM != 0 {
        process::note_raw_thread();
    }
    if flags & THREAD == THREAD { Ok(()) } else { process::stop(Reason::Shared) }
}
