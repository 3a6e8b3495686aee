//! The wrappers.
//!
//! Every `unsafe` operation in this module and below rests on one contract, so it is stated once: the program's
//! arguments are valid for the function that it called, as that function's manual page requires. A wrapper touches
//! only memory that the function may touch.

#![allow(unsafe_op_in_unsafe_fn)]

mod descriptors;
mod io;
pub mod locks;
mod opening;
mod parking;
mod processes;
mod signals;
mod sockets;
mod stdio;
mod syscall;
pub mod unpatched;
mod waits;

pub const LISTS: &[&[crate::next::EntryPoint]] = &[
    descriptors::ENTRY_POINTS,
    io::ENTRY_POINTS,
    locks::ENTRY_POINTS,
    locks::VERSIONED,
    opening::ENTRY_POINTS,
    parking::ENTRY_POINTS,
    processes::ENTRY_POINTS,
    processes::DETOURS,
    signals::ENTRY_POINTS,
    signals::DETOURS,
    sockets::ENTRY_POINTS,
    stdio::ENTRY_POINTS,
    syscall::ENTRY_POINTS,
    unpatched::ENTRY_POINTS,
    unpatched::SPAWNS,
    waits::ENTRY_POINTS,
];
