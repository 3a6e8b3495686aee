//! All that depends on the processor. A port adds files with the same items.

#[cfg(not(target_arch = "x86_64"))]
compile_error!("tollfree can serve only x86-64 code");

mod x86_64;
mod x86_64_vectors;

pub use x86_64::*;
pub use x86_64_vectors::*;
