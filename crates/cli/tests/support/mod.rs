//! What the tests of the `tollfree` command share.

#![allow(dead_code, unused_imports)] // Each test binary uses a part.

mod address;
mod c_program;
mod counters;
mod doctor;
mod launch;
mod needs;
mod postgresql;
mod process;
mod scratch;
mod watchdog;

pub use address::{Address, free_port};
pub use c_program::{CProgram, FFI, STRICT};
pub use counters::{Counters, kernel_written};
pub use doctor::assert_doctor_approves;
pub use launch::{TOLLFREE, launched, launched_by, launched_with, plain};
pub use needs::{TEST_PROGRAMS, announce, needs, needs_root, needs_that};
pub use postgresql::Postgresql;
pub use process::{Process, children, run};
pub use scratch::{Scratch, assert_same_bytes, noise};
pub use watchdog::{Watchdog, eventually};
