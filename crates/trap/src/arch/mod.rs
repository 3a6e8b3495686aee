//! All that depends on the processor: decoding instructions, moving them, and the form of a jump. A port adds a folder
//! with the same crate-wide items.

#[cfg(not(target_arch = "x86_64"))]
compile_error!("tollfree can patch only x86-64 code");

mod x86_64;

pub use x86_64::*;
