//! A program that starts without tollfree must start with it, and in silence.
//!
//! A loader that cannot use an entry of `LD_PRELOAD` either warns or ends the program, and nothing of ours runs there to
//! prevent it. So the decision is made before each `exec`, by `tollfree run` for the first program and by the library for
//! every later one, and the library stays in the list only if it is known to fit:
//!
//! | question | module |
//! |---|---|
//! | Which loader will the kernel start for this file? | [`program`] |
//! | Can the child open the library, is the file still ours, and is that loader new enough for it? | [`library`] |
//! | Do the inherited seccomp filters allow the library's system calls? | [`seccomp`] |
//!
//! [`environment`] acts on the answers.
//!
//! This code runs in signal handlers, and in children of `vfork` and `posix_spawn`, on their parent's memory and a small
//! stack. So it does not call `malloc`, take a lock or touch `errno`. To look at files it makes only the system calls that
//! glibc's loader makes, since any filter under which a program can start allows those.

mod arch;
mod elf;
pub mod environment;
mod file;
pub mod library;
pub mod preload;
pub mod program;
pub mod seccomp;
