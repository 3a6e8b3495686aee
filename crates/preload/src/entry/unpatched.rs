//! The other ways to start a program, for a process whose libc is not patched.
//!
//! Such a process promotes nothing, but its children must still start. libc's own calls to `execve` do not reach that
//! wrapper, so each exported name decides the environment itself. `system` and `popen` take none, and cannot.

use std::ffi::{CStr, c_int};
use std::mem::transmute;
use std::ptr::null;

use tollfree_process::program::with_variables;
use tollfree_startup::environment::{Environment, List};
use tollfree_startup::program::{self, Linkage, Target};
use tollfree_sys::errno::{checked, finish_int};
use tollfree_sys::{Result, with_list};

use super::processes::{Opaque, Spawn, Text, execve};
use crate::next::{EntryPoint, Next, Reach};
use crate::patching::is_patched;

entries! {
    fn execv(path: Text, arguments: List) -> c_int, when !is_patched() => execve(path, arguments, own_variables());
    fn execvp(file: Text, arguments: List) -> c_int, when !is_patched() => execvpe(file, arguments, own_variables());
    fn execvpe(file: Text, arguments: List, variables: List) -> c_int, when !is_patched() => {
        let start = |list| checked(|| real(file, arguments, list) as isize);
        finish_int(with_variables(variables, || search(file), start).and_then(|result| result))
    };
}

unsafe fn own_variables() -> List {
    unsafe extern "C" {
        static environ: List;
    }
    environ
}

/// The linkage of the program that `execvp` would find. Like `execvpe`, it goes by the caller's `PATH`, not the child's.
unsafe fn search(name: Text) -> Result<Linkage> {
    program::search(CStr::from_ptr(name), Environment::new(own_variables()).get("PATH"), |_, linkage| linkage)?
}

with_list!(execl, execv);
with_list!(execlp, execvp);
with_list!(execle, execve_with_list);

/// The environment follows the null pointer that ends the arguments.
unsafe extern "C-unwind" fn execve_with_list(path: Text, arguments: List) -> c_int {
    let count = (0..).take_while(|&index| !(*arguments.add(index)).is_null()).count();
    execve(path, arguments, (*arguments.add(count + 1)).cast())
}

static SPAWN: Next = Next::versioned("posix_spawn\0", &c"GLIBC_2.15");
static SPAWNP: Next = Next::versioned("posix_spawnp\0", &c"GLIBC_2.15");

pub const SPAWNS: &[EntryPoint] =
    &[EntryPoint::new(&SPAWN, Reach::Exported, null()), EntryPoint::new(&SPAWNP, Reach::Exported, null())];

/// Defines the current version of a function that spawns. The library that links this crate gives it that version.
macro_rules! spawn {
    ($name:ident, $next:ident, $linkage:expr) => {
        /// Stands in for libc's function.
        ///
        /// # Safety
        ///
        /// As for that function.
        pub unsafe extern "C-unwind" fn $name(
            child: Opaque,
            path: Text,
            actions: Opaque,
            attributes: Opaque,
            arguments: List,
            variables: List,
        ) -> c_int {
            let next = transmute::<Opaque, Spawn>($next.address());
            spawn(variables, || $linkage(path), |list| next(child, path, actions, attributes, arguments, list))
        }
    };
}

spawn!(posix_spawn, SPAWN, |path| Target::at(libc::AT_FDCWD, path, 0).linkage());
spawn!(posix_spawnp, SPAWNP, search);

unsafe fn spawn(
    variables: List,
    linkage: impl FnOnce() -> Result<Linkage>,
    start: impl FnOnce(List) -> c_int,
) -> c_int {
    if is_patched() {
        return start(variables);
    }
    with_variables(variables, linkage, start).unwrap_or_else(|error| error.raw_os_error())
}
