//! Finding and patching code in memory.
//!
//! Exporting a name catches only the calls that the loader binds to it. libc's calls to itself, its aliases, `dlsym` on
//! its handle and libraries opened with `RTLD_DEEPBIND` all pass it by. A jump on the function's first bytes catches
//! every one of them:
//!
//! ```text
//!   libc's function            the hook                 the trampoline
//!   jmp hook  -------------->  ...
//!   the rest  <-----------+    call trampoline  ----->  the instructions that the jump covers
//!                         +---------------------------  jmp the rest
//! ```
//!
//! [`Object`] finds a function, and [`Patches`] prepares and writes the jumps.
//!
//! Other code enters the kernel by `syscall` instructions of its own, each of which is a **site**. [`sites`] finds those, and
//! puts a jump beside each, to a [stub](arch::Stub). [`arch`] knows the instructions.
//!
//! Nothing here allocates or calls libc's I/O.

#![no_std]

pub mod arch;
pub mod layout;
mod object;
mod patches;
pub mod sites;
pub mod stubs;
mod text;

pub use arch::makes_system_call;
pub use object::{Function, Object};
pub use patches::Patches;

/// Why code was left as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The function holds a breakpoint, another library's hook or an instruction that the decoder does not know.
    UnknownCode,
    /// The code is too short for a jump, or branches into the bytes that the jump would cover.
    NoRoom,
    /// The code is more than 2 GiB from its hook.
    OutOfReach,
    /// The kernel refuses both `/proc/self/mem` and `mprotect`.
    ReadOnly,
    /// There is no memory for the stubs.
    NoMemory,
    /// The code is tollfree's library or command or, in the image, links the crate. Its calls must reach the kernel.
    Tollfree,
}

impl From<Refusal> for tollfree_observe::Unpatched {
    fn from(refusal: Refusal) -> Self {
        if refusal == Refusal::ReadOnly { Self::ReadOnly } else { Self::UnknownCode }
    }
}
