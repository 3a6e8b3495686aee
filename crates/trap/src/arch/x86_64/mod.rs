//! x86-64.

mod decoder;
mod jump;
mod search;
mod site;
mod stub;
mod switch;
mod trampoline;

pub use decoder::{Branch, Instruction, Kind, decode, makes_system_call};
pub(crate) use jump::{JUMP_SIZE, covered_length, jump, patchable_part, synchronize_instructions};
pub(crate) use search::{far_targets, indirect_jumps, syscall_bytes};
pub use site::{SYSCALL_SIZE, Site};
pub use stub::Stub;
pub(crate) use switch::{REACH, table_targets};
pub(crate) use trampoline::Trampoline;
