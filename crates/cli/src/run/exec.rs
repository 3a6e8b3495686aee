//! Replaces this process with the program, in the state that the launcher was given.
//!
//! Before `main`, Rust's runtime ignores SIGPIPE and opens `/dev/null` on any closed standard descriptor. A constructor
//! runs earlier still and notes what was there, so that both can be undone. `std`'s own `exec` is no use here: it always
//! resets SIGPIPE to the default.

#![allow(unsafe_code)] // Constructors, signal dispositions and a bare `execvpe` have no safe interface.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::{env, io, mem, ptr};

use tollfree_startup::Leftover;
use tollfree_startup::environment::{Environment, List};
use tollfree_startup::launch::{self, Start};
use tollfree_startup::program::{self, Linkage, Target};
use tollfree_sys::{Errno, errno};

unsafe extern "C" {
    static environ: List;
}

struct Inherited {
    /// `SIG_DFL` or `SIG_IGN`: no handler survives an exec.
    sigpipe: libc::sighandler_t,
    closed: [bool; 3],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

#[used]
// SAFETY: the loader calls each entry of this section as a C function, and this one needs nothing from Rust's runtime.
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = note_what_was_inherited;

extern "C" fn note_what_was_inherited() {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills in the old one.
    let ignored = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGPIPE, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    };
    // SAFETY: `F_GETFD` changes nothing, and fails cleanly on a closed descriptor.
    let closed = [0, 1, 2].map(|fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } == -1);
    INHERITED.get_or_init(|| Inherited { sigpipe: if ignored { libc::SIG_IGN } else { libc::SIG_DFL }, closed });
}

fn restore_what_was_inherited() {
    let Some(inherited) = INHERITED.get() else { return };
    // SAFETY: the disposition is not a handler, so no code of ours runs because of it.
    unsafe { libc::signal(libc::SIGPIPE, inherited.sigpipe) };
    for (fd, _) in (0..).zip(inherited.closed).filter(|&(_, closed)| closed) {
        // SAFETY: the runtime's stand-in stays open for as long as this image runs.
        unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}

/// The file that `execvp` would start for a name, and its linkage.
pub(super) fn find(name: &OsStr) -> Option<(CString, Result<Linkage, Errno>)> {
    let (name, folders) = (CString::new(name.as_bytes()).ok()?, env::var_os("PATH"));
    program::search(&name, folders.as_deref().map(OsStr::as_bytes), |path, linkage| (path.to_owned(), linkage)).ok()
}

/// What is to be executed, and how.
pub(super) struct Program<'a> {
    /// Its name and arguments.
    pub command: &'a [OsString],
    /// What [`find`] gave for that name.
    pub found: Option<(CString, Result<Linkage, Errno>)>,
    /// Whether the seccomp filters allow a tracer.
    pub may_trace: bool,
}

/// Sets the variables, or unsets those that are empty, and executes the program, searching `PATH`. tollfree enters it only
/// by a way that is known to fit. Returns only on failure.
///
/// # Safety
///
/// The process must have only one thread.
pub(super) unsafe fn become_program(program: Program<'_>, variables: &[(OsString, OsString)]) -> io::Error {
    let words: Vec<_> = match program.command.iter().map(|word| CString::new(word.as_bytes())).collect() {
        Ok(words) => words,
        Err(nul) => return nul.into(),
    };
    let argv: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
    for (name, value) in variables {
        // SAFETY: there is no other thread, so nothing reads the environment meanwhile.
        unsafe { if value.is_empty() { env::remove_var(name) } else { env::set_var(name, value) } };
    }
    let start = |ready: Start<'_>| {
        if ready.stopover.is_some() {
            return Err(Errno::PERM);
        }
        restore_what_was_inherited();
        // SAFETY: both arrays end in a null pointer, and the strings of `argv` live in `words`.
        errno::checked(|| unsafe { libc::execvpe(words[0].as_ptr(), argv.as_ptr(), ready.variables()) } as isize)
    };
    let (path, linkage) = program.found.unwrap_or((CString::default(), Err(Errno::NOENT)));
    // SAFETY: libc keeps the environment valid, and nothing changes it from here on.
    let outcome = unsafe {
        let (place, variables) =
            (launch::place(Environment::new(environ), || linkage), (environ, &Leftover::default()));
        launch::exec(Target::new(&path).or_shell(), variables, place, || program.may_trace, start)
    };
    outcome.err().unwrap_or(Errno::NOEXEC).into()
}
