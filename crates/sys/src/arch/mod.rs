//! All that depends on the processor. A port adds files with the same items.

#![allow(unsafe_code)] // Inline assembly.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
compile_error!("tollfree supports only Linux on x86-64");

mod x86_64;
mod x86_64_faults;
mod x86_64_handlers;
mod x86_64_stubs;
mod x86_64_threads;

pub use x86_64::*;
pub use x86_64_faults::*;
pub use x86_64_handlers::*;
pub use x86_64_threads::*;
