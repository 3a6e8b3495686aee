//! x86-64.

mod decoder;
mod jump;
mod trampoline;

pub use decoder::{Branch, Instruction, Kind, decode, makes_system_call};
pub(crate) use jump::{JUMP_SIZE, covered_length, jump, patchable_part, synchronize_instructions};
pub(crate) use trampoline::Trampoline;
