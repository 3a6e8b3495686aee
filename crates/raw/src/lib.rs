//! The front end for `syscall` instructions: those of Go, of musl, of static programs and of libraries such as rustix.
//!
//! [`objects`] gives each such instruction, a **site**, a jump to its stub. The code around a site expects the kernel, so this
//! crate behaves as the kernel does:
//!
//! - **It keeps every register** but the three that `syscall` overwrites, and the flags too (`arch`).
//! - **It runs on a stack of its own**, one for each thread (`stacks`). A goroutine's has a few hundred bytes to spare.
//! - **No signal handler runs in the middle of a call.** A signal ends any wait, and is delivered on the way out, with the
//!   registers of the site (`signals`). So a handler may jump, throw or cancel the thread, whatever its runtime, and no frame of
//!   ours is ever left behind.
//!
//! ```text
//!   site --> stub --> entry --> dispatch --> tollfree_process::syscall
//!                                  |
//!      the site's own `syscall` <--+  declined: the kernel alone can answer, and the call sleeps where it always did
//!          the instruction after <-+  served
//!                 the stub again <-+  restarted, once a handler has run
//! ```
//!
//! The preloaded library uses it beside glibc's wrappers. The image (`--cfg freestanding`) has nothing else.

#![no_std]
#![allow(unsafe_code)] // It stands between machine code and the kernel.

mod arch;
mod clone;
mod dispatch;
mod frontend;
pub mod objects;
mod signals;
mod stacks;
mod state;

pub use stacks::adopt_first_thread;
