//! A program that starts without tollfree must start with it, and in silence.
//!
//! There are two ways in. glibc's loader **preloads** the library. Any other program gets the **image**, which needs no libc,
//! from a [`tracer`] that stops it once. A loader that cannot use an entry of `LD_PRELOAD` either warns or ends the program,
//! and nothing of ours runs there to prevent it. So the way is chosen before each `exec`, by `tollfree run` for the first
//! program and from inside for every later one:
//!
//! | question | module |
//! |---|---|
//! | Which loader will the kernel start for this file, if any? | [`program`] |
//! | Can the child open the library, is the file still ours, and is that loader new enough for it? | [`library`] |
//! | Do the inherited seccomp filters allow our system calls? | [`seccomp`] |
//!
//! [`launch`] acts on the answers, and [`environment`] tells the child's own children where the library is.
//!
//! This code runs in signal handlers, and in children of `vfork` and `posix_spawn`, on their parent's memory and a small
//! stack. So it does not call `malloc`, take a lock or touch `errno`. To look at files it makes only the system calls that
//! glibc's loader makes, since any filter under which a program can start allows those.

#![no_std]

mod arch;
pub mod elf;
pub mod environment;
pub mod file;
pub mod launch;
mod leftover;
pub mod library;
pub mod preload;
pub mod program;
pub mod seccomp;
pub mod stopover;
pub mod tracer;

pub use arch::SIGNATURE;
pub use leftover::Leftover;
